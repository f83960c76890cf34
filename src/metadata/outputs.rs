//! What each output means: a detector's roles, and the labels.

use super::compose::{Files, Port, inherit};
use super::request::{Given, Labels, Output, ROLES, Role};
use crate::error::error;
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION, Op};
use crate::tensor::DType;
use anyhow::Result;
use serde_json::{Value, json};

/// MediaPipe finds a detector's outputs by these names. They are in the order of [`Role`].
const TASK_NAMES: [&str; 4] = ["location", "category", "score", "number of detections"];
/// What TensorFlow's Object Detection API calls them.
const USUAL_NAMES: [&str; 4] = [
    "detection_boxes",
    "detection_classes",
    "detection_scores",
    "num_detections",
];
/// Left, top, right and bottom in a box that is top, left, bottom, right.
const USUAL_BOX_ORDER: [usize; 4] = [1, 0, 3, 2];

pub struct Outputs {
    pub tensors: Vec<Value>,
    /// A detector's outputs that have an item for each detection.
    pub group: Option<Value>,
    pub files: Files,
}

pub fn describe(
    ports: &[Port],
    mut outputs: Vec<Output>,
    top: &Output,
    warnings: &mut Vec<String>,
) -> Result<Outputs> {
    let roles = roles(ports, &outputs)?;
    let is_detector = roles.iter().any(Option::is_some);
    let meant = |role| {
        (0..ports.len())
            .filter(|&index| roles[index] == is_detector.then_some(role))
            .collect::<Vec<_>>()
    };
    let (labelled, scored) = (meant(Role::Classes), meant(Role::Scores));
    inherit(
        &top.labels,
        (&mut outputs, &labelled),
        "outputs",
        |output| &mut output.labels,
    )?;
    inherit(
        &top.display_names,
        (&mut outputs, &labelled),
        "outputs",
        |output| &mut output.display_names,
    )?;
    inherit(
        &top.score_threshold,
        (&mut outputs, &scored),
        "outputs",
        |output| &mut output.score_threshold,
    )?;
    inherit(
        &top.box_order,
        (&mut outputs, &meant(Role::Boxes)),
        "outputs",
        |output| &mut output.box_order,
    )?;
    warnings.extend(limit(ports, is_detector));

    let (mut tensors, mut files) = (Vec::new(), Vec::new());
    let shares_archive = outputs
        .iter()
        .filter(|output| output.labels.is_some())
        .count()
        > 1;
    for (index, ((port, output), &role)) in ports.iter().zip(&outputs).zip(&roles).enumerate() {
        let stem = if shares_archive {
            format!("labels_{index}")
        } else {
            "labels".into()
        };
        let mut tensor = tensor(port, output, role)?;
        tensor["associated_files"] = label_files(port, output, role, &stem, &mut files)?;
        tensors.push(tensor);
    }
    let group =
        is_detector.then(|| json!({ "name": "detection_result", "tensor_names": TASK_NAMES[..3] }));
    Ok(Outputs {
        tensors,
        group,
        files,
    })
}

fn post_processing<'a>(port: &Port<'a>) -> Option<&'a Op> {
    Some(&**port.graph.op(port.graph.producer(port.value)?)).filter(|op| op.name() == DETECTION)
}

/// Either each role belongs to one output, or no output has any.
fn roles(ports: &[Port], outputs: &[Output]) -> Result<Vec<Option<Role>>> {
    let by_op = |port: &Port| {
        Some(
            ROLES
                .get(
                    post_processing(port)?
                        .outputs
                        .iter()
                        .position(|&own| own == port.value)?,
                )?
                .1,
        )
    };
    let by_name = |port: &Port| {
        ROLES
            .iter()
            .zip(USUAL_NAMES)
            .find(|(role, usual)| [role.0, usual].contains(&port.name))
            .map(|(role, _)| role.1)
    };
    let is_declared = ports.iter().any(|port| by_op(port).is_some())
        || outputs.iter().any(|output| output.role.is_some());
    let mut roles = Vec::new();
    for (port, output) in ports.iter().zip(outputs) {
        if let Some((given, actual)) = output
            .role
            .as_ref()
            .zip(by_op(port))
            .filter(|(given, actual)| given.value != *actual)
        {
            return Err(given.error(format!(
                "the post-processing op gives its {} here; remove the key",
                ROLES[actual as usize].0
            )));
        }
        roles.push(
            output
                .role
                .as_ref()
                .map(|given| given.value)
                .or_else(|| by_op(port)),
        );
    }
    for (index, port) in ports.iter().enumerate() {
        roles[index] = roles[index].or(by_name(port).filter(|&role| !roles.contains(&Some(role))));
    }
    let holders = |role: Role| roles.iter().filter(|&&own| own == Some(role)).count();
    match ROLES.iter().find(|(_, role)| holders(*role) != 1) {
        None => Ok(roles),
        Some(_) if !is_declared => Ok(vec![None; ports.len()]),
        Some((name, role)) => Err(error!(
            InvalidOptions,
            "{} outputs have the role \"{name}\", and a detector has one each of boxes, classes, scores and count\n\
             give the model all four, and each a role as in {{\"outputs\": {{\"NAME\": {{\"role\": \"{name}\"}}}}}}",
            holders(*role)
        )),
    }
}

/// Why MediaPipe will not load these outputs.
fn limit(ports: &[Port], is_detector: bool) -> Option<String> {
    let first = |is_wrong: fn(DType) -> bool| ports.iter().find(|port| is_wrong(port.dtype()));
    if !is_detector {
        let port = first(|dtype| matches!(dtype, DType::I8 | DType::I16))?;
        return Some(format!(
            "output {port}: MediaPipe takes no {} scores; pass --output-type uint8",
            port.dtype()
        ));
    }
    if ports.len() > ROLES.len() {
        return Some(format!(
            "MediaPipe takes a detector with four outputs, and this has {}",
            ports.len()
        ));
    }
    first(|dtype| dtype != DType::F32)
        .map(|port| format!("output {port}: MediaPipe takes only float32 detections"))
}

fn refuse<T>(given: &Option<Given<T>>, applies: bool, owner: &str) -> Result<()> {
    given.as_ref().filter(|_| !applies).map_or(Ok(()), |given| {
        Err(given.error(format!("it belongs to {owner}")))
    })
}

fn tensor(port: &Port, output: &Output, role: Option<Role>) -> Result<Value> {
    refuse(
        &output.box_order,
        role == Some(Role::Boxes),
        "a detector's boxes",
    )?;
    refuse(
        &output.score_threshold,
        matches!(role, None | Some(Role::Scores)),
        "the detector's scores",
    )?;
    refuse(
        &output.labels,
        matches!(role, None | Some(Role::Classes)),
        "the detector's classes",
    )?;
    refuse(
        &output.display_names,
        output.labels.is_some(),
        "an output that has 'labels' too",
    )?;
    let mut content =
        json!({ "content_properties_type": "FeatureProperties", "content_properties": {} });
    if role == Some(Role::Boxes) {
        if port.depth().is_some_and(|depth| depth != 4) {
            let ty = port.graph.ty(port.value);
            return Err(error!(
                InvalidOptions,
                "output {port} is {ty}, and boxes have four numbers; check the roles"
            ));
        }
        let index = output
            .box_order
            .as_ref()
            .map_or(USUAL_BOX_ORDER, |given| given.value);
        content["content_properties_type"] = "BoundingBoxProperties".into();
        content["content_properties"] =
            json!({ "index": index, "type": "BOUNDARIES", "coordinate_type": "RATIO" });
    }
    if role.is_some_and(|role| role != Role::Count) {
        content["range"] = json!({ "min": 2, "max": 2 });
    }
    let unit = |given: &Given<f32>| {
        [
            json!({ "options_type": "ScoreThresholdingOptions", "options": { "global_score_threshold": given.value } }),
        ]
    };
    Ok(json!({
        "name": role.map_or(port.name, |role| TASK_NAMES[role as usize]),
        "description": output.description,
        "content": content,
        "process_units": output.score_threshold.as_ref().map(unit),
    }))
}

/// Adds the output's label files to `files`, and returns their list. Readers take the first for the labels proper.
fn label_files(
    port: &Port,
    output: &Output,
    role: Option<Role>,
    stem: &str,
    files: &mut Files,
) -> Result<Value> {
    let Some(labels) = &output.labels else {
        return Ok(Value::Null);
    };
    // An integer output, such as an argmax, holds class numbers as a detector's classes do.
    let by_value = role.is_some()
        || (port.dtype().is_integer() && port.graph.quantization(port.value).is_none());
    let classes = if by_value {
        detected_classes(port)
    } else {
        port.depth()
    };
    let translations = output.display_names.iter().flat_map(|given| &given.value);
    let mut listed = Vec::new();
    for (locale, names) in [(None, labels)]
        .into_iter()
        .chain(translations.map(|(locale, names)| (Some(locale), names)))
    {
        check_count(port, names, classes.unwrap_or(labels.value.len()), role)?;
        let name = locale.map_or(format!("{stem}.txt"), |locale| {
            format!("{stem}.{locale}.txt")
        });
        let kind = if by_value {
            "TENSOR_VALUE_LABELS"
        } else {
            "TENSOR_AXIS_LABELS"
        };
        listed.push(json!({ "name": name, "type": kind, "locale": locale }));
        files.push((name, names.value.join("\n") + "\n"));
    }
    Ok(listed.into())
}

fn detected_classes(port: &Port) -> Option<usize> {
    let options = Flex::decode(&post_processing(port)?.attrs.get(CUSTOM_OPTIONS)).ok()?;
    options
        .get("num_classes")
        .number()
        .map(|count| count as usize)
}

fn check_count(port: &Port, labels: &Labels, classes: usize, role: Option<Role>) -> Result<()> {
    let fix = match labels.value.len() {
        count if count == classes => return Ok(()),
        count if role.is_some() && count - 1 == classes => {
            "a detector's classes leave out the background; remove its label"
        }
        _ => "give one label for each class, in the model's order",
    };
    Err(labels.error(format!(
        "it has {} labels, and output {port} has {classes} classes\n{fix}",
        labels.value.len()
    )))
}

//! What each output means: a detector's roles, and the labels.

use super::archive::Archive;
use super::description::Description;
use super::inputs::FEATURE;
use super::port::{Candidates, Port};
use super::request::{Given, Labels, Output, Role};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::error;
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION, Op};
use crate::tensor::DType;
use anyhow::Result;
use serde_json::{Value, json};

/// Left, top, right and bottom in a box that is top, left, bottom, right.
const USUAL_BOX_ORDER: [usize; 4] = [1, 0, 3, 2];
const BOXES: &str = "BoundingBoxProperties";

impl Role {
    /// MediaPipe finds a detector's outputs by these names.
    fn task_name(self) -> &'static str {
        match self {
            Role::Boxes => "location",
            Role::Classes => "category",
            Role::Scores => "score",
            Role::Count => "number of detections",
        }
    }

    /// What TensorFlow's Object Detection API calls the output.
    fn usual_name(self) -> &'static str {
        match self {
            Role::Boxes => "detection_boxes",
            Role::Classes => "detection_classes",
            Role::Scores => "detection_scores",
            Role::Count => "num_detections",
        }
    }
}

/// A detector's outputs that have an item for each detection.
pub fn detection_group() -> Value {
    let names = [Role::Boxes, Role::Classes, Role::Scores].map(Role::task_name);
    json!({ "name": "detection_result", "tensor_names": names })
}

/// Adds `settings`, and the keys from the `top` of the JSON, to the outputs' descriptions. Returns whether they are a
/// detector's.
pub fn describe(
    descriptions: &mut [Description],
    ports: &[Port],
    mut settings: Vec<Output>,
    top: &Output,
    archive: &mut Archive,
    warnings: &mut Vec<Diagnostic>,
) -> Result<bool> {
    let roles = roles(ports, &settings, descriptions)?;
    let is_detector = roles.iter().any(Option::is_some);
    inherit(&mut settings, top, &roles, is_detector)?;
    if let Some(limit) = mediapipe_limit(ports, is_detector) {
        warnings.push(diagnostic!(MediaPipeLimit, "{limit}"));
    }

    let has_several_lists = settings
        .iter()
        .filter(|output| output.labels.is_some())
        .count()
        > 1;
    for (index, description) in descriptions.iter_mut().enumerate() {
        let mut output = Describer {
            description,
            port: &ports[index],
            settings: &settings[index],
            role: roles[index],
        };
        output.check_keys()?;
        output.describe()?;
        let stem = if has_several_lists {
            format!("labels_{index}")
        } else {
            "labels".into()
        };
        output.add_labels(&stem, archive)?;
    }
    Ok(is_detector)
}

fn inherit(
    settings: &mut [Output],
    top: &Output,
    roles: &[Option<Role>],
    is_detector: bool,
) -> Result<()> {
    let meant = |role| {
        (0..roles.len())
            .filter(|&index| !is_detector || roles[index] == Some(role))
            .collect()
    };
    let mut candidates = Candidates {
        settings,
        positions: meant(Role::Classes),
        section: "outputs",
    };
    candidates.inherit(&top.labels, |output| &mut output.labels)?;
    candidates.inherit(&top.display_names, |output| &mut output.display_names)?;
    candidates.positions = meant(Role::Scores);
    candidates.inherit(&top.score_threshold, |output| &mut output.score_threshold)?;
    candidates.positions = meant(Role::Boxes);
    candidates.inherit(&top.box_order, |output| &mut output.box_order)
}

fn post_processing<'a>(port: &Port<'a>) -> Option<&'a Op> {
    let op = port.graph.op(port.graph.producer(port.value)?);
    (op.name() == DETECTION).then_some(op)
}

fn role_in_post_processing(port: &Port) -> Option<Role> {
    let position = post_processing(port)?
        .outputs
        .iter()
        .position(|&own| own == port.value)?;
    Role::ALL.get(position).copied()
}

fn role_by_name(port: &Port, description: &Description) -> Option<Role> {
    let described = Role::ALL
        .into_iter()
        .find(|role| description.name() == Some(role.task_name()));
    described.or(Role::ALL
        .into_iter()
        .find(|role| port.name == role.key() || port.name == role.usual_name()))
}

/// The role that the request or the post-processing op gives an output.
fn declared_role(port: &Port, output: &Output) -> Result<Option<Role>> {
    match (&output.role, role_in_post_processing(port)) {
        (Some(given), Some(actual)) if given.value != actual => Err(given.error(format!(
            "the post-processing op gives its {} here; remove the key",
            actual.key()
        ))),
        (Some(given), _) => Ok(Some(given.value)),
        (None, actual) => Ok(actual),
    }
}

/// Either each role belongs to one output, or no output has any.
pub fn roles(
    ports: &[Port],
    settings: &[Output],
    descriptions: &[Description],
) -> Result<Vec<Option<Role>>> {
    let declared = ports
        .iter()
        .zip(settings)
        .map(|(port, output)| declared_role(port, output));
    let mut roles = declared.collect::<Result<Vec<_>>>()?;
    let is_declared = roles.iter().any(Option::is_some);
    for (index, port) in ports.iter().enumerate() {
        let by_name = role_by_name(port, &descriptions[index]);
        if roles[index].is_none() && !roles.contains(&by_name) {
            roles[index] = by_name;
        }
    }

    let holders = |role: Role| roles.iter().filter(|&&own| own == Some(role)).count();
    match Role::ALL.into_iter().find(|&role| holders(role) != 1) {
        None => Ok(roles),
        Some(_) if !is_declared => Ok(vec![None; ports.len()]),
        Some(role) => Err(error!(
            InvalidOptions,
            "{count} outputs have the role \"{name}\", and a detector has one each of boxes, classes, scores and count\n\
             give the model all four, and each a role as in {{\"outputs\": {{\"NAME\": {{\"role\": \"{name}\"}}}}}}",
            count = holders(role),
            name = role.key()
        )),
    }
}

/// Why MediaPipe will not load these outputs.
fn mediapipe_limit(ports: &[Port], is_detector: bool) -> Option<String> {
    if !is_detector {
        let port = ports
            .iter()
            .find(|port| matches!(port.dtype(), DType::I8 | DType::I16))?;
        return Some(format!(
            "output {port}: MediaPipe takes no {} scores; pass --output-type uint8",
            port.dtype()
        ));
    }
    if ports.len() > Role::ALL.len() {
        return Some(format!(
            "MediaPipe takes a detector with four outputs, and this has {}",
            ports.len()
        ));
    }
    let port = ports.iter().find(|port| port.dtype() != DType::F32)?;
    Some(format!(
        "output {port}: MediaPipe takes only float32 detections"
    ))
}

/// One output, and all that is known of it.
struct Describer<'a> {
    description: &'a mut Description,
    port: &'a Port<'a>,
    settings: &'a Output,
    role: Option<Role>,
}

impl Describer<'_> {
    fn check_keys(&mut self) -> Result<()> {
        fn check<T>(key: &Option<Given<T>>, applies: bool, owner: &str) -> Result<()> {
            match key {
                Some(given) if !applies => Err(given.error(format!("it belongs to {owner}"))),
                _ => Ok(()),
            }
        }
        let Output {
            box_order,
            score_threshold,
            labels,
            display_names,
            ..
        } = self.settings;
        let has_labels = labels.is_some() || self.description.label_files().next().is_some();
        check(
            box_order,
            self.role == Some(Role::Boxes),
            "a detector's boxes",
        )?;
        check(
            score_threshold,
            matches!(self.role, None | Some(Role::Scores)),
            "the detector's scores",
        )?;
        check(
            labels,
            matches!(self.role, None | Some(Role::Classes)),
            "the detector's classes",
        )?;
        check(display_names, has_labels, "an output that has 'labels' too")
    }

    fn describe(&mut self) -> Result<()> {
        let name = self.role.map(Role::task_name).unwrap_or(self.port.name);
        if self.settings.role.is_some() {
            self.description.set("name", name);
        } else {
            self.description.fill("name", name);
        }
        if let Some(text) = &self.settings.description {
            self.description.set("description", text.as_str());
        }
        if let Some(threshold) = &self.settings.score_threshold {
            let options = json!({ "global_score_threshold": threshold.value });
            self.description
                .set_step("ScoreThresholdingOptions", options);
        }

        if self.role == Some(Role::Boxes) {
            self.describe_boxes()?;
        } else if self.description.content_kind().is_none() {
            self.description.set_content_kind(FEATURE);
        }
        let range = &mut self.description.content()["range"];
        if self.role.is_some_and(|role| role != Role::Count) && range.is_null() {
            *range = json!({ "min": 2, "max": 2 });
        }
        Ok(())
    }

    fn describe_boxes(&mut self) -> Result<()> {
        let port = self.port;
        if port.depth().is_some_and(|depth| depth != 4) {
            let ty = port.graph.ty(port.value);
            return Err(error!(
                InvalidOptions,
                "output {port} is {ty}, and boxes have four numbers; check the roles"
            ));
        }
        if self.description.content_kind() != Some(BOXES) {
            self.description.set_content_kind(BOXES);
            *self.description.property("index") = json!(USUAL_BOX_ORDER);
            *self.description.property("type") = "BOUNDARIES".into();
            *self.description.property("coordinate_type") = "RATIO".into();
        }
        if let Some(order) = &self.settings.box_order {
            *self.description.property("index") = json!(order.value);
        }
        Ok(())
    }

    /// An integer output, such as an argmax, holds class numbers as a detector's classes do.
    fn holds_class_numbers(&self) -> bool {
        let is_quantized = self.port.graph.quantization(self.port.value).is_some();
        self.role.is_some() || (self.port.dtype().is_integer() && !is_quantized)
    }

    /// The number of classes, if the graph or else the labels tell it.
    fn classes(&self) -> Option<usize> {
        let in_graph = if self.holds_class_numbers() {
            detected_classes(self.port)
        } else {
            self.port.depth()
        };
        in_graph.or(self
            .settings
            .labels
            .as_ref()
            .map(|labels| labels.value.len()))
    }

    fn add_labels(&mut self, stem: &str, archive: &mut Archive) -> Result<()> {
        let settings = self.settings;
        if let Some(labels) = &settings.labels {
            self.add_label_file(labels, None, stem, archive)?;
        }
        for (locale, names) in settings.display_names.iter().flat_map(|given| &given.value) {
            self.add_label_file(names, Some(locale), &format!("{stem}.{locale}"), archive)?;
        }
        Ok(())
    }

    /// The file takes the place of the one for the same locale. Without a locale, it holds the labels proper.
    fn add_label_file(
        &mut self,
        labels: &Labels,
        locale: Option<&str>,
        stem: &str,
        archive: &mut Archive,
    ) -> Result<()> {
        self.check_count(labels)?;
        let text = labels.value.join("\n") + "\n";
        let kind = if self.holds_class_numbers() {
            "TENSOR_VALUE_LABELS"
        } else {
            "TENSOR_AXIS_LABELS"
        };

        let earlier = match locale {
            Some(locale) => self
                .description
                .label_files()
                .skip(1)
                .find(|file| file["locale"] == locale),
            None => self.description.label_files().next(),
        };
        match earlier {
            Some(file) => {
                archive.release(file["name"].as_str().unwrap_or_default());
                file["name"] = archive.add(stem, text).into();
            }
            None => {
                let name = archive.add(stem, text);
                self.description
                    .add_file(json!({ "name": name, "type": kind, "locale": locale }));
            }
        }
        Ok(())
    }

    fn check_count(&self, labels: &Labels) -> Result<()> {
        let count = labels.value.len();
        let Some(classes) = self.classes().filter(|&classes| classes != count) else {
            return Ok(());
        };
        let fix = if self.role.is_some() && count - 1 == classes {
            "a detector's classes leave out the background; remove its label"
        } else {
            "give one label for each class, in the model's order"
        };
        Err(labels.error(format!(
            "it has {count} labels, and output {} has {classes} classes\n{fix}",
            self.port
        )))
    }
}

fn detected_classes(port: &Port) -> Option<usize> {
    let options = Flex::decode(&post_processing(port)?.attrs.get(CUSTOM_OPTIONS)).ok()?;
    options
        .get("num_classes")
        .number()
        .map(|count| count as usize)
}

//! Joins what the source file said, what the user says and what the graph shows, and puts the result into a module.
//!
//! The user's word replaces the file's on the same subject. The graph only fills in what neither has said.
//!
//! A model that MediaPipe would refuse gets a warning, since other software reads metadata too. One that it would run
//! with wrong results is an error.

use super::archive::Archive;
use super::description::Description;
use super::normalization::Normalization;
use super::port::{Port, by_port};
use super::request::{Request, Role};
use super::{BUFFER, inputs, outputs, wire};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::error;
use crate::ir::{Module, Origin};
use crate::ops::Builder;
use crate::tensor::DType;
use anyhow::{Context, Result};
use bytes::Bytes;
use serde_json::{Value, json};

const INPUTS: &str = "input_tensor_metadata";
const OUTPUTS: &str = "output_tensor_metadata";
const GROUPS: &str = "output_tensor_groups";

/// Adds to the module's metadata and archive. `source` is the file that it has them from, if it is made from one.
pub fn attach(
    module: &mut Module,
    source: Option<&Module>,
    request: &Request,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    let mut metadata = match source {
        Some(source) => kept_metadata(source, module)?,
        None => Value::Null,
    };
    let archive = Archive::new(module.archive.clone(), &metadata);
    let mut archive = archive.context("the archive behind the model cannot be read")?;
    compose(&mut metadata, &mut archive, module, request, warnings)
        .with_context(|| request.origin.clone())?;

    module.metadata.retain(|(name, _)| name != BUFFER);
    module
        .metadata
        .push((BUFFER.into(), wire::encode(&metadata).into()));
    module.archive = archive.finish()?;
    Ok(())
}

/// Casts a detector's integer count, since MediaPipe reads only floats.
pub fn count_in_floats(module: &mut Module, request: &Request) -> Result<()> {
    let position = count_position(module, request).with_context(|| request.origin.clone())?;
    let Some(position) = position else {
        return Ok(());
    };
    let graph = &mut module.graphs[module.entries[0].graph];
    let mut results = graph.outputs().to_vec();
    if !matches!(graph.dtype(results[position]), DType::I32 | DType::I64) {
        return Ok(());
    }
    results[position] =
        Builder::new(graph, Origin::default()).cast(results[position], DType::F32)?;
    graph.set_outputs(&results);
    Ok(())
}

fn count_position(module: &Module, request: &Request) -> Result<Option<usize>> {
    let ports = Port::outputs(module);
    let settings = by_port(&ports, &request.outputs)?;
    let roles = outputs::roles(&ports, &settings, &descriptions(&Value::Null, ports.len()))?;
    Ok(roles.iter().position(|&role| role == Some(Role::Count)))
}

fn buffer(module: &Module) -> Option<&Bytes> {
    let (_, buffer) = module.metadata.iter().find(|(name, _)| name == BUFFER)?;
    Some(buffer)
}

/// The source's metadata, with its tensors in the module's order.
fn kept_metadata(source: &Module, module: &Module) -> Result<Value> {
    let Some(buffer) = buffer(source) else {
        return Ok(Value::Null);
    };
    let mut metadata = wire::decode_whole(buffer)
        .with_context(|| format!("--metadata cannot add to the file's {BUFFER}"))?;

    let before = &source.entries[0];
    let after = &module.entries[0];
    let Some(subgraph) = metadata["subgraph_metadata"].get_mut(0) else {
        return Ok(metadata);
    };
    if before.key != after.key {
        // It describes a signature that the user has left out.
        *subgraph = json!({});
        return Ok(metadata);
    }
    subgraph[INPUTS] = reordered(&subgraph[INPUTS], &before.inputs, &after.inputs);
    subgraph[OUTPUTS] = reordered(&subgraph[OUTPUTS], &before.outputs, &after.outputs);
    Ok(metadata)
}

fn reordered(tensors: &Value, old_names: &[String], new_names: &[String]) -> Value {
    if old_names == new_names {
        return tensors.clone();
    }
    let description = |name: &String| {
        let position = old_names.iter().position(|own| own == name)?;
        tensors.get(position).cloned()
    };
    new_names.iter().map(description).collect()
}

fn descriptions(tensors: &Value, count: usize) -> Vec<Description> {
    (0..count)
        .map(|position| Description(tensors[position].clone()))
        .collect()
}

fn compose(
    metadata: &mut Value,
    archive: &mut Archive,
    module: &Module,
    request: &Request,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    if metadata["subgraph_metadata"].get(0).is_none() {
        metadata["subgraph_metadata"] = json!([{}]);
    }
    let subgraph = &mut metadata["subgraph_metadata"][0];

    let input_ports = Port::inputs(module);
    let mut inputs = descriptions(&subgraph[INPUTS], input_ports.len());
    let settings = by_port(&input_ports, &request.inputs)?;
    inputs::describe(
        &mut inputs,
        &input_ports,
        settings,
        &request.any_input,
        warnings,
    )?;

    let output_ports = Port::outputs(module);
    let mut outputs = descriptions(&subgraph[OUTPUTS], output_ports.len());
    let settings = by_port(&output_ports, &request.outputs)?;
    let is_detector = outputs::describe(
        &mut outputs,
        &output_ports,
        settings,
        &request.any_output,
        archive,
        warnings,
    )?;
    warnings.extend(too_many_subgraphs(module));

    let task = Task::of(&inputs, &output_ports, is_detector);
    subgraph[INPUTS] = inputs.into_iter().map(|input| input.0).collect();
    subgraph[OUTPUTS] = outputs.into_iter().map(|output| output.0).collect();
    if is_detector && subgraph[GROUPS].is_null() {
        subgraph[GROUPS] = json!([outputs::detection_group()]);
    }

    if metadata["name"].is_null() {
        metadata["name"] = task.name.into();
    }
    let stated_parser = metadata["min_parser_version"].as_str();
    if stated_parser.is_none_or(|stated| version(stated) < version(task.oldest_parser)) {
        metadata["min_parser_version"] = task.oldest_parser.into();
    }
    for (key, text) in &request.about {
        metadata[key] = text.clone();
    }
    Ok(())
}

fn version(text: &str) -> Vec<u32> {
    text.split('.')
        .map_while(|number| number.parse().ok())
        .collect()
}

fn too_many_subgraphs(module: &Module) -> Option<Diagnostic> {
    let count = module.graphs.len();
    let fix = if module.entries.len() > 1 {
        "pass --signature"
    } else {
        "loops, branches and state each add some"
    };
    (count > 1).then(|| {
        diagnostic!(
            MediaPipeLimit,
            "MediaPipe takes only a model with one subgraph, and this has {count}"
        )
        .remedy(fix)
    })
}

/// What a model is for, as far as its inputs and outputs show.
struct Task {
    name: &'static str,
    /// The first version of the metadata's schema that has all that describes it.
    oldest_parser: &'static str,
}

impl Task {
    fn of(inputs: &[Description], outputs: &[Port], is_detector: bool) -> Task {
        let takes = |kind: &str| {
            inputs
                .iter()
                .any(|input| input.content_kind() == Some(kind))
        };
        let is_one_row = |port: &Port| {
            port.sizes()
                .iter()
                .rev()
                .skip(1)
                .all(|size| size.abs() == 1)
        };
        let classifies = outputs.iter().all(is_one_row);

        let name = if is_detector {
            "object detector"
        } else if classifies && takes(inputs::IMAGE) {
            "image classifier"
        } else if classifies && takes(inputs::AUDIO) {
            "audio classifier"
        } else {
            "model"
        };
        let oldest_parser = if takes(inputs::AUDIO) {
            "1.3.0"
        } else if is_detector {
            "1.2.0"
        } else {
            "1.0.0"
        };
        Task {
            name,
            oldest_parser,
        }
    }
}

/// Checks that the metadata which `module` has kept unchanged from the file `source` is still true of it.
pub fn check_carried(source: &Module, module: &Module) -> Result<()> {
    let Some(buffer) = buffer(module) else {
        return Ok(());
    };
    let before = &source.entries[0];
    let after = &module.entries[0];
    if before.key != after.key || before.inputs != after.inputs || before.outputs != after.outputs {
        return Err(error!(
            InvalidOptions,
            "the metadata describes the first signature's tensors by position, and those change\npass --metadata '{{}}' to bring it up to date"
        ));
    }

    let metadata = wire::decode(buffer).unwrap_or_default();
    let ports = Port::inputs(module);
    let descriptions = descriptions(&metadata["subgraph_metadata"][0][INPUTS], ports.len());
    for ((port, old_port), description) in ports.iter().zip(Port::inputs(source)).zip(descriptions)
    {
        if port.dtype() != old_port.dtype()
            && let Some(normalization) = Normalization::stated(&description)
            && let Some(problem) = normalization.conflict(port)
        {
            return Err(error!(
                InvalidOptions,
                "{problem}, or pass --metadata with another 'mean' and 'std'"
            ));
        }
    }
    Ok(())
}

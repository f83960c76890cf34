//! Joins what the user says with what the graph shows, and puts the result into a module.
//!
//! A model that MediaPipe would refuse gets a warning, since other software reads metadata too. One that it would run
//! with wrong results is an error.

use super::request::{Given, Request};
use super::{BUFFER, inputs, outputs, wire};
use crate::error::{error, listed, printable, suggestion};
use crate::ir::{Graph, Module, Value};
use crate::tensor::DType;
use anyhow::{Context, Result};
use serde_json::json;
use std::io::{Cursor, Write};

/// An input or an output of the first subgraph, which is the one that metadata describes.
#[derive(Clone, Copy)]
pub struct Port<'a> {
    pub graph: &'a Graph,
    pub name: &'a str,
    pub value: Value,
}

impl Port<'_> {
    pub fn dtype(&self) -> DType {
        self.graph.dtype(self.value)
    }

    /// -1 for an open size, and none for an open rank.
    pub fn sizes(&self) -> Vec<i64> {
        self.graph.ty(self.value).sizes().unwrap_or_default()
    }

    /// The size of the last axis, if it is known.
    pub fn depth(&self) -> Option<usize> {
        usize::try_from(*self.sizes().last()?).ok()
    }
}

impl std::fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "'{}'", printable(self.name))
    }
}

fn ports(module: &Module) -> [Vec<Port<'_>>; 2] {
    let (entry, graph) = (&module.entries[0], &module.graphs[module.entries[0].graph]);
    [
        (&entry.inputs, &graph.inputs[..]),
        (&entry.outputs, graph.outputs()),
    ]
    .map(|(names, values)| {
        names
            .iter()
            .zip(values)
            .map(|(name, &value)| Port { graph, name, value })
            .collect()
    })
}

/// Replaces any metadata that the module has.
pub fn attach(module: &mut Module, request: &Request, warnings: &mut Vec<String>) -> Result<()> {
    let (metadata, files) =
        compose(module, request, warnings).with_context(|| request.origin.clone())?;
    module.metadata.retain(|(name, _)| name != BUFFER);
    module
        .metadata
        .push((BUFFER.into(), wire::encode(&metadata).into()));
    module.archive = if files.is_empty() {
        None
    } else {
        Some(archive(&files)?.into())
    };
    Ok(())
}

/// A name in the archive, and the text.
pub type Files = Vec<(String, String)>;

fn compose(
    module: &Module,
    request: &Request,
    warnings: &mut Vec<String>,
) -> Result<(serde_json::Value, Files)> {
    let [input_ports, output_ports] = ports(module);
    let inputs = inputs::describe(
        &input_ports,
        by_port(&input_ports, &request.inputs)?,
        &request.any_input,
        warnings,
    )?;
    let outputs::Outputs {
        tensors,
        group,
        files,
    } = outputs::describe(
        &output_ports,
        by_port(&output_ports, &request.outputs)?,
        &request.any_output,
        warnings,
    )?;
    if module.graphs.len() > 1 {
        let fix = if module.entries.len() > 1 {
            "pass --signature"
        } else {
            "loops, branches and state each add some"
        };
        warnings.push(format!(
            "MediaPipe takes only a model with one subgraph, and this has {}; {fix}",
            module.graphs.len()
        ));
    }

    let takes = |content: &str| {
        inputs
            .iter()
            .any(|input| input["content"]["content_properties_type"] == content)
    };
    let (takes_image, takes_audio) = (takes("ImageProperties"), takes("AudioProperties"));
    let classifies = output_ports.iter().all(|port| {
        port.sizes()
            .iter()
            .rev()
            .skip(1)
            .all(|size| size.abs() == 1)
    });
    let name = match group {
        Some(_) => "object detector",
        None if classifies && takes_image => "image classifier",
        None if classifies && takes_audio => "audio classifier",
        None => "model",
    };
    let oldest_parser = if takes_audio {
        "1.3.0"
    } else {
        group.as_ref().map_or("1.0.0", |_| "1.2.0")
    };
    let subgraph = json!({
        "input_tensor_metadata": inputs,
        "output_tensor_metadata": tensors,
        "output_tensor_groups": group.map(|group| [group]),
    });
    let mut metadata = json!({ "name": name, "subgraph_metadata": [subgraph], "min_parser_version": oldest_parser });
    request
        .about
        .iter()
        .for_each(|(key, text)| metadata[key] = text.clone());
    Ok((metadata, files))
}

/// What the request says of each port, which it may call by its name in the signature or by its tensor's.
fn by_port<T: Clone + Default>(ports: &[Port], named: &[Given<(String, T)>]) -> Result<Vec<T>> {
    let mut found = vec![None; ports.len()];
    for given in named {
        let (name, names) = (given.value.0.as_str(), ports.iter().map(|port| port.name));
        let by_tensor = || {
            ports
                .iter()
                .position(|port| port.graph.value_name(port.value) == Some(name))
        };
        let Some(position) = names.clone().position(|own| own == name).or_else(by_tensor) else {
            let (all, nearest) = (listed(names.clone()), suggestion(name, names));
            return Err(given.error(format!(
                "the model has no such tensor; it has {all}{nearest}"
            )));
        };
        if found[position].replace(given.value.1.clone()).is_some() {
            return Err(given.error(format!(
                "it describes {} a second time; keep one",
                ports[position]
            )));
        }
    }
    Ok(found.into_iter().map(Option::unwrap_or_default).collect())
}

/// Gives a key from the top of the JSON to the only port among `candidates`.
pub fn inherit<S, T: Clone>(
    top: &Option<Given<T>>,
    (settings, candidates): (&mut [S], &[usize]),
    section: &str,
    field: fn(&mut S) -> &mut Option<Given<T>>,
) -> Result<()> {
    let Some(given) = top else { return Ok(()) };
    let &[only] = candidates else {
        return Err(given.error(format!(
            "the model has {} {section} that it could mean\nput it under the one that it is for, as in \
             {{\"{section}\": {{\"NAME\": {{\"{}\": ...}}}}}}",
            candidates.len(),
            given.key
        )));
    };
    let earlier = field(&mut settings[only]).replace(given.clone());
    earlier.map_or(Ok(()), |earlier| {
        Err(earlier.error(format!("'{}' says this too; keep one", given.key)))
    })
}

/// MediaPipe reads the files in place, so they are not compressed. They have no date, so that the bytes repeat.
fn archive(files: &Files) -> Result<Vec<u8>> {
    let options =
        zip::write::SimpleFileOptions::DEFAULT.compression_method(zip::CompressionMethod::Stored);
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in files {
        archive.start_file(name, options.system(zip::System::Unix))?;
        archive.write_all(text.as_bytes())?;
    }
    Ok(archive.finish()?.into_inner())
}

/// Checks that the metadata which `module` has kept from the file `old` is still true of it.
pub fn check_carried(old: &Module, module: &Module) -> Result<()> {
    let Some((_, buffer)) = module.metadata.iter().find(|(name, _)| name == BUFFER) else {
        return Ok(());
    };
    let stale = |problem: String| {
        error!(
            InvalidOptions,
            "{problem}\npass --metadata to replace the file's metadata"
        )
    };
    let [before, after] = [old, module].map(|module| &module.entries[0]);
    if (&before.key, &before.inputs, &before.outputs) != (&after.key, &after.inputs, &after.outputs)
    {
        return Err(stale(
            "the metadata describes the first signature's tensors by position, and those change"
                .into(),
        ));
    }
    let metadata = wire::decode(buffer).unwrap_or_default();
    let ([old_inputs, _], [inputs, _]) = (ports(old), ports(module));
    for (index, port) in inputs
        .iter()
        .enumerate()
        .filter(|(index, port)| port.dtype() != old_inputs[*index].dtype())
    {
        let units =
            metadata["subgraph_metadata"][0]["input_tensor_metadata"][index]["process_units"]
                .as_array();
        let normalization = units
            .into_iter()
            .flatten()
            .find_map(|unit| inputs::Normalization::from_json(&unit["options"]));
        if let Some(problem) = normalization.and_then(|normalization| normalization.conflict(port))
        {
            return Err(stale(problem));
        }
    }
    Ok(())
}

//! The differences that an app sees: what it calls, and what the runtime must have.

use super::{Change, ChangeKind};
use crate::error::listed;
use crate::ir::{Entry, Graph, Module, Type, Value};
use crate::kernels::Release;
use crate::schema::Code;
use crate::tensor::Quantization;
use crate::tflite::op_versions;

/// Entries pair by key. Two models with one entry each pair whatever their keys.
pub fn entry_pairs<'a>(first: &'a Module, second: &'a Module) -> Vec<(&'a Entry, &'a Entry)> {
    if let ([own], [other]) = (&first.entries[..], &second.entries[..]) {
        return vec![(own, other)];
    }
    let with_partner = |own: &'a Entry| {
        let other = second.entries.iter().find(|other| other.key == own.key)?;
        Some((own, other))
    };
    first.entries.iter().filter_map(with_partner).collect()
}

/// Pairs two lists' positions by name, and what is left of them in order.
pub fn port_pairs(first: &[String], second: &[String]) -> Vec<(usize, usize)> {
    let mut free: Vec<_> = (0..second.len()).collect();
    let take_namesake = |name: &String| {
        let position = free.iter().position(|&other| second[other] == *name)?;
        Some(free.remove(position))
    };
    let namesakes: Vec<_> = first.iter().map(take_namesake).collect();

    let mut rest = free.into_iter();
    let mut pairs = Vec::new();
    for (own, namesake) in namesakes.into_iter().enumerate() {
        if let Some(other) = namesake.or_else(|| rest.next()) {
            pairs.push((own, other));
        }
    }
    pairs
}

pub fn interface_changes(first: &Module, second: &Module) -> Vec<Change> {
    let mut changes = Vec::new();
    if !keys(first).eq(keys(second)) {
        let detail = format!(
            "{} -> {}",
            listed(keys(first).flatten()),
            listed(keys(second).flatten())
        );
        changes.push(Change::new(ChangeKind::Interface, "signatures", detail));
    }
    for (own, other) in entry_pairs(first, second) {
        let scope = match &own.key {
            Some(key) if first.entries.len() > 1 => format!("{key}: "),
            _ => String::new(),
        };
        changes.extend(port_changes(
            &format!("{scope}input"),
            Ports::inputs(first, own),
            Ports::inputs(second, other),
        ));
        changes.extend(port_changes(
            &format!("{scope}output"),
            Ports::outputs(first, own),
            Ports::outputs(second, other),
        ));
    }
    changes
}

fn keys(module: &Module) -> impl Iterator<Item = Option<&String>> {
    module.entries.iter().map(|entry| entry.key.as_ref())
}

/// The inputs or the outputs of an entry.
struct Ports<'a> {
    graph: &'a Graph,
    names: &'a [String],
    values: &'a [Value],
}

impl<'a> Ports<'a> {
    fn inputs(module: &'a Module, entry: &'a Entry) -> Self {
        let graph = &module.graphs[entry.graph];
        Ports {
            graph,
            names: &entry.inputs,
            values: &graph.inputs,
        }
    }

    fn outputs(module: &'a Module, entry: &'a Entry) -> Self {
        let graph = &module.graphs[entry.graph];
        Ports {
            graph,
            names: &entry.outputs,
            values: graph.outputs(),
        }
    }

    fn tensor_name(&self, position: usize) -> &str {
        self.graph.value_name(self.values[position]).unwrap_or("")
    }

    fn ty(&self, position: usize) -> &Type {
        self.graph.ty(self.values[position])
    }
}

fn port_changes(role: &str, before: Ports, after: Ports) -> Vec<Change> {
    let pairs = port_pairs(before.names, after.names);
    let mut changes = Vec::new();
    let mut note = |name: &str, detail: String| {
        changes.push(Change::new(
            ChangeKind::Interface,
            &format!("{role} '{name}'"),
            detail,
        ))
    };

    for (position, name) in before.names.iter().enumerate() {
        if !pairs.iter().any(|&(own, _)| own == position) {
            note(name, "removed".into());
        }
    }
    for (position, name) in after.names.iter().enumerate() {
        if !pairs.iter().any(|&(_, other)| other == position) {
            note(name, "added".into());
        }
    }
    for (own, other) in pairs {
        let name = &before.names[own];
        if *name != after.names[other] {
            note(name, format!("renamed to '{}'", after.names[other]));
        } else if before.tensor_name(own) != after.tensor_name(other) {
            note(
                name,
                format!(
                    "tensor name '{}' -> '{}'",
                    before.tensor_name(own),
                    after.tensor_name(other)
                ),
            );
        }
        if own != other {
            note(name, format!("position {own} -> {other}"));
        }
        if let Some(detail) = type_change(before.ty(own), after.ty(other)) {
            note(name, detail);
        }
    }
    changes
}

/// How a tensor's dtype, shape and quantization changed.
pub fn type_change(before: &Type, after: &Type) -> Option<String> {
    let mut details = Vec::new();
    // Old files do not tell a scalar from a tensor of unknown rank.
    if before.dtype != after.dtype
        || before.sizes().unwrap_or_default() != after.sizes().unwrap_or_default()
    {
        details.push(format!("{before} -> {after}"));
    }
    if before.quantization != after.quantization {
        details.push(quantization_change(
            before.quantization.as_deref(),
            after.quantization.as_deref(),
        ));
    }
    (!details.is_empty()).then(|| details.join("; "))
}

fn quantization_change(before: Option<&Quantization>, after: Option<&Quantization>) -> String {
    if let (Some(before), Some(after)) = (before, after)
        && before.is_per_channel()
        && before.axis == after.axis
        && before.scales.len() == after.scales.len()
    {
        let differs = |&at: &usize| before.of_run(at) != after.of_run(at);
        let channels = before.scales.len();
        return format!(
            "{} of {channels} scales or zero points differ",
            (0..channels).filter(differs).count()
        );
    }
    let text =
        |side: Option<&Quantization>| side.map_or("not quantized".into(), ToString::to_string);
    format!("{} -> {}", text(before), text(after))
}

pub fn runtime_changes(first: &Module, second: &Module) -> Vec<Change> {
    let before = op_versions(first);
    let after = op_versions(second);
    let mut changes = Vec::new();
    let [old, new] = [first, second].map(Release::oldest_for);
    if old != new {
        let text = |release: Option<Release>| release.map_or("any".into(), Release::in_full);
        let detail = format!("{} -> {}", text(old), text(new));
        changes.push(Change::new(ChangeKind::Runtime, "oldest runtime", detail));
    }
    for (opcode, version) in &after {
        let detail = match before.get(opcode) {
            Some(earlier) if earlier == version => continue,
            Some(earlier) => format!("version {earlier} -> {version}"),
            None if opcode.custom_name.starts_with("Flex") => {
                "now needed, from the Flex delegate".into()
            }
            None if opcode.code == Code::Custom => "now needed, as a custom op".into(),
            None => format!("now needed, at version {version}"),
        };
        changes.push(Change::new(ChangeKind::Runtime, opcode.name(), detail));
    }
    changes
}

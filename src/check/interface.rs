//! The differences that an app sees: what it calls, and what the runtime must have.

use super::{Change, ChangeKind};
use crate::error::listed;
use crate::ir::{Entry, Graph, Module, Value};
use crate::schema::Code;
use crate::tflite::{min_runtime, op_versions};
use anyhow::Result;

/// Entries pair by key. Two models with one entry each pair whatever their keys.
pub fn entry_pairs<'a>(first: &'a Module, second: &'a Module) -> Vec<(&'a Entry, &'a Entry)> {
    if let ([own], [other]) = (&first.entries[..], &second.entries[..]) {
        return vec![(own, other)];
    }
    first
        .entries
        .iter()
        .filter_map(|own| {
            Some((
                own,
                second.entries.iter().find(|other| other.key == own.key)?,
            ))
        })
        .collect()
}

/// Pairs two lists' positions by name, and what is left of them in order.
pub fn port_pairs(first: &[String], second: &[String]) -> Vec<(usize, usize)> {
    let mut free: Vec<_> = (0..second.len()).collect();
    let by_name = |name: &String| {
        free.iter()
            .position(|&other| second[other] == *name)
            .map(|position| free.remove(position))
    };
    let named: Vec<_> = first.iter().map(by_name).collect();
    let mut rest = free.into_iter();
    named
        .into_iter()
        .enumerate()
        .filter_map(|(own, other)| Some((own, other.or_else(|| rest.next())?)))
        .collect()
}

pub fn interface_changes(first: &Module, second: &Module) -> Vec<Change> {
    let keys =
        |module: &Module| listed(module.entries.iter().filter_map(|entry| entry.key.as_ref()));
    let all_keys = |module: &Module| {
        module
            .entries
            .iter()
            .map(|entry| entry.key.clone())
            .collect::<Vec<_>>()
    };
    let mut changes = Vec::new();
    if all_keys(first) != all_keys(second) {
        changes.push(Change::new(
            ChangeKind::Interface,
            "signatures",
            format!("{} -> {}", keys(first), keys(second)),
        ));
    }
    for (own, other) in entry_pairs(first, second) {
        let graphs = [&first.graphs[own.graph], &second.graphs[other.graph]];
        let scope = own
            .key
            .as_ref()
            .filter(|_| first.entries.len() > 1)
            .map_or(String::new(), |key| format!("{key}: "));
        port_changes(
            &format!("{scope}input"),
            graphs,
            [&own.inputs, &other.inputs],
            graphs.map(|graph| &graph.inputs[..]),
            &mut changes,
        );
        port_changes(
            &format!("{scope}output"),
            graphs,
            [&own.outputs, &other.outputs],
            graphs.map(Graph::outputs),
            &mut changes,
        );
    }
    changes
}

fn port_changes(
    role: &str,
    graphs: [&Graph; 2],
    names: [&[String]; 2],
    values: [&[Value]; 2],
    changes: &mut Vec<Change>,
) {
    let pairs = port_pairs(names[0], names[1]);
    let mut note = |name: &str, detail: String| {
        changes.push(Change::new(
            ChangeKind::Interface,
            &format!("{role} '{name}'"),
            detail,
        ))
    };
    (0..names[0].len())
        .filter(|own| pairs.iter().all(|pair| pair.0 != *own))
        .for_each(|own| note(&names[0][own], "removed".into()));
    (0..names[1].len())
        .filter(|other| pairs.iter().all(|pair| pair.1 != *other))
        .for_each(|other| note(&names[1][other], "added".into()));
    for (own, other) in pairs {
        let (name, pair) = (&names[0][own], [values[0][own], values[1][other]]);
        let tensor_names = [0, 1].map(|side| graphs[side].value_name(pair[side]).unwrap_or(""));
        if *name != names[1][other] {
            note(name, format!("renamed to '{}'", names[1][other]));
        } else if tensor_names[0] != tensor_names[1] {
            note(
                name,
                format!("tensor name '{}' -> '{}'", tensor_names[0], tensor_names[1]),
            );
        }
        if own != other {
            note(name, format!("position {own} -> {other}"));
        }
        tensor_changes(graphs, pair)
            .into_iter()
            .for_each(|detail| note(name, detail));
    }
}

/// How the type and the quantization of a tensor changed.
pub fn tensor_changes(graphs: [&Graph; 2], values: [Value; 2]) -> Option<String> {
    let [before, after] = [0, 1].map(|side| graphs[side].ty(values[side]));
    let mut details = Vec::new();
    // Old files do not tell a scalar from a tensor of unknown rank.
    if before.dtype != after.dtype
        || before.sizes().unwrap_or_default() != after.sizes().unwrap_or_default()
    {
        details.push(format!("{before} -> {after}"));
    }
    match [0, 1].map(|side| graphs[side].quantization(values[side])) {
        [before, after] if before == after => {}
        [Some(before), Some(after)]
            if before.is_per_channel()
                && (before.axis, before.scales.len()) == (after.axis, after.scales.len()) =>
        {
            let differs = |&at: &usize| {
                (before.scales[at], before.zero_points[at])
                    != (after.scales[at], after.zero_points[at])
            };
            details.push(format!(
                "{} of {} scales or zero points differ",
                (0..before.scales.len()).filter(differs).count(),
                before.scales.len()
            ));
        }
        both => details.push(
            both.map(|side| side.map_or("not quantized".into(), ToString::to_string))
                .join(" -> "),
        ),
    }
    (!details.is_empty()).then(|| details.join("; "))
}

pub fn runtime_changes(first: &Module, second: &Module) -> Result<Vec<Change>> {
    let (before, after) = (op_versions(first)?, op_versions(second)?);
    let mut changes = Vec::new();
    if min_runtime(&before) != min_runtime(&after) {
        let detail = [&before, &after]
            .map(|versions| min_runtime(versions).unwrap_or("any".into()))
            .join(" -> ");
        changes.push(Change::new(ChangeKind::Runtime, "oldest runtime", detail));
    }
    for (op @ (code, name), version) in &after {
        let detail = match before.get(op) {
            Some(earlier) if earlier == version => continue,
            Some(earlier) => format!("version {earlier} -> {version}"),
            None if name.starts_with("Flex") => "now needed, from the Flex delegate".into(),
            None if *code == Code::Custom => "now needed, as a custom op".into(),
            None => format!("now needed, at version {version}"),
        };
        changes.push(Change::new(ChangeKind::Runtime, name, detail));
    }
    Ok(changes)
}

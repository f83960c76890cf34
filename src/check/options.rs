//! An op's options, in a form that can be compared and shown.

use crate::flexbuffer::Flex;
use crate::ir::{Attr, CUSTOM_OPTIONS, KEPT, OPAQUE, Op, STATED_VERSION};
use crate::text::option_value;
use std::collections::{BTreeMap, BTreeSet};

/// The options of MaxUnpooling2D are a C struct of these integers.
const UNPOOLING_FIELDS: [&str; 6] = [
    "padding",
    "stride_w",
    "stride_h",
    "filter_width",
    "filter_height",
    "activation",
];

/// The options that belong to the op itself, as opposed to its place in a file.
pub fn own_options(op: &Op) -> impl Iterator<Item = (&'static str, &Attr)> {
    let is_bookkeeping = |name: &str| {
        [STATED_VERSION.name, OPAQUE.name, KEPT.name].contains(&name) || names_graph(name)
    };
    op.attrs
        .iter()
        .filter(move |(name, _)| !is_bookkeeping(name))
}

fn names_graph(option: &str) -> bool {
    option.ends_with("subgraph_index")
}

/// A line for each option that differs.
pub fn option_changes(before: &Op, after: &Op) -> Vec<String> {
    if own_options(before).eq(own_options(after)) {
        return Vec::new();
    }
    let before = as_text(before);
    let after = as_text(after);
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();

    let mut changes = Vec::new();
    for name in names
        .into_iter()
        .filter(|&name| before.get(name) != after.get(name))
    {
        let old = before.get(name).map_or("unset", String::as_str);
        let new = after.get(name).map_or("unset", String::as_str);
        changes.push(format!("{name}: {old} -> {new}"));
    }
    changes
}

/// An op's options by name, with defaults filled in and a custom op's bytes decoded.
fn as_text(op: &Op) -> BTreeMap<String, String> {
    let bytes = op.attrs.get(CUSTOM_OPTIONS);
    if op.name() == "MaxUnpooling2D" {
        let fields = UNPOOLING_FIELDS.into_iter().zip(bytes.as_chunks().0);
        return fields
            .map(|(name, &field)| (name.into(), i32::from_le_bytes(field).to_string()))
            .collect();
    }
    if let Ok(Flex::Map(entries)) = Flex::decode(&bytes) {
        return entries
            .into_iter()
            .map(|(name, value)| (name, flex_text(&value)))
            .collect();
    }
    let scalars = op
        .code
        .fields()
        .iter()
        .filter(|field| !field.is_vector && !names_graph(field.name));
    let defaults = scalars.map(|field| (field.name, Attr::Int(field.default)));
    let given = own_options(op).map(|(name, attr)| (name, attr.clone()));
    defaults
        .chain(given)
        .map(|(name, attr)| (name.into(), option_value(op.code, name, &attr)))
        .collect()
}

/// Kernels read a flag from an integer too, and floats in single precision.
fn flex_text(value: &Flex) -> String {
    match value {
        Flex::String(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        Flex::Int(value) => value.to_string(),
        Flex::Ints(values) => format!("{values:?}"),
        Flex::Floats(values) => format!(
            "{:?}",
            values.iter().map(|&value| value as f32).collect::<Vec<_>>()
        ),
        Flex::Vector(items) => format!(
            "[{}]",
            items.iter().map(flex_text).collect::<Vec<_>>().join(", ")
        ),
        other => other.number().map_or_else(
            || format!("{other:?}"),
            |number| (number as f32).to_string(),
        ),
    }
}

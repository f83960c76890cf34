//! The differences in what two files carry beside their graphs.

use super::{Change, ChangeKind};
use crate::ir::Module;
use crate::metadata::{BUFFER, Field, StoredMetadata};
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// These follow from the rest of the file, or say only which program wrote it.
const INCIDENTAL: [&str; 3] = [
    "min_runtime_version",
    "buffer_location",
    "CONVERSION_METADATA",
];
const ARCHIVE: &str = "appended archive";

pub fn metadata_changes(first: &Module, second: &Module) -> Vec<Change> {
    // Task metadata that only one side has, or that cannot be read, is compared as bytes.
    let tasks = [first, second].map(|module| StoredMetadata::read(module).ok().flatten());
    let [Some(before), Some(after)] = &tasks else {
        return blob_changes(first, second, &[]);
    };
    [
        field_changes(&before.fields, &after.fields),
        blob_changes(first, second, &[BUFFER, ARCHIVE]),
    ]
    .concat()
}

fn blob_changes(first: &Module, second: &Module, skipped: &[&str]) -> Vec<Change> {
    let items = |module: &Module| -> BTreeMap<String, _> {
        let all = module.metadata.iter().cloned().chain(
            module
                .archive
                .clone()
                .map(|archive| (ARCHIVE.into(), archive)),
        );
        all.filter(|(name, _)| !INCIDENTAL.iter().chain(skipped).any(|other| other == name))
            .collect()
    };
    let (before, after) = (items(first), items(second));
    let change = |name: &String| match (before.get(name), after.get(name)) {
        (before, after) if before == after => None,
        (before, after) => Some(Change::new(
            ChangeKind::Metadata,
            name,
            before.map_or("added", |_| after.map_or("removed", |_| "changed")),
        )),
    };
    before
        .keys()
        .chain(after.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter_map(change)
        .collect()
}

fn field_changes(before: &[Field], after: &[Field]) -> Vec<Change> {
    let subject = |field: &Field| {
        format!("{} {}", field.owner, field.path)
            .trim_start()
            .to_string()
    };
    let change =
        |field: &Field, detail: String| Change::new(ChangeKind::Metadata, &subject(field), detail);
    let mut unmatched: FxHashMap<_, _> =
        after.iter().map(|field| (subject(field), field)).collect();
    let compare = |old: &Field| match unmatched.remove(&subject(old)) {
        Some(new) if new.value == old.value => None,
        Some(new) => Some(change(
            old,
            label_change(&old.value, &new.value).unwrap_or_else(|| format!("{old} -> {new}")),
        )),
        None => Some(change(old, format!("removed; it was {old}"))),
    };
    let changed: Vec<_> = before.iter().filter_map(compare).collect();
    let added = after
        .iter()
        .filter(|field| unmatched.contains_key(&subject(field)));
    changed
        .into_iter()
        .chain(added.map(|new| change(new, format!("added: {new}"))))
        .collect()
}

/// Names the first few places where two lists of names differ, which their beginnings may not show.
fn label_change(before: &Value, after: &Value) -> Option<String> {
    const SHOWN: usize = 3;
    let lists = [before.as_array()?, after.as_array()?];
    lists
        .iter()
        .all(|list| list.first().is_some_and(Value::is_string))
        .then_some(())?;
    let [old_len, new_len] = lists.map(Vec::len);
    let differing: Vec<_> = (0..old_len.max(new_len))
        .filter(|&at| lists[0].get(at) != lists[1].get(at))
        .collect();
    let place = |&at: &usize| {
        format!(
            "{at}: {}",
            lists
                .map(|list| list.get(at).map_or("none".into(), Value::to_string))
                .join(" -> ")
        )
    };
    let places = differing
        .iter()
        .take(SHOWN)
        .map(place)
        .collect::<Vec<_>>()
        .join(", ");
    let count = if old_len == new_len {
        format!("{} of {old_len} differ", differing.len())
    } else {
        format!("{old_len} -> {new_len} names")
    };
    Some(format!(
        "{count}; {places}{}",
        if differing.len() > SHOWN { ", ..." } else { "" }
    ))
}

//! The differences in what two files carry beside their graphs.

use super::{Change, ChangeKind};
use crate::ir::Module;
use crate::metadata::{BUFFER, Field, StoredMetadata};
use bytes::Bytes;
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
/// How many differing labels a change spells out.
const SHOWN_LABELS: usize = 3;

pub fn metadata_changes(first: &Module, second: &Module) -> Vec<Change> {
    // Task metadata that only one side has, or that cannot be read, is compared as bytes.
    let Ok(Some(before)) = StoredMetadata::read(first) else {
        return blob_changes(first, second, &[]);
    };
    let Ok(Some(after)) = StoredMetadata::read(second) else {
        return blob_changes(first, second, &[]);
    };

    let mut changes = field_changes(&before.fields, &after.fields);
    changes.extend(blob_changes(first, second, &[BUFFER, ARCHIVE]));
    changes
}

fn blob_changes(first: &Module, second: &Module, skipped: &[&str]) -> Vec<Change> {
    let before = blobs(first);
    let after = blobs(second);
    let names: BTreeSet<&str> = before.keys().chain(after.keys()).copied().collect();

    let mut changes = Vec::new();
    for name in names {
        if INCIDENTAL.contains(&name) || skipped.contains(&name) {
            continue;
        }
        let detail = match (before.get(name), after.get(name)) {
            (None, _) => "added",
            (_, None) => "removed",
            (old, new) if old != new => "changed",
            _ => continue,
        };
        changes.push(Change::new(ChangeKind::Metadata, name, detail));
    }
    changes
}

fn blobs(module: &Module) -> BTreeMap<&str, &Bytes> {
    let mut blobs = BTreeMap::new();
    for (name, bytes) in &module.metadata {
        blobs.insert(name.as_str(), bytes);
    }
    if let Some(archive) = &module.archive {
        blobs.insert(ARCHIVE, archive);
    }
    blobs
}

fn field_changes(before: &[Field], after: &[Field]) -> Vec<Change> {
    let mut unmatched: FxHashMap<_, _> =
        after.iter().map(|field| (subject(field), field)).collect();
    let mut changes = Vec::new();

    for old in before {
        let subject = subject(old);
        let detail = match unmatched.remove(&subject) {
            Some(new) if new.value == old.value => continue,
            Some(new) => {
                label_change(&old.value, &new.value).unwrap_or_else(|| format!("{old} -> {new}"))
            }
            None => format!("removed; it was {old}"),
        };
        changes.push(Change::new(ChangeKind::Metadata, &subject, detail));
    }

    for new in after {
        let subject = subject(new);
        if unmatched.contains_key(&subject) {
            changes.push(Change::new(
                ChangeKind::Metadata,
                &subject,
                format!("added: {new}"),
            ));
        }
    }
    changes
}

fn subject(field: &Field) -> String {
    let subject = format!("{} {}", field.owner, field.path);
    subject.trim_start().to_string()
}

/// Names the first few places where two lists of names differ, which their beginnings may not show.
fn label_change(before: &Value, after: &Value) -> Option<String> {
    let before = as_labels(before)?;
    let after = as_labels(after)?;
    let longest = before.len().max(after.len());
    let differing: Vec<_> = (0..longest)
        .filter(|&at| before.get(at) != after.get(at))
        .collect();

    let summary = if before.len() == after.len() {
        format!("{} of {longest} differ", differing.len())
    } else {
        format!("{} -> {} names", before.len(), after.len())
    };

    let mut places = Vec::new();
    for &at in differing.iter().take(SHOWN_LABELS) {
        let old = before.get(at).map_or("none".into(), Value::to_string);
        let new = after.get(at).map_or("none".into(), Value::to_string);
        places.push(format!("{at}: {old} -> {new}"));
    }
    if differing.len() > SHOWN_LABELS {
        places.push("...".into());
    }
    Some(format!("{summary}; {}", places.join(", ")))
}

fn as_labels(value: &Value) -> Option<&[Value]> {
    let list = value.as_array()?;
    list.first()?.is_string().then_some(list)
}

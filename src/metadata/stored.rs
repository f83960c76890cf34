//! The metadata that a file holds, whichever program wrote it.

use super::description::is_label_file;
use super::flatten::flatten;
use super::{BUFFER, wire};
use crate::error::printable;
use crate::ir::Module;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashSet;
use serde_json::{Map, Value, json};
use std::fmt;
use std::io::{Cursor, Read};
use std::sync::Arc;

/// Label files may be compressed, so a small model could otherwise fill the memory.
const MOST_LABEL_BYTES: u64 = 16 << 20;
/// A label takes far more memory than its line break does.
const BYTES_PER_LABEL: u64 = 8;
pub(super) const SHOWN_CHARS: usize = 300;
const SHOWN_ITEMS: usize = 8;

/// The task metadata in a `.tflite` file. It displays as one line for each field.
#[derive(Clone, Debug)]
pub struct StoredMetadata {
    json: Value,
    pub(crate) fields: Vec<Field>,
}

/// One value, under a name that does not depend on the order of the model's inputs and outputs.
#[derive(Clone, Debug)]
pub struct Field {
    /// Such as `input 'image'`; empty for the model itself.
    pub owner: String,
    /// Such as `normalization.mean`.
    pub path: String,
    /// Shared, since many tensors may name one label file.
    pub value: Arc<Value>,
}

impl StoredMetadata {
    pub(crate) fn read(module: &Module) -> Result<Option<StoredMetadata>> {
        let Some((_, buffer)) = module.metadata.iter().find(|(name, _)| name == BUFFER) else {
            return Ok(None);
        };

        let mut json =
            wire::decode(buffer).with_context(|| format!("its {BUFFER} cannot be read"))?;
        let files = match &module.archive {
            Some(archive) => {
                files(archive, &json).context("the archive of its metadata cannot be read")?
            }
            None => Map::new(),
        };

        let fields = flatten(&json, &files, module);
        json["files"] = files.into();
        Ok(Some(StoredMetadata { json, fields }))
    }

    pub(crate) fn json(&self) -> &Value {
        &self.json
    }

    /// The model's name, if the metadata gives one.
    pub fn name(&self) -> Option<&str> {
        self.json["name"].as_str()
    }

    /// Every field by its name in the schema, and `files` with the archive's members and their labels.
    pub fn to_json(&self) -> String {
        self.json.to_string()
    }
}

impl fmt::Display for StoredMetadata {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for fields in self.fields.chunk_by(|a, b| a.owner == b.owner) {
            let owner = &fields[0].owner;
            if !owner.is_empty() {
                writeln!(f, "{}", printable(owner))?;
            }

            let indent = if owner.is_empty() { "" } else { "  " };
            for field in fields {
                writeln!(f, "{indent}{}: {field}", printable(&field.path))?;
            }
        }
        Ok(())
    }
}

/// Displays the value, shortened and safe for a terminal.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(items) = self.value.as_array() else {
            return f.write_str(&shortened(&self.value));
        };

        let shown: Vec<_> = items.iter().take(SHOWN_ITEMS).map(shortened).collect();
        f.write_str(&shown.join(", "))?;
        if items.len() > SHOWN_ITEMS {
            write!(f, " and {} more", items.len() - SHOWN_ITEMS)?;
        }
        Ok(())
    }
}

fn shortened(value: &Value) -> String {
    let Some(text) = value.as_str() else {
        return value.to_string();
    };
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(text),
    }
}

/// The archive's members by name. Only those that `metadata` calls label files are unpacked.
fn files(archive: &[u8], metadata: &Value) -> Result<Map<String, Value>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(archive))?;
    let mut label_files = FxHashSet::default();
    collect_label_files(metadata, &mut label_files);

    let mut files = Map::new();
    let mut budget = MOST_LABEL_BYTES;
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let mut file = json!({ "bytes": member.size(), "crc32": member.crc32(), "labels": null });
        drop(member);

        if label_files.contains(name.as_str()) {
            file["labels"] = read_labels(archive.by_index(index)?, &mut budget)?;
        }
        files.insert(name, file);
    }
    Ok(files)
}

fn collect_label_files<'a>(value: &'a Value, names: &mut FxHashSet<&'a str>) {
    if let Some(name) = value["name"].as_str()
        && is_label_file(value)
    {
        names.insert(name);
    }

    match value {
        Value::Array(items) => {
            for item in items {
                collect_label_files(item, names);
            }
        }
        Value::Object(members) => {
            for member in members.values() {
                collect_label_files(member, names);
            }
        }
        _ => {}
    }
}

/// Takes the memory that the labels need from `budget`.
fn read_labels(member: impl Read, budget: &mut u64) -> Result<Value> {
    let mut text = Vec::new();
    member.take(*budget).read_to_end(&mut text)?;

    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    *budget = budget.saturating_sub(text.len() as u64 + BYTES_PER_LABEL * lines as u64);
    ensure!(*budget > 0, "its labels are too large");

    Ok(String::from_utf8_lossy(&text)
        .split_terminator('\n')
        .collect())
}

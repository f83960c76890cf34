//! The metadata that a file holds, whichever program wrote it.

use super::description::is_label_file;
use super::{BUFFER, wire};
use crate::error::printable;
use crate::ir::Module;
use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value, json};
use std::fmt;
use std::io::{Cursor, Read};
use std::sync::Arc;

/// Label files may be compressed, so a small model could otherwise fill the memory.
const MOST_LABEL_BYTES: u64 = 16 << 20;
const SHOWN_CHARS: usize = 300;
/// Levels of the schema that tell a reader nothing.
const WRAPPERS: [&str; 4] = [
    "content",
    "process_units",
    "input_process_units",
    "output_process_units",
];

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
        let files = module
            .archive
            .as_ref()
            .map(|archive| files(archive, &json))
            .transpose();
        let files = files
            .context("the archive of its metadata cannot be read")?
            .unwrap_or_default();
        let fields = Flattener::run(&json, &files, module);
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
            fields
                .iter()
                .try_for_each(|field| writeln!(f, "{indent}{}: {field}", printable(&field.path)))?;
        }
        Ok(())
    }
}

/// Displays the value, shortened and safe for a terminal.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN_ITEMS: usize = 8;
        let plain = |value: &Value| match value.as_str() {
            Some(text) => match text.char_indices().nth(SHOWN_CHARS) {
                Some((end, _)) => printable(&text[..end]) + "...",
                None => printable(text),
            },
            None => value.to_string(),
        };
        let Some(items) = self.value.as_array() else {
            return f.write_str(&plain(&self.value));
        };
        f.write_str(
            &items
                .iter()
                .take(SHOWN_ITEMS)
                .map(plain)
                .collect::<Vec<_>>()
                .join(", "),
        )?;
        if items.len() > SHOWN_ITEMS {
            write!(f, " and {} more", items.len() - SHOWN_ITEMS)
        } else {
            Ok(())
        }
    }
}

fn label_file_names<'a>(value: &'a Value, names: &mut FxHashSet<&'a str>) {
    names.extend(value["name"].as_str().filter(|_| is_label_file(value)));
    let children = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(Map::values));
    children.for_each(|child| label_file_names(child, names));
}

/// The archive's members by name.
fn files(archive: &[u8], metadata: &Value) -> Result<Map<String, Value>> {
    let (mut archive, mut label_files) = (
        zip::ZipArchive::new(Cursor::new(archive))?,
        FxHashSet::default(),
    );
    label_file_names(metadata, &mut label_files);
    let (mut files, mut budget) = (Map::new(), MOST_LABEL_BYTES);
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let mut file = json!({ "bytes": member.size(), "crc32": member.crc32(), "labels": null });
        drop(member);
        if label_files.contains(name.as_str()) {
            let mut text = Vec::new();
            budget -= archive
                .by_index(index)?
                .take(budget)
                .read_to_end(&mut text)? as u64;
            // Each label takes far more memory than a line break does.
            budget = budget
                .saturating_sub(8 * text.iter().filter(|&&byte| byte == b'\n').count() as u64);
            ensure!(budget > 0, "its labels are too large");
            file["labels"] = String::from_utf8_lossy(&text)
                .split_terminator('\n')
                .collect();
        }
        files.insert(name, file);
    }
    Ok(files)
}

/// Turns the tree into [`Field`]s. A file's content stands where the metadata names the file.
struct Flattener<'a> {
    contents: FxHashMap<&'a str, Arc<Value>>,
    named: FxHashSet<&'a str>,
    fields: Vec<Field>,
    taken: FxHashMap<(String, String), usize>,
}

impl<'a> Flattener<'a> {
    fn run(metadata: &'a Value, files: &'a Map<String, Value>, module: &Module) -> Vec<Field> {
        let content = |file: &Value| match &file["labels"] {
            Value::Null => format!(
                "{} bytes, checksum {:08x}",
                file["bytes"],
                file["crc32"].as_u64().unwrap_or(0)
            )
            .into(),
            labels => labels.clone(),
        };
        let contents = files
            .iter()
            .map(|(name, file)| (name.as_str(), Arc::new(content(file))))
            .collect();
        let mut this = Flattener {
            contents,
            named: Default::default(),
            fields: Vec::new(),
            taken: Default::default(),
        };
        this.table("", "", metadata);
        for (index, subgraph) in metadata["subgraph_metadata"]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            let scope = if index == 0 {
                String::new()
            } else {
                format!("subgraph {index} ")
            };
            let entry = module.entries.iter().find(|entry| entry.graph == index);
            for (side, names) in [
                ("input", entry.map(|own| &own.inputs)),
                ("output", entry.map(|own| &own.outputs)),
            ] {
                for (position, tensor) in subgraph[format!("{side}_tensor_metadata")]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .enumerate()
                {
                    let name = names.and_then(|names| names.get(position));
                    let name = name.map_or(position.to_string(), |name| {
                        format!("'{name:.SHOWN_CHARS$}'")
                    });
                    this.table(&format!("{scope}{side} {name}"), "", tensor);
                }
            }
            this.table(&format!("subgraph {index}"), "", subgraph);
        }
        for name in files
            .keys()
            .filter(|name| !this.named.contains(name.as_str()))
            .collect::<Vec<_>>()
        {
            this.push(
                "archive",
                name.clone(),
                this.contents[name.as_str()].clone(),
            );
        }
        this.fields
    }

    fn table(&mut self, owner: &str, prefix: &str, table: &'a Value) {
        let is_listed_apart =
            |key: &str| key == "subgraph_metadata" || key.ends_with("_tensor_metadata");
        for (key, value) in table
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !is_listed_apart(key))
        {
            let is_tag = key
                .strip_suffix("_type")
                .is_some_and(|union| table.get(union).is_some());
            let path = match table[format!("{key}_type")].as_str() {
                Some(member) => format!("{prefix}{}", member_name(member)),
                None if is_tag => continue,
                None => format!("{prefix}{key}"),
            };
            let inner = if WRAPPERS.contains(&key.as_str()) {
                prefix.into()
            } else {
                format!("{path}.")
            };
            match value {
                Value::Object(members) if members.is_empty() && key == "content_properties" => {
                    self.push(
                        owner,
                        format!("{prefix}content"),
                        Arc::new(path[prefix.len()..].into()),
                    );
                }
                Value::Object(_) => self.table(owner, &inner, value),
                Value::Array(items) if items.iter().all(Value::is_object) => {
                    let is_file = key == "associated_files"
                        || key == "vocab_file"
                        || key == "sentencePiece_model";
                    for item in items {
                        if is_file {
                            self.file(owner, prefix, item)
                        } else {
                            self.table(owner, &inner, item)
                        }
                    }
                }
                _ => self.push(owner, path, Arc::new(value.clone())),
            }
        }
    }

    fn file(&mut self, owner: &str, prefix: &str, file: &'a Value) {
        let (name, kind) = (
            file["name"].as_str().unwrap_or(""),
            if is_label_file(file) {
                "labels"
            } else {
                "file"
            },
        );
        let locale = file["locale"]
            .as_str()
            .map(|locale| format!("[{locale:.SHOWN_CHARS$}]"));
        let path = format!("{prefix}{kind}{}", locale.unwrap_or_default());
        let content = self
            .contents
            .get(name)
            .cloned()
            .unwrap_or_else(|| Arc::new("missing from the archive".into()));
        self.named.insert(name);
        self.push(owner, path.clone(), content);
        self.table(owner, &format!("{path}."), file);
    }

    fn push(&mut self, owner: &str, path: String, value: Arc<Value>) {
        let count = self.taken.entry((owner.into(), path.clone())).or_default();
        *count += 1;
        let path = if *count == 1 {
            path
        } else {
            format!("{path} #{count}")
        };
        self.fields.push(Field {
            owner: owner.into(),
            path,
            value,
        });
    }
}

/// `BoundingBoxProperties` becomes `bounding_box`.
fn member_name(member: &str) -> String {
    let letters = member
        .trim_end_matches("Properties")
        .trim_end_matches("Options")
        .chars();
    let spaced: String = letters
        .map(|c| {
            if c.is_uppercase() {
                format!("_{c}")
            } else {
                c.into()
            }
        })
        .collect();
    spaced[1..].to_lowercase()
}

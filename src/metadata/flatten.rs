//! Turns the tree of stored metadata into a flat list of [`Field`]s, for showing and comparing.
//!
//! A field's owner is the model, a subgraph, or an input or output by its name. Its path follows the schema, but skips the
//! levels that only wrap, and calls a union by the member that it holds. A file's content stands where the metadata names
//! the file. Files that nothing names come last.

use super::description::is_label_file;
use super::stored::{Field, SHOWN_CHARS};
use crate::ir::Module;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value};
use std::sync::Arc;

/// Levels of the schema that tell a reader nothing.
const WRAPPERS: [&str; 4] = [
    "content",
    "process_units",
    "input_process_units",
    "output_process_units",
];
/// The fields that list files of the archive.
const FILE_LISTS: [&str; 3] = ["associated_files", "vocab_file", "sentencePiece_model"];

pub fn flatten(metadata: &Value, files: &Map<String, Value>, module: &Module) -> Vec<Field> {
    let mut flattener = Flattener::default();
    for (name, file) in files {
        flattener.contents.insert(name, Arc::new(content(file)));
    }

    flattener.table("", "", metadata);
    for (index, subgraph) in items(&metadata["subgraph_metadata"]).iter().enumerate() {
        flattener.subgraph(index, subgraph, module);
    }

    for name in files.keys() {
        if !flattener.named_files.contains(name.as_str()) {
            let content = flattener.contents[name.as_str()].clone();
            flattener.push("archive", name.clone(), content);
        }
    }
    flattener.fields
}

/// A file's labels, or else its size and checksum.
fn content(file: &Value) -> Value {
    if !file["labels"].is_null() {
        return file["labels"].clone();
    }
    let checksum = file["crc32"].as_u64().unwrap_or(0);
    format!("{} bytes, checksum {checksum:08x}", file["bytes"]).into()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[derive(Default)]
struct Flattener<'a> {
    /// By the file's name.
    contents: FxHashMap<&'a str, Arc<Value>>,
    named_files: FxHashSet<&'a str>,
    fields: Vec<Field>,
    /// How many fields have each owner and path.
    counts: FxHashMap<(String, String), usize>,
}

impl<'a> Flattener<'a> {
    fn subgraph(&mut self, index: usize, subgraph: &'a Value, module: &Module) {
        let scope = match index {
            0 => String::new(),
            _ => format!("subgraph {index} "),
        };
        let entry = module.entries.iter().find(|entry| entry.graph == index);
        let input_names = entry.map_or(&[][..], |entry| &entry.inputs);
        let output_names = entry.map_or(&[][..], |entry| &entry.outputs);

        self.tensors(
            &format!("{scope}input"),
            &subgraph["input_tensor_metadata"],
            input_names,
        );
        self.tensors(
            &format!("{scope}output"),
            &subgraph["output_tensor_metadata"],
            output_names,
        );
        self.table(&format!("subgraph {index}"), "", subgraph);
    }

    fn tensors(&mut self, side: &str, tensors: &'a Value, names: &[String]) {
        for (position, tensor) in items(tensors).iter().enumerate() {
            let owner = match names.get(position) {
                Some(name) => format!("{side} '{name:.SHOWN_CHARS$}'"),
                None => format!("{side} {position}"),
            };
            self.table(&owner, "", tensor);
        }
    }

    fn table(&mut self, owner: &str, prefix: &str, table: &'a Value) {
        let Some(members) = table.as_object() else {
            return;
        };

        for (key, value) in members {
            if let Some(name) = shown_name(table, key) {
                self.member(owner, prefix, key, &name, value);
            }
        }
    }

    /// `key` is the member's name in the schema, and `name` the one in its path.
    fn member(&mut self, owner: &str, prefix: &str, key: &str, name: &str, value: &'a Value) {
        let inner_prefix = if WRAPPERS.contains(&key) {
            prefix.into()
        } else {
            format!("{prefix}{name}.")
        };

        match value {
            // Properties without fields still say what kind of content it is.
            Value::Object(members) if members.is_empty() && key == "content_properties" => {
                self.push(owner, format!("{prefix}content"), Arc::new(name.into()));
            }
            Value::Object(_) => self.table(owner, &inner_prefix, value),
            Value::Array(items) if items.iter().all(Value::is_object) => {
                for item in items {
                    if FILE_LISTS.contains(&key) {
                        self.file(owner, prefix, item);
                    } else {
                        self.table(owner, &inner_prefix, item);
                    }
                }
            }
            _ => self.push(owner, format!("{prefix}{name}"), Arc::new(value.clone())),
        }
    }

    fn file(&mut self, owner: &str, prefix: &str, file: &'a Value) {
        let kind = if is_label_file(file) {
            "labels"
        } else {
            "file"
        };
        let path = match file["locale"].as_str() {
            Some(locale) => format!("{prefix}{kind}[{locale:.SHOWN_CHARS$}]"),
            None => format!("{prefix}{kind}"),
        };

        let name = file["name"].as_str().unwrap_or("");
        let content = match self.contents.get(name) {
            Some(content) => content.clone(),
            None => Arc::new("missing from the archive".into()),
        };
        self.named_files.insert(name);

        self.push(owner, path.clone(), content);
        self.table(owner, &format!("{path}."), file);
    }

    /// Numbers a path that the owner has already.
    fn push(&mut self, owner: &str, mut path: String, value: Arc<Value>) {
        let count = self.counts.entry((owner.into(), path.clone())).or_default();
        *count += 1;
        if *count > 1 {
            path = format!("{path} #{count}");
        }
        self.fields.push(Field {
            owner: owner.into(),
            path,
            value,
        });
    }
}

/// What a path calls the member `key`. `None` for a union's tag, and for what has an owner of its own.
fn shown_name(table: &Value, key: &str) -> Option<String> {
    if key == "subgraph_metadata" || key.ends_with("_tensor_metadata") {
        return None;
    }
    if let Some(member) = table[format!("{key}_type")].as_str() {
        return Some(member_name(member));
    }

    let is_tag = key
        .strip_suffix("_type")
        .is_some_and(|union| table.get(union).is_some());
    (!is_tag).then(|| key.into())
}

/// `BoundingBoxProperties` becomes `bounding_box`.
fn member_name(member: &str) -> String {
    let stem = member
        .trim_end_matches("Properties")
        .trim_end_matches("Options");

    let mut name = String::new();
    for letter in stem.chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter);
    }
    name.to_lowercase()
}

//! The zip archive behind a model: the members that the source file had, and the label files that the request adds.

use anyhow::Result;
use bytes::Bytes;
use serde_json::Value;
use std::io::{Cursor, Write};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, System, ZipArchive, ZipWriter};

pub struct Archive {
    kept: Option<Bytes>,
    /// The names of the kept members.
    kept_names: Vec<String>,
    /// The name of every file that the source's metadata refers to, once for each reference.
    references: Vec<String>,
    added: Vec<Member>,
}

struct Member {
    name: String,
    text: String,
}

impl Archive {
    pub fn new(kept: Option<Bytes>, metadata: &Value) -> Result<Archive> {
        let kept_names = match &kept {
            Some(bytes) => ZipArchive::new(Cursor::new(bytes))?
                .file_names()
                .map(Into::into)
                .collect(),
            None => Vec::new(),
        };
        let mut references = Vec::new();
        collect_references(metadata, &mut references);
        Ok(Archive {
            kept,
            kept_names,
            references,
            added: Vec::new(),
        })
    }

    /// Adds a text file under a name that no other member has, and returns that name.
    pub fn add(&mut self, stem: &str, text: String) -> String {
        let mut name = format!("{stem}.txt");
        for number in 2.. {
            if !self.has(&name) {
                break;
            }
            name = format!("{stem}-{number}.txt");
        }
        self.added.push(Member {
            name: name.clone(),
            text,
        });
        name
    }

    /// Notes that one reference to a member is gone. The member goes with the last.
    pub fn release(&mut self, name: &str) {
        if let Some(position) = self.references.iter().position(|own| own == name) {
            self.references.swap_remove(position);
        }
        if !self.references.iter().any(|own| own == name) {
            self.kept_names.retain(|own| own != name);
        }
    }

    fn has(&self, name: &str) -> bool {
        self.kept_names.iter().any(|own| own == name)
            || self.added.iter().any(|member| member.name == name)
    }

    /// `None` if there is nothing to store.
    pub fn finish(self) -> Result<Option<Bytes>> {
        if self.added.is_empty() {
            return Ok(self.kept);
        }
        let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
        if let Some(bytes) = &self.kept {
            let mut kept = ZipArchive::new(Cursor::new(bytes))?;
            for name in &self.kept_names {
                let index = kept
                    .index_for_name(name)
                    .expect("the archive has listed it");
                writer.raw_copy_file(kept.by_index_raw(index)?)?;
            }
        }

        // MediaPipe reads the files in place, so they are not compressed. They have no date, so that the bytes repeat.
        let options = SimpleFileOptions::DEFAULT
            .compression_method(CompressionMethod::Stored)
            .system(System::Unix);
        for member in &self.added {
            writer.start_file(&member.name, options)?;
            writer.write_all(member.text.as_bytes())?;
        }
        Ok(Some(writer.finish()?.into_inner().into()))
    }
}

/// An `AssociatedFile` is the only table with both a name and a type.
fn collect_references(value: &Value, names: &mut Vec<String>) {
    match value {
        Value::Array(items) => items
            .iter()
            .for_each(|item| collect_references(item, names)),
        Value::Object(fields) => {
            if let Some(name) = value["name"].as_str()
                && fields.contains_key("type")
            {
                names.push(name.into());
            }
            fields
                .values()
                .for_each(|field| collect_references(field, names));
        }
        _ => {}
    }
}

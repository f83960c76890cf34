//! Reads any `.tflite` file as it is: every op states its version, and every type is the declared one.

mod calls;
mod options;
mod signatures;
mod sparse;
mod subgraph;
mod tensors;

use super::archive;
use super::table::{File, Table};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::unsupported;
use crate::ir::{Attrs, CUSTOM_CODE, Module, STATED_VERSION, Value};
use crate::schema::{Code, slot};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;

pub fn is_tflite(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"TFL3")
}

/// Whether the file's description says that tf2lite wrote it.
pub fn is_own_file(bytes: &Bytes) -> bool {
    let file = File::new(bytes.clone());
    let description = file
        .root()
        .and_then(|model| model.text(slot::model::DESCRIPTION));
    description.is_ok_and(|description| description == super::DESCRIPTION)
}

/// What a file holds.
#[derive(Default)]
pub struct Contents {
    pub module: Module,
    /// What the module holds in another form than the file.
    pub warnings: Vec<Diagnostic>,
    /// What the module lacks, because tf2lite cannot read it. A file with any can be looked at, but not converted.
    pub unread: Vec<Diagnostic>,
}

impl Contents {
    pub fn all_warnings(&self) -> Vec<Diagnostic> {
        [&self.warnings[..], &self.unread].concat()
    }
}

pub fn read(bytes: Bytes) -> Result<Contents> {
    let file = File::new(bytes);
    let model = file.root()?;
    let shared = Shared::read(&file, model)?;

    let mut contents = Contents::default();
    let mut tensor_values = Vec::new();
    for (index, table) in model
        .tables(slot::model::SUBGRAPHS)?
        .into_iter()
        .enumerate()
    {
        let values = subgraph::read(table, &shared, &mut contents)
            .with_context(|| format!("subgraph {index}"))?;
        tensor_values.push(values);
    }
    contents.warnings.dedup();

    let module = &mut contents.module;
    ensure!(!module.graphs.is_empty(), "it has no subgraph");
    calls::check(module)?;
    module.entries = signatures::entries(model, &module.graphs, &tensor_values)?;
    for item in model.tables(slot::model::METADATA)? {
        let name = item.text(slot::metadata::NAME)?;
        let content = shared.buffer(item.scalar(slot::metadata::BUFFER, 0)?)?;
        if name == super::ARENA_PLAN {
            note_arena_offsets(module, &content, &tensor_values);
        }
        module.metadata.push((name, content));
    }
    match archive::find(&file.bytes) {
        Ok(archive) => module.archive = archive,
        Err(error) => contents.unread.push(diagnostic!(
            NotKept,
            "the zip archive behind the model cannot be read ({error})"
        )),
    }
    Ok(contents)
}

/// `tensor_values` are by graph and tensor.
fn note_arena_offsets(module: &mut Module, plan: &[u8], tensor_values: &[Vec<Value>]) {
    let mut offsets = plan
        .as_chunks()
        .0
        .iter()
        .skip(super::ARENA_PLAN_HEADER)
        .map(|&word| i32::from_le_bytes(word));
    for (graph, values) in module.graphs.iter_mut().zip(tensor_values) {
        let planned = values
            .iter()
            .zip(&mut offsets)
            .filter_map(|(&value, offset)| Some((value, u64::try_from(offset).ok()?)));
        graph.arena_offsets = planned.collect();
    }
}

/// What all subgraphs refer to by index.
struct Shared<'a> {
    file: &'a File,
    buffers: Vec<Bytes>,
    /// An op that tf2lite does not know matters only where it is used.
    opcodes: Vec<Result<(Code, Attrs)>>,
}

impl<'a> Shared<'a> {
    fn read(file: &'a File, model: Table) -> Result<Shared<'a>> {
        if !model.tables(slot::model::EXTERNAL_BUFFERS)?.is_empty() {
            unsupported!("its weights are in other files, which tf2lite cannot read");
        }
        let buffers = model
            .tables(slot::model::BUFFERS)?
            .into_iter()
            .map(|buffer| buffer_data(file, buffer))
            .collect::<Result<_>>()?;
        let opcodes = model
            .tables(slot::model::OPERATOR_CODES)?
            .into_iter()
            .map(opcode)
            .collect();
        Ok(Shared {
            file,
            buffers,
            opcodes,
        })
    }

    /// Buffer 0 means "no data".
    fn buffer(&self, index: u32) -> Result<Bytes> {
        if index == 0 {
            return Ok(Bytes::new());
        }
        self.buffers
            .get(index as usize)
            .cloned()
            .with_context(|| format!("there is no buffer {index}"))
    }
}

fn buffer_data(file: &File, buffer: Table) -> Result<Bytes> {
    let offset = buffer.scalar(slot::buffer::OFFSET, 0u64)?;
    if !lies_outside(offset) {
        return buffer.bytes(slot::buffer::DATA);
    }
    let size = buffer.scalar(slot::buffer::SIZE, 0u64)?;
    file.slice(offset as usize, size as usize)
}

/// Whether an offset points to data behind the flatbuffer. Writers use 1 as a placeholder.
fn lies_outside(offset: u64) -> bool {
    offset > 1
}

/// The op, and the options that every use of it has.
fn opcode(table: Table) -> Result<(Code, Attrs)> {
    use slot::operator_code as field;
    let number = table.scalar(field::BUILTIN_CODE, 0i32)?;
    let number = number.max(table.scalar(field::DEPRECATED_BUILTIN_CODE, 0i8)?.into());
    let Some(code) = Code::all()
        .nth(number as usize)
        .filter(|code| !code.is_internal())
    else {
        unsupported!("builtin number {number} is newer than tf2lite");
    };

    let version = table.scalar(field::VERSION, 1i32)?.max(1);
    let mut attrs = Attrs::default().with(STATED_VERSION, version.into());
    if code == Code::Custom {
        attrs = attrs.with(CUSTOM_CODE, table.text(field::CUSTOM_CODE)?);
    }
    Ok((code, attrs))
}

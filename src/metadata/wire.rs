//! The metadata flatbuffer, to and from JSON with the names of `schema/metadata.fbs`. A union `x` is the table `x`, and
//! the name of its type in `x_type`.

use crate::error::unsupported;
use crate::tflite::table::{File, Table};
use anyhow::{Result, ensure};
use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use serde_json::{Map, Value};

const IDENTIFIER: &str = "M001";

struct Field {
    name: &'static str,
    slot: u16,
    is_vector: bool,
    kind: Kind,
}

enum Kind {
    String,
    Float,
    Int,
    Uint,
    Ubyte,
    Enum(&'static [&'static str]),
    Table(&'static [Field]),
    Union(&'static [(&'static str, &'static [Field])]),
}

include!(concat!(env!("OUT_DIR"), "/metadata.rs"));

/// For showing and comparing: raw bytes, and fields that are newer than tf2lite, appear as checksums.
pub fn decode(bytes: &Bytes) -> Result<Value> {
    decode_for(Purpose::Showing, bytes)
}

/// For changing: [`encode`] restores all of it. Fails for metadata that is newer than tf2lite.
pub fn decode_whole(bytes: &Bytes) -> Result<Value> {
    decode_for(Purpose::Changing, bytes)
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Showing,
    Changing,
}

fn decode_for(purpose: Purpose, bytes: &Bytes) -> Result<Value> {
    ensure!(
        bytes.get(4..8) == Some(IDENTIFIER.as_bytes()),
        "it lacks the identifier {IDENTIFIER}"
    );
    let file = File::new(bytes.clone());
    let decoder = Decoder {
        file: &file,
        purpose,
        whole: digest(bytes),
    };
    decoder.table(file.root()?, MODELMETADATA)
}

/// Stands for bytes that have no form in JSON, so that a change in them still shows.
fn digest(bytes: &[u8]) -> Value {
    format!(
        "{} bytes, checksum {:08x}",
        bytes.len(),
        crc32c::crc32c(bytes)
    )
    .into()
}

/// The shortest decimal that gives the same float32.
fn float(number: f32) -> Value {
    number
        .to_string()
        .parse()
        .ok()
        .filter(|wide: &f64| wide.is_finite())
        .map_or(number.to_string().into(), Value::from)
}

struct Decoder<'a> {
    file: &'a File,
    purpose: Purpose,
    /// The checksum of all of the metadata.
    whole: Value,
}

impl Decoder<'_> {
    fn meet_newer_part(&self) -> Result<()> {
        if self.purpose == Purpose::Changing {
            unsupported!(
                "it has parts that are newer than tf2lite, which would be lost\nuse a newer tf2lite, or leave out --metadata"
            );
        }
        Ok(())
    }
    fn table(&self, table: Table, fields: &[Field]) -> Result<Value> {
        let mut object = Map::new();
        for field in fields {
            // A writer leaves out a number that is zero, which is a value like any other.
            let is_number = !field.is_vector
                && matches!(
                    field.kind,
                    Kind::Float | Kind::Int | Kind::Uint | Kind::Enum(_)
                );
            if let Kind::Union(members) = field.kind {
                object.extend(self.union(table, field, members)?);
            } else if is_number || table.has(field.slot)? {
                let value = if field.is_vector {
                    self.vector(table, field)
                } else {
                    self.single(table, field)
                };
                object.insert(field.name.into(), value?);
            }
        }
        if table.has_any_after(
            fields
                .last()
                .map_or(Table::BEFORE_FIRST_SLOT, |field| field.slot),
        )? {
            self.meet_newer_part()?;
            object.insert("newer_fields".into(), self.whole.clone());
        }
        Ok(object.into())
    }

    fn union(
        &self,
        table: Table,
        field: &Field,
        members: &[(&str, &[Field])],
    ) -> Result<Map<String, Value>> {
        let Some(index) = table.scalar(field.slot - 2, 0u8)?.checked_sub(1) else {
            return Ok(Map::new());
        };
        if usize::from(index) >= members.len() {
            self.meet_newer_part()?;
        }
        let (name, fields) = members
            .get(usize::from(index))
            .copied()
            .unwrap_or(("Unknown", &[]));
        let value = table
            .table(field.slot)?
            .map_or(Ok(Map::new().into()), |member| self.table(member, fields))?;
        Ok(Map::from_iter([
            (format!("{}_type", field.name), name.into()),
            (field.name.into(), value),
        ]))
    }

    fn single(&self, table: Table, &Field { slot, ref kind, .. }: &Field) -> Result<Value> {
        Ok(match kind {
            Kind::String => table.text(slot)?.into(),
            Kind::Float => float(table.scalar(slot, 0f32)?),
            Kind::Int => table.scalar(slot, 0i32)?.into(),
            Kind::Uint => table.scalar(slot, 0u32)?.into(),
            Kind::Enum(names) => {
                let number = table.scalar(slot, 0u8)?;
                if usize::from(number) >= names.len() {
                    self.meet_newer_part()?;
                }
                names
                    .get(usize::from(number))
                    .map_or(number.into(), |&name| name.into())
            }
            Kind::Table(fields) => table
                .table(slot)?
                .map_or(Ok(Value::Null), |inner| self.table(inner, fields))?,
            Kind::Ubyte | Kind::Union(_) => {
                unreachable!("the schema has no single byte, and a union is two fields")
            }
        })
    }

    fn vector(&self, table: Table, &Field { slot, ref kind, .. }: &Field) -> Result<Value> {
        match kind {
            Kind::String => self.strings(table, slot),
            Kind::Float => Ok(table.vector(slot)?.into_iter().map(float).collect()),
            Kind::Uint => Ok(table.vector::<u32>(slot)?.into()),
            Kind::Ubyte if self.purpose == Purpose::Changing => {
                Ok(table.vector::<u8>(slot)?.into())
            }
            Kind::Ubyte => Ok(digest(&table.vector(slot)?)),
            Kind::Table(fields) => table
                .tables(slot)?
                .into_iter()
                .map(|inner| self.table(inner, fields))
                .collect(),
            Kind::Int | Kind::Enum(_) | Kind::Union(_) => {
                unreachable!("the schema has no such vector")
            }
        }
    }

    fn strings(&self, table: Table, slot: u16) -> Result<Value> {
        let first = table
            .bytes(slot)?
            .as_ptr()
            .addr()
            .wrapping_sub(self.file.bytes.as_ptr().addr());
        let string = |(index, offset): (usize, u32)| {
            let at = first + 4 * index + offset as usize;
            let len = bytemuck::pod_read_unaligned::<u32>(&self.file.slice(at, 4)?) as usize;
            self.file.spend(len)?;
            Ok(Value::from(String::from_utf8_lossy(
                &self.file.slice(at + 4, len)?,
            )))
        };
        table
            .vector(slot)?
            .into_iter()
            .enumerate()
            .map(string)
            .collect()
    }
}

/// `metadata` is tf2lite's own or comes from [`decode_whole`], so a value that does not fit the schema is a fault. A
/// null is left out.
pub fn encode(metadata: &Value) -> Vec<u8> {
    let mut out = FlatBufferBuilder::new();
    let root = encode_table(&mut out, metadata, MODELMETADATA);
    out.finish(root, Some(IDENTIFIER));
    out.finished_data().to_vec()
}

type Offset = WIPOffset<UnionWIPOffset>;

/// What a table's slot holds.
enum Cell {
    Byte(u8),
    Word(u32),
    Offset(Offset),
}

fn encode_table(out: &mut FlatBufferBuilder, object: &Value, fields: &[Field]) -> Offset {
    let mut cells = Vec::new();
    for field in fields.iter().filter(|field| !object[field.name].is_null()) {
        let value = &object[field.name];
        let cell = match field.kind {
            _ if field.is_vector => Cell::Offset(encode_vector(out, value, &field.kind)),
            Kind::Enum(names) => Cell::Byte(
                names
                    .iter()
                    .position(|name| value == name)
                    .expect("a known name") as u8,
            ),
            Kind::Union(members) => {
                let tag = &object[format!("{}_type", field.name)];
                let index = members
                    .iter()
                    .position(|member| tag == member.0)
                    .expect("a known member");
                cells.push((field.slot - 2, Cell::Byte(index as u8 + 1)));
                Cell::Offset(encode_table(out, value, members[index].1))
            }
            Kind::String | Kind::Table(_) => Cell::Offset(encode_part(out, value, &field.kind)),
            _ => Cell::Word(word(value, &field.kind)),
        };
        cells.push((field.slot, cell));
    }
    let start = out.start_table();
    for (slot, cell) in cells {
        match cell {
            Cell::Byte(byte) => out.push_slot_always(slot, byte),
            Cell::Word(word) => out.push_slot_always(slot, word),
            Cell::Offset(offset) => out.push_slot_always(slot, offset),
        }
    }
    out.end_table(start).as_union_value()
}

fn encode_vector(out: &mut FlatBufferBuilder, list: &Value, kind: &Kind) -> Offset {
    let items = list.as_array().expect("a list").iter();
    if matches!(kind, Kind::Ubyte) {
        let bytes: Vec<_> = items.map(|item| word(item, kind) as u8).collect();
        return aligned_bytes(out, &bytes);
    }
    if matches!(kind, Kind::String | Kind::Table(_)) {
        let parts: Vec<_> = items.map(|item| encode_part(out, item, kind)).collect();
        return out.create_vector(&parts).as_union_value();
    }
    out.create_vector_from_iter(items.map(|item| word(item, kind)))
        .as_union_value()
}

fn encode_part(out: &mut FlatBufferBuilder, value: &Value, kind: &Kind) -> Offset {
    match kind {
        Kind::Table(fields) => encode_table(out, value, fields),
        _ => out
            .create_string(value.as_str().expect("text"))
            .as_union_value(),
    }
}

/// Such bytes are a flatbuffer of their own, which is read in place.
fn aligned_bytes(out: &mut FlatBufferBuilder, bytes: &[u8]) -> Offset {
    let mut words = vec![0u64; bytes.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    out.start_vector::<u64>(words.len());
    for &word in words.iter().rev() {
        out.push(word);
    }
    out.end_vector::<u8>(bytes.len()).as_union_value()
}

fn word(value: &Value, kind: &Kind) -> u32 {
    match (kind, value.as_str()) {
        // JSON has no number for an infinity or a NaN.
        (Kind::Float, Some(text)) => text.parse::<f32>().expect("a number").to_bits(),
        (Kind::Float, None) => (value.as_f64().expect("a number") as f32).to_bits(),
        _ => value.as_i64().expect("an integer") as u32,
    }
}

//! The metadata flatbuffer, to and from JSON with the names of `schema/metadata.fbs`. A union `x` is the table `x`, and
//! the name of its type in `x_type`.

use crate::error::unsupported;
use crate::tflite::table::{File, Table};
use anyhow::{Result, ensure};
use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use serde_json::{Map, Value};

const IDENTIFIER: &str = "M001";
/// The size of an offset, and of the length in front of a string.
const WORD_BYTES: usize = 4;
/// The members of a union are numbered from 1.
const NO_MEMBER: u8 = 0;

struct Field {
    name: &'static str,
    slot: u16,
    is_vector: bool,
    kind: Kind,
}

impl Field {
    /// A union's tag is a field of its own, just before its value.
    fn tag_slot(&self) -> u16 {
        self.slot - 2
    }

    fn tag_name(&self) -> String {
        format!("{}_type", self.name)
    }

    fn is_number(&self) -> bool {
        !self.is_vector
            && matches!(
                self.kind,
                Kind::Float | Kind::Int | Kind::Uint | Kind::Enum(_)
            )
    }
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

/// The shortest decimal that gives the same float32. JSON has no number for an infinity or a NaN, so those are text.
fn float(number: f32) -> Value {
    let text = number.to_string();
    match text.parse::<f64>() {
        Ok(wide) if wide.is_finite() => wide.into(),
        _ => text.into(),
    }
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
            if let Kind::Union(members) = field.kind {
                object.extend(self.union(table, field, members)?);
                continue;
            }
            // A writer leaves out a number that is zero, which is a value like any other.
            if !field.is_number() && !table.has(field.slot)? {
                continue;
            }

            let value = if field.is_vector {
                self.vector(table, field)?
            } else {
                self.single(table, field)?
            };
            object.insert(field.name.into(), value);
        }

        let last_slot = fields
            .last()
            .map_or(Table::BEFORE_FIRST_SLOT, |field| field.slot);
        if table.has_any_after(last_slot)? {
            self.meet_newer_part()?;
            object.insert("newer_fields".into(), self.whole.clone());
        }
        Ok(object.into())
    }

    /// The tag and the value, or nothing if the union is not set.
    fn union(
        &self,
        table: Table,
        field: &Field,
        members: &[(&str, &[Field])],
    ) -> Result<Map<String, Value>> {
        let tag = table.scalar(field.tag_slot(), NO_MEMBER)?;
        if tag == NO_MEMBER {
            return Ok(Map::new());
        }

        let (name, fields) = match members.get(usize::from(tag - 1)) {
            Some(&member) => member,
            None => {
                self.meet_newer_part()?;
                ("Unknown", &[][..])
            }
        };
        let value = match table.table(field.slot)? {
            Some(member) => self.table(member, fields)?,
            None => Map::new().into(),
        };
        Ok(Map::from_iter([
            (field.tag_name(), name.into()),
            (field.name.into(), value),
        ]))
    }

    fn enum_name(&self, number: u8, names: &[&str]) -> Result<Value> {
        if let Some(&name) = names.get(usize::from(number)) {
            return Ok(name.into());
        }
        self.meet_newer_part()?;
        Ok(number.into())
    }

    fn single(&self, table: Table, &Field { slot, ref kind, .. }: &Field) -> Result<Value> {
        Ok(match kind {
            Kind::String => table.text(slot)?.into(),
            Kind::Float => float(table.scalar(slot, 0f32)?),
            Kind::Int => table.scalar(slot, 0i32)?.into(),
            Kind::Uint => table.scalar(slot, 0u32)?.into(),
            Kind::Enum(names) => self.enum_name(table.scalar(slot, 0u8)?, names)?,
            Kind::Table(fields) => match table.table(slot)? {
                Some(inner) => self.table(inner, fields)?,
                None => Value::Null,
            },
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
        // Each offset counts from its own position in the file.
        let address = table.bytes(slot)?.as_ptr().addr();
        let start = address.wrapping_sub(self.file.bytes.as_ptr().addr());

        let mut strings = Vec::new();
        for (index, offset) in table.vector::<u32>(slot)?.into_iter().enumerate() {
            strings.push(self.string_at(start + WORD_BYTES * index + offset as usize)?);
        }
        Ok(strings.into())
    }

    fn string_at(&self, at: usize) -> Result<Value> {
        let prefix = self.file.slice(at, WORD_BYTES)?;
        let len = bytemuck::pod_read_unaligned::<u32>(&prefix) as usize;
        self.file.spend(len)?;

        let text = self.file.slice(at + WORD_BYTES, len)?;
        Ok(String::from_utf8_lossy(&text).into())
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
    // Whatever a table points to must be written before the table starts.
    let cells = encode_fields(out, object, fields);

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

/// Returns what goes into each slot.
fn encode_fields(
    out: &mut FlatBufferBuilder,
    object: &Value,
    fields: &[Field],
) -> Vec<(u16, Cell)> {
    let mut cells = Vec::new();
    for field in fields {
        let value = &object[field.name];
        if value.is_null() {
            continue;
        }

        let cell = match field.kind {
            _ if field.is_vector => Cell::Offset(encode_vector(out, value, &field.kind)),
            Kind::Enum(names) => {
                let number = names.iter().position(|name| value == name);
                Cell::Byte(number.expect("a known name") as u8)
            }
            Kind::Union(members) => {
                let tag = &object[field.tag_name()];
                let index = members.iter().position(|(name, _)| tag == name);
                let index = index.expect("a known member");
                cells.push((field.tag_slot(), Cell::Byte(index as u8 + 1)));

                let (_, member_fields) = members[index];
                Cell::Offset(encode_table(out, value, member_fields))
            }
            Kind::String | Kind::Table(_) => Cell::Offset(encode_part(out, value, &field.kind)),
            _ => Cell::Word(word(value, &field.kind)),
        };
        cells.push((field.slot, cell));
    }
    cells
}

fn encode_vector(out: &mut FlatBufferBuilder, list: &Value, kind: &Kind) -> Offset {
    let items = list.as_array().expect("a list").iter();
    match kind {
        Kind::Ubyte => {
            let bytes: Vec<_> = items.map(|item| word(item, kind) as u8).collect();
            aligned_bytes(out, &bytes)
        }
        Kind::String | Kind::Table(_) => {
            let parts: Vec<_> = items.map(|item| encode_part(out, item, kind)).collect();
            out.create_vector(&parts).as_union_value()
        }
        _ => {
            let words = items.map(|item| word(item, kind));
            out.create_vector_from_iter(words).as_union_value()
        }
    }
}

/// A table or a string.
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

//! The schemaless format in which most custom ops keep their options.

use anyhow::{Context, Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};
use std::collections::BTreeMap;

const MAX_NESTING: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Flex {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Not always UTF-8: a Flex op keeps a protobuf in one.
    String(Vec<u8>),
    /// Written as a typed vector, which is how kernels read lists of numbers.
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Vector(Vec<Flex>),
    Map(BTreeMap<String, Flex>),
}

/// The type numbers of the format.
mod kind {
    pub const NULL: u8 = 0;
    pub const INT: u8 = 1;
    pub const UINT: u8 = 2;
    pub const FLOAT: u8 = 3;
    pub const KEY: u8 = 4;
    pub const STRING: u8 = 5;
    pub const INDIRECT_INT: u8 = 6;
    pub const INDIRECT_FLOAT: u8 = 8;
    pub const MAP: u8 = 9;
    pub const VECTOR: u8 = 10;
    pub const INTS: u8 = 11;
    pub const FLOATS: u8 = 13;
    pub const KEYS: u8 = 14;
    pub const STRINGS: u8 = 15;
    pub const FIRST_FIXED: u8 = 16;
    pub const LAST_FIXED: u8 = 24;
    pub const BLOB: u8 = 25;
    pub const BOOL: u8 = 26;
    pub const BOOLS: u8 = 36;
}

impl Flex {
    pub fn map<K: Into<String>>(entries: impl IntoIterator<Item = (K, Flex)>) -> Flex {
        Flex::Map(
            entries
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
        )
    }

    /// A map's entry. Like the kernels, it takes a missing one for null.
    pub fn get(&self, key: &str) -> &Flex {
        if let Flex::Map(entries) = self {
            entries.get(key)
        } else {
            None
        }
        .unwrap_or(&Flex::Null)
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Flex::Bool(flag) => Some(flag.into()),
            Flex::Int(value) => Some(value as f64),
            Flex::Float(value) => Some(value),
            _ => None,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut encoder = Encoder {
            out: Vec::new(),
            width: if self.needs_64_bits() { 8 } else { 4 },
        };
        let root = encoder.value(self);
        encoder.align();
        encoder.put(root);
        encoder
            .out
            .extend([encoder.packed_type(root), encoder.width as u8]);
        encoder.out
    }

    pub fn decode(bytes: &[u8]) -> Result<Flex> {
        let [.., packed_type, width] = *bytes else {
            bail!("the flexbuffer is cut short")
        };
        let at = bytes
            .len()
            .checked_sub(2 + usize::from(width))
            .context("the flexbuffer is cut short")?;
        // Parts may be shared, so a small buffer could describe a huge value.
        Decoder {
            bytes,
            budget: 1024 + 16 * bytes.len(),
        }
        .value(at, width.into(), packed_type, 0)
    }

    fn needs_64_bits(&self) -> bool {
        match self {
            Flex::Int(value) => i32::try_from(*value).is_err(),
            Flex::Float(value) => f64::from(*value as f32) != *value,
            Flex::Ints(values) => values.iter().any(|&value| Flex::Int(value).needs_64_bits()),
            Flex::Floats(values) => values
                .iter()
                .any(|&value| Flex::Float(value).needs_64_bits()),
            Flex::Vector(items) => items.iter().any(Flex::needs_64_bits),
            Flex::Map(entries) => entries.values().any(Flex::needs_64_bits),
            Flex::Null | Flex::Bool(_) | Flex::String(_) => false,
        }
    }
}

/// What a parent stores for a value.
#[derive(Clone, Copy)]
enum Slot {
    Integer(u8, i64),
    Float(f64),
    /// The position of data that was written earlier.
    Offset(u8, usize),
}

/// Options are tiny, so one width serves the whole buffer.
struct Encoder {
    out: Vec<u8>,
    width: usize,
}

impl Encoder {
    fn value(&mut self, value: &Flex) -> Slot {
        let integer = |value: i64| Slot::Integer(kind::INT, value);
        match value {
            Flex::Null => Slot::Integer(kind::NULL, 0),
            Flex::Bool(flag) => Slot::Integer(kind::BOOL, (*flag).into()),
            Flex::Int(value) => integer(*value),
            Flex::Float(value) => Slot::Float(*value),
            Flex::String(bytes) => {
                self.align();
                self.put(integer(bytes.len() as i64));
                self.terminated(kind::STRING, bytes)
            }
            Flex::Ints(values) => self.vector(
                kind::INTS,
                &[],
                values.iter().map(|&value| integer(value)).collect(),
            ),
            Flex::Floats(values) => self.vector(
                kind::FLOATS,
                &[],
                values.iter().map(|&value| Slot::Float(value)).collect(),
            ),
            Flex::Vector(items) => {
                let slots = items.iter().map(|item| self.value(item)).collect();
                self.vector(kind::VECTOR, &[], slots)
            }
            Flex::Map(entries) => {
                let keys = entries
                    .keys()
                    .map(|key| self.terminated(kind::KEY, key.as_bytes()))
                    .collect();
                let (keys, slots) = (
                    self.vector(kind::KEYS, &[], keys),
                    entries.values().map(|item| self.value(item)).collect(),
                );
                self.vector(kind::MAP, &[keys, integer(self.width as i64)], slots)
            }
        }
    }

    fn terminated(&mut self, kind: u8, bytes: &[u8]) -> Slot {
        let start = self.out.len();
        self.out.extend(bytes.iter().chain(&[0]));
        Slot::Offset(kind, start)
    }

    fn vector(&mut self, kind: u8, header: &[Slot], slots: Vec<Slot>) -> Slot {
        self.align();
        header
            .iter()
            .chain(&[Slot::Integer(kind::INT, slots.len() as i64)])
            .for_each(|&slot| self.put(slot));
        let start = self.out.len();
        slots.iter().for_each(|&slot| self.put(slot));
        if matches!(kind, kind::VECTOR | kind::MAP) {
            slots
                .iter()
                .for_each(|&slot| self.out.push(self.packed_type(slot)));
        }
        Slot::Offset(kind, start)
    }

    fn put(&mut self, slot: Slot) {
        let bits = match slot {
            Slot::Integer(_, value) => value as u64,
            Slot::Float(value) if self.width == 4 => (value as f32).to_bits().into(),
            Slot::Float(value) => value.to_bits(),
            Slot::Offset(_, target) => (self.out.len() - target) as u64,
        };
        self.out.extend(&bits.to_le_bytes()[..self.width]);
    }

    fn packed_type(&self, slot: Slot) -> u8 {
        let kind = if let Slot::Integer(kind, _) | Slot::Offset(kind, _) = slot {
            kind
        } else {
            kind::FLOAT
        };
        kind << 2 | self.width.ilog2() as u8
    }

    fn align(&mut self) {
        self.out
            .resize(self.out.len().next_multiple_of(self.width), 0);
    }
}

struct Decoder<'a> {
    bytes: &'a [u8],
    budget: usize,
}

impl<'a> Decoder<'a> {
    fn slice(&mut self, at: usize, len: usize) -> Result<&'a [u8]> {
        self.budget = self
            .budget
            .checked_sub(len.max(1))
            .context("the flexbuffer expands without bound")?;
        self.bytes
            .get(at..)
            .and_then(|rest| rest.get(..len))
            .context("an offset points outside the flexbuffer")
    }

    fn field(&mut self, at: usize, width: usize) -> Result<&'a [u8]> {
        ensure!(
            [1, 2, 4, 8].contains(&width),
            "a flexbuffer has no width {width}"
        );
        self.slice(at, width)
    }

    fn unsigned(&mut self, at: usize, width: usize) -> Result<usize> {
        Ok(LittleEndian::read_uint(self.field(at, width)?, width) as usize)
    }

    fn follow(&mut self, at: usize, width: usize) -> Result<usize> {
        Ok(at.wrapping_sub(self.unsigned(at, width)?))
    }

    fn value(&mut self, at: usize, width: usize, packed_type: u8, depth: usize) -> Result<Flex> {
        ensure!(
            depth < MAX_NESTING,
            "the flexbuffer nests past the limit of {MAX_NESTING} levels"
        );
        let (kind, own_width) = (packed_type >> 2, 1usize << (packed_type & 3));
        let target = self.follow(at, width)?;
        let before = |fields: usize| target.wrapping_sub(fields * own_width);
        Ok(match kind {
            kind::NULL => Flex::Null,
            kind::BOOL => Flex::Bool(self.unsigned(at, width)? != 0),
            kind::INT => Flex::Int(LittleEndian::read_int(self.field(at, width)?, width)),
            kind::UINT => Flex::Int(self.unsigned(at, width)? as i64),
            kind::FLOAT if width == 4 => {
                Flex::Float(LittleEndian::read_f32(self.field(at, 4)?).into())
            }
            kind::FLOAT if width == 8 => Flex::Float(LittleEndian::read_f64(self.field(at, 8)?)),
            kind::KEY => {
                let len = self
                    .bytes
                    .iter()
                    .skip(target)
                    .position(|&byte| byte == 0)
                    .context("a key does not end")?;
                Flex::String(self.slice(target, len)?.into())
            }
            kind::STRING | kind::BLOB => {
                let len = self.unsigned(before(1), own_width)?;
                Flex::String(self.slice(target, len)?.into())
            }
            kind::INDIRECT_INT..=kind::INDIRECT_FLOAT => {
                self.value(target, own_width, (kind - 5) << 2, depth + 1)?
            }
            kind::MAP => {
                let (keys_at, key_width) = (
                    self.follow(before(3), own_width)?,
                    self.unsigned(before(2), own_width)?,
                );
                let mut entries = BTreeMap::new();
                for (index, value) in self
                    .items(target, own_width, kind, depth)?
                    .into_iter()
                    .enumerate()
                {
                    let key_at = keys_at.wrapping_add(index.wrapping_mul(key_width));
                    if let Flex::String(key) =
                        self.value(key_at, key_width, kind::KEY << 2, depth + 1)?
                    {
                        entries.insert(String::from_utf8_lossy(&key).into_owned(), value);
                    }
                }
                Flex::Map(entries)
            }
            kind::VECTOR..=kind::LAST_FIXED | kind::BOOLS => {
                typed(kind, self.items(target, own_width, kind, depth)?)
            }
            _ => bail!("a flexbuffer has no type {kind} of width {width}"),
        })
    }

    fn items(&mut self, start: usize, width: usize, kind: u8, depth: usize) -> Result<Vec<Flex>> {
        let len = match kind {
            kind::FIRST_FIXED..=kind::LAST_FIXED => usize::from(kind - kind::FIRST_FIXED) / 3 + 2,
            _ => self.unsigned(start.wrapping_sub(width), width)?,
        };
        let end = start + self.slice(start, len.saturating_mul(width))?.len();
        let item = |index: usize| {
            let packed_type = element_kind(kind).map_or_else(
                || self.slice(end + index, 1).map(|byte| byte[0]),
                |kind| Ok(kind << 2),
            )?;
            self.value(start + index * width, width, packed_type, depth + 1)
        };
        (0..len).map(item).collect()
    }
}

/// `None` where each element has a type of its own.
fn element_kind(kind: u8) -> Option<u8> {
    match kind {
        // The lengths in a vector of strings have no known width, so the strings are read up to their terminators.
        kind::STRINGS => Some(kind::KEY),
        kind::INTS..=kind::KEYS => Some(kind - kind::INTS + kind::INT),
        kind::FIRST_FIXED..=kind::LAST_FIXED => Some((kind - kind::FIRST_FIXED) % 3 + kind::INT),
        kind::BOOLS => Some(kind::BOOL),
        _ => None,
    }
}

fn typed(kind: u8, items: Vec<Flex>) -> Flex {
    match element_kind(kind) {
        Some(kind::INT | kind::UINT) => Flex::Ints(
            items
                .iter()
                .filter_map(|x| if let Flex::Int(x) = x { Some(*x) } else { None })
                .collect(),
        ),
        Some(kind::FLOAT) => Flex::Floats(
            items
                .iter()
                .filter_map(|x| {
                    if let Flex::Float(x) = x {
                        Some(*x)
                    } else {
                        None
                    }
                })
                .collect(),
        ),
        _ => Flex::Vector(items),
    }
}

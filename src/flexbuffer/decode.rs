//! Reads a flexbuffer that may be damaged. An offset that wraps around is caught when it is used.

use super::{Flex, kind, pack_type, unpack_type};
use anyhow::{Context, Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};
use std::collections::BTreeMap;

const MAX_NESTING: usize = 64;
// Parts may be shared, so a small buffer could describe a huge value.
const BASE_BUDGET: usize = 1024;
const BUDGET_PER_BYTE: usize = 16;

/// Vectors of a fixed length come as ints, uints and floats, in lengths from two up.
const FIXED_ELEMENT_KINDS: u8 = 3;
const SHORTEST_FIXED: u8 = 2;

pub fn decode(bytes: &[u8]) -> Result<Flex> {
    let [ref body @ .., packed_type, width] = *bytes else {
        bail!("the flexbuffer is cut short")
    };
    let width = usize::from(width);
    let root = body
        .len()
        .checked_sub(width)
        .context("the flexbuffer is cut short")?;

    let mut decoder = Decoder {
        bytes,
        budget: BASE_BUDGET + BUDGET_PER_BYTE * bytes.len(),
    };
    decoder.value(root, width, packed_type, 0)
}

struct Decoder<'a> {
    bytes: &'a [u8],
    /// How many more bytes may be read.
    budget: usize,
}

impl<'a> Decoder<'a> {
    /// The value whose slot of `width` bytes is at `at`.
    fn value(&mut self, at: usize, width: usize, packed_type: u8, depth: usize) -> Result<Flex> {
        ensure!(
            depth < MAX_NESTING,
            "the flexbuffer nests past the limit of {MAX_NESTING} levels"
        );
        let (kind, target_width) = unpack_type(packed_type);
        // It means nothing for a scalar, which is in the slot itself.
        let target = self.follow(at, width)?;

        Ok(match kind {
            kind::NULL => Flex::Null,
            kind::BOOL => Flex::Bool(self.unsigned(at, width)? != 0),
            kind::INT => Flex::Int(LittleEndian::read_int(self.field(at, width)?, width)),
            kind::UINT => Flex::Int(self.unsigned(at, width)? as i64),
            kind::FLOAT if width == 4 => {
                Flex::Float(LittleEndian::read_f32(self.field(at, 4)?).into())
            }
            kind::FLOAT if width == 8 => Flex::Float(LittleEndian::read_f64(self.field(at, 8)?)),
            kind::KEY => self.key(target)?,
            kind::STRING | kind::BLOB => {
                let len = self.len_before(target, target_width)?;
                Flex::String(self.slice(target, len)?.into())
            }
            kind::INDIRECT_INT..=kind::INDIRECT_FLOAT => {
                let direct = kind - kind::INDIRECT_INT + kind::INT;
                self.value(target, target_width, bare_type(direct), depth + 1)?
            }
            kind::MAP => self.map(target, target_width, depth)?,
            kind::VECTOR..=kind::LAST_FIXED | kind::BOOLS => {
                typed(kind, self.items(target, target_width, kind, depth)?)
            }
            _ => bail!("a flexbuffer has no type {kind} of width {width}"),
        })
    }

    fn key(&mut self, start: usize) -> Result<Flex> {
        let len = self.bytes.iter().skip(start).position(|&byte| byte == 0);
        let len = len.context("a key does not end")?;
        Ok(Flex::String(self.slice(start, len)?.into()))
    }

    fn map(&mut self, start: usize, width: usize, depth: usize) -> Result<Flex> {
        // In front of the values are the offset of the keys, their width, and the length.
        let keys = self.follow(start.wrapping_sub(3 * width), width)?;
        let key_width = self.unsigned(start.wrapping_sub(2 * width), width)?;
        let values = self.items(start, width, kind::MAP, depth)?;

        let mut entries = BTreeMap::new();
        for (index, value) in values.into_iter().enumerate() {
            let at = keys.wrapping_add(index.wrapping_mul(key_width));
            let key = self.value(at, key_width, bare_type(kind::KEY), depth + 1)?;
            if let Flex::String(key) = key {
                entries.insert(String::from_utf8_lossy(&key).into_owned(), value);
            }
        }
        Ok(Flex::Map(entries))
    }

    fn items(&mut self, start: usize, width: usize, kind: u8, depth: usize) -> Result<Vec<Flex>> {
        let len = match kind {
            kind::FIRST_FIXED..=kind::LAST_FIXED => {
                usize::from(SHORTEST_FIXED + (kind - kind::FIRST_FIXED) / FIXED_ELEMENT_KINDS)
            }
            _ => self.len_before(start, width)?,
        };
        let slots = self.slice(start, len.saturating_mul(width))?;
        let types = start + slots.len();

        let mut items = Vec::new();
        for index in 0..len {
            let packed_type = match element_kind(kind) {
                Some(element) => bare_type(element),
                None => self.slice(types + index, 1)?[0],
            };
            items.push(self.value(start + index * width, width, packed_type, depth + 1)?);
        }
        Ok(items)
    }

    fn len_before(&mut self, start: usize, width: usize) -> Result<usize> {
        self.unsigned(start.wrapping_sub(width), width)
    }

    fn follow(&mut self, at: usize, width: usize) -> Result<usize> {
        Ok(at.wrapping_sub(self.unsigned(at, width)?))
    }

    fn unsigned(&mut self, at: usize, width: usize) -> Result<usize> {
        Ok(LittleEndian::read_uint(self.field(at, width)?, width) as usize)
    }

    fn field(&mut self, at: usize, width: usize) -> Result<&'a [u8]> {
        ensure!(
            [1, 2, 4, 8].contains(&width),
            "a flexbuffer has no width {width}"
        );
        self.slice(at, width)
    }

    fn slice(&mut self, at: usize, len: usize) -> Result<&'a [u8]> {
        let left = self.budget.checked_sub(len.max(1));
        self.budget = left.context("the flexbuffer expands without bound")?;

        let part = self.bytes.get(at..).and_then(|rest| rest.get(..len));
        part.context("an offset points outside the flexbuffer")
    }
}

/// The type of a scalar or a key, whose width is never read.
fn bare_type(kind: u8) -> u8 {
    pack_type(kind, 1)
}

/// `None` where each element has a type of its own.
fn element_kind(kind: u8) -> Option<u8> {
    match kind {
        // The lengths in a vector of strings have no known width, so the strings are read up to their terminators.
        kind::STRINGS => Some(kind::KEY),
        kind::INTS..=kind::KEYS => Some(kind - kind::INTS + kind::INT),
        kind::FIRST_FIXED..=kind::LAST_FIXED => {
            Some((kind - kind::FIRST_FIXED) % FIXED_ELEMENT_KINDS + kind::INT)
        }
        kind::BOOLS => Some(kind::BOOL),
        _ => None,
    }
}

/// Keeps a typed vector of numbers typed, so that it is written back as one.
fn typed(kind: u8, items: Vec<Flex>) -> Flex {
    let as_int = |item: &Flex| match *item {
        Flex::Int(value) => Some(value),
        _ => None,
    };
    match element_kind(kind) {
        Some(kind::INT | kind::UINT) => Flex::Ints(items.iter().filter_map(as_int).collect()),
        Some(kind::FLOAT) => Flex::Floats(items.iter().filter_map(Flex::number).collect()),
        _ => Flex::Vector(items),
    }
}

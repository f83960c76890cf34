//! The schemaless format in which most custom ops keep their options.
//!
//! Each value has a slot in its parent, of 1, 2, 4 or 8 bytes, and a type byte. A scalar is in the slot itself. Anything
//! else is written earlier, with its length in front, and the slot holds the distance back to it. A map is a vector of
//! values that also points to a sorted vector of keys. The buffer ends with the root's slot, its type and its width.

mod decode;
mod encode;

use anyhow::Result;
use std::collections::BTreeMap;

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

/// A type byte has the kind in its upper six bits, and below them the logarithm of the width of what the slot points to.
fn pack_type(kind: u8, width: usize) -> u8 {
    (kind << 2) | width.ilog2() as u8
}

fn unpack_type(packed: u8) -> (u8, usize) {
    (packed >> 2, 1 << (packed & 0b11))
}

impl Flex {
    pub fn map<K: Into<String>>(entries: impl IntoIterator<Item = (K, Flex)>) -> Flex {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value));
        Flex::Map(entries.collect())
    }

    /// A map's entry. Like the kernels, it takes a missing one for null.
    pub fn get(&self, key: &str) -> &Flex {
        match self {
            Flex::Map(entries) => entries.get(key).unwrap_or(&Flex::Null),
            _ => &Flex::Null,
        }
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
        encode::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Flex> {
        decode::decode(bytes)
    }
}

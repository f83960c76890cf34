//! Transcodes protobuf's text format to the binary one, skipping the fields that `schema/` does not declare.

mod lexer;

use super::proto::DataType;
use anyhow::{Result, anyhow, bail, ensure};
use lexer::Lexer;
use prost::encoding::{WireType, encode_key, encode_varint};
use std::borrow::Cow;

pub use descriptors::{GRAPH, NAMEATTRLIST, SAVEDMODEL};

/// The same limit as the binary decoder's.
const MAX_NESTING: usize = 100;

/// A message's fields: name, number and kind.
pub struct Descriptor(&'static [(&'static str, u32, Kind)]);

#[derive(Clone, Copy)]
enum Kind {
    Message(&'static Descriptor),
    DataType,
    Bytes,
    Integer,
    Fixed32,
    Float,
    Double,
    Bool,
}

#[allow(
    unused,
    reason = "every message gets a descriptor, whether or not it can appear as text"
)]
mod descriptors {
    use super::{Descriptor, Kind};
    include!(concat!(env!("OUT_DIR"), "/descriptors.rs"));
}

static UNKNOWN: Descriptor = Descriptor(&[]);

/// The file as UTF-8 without a byte order mark, or `None` if it is binary.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        Cow::Owned(String::from_utf16_lossy(&units).into_bytes())
    };
    match bytes {
        [0xef, 0xbb, 0xbf, rest @ ..] => Some(rest.into()),
        [0xff, 0xfe, rest @ ..] => Some(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => Some(utf16(rest, u16::from_be_bytes)),
        _ => bytes
            .iter()
            .take(4096)
            .all(|byte| *byte >= b' ' || byte.is_ascii_whitespace())
            .then(|| bytes.into()),
    }
}

pub fn first_word(text: &[u8]) -> Option<&[u8]> {
    Lexer::new(text).word().ok()
}

pub fn to_binary(text: &[u8], root: &'static Descriptor) -> Result<Vec<u8>> {
    let mut transcoder = Transcoder {
        lexer: Lexer::new(text),
        out: Vec::new(),
        depth: 0,
    };
    match transcoder.fields(root, None) {
        Ok(()) => Ok(transcoder.out),
        Err(error) => Err(error.context(format!("line {}", transcoder.lexer.line()))),
    }
}

struct Transcoder<'a> {
    lexer: Lexer<'a>,
    out: Vec<u8>,
    depth: usize,
}

impl Transcoder<'_> {
    /// Reads up to `closer`, or to the end of the text.
    fn fields(&mut self, message: &Descriptor, closer: Option<u8>) -> Result<()> {
        while self.lexer.peek() != closer {
            ensure!(
                self.lexer.peek().is_some(),
                "the text ends inside a message"
            );
            let name = self.lexer.field_name()?;
            let field = message
                .0
                .iter()
                .find(|field| field.0.as_bytes() == name)
                .map(|field| (field.1, field.2));
            self.lexer.eat(b':');
            if self.lexer.eat(b'[') {
                while !self.lexer.eat(b']') {
                    self.value(field)?;
                    self.lexer.eat(b',');
                }
            } else {
                self.value(field)?;
            }
            let _ = self.lexer.eat(b',') || self.lexer.eat(b';');
        }
        closer.map(|closer| self.lexer.eat(closer));
        Ok(())
    }

    fn value(&mut self, field: Option<(u32, Kind)>) -> Result<()> {
        match (field, self.lexer.peek()) {
            (Some((number, Kind::Message(message))), _) => self.message(number, message),
            (Some((number, kind)), _) => self.scalar(number, kind),
            (None, Some(b'{' | b'<')) => {
                let kept = self.out.len();
                self.message(1, &UNKNOWN).map(|()| self.out.truncate(kept))
            }
            (None, Some(b'"' | b'\'')) => self.lexer.string().map(drop),
            (None, _) => self.lexer.word().map(drop),
        }
    }

    fn message(&mut self, number: u32, message: &Descriptor) -> Result<()> {
        let closer = match () {
            () if self.lexer.eat(b'{') => b'}',
            () if self.lexer.eat(b'<') => b'>',
            () => bail!("expected '{{'"),
        };
        ensure!(
            self.depth < MAX_NESTING,
            "messages nest past the limit of {MAX_NESTING} levels"
        );
        encode_key(number, WireType::LengthDelimited, &mut self.out);
        // A length padded to five bytes can be filled in afterwards, without moving the content.
        let start = self.out.len();
        self.out.extend([0; 5]);
        self.depth += 1;
        self.fields(message, Some(closer))?;
        self.depth -= 1;
        let len = self.out.len() - start - 5;
        for (index, byte) in self.out[start..start + 5].iter_mut().enumerate() {
            *byte = (len >> (7 * index)) as u8 & 0x7f | if index < 4 { 0x80 } else { 0 };
        }
        Ok(())
    }

    fn scalar(&mut self, number: u32, kind: Kind) -> Result<()> {
        let out = &mut self.out;
        if let Kind::Bytes = kind {
            let bytes = self.lexer.string()?;
            prost::encoding::bytes::encode(number, &bytes, out);
            return Ok(());
        }
        let word = String::from_utf8_lossy(self.lexer.word()?);
        let encoded = match kind {
            Kind::Float => {
                float(&word).map(|value| prost::encoding::float::encode(number, &value, out))
            }
            Kind::Double => {
                float(&word).map(|value| prost::encoding::double::encode(number, &value, out))
            }
            Kind::Fixed32 => integer(&word)
                .map(|value| prost::encoding::fixed32::encode(number, &(value as u32), out)),
            _ => named_value(kind, &word)
                .or_else(|| integer(&word))
                .map(|value| {
                    encode_key(number, WireType::Varint, out);
                    encode_varint(value, out);
                }),
        };
        encoded.ok_or_else(|| anyhow!("'{word}' is not a valid value here"))
    }
}

fn named_value(kind: Kind, word: &str) -> Option<u64> {
    match (kind, word) {
        (Kind::Bool, "true" | "True" | "t") => Some(1),
        (Kind::Bool, "false" | "False" | "f") => Some(0),
        (Kind::DataType, _) => {
            let (name, offset) = word
                .strip_suffix("_REF")
                .map_or((word, 0), |plain| (plain, 100));
            Some(DataType::from_str_name(name)? as u64 + offset)
        }
        _ => None,
    }
}

fn integer(word: &str) -> Option<u64> {
    let (negative, digits) = word
        .strip_prefix('-')
        .map_or((false, word), |digits| (true, digits));
    let magnitude = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
        [b'0', _, ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    magnitude
        .ok()
        .filter(|&value| !negative || value <= 1 << 63)
        .map(|value| {
            if negative {
                value.wrapping_neg()
            } else {
                value
            }
        })
}

fn float<T: std::str::FromStr>(word: &str) -> Option<T> {
    word.parse()
        .ok()
        .or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok())
}

//! Transcodes protobuf's text format to the binary one.
//!
//! `schema/tensorflow.proto` declares the fields that conversion needs, and names the others, which are skipped. Any
//! other name is an error, as it is for TensorFlow: skipping a misspelt `float_val` would make a constant zero.

mod lexer;

use super::proto::DataType;
use crate::error::suggestion;
use anyhow::{Result, anyhow, bail, ensure};
use lexer::Lexer;
use prost::encoding::{WireType, encode_key, encode_varint};
use std::borrow::Cow;

pub use descriptors::{GRAPH, NAMEATTRLIST, SAVEDMODEL};

/// The same limit as the binary decoder's.
const MAX_NESTING: usize = 100;

/// What a message may hold.
pub struct Descriptor {
    fields: &'static [Field],
    /// The names of the real fields that conversion does not need.
    unused: &'static [&'static str],
}

#[derive(Clone, Copy)]
struct Field {
    name: &'static str,
    number: u32,
    kind: Kind,
}

impl Descriptor {
    /// `None` for a field that is skipped.
    fn field(&self, name: &[u8]) -> Result<Option<Field>> {
        if let Some(field) = self
            .fields
            .iter()
            .find(|field| field.name.as_bytes() == name)
        {
            return Ok(Some(*field));
        }
        let name = String::from_utf8_lossy(name);
        if self.unused.contains(&&*name) {
            return Ok(None);
        }
        if std::ptr::eq(self, &descriptors::ANY) && name.contains('/') {
            return Ok(name
                .ends_with("/tensorflow.AssetFileDef")
                .then_some(EXPANDED_ASSET));
        }

        let declared = self.fields.iter().map(|field| field.name);
        let nearest = suggestion(&name, declared.chain(self.unused.iter().copied()));
        bail!("TensorFlow has no field '{name}' here; correct or remove it{nearest}")
    }
}

/// Text may spell out the content of an `Any` under its type's URL. Assets are the only such content that matters.
static EXPANDED_ASSET: Field = Field {
    name: "value",
    number: 2,
    kind: Kind::Message(&descriptors::ASSETFILE),
};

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
    use super::{Descriptor, Field, Kind};
    include!(concat!(env!("OUT_DIR"), "/descriptors.rs"));
}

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
    match transcoder.fields(Some(root), None) {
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
    /// Reads up to `closer`, or to the end of the text. Inside a message that is skipped, `message` is `None`.
    fn fields(&mut self, message: Option<&Descriptor>, closer: Option<u8>) -> Result<()> {
        while self.lexer.peek() != closer {
            ensure!(
                self.lexer.peek().is_some(),
                "the text ends inside a message"
            );
            let name = self.lexer.field_name()?;
            let field = match message {
                Some(message) => message.field(name)?,
                None => None,
            };
            self.lexer.eat(b':');
            self.values(field)?;
            if !self.lexer.eat(b',') {
                self.lexer.eat(b';');
            }
        }
        if let Some(closer) = closer {
            self.lexer.eat(closer);
        }
        Ok(())
    }

    /// One value, or a list in brackets.
    fn values(&mut self, field: Option<Field>) -> Result<()> {
        if !self.lexer.eat(b'[') {
            return self.value(field);
        }
        while !self.lexer.eat(b']') {
            self.value(field)?;
            self.lexer.eat(b',');
        }
        Ok(())
    }

    fn value(&mut self, field: Option<Field>) -> Result<()> {
        let Some(field) = field else {
            return self.skip_value();
        };
        match field.kind {
            Kind::Message(message) => self.message(field.number, Some(message)),
            kind => self.scalar(field.number, kind),
        }
    }

    fn skip_value(&mut self) -> Result<()> {
        match self.lexer.peek() {
            Some(b'{' | b'<') => {
                let kept = self.out.len();
                self.message(1, None)?;
                self.out.truncate(kept);
                Ok(())
            }
            Some(b'"' | b'\'') => self.lexer.string().map(drop),
            _ => self.lexer.word().map(drop),
        }
    }

    fn message(&mut self, number: u32, message: Option<&Descriptor>) -> Result<()> {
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

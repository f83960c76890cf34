//! Transcodes protobuf's text format to the binary one.
//!
//! `schema/tensorflow.proto` declares the fields that conversion needs, and names the others, which are skipped. Any
//! other name is an error, as it is for TensorFlow: skipping a misspelt `float_val` would make a constant zero.

mod lexer;

use super::proto::DataType;
use super::tensor::REFERENCE_OFFSET;
use crate::error::suggestion;
use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use lexer::Lexer;
use prost::encoding::{WireType, encode_key};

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

/// Whether the file is text. A binary one may be huge, and shows control characters at once.
pub fn is_text(bytes: &[u8]) -> bool {
    let (start, ..) = UTF_8.decode(&bytes[..bytes.len().min(4096)]);
    start.chars().all(|c| c >= ' ' || c.is_ascii_whitespace())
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
        let closer = if self.lexer.eat(b'{') {
            b'}'
        } else if self.lexer.eat(b'<') {
            b'>'
        } else {
            bail!("expected '{{'")
        };
        ensure!(
            self.depth < MAX_NESTING,
            "messages nest past the limit of {MAX_NESTING} levels"
        );
        encode_key(number, WireType::LengthDelimited, &mut self.out);
        let length_start = self.out.len();
        self.out.extend(padded_length(0));
        let content_start = self.out.len();

        self.depth += 1;
        self.fields(message, Some(closer))?;
        self.depth -= 1;

        let length = padded_length(self.out.len() - content_start);
        self.out[length_start..content_start].copy_from_slice(&length);
        Ok(())
    }

    fn scalar(&mut self, number: u32, kind: Kind) -> Result<()> {
        use prost::encoding::{bytes, double, fixed32, float, uint64};
        let out = &mut self.out;
        if let Kind::Bytes = kind {
            bytes::encode(number, &self.lexer.string()?, out);
            return Ok(());
        }
        let word = String::from_utf8_lossy(self.lexer.word()?);
        let invalid = || anyhow!("'{word}' is not a valid value here");
        match kind {
            Kind::Float => float::encode(number, &real(&word).ok_or_else(invalid)?, out),
            Kind::Double => double::encode(number, &real(&word).ok_or_else(invalid)?, out),
            Kind::Fixed32 => {
                fixed32::encode(number, &(integer(&word).ok_or_else(invalid)? as u32), out)
            }
            _ => {
                let value = named_value(kind, &word)
                    .or_else(|| integer(&word))
                    .ok_or_else(invalid)?;
                uint64::encode(number, &value, out);
            }
        }
        Ok(())
    }
}

/// A varint that always has five bytes, so that it can be filled in afterwards without moving what follows.
fn padded_length(len: usize) -> [u8; 5] {
    const GOES_ON: u8 = 0x80;
    let mut bytes = std::array::from_fn(|index| (len >> (7 * index)) as u8 | GOES_ON);
    bytes[4] &= !GOES_ON;
    bytes
}

fn named_value(kind: Kind, word: &str) -> Option<u64> {
    match (kind, word) {
        (Kind::Bool, "true" | "True" | "t") => Some(1),
        (Kind::Bool, "false" | "False" | "f") => Some(0),
        (Kind::DataType, _) => {
            let (name, offset) = word
                .strip_suffix("_REF")
                .map_or((word, 0), |plain| (plain, REFERENCE_OFFSET as u64));
            Some(DataType::from_str_name(name)? as u64 + offset)
        }
        _ => None,
    }
}

/// A negative number is given in two's complement.
fn integer(word: &str) -> Option<u64> {
    let digits = word.strip_prefix('-').unwrap_or(word);
    let magnitude = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok()?,
        [b'0', _, ..] => u64::from_str_radix(digits, 8).ok()?,
        _ => digits.parse().ok()?,
    };
    if !word.starts_with('-') {
        return Some(magnitude);
    }
    (magnitude <= i64::MIN.unsigned_abs()).then(|| magnitude.wrapping_neg())
}

fn real<T: std::str::FromStr>(word: &str) -> Option<T> {
    word.parse()
        .ok()
        .or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok())
}

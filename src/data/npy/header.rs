//! The header of an `.npy` file, and the elements that it describes.
//!
//! The file starts with the magic, two bytes of version and the length of a text such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`. The elements follow that text.

use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use byteorder::{LittleEndian, ReadBytesExt};
use bytes::Bytes;
use std::io::Read;

pub const MAGIC: &[u8] = b"\x93NUMPY";
const VERSION_BYTES: usize = 2;
const MOST_TEXT_BYTES: usize = 1 << 20;
/// NumPy stores Unicode as UTF-32.
const CHARACTER_BYTES: usize = 4;

#[derive(Clone)]
pub struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
    /// Where the elements start.
    pub len: u64,
    pub element_bytes: usize,
    /// The bytes of each number or character in an element.
    word_bytes: usize,
    is_big_endian: bool,
}

impl Header {
    pub fn read(file: &mut dyn Read) -> Result<Header> {
        let (text, len) = read_text(file).context("it is cut short, or no .npy file")?;
        let descr = enclosed(&text, "descr", '\'', '\'')
            .context("its elements are records, not numbers")?;
        let sizes = enclosed(&text, "shape", '(', ')').context("it has no shape")?;
        let shape = parse_shape(sizes).context("its shape is invalid")?;
        let element = Element::parse(descr)?;

        Ok(Header {
            dtype: element.dtype,
            shape,
            is_fortran: after_key(&text, "fortran_order")
                .is_some_and(|rest| rest.starts_with("True")),
            len,
            element_bytes: element.bytes,
            word_bytes: element.word_bytes,
            is_big_endian: descr.starts_with('>'),
        })
    }

    /// The tensor at the start of `data`.
    pub fn elements(&self, shape: &[usize], mut data: Bytes) -> Result<Tensor> {
        let needed = checked_len(shape)? * self.element_bytes;
        ensure!(data.len() >= needed, "it is cut short");
        data.truncate(needed);

        if self.is_big_endian {
            let words = data.chunks(self.word_bytes);
            data = words.flat_map(|word| word.iter().rev().copied()).collect();
        }
        if self.dtype != DType::String {
            return Tensor::from_bytes(self.dtype, shape, data);
        }

        let strings = data
            .chunks(self.element_bytes)
            .map(|padded| self.string(padded));
        Ok(Tensor::from_strings(shape, strings.collect()))
    }

    /// As UTF-8 if it is Unicode, and without the zeros that pad it.
    fn string(&self, padded: &[u8]) -> Bytes {
        let mut text = if self.word_bytes == CHARACTER_BYTES {
            let (units, _) = padded.as_chunks();
            let characters = units
                .iter()
                .filter_map(|&unit| char::from_u32(u32::from_le_bytes(unit)));
            characters.collect::<String>().into_bytes()
        } else {
            padded.to_vec()
        };
        while text.last() == Some(&0) {
            text.pop();
        }
        text.into()
    }
}

/// Whether the elements of an `.npy` file are pickled Python objects.
pub fn holds_objects(mut file: &[u8]) -> bool {
    read_text(&mut file).is_some_and(|(text, _)| text.contains("'|O'"))
}

/// The header's text, and the number of bytes up to its end.
fn read_text(file: &mut dyn Read) -> Option<(String, u64)> {
    let mut start = [0; MAGIC.len() + VERSION_BYTES];
    file.read_exact(&mut start).ok()?;
    let major_version = start.strip_prefix(MAGIC)?[0];

    let length_bytes = if major_version == 1 { 2 } else { 4 };
    let text_len = file.read_uint::<LittleEndian>(length_bytes).ok()? as usize;
    if text_len > MOST_TEXT_BYTES {
        return None;
    }

    let mut text = vec![0; text_len];
    file.read_exact(&mut text).ok()?;
    let len = start.len() + length_bytes + text_len;
    Some((String::from_utf8(text).ok()?, len as u64))
}

fn after_key<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = text.split_once(&format!("'{key}':"))?;
    Some(rest.trim_start())
}

/// The value of `key`, without the characters around it.
fn enclosed<'a>(text: &'a str, key: &str, opener: char, closer: char) -> Option<&'a str> {
    after_key(text, key)?
        .strip_prefix(opener)?
        .split(closer)
        .next()
}

fn parse_shape(sizes: &str) -> Result<Vec<usize>> {
    // Python 2 wrote an L after a long integer.
    let sizes = sizes
        .split(',')
        .map(|size| size.trim().trim_end_matches('L'));
    let parsed = sizes.filter(|size| !size.is_empty()).map(str::parse);
    Ok(parsed.collect::<Result<_, _>>()?)
}

struct Element {
    dtype: DType,
    bytes: usize,
    word_bytes: usize,
}

impl Element {
    /// `descr` is a byte order, a kind and a size, such as `<f4`.
    fn parse(descr: &str) -> Result<Element> {
        let unordered = descr.trim_start_matches(['<', '>', '|', '=']);
        let (kind, size) = unordered.split_at_checked(1).unwrap_or_default();
        let size = size.parse::<u16>().map_or(0, usize::from);
        let unknown = || format!("its elements are of type '{descr}'");
        ensure!(
            size > 0,
            "{}\nsave numbers or fixed-width strings, not Python objects",
            unknown()
        );

        let number =
            |family: &str| DType::from_name(&format!("{family}{}", 8 * size)).with_context(unknown);
        let dtype = match kind {
            "b" => DType::Bool,
            "S" | "U" => DType::String,
            "i" => number("int")?,
            "u" => number("uint")?,
            "f" => number("float")?,
            "c" => number("complex")?,
            _ => bail!(unknown()),
        };
        let bytes = if kind == "U" {
            size * CHARACTER_BYTES
        } else {
            size
        };
        let word_bytes = match kind {
            "c" => size / 2,
            "U" => CHARACTER_BYTES,
            "S" => 1,
            _ => size,
        };
        Ok(Element {
            dtype,
            bytes,
            word_bytes,
        })
    }
}

//! Reads NumPy's `.npy` files, and `.npz` archives of them.

use crate::error::printable;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use std::io::{self, Cursor, Read};

const MAGIC: &[u8] = b"\x93NUMPY";
const MOST_DECOMPRESSED_BYTES: u64 = 8 << 30;
const MOST_HEADER_BYTES: usize = 1 << 20;

/// The arrays in a file, with their names; the only one of an `.npy` has none.
pub fn arrays(file: Bytes) -> Result<Vec<(String, Tensor)>> {
    if file.starts_with(MAGIC) {
        return Ok(vec![(String::new(), array(file)?)]);
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(&file[..]))
        .ok()
        .context("it is neither an .npy file nor an .npz archive\nsave it with numpy.savez")?;
    let count = archive.len();
    let read = |index| {
        let mut member = archive.by_index(index)?;
        let name = member.name().trim_end_matches(".npy").to_string();
        let damaged =
            |error: io::Error| anyhow::anyhow!("'{}' is damaged: {error}", printable(&name));
        let content = match member
            .data_start()
            .filter(|_| member.compression() == zip::CompressionMethod::Stored)
        {
            // Left in the mapped file, so that memory does not grow with the number of samples.
            Some(start) => {
                // Reading to the end tests the checksum.
                io::copy(&mut member, &mut io::sink()).map_err(damaged)?;
                let part = file
                    .get(start as usize..)
                    .and_then(|rest| rest.get(..member.size() as usize));
                file.slice_ref(part.context("it is cut short")?)
            }
            None => {
                ensure!(
                    member.size() <= MOST_DECOMPRESSED_BYTES,
                    "'{name}' is past the limit of {MOST_DECOMPRESSED_BYTES} decompressed bytes"
                );
                let (mut content, size) = (Vec::new(), member.size());
                (&mut member)
                    .take(size)
                    .read_to_end(&mut content)
                    .map_err(damaged)?;
                content.into()
            }
        };
        // Python objects, such as a list of file names, may lie beside the numbers.
        if count > 1
            && header_text(&mut &content[..]).is_some_and(|(header, _)| header.contains("'|O'"))
        {
            return Ok(None);
        }
        let tensor = array(content).with_context(|| format!("array '{}'", printable(&name)))?;
        Ok(Some((name, tensor)))
    };
    (0..count).map(read).filter_map(Result::transpose).collect()
}

fn array(mut file: Bytes) -> Result<Tensor> {
    let header = Header::read(&mut (&mut file).reader())?;
    if !header.is_fortran {
        return header.elements(&header.shape, file);
    }
    let reversed: Vec<_> = header.shape.iter().rev().copied().collect();
    Ok(header
        .elements(&reversed, file)?
        .permuted(&(0..reversed.len()).rev().collect::<Vec<_>>()))
}

#[derive(Clone)]
pub struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
    /// Where the elements start.
    pub len: u64,
    pub element_bytes: usize,
    /// The bytes of each number or character in an element.
    word: usize,
    is_big_endian: bool,
}

impl Header {
    pub fn read(file: &mut dyn Read) -> Result<Header> {
        let (header, len) = header_text(file).context("it is cut short, or no .npy file")?;
        let field = |key: &str| Some(header.split_once(&format!("'{key}':"))?.1.trim_start());
        let descr = field("descr")
            .and_then(|rest| rest.strip_prefix('\'')?.split('\'').next())
            .context("its elements are records, not numbers")?;
        let sizes = field("shape")
            .and_then(|rest| rest.strip_prefix('(')?.split(')').next())
            .context("it has no shape")?;
        let sizes = sizes
            .split(',')
            .map(|size| size.trim().trim_end_matches('L'))
            .filter(|size| !size.is_empty());
        let shape: Vec<usize> = sizes
            .map(str::parse)
            .collect::<Result<_, _>>()
            .context("its shape is invalid")?;
        let is_fortran = field("fortran_order").is_some_and(|rest| rest.starts_with("True"));
        let (dtype, element_bytes, word) = element_type(descr)?;
        Ok(Header {
            dtype,
            shape,
            is_fortran,
            len,
            element_bytes,
            word,
            is_big_endian: descr.starts_with('>'),
        })
    }

    /// The tensor at the start of `data`.
    pub fn elements(&self, shape: &[usize], data: Bytes) -> Result<Tensor> {
        let mut data = data.slice_ref(
            data.get(..checked_len(shape)? * self.element_bytes)
                .context("it is cut short")?,
        );
        if self.is_big_endian {
            data = data
                .chunks(self.word)
                .flat_map(|word| word.iter().rev().copied())
                .collect();
        }
        if self.dtype != DType::String {
            return Tensor::from_bytes(self.dtype, shape, data);
        }
        let string = |padded: &[u8]| -> Bytes {
            let characters = padded
                .as_chunks()
                .0
                .iter()
                .filter_map(|&unit| char::from_u32(u32::from_le_bytes(unit)));
            let text = if self.word == 4 {
                characters.collect::<String>().into_bytes()
            } else {
                padded.to_vec()
            };
            text[..text
                .iter()
                .rposition(|&byte| byte != 0)
                .map_or(0, |last| last + 1)]
                .to_vec()
                .into()
        };
        Ok(Tensor::from_strings(
            shape,
            data.chunks(self.element_bytes).map(string).collect(),
        ))
    }
}

/// Also returns the number of bytes read.
fn header_text(file: &mut dyn Read) -> Option<(String, u64)> {
    let mut next = |len: usize| {
        let mut bytes = Vec::new();
        (file.take(len as u64).read_to_end(&mut bytes).ok()? == len).then_some(bytes)
    };
    let width = if next(8)?.strip_prefix(MAGIC)?[0] == 1 {
        2
    } else {
        4
    };
    let len = next(width)?
        .iter()
        .rev()
        .fold(0, |len, &byte| len << 8 | usize::from(byte));
    let text = next(Some(len).filter(|&len| len <= MOST_HEADER_BYTES)?)?;
    Some((String::from_utf8(text).ok()?, (8 + width + len) as u64))
}

/// `descr` is a byte order, a kind and a size, such as `<f4`. Also returns the bytes of an element and of a word.
fn element_type(descr: &str) -> Result<(DType, usize, usize)> {
    let (kind, size) = descr
        .trim_start_matches(['<', '>', '|', '='])
        .split_at_checked(1)
        .unwrap_or_default();
    let size = size.parse::<u16>().map_or(0, usize::from) * if kind == "U" { 4 } else { 1 };
    let word = match kind {
        "c" => size / 2,
        "U" => 4,
        "S" => 1,
        _ => size,
    };
    let unknown = || format!("its elements are of type '{descr}'");
    let name = match kind {
        _ if word == 0 || size == 0 => bail!(
            "{}\nsave numbers or fixed-width strings, not Python objects",
            unknown()
        ),
        "b" => "bool".into(),
        "S" | "U" => "string".into(),
        _ => format!(
            "{}{}",
            ["int", "uint", "float", "complex"]["iufc".find(kind).with_context(unknown)?],
            8 * size
        ),
    };
    Ok((DType::from_name(&name).with_context(unknown)?, size, word))
}

//! Reads NumPy's `.npy` files, and `.npz` archives of them.

mod header;

pub use header::Header;

use crate::error::printable;
use crate::tensor::Tensor;
use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, Bytes};
use std::io::{self, Cursor, Read};
use zip::read::ZipFile;
use zip::{CompressionMethod, ZipArchive};

/// For each array that is read whole. A small archive could otherwise fill the memory.
const MOST_DECOMPRESSED_GIB: u64 = 8;

/// The arrays in a file, with their names; the only one of an `.npy` has none.
pub fn arrays(file: Bytes) -> Result<Vec<(String, Tensor)>> {
    if file.starts_with(header::MAGIC) {
        return Ok(vec![(String::new(), array(file)?)]);
    }
    let mut archive = ZipArchive::new(Cursor::new(&file[..]))
        .ok()
        .context("it is neither an .npy file nor an .npz archive\nsave it with numpy.savez")?;

    let mut arrays = Vec::new();
    let count = archive.len();
    for index in 0..count {
        let mut member = archive.by_index(index)?;
        let name = array_name(member.name());
        let content = content_of(&mut member, &name, &file)?;
        // Python objects, such as a list of file names, may lie beside the numbers. Alone, they get an error.
        if count > 1 && header::holds_objects(&content) {
            continue;
        }
        let tensor = array(content).with_context(|| format!("array '{}'", printable(&name)))?;
        arrays.push((name, tensor));
    }
    Ok(arrays)
}

pub fn array_name(member: &str) -> String {
    member.trim_end_matches(".npy").into()
}

/// A member that is not compressed is left in the mapped `file`, so that memory does not grow with the number of samples.
fn content_of(member: &mut ZipFile<impl Read>, name: &str, file: &Bytes) -> Result<Bytes> {
    let damaged = |error: io::Error| anyhow!("'{}' is damaged: {error}", printable(name));
    let size = member.size();
    if member.compression() == CompressionMethod::Stored
        && let Some(start) = member.data_start()
    {
        // Reading to the end tests the checksum.
        io::copy(member, &mut io::sink()).map_err(damaged)?;
        let rest = file.get(start as usize..).unwrap_or_default();
        let content = rest.get(..size as usize).context("it is cut short")?;
        return Ok(file.slice_ref(content));
    }

    ensure!(
        size <= MOST_DECOMPRESSED_GIB << 30,
        "'{}' is past the limit of {MOST_DECOMPRESSED_GIB} GiB once decompressed",
        printable(name)
    );
    let mut content = Vec::new();
    member
        .take(size)
        .read_to_end(&mut content)
        .map_err(damaged)?;
    Ok(content.into())
}

fn array(mut file: Bytes) -> Result<Tensor> {
    // Reading takes the header off `file`, which then starts with the elements.
    let header = Header::read(&mut (&mut file).reader())?;
    if !header.is_fortran {
        return header.elements(&header.shape, file);
    }

    // Fortran order is row-major order with the axes reversed.
    let reversed_shape: Vec<_> = header.shape.iter().rev().copied().collect();
    let reversed_axes: Vec<_> = (0..header.shape.len()).rev().collect();
    Ok(header
        .elements(&reversed_shape, file)?
        .permuted(&reversed_axes))
}

//! A file that is laid out but not yet written: the graph as bytes, and the weights still as recipes.
//!
//! Each blob of weights is cut into chunks. A chunk is computed, written at its final offset and released, so the weights
//! are never all in memory, and chunks can be written in any order.

use crate::kernels::Release;
use crate::tensor::{Tensor, release};
use rayon::prelude::*;
use std::fs::File;
use std::io::{self, Write};

/// Small enough to stay in a core's cache between being computed and being written.
const CHUNK_BYTES: usize = 512 << 10;

/// The whole source of a transposed matrix is in memory while it is written. So from this size on, all threads work on one.
const LARGE_BLOB_BYTES: usize = 32 << 20;

pub struct Image {
    pub(super) head: Vec<u8>,
    /// In file order.
    pub(super) blobs: Vec<Blob>,
    pub(super) len: u64,
    /// What its metadata names.
    pub min_runtime: Option<Release>,
}

pub(super) struct Blob {
    pub offset: u64,
    pub tensor: Tensor,
}

impl Blob {
    fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        (0..file_len(&self.tensor))
            .step_by(CHUNK_BYTES)
            .map(move |start| Chunk { blob: self, start })
    }

    fn is_large(&self) -> bool {
        self.tensor.byte_len() >= LARGE_BLOB_BYTES
    }
}

impl Image {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn write_in_order(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.head)?;

        let mut position = self.head.len() as u64;
        let mut scratch = Vec::new();
        for chunk in self.blobs.iter().flat_map(Blob::chunks) {
            write_zeros(out, chunk.offset() - position)?;
            chunk.with_bytes(&mut scratch, |bytes| out.write_all(bytes))?;
            position = chunk.offset() + chunk.len() as u64;
        }
        write_zeros(out, self.len - position)
    }

    /// Fills an empty regular file from all cores. The gaps between blobs read as zeros.
    pub fn write_in_parallel(&self, file: &File) -> io::Result<()> {
        file.set_len(self.len)?;
        write_at(file, &self.head, 0)?;

        let write = |scratch: &mut Vec<u8>, chunk: &Chunk| {
            chunk.with_bytes(scratch, |bytes| write_at(file, bytes, chunk.offset()))
        };
        for group in self.blobs.chunk_by(|a, b| !a.is_large() && !b.is_large()) {
            let chunks: Vec<_> = group.iter().flat_map(Blob::chunks).collect();
            chunks.par_iter().try_for_each_init(Vec::new, write)?;
            // A blob's last chunk may have been written before its others.
            group
                .iter()
                .filter(|blob| blob.is_large())
                .for_each(|blob| blob.tensor.release());
        }
        Ok(())
    }
}

struct Chunk<'a> {
    blob: &'a Blob,
    /// In bytes from the start of the blob.
    start: usize,
}

impl Chunk<'_> {
    fn offset(&self) -> u64 {
        self.blob.offset + self.start as u64
    }

    fn len(&self) -> usize {
        CHUNK_BYTES.min(file_len(&self.blob.tensor) - self.start)
    }

    /// Computes the chunk, hands it to `write`, and releases the pages that it came from.
    fn with_bytes(
        &self,
        scratch: &mut Vec<u8>,
        write: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let tensor = &self.blob.tensor;
        let bytes = file_bytes(tensor, self.start, self.len(), scratch);
        write(bytes)?;

        let is_last = self.start + self.len() == file_len(tensor);
        if tensor.stored().is_some() {
            release(bytes);
        } else if is_last {
            // Every chunk of a transposed tensor reads from all over its source.
            tensor.release();
        }
        Ok(())
    }
}

/// In memory an element of four bits has a byte to itself. In a file two share one.
pub(super) fn file_len(tensor: &Tensor) -> usize {
    if tensor.dtype().is_packed() {
        tensor.len().div_ceil(2)
    } else {
        tensor.byte_len()
    }
}

/// `len` bytes from `start` on, as a file holds them.
pub(super) fn file_bytes<'a>(
    tensor: &'a Tensor,
    start: usize,
    len: usize,
    scratch: &'a mut Vec<u8>,
) -> &'a [u8] {
    if tensor.dtype().is_packed() {
        *scratch = packed_nibbles(tensor, start, len);
        return scratch;
    }
    if let Some(stored) = tensor.stored() {
        return &stored[start..][..len];
    }

    if scratch.len() < len {
        scratch.resize(len, 0);
    }
    tensor.read(start / tensor.dtype().size(), &mut scratch[..len]);
    &scratch[..len]
}

/// The first of two elements takes the low bits. An odd last one is paired with zero.
fn packed_nibbles(tensor: &Tensor, start: usize, len: usize) -> Vec<u8> {
    let first = 2 * start;
    let count = (2 * len).min(tensor.len() - first);
    let mut elements = vec![0; 2 * len];
    tensor.read(first, &mut elements[..count]);

    let (pairs, _) = elements.as_chunks();
    pairs
        .iter()
        .map(|[low, high]| (low & 0x0f) | (high << 4))
        .collect()
}

fn write_zeros(out: &mut dyn Write, len: u64) -> io::Result<()> {
    out.write_all(&vec![0; len as usize])
}

#[cfg(unix)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        bytes = &bytes[written..];
        offset += written as u64;
    }
    Ok(())
}

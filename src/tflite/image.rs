//! A file that is laid out but not yet written: the graph as bytes, and the weights still as recipes.

use crate::tensor::{Tensor, release};
use rayon::prelude::*;
use std::fs::File;
use std::io::{self, Write};

/// Small enough to stay in a core's cache between being computed and being written.
const CHUNK_BYTES: usize = 512 << 10;

pub struct Image {
    pub(super) head: Vec<u8>,
    /// In file order.
    pub(super) blobs: Vec<Blob>,
    pub(super) len: u64,
}

pub(super) struct Blob {
    pub offset: u64,
    pub tensor: Tensor,
}

impl Image {
    pub fn len(&self) -> u64 {
        self.len
    }

    fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        self.blobs.iter().flat_map(|blob| {
            (0..file_len(&blob.tensor))
                .step_by(CHUNK_BYTES)
                .map(move |start| Chunk { blob, start })
        })
    }

    pub fn write_in_order(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.head)?;
        let (mut position, mut scratch) = (self.head.len() as u64, Vec::new());
        let pad = |out: &mut dyn Write, len: u64| out.write_all(&vec![0; len as usize]);
        for chunk in self.chunks() {
            pad(out, chunk.offset() - position)?;
            position = chunk.offset()
                + chunk.with_bytes(&mut scratch, |bytes| out.write_all(bytes))? as u64;
        }
        pad(out, self.len - position)
    }

    /// Fills an empty regular file from all cores. The gaps between blobs read as zeros.
    pub fn write_in_parallel(&self, file: &File) -> io::Result<()> {
        file.set_len(self.len)?;
        write_at(file, &self.head, 0)?;
        let chunks: Vec<_> = self.chunks().collect();
        chunks
            .par_iter()
            .try_for_each_init(Vec::new, |scratch, chunk| {
                chunk
                    .with_bytes(scratch, |bytes| write_at(file, bytes, chunk.offset()))
                    .map(drop)
            })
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

    /// Returns the chunk's length.
    fn with_bytes(
        &self,
        scratch: &mut Vec<u8>,
        write: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        let tensor = &self.blob.tensor;
        let len = CHUNK_BYTES.min(file_len(tensor) - self.start);
        let bytes = file_bytes(tensor, self.start, len, scratch);
        write(bytes)?;
        match tensor.stored() {
            Some(_) => release(bytes),
            // Every chunk of a transposed tensor reads from all over its source.
            None if self.start + len == file_len(tensor) => tensor.release(),
            None => {}
        }
        Ok(len)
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
        let mut elements = vec![0; 2 * len];
        tensor.read(
            2 * start,
            &mut elements[..(2 * len).min(tensor.len() - 2 * start)],
        );
        *scratch = elements
            .as_chunks()
            .0
            .iter()
            .map(|[low, high]| low & 15 | high << 4)
            .collect();
    } else if let Some(stored) = tensor.stored() {
        return &stored[start..][..len];
    } else {
        scratch.resize(scratch.len().max(len), 0);
        tensor.read(start / tensor.dtype().size(), &mut scratch[..len]);
    }
    &scratch[..len]
}

#[cfg(unix)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        (bytes, offset) = (&bytes[written..], offset + written as u64);
    }
    Ok(())
}

//! The file's data: each distinct constant once, behind the flatbuffer.

use super::{Table, table};
use crate::error::{error, unsupported};
use crate::kernels::Release;
use crate::schema::slot;
use crate::tensor::Tensor;
use crate::tflite::archive;
use crate::tflite::image::{Blob, Image, file_bytes, file_len};
use anyhow::{Result, ensure};
use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use rustc_hash::FxHashMap;

/// The index of the buffer that means "no data".
pub const NO_DATA: u32 = 0;

/// Smaller buffers are copied into the image's head. The others are streamed as the file is stored.
const STREAMED_BYTES: usize = 4096;
const COPIED_ALIGNMENT: u64 = 16;
const STREAMED_ALIGNMENT: u64 = 64;
/// A vector's length stands before its data.
const LENGTH_BYTES: u64 = 4;
/// Kernels may read a vector register's width past the end of a buffer.
const TAIL_BYTES: u64 = 16;

#[derive(Default)]
pub struct Buffers {
    /// All but [`NO_DATA`], in order.
    tensors: Vec<Tensor>,
    indices: FxHashMap<Tensor, u32>,
    /// One for each tensor, once the tables are written.
    placeholders: Vec<Placeholder>,
}

/// The field of a buffer's table that is to say where its data lies, by its distance from the end of the flatbuffer.
#[derive(Clone, Copy)]
enum Placeholder {
    /// For a 32-bit offset from that field to a vector.
    Relative(usize),
    /// For a 64-bit offset from the start of the file to bare bytes.
    Absolute(usize),
}

fn is_streamed(tensor: &Tensor) -> bool {
    file_len(tensor) >= STREAMED_BYTES
}

impl Buffers {
    /// `flat` has one axis, so that equal data in different shapes shares a buffer.
    pub fn index_of(&mut self, flat: Tensor) -> u32 {
        *self.indices.entry(flat).or_insert_with_key(|flat| {
            self.tensors.push(flat.clone());
            self.tensors.len() as u32
        })
    }

    pub fn bytes_at_most(&self) -> u64 {
        self.tensors
            .iter()
            .map(|tensor| file_len(tensor) as u64 + STREAMED_ALIGNMENT)
            .sum()
    }

    /// A large file finds its streamed data by 64-bit offsets.
    pub fn write_tables(&mut self, out: &mut FlatBufferBuilder, is_large: bool) -> Vec<Table> {
        let mut tables = vec![table(out, |_| {})];
        for tensor in &self.tensors {
            tables.push(table(out, |out| {
                if is_large && is_streamed(tensor) {
                    out.push_slot_always(slot::buffer::SIZE, file_len(tensor) as u64);
                    out.push_slot_always(slot::buffer::OFFSET, 0u64);
                    self.placeholders
                        .push(Placeholder::Absolute(out.unfinished_data().len()));
                } else {
                    out.push_slot_always(slot::buffer::DATA, 0u32);
                    self.placeholders
                        .push(Placeholder::Relative(out.unfinished_data().len()));
                }
            }));
        }
        tables
    }

    /// Gives each buffer its position after the flatbuffer, the small ones first, and points its table there.
    pub fn lay_out(self, flatbuffer: Vec<u8>, min_runtime: Option<Release>) -> Result<Image> {
        let mut buffers: Vec<_> = self.tensors.into_iter().zip(self.placeholders).collect();
        buffers.sort_by_key(|(tensor, _)| is_streamed(tensor));

        let flatbuffer_len = flatbuffer.len();
        let mut head = flatbuffer;
        let copied = buffers
            .iter()
            .take_while(|(tensor, _)| !is_streamed(tensor));
        head.reserve(
            copied
                .map(|(tensor, _)| file_len(tensor) + (LENGTH_BYTES + COPIED_ALIGNMENT) as usize)
                .sum(),
        );

        let mut blobs = Vec::new();
        let mut end = flatbuffer_len as u64;
        for (tensor, placeholder) in buffers {
            let len = file_len(&tensor);
            let alignment = if is_streamed(&tensor) {
                STREAMED_ALIGNMENT
            } else {
                COPIED_ALIGNMENT
            };
            let offset = (end + LENGTH_BYTES).next_multiple_of(alignment);
            end = offset + len as u64;
            placeholder.fill(&mut head[..flatbuffer_len], offset, end)?;

            if is_streamed(&tensor) {
                blobs.push(Blob {
                    offset: offset - LENGTH_BYTES,
                    tensor: Tensor::scalar(len as u32),
                });
                blobs.push(Blob { offset, tensor });
            } else {
                head.resize((offset - LENGTH_BYTES) as usize, 0);
                head.extend((len as u32).to_le_bytes());
                head.extend(file_bytes(&tensor, 0, len, &mut Vec::new()));
            }
        }
        Ok(Image {
            head,
            blobs,
            len: end + TAIL_BYTES,
            min_runtime,
        })
    }
}

impl Placeholder {
    /// The data lies from `offset` to `end` in the file.
    fn fill(self, flatbuffer: &mut [u8], offset: u64, end: u64) -> Result<()> {
        match self {
            Placeholder::Absolute(from_end) => {
                let field = flatbuffer.len() - from_end;
                LittleEndian::write_u64(&mut flatbuffer[field..], offset);
            }
            Placeholder::Relative(from_end) => {
                ensure!(
                    end < 1 << 31,
                    error!(
                        Unsupported,
                        "the graph and its small constants exceed 2 GiB"
                    )
                );
                let field = flatbuffer.len() - from_end;
                LittleEndian::write_u32(
                    &mut flatbuffer[field..],
                    (offset - LENGTH_BYTES) as u32 - field as u32,
                );
            }
        }
        Ok(())
    }
}

pub fn append_archive(image: &mut Image, archive: &Bytes) -> Result<()> {
    let Some(moved) = archive::moved(archive, image.len as i64) else {
        unsupported!("its archive would lie past 4 GiB")
    };
    image.blobs.push(Blob {
        offset: image.len,
        tensor: Tensor::vector(moved),
    });
    image.len += archive.len() as u64;
    Ok(())
}

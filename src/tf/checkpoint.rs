//! Reads tensors from a checkpoint as views of its mapped data files.

use super::locate::LFS_POINTER;
use super::proto::{BundleEntry, BundleHeader, BundleSlice};
use super::{sorted_table, tensor};
use crate::files;
use crate::tensor::{DType, Tensor, row_major_strides};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

pub struct Checkpoint {
    folder: PathBuf,
    entries: FxHashMap<Vec<u8>, Bytes>,
    shard_count: i32,
    shards: FxHashMap<i32, Bytes>,
    pub unverified: Checksums,
}

/// Data that was handed out, to be checked on all cores while the graph is worked on.
#[derive(Default)]
pub struct Checksums(Vec<Checksum>);

struct Checksum {
    file: PathBuf,
    key: String,
    data: Bytes,
    expected: u32,
}

impl Checksums {
    pub fn verify(self) -> Result<()> {
        const PIECE_BYTES: usize = 8 << 20;
        let absorb = |crc, piece: &[u8]| {
            let crc = crc32c::crc32c_append(crc, piece);
            crate::tensor::release(piece);
            crc
        };
        let damaged = |checksum: &&Checksum| {
            sorted_table::mask(checksum.data.chunks(PIECE_BYTES).fold(0, absorb))
                != checksum.expected
        };
        match self.0.par_iter().find_first(damaged) {
            Some(Checksum { file, key, .. }) => Err(checksum_error(file, key)),
            None => Ok(()),
        }
    }
}

fn checksum_error(file: &Path, key: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is damaged: '{key}' fails its checksum\nexport or download the model again",
        file.display()
    )
}

fn map_part(file: &Path) -> Result<Bytes> {
    let name = file.display();
    ensure!(
        file.exists(),
        "{name} is missing\ncopy the SavedModel's whole folder, with variables/ in it"
    );
    let bytes = files::map(file)?;
    ensure!(
        !bytes.starts_with(LFS_POINTER),
        "{name} is a Git LFS pointer\nrun `git lfs pull`"
    );
    Ok(bytes)
}

impl Checkpoint {
    pub fn open(folder: PathBuf) -> Result<Checkpoint> {
        let path = folder.join("variables.index");
        let index = map_part(&path)?;
        let read = || {
            let entries: FxHashMap<_, _> = sorted_table::entries(&index)?.into_iter().collect();
            let header = BundleHeader::decode(
                entries
                    .get(&Vec::new())
                    .context("it has no header")?
                    .clone(),
            )?;
            ensure!(
                header.endianness == 0,
                "it was written on a big-endian machine"
            );
            Ok((entries, header.num_shards))
        };
        let (entries, shard_count) = read().map_err(|cause: anyhow::Error| {
            anyhow::anyhow!(
                "{} is damaged: {cause:#}\nexport or download the model again",
                path.display()
            )
        })?;
        Ok(Checkpoint {
            folder,
            entries,
            shard_count,
            shards: Default::default(),
            unverified: Default::default(),
        })
    }

    pub fn tensor(&mut self, key: &str) -> Result<Tensor> {
        let entry = self.entry(key.as_bytes(), key)?;
        if entry.slices.is_empty() {
            self.stored(&entry, key)
        } else {
            self.assembled(&entry, key)
        }
    }

    fn entry(&self, stored_key: &[u8], key: &str) -> Result<BundleEntry> {
        let index = || self.folder.join("variables.index").display().to_string();
        let encoded = self
            .entries
            .get(stored_key)
            .with_context(|| format!("{} has no entry for '{key}'", index()))?;
        BundleEntry::decode(encoded.clone()).with_context(|| format!("{} is damaged", index()))
    }

    fn stored(&mut self, entry: &BundleEntry, key: &str) -> Result<Tensor> {
        let file = self.folder.join(format!(
            "variables.data-{:05}-of-{:05}",
            entry.shard_id, self.shard_count
        ));
        let shard = match self.shards.entry(entry.shard_id) {
            Entry::Occupied(mapped) => mapped.into_mut(),
            Entry::Vacant(slot) => slot.insert(map_part(&file)?),
        };
        let range =
            entry.offset as usize..(entry.offset as usize).saturating_add(entry.size as usize);
        ensure!(
            shard.get(range.clone()).is_some(),
            "{} is cut short\nexport or download the model again",
            file.display()
        );
        let (data, dtype, shape) = (
            shard.slice(range),
            tensor::dtype(entry.dtype)?,
            tensor::static_shape(entry.shape.as_ref())?,
        );
        if dtype != DType::String {
            self.unverified.0.push(Checksum {
                file,
                key: key.into(),
                data: data.clone(),
                expected: entry.crc32c,
            });
            return Tensor::from_bytes(dtype, &shape, data);
        }
        // The checksum covers the lengths as 32-bit numbers, not as they are stored.
        let strings = tensor::strings(&shape, data.clone(), 4)?;
        let lengths: Vec<_> = strings
            .strings()
            .iter()
            .flat_map(|string| (string.len() as u32).to_le_bytes())
            .collect();
        let tail = 4 + strings.strings().iter().map(Bytes::len).sum::<usize>();
        let crc = crc32c::crc32c_append(crc32c::crc32c(&lengths), &data[data.len() - tail..]);
        ensure!(
            sorted_table::mask(crc) == entry.crc32c,
            checksum_error(&file, key)
        );
        Ok(strings)
    }

    /// Puts together a tensor that was saved in pieces.
    fn assembled(&mut self, entry: &BundleEntry, key: &str) -> Result<Tensor> {
        let shape = tensor::static_shape(entry.shape.as_ref())?;
        let strides = row_major_strides(&shape);
        let (mut pieces, mut rows) = (Vec::new(), Vec::new());
        let misfit = || {
            format!(
                "the pieces of '{key}' in {} do not fit together",
                self.folder.display()
            )
        };
        let misfit = misfit();
        for slice in &entry.slices {
            let piece = self.stored(&self.entry(&slice_key(key, slice), key)?, key)?;
            let starts: Vec<_> = slice
                .extent
                .iter()
                .map(|extent| extent.start as usize)
                .collect();
            let inside =
                |axis: usize| starts[axis].saturating_add(piece.shape()[axis]) <= shape[axis];
            let same_kind = [piece.rank(), starts.len()] == [shape.len(); 2]
                && piece.dtype() == tensor::dtype(entry.dtype)?;
            ensure!(same_kind && (0..shape.len()).all(inside), "{misfit}");
            let (row_len, piece_strides) = (
                *piece.shape().last().unwrap_or(&1),
                row_major_strides(piece.shape()),
            );
            for first in (0..piece.len()).step_by(row_len.max(1)) {
                let along = |axis: usize| {
                    (starts[axis] + first / piece_strides[axis] % piece.shape()[axis])
                        * strides[axis]
                };
                rows.push((
                    (0..shape.len()).map(along).sum::<usize>(),
                    (pieces.len(), first, row_len),
                ));
            }
            pieces.push(piece);
        }
        rows.sort_unstable();
        let end = rows.iter().try_fold(0, |end, (position, row)| {
            (*position == end).then_some(end + row.2)
        });
        ensure!(end == Some(shape.iter().product()), "{misfit}");
        Ok(Tensor::join(
            &pieces,
            &shape,
            rows.into_iter().map(|(_, row)| row),
        ))
    }
}

/// The key of one piece: the name, the rank and each axis's start and length, in an order-preserving code.
fn slice_key(name: &str, slice: &BundleSlice) -> Vec<u8> {
    let mut key = vec![0];
    key.extend(
        name.bytes()
            .flat_map(|byte| if byte == 0 { vec![0, 0xff] } else { vec![byte] }),
    );
    key.extend([0, 1]);
    key.extend(if slice.extent.is_empty() {
        vec![0]
    } else {
        vec![1, slice.extent.len() as u8]
    });
    for value in slice
        .extent
        .iter()
        .flat_map(|extent| [extent.start, extent.length.unwrap_or(-1)])
    {
        // `len` leading ones, a zero, then the magnitude; every bit flipped for a negative number.
        let magnitude = if value < 0 { !value } else { value } as u128;
        let len = (1..10)
            .find(|len| magnitude < 1 << (7 * len - 1))
            .unwrap_or(10);
        let code = ((1 << len) - 1) << (7 * len) | magnitude;
        key.extend(&if value < 0 { !code } else { code }.to_be_bytes()[16 - len..]);
    }
    key
}

//! Reads tensors from a checkpoint as views of its mapped data files.

use super::locate::LFS_POINTER;
use super::proto::{BundleEntry, BundleHeader};
use super::{pieces, sorted_table, tensor};
use crate::files;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use prost::Message;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

const INDEX_FILE: &str = "variables.index";
/// Between the lengths and the bytes of stored strings stands a checksum of the lengths.
const LENGTH_CHECKSUM_BYTES: usize = 4;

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
        match self.0.par_iter().find_first(|checksum| !checksum.holds()) {
            Some(Checksum { file, key, .. }) => Err(checksum_error(file, key)),
            None => Ok(()),
        }
    }
}

impl Checksum {
    fn holds(&self) -> bool {
        const PIECE_BYTES: usize = 8 << 20;
        let mut crc = 0;
        for piece in self.data.chunks(PIECE_BYTES) {
            crc = crc32c::crc32c_append(crc, piece);
            crate::tensor::release(piece);
        }
        sorted_table::mask(crc) == self.expected
    }
}

fn checksum_error(file: &Path, key: &str) -> anyhow::Error {
    anyhow!(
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
        let path = folder.join(INDEX_FILE);
        let damaged = |cause| {
            anyhow!(
                "{} is damaged: {cause:#}\nexport or download the model again",
                path.display()
            )
        };
        Checkpoint::from_index(folder, &map_part(&path)?).map_err(damaged)
    }

    fn from_index(folder: PathBuf, index: &Bytes) -> Result<Checkpoint> {
        let entries: FxHashMap<_, _> = sorted_table::entries(index)?.into_iter().collect();
        // The header has the empty key.
        let header = entries.get(&Vec::new()).context("it has no header")?;
        let header = BundleHeader::decode(header.clone())?;
        ensure!(
            header.endianness == 0,
            "it was written on a big-endian machine"
        );
        Ok(Checkpoint {
            folder,
            entries,
            shard_count: header.num_shards,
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
        let index = || self.folder.join(INDEX_FILE).display().to_string();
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
        let data = self.data(entry, &file)?;
        let dtype = tensor::dtype(entry.dtype)?;
        let shape = tensor::static_shape(entry.shape.as_ref())?;
        if dtype == DType::String {
            let strings = tensor::strings(&shape, data.clone(), LENGTH_CHECKSUM_BYTES)?;
            ensure!(
                string_checksum(strings.strings(), &data) == entry.crc32c,
                checksum_error(&file, key)
            );
            return Ok(strings);
        }
        self.unverified.0.push(Checksum {
            file,
            key: key.into(),
            data: data.clone(),
            expected: entry.crc32c,
        });
        Tensor::from_bytes(dtype, &shape, data)
    }

    /// `file` is the entry's shard.
    fn data(&mut self, entry: &BundleEntry, file: &Path) -> Result<Bytes> {
        let shard = match self.shards.entry(entry.shard_id) {
            Entry::Occupied(mapped) => mapped.into_mut(),
            Entry::Vacant(slot) => slot.insert(map_part(file)?),
        };
        let start = entry.offset as usize;
        let end = start.saturating_add(entry.size as usize);
        ensure!(
            end <= shard.len(),
            "{} is cut short\nexport or download the model again",
            file.display()
        );
        Ok(shard.slice(start..end))
    }

    /// Puts together a tensor that was saved in pieces.
    fn assembled(&mut self, entry: &BundleEntry, key: &str) -> Result<Tensor> {
        let shape = tensor::static_shape(entry.shape.as_ref())?;
        let mut stored = Vec::new();
        for slice in &entry.slices {
            let own_entry = self.entry(&pieces::key(key, slice), key)?;
            let starts = slice
                .extent
                .iter()
                .map(|extent| extent.start as usize)
                .collect();
            stored.push(pieces::Piece {
                tensor: self.stored(&own_entry, key)?,
                starts,
            });
        }
        let whole = pieces::assemble(stored, tensor::dtype(entry.dtype)?, &shape);
        whole.with_context(|| {
            format!(
                "the pieces of '{key}' in {} do not fit together",
                self.folder.display()
            )
        })
    }
}

/// It covers the lengths as 32-bit numbers, not as they are stored, and then the rest of the data.
fn string_checksum(strings: &[Bytes], data: &[u8]) -> u32 {
    let lengths: Vec<_> = strings
        .iter()
        .flat_map(|string| (string.len() as u32).to_le_bytes())
        .collect();
    let rest_len = LENGTH_CHECKSUM_BYTES + strings.iter().map(Bytes::len).sum::<usize>();
    let crc = crc32c::crc32c_append(crc32c::crc32c(&lengths), &data[data.len() - rest_len..]);
    sorted_table::mask(crc)
}

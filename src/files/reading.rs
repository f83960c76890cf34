//! Maps input files.

use super::stamps::note_reading;
use super::truncation::Watch;
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

/// Maps a regular file, and reads anything else, such as a pipe.
pub fn map(path: &Path) -> Result<Bytes> {
    note_reading(path)?;
    map_or_read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn map_or_read(path: &Path) -> io::Result<Bytes> {
    /// A protobuf cannot be longer, and an endless device must not fill the memory.
    const MOST_READ_BYTES: u64 = i32::MAX as u64;

    let file = File::open(path)?;
    let metadata = file.metadata()?;
    // Windows cannot replace a file while it is mapped, and a model may be converted onto itself.
    let may_be_replaced =
        cfg!(windows) && path.extension().is_some_and(|ending| ending == "tflite");
    if may_be_replaced && metadata.is_file() {
        return fs::read(path).map(Bytes::from);
    }
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only, and tf2lite replaces files by renaming, never in place. Like every
        // program that maps its input, it relies on no other process rewriting the file meanwhile. If one does,
        // its stamp tells.
        let mapping = unsafe { memmap2::Mmap::map(&file)? };
        return match Watch::new(&mapping) {
            Some(watch) => Ok(Bytes::from_owner(Watched {
                _watch: watch,
                bytes: crate::tensor::mapped_bytes(mapping),
            })),
            None => fs::read(path).map(Bytes::from),
        };
    }

    let mut bytes = Vec::new();
    file.take(MOST_READ_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// The fields are dropped in this order.
struct Watched {
    _watch: Watch,
    bytes: Bytes,
}

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

//! Reading files without copying them.

use anyhow::{Context, Result};
use bytes::Bytes;
use std::{fs::File, io::Read, path::Path};

/// Maps a regular file, and reads anything else, such as a pipe.
pub fn map(path: &Path) -> Result<Bytes> {
    let read = || -> std::io::Result<Bytes> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.len() > 0 {
            // SAFETY: the mapping is read-only, and tf2lite replaces files by renaming, never in place. Like every
            // program that maps its input, it relies on no other process rewriting the file meanwhile.
            return Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file)? }));
        }
        // A protobuf cannot be longer, and an endless device must not fill the memory.
        let mut bytes = Vec::new();
        (&mut file).take(i32::MAX as u64).read_to_end(&mut bytes)?;
        Ok(bytes.into())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

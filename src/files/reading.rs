//! Maps input files, and notices if they are rewritten while they are in use.

use crate::error::{Error, error};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// Maps a regular file, and reads anything else, such as a pipe.
pub fn map(path: &Path) -> Result<Bytes> {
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
        // program that maps its input, it relies on no other process rewriting the file meanwhile. `Stamps` tells if one has.
        let mapping = unsafe { memmap2::Mmap::map(&file)? };
        return Ok(crate::tensor::mapped_bytes(mapping));
    }

    let mut bytes = Vec::new();
    file.take(MOST_READ_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// What some files were like before they were read.
#[derive(Clone, Default)]
pub struct Stamps(Vec<(PathBuf, Metadata)>);

impl Stamps {
    pub fn add(&mut self, path: &Path) {
        if let Ok(metadata) = fs::metadata(path)
            && metadata.is_file()
            && let Ok(path) = std::path::absolute(path)
        {
            self.0.push((path, metadata));
        }
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, metadata)| metadata.len()).sum()
    }

    /// Fails if one has been written to. A file that was only removed or replaced is still mapped as it was.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        for (path, before) in &self.0 {
            if let Ok(now) = fs::metadata(path)
                && is_same_file(before, &now)
                && (before.len(), before.modified().ok()) != (now.len(), now.modified().ok())
            {
                return Err(Error::from_internal(error!(
                    Io,
                    "{} has changed during the conversion\nconvert it again once it is complete",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (first.dev(), first.ino()) == (second.dev(), second.ino())
}

#[cfg(not(unix))]
pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    first.created().ok() == second.created().ok()
}

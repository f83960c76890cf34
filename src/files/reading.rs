//! Maps input files, and notices if they are rewritten while they are in use.

use super::truncation::{self, Watch};
use crate::error::{Error, error};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fmt::Display;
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
        // SAFETY: the mapping is read-only, and tf2lite replaces files by renaming, never in place. If another process
        // rewrites the file meanwhile, `Stamps` tells so, and all that was read from it is thrown away.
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

/// What some files were like before they were read.
#[derive(Clone)]
pub struct Stamps {
    files: Vec<(PathBuf, Metadata)>,
    earlier_losses: usize,
}

impl Stamps {
    pub fn new() -> Stamps {
        Stamps {
            files: Vec::new(),
            earlier_losses: truncation::losses(),
        }
    }

    pub fn joined(&self, other: &Stamps) -> Stamps {
        Stamps {
            files: [&self.files[..], &other.files].concat(),
            earlier_losses: self.earlier_losses.min(other.earlier_losses),
        }
    }

    /// Whether any mapped file, be it one of these or not, has been cut short since these were opened.
    pub fn have_lost_content(&self) -> bool {
        truncation::losses() != self.earlier_losses
    }

    pub fn add(&mut self, path: &Path) {
        if let Ok(metadata) = fs::metadata(path)
            && metadata.is_file()
            && let Ok(path) = std::path::absolute(path)
        {
            self.files.push((path, metadata));
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, metadata)| metadata.len()).sum()
    }

    /// Fails if one has been written to. A file that was only removed or replaced is still mapped as it was.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        for (path, before) in &self.files {
            if let Ok(now) = fs::metadata(path)
                && is_same_file(before, &now)
                && (before.len(), before.modified().ok()) != (now.len(), now.modified().ok())
            {
                return Err(changed(path.display()));
            }
        }
        if self.have_lost_content() {
            return Err(changed("an input file"));
        }
        Ok(())
    }
}

fn changed(file: impl Display) -> Error {
    Error::from_internal(error!(
        Io,
        "{file} has changed during the conversion\nconvert it again once it is complete"
    ))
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

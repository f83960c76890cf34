//! Maps input files, and notices if they are rewritten while they are in use.

use super::truncation::{self, Watch};
use crate::error::{Error, error};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
        // program that maps its input, it relies on no other process rewriting the file meanwhile. For a model's files,
        // `Stamps` tells if one has.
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
    /// One for each source: whether a mapping was lost while it was being read. Its copies share it.
    may_hold_zeros: Vec<Arc<AtomicBool>>,
}

impl Stamps {
    pub fn new() -> Stamps {
        Stamps {
            files: Vec::new(),
            may_hold_zeros: vec![Arc::default()],
        }
    }

    pub fn joined(&self, other: &Stamps) -> Stamps {
        Stamps {
            files: [&self.files[..], &other.files].concat(),
            may_hold_zeros: [&self.may_hold_zeros[..], &other.may_hold_zeros].concat(),
        }
    }

    /// Runs `work`, which reads these files and perhaps others. What it gives counts only if none has changed.
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        let earlier_losses = truncation::losses();
        let outcome = work();
        // The handler cannot tell whose mapping it was, so every job that ran at that moment must fail.
        if truncation::losses() != earlier_losses {
            for flag in &self.may_hold_zeros {
                flag.store(true, Relaxed);
            }
        }
        self.check_unchanged().map(|()| outcome)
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
        if self.may_hold_zeros.iter().any(|flag| flag.load(Relaxed)) {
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

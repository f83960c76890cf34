//! Notices if input files are rewritten while they are in use.
//!
//! A model's own files are read until it is stored, so its source keeps their [`Stamps`]. Samples, recipes and the like are
//! read within one job, whose threads note them in its [`Readings`].

use super::truncation;
use crate::error::{Error, error};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::collections::hash_map::Entry;
use std::fmt::Display;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

thread_local! {
    static CURRENT: OnceCell<Readings> = const { OnceCell::new() };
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
        self.files.extend(stamp(path));
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, metadata)| metadata.len()).sum()
    }

    /// Fails if one has been written to.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        for (path, before) in &self.files {
            check_not_written(path, before)?;
        }
        if self.may_hold_zeros.iter().any(|flag| flag.load(Relaxed)) {
            return Err(changed("an input file"));
        }
        Ok(())
    }
}

/// The files that a job has opened, as they were at first.
#[derive(Clone, Default)]
pub struct Readings(Arc<Mutex<FxHashMap<PathBuf, Metadata>>>);

impl Readings {
    /// Makes the calling thread one of this job's, for good.
    pub fn bind_to_thread(self) {
        CURRENT.with(|current| drop(current.set(self)));
    }

    /// Fails if one has been written to. From now on they may change.
    pub fn finish(&self) -> Result<(), Error> {
        let files = std::mem::take(&mut *self.locked());
        for (path, before) in &files {
            check_not_written(path, before)?;
        }
        Ok(())
    }

    fn locked(&self) -> MutexGuard<'_, FxHashMap<PathBuf, Metadata>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Comes before a job opens a file. It fails if the job has read another file under this name.
pub fn note_reading(path: &Path) -> Result<(), Error> {
    let readings = CURRENT.with(|current| current.get().cloned());
    let (Some(readings), Some((path, now))) = (readings, stamp(path)) else {
        return Ok(());
    };
    match readings.locked().entry(path) {
        Entry::Occupied(first) if !is_same_file(first.get(), &now) => {
            Err(changed(first.key().display()))
        }
        entry => {
            entry.or_insert(now);
            Ok(())
        }
    }
}

/// `None` for a pipe or a device.
fn stamp(path: &Path) -> Option<(PathBuf, Metadata)> {
    let metadata = fs::metadata(path).ok().filter(Metadata::is_file)?;
    Some((std::path::absolute(path).ok()?, metadata))
}

/// A file that was only removed or replaced is still mapped as it was.
fn check_not_written(path: &Path, before: &Metadata) -> Result<(), Error> {
    if let Ok(now) = fs::metadata(path)
        && is_same_file(before, &now)
        && (before.len(), before.modified().ok()) != (now.len(), now.modified().ok())
    {
        return Err(changed(path.display()));
    }
    Ok(())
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

//! Reading files without copying them, and writing them without risk to what was there.

use crate::error::{Error, error};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fs::{self, File};
use std::io::{self, Read, Write};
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
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only, and tf2lite replaces files by renaming, never in place. Like every
        // program that maps its input, it relies on no other process rewriting the file meanwhile.
        let mapping = unsafe { memmap2::Mmap::map(&file)? };
        return Ok(crate::tensor::mapped_bytes(mapping));
    }

    let mut bytes = Vec::new();
    file.take(MOST_READ_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// As [`save`], for a text.
pub fn save_text(path: &Path, text: &str) -> Result<(), Error> {
    save(
        path,
        |mut file| file.write_all(text.as_bytes()),
        |pipe| pipe.write_all(text.as_bytes()),
    )
}

/// A failure to write `path`, with what to do about it.
pub fn cannot_write(path: &Path, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    let advice = match cause.kind() {
        _ if path.is_dir() => "\nit is a folder; name a file in it",
        NotFound | NotADirectory => "\ncreate its folder first, or choose another",
        PermissionDenied | ReadOnlyFilesystem => "\nchoose a folder that you may write to",
        StorageFull | QuotaExceeded | FileTooLarge => "\nmake room, or choose another disk",
        _ => "",
    };
    Error::from_internal(error!(
        Io,
        "cannot write {}: {cause}{advice}",
        path.display()
    ))
}

/// Makes `path` a file that `fill` has written completely, or else leaves it as it was. A device or a pipe gets `stream`
/// instead: it has no content to protect, and renaming over it would destroy it.
pub fn save(
    path: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
    stream: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), Error> {
    let saved = match fs::metadata(path) {
        Ok(metadata) if !metadata.is_file() => File::options()
            .write(true)
            .open(path)
            .and_then(|mut file| stream(&mut file)),
        _ => stage(path, fill).and_then(Staged::commit),
    };
    saved.map_err(|cause| cannot_write(path, cause))
}

/// A complete file beside its destination, which vanishes unless it is committed.
pub struct Staged {
    file: tempfile::TempPath,
    destination: PathBuf,
}

impl Staged {
    pub fn commit(self) -> io::Result<()> {
        self.file
            .persist(self.destination)
            .map_err(|failure| failure.error)
    }
}

pub fn stage(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Staged> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // A link stays a link: the file behind it is replaced.
    let destination = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = destination.parent().unwrap_or(&destination);

    let file = write_temporary(folder, |file| {
        fill(file)?;
        match fs::metadata(&destination) {
            Ok(earlier) => file.set_permissions(earlier.permissions()),
            Err(_) => Ok(()),
        }
    })?;
    Ok(Staged { file, destination })
}

fn write_temporary(
    folder: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<tempfile::TempPath> {
    let mut names = tempfile::Builder::new();
    names.prefix(".tf2lite-");

    if let Some(file) = nameless::create(folder) {
        fill(&file)?;
        let linked = names.make_in(folder, |name| nameless::link(&file, name))?;
        return Ok(linked.into_temp_path());
    }

    let file = names.make_in(folder, |name| File::create_new(name))?;
    fill(file.as_file())?;
    Ok(file.into_temp_path())
}

/// A file that has no name until it is complete leaves nothing behind, even if the process is killed.
#[cfg(target_os = "linux")]
mod nameless {
    use super::*;
    use rustix::fs::{AtFlags, CWD, Mode, OFlags};
    use std::os::fd::AsRawFd;

    const OPEN_FILES: &str = "/proc/self/fd";

    pub fn create(folder: &Path) -> Option<File> {
        let file = rustix::fs::open(
            folder,
            OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC,
            Mode::from_raw_mode(0o666),
        );
        file.ok()
            .filter(|_| Path::new(OPEN_FILES).is_dir())
            .map(File::from)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(
            CWD,
            format!("{OPEN_FILES}/{}", file.as_raw_fd()),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use super::*;

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

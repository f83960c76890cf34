//! Writes each file in full beside its destination, and renames them only when all are complete.

use crate::error::{Error, error};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Files that appear together. They vanish unless they are committed.
#[derive(Default)]
pub struct Delivery(Vec<Staged>);

struct Staged {
    file: tempfile::TempPath,
    destination: PathBuf,
}

impl Delivery {
    /// A device or a pipe gets `stream` at once: it has no content to protect, and renaming over it would destroy it.
    pub fn add(
        &mut self,
        path: &Path,
        fill: impl FnOnce(&File) -> io::Result<()>,
        stream: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<(), Error> {
        let added = if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            let device = File::options().write(true).open(path);
            device.and_then(|device| stream(&device))
        } else {
            stage(path, fill).map(|staged| self.0.push(staged))
        };
        added.map_err(|cause| cannot_write(path, cause))
    }

    pub fn add_text(&mut self, path: &Path, text: &str) -> Result<(), Error> {
        let write = |mut file: &File| file.write_all(text.as_bytes());
        self.add(path, write, write)
    }

    pub fn commit(self) -> Result<(), Error> {
        for Staged { file, destination } in self.0 {
            let renamed = file.persist(&destination);
            renamed.map_err(|failure| cannot_write(&destination, failure.error))?;
        }
        Ok(())
    }
}

/// A failure to write `path`, with what to do about it.
fn cannot_write(path: &Path, cause: io::Error) -> Error {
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

fn stage(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Staged> {
    let destination = behind_links(path)?;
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

/// A link stays a link: the file behind it is written, even if that does not exist yet.
fn behind_links(path: &Path) -> io::Result<PathBuf> {
    /// As many as Linux follows.
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(path);
        };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("its links lead in a circle"))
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

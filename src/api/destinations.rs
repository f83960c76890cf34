//! Checks the files that a job is going to write, before it spends any time or writes one of them.

use super::Source;
use crate::diagnostic::diagnostic;
use crate::error::{Error, ErrorKind};
use std::path::{Path, PathBuf};

/// The files that a job reads and writes, each under the flag that names it.
#[derive(Default)]
pub struct Destinations<'a> {
    pub sources: Vec<&'a Source>,
    read: Vec<Named>,
    written: Vec<Named>,
}

struct Named {
    flag: &'static str,
    path: PathBuf,
}

impl Destinations<'_> {
    pub fn reads(&mut self, flag: &'static str, path: Option<&Path>) {
        self.read.extend(path.map(|path| Named {
            flag,
            path: path.into(),
        }));
    }

    pub fn writes(&mut self, flag: &'static str, path: Option<&Path>) {
        self.written.extend(path.map(|path| Named {
            flag,
            path: path.into(),
        }));
    }

    /// No file that is written may replace one that is read or written, and each needs a folder.
    pub fn check(&self) -> Result<(), Error> {
        for (index, file) in self.written.iter().enumerate() {
            self.check_loses_nothing(file, &self.written[..index])?;
            check_can_be_written(file)?;
        }
        Ok(())
    }

    fn check_loses_nothing(&self, file: &Named, written_before: &[Named]) -> Result<(), Error> {
        let place = resolved(&file.path);
        let is_lost = |other: &&Named| {
            // Replacing the shipped file is what --match is for.
            let is_meant = other.flag == "--match" && file.flag == "-o";
            resolved(&other.path) == place && !is_meant
        };
        let role = if self.sources.iter().any(|source| source.owns(&file.path)) {
            "part of the model that is read".into()
        } else if let Some(other) = self.read.iter().chain(written_before).find(is_lost) {
            format!("also the file of {}", other.flag)
        } else {
            return Ok(());
        };
        let shown = file.path.display();
        let problem = diagnostic!(WouldReplaceFile, "{shown} is {role}").about(shown);
        Err(problem
            .remedy(format!("give {} another file", file.flag))
            .error(ErrorKind::InvalidOptions))
    }
}

fn check_can_be_written(Named { flag, path }: &Named) -> Result<(), Error> {
    let shown = path.display();
    if path == Path::new("-") {
        let message =
            format!("{shown} is no file name; /dev/stdout is one\ngive {flag} another file");
        return Err(Error::new(ErrorKind::InvalidOptions, message));
    }
    let problem = if path.is_dir() {
        "it is a folder\nname a file in it"
    } else if !path.exists() && !resolved(path).parent().is_some_and(Path::is_dir) {
        "its folder does not exist\ncreate its folder first, or choose another"
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Io,
        format!("cannot write {shown}: {problem}"),
    ))
}

/// The path without links, also for a file that does not exist yet.
fn resolved(path: &Path) -> PathBuf {
    let in_its_folder = || {
        let folder = std::path::absolute(path)
            .ok()?
            .parent()?
            .canonicalize()
            .ok()?;
        Some(folder.join(path.file_name()?))
    };
    path.canonicalize()
        .ok()
        .or_else(in_its_folder)
        .unwrap_or_else(|| path.into())
}

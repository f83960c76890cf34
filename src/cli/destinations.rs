//! Checks the files that a command is going to write, before it spends any time or writes one of them.

use super::Failure;
use std::path::{Path, PathBuf};
use tf2lite::{ErrorKind, Source};

/// A flag and its file, if it was given.
pub type Named<'a> = (&'static str, Option<&'a Path>);

/// No file that is written may replace one that is read or written, and each needs a folder.
pub fn check(sources: &[&Source], read: &[Named], written: &[Named]) -> Result<(), Failure> {
    for (index, &(flag, path)) in written.iter().enumerate() {
        let Some(path) = path else { continue };
        let (shown, place) = (path.display(), resolved(path));
        let refuse = |reason: &str| {
            Err(Failure::usage(format!(
                "{shown} is {reason}\ngive {flag} another file"
            )))
        };
        let fail = |advice: &str| {
            Err(Failure {
                kind: ErrorKind::Io,
                message: format!("cannot write {shown}: {advice}"),
            })
        };
        let same = |(_, other): &&Named| other.is_some_and(|other| resolved(other) == place);
        // Replacing the shipped file is what --match is for.
        let is_lost = |other: &&Named| same(other) && (other.0, flag) != ("--match", "-o");
        if sources.iter().any(|source| source.owns(path)) {
            return refuse("part of the model that is read");
        } else if let Some((other, _)) = read.iter().chain(&written[..index]).find(is_lost) {
            return refuse(&format!("also the file of {other}"));
        } else if path == Path::new("-") {
            return refuse("no file name; /dev/stdout is one");
        } else if path.is_dir() {
            return fail("it is a folder\nname a file in it");
        } else if !path.exists() && !place.parent().is_some_and(Path::is_dir) {
            return fail("its folder does not exist\ncreate its folder first, or choose another");
        }
    }
    Ok(())
}

fn resolved(path: &Path) -> PathBuf {
    let in_folder = || {
        Some(
            std::path::absolute(path)
                .ok()?
                .parent()?
                .canonicalize()
                .ok()?
                .join(path.file_name()?),
        )
    };
    path.canonicalize()
        .ok()
        .or_else(in_folder)
        .unwrap_or_else(|| path.into())
}

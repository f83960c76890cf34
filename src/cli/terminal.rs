//! Printing. A reader that has gone, such as `head`, is no error.

use crate::{Error, ErrorKind};
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;

/// The first failure to write to standard output.
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints to standard output, with colours only on a terminal.
pub fn say(text: &str) {
    let mut out = anstream::stdout();
    if let Err(cause) = out.write_all(text.as_bytes()).and_then(|()| out.flush())
        && cause.kind() != io::ErrorKind::BrokenPipe
    {
        FAILURE.get_or_init(|| cause);
    }
}

/// Fails if some of what was said has been lost.
pub fn check_all_said() -> Result<(), Error> {
    match FAILURE.get() {
        Some(cause) => Err(Error::new(
            ErrorKind::Io,
            format!("cannot write to standard output: {cause}"),
        )),
        None => Ok(()),
    }
}

/// Whether `path` leads to where standard output goes.
pub fn is_standard_output(path: &Path) -> bool {
    match (path.metadata(), Path::new("/dev/stdout").metadata()) {
        (Ok(own), Ok(out)) => crate::files::is_same_file(&own, &out),
        _ => false,
    }
}

/// Prints a line to standard error.
pub fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn warn(warning: impl Display) {
    complain(&format!("warning: {warning}"));
}

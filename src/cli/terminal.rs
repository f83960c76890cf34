//! Printing. A reader that has gone, such as `head`, is no error.

use std::fmt::Display;
use std::io::Write;

/// Prints to standard output, with colours only on a terminal.
pub fn say(text: &str) {
    let _ = anstream::stdout().write_all(text.as_bytes());
}

/// Prints a line to standard error.
pub fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn warn(warning: impl Display) {
    complain(&format!("warning: {warning}"));
}

//! The library's error type, and the means to give an internal error a kind.

use std::fmt;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The source is not a model, or is damaged or inconsistent.
    InvalidModel,
    /// An option does not fit the model, or one that it needs is missing.
    InvalidOptions,
    /// The model is sound, but TFLite cannot express it with the options given.
    Unsupported,
    /// A fault in tf2lite itself.
    Internal,
}

/// Why a model was not converted. It displays as a few lines: where, the cause, and what to do.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error {
            kind,
            message: message.into(),
        }
    }

    /// The class of the problem, for programs that react to it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Flattens an internal error and its context.
    pub(crate) fn from_internal(error: anyhow::Error) -> Error {
        let lines: Vec<_> = format!("{error:#}")
            .split('\n')
            .map(|line| shortened(printable(line)))
            .collect();
        Error::new(kind_of(&error), lines.join("\n"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Internal errors are plain `anyhow` ones, and mean an invalid model unless they say otherwise.
pub(crate) fn kind_of(error: &anyhow::Error) -> ErrorKind {
    match error.downcast_ref::<Error>() {
        Some(error) => error.kind,
        None if error.is::<std::io::Error>() => ErrorKind::Io,
        None => ErrorKind::InvalidModel,
    }
}

/// Escapes control characters, so that text from a model cannot drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let hidden =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(hidden) {
        return text.into();
    }
    text.chars()
        .map(|c| {
            if hidden(c) {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// Drops the middle of a line that a model's text has made too long to read.
fn shortened(line: String) -> String {
    const MOST_LINE_BYTES: usize = 1500;
    if line.len() <= MOST_LINE_BYTES {
        return line;
    }
    let [head, tail] = [MOST_LINE_BYTES / 4, line.len() - MOST_LINE_BYTES / 4]
        .map(|at| line.floor_char_boundary(at));
    format!("{} ... {}", &line[..head], &line[tail..])
}

/// Lists the first few names, quoted.
pub(crate) fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = names.into_iter().collect();
    let shown: Vec<_> = names
        .iter()
        .take(SHOWN)
        .map(|name| format!("'{}'", printable(name.as_ref())))
        .collect();
    match names.len() {
        0 => "none".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}

/// A closing sentence that proposes the candidate nearest to `name`, or nothing if none is near.
pub(crate) fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    // Comparing takes quadratic time, and nobody types a name this long.
    let candidates = candidates
        .into_iter()
        .filter(|candidate| candidate.len().max(name.len()) <= 1000);
    let distances = candidates.map(|candidate| (strsim::osa_distance(name, candidate), candidate));
    let nearest = distances
        .min()
        .filter(|(distance, _)| *distance <= name.len().div_ceil(3));
    nearest.map_or(String::new(), |(_, candidate)| {
        format!("\ndid you mean '{}'?", printable(candidate))
    })
}

/// An `anyhow::Error` of the given [`ErrorKind`].
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        anyhow::Error::new($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)*)))
    };
}

/// Returns an error for something that is valid, but that cannot be converted.
macro_rules! unsupported {
    ($($message:tt)*) => { return Err($crate::error::error!(Unsupported, $($message)*)) };
}

pub(crate) use {error, unsupported};

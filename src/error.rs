//! The library's error type, and the helpers that word messages.
//!
//! Inside the crate, errors travel as `anyhow` ones and gather context on their way up. One that has an [`Error`] at its
//! root takes its kind, code and remedy from it. Any other means an invalid model, or a failure of I/O.

use crate::diagnostic::{Diagnostic, DiagnosticCode};
use std::fmt;

/// A list in a message spells out no more items than this.
const SHOWN_ITEMS: usize = 8;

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
    /// The caller has stopped the conversion through its [`Cancellation`](crate::Cancellation).
    Cancelled,
    /// A fault in tf2lite itself.
    Internal,
}

impl ErrorKind {
    /// The word for it in JSON.
    pub fn name(self) -> &'static str {
        self.code().name()
    }

    /// The code of an error that has no more particular one.
    pub(crate) fn code(self) -> DiagnosticCode {
        match self {
            ErrorKind::Io => DiagnosticCode::Io,
            ErrorKind::InvalidModel => DiagnosticCode::InvalidModel,
            ErrorKind::InvalidOptions => DiagnosticCode::InvalidOptions,
            ErrorKind::Unsupported => DiagnosticCode::Unsupported,
            ErrorKind::Cancelled => DiagnosticCode::Cancelled,
            ErrorKind::Internal => DiagnosticCode::Internal,
        }
    }
}

/// Why a model was not converted. It displays as a few lines: where, the cause, and what to do.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    diagnostic: Box<Diagnostic>,
}

impl Error {
    /// An error of the caller's own, such as a wrong option. A second line of `message` is its remedy.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        let text = message.into();
        let diagnostic = match text
            .split_once('\n')
            .filter(|(_, rest)| !rest.contains('\n'))
        {
            Some((message, remedy)) => Diagnostic::new(kind.code(), message).remedy(remedy),
            None => Diagnostic::new(kind.code(), text),
        };
        Error {
            kind,
            diagnostic: diagnostic.into(),
        }
    }

    /// The class of the problem, for programs that react to it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The problem in parts: its code, its subject, its message and its remedy.
    pub fn diagnostic(&self) -> &Diagnostic {
        &self.diagnostic
    }

    /// Flattens an internal error and its context.
    pub(crate) fn from_internal(error: anyhow::Error) -> Error {
        let kind = kind_of(&error);
        let text = format!("{error:#}");
        let lines: Vec<_> = text
            .split('\n')
            .map(|line| shortened(printable(line)))
            .collect();
        let Some(root) = error.downcast_ref::<Error>().map(Error::diagnostic) else {
            return Error::new(kind, lines.join("\n"));
        };

        let remedy = root
            .remedy
            .as_ref()
            .filter(|remedy| text.ends_with(&format!("\n{remedy}")));
        let remedy_lines = remedy.map_or(0, |remedy| remedy.split('\n').count());
        let (message, remedy) = lines.split_at(lines.len() - remedy_lines);
        let diagnostic = Diagnostic {
            code: root.code,
            subject: root.subject.as_deref().map(printable),
            message: message.join("\n"),
            remedy: (!remedy.is_empty()).then(|| remedy.join("\n")),
        };
        diagnostic.error(kind)
    }
}

impl Diagnostic {
    /// Makes this the reason that a conversion stops.
    pub(crate) fn error(self, kind: ErrorKind) -> Error {
        Error {
            kind,
            diagnostic: self.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.diagnostic.message)?;
        match &self.diagnostic.remedy {
            Some(remedy) => write!(f, "\n{remedy}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

pub(crate) fn kind_of(error: &anyhow::Error) -> ErrorKind {
    match error.downcast_ref::<Error>() {
        Some(error) => error.kind,
        None if error.is::<std::io::Error>() => ErrorKind::Io,
        None => ErrorKind::InvalidModel,
    }
}

/// Escapes control characters, so that text from a model cannot drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || changes_direction {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Drops the middle of a line that a model's text has made too long to read.
fn shortened(line: String) -> String {
    const MOST_LINE_BYTES: usize = 1500;
    if line.len() <= MOST_LINE_BYTES {
        return line;
    }
    let head_end = line.floor_char_boundary(MOST_LINE_BYTES / 4);
    let tail_start = line.floor_char_boundary(line.len() - MOST_LINE_BYTES / 4);
    format!("{} ... {}", &line[..head_end], &line[tail_start..])
}

/// Lists the first few names, quoted.
pub(crate) fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let quoted: Vec<_> = names
        .into_iter()
        .map(|name| format!("'{}'", printable(name.as_ref())))
        .collect();
    if quoted.is_empty() {
        "none".into()
    } else {
        first_few(&quoted)
    }
}

/// Lists the first few items as they are.
pub(crate) fn first_few(items: &[String]) -> String {
    match items.split_at(items.len().min(SHOWN_ITEMS)) {
        (shown, []) => shown.join(", "),
        (shown, rest) => format!("{} and {} more", shown.join(", "), rest.len()),
    }
}

/// The candidate nearest to `name`, if any is near.
pub(crate) fn nearest<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    /// Comparing takes quadratic time, and nobody types a name this long.
    const MOST_BYTES: usize = 1000;
    let comparable = candidates
        .into_iter()
        .filter(|candidate| candidate.len().max(name.len()) <= MOST_BYTES);
    let (distance, candidate) = comparable
        .map(|candidate| (strsim::osa_distance(name, candidate), candidate))
        .min()?;
    (distance <= name.len().div_ceil(3)).then_some(candidate)
}

/// A closing line that proposes the candidate nearest to `name`, or nothing if none is near.
pub(crate) fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    match nearest(name, candidates) {
        Some(candidate) => format!("\ndid you mean '{}'?", printable(candidate)),
        None => String::new(),
    }
}

/// An `anyhow::Error` of the given [`ErrorKind`]. A second line of the message is its remedy.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        anyhow::Error::new($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)*)))
    };
}

/// Returns an error for something that is valid, but that cannot be converted.
macro_rules! unsupported {
    ($($message:tt)*) => { return Err($crate::error::error!(Unsupported, $($message)*)) };
}

pub(crate) use error;
pub(crate) use unsupported;

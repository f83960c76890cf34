//! The command line. It uses only the library's public interface, and is the only part that prints.

mod convert;
mod ops;
mod source;
mod summary;

use clap::{Parser, Subcommand};
use std::io::Write;
use std::process::ExitCode;
use tf2lite::{Error, ErrorKind};

/// Converts TensorFlow models to TFLite.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  tf2lite convert saved_model/ -o model.tflite")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a SavedModel or a frozen graph to a .tflite file
    Convert(convert::Arguments),
    /// List the TensorFlow ops that tf2lite converts
    Ops(ops::Arguments),
}

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Why a command stopped.
struct Failure {
    kind: ErrorKind,
    message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { kind: error.kind(), message: error.to_string() }
    }
}

impl Failure {
    fn usage(message: String) -> Failure {
        Failure { kind: ErrorKind::InvalidOptions, message }
    }

    /// Prints the message, and as JSON too if that was asked for. Returns the exit code.
    fn report(&self, json: bool) -> u8 {
        let advice = if self.kind == ErrorKind::Internal {
            "\nthis is a fault in tf2lite; please report it with the model"
        } else {
            ""
        };
        complain(&format!("error: {}{advice}", self.message).replace('\n', "\n  "));
        if json {
            let kind = match self.kind {
                ErrorKind::Io => "io",
                ErrorKind::InvalidModel => "invalid_model",
                ErrorKind::InvalidOptions => "invalid_options",
                ErrorKind::Unsupported => "unsupported",
                _ => "internal",
            };
            say(&format!("{:#}\n", serde_json::json!({ "error": { "kind": kind, "message": self.message } })));
        }
        if self.kind == ErrorKind::InvalidOptions { WRONG_USAGE } else { FAILED }
    }
}

pub fn main() -> ExitCode {
    // The library turns a panic into an error, which is reported like any other.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    ExitCode::from(match Arguments::parse().command {
        Command::Convert(arguments) => {
            convert::run(&arguments).map_or_else(|failure| failure.report(arguments.json), |()| 0)
        }
        Command::Ops(arguments) => ops::run(&arguments),
    })
}

/// Prints to standard output. A reader that has gone, such as `head`, is no error.
fn say(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

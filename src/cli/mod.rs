//! The command line. It uses only the library's public interface, and is the only part that prints.

pub mod compare;
mod conversion;
pub mod convert;
mod destinations;
pub mod inspect;
mod legacy;
mod metadata;
mod ops;
mod quantization;
pub mod source;
pub mod summary;
mod ticker;

use clap::{CommandFactory, Parser, Subcommand};
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use tf2lite::{Error, ErrorKind};

const EXAMPLES: &str = "Examples:
  tf2lite convert saved_model/ -o model.tflite
  tf2lite convert saved_model/ --quantize int8 --calibration samples.npz
  tf2lite diff old.tflite new.tflite --numeric";

/// Converts TensorFlow models to TFLite.
#[derive(Parser)]
#[command(name = "tf2lite", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How many threads to use [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a SavedModel or a frozen graph to a .tflite file, or optimize and quantize such a file
    Convert(Box<convert::Arguments>),
    /// Show how two models differ; exits 0 for the same, 1 for different, 2 for trouble
    Diff(compare::DiffArguments),
    /// Describe a model, and for a TensorFlow one whether it converts
    Inspect(inspect::Arguments),
    /// Run a .tflite file against its source; exits 0 if they agree, 1 if not, 2 for trouble
    Verify(compare::VerifyArguments),
    /// List the TensorFlow ops that tf2lite converts
    Ops(ops::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Why a command stopped.
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure {
            kind: error.kind(),
            message: error.to_string(),
        }
    }
}

impl Failure {
    fn usage(message: String) -> Failure {
        Failure {
            kind: ErrorKind::InvalidOptions,
            message,
        }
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
            say(&format!(
                "{:#}\n",
                serde_json::json!({ "error": { "kind": kind, "message": self.message } })
            ));
        }
        if self.kind == ErrorKind::InvalidOptions {
            WRONG_USAGE
        } else {
            FAILED
        }
    }
}

/// Returns the exit code.
pub fn main(mut arguments: Vec<OsString>) -> u8 {
    // The library turns a panic into an error, which is reported like any other.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let is_command = |word: &OsString| Arguments::command().find_subcommand(word).is_some();
    if legacy::is_legacy(&arguments, is_command) {
        match legacy::translate(&arguments) {
            Ok((translated, warnings)) => {
                arguments = translated;
                warnings
                    .iter()
                    .for_each(|warning| complain(&format!("warning: {warning}")));
            }
            Err(message) => return Failure::usage(message).report(false),
        }
    }
    let is_model = |first: &&OsString| !is_command(first) && Path::new(first).exists();
    if let Some(model) = arguments
        .get(1)
        .filter(|first| *first != "help")
        .filter(is_model)
    {
        let model = model.to_string_lossy();
        return Failure::usage(format!(
            "a command comes first\ntry: tf2lite convert {}",
            model.escape_debug()
        ))
        .report(false);
    }
    let Arguments { command, threads } = Arguments::parse_from(arguments);
    if let Some(Err(error)) = threads.map(|count| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(count.into())
            .build_global()
    }) {
        return Failure::usage(format!("--threads: {error}")).report(false);
    }
    match command {
        Command::Convert(arguments) => {
            convert::run(&arguments).map_or_else(|failure| failure.report(arguments.json), |()| 0)
        }
        Command::Diff(arguments) => verdict(compare::diff(&arguments), arguments.json),
        Command::Inspect(arguments) => {
            inspect::run(&arguments).map_or_else(|failure| failure.report(arguments.json), |()| 0)
        }
        Command::Verify(arguments) => verdict(compare::verify(&arguments), arguments.json),
        Command::Ops(arguments) => ops::run(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "tf2lite", &mut script);
            say(&String::from_utf8_lossy(&script));
            0
        }
    }
}

/// For a check, 1 means that the models differ, so any trouble is 2.
fn verdict(passed: Result<bool, Failure>, json: bool) -> u8 {
    passed.map_or_else(
        |failure| failure.report(json).max(WRONG_USAGE),
        |passed| if passed { 0 } else { FAILED },
    )
}

/// Prints to standard output, with colours only on a terminal. A reader that has gone, such as `head`, is no error.
fn say(text: &str) {
    let _ = anstream::stdout().write_all(text.as_bytes());
}

fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Shows a line of progress on a terminal, and goes back to its start. An empty one clears it.
fn complain_in_place(line: &str) {
    let _ = write!(std::io::stderr(), "{line:60}\r");
}

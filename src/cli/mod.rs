//! The command line. It uses only the library's public interface, and is the only part that prints.

mod compare;
mod convert;
mod flags;
mod help;
mod inspect;
mod ops;
mod progress;
mod summary;
mod terminal;
mod tflite_convert;

use crate::{Error, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use std::ffi::OsString;
use std::path::Path;
use terminal::{check_all_said, complain, say, warn};

const EXAMPLES: &str = "Examples:
  tf2lite convert model.keras -o model.tflite
  tf2lite convert saved_model/ --quantize int8 --calibration samples.npz
  tf2lite diff old.tflite new.tflite --numeric";

// The exit codes.
const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
/// For a check, 1 means that the models differ.
const CANNOT_COMPARE: u8 = 2;

/// Converts TensorFlow, Keras and JAX models to TFLite.
#[derive(Parser)]
#[command(name = "tf2lite", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How many threads to use [default: one per core]
    #[arg(long, global = true, value_name = "N", hide_short_help = true, display_order = 900, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a model to a .tflite file, or optimize and quantize such a file
    #[command(display_order = 0)]
    Convert(Box<convert::Arguments>),
    /// Show how two models differ; exits 0 for the same, 1 for different, 2 for trouble
    Diff(compare::DiffArguments),
    /// Describe a model, and tell whether it converts
    Inspect(inspect::Arguments),
    /// Run a .tflite file against its source; exits 0 if they agree, 1 if not, 2 for trouble
    Verify(compare::VerifyArguments),
    /// List the TensorFlow ops that tf2lite converts
    Ops(ops::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command whose words are `arguments`, the program's name first. Returns the exit code.
pub fn main(arguments: Vec<OsString>) -> u8 {
    // The library turns a panic into an error, which is reported like any other.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    match own_arguments(arguments) {
        Ok(arguments) => run(parsed(arguments)),
        Err(message) => exit_code(Err(Error::new(ErrorKind::InvalidOptions, message)), false),
    }
}

/// Exits on wrong usage, and after printing help.
fn parsed(arguments: Vec<OsString>) -> Arguments {
    let command = Arguments::command().mut_subcommand("convert", help::with_common_flags_first);
    Arguments::from_arg_matches(&command.get_matches_from(arguments))
        .unwrap_or_else(|cause| cause.exit())
}

/// The arguments, with those of `tflite_convert` translated.
fn own_arguments(arguments: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let is_command = |word: &OsString| Arguments::command().find_subcommand(word).is_some();
    if tflite_convert::is_meant(&arguments, is_command) {
        let translation = tflite_convert::translate(&arguments)?;
        translation.warnings.iter().for_each(warn);
        return Ok(translation.arguments);
    }
    if let Some(first) = arguments.get(1)
        && first != "help"
        && !is_command(first)
        && Path::new(first).exists()
    {
        let model = first.to_string_lossy();
        return Err(format!(
            "a command comes first\ntry: tf2lite convert {}",
            model.escape_debug()
        ));
    }
    if let [_, command, model, out, ..] = &arguments[..]
        && command == "convert"
        && Path::new(model).exists()
        && Path::new(out)
            .extension()
            .is_some_and(|ending| ending == "tflite")
        && !out.to_string_lossy().starts_with('-')
    {
        return Err("convert takes one model\nname the file to write with -o".into());
    }
    Ok(arguments)
}

fn run(Arguments { command, threads }: Arguments) -> u8 {
    let threads = threads.map(usize::from);
    match command {
        Command::Convert(arguments) => exit_code(convert::run(&arguments, threads), arguments.json),
        Command::Inspect(arguments) => exit_code(inspect::run(&arguments, threads), arguments.json),
        Command::Diff(arguments) => verdict(compare::diff(&arguments, threads), arguments.json),
        Command::Verify(arguments) => verdict(compare::verify(&arguments, threads), arguments.json),
        Command::Ops(arguments) => {
            ops::run(&arguments);
            exit_code(Ok(()), false)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "tf2lite", &mut script);
            say(&String::from_utf8_lossy(&script));
            exit_code(Ok(()), false)
        }
    }
}

fn exit_code(outcome: Result<(), Error>, as_json: bool) -> u8 {
    let Err(error) = outcome.and_then(|()| check_all_said()) else {
        return SUCCEEDED;
    };
    report(&error, as_json);
    if error.kind() == ErrorKind::InvalidOptions {
        WRONG_USAGE
    } else {
        FAILED
    }
}

fn verdict(passed: Result<bool, Error>, as_json: bool) -> u8 {
    match passed.and_then(|passed| check_all_said().map(|()| passed)) {
        Ok(true) => SUCCEEDED,
        Ok(false) => FAILED,
        Err(error) => {
            report(&error, as_json);
            CANNOT_COMPARE
        }
    }
}

fn report(error: &Error, as_json: bool) {
    let mut text = format!("error: {error}");
    if error.kind() == ErrorKind::Internal {
        text += "\nthis is a fault in tf2lite; please report it with the model";
    }
    complain(&text.replace('\n', "\n  "));
    if as_json {
        say(&(error.to_json() + "\n"));
    }
}

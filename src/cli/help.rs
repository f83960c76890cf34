//! Arranges the help of `convert`: the common flags first, and alone under `-h`.

use clap::{Arg, Command};

/// Each with its line under `-h`, which is short enough for a terminal of 80 columns.
const COMMON: [(&str, &str); 10] = [
    (
        "model",
        "A Keras file, a SavedModel, StableHLO, a graph or a .tflite file",
    ),
    ("out", "The file to write [default: MODEL.tflite]"),
    ("shape", "Fix an input's sizes; -1 leaves one open"),
    ("quantize", "Store numbers in fewer bits"),
    ("calibration", "Real inputs: arrays, pictures or WAV files"),
    ("normalize", "Give those files as (value - MEAN) / STD"),
    ("target", "Use only what this kind of device runs"),
    ("c_array", "Also write C++ for a microcontroller"),
    ("metadata", "Add labels and more for MediaPipe Tasks"),
    ("verify", "Check the result against its source"),
];

pub fn with_common_flags_first(convert: Command) -> Command {
    convert
        .mut_args(placed)
        .after_help("--help lists every flag.")
        .after_long_help("")
}

fn placed(flag: Arg) -> Arg {
    if let Some((_, line)) = COMMON.iter().find(|(name, _)| flag.get_id() == name) {
        let whole = flag.get_help().cloned().unwrap_or_default();
        return flag.help_heading(None).help(line).long_help(whole);
    }
    match flag.get_help_heading() {
        Some(_) => flag.hide_short_help(true),
        None => flag
            .hide_short_help(true)
            .help_heading("Checking and reporting"),
    }
}

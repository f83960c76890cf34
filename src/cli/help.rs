//! Arranges the help of `convert`: the common flags first, and alone under `-h`.

use clap::{Arg, Command};

const COMMON: [&str; 9] = [
    "out",
    "shape",
    "quantize",
    "calibration",
    "normalize",
    "target",
    "c_array",
    "metadata",
    "verify",
];

pub fn with_common_flags_first(convert: Command) -> Command {
    convert
        .mut_args(placed)
        .after_help("--help lists every flag.")
        .after_long_help("")
}

fn placed(flag: Arg) -> Arg {
    if flag.is_positional() || COMMON.contains(&flag.get_id().as_str()) {
        return flag.help_heading(None);
    }
    match flag.get_help_heading() {
        Some(_) => flag.hide_short_help(true),
        None => flag
            .hide_short_help(true)
            .help_heading("Checking and reporting"),
    }
}

//! Runs a conversion: a front end gives a module of ideal ops, and the list in `passes` makes it a file's.

mod calibration;
mod front_ends;
mod job;
mod options;
mod original;
mod passes;
mod platform;
mod recipe;
mod sequel;
mod single_entry;
mod tflite_file;
mod threads;

pub use calibration::{Array, Calibration, Normalization, preprocessing};
pub use front_ends::{Input, legalize_at, run};
pub use job::{Job, Outcome};
pub use options::{Options, Stage};
pub use original::Original;
pub use passes::{Until, pass_names};
pub use platform::platform_of;
pub use recipe::Recipe;
pub use threads::Threads;

pub(crate) use options::Extras;

#[cfg(test)]
pub use {passes::run_named, sequel::Rest};

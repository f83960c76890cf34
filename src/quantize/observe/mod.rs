//! Learns the range of every float tensor: from samples, from training, and from what the user states.

mod calibrate;
mod channels;
mod held;
mod lists;
mod masks;
mod notes;
mod player;
mod ranges;
mod samples;

pub use calibrate::{Sequence, TestSamples};
pub use channels::{Channels, quantile, spread};
pub use held::{CHECKED_ONE_IN, Held};
pub use notes::{Focus, Notes, Notetaker};
pub use player::{Player, Watcher, play_apart, samples_together};
pub use ranges::{Range, Ranges};
pub use samples::{Sample, Samples};

use super::Context;
use crate::data::{Feedback, SampleSource};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{ErrorKind, error, kind_of};
use crate::ir::Module;
use crate::tensor::DType;
use anyhow::{Context as _, Result};
use calibrate::Calibrator;

pub struct Statistics<'a> {
    pub notes: Notes,
    /// `None` if nothing was calibrated.
    pub samples: Option<TestSamples<'a>>,
}

pub fn observe<'a>(
    module: &Module,
    cx: &Context<'a>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Statistics<'a>> {
    let mut notes = Notes::empty(module);
    let samples = match cx.samples {
        Some(source) => Some(calibrate(module, source, cx, &mut notes).map_err(blame_samples)?),
        None => None,
    };

    match cx.settings.activations() {
        Some(dtype) => complete_ranges(module, &mut notes.ranges, dtype, cx, diagnostics)?,
        None => notes.ranges.set_stated(module, &cx.settings.input_ranges)?,
    }
    Ok(Statistics { notes, samples })
}

fn calibrate<'a>(
    module: &Module,
    source: &'a SampleSource,
    cx: &Context,
    notes: &mut Notes,
) -> Result<TestSamples<'a>> {
    let focus = if cx.settings.tunes(module) {
        Focus::on_channels_too(module)
    } else {
        Focus::on_ranges(module)
    };
    let calibrator = Calibrator {
        module,
        focus,
        monitor: cx.monitor,
    };
    let feedback = Feedback::new(module, &cx.settings.feedback)?;
    let calibrated = calibrator.run(source, feedback, notes);
    calibrated.with_context(|| format!("calibration data {}", source.name()))
}

/// An error without a kind counts as an invalid model. But the model has passed every check by now, and the samples have not.
fn blame_samples(cause: anyhow::Error) -> anyhow::Error {
    if kind_of(&cause) != ErrorKind::InvalidModel {
        return cause;
    }
    error!(InvalidOptions, "{cause:#}")
}

/// Adds to the samples' ranges all else that is known, for activations of `dtype`.
fn complete_ranges(
    module: &Module,
    ranges: &mut Ranges,
    dtype: DType,
    cx: &Context,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<()> {
    let settings = cx.settings;
    let is_trained = module.is_quantization_aware && dtype == DType::I8;
    if cx.samples.is_none() && !is_trained && settings.default_range.is_none() {
        return Err(missing_samples(settings.has_stated_input()));
    }

    masks::narrow(module, ranges, dtype);
    ranges.set_stated(module, &settings.input_ranges)?;
    ranges.check_for_blank_inputs(module)?;
    ranges.add_trained(module);
    if let Some(default) = settings.default_range {
        ranges.set_default(module, default)?;
        diagnostics.push(diagnostic!(
            GuessedRange,
            "tensors without a measured or trained range get --default-range, which is a guess: check the accuracy"
        ));
    }
    Ok(())
}

fn missing_samples(has_stated_input: bool) -> anyhow::Error {
    let mut remedy = String::from(
        "give them with `tf2lite convert --calibration FILE.npz`, or use --quantize dynamic",
    );
    if has_stated_input {
        remedy += "\nfor a trial, --default-range guesses, as --default_ranges_min and _max do";
    }
    let problem = diagnostic!(
        NeedsSamples,
        "integer quantization needs samples of real input"
    );
    problem
        .remedy(remedy)
        .error(ErrorKind::InvalidOptions)
        .into()
}

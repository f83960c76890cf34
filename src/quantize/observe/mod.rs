//! Learns the range of every float tensor: from samples, from training, and from what the user states.

mod calibrate;
mod held;
mod masks;
mod player;
mod ranges;
mod samples;

pub use calibrate::{AllSamples, TestSamples};
pub use player::Player;
pub use ranges::{Range, Ranges};
pub use samples::{Sample, Samples};

use super::Context;
use crate::data::Feedback;
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::ErrorKind;
use crate::ir::Module;
use crate::tensor::DType;
use anyhow::{Context as _, Result};

pub struct Statistics<'a> {
    pub ranges: Ranges,
    /// `None` if nothing was calibrated.
    pub samples: Option<TestSamples<'a>>,
}

pub fn observe<'a>(
    module: &Module,
    cx: &Context<'a>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Statistics<'a>> {
    let settings = cx.settings;
    let mut ranges = Ranges::empty(module);
    let Some(dtype) = settings.activations() else {
        ranges.set_stated(module, &settings.input_ranges)?;
        return Ok(Statistics {
            ranges,
            samples: None,
        });
    };

    let samples = match cx.samples {
        Some(source) => {
            let feedback = Feedback::new(module, &settings.feedback)?;
            let calibrated =
                calibrate::calibrate(module, source, feedback, cx.monitor, &mut ranges);
            Some(calibrated.with_context(|| format!("calibration data {}", source.name()))?)
        }
        None if module.is_quantization_aware && dtype == DType::I8 => None,
        None if settings.default_range.is_some() => None,
        None => return Err(missing_samples(settings.has_stated_input())),
    };

    masks::narrow(module, &mut ranges, dtype);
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
    Ok(Statistics { ranges, samples })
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

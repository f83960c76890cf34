//! How an app turns pixels into a model's input. A graph does not record this, so it is only ever what the user gives.

use super::description::Description;
use super::port::Port;
use super::request::{Given, Input};
use crate::error::printable;
use crate::tensor::DType;
use anyhow::Result;
use serde_json::json;

const STEP: &str = "NormalizationOptions";
const PIXEL_RANGE: [f32; 2] = [0.0, 255.0];
/// How many of a pixel's 255 steps a quantized input may be off by. Rounding the zero point alone takes up to one.
const PIXEL_TOLERANCE: f32 = 2.0;

/// The model is to get the real number `(pixel - mean) / std`. The two lists are equally long.
pub struct Normalization {
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Normalization {
    pub fn stated(description: &Description) -> Option<Normalization> {
        let options = description.step(STEP)?;
        Some(Normalization {
            mean: serde_json::from_value(options["mean"].clone()).ok()?,
            std: serde_json::from_value(options["std"].clone()).ok()?,
        })
    }

    pub fn state(&self, description: &mut Description) {
        description.set_step(STEP, json!({ "mean": self.mean, "std": self.std }));
    }

    pub fn given(port: &Port, input: &Input) -> Result<Option<Normalization>> {
        let (mean, std) = match (&input.mean, &input.std) {
            (Some(mean), Some(std)) => (mean, std),
            (None, None) => return Ok(None),
            (Some(one), None) | (None, Some(one)) => {
                return Err(
                    one.error("give both 'mean' and 'std': the model gets (pixel - mean) / std")
                );
            }
        };
        check_count(port, mean)?;
        check_count(port, std)?;

        let len = mean.value.len().max(std.value.len());
        let repeated = |numbers: &[f32]| numbers.iter().copied().cycle().take(len).collect();
        Ok(Some(Normalization {
            mean: repeated(&mean.value),
            std: repeated(&std.value),
        }))
    }

    /// Whether all channels are treated alike.
    pub fn is_uniform(&self) -> bool {
        let is_constant = |numbers: &[f32]| numbers.iter().all(|&number| number == numbers[0]);
        is_constant(&self.mean) && is_constant(&self.std)
    }

    /// For each channel, what the pixels 0 and 255 become.
    fn ranges(&self) -> impl Iterator<Item = [f32; 2]> {
        let channels = self.mean.iter().zip(&self.std);
        channels.map(|(mean, std)| PIXEL_RANGE.map(|pixel| (pixel - mean) / std))
    }

    /// MediaPipe does not normalize for a uint8 input, so its scale and zero point must do that.
    pub fn conflict(&self, port: &Port) -> Option<String> {
        if port.dtype() != DType::U8 {
            return None;
        }
        let quantization = port.graph.quantization(port.value);
        let [actual_low, actual_high] =
            quantization.map_or(PIXEL_RANGE, |own| own.bounds(DType::U8));
        let is_off = |[low, high]: &[f32; 2]| {
            let tolerance = PIXEL_TOLERANCE * (high - low) / 255.0;
            (low - actual_low).abs() > tolerance || (high - actual_high).abs() > tolerance
        };
        let [low, high] = self.ranges().find(is_off)?;

        let fix = if quantization.is_some() && self.is_uniform() {
            format!(
                "quantize with --input-range {}={low},{high}",
                printable(port.name)
            )
        } else {
            "normalize inside the model".into()
        };
        Some(format!(
            "MediaPipe gives the uint8 input {port} raw pixels, which it reads as {actual_low} to {actual_high}, but \
             'mean' and 'std' ask for {low} to {high}\n{fix}"
        ))
    }
}

fn check_count(port: &Port, numbers: &Given<Vec<f32>>) -> Result<()> {
    let channels = port.depth().unwrap_or(1);
    let count = numbers.value.len();
    if count == 1 || count == channels {
        return Ok(());
    }
    let plural = if channels == 1 { "" } else { "s" };
    Err(numbers.error(format!(
        "it has {count} numbers, and input {port} has {channels} channel{plural}\ngive one number, or one for each channel"
    )))
}

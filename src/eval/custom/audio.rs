//! Speech features: the spectrogram, and the cepstral coefficients of its mel bands.
//!
//! The spectrogram cuts audio into overlapping frames, tapers each with a Hann window, and takes the magnitudes of its
//! Fourier transform. MFCC sums a frame's magnitudes in triangular bands that are evenly spaced on the mel scale, and
//! takes the cosine transform of their logarithms.

use super::{Meter, float_shape, number};
use crate::flexbuffer::Flex;
use crate::ir::Attrs;
use crate::ops;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::f64::consts::{PI, TAU};

/// A window is below this, so that the length of its transform fits int32.
const WINDOW_LIMIT: usize = 1 << 30;

/// A filter bank has fewer bands than this.
const BAND_LIMIT: usize = 1 << 20;

/// Where the mel scale turns from linear to logarithmic.
const MEL_BREAK_HERTZ: f64 = 700.0;

/// Keeps the logarithm of a silent band finite.
const LEAST_ENERGY: f64 = 1e-12;

pub fn spectrogram(options: &Flex, audio: &Tensor, meter: &mut Meter) -> Result<Tensor> {
    let [samples, channels] = float_shape(audio)?;
    let window = number(options, "window_size") as usize;
    let stride = number(options, "stride") as usize;
    ensure!(
        (2..WINDOW_LIMIT).contains(&window) && stride > 0,
        "its window or its stride is invalid"
    );
    let frames = match samples.checked_sub(window) {
        Some(rest) => rest / stride + 1,
        None => 0,
    };

    // RFFT2D transforms the last two axes, so each frame is an image of one row.
    let framed_shape = [channels, frames, 1, window];
    let framed_len = meter.admit::<f64>(&framed_shape, 1)?;
    let audio = audio.values::<f64>();
    let tapered_sample = |at: usize| {
        let channel = at / window / frames;
        let frame = at / window % frames;
        let offset = at % window;
        audio[(frame * stride + offset) * channels + channel] * hann(offset, window)
    };
    let tapered = (0..framed_len).map(tapered_sample);
    let framed = Tensor::from_vec(&framed_shape, tapered.collect());

    let fft_length = window.next_power_of_two();
    let magnitudes = fourier_magnitudes(framed, fft_length)?;
    let is_squared = number(options, "magnitude_squared") != 0.0;
    let power = if is_squared { 2 } else { 1 };
    let values = magnitudes
        .values::<f64>()
        .iter()
        .map(|magnitude| magnitude.powi(power) as f32)
        .collect();
    let bins = fft_length / 2 + 1;
    Ok(Tensor::from_vec(&[channels, frames, bins], values))
}

/// The periodic Hann window of `len` samples.
fn hann(offset: usize, len: usize) -> f64 {
    (PI * offset as f64 / len as f64).sin().powi(2)
}

fn fourier_magnitudes(frames: Tensor, fft_length: usize) -> Result<Tensor> {
    let lengths = Tensor::vector(vec![1, fft_length as i32]);
    let operands = [Some(frames), Some(lengths)];
    let spectra = ops::evaluate(Code::Rfft2d, &Attrs::default(), &operands)?.pop();
    let mut magnitudes = ops::evaluate(Code::ComplexAbs, &Attrs::default(), &[spectra])?;
    Ok(magnitudes.remove(0))
}

pub fn mfcc(
    options: &Flex,
    spectrogram: &Tensor,
    rate: &Tensor,
    meter: &mut Meter,
) -> Result<Tensor> {
    let [channels, frames, bins] = float_shape(spectrogram)?;
    let bands = number(options, "filterbank_channel_count") as usize;
    let coefficients = number(options, "dct_coefficient_count") as usize;
    // The runtime's kernel reads these two as integers.
    let low_hertz = number(options, "lower_frequency_limit").trunc();
    let high_hertz = number(options, "upper_frequency_limit").trunc();
    let rate = match rate.dtype() {
        DType::I32 => rate.uniform_value().unwrap_or(0.0),
        _ => 0.0,
    };
    ensure!(
        bins >= 2
            && (1..=bands).contains(&coefficients)
            && bands < BAND_LIMIT
            && rate > 0.0
            && low_hertz < high_hertz,
        "its operands do not match its options"
    );

    let shape = [channels, frames, coefficients];
    meter.admit::<f32>(&shape, bands)?;
    meter.admit::<(usize, f64)>(&[bins], 1)?;

    let filter_bank = FilterBank::new(bins, rate, low_hertz, high_hertz, bands);
    let mut values = Vec::new();
    for powers in spectrogram.values::<f64>().chunks(bins) {
        let log_energies = filter_bank.log_energies(powers);
        for order in 0..coefficients {
            values.push(cosine_coefficient(&log_energies, order));
        }
    }
    Ok(Tensor::from_vec(&shape, values))
}

/// Overlapping triangular bands. Each bin of a spectrum is shared by the two whose peaks it lies between.
struct FilterBank {
    bands: usize,
    /// Each bin in use, and where it lies on a mel scale that has the bands' peaks at 1, 2 and so on.
    positions: Vec<(usize, f64)>,
}

impl FilterBank {
    fn new(bins: usize, rate: f64, low_hertz: f64, high_hertz: f64, bands: usize) -> FilterBank {
        let hertz_per_bin = rate / 2.0 / (bins - 1) as f64;
        // As in TensorFlow, the bands start one bin after that nearest to the lower limit.
        let first_bin = (low_hertz / hertz_per_bin + 1.5) as usize;
        let last_bin = ((high_hertz / hertz_per_bin) as usize).min(bins - 1);

        let low = mel(low_hertz);
        let high = mel(high_hertz);
        let mut positions = Vec::new();
        for bin in first_bin..=last_bin {
            let fraction = (mel(bin as f64 * hertz_per_bin) - low) / (high - low);
            positions.push((bin, fraction * (bands + 1) as f64));
        }
        FilterBank { bands, positions }
    }

    /// `powers` are the squared magnitudes of one frame.
    fn log_energies(&self, powers: &[f64]) -> Vec<f64> {
        // The slots at either end take what falls outside of the bands.
        let mut energies = vec![0.0; self.bands + 2];
        for &(bin, position) in &self.positions {
            let magnitude = powers[bin].sqrt();
            let below = (position as usize).min(self.bands);
            energies[below] += magnitude * (below as f64 + 1.0 - position);
            energies[below + 1] += magnitude * (position - below as f64);
        }

        energies[1..=self.bands]
            .iter()
            .map(|energy| energy.max(LEAST_ENERGY).ln())
            .collect()
    }
}

/// Without its usual factor, since only ratios are taken.
fn mel(hertz: f64) -> f64 {
    (hertz / MEL_BREAK_HERTZ).ln_1p()
}

/// One coefficient of the DCT-II of `values`.
fn cosine_coefficient(values: &[f64], order: usize) -> f32 {
    let len = values.len() as f64;
    let term = |(at, value): (usize, &f64)| {
        let angle = TAU * (order * (2 * at + 1)) as f64 / (4.0 * len);
        value * angle.cos()
    };
    let sum: f64 = values.iter().enumerate().map(term).sum();
    (sum * (2.0 / len).sqrt()) as f32
}

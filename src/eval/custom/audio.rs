//! Speech features: the spectrogram, and the cepstral coefficients of its mel bands.

use super::float_shape;
use crate::flexbuffer::Flex;
use crate::ir::Attrs;
use crate::ops;
use crate::schema::Code;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Result, ensure};
use std::f64::consts::{PI, TAU};

/// Keeps the logarithm of a silent band finite.
const LEAST_ENERGY: f64 = 1e-12;

fn number(options: &Flex, key: &str) -> f64 {
    options.get(key).number().unwrap_or(0.0)
}

pub fn spectrogram(options: &Flex, audio: &Tensor) -> Result<Tensor> {
    let [samples, channels] = float_shape(audio)?;
    let [window, stride] = ["window_size", "stride"].map(|key| number(options, key) as usize);
    ensure!(
        (2..1 << 30).contains(&window) && stride > 0,
        "its window or its stride is invalid"
    );
    let (frames, audio) = (
        samples
            .checked_sub(window)
            .map_or(0, |rest| rest / stride + 1),
        audio.values::<f64>(),
    );
    let tapered = |at: usize| {
        let (channel, frame, offset) = (at / window / frames, at / window % frames, at % window);
        audio[(frame * stride + offset) * channels + channel]
            * (PI * offset as f64 / window as f64).sin().powi(2)
    };
    let (shape, length) = ([channels, frames, 1, window], window.next_power_of_two());
    let operands = [
        Tensor::from_vec(&shape, (0..checked_len(&shape)?).map(tapered).collect()),
        Tensor::vector(vec![1, length as i32]),
    ];
    let spectra = ops::evaluate(Code::Rfft2d, &Attrs::default(), &operands.map(Some))?.pop();
    let magnitudes = ops::evaluate(Code::ComplexAbs, &Attrs::default(), &[spectra])?;
    let power = if number(options, "magnitude_squared") != 0.0 {
        2
    } else {
        1
    };
    let values = magnitudes[0]
        .values::<f64>()
        .iter()
        .map(|magnitude| magnitude.powi(power) as f32)
        .collect();
    Ok(Tensor::from_vec(
        &[channels, frames, length / 2 + 1],
        values,
    ))
}

pub fn mfcc(options: &Flex, spectrogram: &Tensor, rate: &Tensor) -> Result<Tensor> {
    let [channels, frames, bins] = float_shape(spectrogram)?;
    let [bands, count] = ["filterbank_channel_count", "dct_coefficient_count"]
        .map(|key| number(options, key) as usize);
    let limits =
        ["lower_frequency_limit", "upper_frequency_limit"].map(|key| number(options, key).trunc());
    let rate = Some(rate)
        .filter(|rate| rate.dtype() == DType::I32)
        .and_then(Tensor::uniform_value)
        .unwrap_or(0.0);
    ensure!(
        bins >= 2
            && (1..=bands).contains(&count)
            && bands < 1 << 20
            && rate > 0.0
            && limits[0] < limits[1],
        "its operands do not match its options"
    );
    let places = places_among_bands(bins, rate, limits, bands);
    let cepstrum = |powers: &[f64]| {
        // The bands are overlapping triangles. The slots at either end take what falls outside of them.
        let mut energies = vec![0.0; bands + 2];
        for &(bin, place) in &places {
            let below = (place as usize).min(bands);
            energies[below] += powers[bin].sqrt() * (below as f64 + 1.0 - place);
            energies[below + 1] += powers[bin].sqrt() * (place - below as f64);
        }
        cosine_transform(
            energies[1..=bands]
                .iter()
                .map(|energy| energy.max(LEAST_ENERGY).ln())
                .collect(),
            count,
        )
    };
    let values = spectrogram
        .values::<f64>()
        .chunks(bins)
        .flat_map(cepstrum)
        .collect();
    Ok(Tensor::from_vec(&[channels, frames, count], values))
}

/// Each bin in use, and where it lies on a mel scale that has the bands' peaks at 1, 2 and so on.
fn places_among_bands(
    bins: usize,
    rate: f64,
    [low, high]: [f64; 2],
    bands: usize,
) -> Vec<(usize, f64)> {
    let (mel, spacing) = (
        |hertz: f64| (hertz / 700.0).ln_1p(),
        rate / 2.0 / (bins - 1) as f64,
    );
    let place = |bin: usize| {
        (mel(bin as f64 * spacing) - mel(low)) / (mel(high) - mel(low)) * (bands + 1) as f64
    };
    ((low / spacing + 1.5) as usize..=((high / spacing) as usize).min(bins - 1))
        .map(|bin| (bin, place(bin)))
        .collect()
}

fn cosine_transform(values: Vec<f64>, count: usize) -> impl Iterator<Item = f32> {
    let len = values.len() as f64;
    (0..count).map(move |order| {
        let term = |(at, value): (usize, &f64)| {
            value * (TAU * (order * (2 * at + 1)) as f64 / (4.0 * len)).cos()
        };
        (values.iter().enumerate().map(term).sum::<f64>() * (2.0 / len).sqrt()) as f32
    })
}

//! Spectrograms.

use super::dense::matmul;
use super::normalization::EPSILON;
use crate::compose::convolution::convolve;
use crate::compose::fourier;
use crate::keras::prelude::*;
use crate::schema::MirrorPadMode;
use std::f64::consts::{LN_10, TAU};

/// Far above any real length, and low enough for the tables to be small.
const LONGEST_FRAME: i64 = 1 << 16;
const MOST_MEL_BINS: i64 = 1 << 10;

pub fn rows() -> Vec<Row> {
    vec![
        layer("MelSpectrogram", mel_spectrogram),
        // Its window and its scaling are in its kernels.
        layer("STFTSpectrogram", stft_spectrogram)
            .weights(stft_kernels)
            .ignoring("frame_length fft_length window periodic scaling"),
    ]
}

fn mel_spectrogram(b: &mut Builder, call: &Call) -> Result<Value> {
    let sound = call
        .tensor_as(b, "x", DType::F32)?
        .context("it has no input")?;
    let fft_length = call.int("fft_length")?;
    let frames = centred_frames(b, sound, fft_length, call.int("sequence_stride")?)?;
    let window = b.constant(window(call, fft_length)?);
    let windowed = b.mul(frames, window)?;
    let length = b.ints(&[fft_length]);
    let spectrum = fourier::real(b, [windowed, length], 1)?;

    let magnitudes = b.apply(Code::ComplexAbs, &[spectrum])?;
    let exponent = b.scalar(DType::F32, call.get_or("mag_exp", 2.0)?);
    let power = b.apply(Code::Pow, &[magnitudes, exponent])?;
    let matrix = b.constant(mel_matrix(call, fft_length)?);
    let mut bands = matmul(b, power, matrix)?;

    let least = call.get_or("min_power", 1e-10)?;
    let reference: f64 = call.get_or("ref_power", 1.0)?;
    let range = call.get_or("top_db", 80.0)?;
    if call.get_or("power_to_db", true)? {
        bands = decibels(b, bands, least, reference.abs().max(least), range)?;
    }
    let last = b.rank(bands)? - 1;
    let by_band = b.move_axis(bands, last, last - 1)?;
    b.cast(by_band, call.float_dtype())
}

fn centred_frames(b: &mut Builder, sound: Value, len: i64, stride: i64) -> Result<Value> {
    ensure!(
        (2..=LONGEST_FRAME).contains(&len) && stride > 0,
        "its frames must have from 2 to {LONGEST_FRAME} samples, and a stride"
    );
    let rank = b.rank(sound)?;
    let mut amounts = vec![[0, 0]; rank];
    *amounts.last_mut().context("its input is a scalar")? = [len / 2; 2];
    let amounts = b.indices(&[rank, 2], amounts.as_flattened());
    let padded = b.emit(
        Code::MirrorPad,
        &[sound, amounts],
        attrs![MODE = MirrorPadMode::Reflect],
    )?;

    let extent = b.dim(padded, -1)?;
    let end = b.sub(extent, len - 1)?;
    let [first, stride, len] = [0, stride, len].map(|number| b.int(number));
    let starts = b.apply(Code::Range, &[first, end, stride])?;
    let starts = b.expand_dims(starts, 1)?;
    let offsets = b.iota(len)?;
    let places = b.add(starts, offsets)?;
    b.gather(padded, places, rank as i64 - 1)
}

/// A raised cosine in the middle of a frame. It is periodic only at an even length, as TensorFlow's is.
fn window(call: &Call, fft_length: i64) -> Result<Tensor> {
    let len = call.int_or("sequence_length", fft_length as i32)?;
    ensure!(
        (2..=fft_length).contains(&len),
        "its 'sequence_length' must fit its 'fft_length'"
    );
    let level = match call.optional::<String>("window")?.as_deref() {
        None => return Ok(Tensor::scalar(1f32)),
        Some("hann") => 0.5,
        Some("hamming") => 0.54,
        Some(other) => bail!("'{other}' is no window"),
    };
    let period = (len - len % 2) as f64;
    let weight = |place: i64| {
        if (0..len).contains(&place) {
            level - (1.0 - level) * (TAU * place as f64 / period).cos()
        } else {
            0.0
        }
    };
    Ok(Tensor::vector(
        (0..fft_length)
            .map(|place| weight(place - (fft_length - len) / 2) as f32)
            .collect(),
    ))
}

/// By frequency and band: triangles that are evenly spaced on the mel scale.
fn mel_matrix(call: &Call, fft_length: i64) -> Result<Tensor> {
    let bands = call.int("num_mel_bins")?;
    ensure!(
        (1..=MOST_MEL_BINS).contains(&bands),
        "it must have from 1 to {MOST_MEL_BINS} bands"
    );
    let nyquist = call.get::<f64>("sampling_rate")? / 2.0;
    let mel = |hertz: f64| 1127.0 * (hertz / 700.0).ln_1p();
    let lowest = mel(call.get("min_freq")?);
    let width = (mel(call.get_or("max_freq", nyquist)?) - lowest) / (bands + 1) as f64;

    let last_bin = fft_length / 2;
    let mut weights = vec![0.0; bands as usize];
    for bin in 1..=last_bin {
        let place = (mel(nyquist * bin as f64 / last_bin as f64) - lowest) / width;
        weights.extend(
            (1..=bands).map(|centre| (1.0 - (place - centre as f64).abs()).max(0.0) as f32),
        );
    }
    Ok(Tensor::from_vec(
        &[last_bin as usize + 1, bands as usize],
        weights,
    ))
}

/// No lower than `range` below the loudest of the whole batch.
fn decibels(
    b: &mut Builder,
    power: Value,
    least: f64,
    reference: f64,
    range: f64,
) -> Result<Value> {
    let audible = b.maximum(power, least)?;
    let log = b.log(audible)?;
    let levels = b.mul(log, 10.0 / LN_10)?;
    let levels = b.sub(levels, 10.0 * reference.log10())?;
    let all_axes: Vec<_> = (0..b.rank(levels)? as i64).collect();
    let loudest = b.reduce(Code::ReduceMax, levels, &all_axes, false)?;
    let floor = b.sub(loudest, range)?;
    b.maximum(levels, floor)
}

fn stft_kernels(layer: &Layer) -> Vec<&'static str> {
    let mode = layer.options.get("mode").text();
    Layer::those_present(&[
        ("real_kernel", mode != Some("imag")),
        ("imag_kernel", mode != Some("real")),
    ])
}

/// Each channel is convolved on its own with a kernel for each frequency.
fn stft_spectrogram(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut sound = call.float_input(b)?;
    ensure!(b.rank(sound)? == 3, "its input must have three axes");
    let has_channels_first = call.has_channels_first()?;
    if !has_channels_first {
        sound = b.transpose(sound, &[0, 2, 1])?;
    }
    let [batch, channels, samples] = b.dim_values(sound)?[..].try_into()?;
    let [count, one] = [b.mul(batch, channels)?, b.int(1)];
    let mono = b.reshape_by(sound, &[count, samples, one])?;

    let sliding = call.sliding(&[1], vec![call.int("frame_step")?])?;
    let mut parts = Vec::new();
    for name in stft_kernels(call.layer) {
        let kernel = call.weight(b, name)?;
        parts.push(convolve(b, mono, kernel, &sliding)?);
    }
    let spectra = in_mode(b, &call.text_or("mode", "log")?, &parts)?;

    let [frames, bins] = [b.dim(spectra, 1)?, b.dim(spectra, 2)?];
    let spectra = b.reshape_by(spectra, &[batch, channels, frames, bins])?;
    let features = b.mul(channels, bins)?;
    match (has_channels_first, call.flag("expand_dims")?) {
        (true, true) => Ok(spectra),
        (false, true) => b.transpose(spectra, &[0, 2, 3, 1]),
        (true, false) => {
            let by_bin = b.transpose(spectra, &[0, 1, 3, 2])?;
            b.reshape_by(by_bin, &[batch, features, frames])
        }
        (false, false) => {
            let by_frame = b.transpose(spectra, &[0, 2, 1, 3])?;
            b.reshape_by(by_frame, &[batch, frames, features])
        }
    }
}

/// `parts` are the real and the imaginary one, as far as the mode needs them, with the frequencies last.
fn in_mode(b: &mut Builder, mode: &str, parts: &[Value]) -> Result<Value> {
    let &[real, imaginary] = parts else {
        return Ok(parts[0]);
    };
    let real_square = b.square(real)?;
    let imaginary_square = b.square(imaginary)?;
    let power = b.add(real_square, imaginary_square)?;
    match mode {
        "angle" => b.apply(Code::Atan2, &[imaginary, real]),
        "stft" => b.concat(parts, -1),
        "psd" => {
            // All frequencies but the two ends stand for their negatives too.
            let bins = b.known(b.dims(power)?[2], "the number of frequencies")?;
            let counts = (0..bins).map(|bin| {
                if bin == 0 || bin == bins - 1 {
                    1f32
                } else {
                    2.0
                }
            });
            let counts = b.constant(Tensor::vector(counts.collect()).cast(b.dtype(power)));
            b.mul(power, counts)
        }
        "magnitude" | "log" => {
            let audible = b.maximum(power, EPSILON)?;
            let magnitude = b.sqrt(audible)?;
            if mode == "log" {
                b.log(magnitude)
            } else {
                Ok(magnitude)
            }
        }
        other => bail!("'{other}' is no mode of a spectrogram"),
    }
}

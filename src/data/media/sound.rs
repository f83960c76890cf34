//! A recording gets the model's sample rate and channels, and is cut into pieces of the input's length.

use super::{Port, Preprocessing, Scaling};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::error;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::f64::consts::PI;
use std::io::Cursor;
use std::path::Path;
use symphonia::core::codecs::Decoder;
use symphonia::core::formats::FormatReader;
use symphonia::core::io::MediaSourceStream;
use symphonia::default::codecs::PcmDecoder;
use symphonia::default::formats::WavReader;

/// The resampling filter reaches over this many zero crossings on each side.
const FILTER_REACH: f64 = 16.0;
/// A recording may grow by this factor as it is resampled.
const MOST_UPSAMPLING: u32 = 64;

pub struct SoundInput {
    /// With -1 for an open size.
    sizes: Vec<i64>,
    /// The axis of time.
    axis: usize,
    channels: usize,
    rate: u32,
    /// Whether the rate is the model's, and not just that of the first file.
    is_rate_stated: bool,
    scaling: Scaling,
}

impl SoundInput {
    pub(super) fn new(
        port: Port,
        preprocessing: &Preprocessing,
        first_file: &Path,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<SoundInput> {
        let sizes = port.ty.sizes().unwrap_or_default();
        let stated_channels = preprocessing.channels.map_or(1, |count| count as usize);
        let (axis, channels) = match sizes[..] {
            [_] => (0, stated_channels),
            [-1 | 2.., 1] => (0, 1),
            [1 | -1, _] => (1, stated_channels),
            [1 | -1, _, channels @ (1 | 2)] => (1, channels as usize),
            [1 | -1, 1, _] => (2, 1),
            _ => return Err(port.misfit("a waveform")),
        };

        let rate = match preprocessing.sample_rate {
            Some(rate) => rate,
            None => {
                let rate =
                    sample_rate(first_file).with_context(|| first_file.display().to_string())?;
                let guess = diagnostic!(
                    GuessedRange,
                    "the recordings are taken to have the model's sample rate: {rate} Hz"
                );
                diagnostics.push(guess.remedy("state it as sample_rate in --metadata"));
                rate
            }
        };
        let full_scale = if port.ty.dtype == DType::I16 {
            32768.0f32
        } else {
            1.0
        };
        let usual = [vec![0.0], vec![full_scale.recip()]];
        let mean_and_std = preprocessing.mean_and_std.clone().unwrap_or(usual);
        Ok(SoundInput {
            sizes,
            axis,
            channels: channels.max(1),
            rate,
            is_rate_stated: preprocessing.sample_rate.is_some(),
            scaling: Scaling::new(mean_and_std, channels, port.ty.dtype)?,
        })
    }

    /// The samples, along an extra first axis. What is left over at the end is dropped, unless it is all there is.
    pub fn read(&self, bytes: &Bytes) -> Result<Tensor> {
        let (rate, tracks) = decoded(bytes)?;
        ensure!(
            rate == self.rate || self.is_rate_stated,
            "it has {rate} Hz, and an earlier file {} Hz\nstate the model's rate as sample_rate in --metadata",
            self.rate
        );
        ensure!(
            rate >= self.rate / MOST_UPSAMPLING && rate > 0,
            "it has only {rate} Hz"
        );
        ensure!(
            tracks.first().is_some_and(|track| !track.is_empty()),
            "it is empty"
        );
        let tracks = self.mixed(tracks).into_iter();
        let tracks: Vec<_> = tracks
            .map(|track| resampled(track, rate, self.rate))
            .collect();

        let mut shape: Vec<_> = self
            .sizes
            .iter()
            .map(|&size| size.max(1) as usize)
            .collect();
        let len = tracks[0].len() * self.channels;
        if self.sizes[self.axis] < 0 {
            shape[self.axis] = len / shape[self.axis + 1..].iter().product::<usize>();
        }
        let piece_len: usize = shape.iter().product();
        shape.insert(0, (len / piece_len.max(1)).max(1));

        let value = |index: usize| {
            tracks[index % self.channels]
                .get(index / self.channels)
                .copied()
        };
        let values = (0..shape[0] * piece_len).map(|index| value(index).unwrap_or(0.0));
        Ok(self.scaling.apply(&shape, values))
    }

    /// With another number of channels than the model has, each gets the mean of all.
    fn mixed(&self, tracks: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        if tracks.len() == self.channels {
            return tracks;
        }
        let mean =
            |time: usize| tracks.iter().map(|track| track[time]).sum::<f32>() / tracks.len() as f32;
        vec![(0..tracks[0].len()).map(mean).collect(); self.channels]
    }
}

fn sample_rate(file: &Path) -> Result<u32> {
    let bytes = crate::files::map(file)?;
    let (rate, _) = decoded(&bytes).map_err(|cause| error!(InvalidOptions, "{cause}"))?;
    Ok(rate)
}

/// The sample rate, and each channel's values from -1 to 1.
fn decoded(bytes: &Bytes) -> Result<(u32, Vec<Vec<f32>>)> {
    let source = MediaSourceStream::new(Box::new(Cursor::new(bytes.clone())), Default::default());
    let mut reader = WavReader::try_new(source, &Default::default())?;
    let format = &reader
        .default_track()
        .context("it has no sound")?
        .codec_params;
    let rate = format.sample_rate.context("it has no sample rate")?;
    let channels = format.channels.context("it has no channels")?;
    let mut decoder = PcmDecoder::try_new(format, &Default::default())?;

    let mut tracks = vec![Vec::new(); channels.count()];
    // The reader marks the end with an error. A file that was recorded to a pipe ends before its header says.
    while let Ok(packet) = reader.next_packet() {
        let stored = decoder.decode(&packet)?;
        let mut values = stored.make_equivalent::<f32>();
        stored.convert(&mut values);
        for (track, part) in tracks.iter_mut().zip(values.planes().planes()) {
            track.extend_from_slice(part);
        }
    }
    Ok((rate, tracks))
}

/// With a sinc filter in a Hann window, which ends at half the lower of the two rates.
fn resampled(track: Vec<f32>, from: u32, to: u32) -> Vec<f32> {
    if from == to {
        return track;
    }
    let step = f64::from(from) / f64::from(to);
    let bandwidth = step.recip().min(1.0);
    let reach = FILTER_REACH / bandwidth;
    let weight = |distance: f64| {
        let phase = PI * bandwidth * distance;
        let sinc = if phase == 0.0 {
            1.0
        } else {
            libm::sin(phase) / phase
        };
        bandwidth * sinc * (0.5 + 0.5 * libm::cos(PI * distance / reach))
    };
    let value = |index: usize| {
        let time = index as f64 * step;
        let near =
            (time - reach).ceil().max(0.0) as usize..track.len().min((time + reach) as usize + 1);
        near.map(|own| f64::from(track[own]) * weight(own as f64 - time))
            .sum::<f64>() as f32
    };
    (0..(track.len() as f64 / step).ceil() as usize)
        .map(value)
        .collect()
}

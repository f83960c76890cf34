//! What a target and an oldest runtime mean for the other options.

use super::Options;
use crate::conform::Floats;
use crate::error::{error, listed};
use crate::kernels::{Device, Platform, Release, Target};
use crate::optimize::Rounding;
use crate::quantize::{Quantize, Settings};
use crate::schema::Code;
use anyhow::{Result, ensure};

/// The first version of FULLY_CONNECTED that promises a scale for each channel.
const PER_CHANNEL_DENSE: u32 = 12;

pub fn platform_of(options: &Options) -> Result<Platform> {
    Ok(Platform {
        device: options.target.map(Target::device),
        release: options
            .min_runtime
            .as_deref()
            .map(Release::parse)
            .transpose()?,
        has_custom_ops: options.allow_custom_ops,
        awaits_integers: false,
    })
}

/// The settings with which the quantizer gives what the platform runs.
pub fn quantization_for(options: &Options, platform: &Platform) -> Result<Settings> {
    if let Some(device) = platform.device
        && let Some(mode) = options.quantize
    {
        let taken = Quantize::ALL
            .iter()
            .filter(|&&own| takes(device, own))
            .map(|own| own.name());
        ensure!(
            takes(device, mode),
            error!(
                InvalidOptions,
                "{platform} has no kernels for this --quantize mode\nit takes {}",
                listed(taken)
            )
        );
    }
    let asks_for_one_scale = options.per_tensor || options.per_tensor_dense;
    ensure!(
        options.block_size.is_none() || !asks_for_one_scale,
        error!(
            InvalidOptions,
            "--block-size cannot go with one scale per tensor"
        )
    );

    Ok(Settings {
        mode: options.quantize,
        per_tensor: options.per_tensor,
        per_tensor_dense: options.per_tensor_dense
            || !has_per_channel_dense(platform, options.quantize),
        block_size: options.block_size,
        input_ranges: options.input_ranges.clone(),
        default_range: options.default_range,
        input_type: options.input_type,
        output_type: options.output_type,
        min_snr_db: options.min_snr_db,
        keep_float: options.keep_float.clone(),
        feedback: options.feedback.clone(),
        integer_only: options.integer_only
            || (options.quantize.is_some() && !platform.has_floats()),
    })
}

fn takes(device: &Device, mode: Quantize) -> bool {
    match mode {
        Quantize::Float16 | Quantize::Dynamic => device.has_compressed_weights,
        Quantize::Int4 => false,
        Quantize::Int8 => true,
        Quantize::Int16x8 => device.has_int16,
    }
}

fn has_per_channel_dense(platform: &Platform, mode: Option<Quantize>) -> bool {
    match mode {
        // No device has the hybrid kernel for a scale per channel, and not every build has the integer one.
        Some(_) if platform.device.is_some() => false,
        Some(Quantize::Int16x8) => !platform.release.is_some_and(Release::is_old),
        _ => platform.has_version(Code::FullyConnected, PER_CHANNEL_DENSE),
    }
}

/// What the optimizer has to allow for.
pub fn rounding(settings: &Settings) -> Rounding {
    match settings.mode {
        None => Rounding::None,
        // With int8 results, a small channel loses as much in the result as in weights that share a scale.
        Some(Quantize::Float16 | Quantize::Int8) => Rounding::PerChannel,
        Some(_) if settings.per_tensor => Rounding::PerTensor,
        Some(_) if settings.per_tensor_dense => Rounding::PerTensorDense,
        Some(_) => Rounding::PerChannel,
    }
}

pub fn floats_before_quantizing(settings: &Settings) -> Floats {
    match settings.mode {
        _ if settings.integer_only => Floats::MustBeQuantized,
        Some(Quantize::Int8 | Quantize::Int16x8) => Floats::MayBeQuantized,
        _ => Floats::Stay,
    }
}

pub fn floats_after_quantizing(settings: &Settings) -> Floats {
    if settings.integer_only {
        Floats::Forbidden
    } else {
        Floats::Allowed
    }
}

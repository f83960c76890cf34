//! What a target and an oldest runtime mean for the other options.

use super::{Options, Recipe};
use crate::conform::Floats;
use crate::error::{error, listed};
use crate::kernels::{Platform, Release, Target};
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
    let recipe = options.recipe.as_ref().map(Recipe::read).transpose()?;
    let mode = options
        .quantize
        .or(recipe.as_ref().and_then(|own| own.quantize?.0));
    let recipe_blocks = recipe.as_ref().and_then(|own| own.block_size);
    let block_size = options
        .block_size
        .or(recipe_blocks.filter(|_| mode == Some(Quantize::Int4)));
    if let Some(mode) = mode {
        let taken = Quantize::ALL.iter().filter(|own| own.runs_on(platform));
        ensure!(
            mode.runs_on(platform),
            error!(
                InvalidOptions,
                "{platform} has no kernels for this --quantize mode\nit takes {}",
                listed(taken.map(|own| own.name()))
            )
        );
    }
    ensure!(
        !options.sparse || platform.device.is_none() && platform.has_version(Code::Densify, 1),
        error!(
            InvalidOptions,
            "{platform} does not read sparse weights\ndrop --sparse"
        )
    );
    let asks_for_one_scale = options.per_tensor || options.per_tensor_dense;
    ensure!(
        block_size.is_none() || !asks_for_one_scale,
        error!(
            InvalidOptions,
            "--block-size cannot go with one scale per tensor"
        )
    );

    Ok(Settings {
        mode,
        per_tensor: options.per_tensor,
        per_tensor_dense: options.per_tensor_dense || !has_per_channel_dense(platform, mode),
        block_size,
        input_ranges: options.input_ranges.clone(),
        default_range: options.default_range,
        input_type: options.input_type,
        output_type: options.output_type,
        min_snr_db: options.min_snr_db,
        min_agreement: options.min_agreement,
        max_size: options.max_size,
        effort: options.effort,
        rules: recipe.map(|own| own.rules).unwrap_or_default(),
        keeps_samples: options.extras.samples,
        keeps_recipe: options.extras.recipe,
        ranks_layers: options.extras.layer_effects,
        keep_float: options.keep_float.clone(),
        feedback: options.feedback.clone(),
        integer_only: options.integer_only || (mode.is_some() && !platform.has_floats()),
    })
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
        Some(Quantize::Float16 | Quantize::Int8 | Quantize::Int8x4) => Rounding::PerChannel,
        Some(_) if settings.per_tensor => Rounding::PerTensor,
        Some(_) if settings.per_tensor_dense => Rounding::PerTensorDense,
        Some(_) => Rounding::PerChannel,
    }
}

pub fn floats_before_quantizing(settings: &Settings) -> Floats {
    match settings.mode {
        _ if settings.integer_only => Floats::MustBeQuantized,
        Some(mode) if mode.activations().is_some() => Floats::MayBeQuantized,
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

//! What a target and an oldest runtime mean for the other options.

use crate::api::Options;
use crate::conform::Floats;
use crate::error::{error, listed};
use crate::optimize::Rounding;
use crate::schema::Code;
use crate::target::{Platform, Release};
use crate::{Quantize, Target};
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

/// The options that make the quantizer give what the platform runs.
pub fn adapted(options: &Options, platform: &Platform) -> Result<Options> {
    let mut options = options.clone();
    options.per_tensor_dense |= match options.quantize {
        Some(Quantize::Int16x8) => platform.release.is_some_and(Release::is_old),
        _ => !platform.has_version(Code::FullyConnected, PER_CHANNEL_DENSE),
    };
    let (Some(device), Some(mode)) = (platform.device, options.quantize) else {
        return Ok(options);
    };
    let modes = [
        (Quantize::Float16, "float16", device.has_compressed_weights),
        (Quantize::Dynamic, "dynamic", device.has_compressed_weights),
        (Quantize::Int8, "int8", true),
        (Quantize::Int16x8, "int16x8", device.has_int16),
    ];
    let taken: Vec<_> = modes.iter().filter(|(.., is_taken)| *is_taken).collect();
    ensure!(
        taken.iter().any(|(own, ..)| *own == mode),
        error!(
            InvalidOptions,
            "{platform} has no kernels for this --quantize mode\nit takes {}",
            listed(taken.iter().map(|(_, name, _)| name))
        )
    );
    // No device has the hybrid kernel for a scale per channel, and not every build has the integer one.
    options.per_tensor_dense = true;
    options.integer_only |= !device.has_floats;
    Ok(options)
}

/// What becomes of float ops, before the quantizer and after it.
pub fn floats(options: &Options) -> (Floats, Floats) {
    match options.quantize {
        _ if options.integer_only => (Floats::MustBeQuantized, Floats::Forbidden),
        Some(Quantize::Int8 | Quantize::Int16x8) => (Floats::MayBeQuantized, Floats::Allowed),
        _ => (Floats::Stay, Floats::Allowed),
    }
}

pub fn check_signatures<'a>(
    keys: impl ExactSizeIterator<Item = &'a Option<String>>,
    platform: &Platform,
) -> Result<()> {
    ensure!(
        keys.len() <= 1 || platform.device.is_none_or(|device| device.has_signatures),
        error!(
            InvalidOptions,
            "{platform} runs only one signature\npick one with --signature: {}",
            listed(keys.flatten())
        )
    );
    Ok(())
}

/// What the optimizer has to allow for.
pub fn rounding(options: &Options) -> Rounding {
    match options.quantize {
        None => Rounding::None,
        // With int8 results, a small channel loses as much in the result as in weights that share a scale.
        Some(Quantize::Float16 | Quantize::Int8) => Rounding::PerChannel,
        Some(_) if options.per_tensor => Rounding::PerTensor,
        Some(_) if options.per_tensor_dense => Rounding::PerTensorDense,
        Some(_) => Rounding::PerChannel,
    }
}

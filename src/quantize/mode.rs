//! The ways to store numbers, and how hard to work at them.

use crate::kernels::{Platform, Target};
use crate::tensor::DType;

/// How to store numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// Weights as float16; computing stays in float32.
    Float16,
    /// Weights as int8; the kernels quantize their inputs as they run.
    Dynamic,
    /// As [`Quantize::Dynamic`], with the weights of dense layers and embeddings as int4. With calibration data, those of
    /// convolutions too.
    Int4,
    /// Weights and activations as int8. It needs calibration data, or a model trained for quantization.
    Int8,
    /// Weights as int8 and activations as int16. It needs calibration data.
    Int16x8,
    /// As [`Quantize::Int8`], with the weights of dense layers and convolutions as int4.
    Int8x4,
}

impl Quantize {
    /// Every mode.
    pub const ALL: &[Quantize] = &[
        Quantize::Float16,
        Quantize::Dynamic,
        Quantize::Int4,
        Quantize::Int8,
        Quantize::Int16x8,
        Quantize::Int8x4,
    ];

    /// The word for it on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Quantize::Float16 => "float16",
            Quantize::Dynamic => "dynamic",
            Quantize::Int4 => "int4",
            Quantize::Int8 => "int8",
            Quantize::Int16x8 => "int16x8",
            Quantize::Int8x4 => "int8x4",
        }
    }

    /// The dtype of the activations, in the modes that make them integers.
    pub(crate) fn activations(self) -> Option<DType> {
        match self {
            Quantize::Int8 | Quantize::Int8x4 => Some(DType::I8),
            Quantize::Int16x8 => Some(DType::I16),
            Quantize::Float16 | Quantize::Dynamic | Quantize::Int4 => None,
        }
    }

    /// Whether the platform's device, if it has one, has kernels for the mode.
    pub(crate) fn runs_on(self, platform: &Platform) -> bool {
        platform.device.is_none_or(|device| match self {
            Quantize::Float16 | Quantize::Dynamic => device.has_compressed_weights,
            Quantize::Int4 => false,
            Quantize::Int8 => true,
            Quantize::Int16x8 => device.has_int16,
            Quantize::Int8x4 => platform.is_for(Target::Micro),
        })
    }

    /// The dtype of the weights, where a kernel takes it.
    pub(crate) fn weights(self) -> DType {
        match self {
            Quantize::Float16 => DType::F16,
            Quantize::Int4 | Quantize::Int8x4 => DType::I4,
            Quantize::Dynamic | Quantize::Int8 | Quantize::Int16x8 => DType::I8,
        }
    }
}

/// How much time the quantizer spends on accuracy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Ranges are the extremes of the samples, and 8-bit weights are rounded to the nearest step.
    Fast,
    /// Ranges and rounding are fitted to as many samples as they gain much from.
    #[default]
    Default,
    /// They are fitted to all the samples that are held, and a search tries more plans.
    Best,
}

impl Effort {
    /// Every effort, from the least.
    pub const ALL: &[Effort] = &[Effort::Fast, Effort::Default, Effort::Best];

    /// The word for it on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Effort::Fast => "fast",
            Effort::Default => "default",
            Effort::Best => "best",
        }
    }

    /// A budget for this effort, from the default one.
    pub(crate) fn scaled(self, budget: usize) -> usize {
        match self {
            Effort::Fast => budget / 2,
            Effort::Default => budget,
            Effort::Best => budget.saturating_mul(4),
        }
    }
}

//! The flags that control quantization.

use super::values::{parse_named_range, parse_normalization, parse_range, parse_share, parse_size};
use crate::{Calibration, DType, Effort, Normalization, Options, Quantize, Recipe};
use clap::{ArgGroup, ValueEnum};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(next_help_heading = "Quantization", group = ArgGroup::new("mode").args(["quantize", "recipe"]).multiple(true))]
pub struct QuantizationFlags {
    /// Store numbers in fewer bits
    #[arg(long, value_name = "MODE")]
    quantize: Option<Mode>,
    /// Samples of real input: an .npz or .npy file, or a folder of them or of JPEG, PNG or WAV files
    #[arg(long, value_name = "DATA")]
    calibration: Option<PathBuf>,
    /// For image and sound files: the model gets (value - MEAN) / STD. Either may be a list, with a number per channel
    #[arg(long, value_name = "MEAN/STD", value_parser = parse_normalization, allow_hyphen_values = true)]
    normalize: Option<Normalization>,
    /// The type in which the app gives float inputs [default: float32]
    #[arg(long, value_name = "TYPE")]
    input_type: Option<PortType>,
    /// The type in which the app gets float outputs [default: float32]
    #[arg(long, value_name = "TYPE")]
    output_type: Option<PortType>,
    /// One scale for each weight tensor, not one per channel, for older targets
    #[arg(long, requires = "mode")]
    per_tensor: bool,
    /// The same for dense layers only
    #[arg(long, requires = "mode")]
    per_tensor_dense: bool,
    /// For int4: one scale for each run of this many weights, a multiple of 32, not one per channel
    #[arg(long, value_name = "N", requires = "mode")]
    block_size: Option<usize>,
    /// The real values that an input spans, in place of measured ones. Repeatable
    #[arg(long, value_name = "NAME=LOW,HIGH", value_parser = parse_named_range, allow_hyphen_values = true)]
    input_range: Vec<(String, [f32; 2])>,
    /// The range of tensors that neither calibration nor training gives one; for trials only
    #[arg(long, value_name = "LOW,HIGH", value_parser = parse_range, allow_hyphen_values = true)]
    default_range: Option<[f32; 2]>,
    /// Make the smallest file in which every output has this ratio [default: repair or refuse a collapse]
    #[arg(long, value_name = "DB", allow_hyphen_values = true)]
    min_snr: Option<f64>,
    /// The same for the share of top classes that agree with the float model's, or the cosine of embeddings: 0.99 or 99%
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    min_agreement: Option<f64>,
    /// Make the most accurate file of at most this size, such as 250000, 250kB or 2MiB
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    max_size: Option<u64>,
    /// How much time to spend on accuracy
    #[arg(long, value_name = "LEVEL", value_enum, default_value_t = Level::Default)]
    effort: Level,
    /// Give ops the precisions in this JSON file
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// Write the precisions that the ops have got, for --recipe
    #[arg(long, value_name = "FILE", requires = "mode")]
    pub save_recipe: Option<PathBuf>,
    /// Store pruned weights without their zeros
    #[arg(long)]
    sparse: bool,
    /// Keep ops in float by op name, or by part of a node's name with * for anything. Repeatable
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', requires = "mode")]
    keep_float: Vec<String>,
    /// Fail where an op has no integer kernel, and never fall back to float
    #[arg(long, conflicts_with = "keep_float")]
    integer_only: bool,
    /// Write a page that ranks the layers by the effect of their error on the outputs
    #[arg(long, value_name = "FILE", requires = "mode")]
    pub html: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Half the size; no data needed
    #[value(alias = "fp16")]
    Float16,
    /// A quarter of the size; no data needed
    Dynamic,
    /// As dynamic, with most weights in four bits
    Int4,
    /// All integer; needs --calibration
    Int8,
    /// All integer with finer activations; needs --calibration
    Int16x8,
    /// As int8, with most weights in four bits; needs --calibration
    Int8x4,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    /// Ranges from the extremes, and 8-bit weights to the nearest step
    Fast,
    /// Fit ranges and rounding to the samples
    Default,
    /// Use more samples, and search longer
    Best,
}

#[derive(Clone, Copy, ValueEnum)]
enum PortType {
    Float32,
    Int8,
    Uint8,
    Int16,
}

impl From<Mode> for Quantize {
    fn from(mode: Mode) -> Quantize {
        match mode {
            Mode::Float16 => Quantize::Float16,
            Mode::Dynamic => Quantize::Dynamic,
            Mode::Int4 => Quantize::Int4,
            Mode::Int8 => Quantize::Int8,
            Mode::Int16x8 => Quantize::Int16x8,
            Mode::Int8x4 => Quantize::Int8x4,
        }
    }
}

impl From<Level> for Effort {
    fn from(level: Level) -> Effort {
        match level {
            Level::Fast => Effort::Fast,
            Level::Default => Effort::Default,
            Level::Best => Effort::Best,
        }
    }
}

impl From<PortType> for DType {
    fn from(port: PortType) -> DType {
        match port {
            PortType::Float32 => DType::F32,
            PortType::Int8 => DType::I8,
            PortType::Uint8 => DType::U8,
            PortType::Int16 => DType::I16,
        }
    }
}

impl QuantizationFlags {
    pub fn apply(&self, options: &mut Options) {
        options.quantize = self.quantize.map(Quantize::from);
        options.calibration = self.calibration.as_ref().map(Calibration::from_path);
        options.input_type = self.input_type.map(DType::from);
        options.output_type = self.output_type.map(DType::from);
        options.per_tensor = self.per_tensor;
        options.per_tensor_dense = self.per_tensor_dense;
        options.block_size = self.block_size;
        options.input_ranges = self.input_range.clone();
        options.default_range = self.default_range;
        options.min_snr_db = self.min_snr;
        options.min_agreement = self.min_agreement;
        options.max_size = self.max_size;
        options.effort = self.effort.into();
        options.recipe = self.recipe.as_ref().map(Recipe::from_file);
        options.sparse = self.sparse;
        options.normalization = self.normalize.clone();
        options.keep_float = self.keep_float.clone();
        options.integer_only = self.integer_only;
    }
}

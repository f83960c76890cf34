//! The flags that control quantization.

use crate::{Calibration, DType, Options, Quantize};
use clap::ValueEnum;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(next_help_heading = "Quantization")]
pub struct QuantizationFlags {
    /// Store numbers in fewer bits
    #[arg(long, value_name = "MODE")]
    quantize: Option<Mode>,
    /// Samples of real input for int8 and int16x8: an .npz or .npy file, or a folder of them
    #[arg(long, value_name = "FILE.npz")]
    calibration: Option<PathBuf>,
    /// The type in which the app gives float inputs [default: float32]
    #[arg(long, value_name = "TYPE")]
    input_type: Option<PortType>,
    /// The type in which the app gets float outputs [default: float32]
    #[arg(long, value_name = "TYPE")]
    output_type: Option<PortType>,
    /// One scale for each weight tensor, not one per channel, for older targets
    #[arg(long, requires = "quantize")]
    per_tensor: bool,
    /// The same for dense layers only
    #[arg(long, requires = "quantize")]
    per_tensor_dense: bool,
    /// For int4: one scale for each run of this many weights, a multiple of 32, not one per channel
    #[arg(long, value_name = "N", requires = "quantize")]
    block_size: Option<usize>,
    /// The real values that an input spans, in place of measured ones. Repeatable
    #[arg(long, value_name = "NAME=LOW,HIGH", value_parser = parse_named_range, allow_hyphen_values = true)]
    input_range: Vec<(String, [f32; 2])>,
    /// The range of tensors that neither calibration nor training gives one; for trials only
    #[arg(long, value_name = "LOW,HIGH", value_parser = parse_range, allow_hyphen_values = true)]
    default_range: Option<[f32; 2]>,
    /// The ratio that every output must reach, with the fewest ops in float [default: refuse or repair below 16]
    #[arg(long, value_name = "DB", allow_hyphen_values = true)]
    min_snr: Option<f64>,
    /// Keep ops in float by op name, or by part of a node's name with * for anything. Repeatable
    #[arg(
        long,
        value_name = "PATTERN",
        value_delimiter = ',',
        requires = "quantize"
    )]
    keep_float: Vec<String>,
    /// Fail where an op has no integer kernel, and never fall back to float
    #[arg(long, conflicts_with = "keep_float")]
    integer_only: bool,
    /// Write a page that ranks the layers by their quantization error
    #[arg(long, value_name = "FILE", requires = "quantize")]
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
        options.keep_float = self.keep_float.clone();
        options.integer_only = self.integer_only;
    }
}

fn parse_range(text: &str) -> Result<[f32; 2], &'static str> {
    const ADVICE: &str = "write it as LOW,HIGH";
    let number = |text: &str| text.trim().parse().map_err(|_| ADVICE);
    let (low, high) = text.split_once(',').ok_or(ADVICE)?;
    Ok([number(low)?, number(high)?])
}

fn parse_named_range(text: &str) -> Result<(String, [f32; 2]), &'static str> {
    let (name, range) = text.rsplit_once('=').unwrap_or(("", text));
    Ok((name.into(), parse_range(range)?))
}

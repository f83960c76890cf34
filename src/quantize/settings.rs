//! What the user asks of the quantizer.

use super::sites::{is_trained_range, sites};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, nearest};
use crate::ir::{Module, Op};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// The runtime's fast kernels take blocks of a multiple of this many weights.
const BLOCK_MULTIPLE: usize = 32;

/// How to store numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// Weights as float16; computing stays in float32.
    Float16,
    /// Weights as int8; the kernels quantize their inputs as they run.
    Dynamic,
    /// As [`Quantize::Dynamic`], with the weights of dense layers, convolutions and embeddings as int4.
    Int4,
    /// Weights and activations as int8. It needs calibration data, or a model trained for quantization.
    Int8,
    /// Weights as int8 and activations as int16. It needs calibration data.
    Int16x8,
}

impl Quantize {
    /// Every mode.
    pub const ALL: &[Quantize] = &[
        Quantize::Float16,
        Quantize::Dynamic,
        Quantize::Int4,
        Quantize::Int8,
        Quantize::Int16x8,
    ];

    /// The word for it on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Quantize::Float16 => "float16",
            Quantize::Dynamic => "dynamic",
            Quantize::Int4 => "int4",
            Quantize::Int8 => "int8",
            Quantize::Int16x8 => "int16x8",
        }
    }
}

/// The fields are those of `Options`, where they are described.
#[derive(Clone, Default)]
pub struct Settings {
    pub mode: Option<Quantize>,
    pub per_tensor: bool,
    pub per_tensor_dense: bool,
    pub block_size: Option<usize>,
    pub input_ranges: Vec<(String, [f32; 2])>,
    pub default_range: Option<[f32; 2]>,
    pub input_type: Option<DType>,
    pub output_type: Option<DType>,
    pub min_snr_db: Option<f64>,
    pub keep_float: Vec<String>,
    pub integer_only: bool,
    pub feedback: Vec<(String, String)>,
}

impl Settings {
    /// The dtype of the activations, in the modes that make them integers.
    pub(super) fn activations(&self) -> Option<DType> {
        match self.mode? {
            Quantize::Int8 => Some(DType::I8),
            Quantize::Int16x8 => Some(DType::I16),
            _ => None,
        }
    }

    /// An 8-bit input with a given range needs no calibration, even in front of a float model.
    pub(super) fn has_stated_input(&self) -> bool {
        matches!(self.input_type, Some(DType::I8 | DType::U8)) && !self.input_ranges.is_empty()
    }

    /// Trained ranges are part of what a model computes, so they hold even with no mode.
    pub(super) fn would_change(&self, module: &Module) -> bool {
        let is_trained =
            || module.is_quantization_aware || sites(module).any(|site| is_trained_range(site.op));
        self.mode.is_some() || self.has_stated_input() || is_trained()
    }

    pub(super) fn is_per_tensor(&self, op: &Op) -> bool {
        self.per_tensor || (self.per_tensor_dense && op.code == Code::FullyConnected)
    }

    pub(super) fn keeps_float(&self, op: &Op) -> bool {
        self.keep_float.iter().any(|pattern| matches(pattern, op))
    }

    /// A warning for each pattern of ops to keep in float that matches none.
    pub(super) fn unmatched_patterns(&self, module: &Module) -> Vec<Diagnostic> {
        let is_idle = |pattern: &&String| !sites(module).any(|site| matches(pattern, site.op));
        let warning = |pattern: &String| {
            let idle =
                diagnostic!(NoEffect, "--keep-float: no op matches '{pattern}'").about(pattern);
            let paths: Vec<_> = sites(module).map(|site| site.op.origin.path()).collect();
            match nearest(pattern, paths.iter().map(String::as_str)) {
                Some(path) => idle.remedy(format!("did you mean '{path}'?")),
                None => idle,
            }
        };
        self.keep_float
            .iter()
            .filter(is_idle)
            .map(warning)
            .collect()
    }

    pub(super) fn check_consistent(&self, has_samples: bool) -> Result<()> {
        self.check_port_type("--input-type", self.input_type)?;
        self.check_port_type("--output-type", self.output_type)?;
        self.check_block_size()?;
        ensure!(
            self.min_snr_db.is_none_or(|floor| floor < f64::INFINITY),
            error!(
                InvalidOptions,
                "--min-snr must be finite, or -inf to accept any result"
            )
        );

        let integer_flags = [
            ("--calibration", has_samples),
            ("--integer-only", self.integer_only),
            (
                "--input-range",
                !self.input_ranges.is_empty() && !self.has_stated_input(),
            ),
            ("--default-range", self.default_range.is_some()),
            ("--min-snr", self.min_snr_db.is_some()),
        ];
        for (flag, is_set) in integer_flags {
            ensure!(
                !is_set || self.activations().is_some(),
                error!(
                    InvalidOptions,
                    "{flag} applies only to --quantize int8 and int16x8"
                )
            );
        }
        Ok(())
    }

    fn check_port_type(&self, flag: &str, dtype: Option<DType>) -> Result<()> {
        let is_input_of_float_model = flag == "--input-type" && self.activations().is_none();
        let (fits, needed) = match dtype {
            None | Some(DType::F32) => return Ok(()),
            Some(DType::I8 | DType::U8) if is_input_of_float_model => {
                (self.has_stated_input(), "--quantize int8, or --input-range")
            }
            Some(DType::I8 | DType::U8) => (self.mode == Some(Quantize::Int8), "--quantize int8"),
            Some(DType::I16) => (self.mode == Some(Quantize::Int16x8), "--quantize int16x8"),
            Some(_) => (false, "to be float32, int8, uint8 or int16"),
        };
        ensure!(fits, error!(InvalidOptions, "this {flag} needs {needed}"));
        Ok(())
    }

    fn check_block_size(&self) -> Result<()> {
        let Some(size) = self.block_size else {
            return Ok(());
        };
        ensure!(
            self.mode == Some(Quantize::Int4),
            error!(InvalidOptions, "--block-size needs --quantize int4")
        );

        ensure!(
            size > 0 && size.is_multiple_of(BLOCK_MULTIPLE),
            error!(
                InvalidOptions,
                "--block-size must be a multiple of {BLOCK_MULTIPLE}, as the runtime's fast kernels need"
            )
        );
        Ok(())
    }
}

/// A pattern is an op's name, or part of a node's path in which `*` stands for anything.
fn matches(pattern: &str, op: &Op) -> bool {
    if pattern.eq_ignore_ascii_case(&op.name()) {
        return true;
    }
    // A tensor's name is its node's, numbered if that is taken.
    let node = match pattern.rsplit_once(':') {
        Some((node, number)) if number.parse::<u32>().is_ok() => node,
        _ => pattern,
    };

    let path = op.origin.path();
    let mut rest = path.as_str();
    for part in node.split('*') {
        let Some((_, after)) = rest.split_once(part) else {
            return false;
        };
        rest = after;
    }
    true
}

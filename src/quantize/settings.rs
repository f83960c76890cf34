//! What the user asks of the quantizer.

use super::recipe::{Rule, Word, has_in_order};
use super::sites::{is_trained_range, sites};
use super::{Effort, Quantize};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, nearest};
use crate::ir::{Module, Op};
use crate::kernels::Platform;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// The runtime's fast kernels take blocks of a multiple of this many weights.
const BLOCK_MULTIPLE: usize = 32;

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
    pub min_agreement: Option<f64>,
    pub max_size: Option<u64>,
    pub effort: Effort,
    /// Those of the recipe.
    pub rules: Vec<Rule>,
    pub keep_float: Vec<String>,
    pub integer_only: bool,
    pub feedback: Vec<(String, String)>,
    /// Whether the caller wants the recipe, and each layer's effect on the outputs.
    pub keeps_recipe: bool,
    /// Whether to hand out the samples that are held, for a later check.
    pub keeps_samples: bool,
    pub ranks_layers: bool,
}

impl Settings {
    /// The dtype of the activations, in the modes that make them integers.
    pub fn activations(&self) -> Option<DType> {
        self.mode?.activations()
    }

    pub(super) fn has_four_bits(&self) -> bool {
        self.mode.is_some_and(|mode| mode.weights() == DType::I4)
    }

    /// Whether ranges and rounding are to be fitted to the samples. What training has settled is left as it is.
    pub(super) fn tunes(&self, module: &Module) -> bool {
        let is_worth_it = self.effort != Effort::Fast || self.has_four_bits();
        let rounds_to_integers = self.mode.is_some_and(|mode| mode != Quantize::Float16);
        is_worth_it && rounds_to_integers && !is_trained(module)
    }

    /// An 8-bit input with a given range needs no calibration, even in front of a float model.
    pub(super) fn has_stated_input(&self) -> bool {
        matches!(self.input_type, Some(DType::I8 | DType::U8)) && !self.input_ranges.is_empty()
    }

    /// Trained ranges are part of what a model computes, so they hold even with no mode.
    pub(super) fn would_change(&self, module: &Module) -> bool {
        let was_narrow = module.graphs.iter().any(|graph| graph.has_widened_weights);
        self.mode.is_some() || self.has_stated_input() || is_trained(module) || was_narrow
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

    pub(super) fn check_consistent(&self, has_samples: bool, platform: &Platform) -> Result<()> {
        self.check_rules(platform)?;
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

        ensure!(
            self.min_agreement
                .is_none_or(|floor| (0.0..=1.0).contains(&floor)),
            error!(InvalidOptions, "--min-agreement must be from 0 to 100%")
        );

        let has_unused_range = !self.input_ranges.is_empty() && !self.has_stated_input();
        let integer_flags = [
            ("--integer-only", self.integer_only),
            ("--input-range", has_unused_range),
            ("--default-range", self.default_range.is_some()),
        ];
        let is_integer = self.activations().is_some();
        check_needed(
            &integer_flags,
            is_integer,
            "applies only to --quantize int8 and int16x8",
        )?;

        let floors = [
            ("--min-snr", self.min_snr_db.is_some_and(f64::is_finite)),
            ("--min-agreement", self.min_agreement.is_some()),
        ];
        check_needed(&floors, has_samples, "needs --calibration")?;
        check_needed(
            &[("--calibration", has_samples)],
            self.mode.is_some(),
            "needs --quantize",
        )
    }

    fn check_rules(&self, platform: &Platform) -> Result<()> {
        for (position, rule) in self.rules.iter().enumerate() {
            let Word(precision) = rule.precision;
            let is_integer = precision.is_some_and(|mode| mode.activations().is_some());
            let problem = match precision {
                _ if self.mode.is_none() => "needs a mode for the model\ngive --quantize".into(),
                _ if is_integer && self.activations().is_none() => {
                    "needs an integer mode for the model\nuse --quantize int8 or int16x8".into()
                }
                _ if self.integer_only && !is_integer => {
                    "computes in float, which --integer-only and --target edgetpu rule out".into()
                }
                Some(mode) if !mode.runs_on(platform) => format!("has no kernels on {platform}"),
                _ => continue,
            };
            let name = <&str>::from(rule.precision);
            let number = position + 1;
            return Err(error!(
                InvalidOptions,
                "--recipe: {name}, in rule {number}, {problem}"
            ));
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
            Some(DType::I8 | DType::U8) => {
                (self.activations() == Some(DType::I8), "--quantize int8")
            }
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

fn is_trained(module: &Module) -> bool {
    module.is_quantization_aware || sites(module).any(|site| is_trained_range(site.op))
}

/// `flags` has each flag's name, and whether it is set.
fn check_needed(flags: &[(&str, bool)], is_met: bool, need: &str) -> Result<()> {
    match flags.iter().find(|&&(_, is_set)| is_set && !is_met) {
        Some((flag, _)) => Err(error!(InvalidOptions, "{flag} {need}")),
        None => Ok(()),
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

    has_in_order(&op.origin.path(), node)
}

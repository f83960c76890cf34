//! Stores weights, and perhaps activations, in fewer bits. It works on the graph that will really run, and pins every
//! op that it changes.

mod accuracy;
mod balance;
mod calibrate;
mod integer;
mod kernels;
mod masks;
mod parameters;
mod repair;
mod samples;
mod substitute;
mod tables;
mod weight_only;
mod weights;
mod whole_numbers;

use crate::data::Batches;
use crate::error::{error, suggestion, unsupported};
use crate::eval::Noise;
use crate::ir::{Graph, Module, Op, OpId};
use crate::schema::Code;
use crate::tensor::DType;
use accuracy::Judge;
use anyhow::{Result, ensure};
use calibrate::Ranges;
use integer::Plan;
use rustc_hash::FxHashSet;

/// Below this a model has collapsed. A healthy MobileNet reaches about 20 dB.
const COLLAPSE_DB: f64 = 16.0;
/// What a collapsed model is brought back to.
const REPAIRED_DB: f64 = 28.0;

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

pub struct Settings<'a> {
    pub mode: Option<Quantize>,
    pub per_tensor: bool,
    pub per_tensor_dense: bool,
    pub block_size: Option<usize>,
    pub input_ranges: &'a [(String, [f32; 2])],
    pub default_range: Option<[f32; 2]>,
    pub input_type: Option<DType>,
    pub output_type: Option<DType>,
    pub min_snr_db: Option<f64>,
    pub keep_float: &'a [String],
    pub integer_only: bool,
    /// A name for messages, and the samples.
    pub calibration: Option<(String, Batches<'a>)>,
    /// Hears the number of samples calibrated so far, and the number that is expected in all.
    pub progress: &'a (dyn Fn(usize, Option<usize>) + Sync),
}

/// How a calibrated model compares with the float one, on the first few samples.
#[derive(Default)]
pub struct Measurement {
    pub outputs: Vec<(String, Noise)>,
    pub layers: Vec<(String, Noise)>,
    /// The ops that stay in float to restore accuracy.
    pub kept_float: Vec<String>,
    /// How many were calibrated on.
    pub samples: usize,
}

/// An op of a module.
type Place = (usize, OpId);

fn places(module: &Module) -> impl Iterator<Item = (Place, &Graph, &Op)> {
    module.graphs.iter().enumerate().flat_map(|(index, graph)| {
        graph
            .op_ids()
            .map(move |id| ((index, id), graph, &**graph.op(id)))
    })
}

fn label(op: &Op) -> String {
    format!("{} '{}'", op.name(), op.origin.path())
}

pub fn quantize(
    module: &mut Module,
    mut settings: Settings,
    warnings: &mut Vec<String>,
) -> Result<Option<Measurement>> {
    settings.check()?;
    for pattern in settings
        .keep_float
        .iter()
        .filter(|pattern| !places(module).any(|(.., op)| matches(pattern, op)))
    {
        let paths: Vec<_> = places(module).map(|(.., op)| op.origin.path()).collect();
        let hint = suggestion(pattern, paths.iter().map(String::as_str)).replace('\n', "; ");
        warnings.push(format!("--keep-float: no op matches '{pattern}'{hint}"));
    }
    if settings.mode.is_some_and(|mode| mode != Quantize::Float16) {
        module.graphs.iter_mut().for_each(weight_only::widen_halves);
    }
    if settings.mode.is_some() {
        module.graphs.iter_mut().for_each(kernels::open_float_lstms);
    }
    if settings.mode.is_some()
        && places(module).any(|(_, graph, op)| kernels::reads_quantized(graph, op))
    {
        warnings
            .push("the model is already quantized, so only its float ops change; start from the float model".into());
    }
    let measurement = match settings.activations() {
        Some(dtype) => to_integers(module, dtype, &mut settings, warnings)?,
        None => None,
    };
    if settings.activations().is_none() {
        // Trained ranges are part of what the model computes, so they hold in every mode. So does an integer input.
        let trained: FxHashSet<_> = places(module)
            .filter(|(.., op)| kernels::is_trained_range(op))
            .map(|(place, ..)| place)
            .collect();
        if !trained.is_empty() || settings.has_stated_input() {
            let mut ranges = Ranges::of(module);
            ranges.state(module, settings.input_ranges)?;
            *module = Plan::new(module, &ranges, DType::I8, &settings)
                .build(&trained, true)?
                .module;
        }
    }
    if settings.mode.is_some() || module.is_quantization_aware {
        weight_only::compress(module, &settings, warnings)?;
    }
    Ok(measurement)
}

impl Settings<'_> {
    fn activations(&self) -> Option<DType> {
        match self.mode? {
            Quantize::Int8 => Some(DType::I8),
            Quantize::Int16x8 => Some(DType::I16),
            _ => None,
        }
    }

    /// An 8-bit input with a given range needs no calibration, even in front of a float model.
    fn has_stated_input(&self) -> bool {
        matches!(self.input_type, Some(DType::I8 | DType::U8)) && !self.input_ranges.is_empty()
    }

    fn is_per_tensor(&self, op: &Op) -> bool {
        self.per_tensor || (self.per_tensor_dense && op.code == Code::FullyConnected)
    }

    fn keeps_float(&self, op: &Op) -> bool {
        self.keep_float.iter().any(|pattern| matches(pattern, op))
    }

    fn check(&self) -> Result<()> {
        for (flag, dtype) in [
            ("--input-type", self.input_type),
            ("--output-type", self.output_type),
        ] {
            let (fits, needed) = match dtype {
                None | Some(DType::F32) => continue,
                Some(DType::I8 | DType::U8)
                    if flag == "--input-type" && self.activations().is_none() =>
                {
                    (self.has_stated_input(), "--quantize int8, or --input-range")
                }
                Some(DType::I8 | DType::U8) => {
                    (self.mode == Some(Quantize::Int8), "--quantize int8")
                }
                Some(DType::I16) => (self.mode == Some(Quantize::Int16x8), "--quantize int16x8"),
                Some(_) => (false, "to be float32, int8, uint8 or int16"),
            };
            ensure!(fits, error!(InvalidOptions, "this {flag} needs {needed}"));
        }
        if let Some(size) = self.block_size {
            ensure!(
                self.mode == Some(Quantize::Int4),
                error!(InvalidOptions, "--block-size needs --quantize int4")
            );
            ensure!(
                !self.per_tensor && !self.per_tensor_dense,
                error!(
                    InvalidOptions,
                    "--block-size cannot go with one scale per tensor"
                )
            );
            ensure!(
                size > 0 && size.is_multiple_of(32),
                error!(
                    InvalidOptions,
                    "--block-size must be a multiple of 32, as the runtime's fast kernels need"
                )
            );
        }
        ensure!(
            self.min_snr_db.is_none_or(|floor| floor < f64::INFINITY),
            error!(
                InvalidOptions,
                "--min-snr must be finite, or -inf to accept any result"
            )
        );
        let integer_flags = [
            ("--calibration", self.calibration.is_some()),
            ("--integer-only", self.integer_only),
            (
                "--input-range",
                !self.input_ranges.is_empty() && !self.has_stated_input(),
            ),
            ("--default-range", self.default_range.is_some()),
            ("--min-snr", self.min_snr_db.is_some()),
        ];
        let stray = integer_flags
            .iter()
            .find(|(_, is_set)| *is_set && self.activations().is_none());
        stray.map_or(Ok(()), |(flag, _)| {
            Err(error!(
                InvalidOptions,
                "{flag} applies only to --quantize int8 and int16x8"
            ))
        })
    }
}

/// A pattern is an op's name, or part of a node's path in which `*` stands for anything.
fn matches(pattern: &str, op: &Op) -> bool {
    let path = op.origin.path();
    // A tensor's name is its node's, numbered if that is taken.
    let node = pattern
        .rsplit_once(':')
        .filter(|(_, number)| number.parse::<u32>().is_ok())
        .map_or(pattern, |parts| parts.0);
    pattern.eq_ignore_ascii_case(&op.name())
        || node
            .split('*')
            .try_fold(path.as_str(), |rest, part| Some(rest.split_once(part)?.1))
            .is_some()
}

fn to_integers(
    module: &mut Module,
    dtype: DType,
    settings: &mut Settings,
    warnings: &mut Vec<String>,
) -> Result<Option<Measurement>> {
    let exact = whole_numbers::exact_values(module);
    for (index, graph) in module.graphs.iter_mut().enumerate() {
        substitute::substitute(graph, dtype, settings, |value| {
            exact.contains(&(index, value))
        })?;
    }
    let mut ranges = Ranges::of(module);
    let (samples, count) = match settings.calibration.take() {
        Some((name, batches)) => {
            calibrate::measure(module, batches, settings.progress, &mut ranges)
                .map_err(|error| error.context(format!("calibration data {name}")))?
        }
        None if (module.is_quantization_aware && dtype == DType::I8)
            || settings.default_range.is_some() =>
        {
            (Vec::new(), 0)
        }
        None => {
            return Err(error!(
                InvalidOptions,
                "integer quantization needs samples of real input\ngive them with `tf2lite convert --calibration FILE.npz`, or use --quantize dynamic{}",
                if settings.has_stated_input() {
                    "\nfor a trial, --default-range guesses, as --default_ranges_min and _max do"
                } else {
                    ""
                }
            ));
        }
    };
    masks::narrow(module, &mut ranges, dtype);
    ranges.state(module, settings.input_ranges)?;
    ranges.check_for_blank_inputs(module)?;
    ranges.fill_in(module);
    if let Some(default) = settings.default_range {
        ranges.assume(module, default)?;
        warnings.push(
            "tensors without a measured or trained range get --default-range, which is a guess: check the accuracy"
                .into(),
        );
    }
    let plan = Plan::new(module, &ranges, dtype, settings);
    let (candidates, others): (Vec<_>, Vec<_>) = places(module)
        .filter(|(_, graph, op)| {
            kernels::touches_floats(graph, op) && kernels::sets_state(graph, op).is_none()
        })
        .partition(|(place, _, op)| {
            plan.can_quantize(*place)
                && (kernels::is_trained_range(op) || !settings.keeps_float(op))
        });
    let unquantized: Vec<_> = others
        .iter()
        .chain(
            candidates
                .iter()
                .filter(|(place, ..)| plan.passes_floats(*place)),
        )
        .filter(|(_, graph, op)| {
            !settings.keeps_float(op)
                && !matches!(op.code, Code::Custom | Code::Dequantize)
                && !plan.needs_scale_per_row(graph, op)
        })
        .map(|(.., op)| label(op))
        .collect();
    if settings.integer_only && !unquantized.is_empty() {
        unsupported!(
            "these ops have no {dtype} kernel for their operands, or no range: {}\ndrop --integer-only to run them in float",
            unquoted(&unquantized)
        );
    }
    warnings.extend((!unquantized.is_empty()).then(|| {
        format!(
            "these ops stay in float, having no {dtype} kernel for their operands, or no range: {}",
            unquoted(&unquantized)
        )
    }));

    let mut chosen: FxHashSet<_> = candidates.iter().map(|(place, ..)| *place).collect();
    let mut measurement = None;
    if !samples.is_empty() {
        let judge = Judge::new(module, samples)?;
        let mut found = judge.measure(&plan.build(&chosen, true)?)?;
        let (alarm, goal) = settings
            .min_snr_db
            .map_or((COLLAPSE_DB, REPAIRED_DB), |goal| (goal, goal));
        if found.worst_db() < alarm && !settings.integer_only {
            let movable: Vec<_> = candidates
                .iter()
                .filter(|(.., op)| !kernels::is_trained_range(op))
                .map(|(place, ..)| *place)
                .collect();
            let (before, floats) = (
                found.worst_db(),
                repair::ops_to_keep_float(&movable, &chosen, goal, |chosen| {
                    judge.worst_db(&plan.build(chosen, false)?)
                })?,
            );
            chosen = &chosen - &floats.iter().copied().collect();
            found = judge.measure(&plan.build(&chosen, true)?)?;
            found.kept_float = floats
                .iter()
                .map(|&(graph, id)| label(module.graphs[graph].op(id)))
                .collect();
            warnings.extend((!floats.is_empty()).then(|| {
                format!(
                    "fully quantized, the worst output had {before:.1} dB, so these ops stay in float: {}",
                    unquoted(&found.kept_float)
                )
            }));
        }
        if found.worst_db() < alarm {
            return Err(shortfall(&found, settings));
        }
        measurement = Some(Measurement {
            samples: count,
            ..found
        });
    }
    *module = plan.build(&chosen, true)?.module;
    Ok(measurement)
}

fn shortfall(found: &Measurement, settings: &Settings) -> anyhow::Error {
    let worst_db = found.worst_db();
    let worst = found
        .outputs
        .iter()
        .find(|(_, noise)| noise.snr_db() == worst_db);
    let name = worst.map_or("", |(name, _)| name);
    let verdict = match settings.min_snr_db {
        Some(floor) => format!("the model does not reach --min-snr {floor}"),
        None => "quantized, the model collapses".into(),
    };

    let mut remedies = Vec::new();
    if settings.integer_only {
        remedies.push(
            "allow float ops, which --integer-only and --target edgetpu rule out".to_string(),
        );
    }
    if [settings.input_type, settings.output_type]
        .iter()
        .flatten()
        .any(|dtype| dtype.is_integer())
    {
        remedies.push("leave the inputs and outputs float".into());
    }
    if settings.mode == Some(Quantize::Int8) {
        remedies.push("use --quantize int16x8".into());
    }
    remedies.push(format!(
        "accept the loss with --min-snr {}",
        worst_db.floor()
    ));
    error!(
        Unsupported,
        "{verdict}: output '{name}' has {worst_db:.1} dB against the float model\n{}",
        remedies.join(", or ")
    )
}

/// The first few labels, which have quotes of their own.
fn unquoted(labels: &[String]) -> String {
    const SHOWN: usize = 8;
    match labels.split_at(labels.len().min(SHOWN)) {
        (shown, []) => shown.join(", "),
        (shown, rest) => format!("{} and {} more", shown.join(", "), rest.len()),
    }
}

impl Measurement {
    fn worst_db(&self) -> f64 {
        self.outputs
            .iter()
            .map(|(_, noise)| noise.snr_db())
            .fold(f64::INFINITY, f64::min)
    }
}

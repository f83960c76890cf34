//! Convolutions, dense layers and matrix products: a sum of products, a bias, and a multiplier for each channel.

use super::Call;
use super::format::Output;
use super::multiplier::Multiplier;
use super::products::{Factor, Sums};
use crate::eval::Runtime;
use crate::ops::{self, LayerRoles, Roles};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, FUSED_ACTIVATION_FUNCTION};
use crate::tensor::{DType, Element, Quantization, Tensor, vectorized};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

/// About this many results are finished as one task.
const TASK_LEN: usize = 4096;

/// How a kernel takes its sums to the result's scale, channel by channel.
enum Rescaling {
    /// The sums wrap around at 32 bits.
    Narrow(Vec<Multiplier>),
    Wide(Vec<Multiplier>),
    /// LiteRT's dense kernel multiplies in float64.
    Float {
        factors: Vec<f64>,
        is_wide: bool,
    },
}

pub fn layer(call: &Call) -> Result<Tensor> {
    let roles = Roles::of(call.op)
        .as_layer()
        .context("the op is no layer")?;
    let shape = call.result_shape()?;
    let channels = shape[shape.len() - 1];
    let weights = call.tensor(roles.weights)?;
    let quantization = call.graph.quantization(call.op.inputs[roles.weights]);
    let quantization = quantization.context("its weights must be quantized")?;
    ensure!(
        weights.dtype().is_integer()
            && weights.dtype().size() <= 2
            && [1, channels].contains(&quantization.scales.len()),
        "its weights must have up to 16 bits, and one scale or one for each channel"
    );

    let input = call.stored(roles.input)?;
    let first = Factor {
        stored: &input.tensor,
        zero_point: input.format.zero_point,
    };
    let second = Factor {
        stored: weights,
        zero_point: zero_point(quantization, weights.dtype()),
    };
    let sums = sums(
        call,
        [roles.input, roles.weights],
        [first, second],
        weights.len() / channels.max(1),
    )?;

    let biases = match call.optional(roles.bias) {
        Some(bias) => bias.values::<i64>().into_owned(),
        None => vec![0; channels],
    };
    let rescaling = layer_rescaling(call, roles, quantization, channels)?;
    Ok(finish(&sums, &biases, &rescaling, call.output()?))
}

/// Kernels read the zero point of weights only if they have one scale.
fn zero_point(quantization: &Quantization, dtype: DType) -> i32 {
    let (lowest, highest) = dtype.limits();
    match quantization.zero_points[..] {
        [only] => only.clamp(lowest, highest) as i32,
        _ => 0,
    }
}

fn layer_rescaling(
    call: &Call,
    roles: LayerRoles,
    weights: &Quantization,
    channels: usize,
) -> Result<Rescaling> {
    let input = call.stored(roles.input)?.format;
    let result_scale = f64::from(call.output()?.format.scale);
    let is_dense = call.op.code == Code::FullyConnected;
    let is_litert_dense = is_dense && call.runtime == Runtime::LiteRt;

    // The oldest kernels round the product of the two scales to float32.
    let rounds_product = !is_dense && !weights.is_per_channel() && input.dtype == DType::U8;
    let factor = |&scale: &f32| {
        let product = f64::from(input.scale) * f64::from(scale);
        if rounds_product {
            f64::from(product as f32) / result_scale
        } else {
            product / result_scale
        }
    };
    let factors: Vec<_> = weights
        .scales
        .iter()
        .map(factor)
        .cycle()
        .take(channels)
        .collect();

    // With no bias to tell it, the dense kernel that apps get from LiteRT sums int16 in 32 bits.
    let is_wide = match call.optional(roles.bias) {
        Some(bias) => bias.dtype() == DType::I64,
        None => input.dtype == DType::I16 && !is_litert_dense,
    };
    if is_litert_dense {
        return Ok(Rescaling::Float { factors, is_wide });
    }
    let multipliers = factors.into_iter().map(Multiplier::new).collect();
    Ok(if is_wide {
        Rescaling::Wide(multipliers)
    } else {
        Rescaling::Narrow(multipliers)
    })
}

pub fn batch_matmul(call: &Call) -> Result<Tensor> {
    let shape = call.result_shape()?;
    let columns = shape[shape.len() - 1];
    let left = call.stored(0)?;
    let right = call.stored(1)?;
    let output = call.output()?;

    let inner_axis = left.tensor.rank() - if call.op.attrs.get(ADJ_X) { 2 } else { 1 };
    let factors = [&left, &right].map(|own| Factor {
        stored: &own.tensor,
        zero_point: own.format.zero_point,
    });
    let sums = sums(call, [0, 1], factors, left.shape()[inner_axis])?;

    let product_scale = f64::from(left.format.scale * right.format.scale);
    let multipliers =
        vec![Multiplier::new(product_scale / f64::from(output.format.scale)); columns];
    let rescaling = match left.format.dtype {
        DType::I16 => Rescaling::Wide(multipliers),
        _ => Rescaling::Narrow(multipliers),
    };
    Ok(finish(&sums, &vec![0; columns], &rescaling, output))
}

/// The op without its bias and its activation, on factors that are the operands at `positions`.
fn sums(
    call: &Call,
    positions: [usize; 2],
    [first, second]: [Factor; 2],
    terms: usize,
) -> Result<Sums> {
    let attrs = call.op.attrs.clone().without(FUSED_ACTIVATION_FUNCTION);
    let mut others = call.operands.to_vec();
    for bias in others
        .iter_mut()
        .skip(Roles::of(call.op).biases.start)
        .take(Roles::of(call.op).biases.len())
        .flatten()
    {
        *bias = Tensor::zeros(DType::F32, bias.shape());
    }

    Sums::new(&first, &second, terms, |x, y| {
        let mut operands = others.clone();
        operands[positions[0]] = Some(x);
        operands[positions[1]] = Some(y);
        Ok(ops::evaluate(call.op.code, &attrs, &operands)?.remove(0))
    })
}

fn finish(sums: &Sums, biases: &[i64], rescaling: &Rescaling, output: Output) -> Tensor {
    let finisher = Finisher {
        sums,
        biases,
        rescaling,
        output,
    };
    match output.format.dtype {
        DType::I8 => finisher.run(|stored| stored as i8),
        DType::U8 => finisher.run(|stored| stored as u8),
        _ => finisher.run(|stored| stored as i16),
    }
}

/// Takes the sums to their stored form, a few rows at a time, so that nothing wider leaves the cache.
struct Finisher<'a> {
    sums: &'a Sums,
    biases: &'a [i64],
    rescaling: &'a Rescaling,
    output: Output,
}

impl Finisher<'_> {
    fn run<T: Element + Default + Send>(&self, narrowed: impl Fn(i32) -> T + Sync) -> Tensor {
        let channels = self.biases.len().max(1);
        let task_len = TASK_LEN.next_multiple_of(channels);
        let mut results = vec![T::default(); self.sums.shape().iter().product()];

        let tasks = results.par_chunks_mut(task_len).enumerate();
        tasks.for_each(|(task, results)| {
            let mut totals = self.biases.repeat(results.len() / channels);
            let mut steps = vec![0; results.len()];
            vectorized(
                #[inline(always)]
                || {
                    self.sums.add_to(&mut totals, task * task_len);
                    for (steps, totals) in steps.chunks_mut(channels).zip(totals.chunks(channels)) {
                        self.rescaling.apply(totals, steps);
                    }
                    store(results, &steps, self.output, &narrowed);
                },
            )
        });
        Tensor::from_vec(self.sums.shape(), results)
    }
}

#[inline(always)]
fn store<T>(results: &mut [T], steps: &[i32], output: Output, narrowed: impl Fn(i32) -> T) {
    for (result, &steps) in results.iter_mut().zip(steps) {
        *result = narrowed(output.stored(steps));
    }
}

impl Rescaling {
    /// For one total of each channel.
    #[inline(always)]
    fn apply(&self, totals: &[i64], steps: &mut [i32]) {
        let pairs = steps.iter_mut().zip(totals);
        match self {
            Rescaling::Narrow(multipliers) => {
                for ((steps, &total), multiplier) in pairs.zip(multipliers) {
                    *steps = multiplier.apply(total as i32);
                }
            }
            Rescaling::Wide(multipliers) => {
                for ((steps, &total), multiplier) in pairs.zip(multipliers) {
                    *steps = multiplier.apply_wide(total);
                }
            }
            Rescaling::Float { factors, is_wide } => {
                for ((steps, &total), factor) in pairs.zip(factors) {
                    let total = if *is_wide {
                        total
                    } else {
                        (total as i32).into()
                    };
                    *steps = (total as f64 * factor).round() as i32;
                }
            }
        }
    }
}

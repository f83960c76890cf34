//! Reductions and the average pool. The kernels sum in 32 bits, whatever the number of terms.

use super::Call;
use super::format::map_integers;
use super::multiplier::Multiplier;
use crate::ops::{self, Taps};
use crate::schema::Code;
use crate::schema::keys::{FILTER_HEIGHT, FILTER_WIDTH};
use crate::tensor::Tensor;
use anyhow::Result;

const INPUT: usize = 0;
const AXES: usize = 1;

/// The operand's steps, ordered so that each result comes from `len` neighbours.
struct Runs {
    steps: Vec<i32>,
    len: usize,
    result_shape: Vec<usize>,
}

impl Runs {
    fn of(call: &Call) -> Result<Runs> {
        let result_shape = call.result_shape()?;
        let mut input = call.stored(INPUT)?;
        let rank = input.tensor.rank();
        let axes = call.tensor(AXES)?.values::<i64>();
        let axes = axes
            .iter()
            .map(|&axis| ops::axis_index(axis, rank))
            .collect::<Result<Vec<_>>>()?;

        let mut order: Vec<_> = (0..rank).collect();
        order.sort_by_key(|axis| axes.contains(axis));
        input.tensor = input.tensor.permuted(&order);
        let count: usize = result_shape.iter().product();
        Ok(Runs {
            steps: input.steps(),
            len: input.tensor.len() / count.max(1),
            result_shape,
        })
    }

    fn reduce(&self, call: &Call, f: impl Fn(&[i32]) -> i32) -> Result<Tensor> {
        let output = call.output()?;
        if self.len == 0 {
            // The reference kernels leave the result's bytes at zero.
            return Ok(Tensor::zeros(output.format.dtype, &self.result_shape));
        }
        let count = self.result_shape.iter().product();
        let results = (0..count).map(|index| f(&self.steps[index * self.len..][..self.len]));
        Ok(output.store(&self.result_shape, results))
    }
}

pub fn mean_or_sum(call: &Call) -> Result<Tensor> {
    let runs = Runs::of(call)?;
    let input_scale = f64::from(call.stored(INPUT)?.format.scale);
    let mut multiplier = Multiplier::new(input_scale / f64::from(call.output()?.format.scale));
    if call.op.code == Code::Mean && runs.len > 0 {
        multiplier = divided(multiplier, runs.len);
    }
    runs.reduce(call, |run| {
        multiplier.apply(run.iter().copied().fold(0, i32::wrapping_add))
    })
}

/// The kernel moves as much of the division into the exponent as that can take.
fn divided(multiplier: Multiplier, count: usize) -> Multiplier {
    let shift = (count.ilog2() as i32).min(31 + multiplier.exponent);
    Multiplier {
        fraction: ((i64::from(multiplier.fraction) << shift) / count as i64) as i32,
        exponent: multiplier.exponent - shift,
    }
}

/// The kernel takes an equal share of the rescaling after each multiplication, and once more at the end.
pub fn product(call: &Call) -> Result<Tensor> {
    let runs = Runs::of(call)?;
    let input_scale = f64::from(call.stored(INPUT)?.format.scale);
    let share = libm::pow(call.output()?.format.scale.into(), 1.0 / runs.len as f64);
    let multiplier = Multiplier::new(input_scale / share);

    runs.reduce(call, |run| {
        let step = |product: i32, factor: i32| {
            multiplier.apply_wide(i64::from(product) * i64::from(factor))
        };
        step(run.iter().copied().reduce(step).unwrap_or(0), 1)
    })
}

/// The kernel averages the stored integers, and so takes the result's scale for the operand's.
pub fn average_pool(call: &Call) -> Result<Tensor> {
    let shape = call.result_shape()?;
    let input = call.tensor(INPUT)?;
    let output = call.output()?;
    let size = [FILTER_HEIGHT, FILTER_WIDTH].map(|key| call.op.attrs.get(key) as usize);
    let taps = Taps::new(&call.op.attrs, input.shape(), &shape, &size);
    let channels = shape[shape.len() - 1];

    let stored = map_integers(input, |stored| stored);
    let mut results = vec![0i32; shape.iter().product()];
    for (pixel, sums) in results.chunks_mut(channels.max(1)).enumerate() {
        let mut count = 0;
        taps.for_taps(pixel, |_, source| {
            for (sum, &term) in sums.iter_mut().zip(&stored[source * channels..]) {
                *sum = sum.wrapping_add(term);
            }
            count += 1;
        });
        for sum in sums {
            let mean = sum.wrapping_add(sum.signum() * (count / 2)) / count.max(1);
            *sum = mean.wrapping_sub(output.format.zero_point);
        }
    }
    Ok(output.store(&shape, results))
}

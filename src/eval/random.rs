//! Seeded random numbers, for invented inputs and for the random ops. They are not the runtime's own sequence.
//!
//! The generator is linear congruential, with the constants of Knuth's MMIX.

use super::meter::Meter;
use crate::ir::{Graph, Op};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail};
use std::f32::consts::TAU;

const MULTIPLIER: u64 = 6364136223846793005;
const INCREMENT: u64 = 1442695040888963407;

#[derive(Clone)]
pub struct Random {
    state: u64,
}

impl Random {
    pub fn new(seed: u64) -> Random {
        Random { state: seed }
    }

    /// From 0 up to, and not including, 1.
    pub fn uniform(&mut self) -> f32 {
        self.state = self.state.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);

        // The high bits are the most random, and a float holds this many exactly.
        let bits = f32::MANTISSA_DIGITS;
        (self.state >> (u64::BITS - bits)) as f32 / (1u32 << bits) as f32
    }

    /// From the standard normal distribution, by the Box-Muller transform.
    fn normal(&mut self) -> f32 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        let angle = TAU * self.uniform();
        radius * angle.cos()
    }

    /// From the standard Gumbel distribution.
    fn gumbel(&mut self) -> f32 {
        let exponential = -(1.0 - self.uniform()).ln();
        -exponential.ln()
    }

    /// The largest logit after adding Gumbel noise is a draw from their softmax.
    fn class(&mut self, logits: &[f32]) -> i64 {
        let noisy = logits.iter().map(|logit| logit + self.gumbel());
        let largest = noisy.enumerate().max_by(|(_, a), (_, b)| a.total_cmp(b));
        largest.map_or(0, |(class, _)| class as i64)
    }

    /// Runs MULTINOMIAL, RANDOM_UNIFORM or RANDOM_STANDARD_NORMAL.
    pub(super) fn evaluate(
        &mut self,
        graph: &Graph,
        op: &Op,
        operands: &[Tensor],
        meter: &mut Meter,
    ) -> Result<Tensor> {
        match (op.code, operands, &op.outputs[..]) {
            (Code::Multinomial, [logits, count], &[output]) if is_multinomial(logits, count) => {
                let classes = self.multinomial(logits, sizes(count)[0], meter)?;
                Ok(classes.cast(graph.dtype(output)))
            }
            (code, [shape], _) if shape.dtype().is_integer() => {
                self.fill(code, &sizes(shape), meter)
            }
            _ => bail!("its operands are invalid"),
        }
    }

    /// Draws `count` classes for each row of `logits`.
    fn multinomial(&mut self, logits: &Tensor, count: usize, meter: &mut Meter) -> Result<Tensor> {
        let shape = [logits.shape()[0], count];
        let classes = logits.shape()[1];

        let mut draws = Vec::with_capacity(meter.admit::<i64>(&shape, classes)?);
        for row in logits.values::<f32>().chunks(classes) {
            for _ in 0..count {
                draws.push(self.class(row));
            }
        }
        Ok(Tensor::from_vec(&shape, draws))
    }

    fn fill(&mut self, code: Code, shape: &[usize], meter: &mut Meter) -> Result<Tensor> {
        let len = meter.admit::<f32>(shape, 1)?;
        let draw = |_| match code {
            Code::RandomUniform => self.uniform(),
            _ => self.normal(),
        };
        let draws = (0..len).map(draw).collect();
        Ok(Tensor::from_vec(shape, draws))
    }
}

/// Whether these are valid operands of MULTINOMIAL.
fn is_multinomial(logits: &Tensor, count: &Tensor) -> bool {
    logits.dtype().is_float()
        && logits.rank() == 2
        && !logits.is_empty()
        && count.len() == 1
        && count.dtype() == DType::I32
}

fn sizes(tensor: &Tensor) -> Vec<usize> {
    let values = tensor.values::<i64>();
    values.iter().map(|&size| size as usize).collect()
}

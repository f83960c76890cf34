//! Seeded random numbers, for invented inputs and for the random ops. They are not the runtime's own sequence.

use crate::ir::{Graph, Op};
use crate::schema::Code;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Result, bail};

pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Random {
        Random(seed)
    }

    /// From 0 up to, and not including, 1.
    pub fn uniform(&mut self) -> f32 {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 40) as f32 / (1 << 24) as f32
    }

    fn normal(&mut self) -> f32 {
        (-2.0 * (1.0 - self.uniform()).ln()).sqrt() * (std::f32::consts::TAU * self.uniform()).cos()
    }

    pub(super) fn evaluate(
        &mut self,
        graph: &Graph,
        op: &Op,
        operands: &[Tensor],
    ) -> Result<Tensor> {
        let sizes = |sizes: &Tensor| {
            sizes
                .values::<i64>()
                .iter()
                .map(|&size| size as usize)
                .collect::<Vec<_>>()
        };
        match (op.code, operands, &op.outputs[..]) {
            (Code::Multinomial, [logits, count], &[output])
                if logits.rank() == 2
                    && !logits.is_empty()
                    && count.len() == 1
                    && count.dtype() == DType::I32 =>
            {
                let shape = [logits.shape()[0], sizes(count)[0]];
                let (logits, classes) = (logits.values::<f32>(), logits.shape()[1]);
                let draws = (0..checked_len(&shape)?)
                    .map(|index| self.class(&logits[index / shape[1] * classes..][..classes]));
                Ok(Tensor::from_vec(&shape, draws.collect()).cast(graph.dtype(output)))
            }
            (code, [shape], _) if shape.dtype().is_integer() => {
                let draw = |_| {
                    if code == Code::RandomUniform {
                        self.uniform()
                    } else {
                        self.normal()
                    }
                };
                Ok(Tensor::from_vec(
                    &sizes(shape),
                    (0..checked_len(&sizes(shape))?).map(draw).collect(),
                ))
            }
            _ => bail!("its operands are invalid"),
        }
    }

    /// The largest logit after adding Gumbel noise is a draw from their softmax.
    fn class(&mut self, logits: &[f32]) -> i64 {
        let noisy = logits
            .iter()
            .map(|logit| logit - (-(1.0 - self.uniform()).ln()).ln())
            .zip(0..);
        noisy
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |(_, class)| class)
    }
}

//! Narrows the ranges around the mask of a softmax.
//!
//! A mask such as -1e9 would leave no precision for the scores. Any number far enough below them does as well, so the
//! ranges end there, and the huge numbers saturate as they are stored. An op that stays in float still sees them whole.

use super::calibrate::{Range, Ranges};
use super::kernels::{self, Rule, is_float};
use crate::ir::{Graph, Module, Op, Value};
use crate::schema::keys::{BETA, FUSED_ACTIVATION_FUNCTION};
use crate::schema::{Activation, Code};
use crate::tensor::DType;
use rustc_hash::FxHashMap;

/// A mask is this many times larger than what would do. Anything smaller is left as it is.
const LEAST_EXCESS: f32 = 4.0;

pub fn narrow(module: &Module, ranges: &mut Ranges, dtype: DType) {
    // A thousand scores that lie this far down weigh about as much as one step of the softmax's result.
    let gap = if dtype == DType::I16 { 17.0 } else { 12.0 };
    for (index, graph) in module.graphs.iter().enumerate() {
        let mut narrower = Narrower {
            graph,
            index,
            ranges,
            needs: FxHashMap::default(),
        };
        for op in graph.ops().collect::<Vec<_>>().into_iter().rev() {
            narrower.op(op, gap);
        }
        for &input in &graph.inputs {
            narrower.settle(input);
        }
    }
}

/// What the readers of a tensor need of it.
#[derive(Clone, Copy)]
enum Need {
    /// Scores for a softmax: masked ones must lie this far below all others.
    Gap(f32),
    /// A mask: magnitudes beyond this are all alike.
    Reach(f32),
}

struct Narrower<'a> {
    graph: &'a Graph,
    index: usize,
    ranges: &'a mut Ranges,
    /// One item for each operand that is content with less than the whole tensor.
    needs: FxHashMap<Value, Vec<Need>>,
}

impl Narrower<'_> {
    fn range(&self, value: Value) -> Option<Range> {
        // A NaN counts as an infinity above zero.
        self.ranges
            .with_infinities(self.index, self.graph, value)
            .filter(|range| range.high < f32::INFINITY)
    }

    fn ask(&mut self, value: Value, need: Need) {
        self.needs.entry(value).or_default().push(need);
        if self.graph.as_constant(value).is_some() {
            self.settle(value);
        }
    }

    /// What all readers need, if they agree in kind. A mask's range is narrowed to it.
    fn settle(&mut self, value: Value) -> Option<Need> {
        let needs = self
            .needs
            .get(&value)
            .filter(|needs| needs.len() == self.graph.users(value).len())?;
        let both = |a: Need, b: &Need| match (a, *b) {
            (Need::Gap(a), Need::Gap(b)) => Some(Need::Gap(a.max(b))),
            (Need::Reach(a), Need::Reach(b)) => Some(Need::Reach(a.max(b))),
            _ => None,
        };
        let need = needs.iter().try_fold(needs[0], both)?;
        if let Need::Reach(reach) = need {
            let Range { low, high } = self.range(value)?;
            self.ranges.set(
                self.index,
                value,
                Range {
                    low: low.clamp(-reach, reach),
                    high: high.clamp(-reach, reach),
                },
            );
        }
        Some(need)
    }

    fn op(&mut self, op: &Op, gap: f32) -> Option<()> {
        if op.code == Code::Softmax && !op.is_pinned() && op.attrs.get(BETA) > 0.0 {
            self.ask(op.inputs[0], Need::Gap(gap / op.attrs.get(BETA)));
            return None;
        }
        let (rule, &[output]) = (kernels::kernel(op)?.rule, &op.outputs[..]) else {
            return None;
        };
        let need = self
            .settle(output)
            .filter(|_| op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None)?;
        let floats: Vec<_> = op
            .inputs
            .iter()
            .copied()
            .filter(|&input| is_float(self.graph, input))
            .collect();
        let only_picks =
            rule == Rule::Same && !matches!(op.code, Code::AveragePool2d | Code::ResizeBilinear);
        match (need, op.code, &floats[..]) {
            (Need::Gap(_), Code::Reshape | Code::Transpose, &[scores]) => self.ask(scores, need),
            (Need::Gap(gap), Code::Sub, &[scores, mask]) => {
                self.apply_mask(op, scores, mask, gap)?
            }
            (Need::Gap(gap), Code::Add | Code::Select | Code::SelectV2, &[a, b]) => self
                .apply_mask(op, a, b, gap)
                .or_else(|| self.apply_mask(op, b, a, gap))?,
            (Need::Reach(_), _, _) if only_picks => {
                floats.into_iter().for_each(|input| self.ask(input, need))
            }
            // Two masks in one.
            (Need::Reach(_), Code::Add, &[a, b])
                if self.range(a)?.union(self.range(b)?).high <= 0.0 =>
            {
                [a, b].into_iter().for_each(|mask| self.ask(mask, need))
            }
            // Zeros and ones, times the huge number.
            (Need::Reach(_), Code::Mul, &[a, b]) => {
                let is_factor = |&(flags, factor): &(Value, Value)| {
                    self.graph.ty(factor).count() == Some(1)
                        && self.range(flags).is_some_and(|own| own.reach() == 1.0)
                };
                self.ask([(a, b), (b, a)].into_iter().find(is_factor)?.1, need)
            }
            _ => {}
        }
        Some(())
    }

    /// `None` unless `mask` is one.
    fn apply_mask(&mut self, op: &Op, scores: Value, mask: Value, gap: f32) -> Option<()> {
        let (own, masking) = (self.range(scores)?, self.range(mask)?);
        let masking = if op.code == Code::Sub {
            Range {
                low: -masking.high,
                high: -masking.low,
            }
        } else {
            masking
        };
        let floor = own.low.min(0.0) - gap;
        let (reach, is_mask) = match op.code {
            Code::Add | Code::Sub => (own.high.max(0.0) - floor, masking.high == 0.0),
            _ => (-floor, masking.low == masking.high),
        };
        (is_mask && masking.low < -LEAST_EXCESS * reach).then_some(())?;
        self.ask(mask, Need::Reach(reach));
        // The ops between here and the softmax only move the scores.
        let mut moved = Some(op.output());
        while let Some(value) = moved {
            self.ranges.set(
                self.index,
                value,
                Range {
                    low: floor,
                    high: own.high,
                },
            );
            let next = self.graph.users(value).next().map(|id| self.graph.op(id));
            moved = next
                .filter(|next| next.code != Code::Softmax)
                .map(|next| next.output());
        }
        Some(())
    }
}

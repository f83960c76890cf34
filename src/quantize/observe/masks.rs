//! Narrows the ranges around the mask of a softmax.
//!
//! A mask such as -1e9 would leave no precision for the scores. Any number far enough below them does as well, so the
//! ranges end there, and the huge numbers saturate as they are stored. An op that stays in float still sees them whole.
//!
//! The walk goes backwards from each softmax. Every op passes on to its operands what its readers need of it, and a
//! tensor's range is narrowed only if all of its readers are content with that.

use super::ranges::{Range, Ranges};
use crate::ir::{Graph, Module, Op, Value};
use crate::kernels::IntegerRule;
use crate::quantize::sites::{floats, integer_rule, only_picks};
use crate::schema::keys::{BETA, FUSED_ACTIVATION_FUNCTION};
use crate::schema::{Activation, Code};
use crate::tensor::DType;
use rustc_hash::FxHashMap;

/// A mask is this many times larger than what would do. Anything smaller is left as it is.
const LEAST_EXCESS: f32 = 4.0;
/// A thousand scores that lie this far down weigh about as much as one step of the softmax's result.
const INT8_GAP: f32 = 12.0;
const INT16_GAP: f32 = 17.0;

pub fn narrow(module: &Module, ranges: &mut Ranges, dtype: DType) {
    let gap = if dtype == DType::I16 {
        INT16_GAP
    } else {
        INT8_GAP
    };
    for (index, graph) in module.graphs.iter().enumerate() {
        let mut narrower = Narrower {
            graph,
            index,
            ranges,
            needs: FxHashMap::default(),
        };
        let ops: Vec<_> = graph.ops().collect();
        for op in ops.into_iter().rev() {
            if op.code == Code::Softmax && graph.is_ordinary(op) && op.attrs.get(BETA) > 0.0 {
                narrower.ask(op.inputs[0], Need::Gap(gap / op.attrs.get(BETA)));
            } else {
                narrower.pass_on(op);
            }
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
    Magnitude(f32),
}

impl Need {
    /// What satisfies both, if they agree in kind.
    fn and(self, other: Need) -> Option<Need> {
        match (self, other) {
            (Need::Gap(own), Need::Gap(other)) => Some(Need::Gap(own.max(other))),
            (Need::Magnitude(own), Need::Magnitude(other)) => Some(Need::Magnitude(own.max(other))),
            _ => None,
        }
    }
}

struct Narrower<'a> {
    graph: &'a Graph,
    index: usize,
    ranges: &'a mut Ranges,
    /// One item for each operand that is content with less than the whole tensor.
    needs: FxHashMap<Value, Vec<Need>>,
}

impl Narrower<'_> {
    /// Minus infinity is a mask like any other. Plus infinity, which also stands for NaN, is not.
    fn range(&self, value: Value) -> Option<Range> {
        let range = self.ranges.with_infinities(self.index, self.graph, value)?;
        (range.high < f32::INFINITY).then_some(range)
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
        let need = needs.iter().copied().try_fold(needs[0], Need::and)?;
        if let Need::Magnitude(most) = need {
            let Range { low, high } = self.range(value)?;
            let narrowed = Range {
                low: low.clamp(-most, most),
                high: high.clamp(-most, most),
            };
            self.ranges.set((self.index, value), narrowed);
        }
        Some(need)
    }

    /// Asks of an op's operands what its result's readers need. Gives `None` where the walk ends.
    fn pass_on(&mut self, op: &Op) -> Option<()> {
        let rule = integer_rule(self.graph, op)?;
        let &[output] = &op.outputs[..] else {
            return None;
        };
        let need = self.settle(output)?;
        if op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None {
            return None;
        }

        let operands = floats(self.graph, &op.inputs);
        match need {
            Need::Gap(gap) => self.pass_on_gap(op, &operands, gap),
            Need::Magnitude(_) => {
                for mask in self.masks_among(op, rule, operands)? {
                    self.ask(mask, need);
                }
                Some(())
            }
        }
    }

    fn pass_on_gap(&mut self, op: &Op, operands: &[Value], gap: f32) -> Option<()> {
        match (op.code, operands) {
            (Code::Reshape | Code::Transpose, &[scores]) => {
                self.ask(scores, Need::Gap(gap));
                Some(())
            }
            (Code::Sub, &[scores, mask]) => self.apply_mask(op, scores, mask, gap),
            (Code::Add | Code::Select | Code::SelectV2, &[a, b]) => self
                .apply_mask(op, a, b, gap)
                .or_else(|| self.apply_mask(op, b, a, gap))
                .or_else(|| self.pass_gap_through_arithmetic(op, gap)),
            _ => self.pass_gap_through_arithmetic(op, gap),
        }
    }

    /// For scores that are masked first, and then get a bias, an epsilon or a temperature.
    fn pass_gap_through_arithmetic(&mut self, op: &Op, gap: f32) -> Option<()> {
        let (scores, other) = self.scores_and_other(op)?;
        let needed = match op.code {
            Code::Add => gap + other.high - other.low,
            Code::Mul if other.low == other.high && other.low > 0.0 => gap / other.low,
            _ => return None,
        };
        self.ask(scores, Need::Gap(needed));
        Some(())
    }

    /// Of two operands, the one that reaches lower, as masked scores do, and the range of the other.
    fn scores_and_other(&self, op: &Op) -> Option<(Value, Range)> {
        let &[a, b] = &floats(self.graph, &op.inputs)[..] else {
            return None;
        };
        let range_of_a = self.range(a)?;
        let range_of_b = self.range(b)?;
        Some(if range_of_a.low <= range_of_b.low {
            (a, range_of_b)
        } else {
            (b, range_of_a)
        })
    }

    /// Of an op that gives a mask, the operands that hold its huge number.
    fn masks_among(&self, op: &Op, rule: IntegerRule, operands: Vec<Value>) -> Option<Vec<Value>> {
        match (op.code, &operands[..]) {
            _ if rule == IntegerRule::Same && only_picks(op.code) => Some(operands),
            // Two masks in one.
            (Code::Add, &[a, b]) if self.range(a)?.union(self.range(b)?).high <= 0.0 => {
                Some(operands)
            }
            // Zeros and ones, times the huge number.
            (Code::Mul, &[a, b]) if self.is_flags_times_number(a, b) => Some(vec![b]),
            (Code::Mul, &[a, b]) if self.is_flags_times_number(b, a) => Some(vec![a]),
            _ => None,
        }
    }

    fn is_flags_times_number(&self, flags: Value, number: Value) -> bool {
        self.graph.ty(number).count() == Some(1)
            && self
                .range(flags)
                .is_some_and(|range| range.magnitude() == 1.0)
    }

    /// `None` unless `mask` is one.
    fn apply_mask(&mut self, op: &Op, scores: Value, mask: Value, gap: f32) -> Option<()> {
        let own = self.range(scores)?;
        let mut added = self.range(mask)?;
        if op.code == Code::Sub {
            added = Range {
                low: -added.high,
                high: -added.low,
            };
        }
        let floor = own.low.min(0.0) - gap;
        let is_summed = matches!(op.code, Code::Add | Code::Sub);
        let enough = if is_summed {
            own.high.max(0.0) - floor
        } else {
            -floor
        };
        let has_form_of_mask = if is_summed {
            added.high == 0.0
        } else {
            added.low == added.high
        };
        if !has_form_of_mask || added.low >= -LEAST_EXCESS * enough {
            return None;
        }

        self.ask(mask, Need::Magnitude(enough));
        self.narrow_up_to_softmax(
            op.output(),
            Range {
                low: floor,
                high: own.high,
            },
        );
        Some(())
    }

    /// Gives masked scores their range, and what each op on the way to the softmax makes of it.
    fn narrow_up_to_softmax(&mut self, scores: Value, range: Range) {
        let graph = self.graph;
        let mut pending = vec![(scores, range)];
        while let Some((value, range)) = pending.pop() {
            let readers = graph.users(value).map(|id| graph.op(id));
            for reader in readers.filter(|reader| reader.code != Code::Softmax) {
                pending.extend(
                    self.range_after(reader, value, range)
                        .map(|after| (reader.output(), after)),
                );
            }
            self.ranges.set((self.index, value), range);
        }
    }

    /// The range of the result of `op`, if its operand `scores` has `range`.
    fn range_after(&self, op: &Op, scores: Value, range: Range) -> Option<Range> {
        if matches!(op.code, Code::Reshape | Code::Transpose) {
            return Some(range);
        }
        let (_, other) = self
            .scores_and_other(op)
            .filter(|&(own, _)| own == scores)?;
        let low = match op.code {
            Code::Add => range.low + other.low,
            Code::Mul => range.low * other.low,
            _ => return None,
        };
        Some(Range {
            low,
            ..self.range(op.output())?
        })
    }
}

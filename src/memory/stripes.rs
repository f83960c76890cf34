//! Runs neighbouring ops for one stripe of rows at a time, so that the tensors between them never exist whole.
//!
//! The results of the run are cut into stripes. Going backwards through the ops tells which rows of every tensor one
//! stripe needs; around a window those are more than its own, and that halo is computed twice. The inputs are sliced before
//! the first stripe. The slices lie within them, so an input is freed stripe by stripe. Lin et al., "MCUNetV2" (2021).

mod emit;
mod forecast;
mod rows;

use std::ops::Range;

use super::schedule::Schedule;
use crate::ir::{Op, Value};
pub use emit::emit;
pub use forecast::Offers;
use rows::{Piece, RowRule, Rows};

#[derive(Clone, Copy)]
pub struct Cut {
    count: i64,
    /// Whether a convolution's stripe is padded by an op. That takes room, and spares it the rows that its own padding spoils.
    pads: bool,
}

/// A tensor that a run reads or writes in stripes.
struct Lane {
    value: Value,
    rows: Rows,
    /// Whether it is needed whole afterwards.
    outlives: bool,
    /// The last of the run's ops that reads it, or else the one that writes it.
    last_op: usize,
}

/// Neighbouring ops that can all run in stripes.
struct Run<'a> {
    ops: Vec<(&'a Op, &'a RowRule)>,
    /// The result of each op, and then the inputs.
    lanes: Vec<Lane>,
    /// For each op, the lane of each operand in its rule.
    sources: Vec<Vec<usize>>,
}

/// What one stripe computes.
struct Stripe {
    /// By op.
    pieces: Vec<Piece>,
    /// By lane: the rows that it holds.
    held: Vec<Range<i64>>,
    /// By lane: its share of a result that outlives the run.
    parts: Vec<Option<Range<i64>>>,
}

impl<'a> Run<'a> {
    fn new(
        schedule: &'a Schedule,
        positions: Range<usize>,
        rules: &'a [Option<RowRule>],
    ) -> Option<Run<'a>> {
        let graph = schedule.graph;
        let lane = |value, last_op| {
            Some(Lane {
                value,
                rows: Rows::of(graph, value)?,
                outlives: schedule.last_use(value)? >= positions.end,
                last_op,
            })
        };
        let ops: Vec<(&Op, _)> = schedule.ops[positions.clone()]
            .iter()
            .zip(rules)
            .map(|(op, rule)| Some((op, rule.as_ref()?)))
            .collect::<Option<_>>()?;
        let mut lanes: Vec<_> = ops
            .iter()
            .enumerate()
            .map(|(index, (op, _))| lane(op.output(), index))
            .collect::<Option<_>>()?;
        let mut sources = Vec::new();
        for (index, (op, rule)) in ops.iter().enumerate() {
            let mut own = Vec::new();
            for value in rule.operands.iter().map(|&position| op.inputs[position]) {
                let known = lanes
                    .iter()
                    .position(|lane| lane.value == value)
                    .unwrap_or(lanes.len());
                if known == lanes.len() {
                    lanes.push(lane(value, index)?);
                }
                lanes[known].last_op = index;
                own.push(known);
            }
            sources.push(own);
        }

        // Any other operand is read whole by every stripe.
        let is_read_whole = |value| {
            ops.iter().any(|(op, rule)| {
                (0..op.inputs.len()).any(|position| {
                    op.inputs[position] == value && !rule.operands.contains(&position)
                })
            })
        };
        (!lanes.iter().any(|lane| is_read_whole(lane.value))).then_some(Run {
            ops,
            lanes,
            sources,
        })
    }

    fn stripes(&self, cut: Cut) -> Option<Vec<Stripe>> {
        (0..cut.count)
            .map(|number| self.stripe(number, cut))
            .collect()
    }

    fn stripe(&self, number: i64, cut: Cut) -> Option<Stripe> {
        let part = |(index, lane): (usize, &Lane)| {
            (index < self.ops.len() && lane.outlives).then(|| lane.rows.share(number, cut.count))
        };
        let parts: Vec<_> = self.lanes.iter().enumerate().map(part).collect();
        let mut wanted = parts.clone();
        let mut pieces = Vec::with_capacity(self.ops.len());
        for (index, (_, rule)) in self.ops.iter().enumerate().rev() {
            let rows = wanted[index].clone().filter(|rows| !rows.is_empty())?;
            let piece = rule.piece(
                rows,
                self.lanes[self.sources[index][0]].rows.count,
                cut.pads,
            )?;
            for &source in &self.sources[index] {
                let others = wanted[source].clone().unwrap_or(piece.reads.clone());
                wanted[source] =
                    Some(others.start.min(piece.reads.start)..others.end.max(piece.reads.end));
            }
            pieces.push(piece);
        }
        pieces.reverse();

        let inputs = self
            .lanes
            .iter()
            .zip(wanted)
            .skip(self.ops.len())
            .map(|(lane, rows)| Some(lane.rows.aligned(rows?)));
        let held = pieces
            .iter()
            .map(|piece| Some(piece.makes.clone()))
            .chain(inputs)
            .collect::<Option<_>>()?;
        parts
            .iter()
            .flatten()
            .all(|part| !part.is_empty())
            .then_some(Stripe {
                pieces,
                held,
                parts,
            })
    }
}

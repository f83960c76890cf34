//! Moves float64 ops to float32 where the model cannot tell.
//!
//! A forward pass estimates what float32 would make of each float64 value, starting from constants and from casts of
//! narrower types. A backward pass then narrows each op whose result would be exact, or would be off by a few roundings and
//! is only ever rounded to float32 in the end. An inexact result that is compared, cut to a whole number or given out as
//! float64 has no such proof, and neither has anything that is computed from a float64 input.

use super::estimate::Estimate;
use super::ranges::{Ranges, terms_per_result};
use crate::conform::dtype::compute_in;
use crate::ir::{Graph, Op, OpId, Value};
use crate::kernels::runtime_limit;
use crate::ops::{self, Builder, Class, Limit, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, BF16, F16, F32, F64};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

type Estimates = FxHashMap<Value, Option<Estimate>>;

/// An op that would come close in float32.
struct Candidate {
    id: OpId,
    is_exact: bool,
}

/// Returns whether the graph has changed.
pub fn narrow_harmless(graph: &mut Graph, ranges: &Ranges) -> bool {
    let candidates = candidates(graph, ranges);
    let harmless = harmless(graph, &candidates);
    let mut has_changed = false;
    for Candidate { id, .. } in candidates {
        // An op that cannot be rewritten stays wide, and `conform` accounts for it.
        has_changed |= harmless.contains(&id) && narrow_op(graph, id).is_ok();
    }
    has_changed
}

/// In the order of execution.
fn candidates(graph: &Graph, ranges: &Ranges) -> Vec<Candidate> {
    let mut estimates = Estimates::default();
    let mut candidates = Vec::new();
    for id in graph.op_ids().filter(|&id| graph.is_ordinary(graph.op(id))) {
        let op = graph.op(id);
        if op.code == Code::Cast && graph.dtype(op.output()) == F64 {
            let x = op.inputs[0];
            estimates.insert(op.output(), Estimate::of_cast(graph.dtype(x), ranges.of(x)));
        } else if let Some(estimate) = estimate_result(graph, op, &mut estimates) {
            estimates.extend(op.outputs.iter().map(|&output| (output, Some(estimate))));
            candidates.push(Candidate {
                id,
                is_exact: estimate.is_exact(),
            });
        }
    }
    candidates
}

fn harmless(graph: &Graph, candidates: &[Candidate]) -> FxHashSet<OpId> {
    let mut harmless = FxHashSet::default();
    for candidate in candidates.iter().rev() {
        let op = graph.op(candidate.id);
        let wide_results = op
            .outputs
            .iter()
            .filter(|&&output| graph.dtype(output) == F64);
        let mut users = wide_results.flat_map(|&output| graph.users(output));
        let ends_narrow = users.all(|user| harmless.contains(&user) || drops_low_bits(graph, user));
        let lacks_kernel = matches!(runtime_limit(graph, op), Some(Limit::DType(F64)));
        if ends_narrow || (candidate.is_exact && lacks_kernel && !copies(op)) {
            harmless.insert(candidate.id);
        }
    }
    harmless
}

fn narrow_op(graph: &mut Graph, id: OpId) -> Result<()> {
    let op = graph.op(id).clone();
    let results = compute_in(&mut Builder::before(graph, id), &op, F32, convert)?;
    for (&old, new) in op.outputs.iter().zip(results) {
        if let Some(known) = graph.ty(old).merge(graph.ty(new)) {
            graph.fact_mut(new).ty = known;
        }
        graph.replace_uses(old, new);
    }
    graph.erase(id);
    Ok(())
}

/// Casts to float32 straight from what was cast to float64, so that a platform needs no float64 at all.
fn convert(b: &mut Builder, x: Value, dtype: DType) -> Result<Value> {
    let cast = b
        .producer(x)
        .map(|id| b.op(id))
        .filter(|op| op.code == Code::Cast && b.is_ordinary(op));
    match cast {
        Some(cast) if dtype == F32 && b.dtype(x) == F64 => {
            let source = cast.inputs[0];
            b.cast(source, F32)
        }
        _ => b.cast(x, dtype),
    }
}

fn drops_low_bits(graph: &Graph, user: OpId) -> bool {
    let op = graph.op(user);
    match op.code {
        Code::Cast => op
            .outputs
            .iter()
            .all(|&output| matches!(graph.dtype(output), F32 | F16 | BF16)),
        code => code == Code::Shape,
    }
}

fn copies(op: &Op) -> bool {
    let moves = ops::row(op.code).is_ok_and(|row| matches!(row.class, Class::View | Class::Move));
    moves
        || matches!(
            op.code,
            Code::Select | Code::SelectV2 | Code::Pad | Code::Padv2
        )
}

/// `None` unless the op works on float64, and float32 would come close.
fn estimate_result(graph: &Graph, op: &Op, estimates: &mut Estimates) -> Option<Estimate> {
    let row = ops::row(op.code).ok()?;
    let mut data = row.data_operands(&Site::of(graph, op));
    if op.code == Code::Padv2 {
        data.push(2);
    }
    let mut operands = Vec::new();
    for operand in data {
        let input = op.inputs[operand];
        if graph.dtype(input) != F64 {
            return None;
        }
        let of_constant = || graph.as_constant(input).and_then(Estimate::of_constant);
        operands.push((*estimates.entry(input).or_insert_with(of_constant))?);
    }
    let either = operands.iter().copied().reduce(Estimate::either)?;
    if copies(op) {
        return Some(either);
    }

    use Code::*;
    let terms = || terms_per_result(graph, op) as f64;
    match (op.code, &operands[..]) {
        (Neg, &[x]) => Some(x.negated()),
        (Abs, &[x]) => Some(x.abs()),
        (Relu | Relu6 | Maximum | Minimum | ReduceMax | ReduceMin, _) => Some(either),
        (Add, &[x, y]) => x.plus(y),
        (Sub, &[x, y]) => x.plus(y.negated()),
        (Mul, &[x, _]) if op.inputs[0] == op.inputs[1] => x.abs().times(x.abs()),
        (Mul, &[x, y]) => x.times(y),
        (Square, &[x]) => x.abs().times(x.abs()),
        (Div, &[x, y]) => x.over(y),
        (Sqrt, &[x]) => x.root(),
        (Sum | Cumsum, &[x]) => x.sum(terms()),
        (Mean, &[x]) => x.mean(terms()),
        _ if !either.is_exact() => None,
        (Floor | Ceil | Round | Sign, _) => Some(either.rounded_to_whole()),
        (Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual, _) => Some(either),
        (ArgMax | ArgMin | TopkV2 | Unique | Where, _) => Some(either),
        // These round on the way, and may then cancel or jump.
        (AddN | FloorDiv | Cast, _) => None,
        _ if row.class == Class::Elementwise => Some(Estimate::LAST_STEP),
        _ => None,
    }
}

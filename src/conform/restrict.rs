//! Rewrites what a target or an old runtime lacks into ops that it has.
//!
//! A remedy counts only if everything that it emits can be made to run in turn; otherwise it is undone and the next is
//! tried. So a remedy need not know the platform, and an op that none helps stays as it is, to be named in the verdict.

mod arithmetic;
mod axes;
mod general;
mod indexing;
mod layers;
mod movement;
mod quantized;
mod reduce;
mod shortcuts;

pub(super) use indexing::overwrite;

use super::{Replacement, exceeded_limit};
use crate::ir::{Attrs, Graph, Module, Op, OpId, Value};
use crate::ops::{Builder, Effects, Limit, Purity};
use crate::schema::Code;
use crate::target::{Lack, Platform};

/// A remedy that pairs every element with every other may make a tensor of this many.
const MOST_PAIRS: i64 = 1 << 16;

type Remedy = fn(&mut Builder, &Op, Lack) -> Replacement;

/// For an op that a row describes. The cheapest comes first.
const REMEDIES: &[Remedy] = &[
    general::narrow_indices,
    general::lower_rank,
    movement::expand,
    indexing::expand,
    layers::expand,
    arithmetic::expand,
    reduce::expand,
    general::separate_activation,
    general::raise_rank,
    general::in_int32,
    general::in_float32,
    movement::spell_out,
    indexing::spell_out,
    layers::spell_out,
    reduce::by_halving,
    general::lower_to_rank_four,
    general::broadcast_first,
    general::move_in_halves,
    general::evaluate,
];

/// What becomes of the ops that take floats, and so what is best left to a later call.
#[derive(Clone, Copy, PartialEq)]
pub enum Floats {
    /// The quantizer is yet to run, and will change only weights and trained ranges.
    Stay,
    /// The quantizer is yet to run, and some may stay.
    MayBeQuantized,
    /// The quantizer is yet to run, and none may stay.
    MustBeQuantized,
    /// It has run, and more may be added.
    Allowed,
    /// It has run, and none may be added.
    Forbidden,
}

impl Floats {
    /// Trained ranges are the quantizer's to remove. The other ops expand into steps that need a float's precision.
    pub fn defers(self, op: &Op) -> bool {
        use Code::*;
        match self {
            Floats::MayBeQuantized => matches!(
                op.code,
                FakeQuant | Gelu | Pow | Sign | Atan2 | ReduceProd | TopkV2
            ),
            Floats::Stay | Floats::MustBeQuantized => op.code == FakeQuant,
            Floats::Allowed | Floats::Forbidden => false,
        }
    }
}

pub fn restrict(
    module: &mut Module,
    platform: &Platform,
    floats: Floats,
    warnings: &mut Vec<String>,
) {
    restrict_where(
        module,
        platform,
        |_, op| !floats.defers(op),
        floats,
        warnings,
    );
}

/// Comes before `conform`, which would pick a stand-in for a dtype with no regard to the platform.
pub fn restrict_ideal_ops(
    module: &mut Module,
    platform: &Platform,
    floats: Floats,
    warnings: &mut Vec<String>,
) {
    let is_due =
        |graph: &Graph, op: &Op| matches!(exceeded_limit(graph, op), Ok(Some(Limit::DType(_))));
    restrict_where(module, platform, is_due, floats, warnings);
}

fn restrict_where(
    module: &mut Module,
    platform: &Platform,
    is_due: impl Fn(&Graph, &Op) -> bool,
    floats: Floats,
    warnings: &mut Vec<String>,
) {
    if !platform.is_restricted() {
        return;
    }
    let effects = Effects::of(module);
    let mut fitter = Fitter {
        platform,
        floats,
        effects: &effects,
        under_way: Vec::new(),
    };
    let mut in_float = quantized::Tally::default();
    for graph in &mut module.graphs {
        let mark = graph.op_capacity();
        for id in graph.op_ids().collect::<Vec<_>>() {
            let (op, before) = (graph.op(id).clone(), graph.op_capacity());
            if is_due(graph, &op) && fitter.fit(graph, id) && graph.is_erased(id) {
                in_float.note(graph, &op, before);
            }
        }
        if graph.op_capacity() > mark {
            shortcuts::take(graph, mark, platform);
            fitter.erase_unused(graph, 0);
        }
    }
    warnings.extend(in_float.warning(platform));
}

/// Narrowing is left to `conform`, which accounts for it.
fn lossless_remedy(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let mut losses = Vec::new();
    let results = super::remedy(b, op, limit, &mut losses)?;
    Ok(results.filter(|_| losses.is_empty()))
}

struct Fitter<'a> {
    platform: &'a Platform,
    floats: Floats,
    effects: &'a Effects,
    /// The problems whose remedies are being tried, for pinned ops or not. Meeting one again means that they go in a circle.
    under_way: Vec<(Code, bool, Lack)>,
}

impl Fitter<'_> {
    /// Whether the op runs, or has been replaced by ops that do.
    fn fit(&mut self, graph: &mut Graph, id: OpId) -> bool {
        let op = graph.op(id).clone();
        if let Ok(Some(limit)) = exceeded_limit(graph, &op) {
            if self.under_way.len() >= super::MAX_GENERATIONS {
                return false;
            }
            let lack = Lack::Other("");
            if self.attempt(graph, id, lack, |b| lossless_remedy(b, &op, limit)) {
                return true;
            }
            // The runtime's choice of a stand-in dtype need not be the platform's.
            let stand_ins: [Remedy; _] = [general::in_int32, general::in_float32];
            return matches!(limit, Limit::DType(_))
                && stand_ins
                    .iter()
                    .any(|remedy| self.attempt(graph, id, lack, |b| remedy(b, &op, lack)));
        }
        let Some(lack) = self.platform.lack(graph, &op) else {
            return true;
        };
        if self.under_way.contains(&(op.code, op.is_pinned(), lack))
            || op.outputs.iter().any(|&output| graph.is_state(output))
        {
            return false;
        }
        let is_replaced = self
            .remedies(&op)
            .into_iter()
            .any(|remedy| self.attempt(graph, id, lack, |b| remedy(b, &op, lack)));
        // A reshape to or from a shape that the platform lacks may yet cancel against its neighbour.
        is_replaced
            || (op.code == Code::Reshape
                && matches!(lack, Lack::Rank(_) | Lack::LeastRank(_) | Lack::Other(_)))
    }

    fn remedies(&self, op: &Op) -> Vec<Remedy> {
        if !op.is_pinned() {
            return REMEDIES.to_vec();
        }
        let may_add_floats = self.floats != Floats::Forbidden;
        // A microcontroller has more room for float weights in the file than for restored ones in memory.
        let may_restore_weights = self
            .platform
            .device
            .is_none_or(|device| device.has_compressed_weights);
        let remedies: [(Remedy, bool); _] = [
            (quantized::move_as_stored, true),
            (quantized::rescale_afterwards, true),
            (
                quantized::restore_when_run,
                may_add_floats && may_restore_weights,
            ),
            (quantized::restore_now, may_add_floats),
        ];
        remedies
            .into_iter()
            .filter_map(|(remedy, is_allowed)| is_allowed.then_some(remedy))
            .collect()
    }

    fn attempt(
        &mut self,
        graph: &mut Graph,
        id: OpId,
        lack: Lack,
        remedy: impl FnOnce(&mut Builder) -> Replacement,
    ) -> bool {
        let op = graph.op(id).clone();
        let mark = graph.op_capacity();
        let results = remedy(&mut Builder::before(graph, id))
            .ok()
            .flatten()
            .filter(|results| {
                let agrees =
                    |(&old, &new): (&Value, &Value)| graph.ty(old).merge(graph.ty(new)).is_some();
                results.len() == op.outputs.len() && op.outputs.iter().zip(results).all(agrees)
            });
        self.under_way.push((op.code, op.is_pinned(), lack));
        let results = results.and_then(|results| self.fit_new_ops(graph, id, mark, &results));
        self.under_way.pop();
        let Some(results) = results else {
            graph
                .ops_since(mark)
                .filter(|&new| !graph.is_erased(new))
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|new| graph.erase(new));
            return false;
        };
        for (&old, new) in op.outputs.iter().zip(results) {
            if graph
                .producer(new)
                .is_some_and(|producer| producer.index() >= mark)
            {
                graph.fact_mut(new).ty = graph
                    .ty(old)
                    .merge(graph.ty(new))
                    .unwrap_or_else(|| graph.ty(old).clone());
            }
            graph.replace_uses(old, new);
        }
        graph.erase(id);
        true
    }

    /// Gives the values that `results` have become.
    fn fit_new_ops(
        &mut self,
        graph: &mut Graph,
        id: OpId,
        mark: usize,
        results: &[Value],
    ) -> Option<Vec<Value>> {
        let new: Vec<_> = graph.ops_since(mark).collect();
        // As this op's operands, the results are kept alive and follow their replacements.
        let holder = graph.insert(
            id,
            Code::Return,
            results,
            Attrs::default(),
            Vec::new(),
            Default::default(),
        );
        self.erase_unused(graph, mark);
        let all_fit = new
            .into_iter()
            .all(|new| graph.is_erased(new) || self.fit(graph, new));
        let results = graph.op(holder).inputs.to_vec();
        graph.erase(holder);
        all_fit.then_some(results)
    }

    /// Among the ops created since `mark`.
    fn erase_unused(&self, graph: &mut Graph, mark: usize) {
        let mut pending: Vec<_> = graph.ops_since(mark).collect();
        while let Some(id) = pending.pop() {
            let op = graph.op(id).clone();
            let is_unused = id.index() >= mark && !graph.is_erased(id) && graph.is_unused(id);
            if is_unused && self.effects.purity(&op) != Purity::Writes {
                graph.erase(id);
                pending.extend(op.inputs.iter().filter_map(|&input| graph.producer(input)));
            }
        }
    }
}

fn one(result: Value) -> Replacement {
    Ok(Some(vec![result]))
}

/// The sizes of a value whose shape is known.
fn sizes(b: &Builder, value: Value) -> anyhow::Result<Vec<i64>> {
    b.dims(value)?
        .into_iter()
        .map(|dim| b.known(dim, "a size"))
        .collect()
}

/// `value` in the shape of `like`.
fn shaped_as(b: &mut Builder, value: Value, like: Value) -> anyhow::Result<Value> {
    let sizes = sizes(b, like)?;
    reshaped(b, value, &sizes)
}

fn reshaped(b: &mut Builder, value: Value, sizes: &[i64]) -> anyhow::Result<Value> {
    if b.ty(value).sizes().as_deref() == Some(sizes) && b.ty(value).shape().is_some() {
        return Ok(value);
    }
    b.reshape_to(value, sizes)
}

/// A concatenation of one or more parts.
fn joined(b: &mut Builder, parts: &[Value], axis: usize) -> anyhow::Result<Value> {
    if let [only] = parts {
        Ok(*only)
    } else {
        b.concat(parts, axis as i64)
    }
}

/// A slice of one axis, or `x` itself where that is all of it.
fn part(b: &mut Builder, x: Value, axis: usize, start: i64, len: i64) -> anyhow::Result<Value> {
    if start == 0 && b.dims(x)?[axis].is(len) {
        Ok(x)
    } else {
        b.narrow(x, axis, start, len)
    }
}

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
mod spectra;

pub(super) use indexing::overwrite;

use super::Replacement;
use crate::diagnostic::Diagnostic;
use crate::ir::{Attrs, Graph, Module, Op, OpId, Value};
use crate::kernels::{Platform, runtime_limit};
use crate::ops::{Builder, Effects, Limit, Purity};
use crate::schema::Code;

/// A remedy that pairs every element with every other may make a tensor of this many.
const MOST_PAIRS: i64 = 1 << 16;

type Remedy = fn(&mut Builder, &Op, Limit) -> Replacement;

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
    indexing::gather_by_product,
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
    diagnostics: &mut Vec<Diagnostic>,
) {
    restrict_where(
        module,
        platform,
        |_, op| !floats.defers(op),
        floats,
        diagnostics,
    );
}

/// Comes before `conform`, which would pick a stand-in for a dtype with no regard to the platform.
pub fn restrict_ideal_ops(
    module: &mut Module,
    platform: &Platform,
    floats: Floats,
    diagnostics: &mut Vec<Diagnostic>,
) {
    if platform.is_restricted() {
        let effects = Effects::of(module);
        for graph in &mut module.graphs {
            let mark = graph.op_capacity();
            spectra::compute_by_products(graph, platform);
            if graph.op_capacity() > mark {
                erase_unused(graph, &effects, 0);
            }
        }
    }
    let is_due = |graph: &Graph, op: &Op| matches!(runtime_limit(graph, op), Some(Limit::DType(_)));
    restrict_where(module, platform, is_due, floats, diagnostics);
}

fn restrict_where(
    module: &mut Module,
    platform: &Platform,
    is_due: impl Fn(&Graph, &Op) -> bool,
    floats: Floats,
    diagnostics: &mut Vec<Diagnostic>,
) {
    if !platform.is_restricted() {
        return;
    }
    let effects = Effects::of(module);
    let mut restrictor = Restrictor {
        platform,
        floats,
        effects: &effects,
        under_way: Vec::new(),
    };
    let mut back_in_float = quantized::BackInFloat::default();
    for graph in &mut module.graphs {
        let graph_mark = graph.op_capacity();
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            let op_mark = graph.op_capacity();
            if is_due(graph, &op) && restrictor.make_run(graph, id) && graph.is_erased(id) {
                back_in_float.note(graph, &op, op_mark);
            }
        }
        if graph.op_capacity() > graph_mark {
            shortcuts::take(graph, graph_mark, platform);
            erase_unused(graph, &effects, 0);
        }
    }
    diagnostics.extend(back_in_float.warning(platform));
}

/// Narrowing is left to `conform`, which accounts for it.
fn lossless_remedy(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let mut losses = Vec::new();
    let results = super::remedy(b, op, limit, &mut losses)?;
    Ok(results.filter(|_| losses.is_empty()))
}

/// An op that exceeds a limit.
#[derive(Clone, Copy, PartialEq)]
struct Problem {
    code: Code,
    is_ordinary: bool,
    limit: Limit,
}

struct Restrictor<'a> {
    platform: &'a Platform,
    floats: Floats,
    effects: &'a Effects,
    /// The problems whose remedies are being tried. Meeting one again means that they go in a circle.
    under_way: Vec<Problem>,
}

impl Restrictor<'_> {
    /// Whether the op runs, or has been replaced by ops that do.
    fn make_run(&mut self, graph: &mut Graph, id: OpId) -> bool {
        let op = graph.op(id).clone();
        if let Some(limit) = runtime_limit(graph, &op) {
            return self.mend_for_runtime(graph, id, limit);
        }
        let Err(limit) = self.platform.kernel(graph, &op) else {
            return true;
        };
        let problem = Problem {
            code: op.code,
            is_ordinary: graph.is_ordinary(&op),
            limit,
        };
        if self.under_way.contains(&problem)
            || op.outputs.iter().any(|&output| graph.is_state(output))
        {
            return false;
        }

        let remedies = if problem.is_ordinary {
            REMEDIES.to_vec()
        } else {
            self.remedies_for_quantized_ops()
        };
        let is_replaced = remedies
            .into_iter()
            .any(|remedy| self.attempt(graph, id, problem, |b| remedy(b, &op, limit)));
        // A reshape to or from a shape that the platform lacks may yet cancel against its neighbour.
        let may_cancel = op.code == Code::Reshape
            && matches!(
                limit,
                Limit::Rank(_) | Limit::LeastRank(_) | Limit::Other(_)
            );
        is_replaced || may_cancel
    }

    /// For an op that not even the newest runtime takes.
    fn mend_for_runtime(&mut self, graph: &mut Graph, id: OpId, limit: Limit) -> bool {
        let op = graph.op(id).clone();
        if self.under_way.len() >= super::MAX_GENERATIONS || graph.is_quantized(&op) {
            return false;
        }
        // It must not be mistaken for the same limit of the platform, whose remedies are others.
        let problem = Problem {
            code: op.code,
            is_ordinary: true,
            limit: Limit::Internal,
        };
        if self.attempt(graph, id, problem, |b| lossless_remedy(b, &op, limit)) {
            return true;
        }
        // The runtime's choice of a stand-in dtype need not be the platform's.
        let stand_ins: [Remedy; _] = [general::in_int32, general::in_float32];
        matches!(limit, Limit::DType(_))
            && stand_ins
                .iter()
                .any(|remedy| self.attempt(graph, id, problem, |b| remedy(b, &op, problem.limit)))
    }

    fn remedies_for_quantized_ops(&self) -> Vec<Remedy> {
        let mut remedies: Vec<Remedy> = vec![
            quantized::move_as_stored,
            quantized::rescale_afterwards,
            quantized::rescale_first,
            quantized::softmax_through_int16,
        ];
        if self.floats == Floats::Forbidden {
            return remedies;
        }
        // A microcontroller has more room for float weights in the file than for restored ones in memory.
        if self
            .platform
            .device
            .is_none_or(|device| device.has_compressed_weights)
        {
            remedies.push(quantized::restore_when_run);
        }
        remedies.push(quantized::restore_now);
        remedies
    }

    /// Replaces the op by what `remedy` emits, if all of that can be made to run.
    fn attempt(
        &mut self,
        graph: &mut Graph,
        id: OpId,
        problem: Problem,
        remedy: impl FnOnce(&mut Builder) -> Replacement,
    ) -> bool {
        self.under_way.push(problem);
        let outcome = Builder::try_replace(graph, id, |b| {
            let mark = b.op_capacity();
            let results = remedy(b)?.filter(|results| b.can_stand_for(id, results));
            Ok(results.and_then(|results| self.make_new_ops_run(b, id, mark, &results)))
        });
        self.under_way.pop();
        outcome.unwrap_or(false)
    }

    /// Gives the values that `results` have become.
    fn make_new_ops_run(
        &mut self,
        graph: &mut Graph,
        id: OpId,
        mark: usize,
        results: &[Value],
    ) -> Option<Vec<Value>> {
        let new_ops: Vec<_> = graph.ops_since(mark).collect();
        // As this op's operands, the results are kept alive and follow their replacements.
        let holder = graph.insert(
            id,
            Code::Return,
            results,
            Attrs::default(),
            Vec::new(),
            Default::default(),
        );
        erase_unused(graph, self.effects, mark);
        let all_run = new_ops
            .into_iter()
            .all(|new| graph.is_erased(new) || self.make_run(graph, new));
        let results = graph.op(holder).inputs.to_vec();
        graph.erase(holder);
        all_run.then_some(results)
    }
}

/// Among the ops created since `mark`.
fn erase_unused(graph: &mut Graph, effects: &Effects, mark: usize) {
    let mut pending: Vec<_> = graph.ops_since(mark).collect();
    while let Some(id) = pending.pop() {
        let op = graph.op(id).clone();
        let is_unused = id.index() >= mark && !graph.is_erased(id) && graph.is_unused(id);
        if is_unused && effects.purity(&op) != Purity::Writes {
            graph.erase(id);
            pending.extend(op.inputs.iter().filter_map(|&input| graph.producer(input)));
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

//! Keeps the runtime from preparing ops that are never going to run.
//!
//! IF prepares both of its branches, and WHILE its body, before the condition is known. So an op can fail on the very
//! shapes that the condition rules out. But the runtime prepares a graph only as far as its first op whose result has a
//! shape that depends on data, and the rest when it gets there. A graph that may not run, and that has an op that may
//! fail, therefore starts with a UNIQUE of a constant, whose results nothing reads.
//!
//! The same barrier in the first graph makes an old runtime leave the model to its own kernels: its XNNPACK takes no graph
//! with such a shape.

mod shapes;

pub(super) use shapes::size_operands;

use super::loops::known_from_shapes;
use super::unroll::surely_starts;
use crate::ir::{Graph, KEPT, Module, Op, OpId, Type, Value, attrs};
use crate::kernels::{Platform, Quirk};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// It must come after every stage that erases unused ops.
pub fn defer_preparation(module: &mut Module, platform: &Platform) -> Result<()> {
    if platform.must_decline_xnnpack(module) {
        insert_barrier(&mut module.graphs[0])?;
    }

    if !platform.has_quirk(Quirk::PreparesIdleGraphs) {
        return Ok(());
    }

    let calls = calls_by_callee(module);
    let is_fragile = |&index: &usize| !calls[index].is_empty() && may_fail(&module.graphs[index]);
    let mut pending: Vec<_> = (0..module.graphs.len()).filter(is_fragile).collect();

    let mut seen = FxHashSet::default();
    while let Some(index) = pending.pop() {
        if !seen.insert(index) {
            continue;
        }
        if calls[index].iter().any(|call| call.may_skip(module, index)) {
            insert_barrier(&mut module.graphs[index])?;
        } else {
            // It is prepared with its callers, which may not run themselves.
            pending.extend(calls[index].iter().map(|call| call.graph));
        }
    }
    Ok(())
}

/// An IF or a WHILE, and the graph that it is in.
#[derive(Clone, Copy)]
struct Call {
    graph: usize,
    op: OpId,
}

impl Call {
    /// Whether the op can finish without running `callee`.
    fn may_skip(&self, module: &Module, callee: usize) -> bool {
        let graph = &module.graphs[self.graph];
        let op = graph.op(self.op);
        if op.code == Code::If {
            return true;
        }
        let [cond, body] = op.loop_parts();
        callee == body
            && !is_window_around(graph, &module.graphs[body])
            && !surely_starts(graph, op, &module.graphs[cond])
    }
}

/// The optimizer nests a long loop in another, whose body it names after the inner one's. The outer loop goes on only
/// while the inner one has a step to take. A barrier in the inner one would double the time of a short step.
fn is_window_around(outer_body: &Graph, body: &Graph) -> bool {
    outer_body.name.strip_suffix("/window") == Some(&body.name)
}

fn calls_by_callee(module: &Module) -> Vec<Vec<Call>> {
    let mut calls = vec![Vec::new(); module.graphs.len()];
    for (index, graph) in module.graphs.iter().enumerate() {
        for id in graph.ops_with(&[Code::If, Code::While]) {
            for (_, callee) in graph.op(id).callees() {
                calls[callee].push(Call {
                    graph: index,
                    op: id,
                });
            }
        }
    }
    calls
}

/// Whether one of the graph's own ops may fail while the graph is prepared, for some shapes that its types allow.
fn may_fail(graph: &Graph) -> bool {
    let early = known_from_shapes(graph);
    // What follows from an op that waits for data is prepared only when it runs, however a delegate orders the ops.
    let mut late = FxHashSet::default();
    for op in graph.ops() {
        let follows = op.inputs.iter().any(|input| late.contains(input));
        if follows || waits_for_data(graph, op, &early) {
            late.extend(op.outputs.iter().copied());
        } else if !shapes::always_fit(graph, op, &early) {
            return true;
        }
    }
    false
}

/// Whether the kernel leaves the shape of its result open until it runs.
fn waits_for_data(graph: &Graph, op: &Op, early: &FxHashSet<Value>) -> bool {
    let is_data = |&value: &Value| {
        value != Value::ABSENT && graph.as_constant(value).is_none() && !early.contains(&value)
    };
    let has_open_result = |&result: &Value| graph.ty(result).shape().is_none();
    let deciding = match op.code {
        Code::Where => 0..1,
        _ => shapes::size_operands(op.code),
    };
    let mut deciding = op.inputs.iter().take(deciding.end).skip(deciding.start);
    deciding.any(is_data) && op.outputs.iter().any(has_open_result)
}

fn insert_barrier(graph: &mut Graph) -> Result<()> {
    let first = graph.next(OpId::RETURN);
    let mut b = Builder::before(graph, first);
    let zero = b.ints(&[0]);
    let options = attrs![IDX_OUT_TYPE = DType::I32].with(KEPT, true);
    let types = vec![Type::of_rank(DType::I32, Some(1)), b.ty(zero).clone()];
    b.emit_declared(Code::Unique, &[zero], options, types)?;
    Ok(())
}

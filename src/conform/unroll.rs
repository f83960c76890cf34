//! Writes out loops with a known number of iterations, for the platforms that have no WHILE.
//!
//! The condition and the body are copied into the calling graph in turn. The builder folds as it goes, so a counter
//! stays a constant, and the condition folds to true or false. If it does not fold, the copies are erased again.

use super::restrict::overwrite;
use crate::ir::{Dim, Graph, Module, Op, OpId, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

/// The most ops that one graph's loops may become.
const MOST_OPS: usize = 20_000;

/// A loop that cannot be written out stays, to be named in the verdict.
pub fn unroll(module: &mut Module) {
    for index in 0..module.graphs.len() {
        let mut graph = module.graphs[index].clone();
        unroll_graph(module, &mut graph);
        module.graphs[index] = graph;
    }
    module.compact();
}

fn unroll_graph(module: &Module, graph: &mut Graph) {
    let op_limit = graph.op_capacity() + MOST_OPS;
    let mut pending: Vec<_> = graph.op_ids().collect();
    while let Some(id) = pending.pop() {
        let op = graph.op(id).clone();
        if op.code != Code::While || !graph.is_ordinary(&op) {
            continue;
        }

        let mark = graph.op_capacity();
        let Ok(results) = iterate(module, graph, id, op_limit) else {
            for copy in graph.ops_since(mark).rev() {
                graph.erase(copy);
            }
            continue;
        };

        for (&old, new) in op.outputs.iter().zip(results) {
            graph.replace_uses(old, new);
        }
        graph.erase(id);
        // The body may have held loops of its own.
        pending.extend(graph.ops_since(mark));
    }
}

/// Whether the condition of a WHILE in `graph` holds at first, whatever the model is fed.
pub(super) fn surely_starts(graph: &Graph, op: &Op, cond: &Graph) -> bool {
    let mut scratch = Graph::new("");
    let copy = |&input: &Value| scratch.add_value(graph.fact(input).clone());
    let arguments: Vec<_> = op.inputs.iter().map(copy).collect();

    let mut b = Builder::new(&mut scratch, op.origin.clone());
    let Ok(results) = Inliner::new(cond).call(&mut b, &arguments) else {
        return false;
    };
    let goes_on = results.first().and_then(|&result| b.uniform_value(result));
    goes_on.is_some_and(|truth| truth != 0.0)
}

/// Emits every iteration ahead of the WHILE `id`, and gives the loop variables after the last.
fn iterate(module: &Module, graph: &mut Graph, id: OpId, op_limit: usize) -> Result<Vec<Value>> {
    let op = graph.op(id).clone();
    let [cond, body] = op.loop_parts();
    let mut cond = Inliner::new(&module.graphs[cond]);
    let mut body = Inliner::new(&module.graphs[body]);

    let mut b = Builder::before(graph, id);
    let mut variables = op.inputs.to_vec();
    for _ in 0..MOST_OPS {
        let results = cond.call(&mut b, &variables)?;
        let goes_on = *results.first().context("it has no condition")?;
        let truth = b
            .uniform_value(goes_on)
            .context("the number of iterations depends on data")?;
        if truth == 0.0 {
            check_results(&b, &op, &variables)?;
            return Ok(variables);
        }

        variables = body.call(&mut b, &variables)?;
        ensure!(b.op_capacity() <= op_limit, "the loop is too long");
    }
    bail!("the loop is too long")
}

/// The ops that read a loop's results rely on the types that a file declares for them, which may be false.
fn check_results(graph: &Graph, op: &Op, results: &[Value]) -> Result<()> {
    for (&declared, &found) in op.outputs.iter().zip(results) {
        let is_read = graph.users(declared).any(|reader| reader != OpId::RETURN);
        let agrees = graph.ty(declared).merge(graph.ty(found)).is_some();
        ensure!(agrees || !is_read, "it gives another type than it declares");
    }
    Ok(())
}

/// Copies one graph into another, any number of times.
struct Inliner<'a> {
    callee: &'a Graph,
    /// The copy of each of the callee's values. Constants stay from one call to the next, so that all iterations
    /// share their weights.
    copies: FxHashMap<Value, Value>,
}

impl<'a> Inliner<'a> {
    fn new(callee: &'a Graph) -> Self {
        let mut copies = FxHashMap::default();
        copies.insert(Value::ABSENT, Value::ABSENT);
        Inliner { callee, copies }
    }

    fn call(&mut self, b: &mut Builder, arguments: &[Value]) -> Result<Vec<Value>> {
        let callee = self.callee;
        self.bind(&callee.inputs, arguments);
        for op in callee.ops() {
            ensure!(is_plain(callee, op), "only plain ops can be copied");
            b.origin = op.origin.clone();
            let inputs = self.copies_of(b, &op.inputs);
            let results = copy_op(b, callee, op, &inputs)?;
            self.bind(&op.outputs, &results);
        }
        Ok(self.copies_of(b, callee.outputs()))
    }

    fn bind(&mut self, originals: &[Value], copies: &[Value]) {
        for (&original, &copy) in originals.iter().zip(copies) {
            self.copies.insert(original, copy);
        }
    }

    /// A value that has no copy yet is a constant, and gets one now.
    fn copies_of(&mut self, b: &mut Builder, originals: &[Value]) -> Vec<Value> {
        let mut copies = Vec::new();
        for &original in originals {
            let copy_constant = || b.add_value(self.callee.fact(original).clone());
            copies.push(*self.copies.entry(original).or_insert_with(copy_constant));
        }
        copies
    }
}

fn is_plain(callee: &Graph, op: &Op) -> bool {
    let has_state = op.tensors().any(|value| callee.is_state(value));
    callee.is_ordinary(op) && !has_state
}

fn copy_op(b: &mut Builder, callee: &Graph, op: &Op, inputs: &[Value]) -> Result<Vec<Value>> {
    // With known starts, the updates of all iterations become one concatenation.
    if op.code == Code::DynamicUpdateSlice
        && let &[x, update, starts] = inputs
        && let Some(starts) = b.fact(starts).ints()
    {
        return Ok(vec![overwrite(b, x, update, &starts)?]);
    }

    let is_inferred = b.result_facts(op.code, inputs, &op.attrs)?.is_some();
    if is_inferred {
        return b.emit_several(op.code, inputs, op.attrs.clone());
    }

    let declared = op.outputs.iter().map(|&output| callee.ty(output));
    let types = declared.map(with_fresh_symbols).collect();
    b.emit_declared(op.code, inputs, op.attrs.clone(), types)
}

/// A declared type's symbols hold for one iteration only.
fn with_fresh_symbols(ty: &Type) -> Type {
    let Some(sizes) = ty.sizes() else {
        return Type::unranked(ty.dtype);
    };
    let dims: Vec<_> = sizes.into_iter().map(Dim::from_declared).collect();
    Type::new(ty.dtype, dims)
}

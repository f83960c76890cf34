//! Writes out loops with a known number of iterations, for the platforms that have no WHILE.

use super::restrict::overwrite;
use crate::ir::{Dim, Graph, Module, Op, OpId, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::target::Usage;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

/// The most ops that one graph's loops may become.
const MOST_OPS: usize = 20_000;

/// A loop that cannot be written out stays, to be named in the verdict.
pub fn unroll(module: &mut Module) {
    for index in 0..module.graphs.len() {
        let mut graph = module.graphs[index].clone();
        let limit = graph.op_capacity() + MOST_OPS;
        let mut pending: Vec<_> = graph.op_ids().collect();
        while let Some(id) = pending.pop() {
            let (op, mark) = (graph.op(id).clone(), graph.op_capacity());
            if op.code != Code::While || op.is_pinned() {
                continue;
            }
            match iterate(module, &mut graph, id, &op, limit) {
                Ok(results) => {
                    op.outputs
                        .iter()
                        .zip(results)
                        .for_each(|(&old, new)| graph.replace_uses(old, new));
                    graph.erase(id);
                    pending.extend(graph.ops_since(mark));
                }
                Err(_) => graph.ops_since(mark).rev().for_each(|new| graph.erase(new)),
            }
        }
        module.graphs[index] = graph;
    }
    module.compact();
}

/// Whether the condition of a WHILE in `graph` holds at first, whatever the model is fed.
pub(super) fn surely_starts(graph: &Graph, op: &Op, cond: &Graph) -> bool {
    let mut scratch = Graph::new("");
    let copy = |&input: &Value| scratch.add_value(graph.fact(input).clone());
    let arguments: Vec<_> = op.inputs.iter().map(copy).collect();
    let mut b = Builder::new(&mut scratch, op.origin.clone());
    let results = inline(&mut b, cond, &arguments, &mut FxHashMap::default()).unwrap_or_default();
    let goes_on = results.first().and_then(|&result| b.uniform_value(result));
    goes_on.is_some_and(|truth| truth != 0.0)
}

fn iterate(
    module: &Module,
    graph: &mut Graph,
    id: OpId,
    op: &Op,
    limit: usize,
) -> Result<Vec<Value>> {
    let [cond, body] = op.loop_parts().map(|part| &module.graphs[part]);
    let (mut b, mut variables) = (Builder::before(graph, id), op.inputs.to_vec());
    let mut constants = [FxHashMap::default(), FxHashMap::default()];
    for _ in 0..MOST_OPS {
        let goes_on = *inline(&mut b, cond, &variables, &mut constants[0])?
            .first()
            .context("it has no condition")?;
        if b.uniform_value(goes_on)
            .context("the number of iterations depends on data")?
            == 0.0
        {
            return Ok(variables);
        }
        variables = inline(&mut b, body, &variables, &mut constants[1])?;
        ensure!(b.op_capacity() <= limit, "the loop is too long");
    }
    anyhow::bail!("the loop is too long")
}

/// `values` keeps the callee's constants from one call to the next, so that all iterations share their weights.
fn inline(
    b: &mut Builder,
    callee: &Graph,
    arguments: &[Value],
    values: &mut FxHashMap<Value, Value>,
) -> Result<Vec<Value>> {
    values.extend(
        callee
            .inputs
            .iter()
            .copied()
            .zip(arguments.iter().copied())
            .chain([(Value::ABSENT, Value::ABSENT)]),
    );
    let translate = |b: &mut Builder, values: &mut FxHashMap<_, _>, own: &[Value]| -> Vec<Value> {
        own.iter()
            .map(|&own| {
                *values
                    .entry(own)
                    .or_insert_with(|| b.add_value(callee.fact(own).clone()))
            })
            .collect()
    };
    for op in callee.ops() {
        let is_plain = !op.is_pinned()
            && !Usage::of(callee, op)
                .tensors()
                .any(|value| callee.is_state(value));
        ensure!(is_plain, "only plain ops can be copied");
        b.origin = op.origin.clone();
        let inputs = translate(b, values, &op.inputs);
        let results = match b.fact(*inputs.last().unwrap_or(&Value::ABSENT)).ints() {
            Some(starts) if op.code == Code::DynamicUpdateSlice => {
                vec![overwrite(b, inputs[0], inputs[1], &starts)?]
            }
            _ if b.result_facts(op.code, &inputs, &op.attrs)?.is_some() => {
                b.emit_several(op.code, &inputs, op.attrs.clone())?
            }
            _ => {
                // A declared type's symbols hold for one iteration only.
                let declared = |&output: &Value| {
                    let dims = callee
                        .ty(output)
                        .sizes()
                        .map(|sizes| sizes.into_iter().map(Dim::from_declared).collect());
                    Type {
                        dtype: callee.dtype(output),
                        dims,
                    }
                };
                b.emit_declared(
                    op.code,
                    &inputs,
                    op.attrs.clone(),
                    op.outputs.iter().map(declared).collect(),
                )?
            }
        };
        values.extend(op.outputs.iter().copied().zip(results));
    }
    Ok(translate(b, values, callee.outputs()))
}

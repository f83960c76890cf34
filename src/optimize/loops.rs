//! The questions that passes ask of loops and conditionals.
//!
//! A loop's variables are numbered. Variable `i` is operand and result `i` of the WHILE op, input
//! `i` of its condition, and input and output `i` of its body.

use super::pattern::require;
use crate::ir::{Graph, Module, Op, OpId, Value};
use crate::schema::Code;

/// Where an op that runs other graphs is in a module.
#[derive(Clone, Copy)]
pub struct Caller {
    pub graph: usize,
    pub id: OpId,
}

impl Caller {
    pub fn op(self, module: &Module) -> Op {
        module.graphs[self.graph].op(self.id).clone()
    }
}

/// Every op of `code` that is the only one to run its graphs, so that it may change them.
pub fn sole_callers(module: &Module, code: Code) -> Vec<Caller> {
    let calls = count_calls(module);

    let mut callers = Vec::new();
    for (index, graph) in module.graphs.iter().enumerate() {
        for id in graph.ops_with(&[code]) {
            let op = graph.op(id);
            if graph.is_ordinary(op) && op.callees().all(|(_, callee)| calls[callee] == 1) {
                callers.push(Caller { graph: index, id });
            }
        }
    }
    callers
}

/// For each graph, how many ops and entry points run it.
fn count_calls(module: &Module) -> Vec<usize> {
    let mut calls = module.call_counts();
    for entry in &module.entries {
        calls[entry.graph] += 1;
    }
    calls
}

/// A WHILE op, with the graph that it is in and the two that it runs.
pub struct Loop<'m> {
    pub op: &'m Op,
    pub outer: &'m Graph,
    pub cond: &'m Graph,
    pub body: &'m Graph,
}

impl<'m> Loop<'m> {
    pub fn at(module: &'m Module, caller: Caller) -> Loop<'m> {
        let outer = &module.graphs[caller.graph];
        let op = outer.op(caller.id);
        let [cond, body] = op.loop_parts();
        Loop {
            op,
            outer,
            cond: &module.graphs[cond],
            body: &module.graphs[body],
        }
    }

    /// The constant that each iteration adds to a variable.
    pub fn step(&self, variable: usize) -> Option<i64> {
        let body = self.body;
        let sum = body.made_by(body.outputs()[variable], Code::Add)?;
        let (counter, step) = body.with_constant(&sum)?;
        require(counter == body.inputs[variable])?;
        body.fact(step).int()
    }
}

/// The variable that `value` is, in a loop's condition or body.
pub fn variable_of(graph: &Graph, value: Value) -> Option<usize> {
    graph.inputs.iter().position(|&input| input == value)
}

/// Whether the body passes a variable on unchanged.
pub fn is_invariant(body: &Graph, variable: usize) -> bool {
    body.outputs()[variable] == body.inputs[variable]
}

/// `row` where `start` is the position `[row, 0, ...]`.
pub fn row_index(body: &Graph, start: Value) -> Option<Value> {
    let op = body.source(start)?;
    let is_zero = |&value: &Value| body.fact(value).int() == Some(0);
    let is_position = match op.code {
        Code::Pack => op.inputs[1..].iter().all(is_zero),
        Code::Reshape | Code::ExpandDims => body.ty(op.inputs[0]).rank() == Some(0),
        _ => false,
    };
    require(is_position)?;
    Some(op.inputs[0])
}

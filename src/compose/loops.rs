//! Builds a WHILE whose variables keep their shapes.
//!
//! Its subgraphs see only their own inputs. So a value that the loop merely reads is copied into each subgraph if it is
//! constant, and otherwise carried after the state, unchanged.

use super::prelude::*;
use crate::ir::{Graph, Module, Type};

pub struct Loop {
    /// The state, and then the fixed values that are not constant.
    carried: Vec<Value>,
    state_len: usize,
    fixed: Vec<Value>,
}

impl Loop {
    /// The loop only reads the `fixed` values, and changes the `state`.
    pub fn new(outer: &Builder, fixed: &[Value], state: &[Value]) -> Loop {
        let computed = fixed
            .iter()
            .filter(|&&value| outer.as_constant(value).is_none());
        Loop {
            carried: state.iter().chain(computed).copied().collect(),
            state_len: state.len(),
            fixed: fixed.into(),
        }
    }

    pub(super) fn carried(&self) -> &[Value] {
        &self.carried
    }

    /// The condition or the body. `compute` gets the fixed values and the state as values of the new graph.
    pub fn part(
        &self,
        outer: &Builder,
        name: &str,
        compute: impl FnOnce(Builder, &[Value], &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Graph> {
        let mut graph = Graph::new(format!("{}/{name}", outer.origin.path()));
        for &value in &self.carried {
            graph.add_input(outer.ty(value).clone());
        }
        let inputs = graph.inputs.clone();
        let (state, passed_on) = inputs.split_at(self.state_len);

        let mut passed_on = passed_on.iter().copied();
        let inside = |&value: &Value| match outer.as_constant(value) {
            Some(tensor) => Some(graph.add_value(tensor.clone().into())),
            None => passed_on.next(),
        };
        let fixed: Vec<_> = self.fixed.iter().filter_map(inside).collect();

        let results = compute(
            Builder::new(&mut graph, outer.origin.clone()),
            &fixed,
            state,
        )?;
        graph.set_outputs(&results);
        Ok(graph)
    }

    /// Returns the last state.
    pub fn emit(
        &self,
        b: &mut Builder,
        module: &mut Module,
        cond: Graph,
        mut body: Graph,
    ) -> Result<Vec<Value>> {
        ensure!(
            body.outputs().len() == self.state_len,
            "the loop's body must give {} values",
            self.state_len
        );
        let outputs = [body.outputs(), &body.inputs[self.state_len..]].concat();
        let types: Vec<Type> = self
            .carried
            .iter()
            .map(|&value| b.ty(value).clone())
            .collect();
        for (ty, &output) in types.iter().zip(&outputs) {
            ensure!(
                ty.merge(body.ty(output)).is_some(),
                "a step turns the state {ty} into {}",
                body.ty(output)
            );
        }
        body.set_outputs(&outputs);

        let options = attrs![
            COND_SUBGRAPH_INDEX = module.add_graph(cond) as i64,
            BODY_SUBGRAPH_INDEX = module.add_graph(body) as i64
        ];
        let mut results = b.emit_declared(Code::While, &self.carried, options, types)?;
        results.truncate(self.state_len);
        Ok(results)
    }
}

/// Room for a loop's results: `count` entries with the given extents.
pub fn zero_stack(b: &mut Builder, count: Value, extents: &[Value], dtype: DType) -> Result<Value> {
    let shape = b.vector(&[&[count], extents].concat())?;
    let zero = b.scalar(dtype, 0.0);
    b.apply(Code::Fill, &[shape, zero])
}

/// `stack[index] = entry`.
pub fn write_entry(b: &mut Builder, stack: Value, index: Value, entry: Value) -> Result<Value> {
    let zero = b.int(0);
    let mut start = vec![zero; b.rank(entry)? + 1];
    start[0] = index;

    let update = b.expand_dims(entry, 0)?;
    let start = b.vector(&start)?;
    b.apply(Code::DynamicUpdateSlice, &[stack, update, start])
}

//! Loops that a lowering needs although the model has none.
//!
//! A WHILE's subgraphs see only their own inputs. So a value that the loop merely reads is copied
//! into each subgraph if it is constant, and otherwise carried after the state, unchanged.

use super::prelude::*;
use crate::ir::{Graph, Type};
use crate::legalize::Scope;

/// A loop's condition or body. It takes the values that the loop only reads, and those that it
/// changes.
pub type Part<'f> = &'f dyn Fn(&mut Scope, &[Value], &[Value]) -> Result<Vec<Value>>;

/// Replaces `state` by what `step` makes of it while `goes_on`. No shape may change.
pub fn repeat(
    s: &mut Scope,
    fixed: &[Value],
    state: &[Value],
    goes_on: Part,
    step: Part,
) -> Result<Vec<Value>> {
    let is_computed = |value: &Value| s.b.as_constant(*value).is_none();
    let mut carried = state.to_vec();
    carried.extend(fixed.iter().copied().filter(is_computed));

    let signature = Signature {
        types: carried.iter().map(|&value| s.b.ty(value).clone()).collect(),
        state_len: state.len(),
        fixed,
    };
    let cond = signature.add_subgraph(s, Role::Condition, goes_on)?;
    let body = signature.add_subgraph(s, Role::Body, step)?;

    let options = attrs![COND_SUBGRAPH_INDEX = cond, BODY_SUBGRAPH_INDEX = body];
    let mut results =
        s.b.emit_declared(Code::While, &carried, options, signature.types)?;
    results.truncate(state.len());
    Ok(results)
}

#[derive(PartialEq)]
enum Role {
    Condition,
    Body,
}

/// What both subgraphs of a loop take.
struct Signature<'a> {
    /// Of the state, and then of the fixed values that are not constant.
    types: Vec<Type>,
    state_len: usize,
    /// As values of the outer graph.
    fixed: &'a [Value],
}

impl Signature<'_> {
    /// Returns the index of the new subgraph.
    fn add_subgraph(&self, s: &mut Scope, role: Role, part: Part) -> Result<i64> {
        let name = match role {
            Role::Condition => "cond",
            Role::Body => "body",
        };
        let mut graph = Graph::new(format!("{}/{name}", s.b.origin.path()));
        let inputs: Vec<_> = self
            .types
            .iter()
            .map(|ty| graph.add_input(ty.clone()))
            .collect();
        let (state, passed_on) = inputs.split_at(self.state_len);

        let mut b = Builder::new(&mut graph, s.b.origin.clone());
        let fixed = self.fixed_inside(&s.b, &mut b, passed_on);
        let mut results = part(&mut Scope { cx: s.cx, b }, &fixed, state)?;
        if role == Role::Body {
            results.extend(passed_on);
        }

        graph.set_outputs(&results);
        Ok(s.cx.module.add_graph(graph) as i64)
    }

    /// The fixed values as those of a subgraph, whose `inputs` are the ones that are not constant.
    fn fixed_inside(&self, outer: &Builder, inner: &mut Builder, inputs: &[Value]) -> Vec<Value> {
        let mut inputs = inputs.iter().copied();
        self.fixed
            .iter()
            .filter_map(|&value| match outer.as_constant(value) {
                Some(tensor) => Some(inner.constant(tensor.clone())),
                None => inputs.next(),
            })
            .collect()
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

/// Applies a function to the first, second, ... entries of some tensors, and stacks its results.
pub struct RowMap<'a> {
    /// The tensors, whose first axes have one length.
    pub rows: &'a [Value],
    /// What the function reads besides.
    pub fixed: &'a [Value],
    /// The dtype and extents of each of its results.
    pub results: &'a [(DType, Vec<Value>)],
    /// More rows than this, or an unknown number, take a loop.
    pub most_unrolled: i64,
}

impl RowMap<'_> {
    /// `function` takes the fixed values and the entries.
    pub fn run(&self, s: &mut Scope, function: Part) -> Result<Vec<Value>> {
        let count = s.b.dim(self.rows[0], 0)?;
        match s.b.fact(count).int() {
            Some(count) if (1..=self.most_unrolled).contains(&count) => {
                self.unrolled(s, count, function)
            }
            _ => self.looped(s, count, function),
        }
    }

    fn unrolled(&self, s: &mut Scope, count: i64, function: Part) -> Result<Vec<Value>> {
        let mut unpacked = Vec::new();
        for &tensor in self.rows {
            let options = attrs![NUM = count, AXIS = 0];
            unpacked.push(s.b.emit_several(Code::Unpack, &[tensor], options)?);
        }

        let mut results_by_row = Vec::new();
        for row in 0..count as usize {
            let entries = nth_of_each(&unpacked, row);
            results_by_row.push(function(s, self.fixed, &entries)?);
        }

        (0..self.results.len())
            .map(|result| s.b.pack(&nth_of_each(&results_by_row, result), 0))
            .collect()
    }

    /// The loop's state is the index, and a stack for each result. Its fixed values are `count`,
    /// `self.rows` and `self.fixed`.
    fn looped(&self, s: &mut Scope, count: Value, function: Part) -> Result<Vec<Value>> {
        let fixed = [&[count], self.rows, self.fixed].concat();
        let mut state = vec![s.b.int(0)];
        for (dtype, extents) in self.results {
            state.push(zero_stack(&mut s.b, count, extents, *dtype)?);
        }

        let has_rows_left: Part = &|s, fixed, state| {
            let index = state[0];
            let count = fixed[0];
            Ok(vec![s.b.less(index, count)?])
        };
        let step: Part = &|s, fixed, state| self.step(s, fixed, state, function);
        let last_state = repeat(s, &fixed, &state, has_rows_left, step)?;
        Ok(last_state[1..].to_vec())
    }

    /// The body of the loop, which does one row.
    fn step(
        &self,
        s: &mut Scope,
        fixed: &[Value],
        state: &[Value],
        function: Part,
    ) -> Result<Vec<Value>> {
        let (rows, fixed) = fixed[1..].split_at(self.rows.len());
        let index = state[0];
        let stacks = &state[1..];

        let mut entries = Vec::new();
        for &tensor in rows {
            entries.push(s.b.gather(tensor, index, 0)?);
        }

        let next_index = s.b.add(index, 1)?;
        let results = function(s, fixed, &entries)?;

        let mut next_state = vec![next_index];
        for (&stack, result) in stacks.iter().zip(results) {
            next_state.push(write_entry(&mut s.b, stack, index, result)?);
        }
        Ok(next_state)
    }
}

fn nth_of_each(lists: &[Vec<Value>], index: usize) -> Vec<Value> {
    lists.iter().map(|list| list[index]).collect()
}

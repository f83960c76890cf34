//! Loops that a lowering needs although the model has none.

use super::prelude::*;
use crate::compose::loops::{Loop, write_entry, zero_stack};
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
    let looped = Loop::new(&s.b, fixed, state);
    let mut build = |name, part: Part| {
        looped.part(&s.b, name, |b, fixed, state| {
            part(&mut Scope { cx: s.cx, b }, fixed, state)
        })
    };
    let cond = build("cond", goes_on)?;
    let body = build("body", step)?;
    looped.emit(&mut s.b, &mut s.cx.module, cond, body)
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

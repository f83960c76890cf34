//! Loops that a lowering needs although the model has none.

use super::prelude::*;
use crate::ir::Graph;
use crate::legalize::Scope;

/// Takes the values that a loop only reads, and those that it changes.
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
    let carried: Vec<_> = state
        .iter()
        .copied()
        .chain(fixed.iter().copied().filter(is_computed))
        .collect();
    let types: Vec<_> = carried.iter().map(|&value| s.b.ty(value).clone()).collect();
    let mut subgraph = |role: &str, part: Part, passes_on: bool| -> Result<i64> {
        let mut graph = Graph::new(format!("{}/{role}", s.b.origin.path()));
        let inputs: Vec<_> = types.iter().map(|ty| graph.add_input(ty.clone())).collect();
        let (state, computed) = inputs.split_at(state.len());
        let (mut b, mut unused) = (
            Builder::new(&mut graph, s.b.origin.clone()),
            computed.iter().copied(),
        );
        let inside = |&value| {
            s.b.as_constant(value)
                .map(|known| b.constant(known.clone()))
                .or_else(|| unused.next())
        };
        let fixed: Vec<_> = fixed.iter().filter_map(inside).collect();
        let mut results = part(&mut Scope { cx: s.cx, b }, &fixed, state)?;
        results.extend(computed.iter().filter(|_| passes_on));
        graph.set_outputs(&results);
        Ok(s.cx.module.add_graph(graph) as i64)
    };
    let (cond, body) = (
        subgraph("cond", goes_on, false)?,
        subgraph("body", step, true)?,
    );
    let options = attrs![COND_SUBGRAPH_INDEX = cond, BODY_SUBGRAPH_INDEX = body];
    Ok(s.b.emit_declared(Code::While, &carried, options, types)?[..state.len()].to_vec())
}

/// Room for a loop's results: `count` entries with the given extents.
pub fn zero_stack(b: &mut Builder, count: Value, extents: &[Value], dtype: DType) -> Result<Value> {
    let operands = [
        b.vector(&[&[count], extents].concat())?,
        b.scalar(dtype, 0.0),
    ];
    b.apply(Code::Fill, &operands)
}

pub fn write_entry(b: &mut Builder, stack: Value, index: Value, entry: Value) -> Result<Value> {
    let start = [vec![index], vec![b.int(0); b.rank(entry)?]].concat();
    let operands = [stack, b.expand_dims(entry, 0)?, b.vector(&start)?];
    b.apply(Code::DynamicUpdateSlice, &operands)
}

/// Applies a function to the first, second, ... entries of some tensors, and stacks its results.
pub struct RowMap<'a> {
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
        let unpack = |&x| {
            s.b.emit_several(Code::Unpack, &[x], attrs![NUM = count, AXIS = 0])
        };
        let entries: Vec<_> = self.rows.iter().map(unpack).collect::<Result<_>>()?;
        let nth = |lists: &[Vec<Value>], index: usize| {
            lists.iter().map(|list| list[index]).collect::<Vec<_>>()
        };
        let results: Vec<_> = (0..count as usize)
            .map(|row| function(s, self.fixed, &nth(&entries, row)))
            .collect::<Result<_>>()?;
        (0..self.results.len())
            .map(|result| s.b.pack(&nth(&results, result), 0))
            .collect()
    }

    fn looped(&self, s: &mut Scope, count: Value, function: Part) -> Result<Vec<Value>> {
        let mut state = vec![s.b.int(0)];
        for (dtype, extents) in self.results {
            state.push(zero_stack(&mut s.b, count, extents, *dtype)?);
        }
        let step: Part = &|s, fixed, state| {
            let ((rows, fixed), index) = (fixed[1..].split_at(self.rows.len()), state[0]);
            let entries: Vec<_> = rows
                .iter()
                .map(|&x| s.b.gather(x, index, 0))
                .collect::<Result<_>>()?;
            let mut next = vec![s.b.add(index, 1)?];
            for (result, &stack) in function(s, fixed, &entries)?.into_iter().zip(&state[1..]) {
                next.push(write_entry(&mut s.b, stack, index, result)?);
            }
            Ok(next)
        };
        let goes_on: Part = &|s, fixed, state| Ok(vec![s.b.less(state[0], fixed[0])?]);
        Ok(repeat(
            s,
            &[&[count], self.rows, self.fixed].concat(),
            &state,
            goes_on,
            step,
        )?
        .split_off(1))
    }
}

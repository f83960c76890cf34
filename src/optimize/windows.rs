//! Makes a long loop fill its lists through a short window.
//!
//! The runtime copies every changed variable on each iteration, so filling n rows one by one moves n² of them. Nested in
//! a second loop, which cuts out about √n rows and puts them back, the same loop moves n√n.

use super::control::{row_index, sole_callers, step};
use super::pattern::require;
use crate::ir::{Graph, Module, Op, OpId, Type, Value};
use crate::ops::{Builder, Effects, Purity};
use crate::schema::Code;
use crate::schema::keys::{BODY_SUBGRAPH_INDEX, COND_SUBGRAPH_INDEX};
use crate::tensor::DType;
use anyhow::Result;

/// A list known to be shorter gains nothing.
const LEAST_ROWS: i64 = 200;
/// A window has `FEWEST_STEPS + n / ROWS_PER_STEP` rows, up to `MOST_STEPS`. That is near √n up to a million rows, and
/// needs no float op, which an integer model may not have.
const FEWEST_STEPS: f64 = 40.0;
const ROWS_PER_STEP: f64 = 128.0;
const MOST_STEPS: f64 = 512.0;

/// The numbers of loop variables: a counter, and the lists of one length whose row it names.
struct Filling {
    time: usize,
    lists: Vec<usize>,
}

/// Returns whether any loop changed.
pub fn fill_through_windows(module: &mut Module, effects: &Effects) -> bool {
    let mut changed = false;
    for (graph, id) in sole_callers(module, Code::While) {
        let [cond, body] = module.graphs[graph]
            .op(id)
            .loop_parts()
            .map(|part| &module.graphs[part]);
        // The condition will be asked twice where a window ends.
        let may_repeat = cond.ops().all(|op| effects.purity(op) == Purity::Pure);
        if let Some(filling) = Filling::of(cond, body).filter(|_| may_repeat) {
            changed |= filling.nest(module, graph, id).is_ok();
        }
    }
    changed
}

impl Filling {
    fn of(cond: &Graph, body: &Graph) -> Option<Filling> {
        let mut variables = body.inputs.iter().zip(body.outputs());
        require(variables.all(|(&old, &new)| {
            body.dtype(old).size() > 0 && body.ty(old).same_shape(body.ty(new))
        }))?;
        let written = |list: usize| {
            let (old, new) = (body.inputs[list], body.outputs()[list]);
            let write = body.solely_made_by(new, Code::DynamicUpdateSlice)?;
            require(
                write.inputs[0] == old
                    && body.users(old).len() == 1
                    && cond.users(cond.inputs[list]).len() == 0,
            )?;
            let [rows, count] =
                [old, write.inputs[1]].map(|value| body.ty(value).dims.as_ref()?.first().copied());
            require(count?.is(1) && rows?.value().is_none_or(|rows| rows >= LEAST_ROWS))?;
            let row =
                row_index(body, write.inputs[2]).filter(|&row| body.dtype(row) == DType::I32)?;
            let time = body.inputs.iter().position(|&input| input == row)?;
            (step(body, time) == Some(1)).then_some((time, rows?))
        };
        let first = (0..body.inputs.len()).find_map(written)?;
        Some(Filling {
            time: first.0,
            lists: (0..body.inputs.len())
                .filter(|&list| written(list) == Some(first))
                .collect(),
        })
    }

    /// The loop keeps its graphs as the inner one, with two more variables: the window's first row, and when to stop.
    fn nest(&self, module: &mut Module, graph: usize, id: OpId) -> Result<()> {
        let op = module.graphs[graph].op(id).clone();
        let [cond, body] = op.loop_parts();
        let (outer_body, types) = self.outer_body(&module.graphs[body], &op)?;
        let inner_cond = self.inner_cond(module.graphs[cond].clone(), &types, &op)?;
        module.graphs[body] = self.inner_body(module.graphs[body].clone(), &types, &op)?;
        let outer_cond = std::mem::replace(&mut module.graphs[cond], inner_cond);
        let [cond, body] = [outer_cond, outer_body].map(|part| module.add_graph(part) as i64);
        module.graphs[graph].set_attrs(
            id,
            op.attrs
                .clone()
                .with(COND_SUBGRAPH_INDEX, cond)
                .with(BODY_SUBGRAPH_INDEX, body),
        );
        Ok(())
    }

    /// Also gives the types of the inner loop's variables.
    fn outer_body(&self, body: &Graph, op: &Op) -> Result<(Graph, Vec<Type>)> {
        let mut graph = Graph::new(format!("{}/window", body.name));
        let old: Vec<_> = body
            .inputs
            .iter()
            .map(|&input| graph.add_input(body.ty(input).clone()))
            .collect();
        let mut b = Builder::new(&mut graph, op.origin.clone());
        let [first, rows, end] = window(&mut b, old[self.lists[0]], old[self.time])?;
        let mut inner = [&old[..], &[first, end]].concat();
        for &list in &self.lists {
            inner[list] = b.gather(old[list], rows, 0)?;
        }
        let types: Vec<_> = inner.iter().map(|&value| b.ty(value).clone()).collect();
        let mut new = b.emit_declared(Code::While, &inner, op.attrs.clone(), types.clone())?;
        new.truncate(old.len());
        for (index, new) in new.iter_mut().enumerate() {
            if self.lists.contains(&index) {
                let corner = b.row_start(old[index], first)?;
                *new = b.apply(Code::DynamicUpdateSlice, &[old[index], *new, corner])?;
            } else if body.inputs[index] == body.outputs()[index] {
                // The runtime does not copy an unchanged variable whose result is unused.
                *new = old[index];
            }
        }
        graph.set_outputs(&new);
        Ok((graph, types))
    }

    fn inner_cond(&self, mut cond: Graph, types: &[Type], op: &Op) -> Result<Graph> {
        let ([_, end], goes_on) = (self.retype(&mut cond, types), cond.outputs()[0]);
        let (time, mut b) = (
            cond.inputs[self.time],
            Builder::new(&mut cond, op.origin.clone()),
        );
        let is_inside = b.less(time, end)?;
        let both = b.apply(Code::LogicalAnd, &[goes_on, is_inside])?;
        cond.set_outputs(&[both]);
        Ok(cond)
    }

    fn inner_body(&self, mut body: Graph, types: &[Type], op: &Op) -> Result<Graph> {
        let bounds = self.retype(&mut body, types);
        let (inputs, mut outputs) = (body.inputs.clone(), [body.outputs(), &bounds].concat());
        let writes: Vec<_> = self
            .lists
            .iter()
            .filter_map(|&list| body.producer(outputs[list]))
            .collect();
        let mut b = Builder::new(&mut body, op.origin.clone());
        let row = b.sub(inputs[self.time], bounds[0])?;
        for (&list, &write) in self.lists.iter().zip(&writes) {
            let operands = [
                inputs[list],
                b.op(write).inputs[1],
                b.row_start(inputs[list], row)?,
            ];
            outputs[list] = b.apply(Code::DynamicUpdateSlice, &operands)?;
        }
        body.set_outputs(&outputs);
        writes.into_iter().for_each(|write| body.erase(write));
        Ok(body)
    }

    /// Turns a graph's lists into windows, and gives its two new inputs.
    fn retype(&self, graph: &mut Graph, types: &[Type]) -> [Value; 2] {
        self.lists
            .iter()
            .for_each(|&list| *graph.fact_mut(graph.inputs[list]) = types[list].clone().into());
        [(); 2].map(|()| graph.add_input(Type::scalar(DType::I32)))
    }
}

/// The first row of the window for the steps from `time` on, all its rows, and the step that is past it. It stays inside
/// the list, so a write out of range is clamped to the same row as without it.
fn window(b: &mut Builder, list: Value, time: Value) -> Result<[Value; 3]> {
    let len = b.dim(list, 0)?;
    let share = b.floor_div(len, ROWS_PER_STEP)?;
    let steps = b.add(share, FEWEST_STEPS)?;
    let steps = b.minimum(steps, MOST_STEPS)?;
    let size = b.minimum(len, steps)?;
    let last = b.sub(len, size)?;
    let first = b.clamp(time, 0.0, last)?;
    let offsets = b.iota(size)?;
    Ok([first, b.add(offsets, first)?, b.add(time, steps)?])
}

//! Picks the sizes that a file stores for its open ones.
//!
//! Most apps allocate a model as it is stored, before they resize it. Sizes of 1 do not get past a pooling or a split into
//! frames, so larger ones are tried, the smallest first, until every tensor has elements.

use super::sizes::propagate;
use crate::ir::{Dim, Graph, Module, Value};
use crate::ops::{self, Site};
use crate::tensor::checked_len;
use rustc_hash::FxHashMap;

const LARGEST_POWER: u32 = 10;
/// Each trial infers the whole graph again.
const MOST_TRIALS: usize = 24;

pub fn pick_starting_sizes(module: &mut Module) {
    for index in module
        .entries
        .iter()
        .map(|entry| entry.graph)
        .collect::<Vec<_>>()
    {
        let graph = &module.graphs[index];
        if graph
            .inputs
            .iter()
            .all(|&input| open_axes(graph, input).is_empty())
        {
            continue;
        }
        let found = candidates(graph)
            .into_iter()
            .find_map(|size| Some((size, shapes_at(module, index, size)?)));
        if let Some((2.., shapes)) = found {
            module.graphs[index].starting_shapes = shapes;
        }
    }
}

/// The first axis of several is taken for the batch, which can be 1.
fn open_axes(graph: &Graph, input: Value) -> Vec<usize> {
    let sizes = graph.ty(input).sizes().unwrap_or_default();
    (usize::from(sizes.len() > 1)..sizes.len())
        .filter(|&axis| sizes[axis] < 0)
        .collect()
}

/// Powers of two suit strides. The fixed sizes beside open ones suit frames and blocks.
fn candidates(graph: &Graph) -> Vec<i64> {
    let mut sizes: Vec<_> = (0..=LARGEST_POWER).map(|power| 1 << power).collect();
    let reshaped = graph
        .ops()
        .filter(|op| op.code == crate::schema::Code::Reshape)
        .filter_map(|op| graph.ty(*op.outputs.first()?).sizes());
    for own in reshaped.filter(|own| own.contains(&-1)) {
        sizes.extend(own.iter().filter(|&&size| size > 1));
    }
    sizes.sort_unstable();
    sizes.dedup();
    sizes.truncate(MOST_TRIALS);
    sizes
}

/// The shape of each tensor that the inputs' sizes determine, if the graph can run with them.
fn shapes_at(module: &Module, index: usize, size: i64) -> Option<FxHashMap<Value, Vec<usize>>> {
    let given = &module.graphs[index];
    // Its loops and branches need not be followed: they allocate when they run.
    let mut trial = Module {
        graphs: vec![given.clone()],
        ..Module::default()
    };
    for &input in &given.inputs {
        let axes = open_axes(given, input);
        for (axis, dim) in trial.graphs[0]
            .fact_mut(input)
            .ty
            .dims
            .iter_mut()
            .flatten()
            .enumerate()
        {
            *dim = Dim::known(
                dim.value()
                    .unwrap_or(if axes.contains(&axis) { size } else { 1 }),
            );
        }
    }
    propagate(&mut trial, 0, usize::MAX).ok()?;

    let graph = &trial.graphs[0];
    let is_valid = |op: &crate::ir::Op| {
        !graph.is_ordinary(op)
            || ops::known_row(op.code).is_none_or(|row| row.infer(&Site::of(graph, op)).is_ok())
    };
    let values = graph
        .inputs
        .iter()
        .chain(graph.ops().flat_map(|op| &op.outputs))
        .filter(|&&value| given.ty(value).shape().is_none());
    let shapes: FxHashMap<_, _> = values
        .filter_map(|&value| Some((value, graph.ty(value).shape()?)))
        .collect();
    let can_be_allocated = |shape: &Vec<usize>| checked_len(shape).is_ok_and(|len| len > 0);
    (graph.ops().all(is_valid) && shapes.values().all(can_be_allocated)).then_some(shapes)
}

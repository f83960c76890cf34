//! Keeps empty operands from the kernels that fail on them: [`Quirk::FailsOnEmptyOperands`].
//!
//! A mask may choose no row, and a detector may find no box. Where data decides the extent of an axis, the op's operand
//! gets one slice of zeros along it if it has none, and the result is cut back to none. In every other run the padding
//! and the cut only copy. Along an axis that is summed over, the zeros change nothing and there is no cut.
//! The cut waits for as long as it can, so that a chain of layers is padded once and cut once.
//!
//! The extents of the model's inputs get no guard, since it would slow down every model with an open batch.

mod extents;

use super::rank::axis_indices;
use crate::ir::{Dim, Graph, Module, Op, Value};
use crate::kernels::{Platform, Quirk};
use crate::ops::Builder;
use crate::schema::keys::{ADJ_X, ADJ_Y, PADDING};
use crate::schema::{Code, Padding};
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

/// An axis of an operand that must not be empty.
#[derive(Clone, Copy)]
struct FragileAxis {
    operand: usize,
    axis: usize,
    /// The axis of the result that is empty whenever this one is.
    result_axis: Option<usize>,
}

/// A result from before it was cut.
#[derive(Clone)]
struct Uncut {
    value: Value,
    /// For each axis, an int32 scalar that is 0 if the axis is to be empty and else 1. `None` where it is never cut.
    is_filled: Vec<Option<Value>>,
}

impl Uncut {
    fn cut_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.is_filled.len()).filter(|&axis| self.is_filled[axis].is_some())
    }
}

/// The results of the guarded ops of a graph, each with what it was cut from.
type UncutResults = FxHashMap<Value, Uncut>;

/// Returns whether any op got a guard. With `will_be_integers`, the floats are yet to be quantized.
pub fn guard_empty_operands(
    module: &mut Module,
    platform: &Platform,
    will_be_integers: bool,
) -> Result<bool> {
    if !platform.has_quirk(Quirk::FailsOnEmptyOperands) {
        return Ok(false);
    }
    let from_data = extents::decided_by_data(module);
    if from_data.is_empty() {
        return Ok(false);
    }

    let mut changed = false;
    for graph in &mut module.graphs {
        changed |= guard_graph(graph, &from_data, will_be_integers)?;
    }
    Ok(changed)
}

fn guard_graph(
    graph: &mut Graph,
    from_data: &FxHashSet<Dim>,
    will_be_integers: bool,
) -> Result<bool> {
    let mut uncut_results = UncutResults::default();
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if !graph.is_ordinary(&op) {
            continue;
        }
        let mut axes = fragile_axes(graph, &op, will_be_integers).unwrap_or_default();
        axes.retain(|fragile| {
            let dims = graph.ty(op.inputs[fragile.operand]).dims.as_ref();
            dims.is_some_and(|dims| from_data.contains(&dims[fragile.axis]))
        });

        Builder::try_replace(graph, id, |b| {
            let uncut = if axes.is_empty() {
                run_before_cut(b, &op, &uncut_results)
            } else {
                Some(run_filled(b, &op, &axes, &uncut_results)?)
            };
            let Some(uncut) = uncut else {
                return Ok(None);
            };
            let result = cut(b, &uncut)?;
            uncut_results.insert(result, uncut);
            Ok(Some(vec![result]))
        })?;
    }
    Ok(!uncut_results.is_empty())
}

fn fragile_axes(graph: &Graph, op: &Op, will_be_integers: bool) -> Option<Vec<FragileAxis>> {
    use Code::*;
    let rank = graph.ty(*op.inputs.first()?).rank()?;
    let axes = match op.code {
        BatchMatmul => return product_axes(graph, op),
        Sum if will_be_integers => return summed_axes(graph, op),
        Softmax | LogSoftmax => rank.checked_sub(1)?..rank,
        // Without padding, a window does not fit into an empty height or width in TensorFlow either.
        Conv2d | DepthwiseConv2d | MaxPool2d | AveragePool2d => match op.attrs.get(PADDING) {
            Padding::Same => 0..3,
            Padding::Valid => 0..1,
        },
        DepthToSpace | SpaceToDepth => 0..1,
        _ => return None,
    };

    let kept_in_place = |axis| FragileAxis {
        operand: 0,
        axis,
        result_axis: Some(axis),
    };
    Some(axes.map(kept_in_place).collect())
}

fn summed_axes(graph: &Graph, op: &Op) -> Option<Vec<FragileAxis>> {
    if graph.dtype(op.output()) != DType::F32 {
        return None;
    }
    let summed = |axis| FragileAxis {
        operand: 0,
        axis,
        result_axis: None,
    };
    let rank = graph.ty(op.inputs[0]).rank()?;
    let axes = axis_indices(&graph.fact(op.inputs[1]).ints()?, rank).ok()?;
    Some(axes.into_iter().map(summed).collect())
}

/// Every axis of both factors.
fn product_axes(graph: &Graph, op: &Op) -> Option<Vec<FragileAxis>> {
    let result_rank = graph.ty(op.output()).rank()?;
    let rows = Some(result_rank - 2);
    let columns = Some(result_rank - 1);
    let summed = None;

    let mut axes = Vec::new();
    for (operand, is_transposed, mut matrix) in [
        (0, op.attrs.get(ADJ_X), [rows, summed]),
        (1, op.attrs.get(ADJ_Y), [summed, columns]),
    ] {
        if is_transposed {
            matrix.reverse();
        }
        let rank = graph.ty(op.inputs[operand]).rank()?;
        let batch = (result_rank - rank..result_rank - 2).map(Some);
        for (axis, result_axis) in batch.chain(matrix).enumerate() {
            axes.push(FragileAxis {
                operand,
                axis,
                result_axis,
            });
        }
    }
    Some(axes)
}

/// Emits `op` on operands that are not empty along `axes`.
fn run_filled(
    b: &mut Builder,
    op: &Op,
    axes: &[FragileAxis],
    uncut_results: &UncutResults,
) -> Result<Uncut> {
    let mut inputs = op.inputs.clone();
    let mut is_filled = vec![None; b.rank(op.output())?];
    for own_axes in axes.chunk_by(|a, b| a.operand == b.operand) {
        let operand = &mut inputs[own_axes[0].operand];
        let filled = match uncut_results.get(operand) {
            Some(earlier) if can_stay_uncut(earlier, own_axes) => earlier.clone(),
            _ => fill(b, *operand, own_axes)?,
        };
        *operand = filled.value;

        for fragile in own_axes {
            if let Some(axis) = fragile.result_axis
                && let Some(own) = filled.is_filled[fragile.axis]
            {
                is_filled[axis] = Some(match is_filled[axis] {
                    Some(other) => b.minimum(own, other)?,
                    None => own,
                });
            }
        }
    }

    let value = b.emit(op.code, &inputs, op.attrs.clone())?;
    Ok(Uncut { value, is_filled })
}

/// The spare slice of an earlier result holds no zeros, so no sum may take it in.
fn can_stay_uncut(earlier: &Uncut, axes: &[FragileAxis]) -> bool {
    let are_all_cut_later = axes.iter().all(|fragile| fragile.result_axis.is_some());
    let fragile_axes = axes.iter().map(|fragile| fragile.axis);
    are_all_cut_later && earlier.cut_axes().eq(fragile_axes)
}

/// Emits one of the elementwise ops that stand between layers on operands that have not been cut, if it has only such.
fn run_before_cut(b: &mut Builder, op: &Op, uncut_results: &UncutResults) -> Option<Uncut> {
    use Code::*;
    let is_activation = matches!(
        op.code,
        Relu | Relu6 | ReluN1To1 | LeakyRelu | Prelu | HardSwish | Gelu | Logistic | Tanh
    );
    if !is_activation && !matches!(op.code, Add | Mul) {
        return None;
    }
    let first = op.inputs.iter().find_map(|x| uncut_results.get(x))?;
    first.cut_axes().next()?;

    let mut inputs = op.inputs.clone();
    for input in inputs.iter_mut().filter(|x| b.as_constant(**x).is_none()) {
        let own = uncut_results.get(input)?;
        if !b.ty(*input).same_shape(b.ty(op.output())) || own.cut_axes().ne(first.cut_axes()) {
            return None;
        }
        *input = own.value;
    }
    Some(Uncut {
        value: b.emit(op.code, &inputs, op.attrs.clone()).ok()?,
        is_filled: first.is_filled.clone(),
    })
}

/// Adds a slice of zeros to each of `axes` that is empty.
fn fill(b: &mut Builder, x: Value, axes: &[FragileAxis]) -> Result<Uncut> {
    let rank = b.rank(x)?;
    let mut amounts = vec![[b.int(0); 2]; rank];
    let mut is_filled = vec![None; rank];
    for &FragileAxis { axis, .. } in axes {
        let extent = b.dim(x, axis as i64)?;
        let has_any = b.minimum(extent, 1)?;
        amounts[axis][1] = b.sub(1, has_any)?;
        is_filled[axis] = Some(has_any);
    }

    let amounts = b.vector(amounts.as_flattened())?;
    let amounts = b.reshape_to(amounts, &[rank as i64, 2])?;
    let value = b.apply(Code::Pad, &[x, amounts])?;
    Ok(Uncut { value, is_filled })
}

fn cut(b: &mut Builder, uncut: &Uncut) -> Result<Value> {
    if uncut.cut_axes().next().is_none() {
        return Ok(uncut.value);
    }

    // A size of -1 takes a whole axis.
    let mut sizes = Vec::new();
    for &is_filled in &uncut.is_filled {
        sizes.push(match is_filled {
            Some(is_filled) => b.sub(0, is_filled)?,
            None => b.int(-1),
        });
    }
    let begin = b.ints(&vec![0; sizes.len()]);
    let sizes = b.vector(&sizes)?;
    b.apply(Code::Slice, &[uncut.value, begin, sizes])
}

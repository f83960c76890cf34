//! Gathering and scattering windows.

use super::body::{Combiner, pair_formula};
use super::slicing::narrow_starts;
use crate::compose::addressing::{Addressing, Targets};
use crate::compose::windows::extents_in;
use crate::stablehlo::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        one("gather dynamic_gather", gather),
        structural("scatter", scatter),
    ]
}

/// `names` are those of the attributes, in the order of the fields.
fn addressing(call: &Call, names: [&str; 5]) -> Result<Addressing> {
    let [
        window_axes,
        collapsed_axes,
        indexed_axes,
        operand_batch_axes,
        starts_batch_axes,
    ] = names.map(|name| call.attrs.axes(name, usize::MAX));
    Ok(Addressing {
        window_axes: window_axes?,
        collapsed_axes: collapsed_axes?,
        indexed_axes: indexed_axes?,
        operand_batch_axes: operand_batch_axes?,
        starts_batch_axes: starts_batch_axes?,
        coordinate_axis: call.attrs.int_or("index_vector_dim", 0)? as usize,
    })
}

fn gather(b: &mut Builder, call: &Call) -> Result<Value> {
    let operands = call.all_inputs(b)?;
    let (&[x, starts], sizes) = operands.split_first_chunk().context("it needs indices")?;
    let sizes = sizes
        .first()
        .copied()
        .map_or_else(|| call.ints_value(b, "slice_sizes"), Ok)?;
    let sizes = extents_in(b, sizes, b.rank(x)?)?;
    let starts = narrow_starts(b, starts)?;
    let names = [
        "offset_dims",
        "collapsed_slice_dims",
        "start_index_map",
        "operand_batching_dims",
        "start_indices_batching_dims",
    ];
    addressing(call, names)?.gather(b, x, starts, &sizes)
}

fn scatter<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [body] = call.regions()?;
    if call.operands.len() > 3 {
        unsupported!("tf2lite scatters into one tensor at a time");
    }
    let [x, starts, updates] = call.inputs(b)?;
    let starts = narrow_starts(b, starts)?;
    let names = [
        "update_window_dims",
        "inserted_window_dims",
        "scatter_dims_to_operand_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
    ];
    let addressing = addressing(call, names)?;

    let formula = pair_formula(call.program, body, 0).unwrap_or_default();
    if formula == "y" {
        return Ok(vec![addressing.overwrite(b, [x, starts, updates])?.into()]);
    }
    let targets = addressing.targets(b, [x, starts, updates])?;
    let rows = match Combiner::of(call.program, body, 0) {
        Some(combiner) => accumulate(b, &targets, combiner, combiner.pairwise(b.dtype(x)))?,
        None if formula == "subtract(x,y)" => accumulate(b, &targets, Combiner::Add, Code::Sub)?,
        None if call.attrs.int_or("unique_indices", 0)? != 0 => {
            let old = targets.old_rows(b)?;
            let new = importer.run_on_elements(b, body, &[old, targets.updates], &body.results)?;
            targets.overwritten(b, *new.first().context("its body has no result")?)?
        }
        None => unsupported!(
            "with a body of its own, its indices must be unique\npass unique_indices=True if they are"
        ),
    };
    Ok(vec![targets.restore(b, rows)?.into()])
}

/// Reduces the updates of each row with `combiner`, and applies that to the row by `pairwise`.
fn accumulate(
    b: &mut Builder,
    targets: &Targets,
    combiner: Combiner,
    pairwise: Code,
) -> Result<Value> {
    let dtype = b.dtype(targets.rows);
    let by_segment = match combiner {
        Combiner::Add => Code::UnsortedSegmentSum,
        Combiner::Multiply => Code::UnsortedSegmentProd,
        Combiner::Maximum => Code::UnsortedSegmentMax,
        Combiner::Minimum => Code::UnsortedSegmentMin,
    };
    if dtype == DType::Bool {
        let updates = b.cast(targets.updates, DType::I32)?;
        let reduced = b.apply(by_segment, &[updates, targets.ids, targets.count])?;
        let reduced = b.greater(reduced, 0)?;
        return b.apply(pairwise, &[targets.rows, reduced]);
    }
    let reduced = b.apply(by_segment, &[targets.updates, targets.ids, targets.count])?;
    let combined = b.apply(pairwise, &[targets.rows, reduced])?;
    if !dtype.is_float() || matches!(combiner, Combiner::Add | Combiner::Multiply) {
        return Ok(combined);
    }
    // A segment's extreme starts at the last finite number, which would replace an infinity that nothing updates.
    let untouched = b.equal(reduced, f64::from(f32::MAX).copysign(combiner.neutral()))?;
    b.select(untouched, targets.rows, combined)
}

//! Sparse tensors, which are three dense ones: a row of coordinates for each entry, the values, and the shape.

mod ragged;

use super::prelude::*;
use super::scatter::scatter_sum;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let sparse = vec![
        several("SparseReshape", reshape),
        several("SparseReorder", reorder),
        several("SparseSlice", slice),
        several("SparseFillEmptyRows", fill_empty_rows),
        one("SparseTensorDenseMatMul", product),
        one("SparseTensorDenseAdd", |b, n| {
            let [indices, values, _, dense] = n.inputs()?;
            scatter_sum(b, Code::Add, [dense, indices, values])
        }),
        one("SparseDenseCwiseAdd", |b, n| with_dense(b, n, Code::Add)),
        one("SparseDenseCwiseMul", |b, n| with_dense(b, n, Code::Mul)),
        one("SparseReduceSum", sum),
        several("CTCGreedyDecoder", decode_greedily),
    ];
    [sparse, ragged::rows()].concat()
}

/// The elements of a shape.
fn extents(b: &mut Builder, shape: Value) -> Result<Vec<Value>> {
    let rank = b.dim(shape, 0)?;
    (0..b.known_int(rank, "the length of the shape")?)
        .map(|axis| b.element(shape, axis))
        .collect()
}

fn coordinate(b: &mut Builder, indices: Value, axis: usize) -> Result<Value> {
    let axis = b.int(axis as i64);
    b.gather(indices, axis, 1)
}

/// The row-major place of each entry among the given axes, in int64: a sparse tensor may be vast.
fn places(
    b: &mut Builder,
    indices: Value,
    shape: Value,
    is_counted: impl Fn(usize) -> bool,
) -> Result<Value> {
    let first = coordinate(b, indices, 0)?;
    let mut places = b.fill_like(first, 0.0)?;
    for (axis, extent) in extents(b, shape)?
        .into_iter()
        .enumerate()
        .filter(|(axis, _)| is_counted(*axis))
    {
        let (outer, own) = (b.mul(places, extent)?, coordinate(b, indices, axis)?);
        places = b.add(outer, own)?;
    }
    Ok(places)
}

/// The coordinates of row-major places in `shape`, an axis at a time.
pub(super) fn coordinates(b: &mut Builder, mut places: Value, shape: Value) -> Result<Vec<Value>> {
    let mut coordinates = Vec::new();
    for extent in extents(b, shape)?.into_iter().rev() {
        let extent = b.maximum(extent, 1)?;
        coordinates.insert(0, b.floor_mod(places, extent)?);
        places = b.floor_div(places, extent)?;
    }
    Ok(coordinates)
}

/// The order that sorts a vector of integers from zero up. Equal ones keep theirs.
fn stable_order(b: &mut Builder, keys: Value) -> Result<Value> {
    let operands = [b.neg(keys)?, b.dim(keys, 0)?];
    Ok(b.emit_several(Code::TopkV2, &operands, attrs![])?[1])
}

fn reshape(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, shape, wanted] = n.inputs()?;
    let (sizes, is_open) = (b.abs(wanted)?, b.less(wanted, 0)?);
    let (total, given) = (
        b.reduce(Code::ReduceProd, shape, &[0], false)?,
        b.reduce(Code::ReduceProd, sizes, &[0], false)?,
    );
    let given = b.maximum(given, 1)?;
    let open = b.floor_div(total, given)?;
    let result = b.select(is_open, open, wanted)?;
    let columns =
        places(b, indices, shape, |_| true).and_then(|places| coordinates(b, places, result))?;
    Ok(vec![b.pack(&columns, 1)?, result])
}

fn reorder(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape] = n.inputs()?;
    let places = places(b, indices, shape, |_| true)?;
    let order = stable_order(b, places)?;
    Ok(vec![
        b.gather(indices, order, 0)?,
        b.gather(values, order, 0)?,
    ])
}

fn slice(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape, start, size] = n.inputs()?;
    let (moved, available) = (b.sub(indices, start)?, b.sub(shape, start)?);
    let (started, not_ended) = (b.greater_equal(moved, 0)?, b.less(moved, size)?);
    let inside = b.and(started, not_ended)?;
    let inside = b.reduce(Code::ReduceAll, inside, &[1], false)?;
    let kept = b.true_places(inside, DType::I64)?;
    Ok(vec![
        b.gather(moved, kept, 0)?,
        b.gather(values, kept, 0)?,
        b.clamp(available, 0, size)?,
    ])
}

/// Appends an entry for each empty row, and sorts all entries by row.
fn fill_empty_rows(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape, default] = n.inputs()?;
    let (rows, height) = (coordinate(b, indices, 0)?, b.element(shape, 0)?);
    let (rows, height) = (b.narrow_indices(rows)?, b.narrow_indices(height)?);
    let counts = super::scatter::counts(b, rows, height)?;
    let is_empty = b.equal(counts, 0)?;
    let empty_rows = b.apply(Code::Where, &[is_empty])?;
    let rank = extents(b, shape)?.len() as i64;
    let (new_indices, new_count) = (
        b.pad(empty_rows, &[[0, 0], [0, rank - 1]])?,
        b.shape_part(empty_rows, 0, Some(1))?,
    );
    let new_values = b.apply(Code::Fill, &[new_count, default])?;
    let (all_indices, all_values) = (
        b.concat(&[indices, new_indices], 0)?,
        b.concat(&[values, new_values], 0)?,
    );
    let all_rows = coordinate(b, all_indices, 0)?;
    let order = stable_order(b, all_rows)?;
    let operands = [
        super::scatter::inverse(b, order)?,
        b.ints(&[0]),
        b.shape(rows)?,
    ];
    let moves = b.apply(Code::Slice, &operands)?;
    Ok(vec![
        b.gather(all_indices, order, 0)?,
        b.gather(all_values, order, 0)?,
        is_empty,
        b.cast(moves, DType::I64)?,
    ])
}

fn product(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([indices, values, shape, dense], row_axis) =
        (n.inputs()?, usize::from(n.flag("adjoint_a")?));
    if b.dtype(values).is_complex() {
        unsupported!("tf2lite converts it only for real numbers");
    }
    let dense = if n.flag("adjoint_b")? {
        b.transpose(dense, &[1, 0])?
    } else {
        dense
    };
    let (rows, columns) = (
        coordinate(b, indices, row_axis)?,
        coordinate(b, indices, 1 - row_axis)?,
    );
    let (factors, lines) = (b.expand_dims(values, 1)?, b.gather(dense, columns, 0)?);
    let operands = [
        b.mul(lines, factors)?,
        rows,
        b.element(shape, row_axis as i64)?,
    ];
    b.apply(Code::UnsortedSegmentSum, &operands)
}

/// The dense operand broadcasts to the sparse one's shape. Only its indices are broadcast here.
fn with_dense(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [indices, values, shape, dense] = n.inputs()?;
    let (rank, dense_rank) = (extents(b, shape)?.len(), b.rank(dense)?);
    ensure!(
        dense_rank <= rank,
        "the dense operand has more axes than the sparse one"
    );
    if dense_rank == 0 {
        return b.apply(code, &[values, dense]);
    }
    let (indices, sizes) = (
        b.narrow(indices, 1, (rank - dense_rank) as i64, -1)?,
        b.shape(dense)?,
    );
    let last = b.sub(sizes, 1)?;
    let last = b.cast(last, DType::I64)?;
    let indices = b.minimum(indices, last)?;
    let partners = b.apply(Code::GatherNd, &[dense, indices])?;
    b.apply(code, &[values, partners])
}

fn sum(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, shape, axes] = n.inputs()?;
    let (sizes, keeps_axes) = (b.narrow_indices(shape)?, n.flag("keep_dims")?);
    let sizes = extents(b, sizes)?;
    let axes = b
        .known_ints(axes, "the axes")?
        .into_iter()
        .map(|axis| axis_index(axis, sizes.len()));
    let axes: Vec<_> = axes.collect::<Result<_>>()?;
    let one = b.int(1);
    let kept = |(axis, &size)| {
        if axes.contains(&axis) {
            keeps_axes.then_some(one)
        } else {
            Some(size)
        }
    };
    let result: Vec<_> = sizes.iter().enumerate().filter_map(kept).collect();
    let operands = [
        values,
        places(b, indices, shape, |axis| !axes.contains(&axis))?,
        b.product(&result)?,
    ];
    let sums = b.apply(Code::UnsortedSegmentSum, &operands)?;
    b.reshape_by(sums, &result)
}

/// Gives the likeliest class of each step, less blanks and repeats, as a sparse tensor, and then the paths' costs.
fn decode_greedily(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let ([logits, lengths], blank) = (n.inputs()?, n.attr_or::<i64>("blank_index", -1)?);
    let (logits, lengths) = (b.transpose(logits, &[1, 0, 2])?, b.expand_dims(lengths, 1)?);
    let [batch, steps, classes] = b.dim_values(logits)?[..] else {
        bail!("the logits need three axes")
    };
    let (times, last_axis) = (b.iota(steps)?, b.int(2));
    let best = b.emit(
        Code::ArgMax,
        &[logits, last_axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;
    let blank = if blank < 0 {
        b.add(classes, blank)?
    } else {
        b.int(blank)
    };
    let (is_heard, is_symbol) = (b.less(times, lengths)?, b.not_equal(best, blank)?);
    let mut is_kept = b.and(is_heard, is_symbol)?;
    if n.flag("merge_repeated")? {
        let operands = [best, b.indices(&[2, 2], &[0, 0, 1, 0]), blank];
        let operands = [
            b.apply(Code::Padv2, &operands)?,
            b.ints(&[0, 0]),
            b.shape(best)?,
        ];
        let previous = b.apply(Code::Slice, &operands)?;
        let is_new = b.not_equal(best, previous)?;
        is_kept = b.and(is_kept, is_new)?;
    }
    let (found, ones, axis) = (
        b.apply(Code::Where, &[is_kept])?,
        b.cast(is_kept, DType::I32)?,
        b.int(1),
    );
    let earlier = b.emit(Code::Cumsum, &[ones, axis], attrs![EXCLUSIVE = true])?;
    let (positions, symbols) = (
        b.apply(Code::GatherNd, &[earlier, found])?,
        b.apply(Code::GatherNd, &[best, found])?,
    );
    let columns = [coordinate(b, found, 0)?, b.cast(positions, DType::I64)?];
    let counts = b.reduce(Code::Sum, ones, &[1], false)?;
    let longest = b.reduce(Code::ReduceMax, counts, &[0], false)?;
    let (shape, scores) = (
        b.vector(&[batch, longest])?,
        b.reduce(Code::ReduceMax, logits, &[2], false)?,
    );
    let scores = b.select(is_heard, scores, 0)?;
    let total = b.reduce(Code::Sum, scores, &[1], true)?;
    Ok(vec![
        b.pack(&columns, 1)?,
        b.cast(symbols, DType::I64)?,
        b.cast(shape, DType::I64)?,
        b.neg(total)?,
    ])
}

//! Scatters that replace some elements of a tensor: a slice, listed places or a diagonal.

use crate::ir::{Dim, Type};
use crate::ops::dtypes::MOVABLE;
use crate::ops::gather::slice_starts;
use crate::ops::operands::{index_dims, listed_type, may_be_single};
use crate::ops::row::version_if;
use crate::ops::shapes::{may_equal, may_fit_into, shapes_may_equal};
use crate::ops::{Class, Limit, Row, Site};
use crate::schema::Code;
use crate::tensor::DType::*;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

// The operands of DYNAMIC_UPDATE_SLICE. MATRIX_SET_DIAG has the first two, with the diagonal as its update.
const INPUT: usize = 0;
const UPDATE: usize = 1;
const STARTS: usize = 2;

// The operands of SPARSE_TO_DENSE.
const INDICES: usize = 0;
const SHAPE: usize = 1;
const VALUES: usize = 2;
const DEFAULT_VALUE: usize = 3;

const DIAGONAL_DTYPES: &[DType] = &[F32, I32, I64, I16, I8, U8];

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::DynamicUpdateSlice, 3..=3, infer_update_slice)
            .class(Class::Move)
            .data(0..2)
            .eval(eval_update_slice)
            .dtypes(MOVABLE)
            .max_rank(8)
            .limit(update_slice_limit)
            .dtype_versions(&[(I16, 4)])
            .version(|s| version_if(s.dtype(STARTS) == I64, 2)),
        Row::new(Code::SparseToDense, 4..=4, infer_sparse_to_dense)
            .class(Class::Move)
            .data(2..4)
            .eval(eval_sparse_to_dense)
            .dtypes(&[F32, I32, I64, I8, U8])
            .max_rank(4)
            .dtype_versions(&[(I8, 3), (U8, 3), (I64, 2)]),
        Row::new(Code::MatrixDiag, 1..=1, infer_diag)
            .eval(eval_diag)
            .dtypes(DIAGONAL_DTYPES),
        Row::new(Code::MatrixSetDiag, 2..=2, infer_set_diag)
            .class(Class::Move)
            .data(0..2)
            .eval(|s| Ok(with_diagonal(s.tensor(INPUT), s.tensor(UPDATE))))
            .dtypes(DIAGONAL_DTYPES),
    ]
}

/// `base`, with element `i` of `updates` at the `i`th of `places`. A single update serves every place.
fn overwritten(base: &Tensor, updates: &Tensor, places: impl IntoIterator<Item = usize>) -> Tensor {
    const FROM_BASE: usize = 0;
    const FROM_UPDATES: usize = 1;

    let mut replaced = BTreeMap::new();
    for (index, place) in places.into_iter().enumerate() {
        replaced.insert(place, index % updates.len());
    }

    let mut runs = Vec::new();
    let mut next = 0;
    for (place, index) in replaced {
        runs.extend([(FROM_BASE, next, place - next), (FROM_UPDATES, index, 1)]);
        next = place + 1;
    }
    runs.push((FROM_BASE, next, base.len() - next));

    let sources = [base.materialized(), updates.materialized()];
    Tensor::join(&sources, base.shape(), runs)
}

fn infer_update_slice(s: &Site) -> Result<Type> {
    s.integer_input(STARTS)?;
    let [start_count] = s.dims_of_rank(STARTS)?;

    if let Some(dims) = s.dims(INPUT)
        && let Some(update) = s.dims(UPDATE)
    {
        let extents_fit = update
            .iter()
            .zip(dims)
            .all(|(&part, &whole)| may_fit_into(part, whole));
        ensure!(
            update.len() == dims.len() && extents_fit,
            "{} does not fit {}",
            s.ty(UPDATE),
            s.ty(INPUT)
        );
        ensure!(
            may_equal(start_count, dims.len().into()),
            "it needs one start per axis of {}",
            s.ty(INPUT)
        );
    }
    Ok(s.ty(INPUT).clone())
}

fn update_slice_limit(s: &Site) -> Option<Limit> {
    match s.dtype(STARTS) {
        I32 | I64 => None,
        _ => Some(Limit::IndexType(STARTS)),
    }
}

fn eval_update_slice(s: &Site) -> Result<Tensor> {
    Ok(updated_slice(
        s.tensor(INPUT).clone(),
        s.tensor(UPDATE),
        s.tensor(STARTS),
    ))
}

/// The result of DYNAMIC_UPDATE_SLICE on operands that its row has checked.
pub fn updated_slice(x: Tensor, update: &Tensor, starts: &Tensor) -> Tensor {
    // An update that would stick out is moved back inside.
    let mut corner = Vec::new();
    for (axis, &start) in starts.values::<i64>().iter().enumerate() {
        let last_start = x.shape()[axis] - update.shape()[axis];
        corner.push(start.clamp(0, last_start as i64) as usize);
    }
    if x.dtype().size() > 0 {
        return x.patched(update, &corner);
    }

    // Strings have no bytes to patch, so their numbers stand in.
    let numbers = |first: usize, like: &Tensor| {
        Tensor::from_vec(like.shape(), (first as u64..).take(like.len()).collect())
    };
    let picks = numbers(0, &x).patched(&numbers(x.len(), update), &corner);
    let strings = [x.strings(), update.strings()].concat();
    let picks = picks.values::<u64>();
    Tensor::from_strings(
        x.shape(),
        picks
            .iter()
            .map(|&pick| strings[pick as usize].clone())
            .collect(),
    )
}

fn infer_sparse_to_dense(s: &Site) -> Result<Type> {
    let [rank] = s.dims_of_rank(SHAPE)?;
    ensure!(
        may_be_single(s, DEFAULT_VALUE),
        "the default must be one value, but is {}",
        s.ty(DEFAULT_VALUE)
    );

    if let Some(indices) = index_dims(s, INDICES)?
        && let Some(values) = s.dims(VALUES)
    {
        // The indices are `[count, depth]`, where trailing extents of one may be left out.
        let count = indices.first().copied().unwrap_or(Dim::ONE);
        let depth = indices.get(1).copied().unwrap_or(Dim::ONE);
        let indices_fit = indices.len() <= 2 && may_equal(depth, rank);
        let values_fit = values.is_empty() || shapes_may_equal(values, &[count]);
        ensure!(
            indices_fit && values_fit,
            "{} at {} does not fit {rank:?} axes",
            s.ty(VALUES),
            s.ty(INDICES)
        );
    }
    listed_type(s, SHAPE, s.dtype(VALUES))
}

fn eval_sparse_to_dense(s: &Site) -> Result<Tensor> {
    let shape = s.output_shape()?;
    let defaults = s.tensor(DEFAULT_VALUE).reshaped(&[]).broadcast(&shape);

    let indices = s.tensor(INDICES);
    let count = indices.shape().first().copied().unwrap_or(1);
    let places = slice_starts(&indices.reshaped(&[count, shape.len()]), &shape)?;
    Ok(overwritten(&defaults, s.tensor(VALUES), places))
}

fn infer_diag(s: &Site) -> Result<Type> {
    let dtype = s.dtype(0);
    ensure!(
        dtype.size() > 0 || dtype == String,
        "a matrix cannot hold {dtype}"
    );
    let Some(dims) = s.dims(0) else {
        return Ok(s.ty(0).clone());
    };

    let &len = dims.last().context("the diagonal must not be a scalar")?;
    Ok(Type::new(dtype, [dims, &[len]].concat()))
}

fn eval_diag(s: &Site) -> Result<Tensor> {
    let zeros = Tensor::zeros(s.dtype(0), &s.output_shape()?);
    Ok(with_diagonal(&zeros, s.tensor(0)))
}

fn infer_set_diag(s: &Site) -> Result<Type> {
    if let Some(dims) = s.dims(INPUT)
        && let Some(diagonal) = s.dims(UPDATE)
    {
        let [batch @ .., rows, columns] = dims else {
            bail!("{} is not a matrix", s.ty(INPUT))
        };
        let len = match (rows.value(), columns.value()) {
            (Some(rows), Some(columns)) => Dim::known(rows.min(columns)),
            _ => Dim::fresh(),
        };
        ensure!(
            shapes_may_equal(diagonal, &[batch, &[len]].concat()),
            "{} is not a diagonal of {}",
            s.ty(UPDATE),
            s.ty(INPUT)
        );
    }
    Ok(s.ty(INPUT).clone())
}

fn with_diagonal(x: &Tensor, diagonal: &Tensor) -> Tensor {
    let rows = x.shape()[x.rank() - 2];
    let columns = x.shape()[x.rank() - 1];
    let len = rows.min(columns);

    let places = (0..diagonal.len()).map(|index| {
        let matrix = index / len;
        let row = index % len;
        (matrix * rows + row) * columns + row
    });
    overwritten(x, diagonal, places)
}

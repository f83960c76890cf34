//! Ops that read or rearrange a shape.

use super::dtypes::{FIXED_SIZE, MOVABLE, MOVABLE_AND_STRING};
use super::operands::{listed_type, same_rank_type};
use super::row::{Class, Elements, Limit, Row};
use super::shapes::{axis_indices, is_negative, may_equal};
use super::{Site, broadcast_dims};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{OUT_TYPE, SQUEEZE_DIMS};
use crate::tensor::DType::*;
use crate::tensor::{Tensor, check_rank};
use anyhow::{Result, ensure};

const INPUT: usize = 0;

// What the second operand is to RESHAPE and BROADCAST_TO, to EXPAND_DIMS, to TRANSPOSE and to TILE.
const SHAPE: usize = 1;
const AXIS: usize = 1;
const PERMUTATION: usize = 1;
const MULTIPLES: usize = 1;

/// The size that RESHAPE works out from the number of elements.
const INFERRED: i64 = -1;

pub fn rows() -> Vec<Row> {
    let relabel = |row: Row| {
        row.class(Class::View)
            .eval(|s| Ok(s.tensor(INPUT).reshaped(&s.output_shape()?)))
    };
    vec![
        relabel(Row::new(Code::Reshape, 2..=2, infer_reshape))
            .int32_operands(&[SHAPE])
            .limit(reshape_limit),
        relabel(Row::new(Code::Squeeze, 1..=1, infer_squeeze))
            .max_rank(8)
            .dtype_versions(&[(String, 2)]),
        relabel(Row::new(Code::ExpandDims, 2..=2, infer_expand_dims)),
        Row::new(Code::Transpose, 2..=2, infer_transpose)
            .class(Class::View)
            .eval(eval_transpose)
            .int32_operands(&[PERMUTATION])
            .dtypes(MOVABLE)
            .max_rank(8)
            .dtype_versions(&[(I16, 5), (Bool, 3), (I8, 2)])
            .version(transpose_version),
        Row::new(Code::BroadcastTo, 2..=2, infer_broadcast_to)
            .class(Class::View)
            .eval(|s| Ok(s.tensor(INPUT).broadcast(&s.output_shape()?)))
            .dtypes(FIXED_SIZE)
            .max_rank(8)
            .dtype_versions(&[(I8, 3), (I16, 3)])
            .version(|_| 2),
        Row::new(Code::Tile, 2..=2, infer_tile)
            .class(Class::View)
            .eval(eval_tile)
            .dtypes(MOVABLE_AND_STRING)
            .dtype_versions(&[(I8, 3), (String, 2)]),
        Row::new(Code::Shape, 1..=1, infer_shape)
            .partial(listed_extents)
            .eval(eval_shape),
        Row::new(Code::Rank, 1..=1, |_| Ok(Type::scalar(I32)))
            .partial(|s| Some(vec![Some(s.rank(INPUT)?.into())]))
            .eval(|s| Ok(Tensor::scalar(s.tensor(INPUT).rank() as i32))),
        Row::new(Code::BroadcastArgs, 2..=2, infer_broadcast_args)
            .data(0..2)
            .dtypes(&[I32, I64])
            .partial(|s| broadcast_extents(s).ok()?)
            .eval(eval_broadcast_args),
    ]
}

fn infer_reshape(s: &Site) -> Result<Type> {
    let dtype = s.dtype(INPUT);
    let Some(sizes) = s.axis_entries(SHAPE)? else {
        return Ok(Type::unranked(dtype));
    };
    let mismatch = || {
        format!(
            "{} cannot be reshaped to {:?}",
            s.ty(INPUT),
            or_fresh(&sizes)
        )
    };

    let negative: Vec<_> = sizes
        .iter()
        .flatten()
        .copied()
        .filter(|&size| is_negative(size))
        .collect();
    let infers_size = negative == [Dim::known(INFERRED)];
    ensure!(negative.is_empty() || infers_size, mismatch());

    // An axis is open if its size is to be inferred, or if nothing is known of it.
    let given: Vec<_> = sizes
        .iter()
        .map(|size| size.filter(|size| !size.is(INFERRED)))
        .collect();
    let open_axes: Vec<_> = (0..given.len())
        .filter(|&axis| given[axis].is_none())
        .collect();
    let mut dims = or_fresh(&given);
    let Some(input) = s.dims(INPUT) else {
        return Ok(Type::new(dtype, dims));
    };

    let mut input = input.to_vec();
    let mut given: Vec<_> = given.into_iter().flatten().collect();
    if Dim::product(&given).is(0) && infers_size {
        // With a zero on both sides, TensorFlow works out the open size from the other extents.
        ensure!(may_equal(Dim::product(&input), Dim::known(0)), mismatch());
        if input.iter().chain(&given).any(|dim| dim.value().is_none()) {
            // Only the run can tell which of them are zero.
            return Ok(Type::new(dtype, dims));
        }
        input.retain(|dim| !dim.is(0));
        given.retain(|dim| !dim.is(0));
    }

    let total = Dim::product(&input);
    let given_total = Dim::product(&given);
    if let Some(total) = total.value()
        && let Some(given_total) = given_total.value()
    {
        let fits = if open_axes.is_empty() || given_total == 0 {
            total == given_total
        } else {
            total % given_total == 0
        };
        ensure!(fits, mismatch());
    }
    if let [axis] = open_axes[..]
        && !given_total.is(0)
    {
        dims[axis] = Dim::exact_quotient(&input, &given);
    }
    Ok(Type::new(dtype, dims))
}

/// Gives each unknown size a symbol of its own.
fn or_fresh(sizes: &[Option<Dim>]) -> Vec<Dim> {
    sizes
        .iter()
        .map(|size| size.unwrap_or_else(Dim::fresh))
        .collect()
}

fn reshape_limit(s: &Site) -> Option<Limit> {
    let sizes = s.input(SHAPE).ints().unwrap_or_default();
    let is_ambiguous = sizes.contains(&INFERRED) && sizes.contains(&0);
    let is_vector = s.rank(SHAPE).is_none_or(|rank| rank == 1);
    (is_ambiguous || !is_vector).then_some(Limit::Other(
        "needs a shape vector that does not have both -1 and 0",
    ))
}

fn infer_squeeze(s: &Site) -> Result<Type> {
    let Some(dims) = s.dims(INPUT) else {
        return Ok(s.ty(INPUT).clone());
    };

    let mut axes = axis_indices(&s.attr(SQUEEZE_DIMS), dims.len())?;
    if axes.is_empty() {
        // Then every axis of extent one goes, and an unknown extent may be one.
        let Some(shape) = s.ty(INPUT).shape() else {
            return Ok(Type::unranked(s.dtype(INPUT)));
        };
        axes = (0..shape.len()).filter(|&axis| shape[axis] == 1).collect();
    }
    ensure!(
        axes.iter().all(|&axis| may_equal(dims[axis], Dim::ONE)),
        "the axes {axes:?} of {} are not all 1",
        s.ty(INPUT)
    );

    let kept_axes = (0..dims.len()).filter(|axis| !axes.contains(axis));
    let kept: Vec<_> = kept_axes.map(|axis| dims[axis]).collect();
    Ok(Type::new(s.dtype(INPUT), kept))
}

fn infer_expand_dims(s: &Site) -> Result<Type> {
    let Some(dims) = s.dims(INPUT) else {
        return Ok(s.ty(INPUT).clone());
    };
    let rank = dims.len() + 1;
    let Some(axis) = s.axis(AXIS, rank)? else {
        return Ok(Type::of_rank(s.dtype(INPUT), Some(rank)));
    };

    let mut dims = dims.to_vec();
    dims.insert(axis, Dim::ONE);
    Ok(Type::new(s.dtype(INPUT), dims))
}

/// The input axis of each result axis, if that operand is constant.
fn permutation(s: &Site) -> Result<Option<Vec<usize>>> {
    check_rank(s.ty(PERMUTATION).count().unwrap_or(0))?;
    let Some(axes) = s.ints(PERMUTATION)? else {
        return Ok(None);
    };

    let resolved = axis_indices(&axes, axes.len())?;
    let rank_fits = s.rank(INPUT).is_none_or(|rank| rank == axes.len());
    let has_every_axis = (0..axes.len()).all(|axis| resolved.contains(&axis));
    ensure!(
        rank_fits && has_every_axis,
        "{axes:?} is not a permutation of the axes of {}",
        s.ty(INPUT)
    );
    Ok(Some(resolved))
}

fn infer_transpose(s: &Site) -> Result<Type> {
    let (Some(dims), Some(axes)) = (s.dims(INPUT), permutation(s)?) else {
        let listed_rank = s.input(PERMUTATION).elements().map(|axes| axes.len());
        return Ok(Type::of_rank(s.dtype(INPUT), s.rank(INPUT).or(listed_rank)));
    };

    let permuted: Vec<_> = axes.iter().map(|&axis| dims[axis]).collect();
    Ok(Type::new(s.dtype(INPUT), permuted))
}

fn transpose_version(s: &Site) -> u32 {
    match s.rank(INPUT) {
        None | Some(0..=4) => 1,
        Some(5) => 4,
        Some(6) => 6,
        Some(_) => 8,
    }
}

fn eval_transpose(s: &Site) -> Result<Tensor> {
    let axes = permutation(s)?.expect("a constant");
    Ok(s.tensor(INPUT).permuted(&axes))
}

fn infer_broadcast_to(s: &Site) -> Result<Type> {
    let (Some(input), Some(target)) = (s.dims(INPUT), s.extents(SHAPE)?) else {
        return listed_type(s, SHAPE, s.dtype(INPUT));
    };

    let mut pairs = input.iter().rev().zip(target.iter().rev());
    let extents_fit = pairs.all(|(&from, &to)| from.is(1) || may_equal(from, to));
    ensure!(
        input.len() <= target.len() && extents_fit,
        "{} does not broadcast to {target:?}",
        s.ty(INPUT)
    );

    // The input may tell an extent that the shape operand leaves unknown.
    let broadcast = broadcast_dims(input, &target)?;
    let dims: Vec<_> = target
        .iter()
        .zip(broadcast)
        .map(|(&dim, broadcast)| dim.merge(broadcast).unwrap_or(dim))
        .collect();
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn infer_tile(s: &Site) -> Result<Type> {
    let Some(multiples) = s.extents(MULTIPLES)? else {
        return Ok(same_rank_type(s, INPUT));
    };
    let Some(dims) = s.dims(INPUT) else {
        return Ok(Type::of_rank(s.dtype(INPUT), Some(multiples.len())));
    };
    ensure!(
        dims.len() == multiples.len(),
        "the multiples {multiples:?} do not match {}",
        s.ty(INPUT)
    );

    let tiled: Vec<_> = dims
        .iter()
        .zip(multiples)
        .map(|(dim, multiple)| dim.times(multiple))
        .collect();
    Ok(Type::new(s.dtype(INPUT), tiled))
}

/// Puts a new axis before each axis, and broadcasts along it.
fn eval_tile(s: &Site) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let multiples = s.tensor(MULTIPLES).values::<i64>();

    let mut spread = Vec::new();
    let mut repeated = Vec::new();
    for (&extent, &multiple) in x.shape().iter().zip(multiples.iter()) {
        spread.extend([1, extent]);
        repeated.extend([multiple as usize, extent]);
    }

    let tiled = x.reshaped(&spread).broadcast(&repeated);
    Ok(tiled.reshaped(&s.output_shape()?))
}

fn infer_shape(s: &Site) -> Result<Type> {
    let dtype = s.attr(OUT_TYPE);
    ensure!(matches!(dtype, I32 | I64), "a shape must be int32 or int64");
    let rank = s.rank(INPUT).map_or_else(Dim::fresh, Dim::from);
    Ok(Type::new(dtype, [rank]))
}

fn listed_extents(s: &Site) -> Option<Elements> {
    let dims = s.dims(INPUT)?;
    Some(dims.iter().map(|dim| Some(dim.of_axis())).collect())
}

fn eval_shape(s: &Site) -> Result<Tensor> {
    let shape = s.tensor(INPUT).shape();
    let sizes = shape.iter().map(|&extent| extent as i64).collect();
    Ok(Tensor::vector(sizes).cast(s.attr(OUT_TYPE)))
}

/// The broadcast of the two shapes that the operands of BROADCAST_ARGS list.
fn broadcast_extents(s: &Site) -> Result<Option<Elements>> {
    let (Some(a), Some(b)) = (s.extents(0)?, s.extents(1)?) else {
        return Ok(None);
    };
    let dims = broadcast_dims(&a, &b)?;
    Ok(Some(dims.into_iter().map(Some).collect()))
}

fn infer_broadcast_args(s: &Site) -> Result<Type> {
    let rank = broadcast_extents(s)?.map_or_else(Dim::fresh, |extents| extents.len().into());
    Ok(Type::new(s.dtype(0), [rank]))
}

fn eval_broadcast_args(s: &Site) -> Result<Tensor> {
    let Some(extents) = broadcast_extents(s)? else {
        unsupported!("the shapes are too long");
    };
    let sizes = extents.into_iter().flatten().filter_map(Dim::value);
    Ok(Tensor::vector(sizes.collect()).cast(s.dtype(0)))
}

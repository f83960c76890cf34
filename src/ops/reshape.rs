//! Ops that read or rearrange a shape.

use super::dtypes::{FIXED_SIZE, MOVABLE, MOVABLE_AND_STRING};
use super::row::{Class, Elements, Limit, Row};
use super::{Site, axis_index, broadcast_dims};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{OUT_TYPE, SQUEEZE_DIMS};
use crate::tensor::{DType::*, Tensor, check_rank};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let relabel = |row: Row| {
        row.class(Class::View)
            .eval(|s| Ok(s.tensor(0).reshaped(&s.output_shape()?)))
    };
    vec![
        relabel(Row::new(Code::Reshape, 2..=2, infer_reshape))
            .int32_operands(&[1])
            .limit(reshape_limit),
        relabel(Row::new(Code::Squeeze, 1..=1, infer_squeeze))
            .max_rank(8)
            .dtype_versions(&[(String, 2)]),
        relabel(Row::new(Code::ExpandDims, 2..=2, infer_expand_dims)),
        Row::new(Code::Transpose, 2..=2, infer_transpose)
            .class(Class::View)
            .eval(|s| Ok(s.tensor(0).permuted(&permutation(s)?.expect("a constant"))))
            .int32_operands(&[1])
            .dtypes(MOVABLE)
            .max_rank(8)
            .dtype_versions(&[(I16, 5), (Bool, 3), (I8, 2)])
            .version(|s| {
                [1, 1, 1, 1, 1, 4, 6]
                    .get(s.rank(0).unwrap_or(0))
                    .copied()
                    .unwrap_or(8)
            }),
        Row::new(Code::BroadcastTo, 2..=2, infer_broadcast_to)
            .class(Class::View)
            .eval(|s| Ok(s.tensor(0).broadcast(&s.output_shape()?)))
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
            .partial(|s| Some(s.dims(0)?.iter().copied().map(Some).collect()))
            .eval(|s| {
                Ok(Tensor::vector(
                    s.tensor(0)
                        .shape()
                        .iter()
                        .map(|&extent| extent as i64)
                        .collect(),
                )
                .cast(s.attr(OUT_TYPE)))
            }),
        Row::new(Code::Rank, 1..=1, |_| Ok(Type::scalar(I32)))
            .partial(|s| Some(vec![Some(s.rank(0)?.into())]))
            .eval(|s| Ok(Tensor::scalar(s.tensor(0).rank() as i32))),
        Row::new(Code::BroadcastArgs, 2..=2, infer_broadcast_args)
            .data(0..2)
            .dtypes(&[I32, I64])
            .partial(|s| broadcast_extents(s).ok()?)
            .eval(eval_broadcast_args),
    ]
}

fn infer_reshape(s: &Site) -> Result<Type> {
    check_rank(s.ty(1).count().unwrap_or(0))?;
    let Some(elements) = s.integer_input(1)?.elements() else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let misfit = || {
        format!(
            "{} cannot be reshaped to {:?}",
            s.ty(0),
            elements
                .iter()
                .map(|e| e.unwrap_or_else(Dim::fresh))
                .collect::<Vec<_>>()
        )
    };
    let negative: Vec<_> = elements
        .iter()
        .flatten()
        .filter_map(|dim| dim.value())
        .filter(|&size| size < 0)
        .collect();
    ensure!(negative.is_empty() || negative == [-1], misfit());
    let given: Vec<_> = elements
        .iter()
        .map(|element| element.filter(|dim| !dim.is(-1)))
        .collect();
    let mut dims: Vec<_> = given
        .iter()
        .map(|dim| dim.unwrap_or_else(Dim::fresh))
        .collect();
    let Some(input) = s.dims(0) else {
        return Ok(Type::new(s.dtype(0), dims));
    };

    let open: Vec<_> = (0..dims.len())
        .filter(|&axis| given[axis].is_none())
        .collect();
    let mut total = Dim::product(input);
    let mut rest = Dim::product(&given.iter().flatten().copied().collect::<Vec<_>>());
    if rest.is(0) && negative == [-1] {
        // With a zero on both sides, TensorFlow works out the open size from the other extents.
        ensure!(total.value().is_none_or(|total| total == 0), misfit());
        let nonzero = |dims: Vec<Dim>| {
            Dim::product(
                &dims
                    .into_iter()
                    .filter(|dim| !dim.is(0))
                    .collect::<Vec<_>>(),
            )
        };
        (total, rest) = (
            nonzero(input.to_vec()),
            nonzero(given.iter().flatten().copied().collect()),
        );
    }
    if let (Some(total), Some(rest)) = (total.value(), rest.value()) {
        ensure!(
            if open.is_empty() || rest == 0 {
                total == rest
            } else {
                total % rest == 0
            },
            misfit()
        );
    }
    if let [axis] = open[..]
        && !rest.is(0)
    {
        dims[axis] = total.exact_div(rest);
    }
    Ok(Type::new(s.dtype(0), dims))
}

fn reshape_limit(s: &Site) -> Option<Limit> {
    let is_ambiguous = s
        .input(1)
        .ints()
        .is_some_and(|sizes| sizes.contains(&-1) && sizes.contains(&0));
    let is_vector = s.rank(1).is_none_or(|rank| rank == 1);
    (is_ambiguous || !is_vector).then_some(Limit::Other(
        "needs a shape vector that does not have both -1 and 0",
    ))
}

fn infer_squeeze(s: &Site) -> Result<Type> {
    let Some(dims) = s.dims(0) else {
        return Ok(s.ty(0).clone());
    };
    let mut axes: Vec<_> = s
        .attr(SQUEEZE_DIMS)
        .iter()
        .map(|&axis| axis_index(axis, dims.len()))
        .collect::<Result<_>>()?;
    if axes.is_empty() {
        let Some(shape) = s.ty(0).shape() else {
            return Ok(Type::unranked(s.dtype(0)));
        };
        axes = (0..shape.len()).filter(|&axis| shape[axis] == 1).collect();
    }
    ensure!(
        axes.iter()
            .all(|&axis| dims[axis].merge(Dim::ONE).is_some()),
        "the axes {axes:?} of {} are not all 1",
        s.ty(0)
    );
    Ok(Type::new(
        s.dtype(0),
        (0..dims.len())
            .filter(|axis| !axes.contains(axis))
            .map(|axis| dims[axis])
            .collect::<Vec<_>>(),
    ))
}

fn infer_expand_dims(s: &Site) -> Result<Type> {
    let Some(dims) = s.dims(0) else {
        return Ok(s.ty(0).clone());
    };
    Ok(match s.axis(1, dims.len() + 1)? {
        Some(axis) => Type::new(
            s.dtype(0),
            [&dims[..axis], &[Dim::ONE], &dims[axis..]].concat(),
        ),
        None => Type::of_rank(s.dtype(0), Some(dims.len() + 1)),
    })
}

fn permutation(s: &Site) -> Result<Option<Vec<usize>>> {
    check_rank(s.ty(1).count().unwrap_or(0))?;
    let Some(axes) = s.ints(1)? else {
        return Ok(None);
    };
    let resolved: Vec<_> = axes
        .iter()
        .map(|&axis| axis_index(axis, axes.len()))
        .collect::<Result<_>>()?;
    let is_complete = s.rank(0).is_none_or(|rank| rank == axes.len())
        && (0..axes.len()).all(|axis| resolved.contains(&axis));
    ensure!(
        is_complete,
        "{axes:?} is not a permutation of the axes of {}",
        s.ty(0)
    );
    Ok(Some(resolved))
}

fn infer_transpose(s: &Site) -> Result<Type> {
    Ok(match (s.dims(0), permutation(s)?) {
        (Some(dims), Some(axes)) => Type::new(
            s.dtype(0),
            axes.iter().map(|&axis| dims[axis]).collect::<Vec<_>>(),
        ),
        _ => Type::of_rank(
            s.dtype(0),
            s.rank(0).or(s.input(1).elements().map(|axes| axes.len())),
        ),
    })
}

fn infer_broadcast_to(s: &Site) -> Result<Type> {
    let (Some(own), Some(target)) = (s.dims(0), s.extents(1)?) else {
        return Ok(Type {
            dtype: s.dtype(0),
            dims: s.extents(1)?,
        });
    };
    let fits = own.len() <= target.len()
        && own
            .iter()
            .rev()
            .zip(target.iter().rev())
            .all(|(a, b)| a.is(1) || a.merge(*b).is_some());
    ensure!(fits, "{} does not broadcast to {target:?}", s.ty(0));
    let known = broadcast_dims(own, &target)?;
    Ok(Type::new(
        s.dtype(0),
        target
            .iter()
            .zip(known)
            .map(|(dim, known)| dim.merge(known).unwrap_or(*dim))
            .collect::<Vec<_>>(),
    ))
}

fn infer_tile(s: &Site) -> Result<Type> {
    let (Some(dims), Some(multiples)) = (s.dims(0), s.extents(1)?) else {
        return Ok(Type::of_rank(
            s.dtype(0),
            s.rank(0).or(s.extents(1)?.map(|multiples| multiples.len())),
        ));
    };
    ensure!(
        dims.len() == multiples.len(),
        "the multiples {multiples:?} do not match {}",
        s.ty(0)
    );
    Ok(Type::new(
        s.dtype(0),
        dims.iter()
            .zip(multiples)
            .map(|(dim, multiple)| dim.times(multiple))
            .collect::<Vec<_>>(),
    ))
}

fn eval_tile(s: &Site) -> Result<Tensor> {
    let (x, multiples) = (s.tensor(0), s.tensor(1).values::<i64>());
    let spread: Vec<_> = x.shape().iter().flat_map(|&extent| [1, extent]).collect();
    let repeated: Vec<_> = x
        .shape()
        .iter()
        .zip(multiples.iter())
        .flat_map(|(&extent, &times)| [times as usize, extent])
        .collect();
    Ok(x.reshaped(&spread)
        .broadcast(&repeated)
        .reshaped(&s.output_shape()?))
}

fn infer_shape(s: &Site) -> Result<Type> {
    ensure!(
        matches!(s.attr(OUT_TYPE), I32 | I64),
        "a shape must be int32 or int64"
    );
    Ok(Type::new(
        s.attr(OUT_TYPE),
        [s.rank(0).map_or_else(Dim::fresh, Dim::from)],
    ))
}

fn broadcast_extents(s: &Site) -> Result<Option<Elements>> {
    let (Some(a), Some(b)) = (s.extents(0)?, s.extents(1)?) else {
        return Ok(None);
    };
    Ok(Some(
        broadcast_dims(&a, &b)?.into_iter().map(Some).collect(),
    ))
}

fn infer_broadcast_args(s: &Site) -> Result<Type> {
    Ok(Type::new(
        s.dtype(0),
        [broadcast_extents(s)?.map_or_else(Dim::fresh, |extents| extents.len().into())],
    ))
}

fn eval_broadcast_args(s: &Site) -> Result<Tensor> {
    let Some(extents) = broadcast_extents(s)? else {
        crate::error::unsupported!("the shapes are too long")
    };
    Ok(Tensor::vector(
        extents
            .into_iter()
            .flatten()
            .filter_map(Dim::value)
            .collect(),
    )
    .cast(s.dtype(0)))
}

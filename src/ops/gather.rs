//! Ops that read a tensor at computed indices.

mod reverse;

use super::dtypes::MOVABLE_AND_STRING;
use super::operands::index_dims;
use super::roles::Roles;
use super::row::{Class, Limit, Row, version_if};
use super::shapes::AroundAxis;
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::Type;
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::tensor::DType::*;
use crate::tensor::{Tensor, row_major_strides};
use anyhow::{Context, Result, bail, ensure};

// The operands of GATHER and GATHER_ND.
const PARAMS: usize = 0;
const INDICES: usize = 1;

// EMBEDDING_LOOKUP has them the other way round.
const IDS: usize = 0;
const TABLE: usize = 1;

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        Row::new(Code::Gather, 2..=2, infer_gather)
            .roles(Roles::lookup(PARAMS, INDICES))
            .class(Class::Move)
            .eval(eval_gather)
            .dtypes(MOVABLE_AND_STRING)
            .limit(gather_limit)
            .dtype_versions(&[(I16, 4), (Bool, 3), (I8, 2)])
            .version(gather_version),
        Row::new(Code::EmbeddingLookup, 2..=2, infer_embedding_lookup)
            .roles(Roles::lookup(TABLE, IDS))
            .class(Class::Move)
            .data(1..2)
            .eval(eval_embedding_lookup)
            .int32_operands(&[IDS])
            .dtypes(&[F32]),
        Row::new(Code::GatherNd, 2..=2, infer_gather_nd)
            .class(Class::Move)
            .eval(eval_gather_nd)
            .dtypes(MOVABLE_AND_STRING)
            .limit(index_limit)
            .dtype_versions(&[(Bool, 5), (I16, 3), (String, 2)])
            .version(|s| version_if(s.dtype(INDICES) == I16, 4)),
    ];
    rows.extend(reverse::rows());
    rows
}

/// The options of a GATHER, neither negative.
struct GatherAxes {
    axis: usize,
    /// How many leading axes the indices share with what they index.
    batch_dims: usize,
}

impl GatherAxes {
    fn of(s: &Site, rank: usize, index_rank: usize) -> Result<GatherAxes> {
        let axis = axis_index(s.attr(AXIS), rank)?;

        let mut batch_dims = s.attr(BATCH_DIMS);
        if batch_dims < 0 {
            batch_dims += index_rank as i64;
        }
        ensure!(
            (0..=axis.min(index_rank) as i64).contains(&batch_dims),
            "batch_dims is out of range"
        );
        Ok(GatherAxes {
            axis,
            batch_dims: batch_dims as usize,
        })
    }
}

fn infer_gather(s: &Site) -> Result<Type> {
    let (Some(params), Some(indices)) = (s.dims(PARAMS), index_dims(s, INDICES)?) else {
        return Ok(Type::unranked(s.dtype(PARAMS)));
    };
    let GatherAxes { axis, batch_dims } = GatherAxes::of(s, params.len(), indices.len())?;

    let mut dims = Vec::new();
    for batch_axis in 0..batch_dims {
        let Some(shared) = params[batch_axis].merge(indices[batch_axis]) else {
            bail!(
                "the batch axes of {} and {} differ",
                s.ty(PARAMS),
                s.ty(INDICES)
            );
        };
        dims.push(shared);
    }
    dims.extend(&params[batch_dims..axis]);
    dims.extend(&indices[batch_dims..]);
    dims.extend(&params[axis + 1..]);
    Ok(Type::new(s.dtype(PARAMS), dims))
}

fn index_limit(s: &Site) -> Option<Limit> {
    match s.dtype(INDICES) {
        I16 | I32 | I64 => None,
        _ => Some(Limit::IndexType(INDICES)),
    }
}

fn gather_limit(s: &Site) -> Option<Limit> {
    if let Some(limit) = index_limit(s) {
        return Some(limit);
    }
    let has_string_rows = s.dtype(PARAMS) == String && s.rank(PARAMS) != Some(1);
    has_string_rows.then_some(Limit::Other("takes strings only from a vector"))
}

fn gather_version(s: &Site) -> u32 {
    if s.dtype(INDICES) == I16 {
        return 6;
    }
    version_if(s.attr(BATCH_DIMS) != 0, 5)
}

fn eval_gather(s: &Site) -> Result<Tensor> {
    let params = s.tensor(PARAMS);
    let indices = s.tensor(INDICES);
    let axes = GatherAxes::of(s, params.rank(), indices.rank())?;
    gather(params, indices, axes, &s.output_shape()?)
}

fn gather(params: &Tensor, indices: &Tensor, axes: GatherAxes, shape: &[usize]) -> Result<Tensor> {
    let GatherAxes { axis, batch_dims } = axes;
    let AroundAxis {
        outer,
        extent,
        inner,
    } = AroundAxis::new(params.shape(), axis);
    let rows_per_batch: usize = params.shape()[batch_dims..axis].iter().product();
    let indices_per_batch: usize = indices.shape()[batch_dims..].iter().product();

    let indices = indices.values::<i64>();
    if let Some(index) = indices.iter().find(|&&index| !is_within(index, extent)) {
        unsupported!("index {index} is outside 0..{extent}");
    }

    let starts = (0..outer).flat_map(|row| {
        let batch = row / rows_per_batch;
        let indices = &indices[batch * indices_per_batch..][..indices_per_batch];
        indices
            .iter()
            .map(move |&index| (row * extent + index as usize) * inner)
    });
    Ok(params.take(shape, inner, starts))
}

fn is_within(index: i64, extent: usize) -> bool {
    (0..extent as i64).contains(&index)
}

fn infer_embedding_lookup(s: &Site) -> Result<Type> {
    s.integer_input(IDS)?;
    let [count] = s.dims_of_rank(IDS)?;
    let Some(table) = s.dims(TABLE) else {
        return Ok(s.ty(TABLE).clone());
    };

    ensure!(
        table.len() >= 2,
        "the table must have at least two axes, but is {}",
        s.ty(TABLE)
    );
    Ok(Type::new(s.dtype(TABLE), [&[count], &table[1..]].concat()))
}

fn eval_embedding_lookup(s: &Site) -> Result<Tensor> {
    let axes = GatherAxes {
        axis: 0,
        batch_dims: 0,
    };
    gather(s.tensor(TABLE), s.tensor(IDS), axes, &s.output_shape()?)
}

/// The last axis of the indices holds `depth` coordinates, which name a slice of the remaining axes.
fn infer_gather_nd(s: &Site) -> Result<Type> {
    let dtype = s.dtype(PARAMS);
    let (Some(params), Some(indices)) = (s.dims(PARAMS), index_dims(s, INDICES)?) else {
        return Ok(Type::unranked(dtype));
    };
    let (depth, outer) = indices
        .split_last()
        .context("the indices must not be a scalar")?;
    let Some(depth) = depth.value() else {
        return Ok(Type::unranked(dtype));
    };

    let Some(slice) = params.get(depth as usize..) else {
        bail!("{} does not have {depth} axes", s.ty(PARAMS));
    };
    Ok(Type::new(dtype, [outer, slice].concat()))
}

/// The first element of each slice of `shape` that a row of `indices` names.
pub(super) fn slice_starts(indices: &Tensor, shape: &[usize]) -> Result<Vec<usize>> {
    let (&depth, outer) = indices
        .shape()
        .split_last()
        .context("the indices must not be a scalar")?;
    let values = indices.values::<i64>();
    let strides = row_major_strides(shape);

    let mut starts = Vec::new();
    for row in 0..outer.iter().product() {
        let index = &values[row * depth..][..depth];
        let mut start = 0;
        for ((&coordinate, &extent), stride) in index.iter().zip(shape).zip(&strides) {
            if !is_within(coordinate, extent) {
                unsupported!("the index {index:?} is outside {shape:?}");
            }
            start += coordinate as usize * stride;
        }
        starts.push(start);
    }
    Ok(starts)
}

fn eval_gather_nd(s: &Site) -> Result<Tensor> {
    let params = s.tensor(PARAMS);
    let indices = s.tensor(INDICES);
    let starts = slice_starts(indices, params.shape())?;

    let shape = s.output_shape()?;
    let slice_len = shape[indices.rank() - 1..].iter().product();
    Ok(params.take(&shape, slice_len, starts))
}

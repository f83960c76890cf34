//! Scatters that combine the values which land on one element: SCATTER_ND and the segment reductions.

use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::ops::elementwise::fits_int64;
use crate::ops::gather::slice_starts;
use crate::ops::operands::{index_dims, listed_type, may_be_single, single_extent};
use crate::ops::shapes::shapes_may_equal;
use crate::ops::{Limit, Row, Site};
use crate::schema::Code;
use crate::tensor::DType::*;
use crate::tensor::{Element, Tensor};
use anyhow::{Context, Result, ensure};

// The operands of SCATTER_ND.
const INDICES: usize = 0;
const UPDATES: usize = 1;
const SHAPE: usize = 2;

// The operands of a segment reduction. Only the unsorted ones have the last.
const DATA: usize = 0;
const SEGMENT_IDS: usize = 1;
const SEGMENT_COUNT: usize = 2;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::ScatterNd, 3..=3, infer_scatter_nd)
            .data(1..2)
            .eval(eval_scatter_nd)
            .int32_operands(&[INDICES, SHAPE])
            .dtypes(&[F32, I32, I64, I8, U8, Bool])
            .limit(scatter_nd_limit),
        Row::new(Code::SegmentSum, 2..=2, infer_sorted)
            .eval(|s| eval_segments(s, SUM))
            .int32_operands(&[SEGMENT_IDS])
            .dtypes(&[F32, I32]),
        unsorted(Code::UnsortedSegmentSum).eval(|s| eval_segments(s, SUM)),
        unsorted(Code::UnsortedSegmentProd).eval(|s| eval_segments(s, PRODUCT)),
        unsorted(Code::UnsortedSegmentMax).eval(|s| eval_segments(s, MAXIMUM)),
        unsorted(Code::UnsortedSegmentMin).eval(|s| eval_segments(s, MINIMUM)),
    ]
}

fn unsorted(code: Code) -> Row {
    Row::new(code, 3..=3, infer_unsorted)
        .int32_operands(&[SEGMENT_IDS, SEGMENT_COUNT])
        .dtypes(&[F32, I32])
}

/// How the values that land on one element are combined.
struct Combiner {
    /// The result where none lands. It saturates to the finite range of the dtype.
    initial: f64,
    float: fn(f64, f64) -> f64,
    integer: fn(i64, i64) -> i64,
}

const SUM: Combiner = Combiner {
    initial: 0.0,
    float: |a, b| a + b,
    integer: i64::wrapping_add,
};
const PRODUCT: Combiner = Combiner {
    initial: 1.0,
    float: |a, b| a * b,
    integer: i64::wrapping_mul,
};
const MAXIMUM: Combiner = Combiner {
    initial: f64::MIN,
    float: f64::max,
    integer: i64::max,
};
const MINIMUM: Combiner = Combiner {
    initial: f64::MAX,
    float: f64::min,
    integer: i64::min,
};

impl Combiner {
    /// Cuts `updates` into one run per entry of `starts`, and combines each into a new tensor from that element on.
    /// A run without a start is dropped.
    fn scatter(
        &self,
        updates: &Tensor,
        starts: &[Option<usize>],
        shape: &[usize],
    ) -> Result<Tensor> {
        let dtype = updates.dtype();
        let largest = match dtype {
            F16 => half::f16::MAX.into(),
            BF16 => half::bf16::MAX.into(),
            F32 => f32::MAX.into(),
            // A cast to an integer saturates by itself.
            _ if dtype == F64 || fits_int64(dtype) => f64::MAX,
            _ => unsupported!("it cannot be evaluated for {dtype}"),
        };
        let initial = Tensor::scalar(self.initial.clamp(-largest, largest));
        let base = initial.cast(dtype).broadcast(shape);

        if dtype.is_float() {
            Ok(combine(&base, updates, starts, self.float))
        } else {
            Ok(combine(&base, updates, starts, self.integer))
        }
    }
}

fn combine<T: Element>(
    base: &Tensor,
    updates: &Tensor,
    starts: &[Option<usize>],
    f: fn(T, T) -> T,
) -> Tensor {
    let mut results = base.values::<T>().into_owned();
    let updates = updates.values::<T>();
    let run_len = updates.len() / starts.len().max(1);

    for (run, &start) in updates.chunks(run_len.max(1)).zip(starts) {
        let Some(start) = start else { continue };
        for (result, &update) in results[start..].iter_mut().zip(run) {
            *result = f(*result, update);
        }
    }
    Tensor::from_vec(base.shape(), results).cast(base.dtype())
}

/// The last axis of the indices holds `depth` coordinates, which name a slice of the remaining axes.
fn infer_scatter_nd(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(SHAPE)?;
    let result = listed_type(s, SHAPE, s.dtype(UPDATES))?;

    if let Some(indices) = index_dims(s, INDICES)?
        && let Some(updates) = s.dims(UPDATES)
        && let Some(dims) = &result.dims
    {
        let (depth, outer) = indices
            .split_last()
            .context("the indices must not be a scalar")?;
        if let Some(depth) = depth.value() {
            let slice = dims.get(depth as usize..);
            let fits =
                slice.is_some_and(|slice| shapes_may_equal(updates, &[outer, slice].concat()));
            ensure!(
                fits,
                "{} at {} does not fit {result}",
                s.ty(UPDATES),
                s.ty(INDICES)
            );
        }
    }
    Ok(result)
}

fn scatter_nd_limit(s: &Site) -> Option<Limit> {
    let is_scalar = s.rank(UPDATES) == Some(0);
    is_scalar.then_some(Limit::Other("takes no scalar update"))
}

fn eval_scatter_nd(s: &Site) -> Result<Tensor> {
    let shape = s.output_shape()?;
    let starts = slice_starts(s.tensor(INDICES), &shape)?;
    let starts: Vec<_> = starts.into_iter().map(Some).collect();
    SUM.scatter(s.tensor(UPDATES), &starts, &shape)
}

/// The axes that the ids cover become one axis of `count` segments.
fn segments_type(s: &Site, count: Dim) -> Result<Type> {
    let (Some(data), Some(ids)) = (s.dims(DATA), index_dims(s, SEGMENT_IDS)?) else {
        return Ok(Type::unranked(s.dtype(DATA)));
    };

    let covered = data.get(..ids.len());
    ensure!(
        covered.is_some_and(|covered| shapes_may_equal(covered, ids)),
        "the segment ids {} do not match the first axes of {}",
        s.ty(SEGMENT_IDS),
        s.ty(DATA)
    );
    Ok(Type::new(
        s.dtype(DATA),
        [&[count], &data[ids.len()..]].concat(),
    ))
}

fn infer_sorted(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(SEGMENT_IDS)?;
    let count = match s.ints(SEGMENT_IDS)?.as_deref() {
        Some([.., last]) => Dim::known(last.saturating_add(1).max(0)),
        Some([]) => Dim::known(0),
        None => Dim::fresh(),
    };
    segments_type(s, count)
}

fn infer_unsorted(s: &Site) -> Result<Type> {
    ensure!(
        may_be_single(s, SEGMENT_COUNT),
        "the count must be one number, but is {}",
        s.ty(SEGMENT_COUNT)
    );
    segments_type(s, single_extent(s, SEGMENT_COUNT)?)
}

fn eval_segments(s: &Site, combiner: Combiner) -> Result<Tensor> {
    let ids = s.tensor(SEGMENT_IDS).values::<i64>();
    let shape = s.output_shape()?;
    let count = shape[0];
    if let Some(id) = ids.iter().find(|&&id| id >= count as i64) {
        unsupported!("segment {id} is outside 0..{count}");
    }

    // Data with a negative id belongs to no segment.
    let segment_len: usize = shape[1..].iter().product();
    let start = |&id: &i64| usize::try_from(id).ok().map(|id| id * segment_len);
    let starts: Vec<_> = ids.iter().map(start).collect();
    combiner.scatter(s.tensor(DATA), &starts, &shape)
}

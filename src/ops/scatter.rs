//! Ops that write a tensor at computed indices.

use super::Site;
use super::dtypes::MOVABLE;
use super::gather::slice_starts;
use super::row::{Class, Limit, Row, version_if};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::{DType, DType::*, Element, Tensor, row_major_strides};
use anyhow::{Context, Result, ensure};

pub fn rows() -> Vec<Row> {
    const DIAGONAL: &[DType] = &[F32, I32, I64, I16, I8, U8];
    let unsorted = |code| {
        Row::new(code, 3..=3, infer_unsorted)
            .int32_operands(&[1, 2])
            .dtypes(&[F32, I32])
    };
    vec![
        Row::new(Code::ScatterNd, 3..=3, infer_scatter_nd)
            .data(1..2)
            .eval(eval_scatter_nd)
            .int32_operands(&[0, 2])
            .dtypes(&[F32, I32, I64, I8, U8, Bool])
            .limit(|s| (s.rank(1) == Some(0)).then_some(Limit::Other("takes no scalar update"))),
        Row::new(Code::DynamicUpdateSlice, 3..=3, infer_update_slice)
            .class(Class::Move)
            .data(0..2)
            .eval(eval_update_slice)
            .dtypes(MOVABLE)
            .max_rank(8)
            .limit(|s| (!matches!(s.dtype(2), I32 | I64)).then_some(Limit::IndexType(2)))
            .dtype_versions(&[(I16, 4)])
            .version(|s| version_if(s.dtype(2) == I64, 2)),
        Row::new(Code::SparseToDense, 4..=4, infer_sparse_to_dense)
            .class(Class::Move)
            .data(2..4)
            .eval(eval_sparse_to_dense)
            .dtypes(&[F32, I32, I64, I8, U8])
            .max_rank(4)
            .dtype_versions(&[(I8, 3), (U8, 3), (I64, 2)]),
        Row::new(Code::SegmentSum, 2..=2, infer_sorted)
            .eval(|s| eval_segments(s, SUM))
            .int32_operands(&[1])
            .dtypes(&[F32, I32]),
        unsorted(Code::UnsortedSegmentSum).eval(|s| eval_segments(s, SUM)),
        unsorted(Code::UnsortedSegmentProd).eval(|s| eval_segments(s, PRODUCT)),
        unsorted(Code::UnsortedSegmentMax).eval(|s| eval_segments(s, MAXIMUM)),
        unsorted(Code::UnsortedSegmentMin).eval(|s| eval_segments(s, MINIMUM)),
        Row::new(Code::MatrixDiag, 1..=1, infer_diag)
            .eval(|s| {
                Ok(with_diagonal(
                    &Tensor::zeros(s.dtype(0), &s.output_shape()?),
                    s.tensor(0),
                ))
            })
            .dtypes(DIAGONAL),
        Row::new(Code::MatrixSetDiag, 2..=2, infer_set_diag)
            .class(Class::Move)
            .data(0..2)
            .eval(|s| Ok(with_diagonal(s.tensor(0), s.tensor(1))))
            .dtypes(DIAGONAL),
    ]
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
    fn scatter(
        &self,
        updates: &Tensor,
        starts: &[Option<usize>],
        shape: &[usize],
    ) -> Result<Tensor> {
        let initial = |value: f64| Tensor::scalar(value).cast(updates.dtype()).broadcast(shape);
        let finite = |most: f64| initial(self.initial.clamp(-most, most));
        Ok(match updates.dtype() {
            F16 => combine(&finite(half::f16::MAX.into()), updates, starts, self.float),
            BF16 => combine(&finite(half::bf16::MAX.into()), updates, starts, self.float),
            F32 => combine(&finite(f32::MAX.into()), updates, starts, self.float),
            F64 => combine(&initial(self.initial), updates, starts, self.float),
            dtype if dtype == Bool || (dtype.is_integer() && dtype != U64) => {
                combine(&initial(self.initial), updates, starts, self.integer)
            }
            dtype => unsupported!("it cannot be evaluated for {dtype}"),
        })
    }
}

fn combine<T: Element>(
    base: &Tensor,
    updates: &Tensor,
    starts: &[Option<usize>],
    f: fn(T, T) -> T,
) -> Tensor {
    let (mut result, updates) = (base.values::<T>().into_owned(), updates.values::<T>());
    for (run, start) in updates
        .chunks((updates.len() / starts.len().max(1)).max(1))
        .zip(starts)
    {
        let Some(start) = *start else { continue };
        result[start..]
            .iter_mut()
            .zip(run)
            .for_each(|(slot, &update)| *slot = f(*slot, update));
    }
    Tensor::from_vec(base.shape(), result).cast(base.dtype())
}

/// `base`, with element `i` of `updates` at the `i`th of `places`. A single update serves every place.
fn overwritten(base: &Tensor, updates: &Tensor, places: impl IntoIterator<Item = usize>) -> Tensor {
    let mut runs: Vec<_> = (0..base.len()).map(|place| (0, place, 1)).collect();
    for (index, place) in places.into_iter().enumerate() {
        runs[place] = (1, index % updates.len(), 1);
    }
    Tensor::join(
        &[base.materialized(), updates.materialized()],
        base.shape(),
        runs,
    )
}

fn may_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.merge(*b).is_some())
}

fn infer_scatter_nd(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(2)?;
    let result = Type {
        dtype: s.dtype(1),
        dims: s.extents(2)?,
    };
    if let (Some(indices), Some(updates), Some(dims)) =
        (&s.integer_input(0)?.ty.dims, s.dims(1), &result.dims)
    {
        let (depth, outer) = indices
            .split_last()
            .context("the indices must not be a scalar")?;
        let fits = |depth| {
            dims.get(depth as usize..)
                .is_some_and(|slice| may_equal(updates, &[outer, slice].concat()))
        };
        ensure!(
            depth.value().is_none_or(fits),
            "{} at {} does not fit {result}",
            s.ty(1),
            s.ty(0)
        );
    }
    Ok(result)
}

fn eval_scatter_nd(s: &Site) -> Result<Tensor> {
    let shape = s.output_shape()?;
    let starts: Vec<_> = slice_starts(s.tensor(0), &shape)?
        .into_iter()
        .map(Some)
        .collect();
    SUM.scatter(s.tensor(1), &starts, &shape)
}

fn infer_update_slice(s: &Site) -> Result<Type> {
    s.integer_input(2)?;
    let [starts] = s.dims_of_rank(2)?;
    if let (Some(dims), Some(update)) = (s.dims(0), s.dims(1)) {
        let within = |(dim, part): (&Dim, &Dim)| {
            dim.value()
                .zip(part.value())
                .is_none_or(|(dim, part)| part <= dim)
        };
        ensure!(
            dims.len() == update.len() && dims.iter().zip(update).all(within),
            "{} does not fit {}",
            s.ty(1),
            s.ty(0)
        );
        ensure!(
            starts.merge(dims.len().into()).is_some(),
            "it needs one start per axis of {}",
            s.ty(0)
        );
    }
    Ok(s.ty(0).clone())
}

fn eval_update_slice(s: &Site) -> Result<Tensor> {
    let (x, update, starts) = (s.tensor(0), s.tensor(1), s.tensor(2).values::<i64>());
    let mut places = vec![0];
    for (axis, stride) in row_major_strides(x.shape()).into_iter().enumerate() {
        let len = update.shape()[axis];
        let start = starts[axis].clamp(0, (x.shape()[axis] - len) as i64) as usize;
        places = places
            .iter()
            .flat_map(|outer| (start..start + len).map(move |index| outer + index * stride))
            .collect();
    }
    Ok(overwritten(x, update, places))
}

fn infer_sparse_to_dense(s: &Site) -> Result<Type> {
    let [rank] = s.dims_of_rank(1)?;
    ensure!(
        s.ty(3).count().is_none_or(|count| count == 1),
        "the default must be one value, but is {}",
        s.ty(3)
    );
    if let (Some(indices), Some(values)) = (&s.integer_input(0)?.ty.dims, s.dims(2)) {
        let [count, depth] = [0, 1].map(|axis| indices.get(axis).copied().unwrap_or(Dim::ONE));
        let fits = indices.len() <= 2
            && may_equal(&[depth], &[rank])
            && (values.is_empty() || may_equal(values, &[count]));
        ensure!(
            fits,
            "{} at {} does not fit {rank:?} axes",
            s.ty(2),
            s.ty(0)
        );
    }
    Ok(Type {
        dtype: s.dtype(2),
        dims: s.extents(1)?,
    })
}

fn eval_sparse_to_dense(s: &Site) -> Result<Tensor> {
    let (indices, shape) = (s.tensor(0), s.output_shape()?);
    let indices = indices.reshaped(&[indices.shape().first().copied().unwrap_or(1), shape.len()]);
    Ok(overwritten(
        &s.tensor(3).reshaped(&[]).broadcast(&shape),
        s.tensor(2),
        slice_starts(&indices, &shape)?,
    ))
}

fn segments_type(s: &Site, count: Dim) -> Result<Type> {
    let (Some(dims), Some(ids)) = (s.dims(0), &s.integer_input(1)?.ty.dims) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let fits = dims
        .get(..ids.len())
        .is_some_and(|prefix| may_equal(prefix, ids));
    ensure!(
        fits,
        "the segment ids {} do not match the first axes of {}",
        s.ty(1),
        s.ty(0)
    );
    Ok(Type::new(
        s.dtype(0),
        [&[count], &dims[ids.len()..]].concat(),
    ))
}

fn infer_sorted(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(1)?;
    let count = s
        .ints(1)?
        .map(|ids| ids.last().map_or(0, |last| last.saturating_add(1).max(0)));
    segments_type(s, count.map_or_else(Dim::fresh, Dim::known))
}

fn infer_unsorted(s: &Site) -> Result<Type> {
    ensure!(
        s.ty(2).count().is_none_or(|count| count == 1),
        "the count must be one number, but is {}",
        s.ty(2)
    );
    segments_type(s, s.extents(2)?.map_or_else(Dim::fresh, |count| count[0]))
}

fn eval_segments(s: &Site, combiner: Combiner) -> Result<Tensor> {
    let (ids, shape) = (s.tensor(1).values::<i64>(), s.output_shape()?);
    if let Some(id) = ids.iter().find(|&&id| id >= shape[0] as i64) {
        unsupported!("segment {id} is outside 0..{}", shape[0]);
    }
    let run: usize = shape[1..].iter().product();
    let starts: Vec<_> = ids
        .iter()
        .map(|&id| Some(usize::try_from(id).ok()? * run))
        .collect();
    combiner.scatter(s.tensor(0), &starts, &shape)
}

fn infer_diag(s: &Site) -> Result<Type> {
    ensure!(
        s.dtype(0).size() > 0 || s.dtype(0) == String,
        "a matrix cannot hold {}",
        s.dtype(0)
    );
    let Some(dims) = s.dims(0) else {
        return Ok(s.ty(0).clone());
    };
    Ok(Type::new(
        s.dtype(0),
        [
            dims,
            &[*dims.last().context("the diagonal must not be a scalar")?],
        ]
        .concat(),
    ))
}

fn infer_set_diag(s: &Site) -> Result<Type> {
    if let (Some(dims), Some(diagonal)) = (s.dims(0), s.dims(1)) {
        let [batch @ .., rows, columns] = dims else {
            anyhow::bail!("{} is not a matrix", s.ty(0))
        };
        let len = rows
            .value()
            .zip(columns.value())
            .map_or_else(Dim::fresh, |(a, b)| Dim::known(a.min(b)));
        ensure!(
            may_equal(diagonal, &[batch, &[len]].concat()),
            "{} is not a diagonal of {}",
            s.ty(1),
            s.ty(0)
        );
    }
    Ok(s.ty(0).clone())
}

fn with_diagonal(x: &Tensor, diagonal: &Tensor) -> Tensor {
    let (rows, columns) = (x.shape()[x.rank() - 2], x.shape()[x.rank() - 1]);
    let len = rows.min(columns);
    overwritten(
        x,
        diagonal,
        (0..diagonal.len()).map(|index| index / len * rows * columns + index % len * (columns + 1)),
    )
}

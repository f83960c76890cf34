//! Reductions by segment.
//!
//! All use the unsorted kernels: SEGMENT_SUM fails on ids with gaps, which TensorFlow allows. The
//! ops differ in where the slices and the number of segments come from, and in what an empty segment
//! holds.

use crate::legalize::lower::prelude::*;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        one("UnsortedSegmentSum SegmentSumV2", |b, n| {
            Segments::unsorted(b, n)?.reduce(b, Code::UnsortedSegmentSum)
        }),
        one("UnsortedSegmentProd SegmentProdV2", |b, n| {
            Segments::unsorted(b, n)?.reduce(b, Code::UnsortedSegmentProd)
        }),
        one("UnsortedSegmentMax SegmentMaxV2", |b, n| {
            Segments::unsorted(b, n)?.reduce(b, Code::UnsortedSegmentMax)
        }),
        one("UnsortedSegmentMin SegmentMinV2", |b, n| {
            Segments::unsorted(b, n)?.reduce(b, Code::UnsortedSegmentMin)
        }),
        one("SegmentSum", |b, n| Segments::sorted(b, n)?.sum(b)),
        one("SegmentProd", |b, n| {
            Segments::sorted(b, n)?.reduce(b, Code::UnsortedSegmentProd)
        }),
        one("SegmentMax", |b, n| {
            Segments::sorted(b, n)?.reduce_or_zero(b, Code::UnsortedSegmentMax)
        }),
        one("SegmentMin", |b, n| {
            Segments::sorted(b, n)?.reduce_or_zero(b, Code::UnsortedSegmentMin)
        }),
        one("SegmentMean", |b, n| Segments::sorted(b, n)?.mean(b)),
        one(
            "SparseSegmentSum SparseSegmentSumWithNumSegments",
            |b, n| Segments::sparse(b, n)?.sum(b),
        )
        .ignoring(&["sparse_gradient"]),
        one(
            "SparseSegmentMean SparseSegmentMeanWithNumSegments",
            |b, n| Segments::sparse(b, n)?.mean(b),
        )
        .ignoring(&["sparse_gradient"]),
        one(
            "SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments",
            |b, n| Segments::sparse(b, n)?.sum_over_sqrt_size(b),
        )
        .ignoring(&["sparse_gradient"]),
    ]
}

/// The operands of an unsorted kernel.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    pub data: Value,
    /// The segment of each slice of `data`.
    pub ids: Value,
    /// The number of segments.
    pub count: Value,
}

impl Segments {
    fn unsorted(b: &mut Builder, n: &Node) -> Result<Segments> {
        let [data, mut ids, count] = n.inputs()?;
        // A slice with a negative id is dropped, so that id must stay negative in the kernel's int32.
        if b.dtype(ids) == DType::I64 {
            ids = b.maximum(ids, i64::from(i32::MIN))?;
        }
        Ok(Segments { data, ids, count })
    }

    /// The ids tell the number of segments.
    fn sorted(b: &mut Builder, n: &Node) -> Result<Segments> {
        let [data, ids] = n.inputs()?;
        let ids = b.narrow_indices(ids)?;
        let count = segment_count(b, ids)?;
        Ok(Segments { data, ids, count })
    }

    /// The slices are first picked by index.
    fn sparse(b: &mut Builder, n: &Node) -> Result<Segments> {
        let [x, indices, ids, ref rest @ ..] = *n.all_inputs() else {
            bail!("it needs 3 or 4 inputs");
        };
        let count = match *rest {
            [] => segment_count(b, ids)?,
            [count] => count,
            _ => bail!("it needs 3 or 4 inputs"),
        };
        let data = b.gather(x, indices, 0)?;
        Ok(Segments { data, ids, count })
    }

    fn apply(self, b: &mut Builder, code: Code) -> Result<Value> {
        b.apply(code, &[self.data, self.ids, self.count])
    }

    fn sum(self, b: &mut Builder) -> Result<Value> {
        self.apply(b, Code::UnsortedSegmentSum)
    }

    /// An empty segment gives the neutral element, which for an extreme is a limit of the dtype.
    pub fn reduce(self, b: &mut Builder, code: Code) -> Result<Value> {
        let result = self.apply(b, code)?;
        let dtype = b.dtype(self.data);
        let is_extreme = matches!(code, Code::UnsortedSegmentMax | Code::UnsortedSegmentMin);
        if !is_extreme || crate::ops::row(code)?.dtypes.contains(&dtype) {
            return Ok(result);
        }

        // The kernel will run in another dtype, and put that one's limit in the empty segments. One
        // empty segment folds to the right limit.
        let empty = Segments {
            data: b.constant(Tensor::zeros(dtype, &[0])),
            ids: b.ints(&[]),
            count: b.int(1),
        };
        let limit = empty.apply(b, code)?;
        self.fill_empty(b, result, limit)
    }

    /// An empty segment gives zero.
    fn reduce_or_zero(self, b: &mut Builder, code: Code) -> Result<Value> {
        let result = self.apply(b, code)?;
        let zero = b.zero_like(self.data);
        self.fill_empty(b, result, zero)
    }

    fn mean(self, b: &mut Builder) -> Result<Value> {
        let sums = self.sum(b)?;
        let sizes = self.sizes_as_divisors(b, sums)?;
        b.div(sums, sizes)
    }

    fn sum_over_sqrt_size(self, b: &mut Builder) -> Result<Value> {
        let sums = self.sum(b)?;
        let sizes = self.sizes_as_divisors(b, sums)?;
        let roots = b.sqrt(sizes)?;
        b.div(sums, roots)
    }

    fn fill_empty(self, b: &mut Builder, result: Value, filler: Value) -> Result<Value> {
        let sizes = self.sizes(b, result)?;
        let is_empty = b.equal(sizes, 0)?;
        b.select(is_empty, filler, result)
    }

    /// An empty segment has size one here, so that its sum stays zero.
    fn sizes_as_divisors(self, b: &mut Builder, sums: Value) -> Result<Value> {
        let sizes = self.sizes(b, sums)?;
        let sizes = b.maximum(sizes, 1)?;
        b.cast(sizes, b.dtype(sums))
    }

    /// How many slices each segment has, in a shape that broadcasts to `result`.
    fn sizes(self, b: &mut Builder, result: Value) -> Result<Value> {
        let mut sizes = counts(b, self.ids, self.count)?;
        for _ in 1..b.rank(result)? {
            sizes = b.expand_dims(sizes, 1)?;
        }
        Ok(sizes)
    }
}

/// One more than the highest of a vector of ids, or zero if there are none.
pub(super) fn segment_count(b: &mut Builder, ids: Value) -> Result<Value> {
    let mut highest = b.reduce(Code::ReduceMax, ids, &[0], false)?;
    let may_be_empty = b.ty(ids).count().is_none_or(|count| count == 0);
    if may_be_empty {
        highest = b.maximum(highest, -1)?;
    }
    b.add(highest, 1)
}

/// How often each number below `count` is among `ids`, in int32.
pub(in crate::legalize) fn counts(b: &mut Builder, ids: Value, count: Value) -> Result<Value> {
    let shape = b.shape(ids)?;
    let one = b.int(1);
    let ones = b.apply(Code::Fill, &[shape, one])?;
    b.apply(Code::UnsortedSegmentSum, &[ones, ids, count])
}

/// The row of each of the `len` values of a ragged tensor: the number of rows that end at or before
/// it.
pub(in crate::legalize) fn value_row_ids(
    b: &mut Builder,
    splits: Value,
    len: Value,
) -> Result<Value> {
    let row_ends = b.narrow(splits, 0, 1, -1)?;
    let possible_ends = b.add(len, 1)?;
    let rows_ending_here = counts(b, row_ends, possible_ends)?;
    let axis = b.int(0);
    let rows_ended = b.apply(Code::Cumsum, &[rows_ending_here, axis])?;

    let begin = b.ints(&[0]);
    let size = b.vector(&[len])?;
    b.apply(Code::Slice, &[rows_ended, begin, size])
}

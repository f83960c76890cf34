//! Ops that cut regular pieces out of a tensor.

use super::dtypes::MOVABLE_AND_STRING;
use super::row::{Class, Limit, Row, version_if};
use super::{Site, axis_index};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::*;
use crate::tensor::{DType::*, Span, Tensor};
use anyhow::{Result, ensure};

/// More results than any real op has.
const MAX_PIECES: i64 = 1 << 16;
/// In all but the newest runtimes. A strided slice's new axes count too.
const MAX_SLICE_RANK: usize = 5;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Slice, 3..=3, infer_slice)
            .class(Class::View)
            .eval(eval_slice)
            .limit(slice_limit)
            .dtypes(MOVABLE_AND_STRING)
            .max_rank(MAX_SLICE_RANK)
            .dtype_versions(&[(I16, 4), (String, 3), (I8, 2)])
            .version(|s| version_if(s.rank(0) > Some(4), 5)),
        Row::new(Code::StridedSlice, 4..=4, infer_strided_slice)
            .class(Class::View)
            .eval(eval_strided_slice)
            .int32_operands(&[1, 2, 3])
            .dtypes(MOVABLE_AND_STRING)
            .max_rank(MAX_SLICE_RANK)
            .limit(strided_slice_limit)
            .dtype_versions(&[(String, 5), (Bool, 3), (I8, 2)])
            .version(|s| {
                version_if(s.attr(ELLIPSIS_MASK) | s.attr(NEW_AXIS_MASK) != 0, 6)
                    .max(version_if(s.rank(0) > Some(4), 4))
            }),
        Row::several(Code::Split, 2..=2, infer_split)
            .class(Class::View)
            .data(1..2)
            .eval_several(|s| eval_pieces(s, s.tensor(1), s.tensor(0).values()[0]))
            .int32_operands(&[0])
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I16, 4), (I32, 3), (I8, 2)]),
        Row::several(Code::SplitV, 3..=3, infer_split_v)
            .class(Class::View)
            .eval_several(|s| eval_pieces(s, s.tensor(0), s.tensor(2).values()[0]))
            .int32_operands(&[2])
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I8, 2)]),
        Row::several(Code::Unpack, 1..=1, infer_unpack)
            .class(Class::View)
            .eval_several(eval_unpack)
            .dtypes(&[F32, I32, I16, I8, U8, Bool])
            .limit(unpack_limit)
            .dtype_versions(&[(I16, 4), (Bool, 3), (I8, 2), (U8, 2)]),
    ]
}

/// An open extent may be zero. That counts where few ops can do the same: with one such extent, or with few pieces.
fn unpack_limit(s: &Site) -> Option<Limit> {
    const FEW_PIECES: i64 = 4;
    let open = s
        .ty(0)
        .dims
        .iter()
        .flatten()
        .filter(|dim| dim.value().is_none())
        .count();
    let is_avoided =
        s.ty(0).count() == Some(0) || open == 1 || (open > 1 && s.attr(NUM) <= FEW_PIECES);
    is_avoided.then_some(Limit::Other("takes no empty tensor"))
}

/// The kernel also takes both bounds in int64, which saves casts where they are computed.
fn slice_limit(s: &Site) -> Option<Limit> {
    let stays_wide = s.dtype(1) == I64
        && s.dtype(2) == I64
        && (1..3).any(|operand| s.input(operand).constant.is_none());
    (1..3)
        .find(|&operand| !stays_wide && s.dtype(operand) != I32)
        .map(Limit::IndexType)
}

fn strided_slice_limit(s: &Site) -> Option<Limit> {
    if slice_steps(s)
        .ok()
        .flatten()
        .is_some_and(|steps| steps.len() > MAX_SLICE_RANK)
    {
        return Some(Limit::Rank(MAX_SLICE_RANK));
    }
    let (ends, strides) = (s.input(2).ints()?, s.input(3).ints()?);
    let unused_ends =
        s.attr(END_MASK) | s.attr(SHRINK_AXIS_MASK) | s.attr(ELLIPSIS_MASK) | s.attr(NEW_AXIS_MASK);
    let ends_at_zero = (0..32)
        .zip(ends)
        .any(|(entry, end)| end == 0 && unused_ends >> entry & 1 == 0);
    let is_misread = ends_at_zero && strides.iter().all(|&stride| stride == 1);
    is_misread.then_some(Limit::Other(
        "is replaced by XNNPACK's, which reads an end of zero as no end",
    ))
}

fn infer_slice(s: &Site) -> Result<Type> {
    let (Some(begins), Some(sizes)) = (
        s.integer_input(1)?.elements(),
        s.integer_input(2)?.elements(),
    ) else {
        return Ok(Type::of_rank(s.dtype(0), s.rank(0)));
    };
    let dims = s.dims(0).map_or_else(
        || sizes.iter().map(|_| Dim::fresh()).collect(),
        <[Dim]>::to_vec,
    );
    ensure!(
        begins.len() == dims.len() && sizes.len() == dims.len(),
        "begin and size must have one entry per axis of {}",
        s.ty(0)
    );
    let extent = |axis: usize| {
        let [begin, size] =
            [begins[axis], sizes[axis]].map(|element| element.and_then(Dim::value).unwrap_or(0));
        let within = dims[axis]
            .value()
            .is_none_or(|extent| begin.saturating_add(size.max(0)) <= extent);
        ensure!(
            begin >= 0 && size >= -1 && within,
            "{size} elements from {begin} on are outside axis {axis} of {}",
            s.ty(0)
        );
        Ok(match (begins[axis].and_then(Dim::value), sizes[axis]) {
            (_, Some(size)) if !size.is(-1) => size,
            (Some(begin), Some(_)) => dims[axis].plus(Dim::known(-begin)),
            _ => Dim::fresh(),
        })
    };
    Ok(Type::new(
        s.dtype(0),
        (0..dims.len()).map(extent).collect::<Result<Vec<_>>>()?,
    ))
}

fn eval_slice(s: &Site) -> Result<Tensor> {
    let begins = s.tensor(1).values::<i64>();
    Ok(s.tensor(0).sliced(
        &begins
            .iter()
            .zip(s.output_shape()?)
            .map(|(&begin, len)| Span::run(begin as usize, len))
            .collect::<Vec<_>>(),
    ))
}

/// What a strided slice does at one place, with its ellipsis spelled out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    NewAxis,
    /// Takes the element of an axis at this entry of `begin`, and drops the axis.
    Index {
        axis: usize,
        entry: usize,
    },
    /// `begin`, `end` and `stride` are entries of those operands; `None` means the default.
    Range {
        axis: usize,
        begin: Option<usize>,
        end: Option<usize>,
        stride: Option<usize>,
    },
}

/// `None` unless both the rank and the number of entries are known.
pub fn slice_steps(s: &Site) -> Result<Option<Vec<Step>>> {
    let lengths: Vec<_> = (1..4).filter_map(|operand| s.ty(operand).count()).collect();
    let are_vectors = (1..4).all(|operand| s.rank(operand).is_none_or(|rank| rank == 1));
    ensure!(
        are_vectors && lengths.iter().all(|len| *len == lengths[0]),
        "begin, end and strides must be vectors of one length"
    );
    ensure!(
        s.ints(3)?.is_none_or(|strides| !strides.contains(&0)),
        "a stride is zero"
    );
    let (Some(rank), Some(&entries)) = (s.rank(0), lengths.first()) else {
        return Ok(None);
    };
    ensure!(
        entries < 32,
        "{entries} indices are more than a mask can describe"
    );

    let is_set = |mask, entry: usize| s.attr::<i64>(mask) >> entry & 1 == 1;
    let ellipses = (0..entries)
        .filter(|&entry| is_set(ELLIPSIS_MASK, entry))
        .count();
    let indexed = (0..entries)
        .filter(|&entry| !is_set(ELLIPSIS_MASK, entry) && !is_set(NEW_AXIS_MASK, entry))
        .count();
    ensure!(
        ellipses <= 1 && indexed <= rank,
        "the indices do not fit {}",
        s.ty(0)
    );
    let (mut steps, mut axes) = (Vec::new(), 0..rank);
    for entry in 0..entries {
        let unless = |mask| (!is_set(mask, entry)).then_some(entry);
        if is_set(ELLIPSIS_MASK, entry) {
            steps.extend(axes.by_ref().take(rank - indexed).map(Step::whole));
        } else if is_set(NEW_AXIS_MASK, entry) {
            steps.push(Step::NewAxis);
        } else if is_set(SHRINK_AXIS_MASK, entry) {
            steps.extend(axes.next().map(|axis| Step::Index { axis, entry }));
        } else {
            steps.extend(axes.next().map(|axis| Step::Range {
                axis,
                begin: unless(BEGIN_MASK),
                end: unless(END_MASK),
                stride: Some(entry),
            }));
        }
    }
    steps.extend(axes.map(Step::whole));
    Ok(Some(steps))
}

impl Step {
    pub fn whole(axis: usize) -> Step {
        Step::Range {
            axis,
            begin: None,
            end: None,
            stride: None,
        }
    }

    /// The elements that this step takes from an axis of a known extent, given constant begin, end and strides.
    pub fn span(self, extent: i64, [begins, ends, strides]: &[Vec<i64>; 3]) -> Option<Span> {
        match self {
            Step::NewAxis => None,
            Step::Index { entry, .. } => Some(Span::run(
                begins[entry].rem_euclid(extent.max(1)) as usize,
                1,
            )),
            Step::Range {
                begin, end, stride, ..
            } => Some(range(
                extent,
                begin.map(|at| begins[at]),
                end.map(|at| ends[at]),
                stride.map_or(1, |at| strides[at]),
            )),
        }
    }

    pub fn axis(self) -> Option<usize> {
        match self {
            Step::NewAxis => None,
            Step::Index { axis, .. } | Step::Range { axis, .. } => Some(axis),
        }
    }
}

/// Python's slicing rules.
fn range(extent: i64, begin: Option<i64>, end: Option<i64>, stride: i64) -> Span {
    let (first, last) = if stride > 0 {
        (0, extent)
    } else {
        (extent - 1, -1)
    };
    let resolve = |index: i64| {
        if index < 0 { index + extent } else { index }.clamp(first.min(last), first.max(last))
    };
    let (begin, end) = (begin.map_or(first, resolve), end.map_or(last, resolve));
    let len =
        (((end - begin) * stride.signum()).max(0) as u64).div_ceil(stride.unsigned_abs()) as usize;
    Span {
        start: if len == 0 { 0 } else { begin as usize },
        step: stride as isize,
        len,
    }
}

fn infer_strided_slice(s: &Site) -> Result<Type> {
    let operands = [
        s.integer_input(1)?.elements(),
        s.integer_input(2)?.elements(),
        s.integer_input(3)?.elements(),
    ];
    let (Some(dims), Some(steps)) = (s.dims(0), slice_steps(s)?) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let at = |operand: usize, entry: usize| {
        operands[operand]
            .as_ref()
            .and_then(|elements| elements[entry])
    };
    let mut result = Vec::new();
    for step in steps {
        match step {
            Step::NewAxis => result.push(Dim::ONE),
            Step::Index { axis, entry } => {
                if let (Some(index), Some(extent)) =
                    (at(0, entry).and_then(Dim::value), dims[axis].value())
                {
                    ensure!(
                        (-extent..extent).contains(&index),
                        "index {index} is outside axis {axis} of {}",
                        s.ty(0)
                    );
                }
            }
            Step::Range {
                axis,
                begin,
                end,
                stride,
            } => {
                let stride = stride.map_or(Some(1), |entry| at(2, entry)?.value());
                let extent = range_extent(
                    dims[axis],
                    begin.map(|entry| at(0, entry)),
                    end.map(|entry| at(1, entry)),
                    stride,
                );
                result.push(extent.unwrap_or_else(Dim::fresh));
            }
        }
    }
    Ok(Type::new(s.dtype(0), result))
}

/// A bound is `None` where it is masked, and `Some(None)` where nothing is known of it.
fn range_extent(
    dim: Dim,
    begin: Option<Option<Dim>>,
    end: Option<Option<Dim>>,
    stride: Option<i64>,
) -> Option<Dim> {
    let stride = stride.filter(|&stride| stride != 0)?;
    let known =
        |bound: Option<Option<Dim>>| bound.map_or(Some(None), |bound| bound?.value().map(Some));
    if let (Some(extent), Some(begin), Some(end)) = (dim.value(), known(begin), known(end)) {
        return Some(range(extent, begin, end, stride).len.into());
    }
    let from_start = begin.is_none_or(|begin| stride > 0 && begin.is_some_and(|begin| begin.is(0)));
    if from_start && end.is_none_or(|end| stride > 0 && end == Some(dim)) {
        return Some(dim.ceil_div(stride.saturating_abs()));
    }
    let [begin, end] = [begin, end].map(|bound| bound.unwrap_or(Some(Dim::known(i64::MIN))));
    Some(Dim::derived(
        "slice",
        &[dim, begin?, end?, Dim::known(stride)],
    ))
}

fn eval_strided_slice(s: &Site) -> Result<Tensor> {
    let (x, bounds) = (
        s.tensor(0),
        [1, 2, 3].map(|operand| s.tensor(operand).values().into_owned()),
    );
    let span = |step: Step| step.span(x.shape()[step.axis()?] as i64, &bounds);
    let spans: Vec<_> = slice_steps(s)?
        .into_iter()
        .flatten()
        .filter_map(span)
        .collect();
    Ok(x.sliced(&spans).reshaped(&s.output_shape()?))
}

pub fn piece_count(count: i64) -> Result<usize> {
    ensure!(
        (1..=MAX_PIECES).contains(&count),
        "the number of pieces must be from 1 to {MAX_PIECES}, not {count}"
    );
    Ok(count as usize)
}

/// The types of the pieces of operand `data`, given their extents along the axis in operand `axis`.
fn pieces(
    s: &Site,
    data: usize,
    axis: usize,
    extents: impl FnOnce(Dim, usize) -> Result<Vec<Dim>>,
) -> Result<Vec<Type>> {
    let count = piece_count(s.attr(NUM_SPLITS))?;
    let axis = s
        .rank(data)
        .map(|rank| s.axis(axis, rank))
        .transpose()?
        .flatten();
    let (Some(dims), Some(axis)) = (s.dims(data), axis) else {
        return Ok((0..count)
            .map(|_| Type::of_rank(s.dtype(data), s.rank(data)))
            .collect());
    };
    let piece = |extent| {
        Type::new(
            s.dtype(data),
            [&dims[..axis], &[extent], &dims[axis + 1..]].concat(),
        )
    };
    Ok(extents(dims[axis], count)?.into_iter().map(piece).collect())
}

fn infer_split(s: &Site) -> Result<Vec<Type>> {
    pieces(s, 1, 0, |dim, count| {
        ensure!(
            dim.value().is_none_or(|extent| extent % count as i64 == 0),
            "{dim:?} does not split into {count} equal pieces"
        );
        Ok(vec![dim.exact_div(count.into()); count])
    })
}

fn infer_split_v(s: &Site) -> Result<Vec<Type>> {
    pieces(s, 0, 2, |dim, count| {
        let Some(sizes) = s.ints(1)? else {
            return Ok((0..count).map(|_| Dim::fresh()).collect());
        };
        let open = sizes.iter().filter(|&&size| size < 0).count();
        let rest = dim.plus(Dim::known(
            -sizes
                .iter()
                .fold(0, |sum: i64, &size| sum.saturating_add(size.max(0))),
        ));
        let adds_up = rest
            .value()
            .is_none_or(|rest| rest == 0 || (rest > 0 && open == 1));
        ensure!(
            sizes.len() == count && open <= 1 && adds_up,
            "{dim:?} does not split into {count} pieces of {sizes:?}"
        );
        Ok(sizes
            .iter()
            .map(|&size| if size < 0 { rest } else { Dim::known(size) })
            .collect())
    })
}

fn eval_pieces(s: &Site, x: &Tensor, axis: i64) -> Result<Vec<Tensor>> {
    let axis = axis_index(axis, x.rank())?;
    let lengths = s.outputs.iter().filter_map(|ty| Some(ty.shape()?[axis]));
    let spans = lengths.scan(0, |start, len| {
        Some(Span::run(std::mem::replace(start, *start + len), len))
    });
    Ok(spans.map(|span| x.narrowed(axis, span)).collect())
}

fn infer_unpack(s: &Site) -> Result<Vec<Type>> {
    let count = piece_count(s.attr(NUM))?;
    let Some(dims) = s.dims(0) else {
        return Ok(vec![s.ty(0).clone(); count]);
    };
    let axis = axis_index(s.attr(AXIS), dims.len())?;
    ensure!(
        dims[axis].merge(count.into()).is_some(),
        "axis {axis} of {} does not have {count} elements",
        s.ty(0)
    );
    Ok(vec![
        Type::new(
            s.dtype(0),
            [&dims[..axis], &dims[axis + 1..]].concat()
        );
        count
    ])
}

fn eval_unpack(s: &Site) -> Result<Vec<Tensor>> {
    let (axis, shape) = (
        axis_index(s.attr(AXIS), s.tensor(0).rank())?,
        s.output_shape()?,
    );
    Ok((0..s.outputs.len())
        .map(|index| {
            s.tensor(0)
                .narrowed(axis, Span::run(index, 1))
                .reshaped(&shape)
        })
        .collect())
}

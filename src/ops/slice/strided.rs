//! The types, values and limits of STRIDED_SLICE.

use super::steps::{MASK_BITS, Step, is_set, range_span, slice_steps};
use super::{BEGIN, END, INPUT, MAX_SLICE_RANK, STRIDES};
use crate::ir::{Dim, Type};
use crate::ops::dtypes::MOVABLE_AND_STRING;
use crate::ops::row::{Elements, version_if};
use crate::ops::{Class, Limit, Row, Site};
use crate::schema::Code;
use crate::schema::keys::{ELLIPSIS_MASK, END_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

pub fn row() -> Row {
    Row::new(Code::StridedSlice, 4..=4, infer)
        .class(Class::View)
        .eval(eval)
        .int32_operands(&[BEGIN, END, STRIDES])
        .dtypes(MOVABLE_AND_STRING)
        .max_rank(MAX_SLICE_RANK)
        .limit(limit)
        .dtype_versions(&[(String, 5), (Bool, 3), (I8, 2)])
        .version(version)
}

fn version(s: &Site) -> u32 {
    if s.attr(ELLIPSIS_MASK) != 0 || s.attr(NEW_AXIS_MASK) != 0 {
        return 6;
    }
    version_if(s.rank(INPUT) > Some(4), 4)
}

fn limit(s: &Site) -> Option<Limit> {
    if let Ok(Some(steps)) = slice_steps(s) {
        if steps.len() > MAX_SLICE_RANK {
            return Some(Limit::Rank(MAX_SLICE_RANK));
        }
        if s.attr(ELLIPSIS_MASK) != 0 && s.ty(BEGIN).count() > Some(steps.len()) {
            return Some(Limit::Other("gives an ellipsis at least one axis"));
        }
    }

    let ends = s.input(END).ints()?;
    let strides = s.input(STRIDES).ints()?;
    let ends_at_zero = (0..MASK_BITS)
        .zip(ends)
        .any(|(entry, end)| end == 0 && reads_end(s, entry));
    let is_misread = ends_at_zero && strides.iter().all(|&stride| stride == 1);
    is_misread.then_some(Limit::Other(
        "is replaced by XNNPACK's, which reads an end of zero as no end",
    ))
}

fn reads_end(s: &Site, entry: usize) -> bool {
    let masks = [END_MASK, SHRINK_AXIS_MASK, ELLIPSIS_MASK, NEW_AXIS_MASK];
    !masks.into_iter().any(|mask| is_set(s, mask, entry))
}

fn infer(s: &Site) -> Result<Type> {
    let begins = s.integer_input(BEGIN)?.elements();
    let ends = s.integer_input(END)?.elements();
    let strides = s.integer_input(STRIDES)?.elements();
    let (Some(input), Some(steps)) = (s.dims(INPUT), slice_steps(s)?) else {
        return Ok(Type::unranked(s.dtype(INPUT)));
    };

    let mut dims = Vec::new();
    for step in steps {
        match step {
            Step::NewAxis => dims.push(Dim::ONE),
            Step::Index { axis, entry } => {
                if let Some(index) = element(&begins, entry).and_then(Dim::value)
                    && let Some(extent) = input[axis].value()
                {
                    ensure!(
                        (-extent..extent).contains(&index),
                        "index {index} is outside axis {axis} of {}",
                        s.ty(INPUT)
                    );
                }
            }
            Step::Range {
                axis,
                begin,
                end,
                stride,
            } => {
                let begin = Bound::at(&begins, begin);
                let end = Bound::at(&ends, end);
                let stride = match stride {
                    Some(entry) => element(&strides, entry).and_then(Dim::value),
                    None => Some(1),
                };
                let extent =
                    stride.and_then(|stride| range_extent(input[axis], begin, end, stride));
                dims.push(extent.unwrap_or_else(Dim::fresh));
            }
        }
    }
    Ok(Type::new(s.dtype(INPUT), dims))
}

/// What is known of one entry of begin, end or strides.
fn element(operand: &Option<Elements>, entry: usize) -> Option<Dim> {
    operand.as_ref()?[entry]
}

/// The begin or the end of a range.
#[derive(Clone, Copy, PartialEq)]
enum Bound {
    /// The range runs to the edge of the axis.
    Masked,
    /// A constant or an extent.
    At(Dim),
    Unknown,
}

impl Bound {
    fn at(operand: &Option<Elements>, entry: Option<usize>) -> Bound {
        match entry {
            Some(entry) => element(operand, entry).map_or(Bound::Unknown, Bound::At),
            None => Bound::Masked,
        }
    }

    fn value(self) -> Option<i64> {
        match self {
            Bound::At(dim) => dim.value(),
            Bound::Masked | Bound::Unknown => None,
        }
    }

    fn is_constant(self) -> bool {
        self == Bound::Masked || self.value().is_some()
    }

    /// What stands for the bound in a derived extent.
    fn as_dim(self) -> Option<Dim> {
        match self {
            Bound::Masked => Some(Dim::known(i64::MIN)),
            Bound::At(dim) => Some(dim),
            Bound::Unknown => None,
        }
    }
}

/// How many elements a range takes from an axis of extent `dim`, if anything can be told of that.
fn range_extent(dim: Dim, begin: Bound, end: Bound, stride: i64) -> Option<Dim> {
    if stride == 0 {
        return None;
    }
    if let Some(extent) = dim.value()
        && begin.is_constant()
        && end.is_constant()
    {
        let span = range_span(extent, begin.value(), end.value(), stride);
        return Some(span.len.into());
    }

    let begins_at_edge = begin == Bound::Masked || (stride > 0 && begin.value() == Some(0));
    let ends_at_edge = end == Bound::Masked || (stride > 0 && end == Bound::At(dim));
    if begins_at_edge && ends_at_edge {
        return Some(dim.ceil_div(stride.saturating_abs()));
    }

    // Equal ranges of equal axes get one symbol.
    let operands = [dim, begin.as_dim()?, end.as_dim()?, Dim::known(stride)];
    Some(Dim::derived("slice", &operands))
}

fn eval(s: &Site) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let bounds = [BEGIN, END, STRIDES].map(|operand| s.tensor(operand).values().into_owned());
    let steps = slice_steps(s)?.unwrap_or_default();

    // New axes and dropped ones are left to the reshape.
    let span = |step: Step| step.span(x.shape()[step.axis()?] as i64, &bounds);
    let spans: Vec<_> = steps.into_iter().filter_map(span).collect();
    Ok(x.sliced(&spans).reshaped(&s.output_shape()?))
}

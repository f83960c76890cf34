//! Decodes the masks of a strided slice.
//!
//! STRIDED_SLICE encodes a Python subscript such as `x[1, ..., None, ::2]`. Each part of the subscript is one *entry* of
//! the operands begin, end and strides, and one bit of each mask. Entries are not axes: an ellipsis stands for any number
//! of axes, a new axis for none, and axes at the end may have no entry. [`slice_steps`] spells all that out.

use super::{BEGIN, END, INPUT, STRIDES};
use crate::ops::Site;
use crate::schema::Key;
use crate::schema::keys::{BEGIN_MASK, ELLIPSIS_MASK, END_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};
use crate::tensor::Span;
use anyhow::{Result, ensure};

/// A mask is an int32.
pub const MASK_BITS: usize = 32;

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
    let entries = entry_count(s)?;
    ensure!(
        s.ints(STRIDES)?.is_none_or(|strides| !strides.contains(&0)),
        "a stride is zero"
    );
    let (Some(rank), Some(entries)) = (s.rank(INPUT), entries) else {
        return Ok(None);
    };
    ensure!(
        entries < MASK_BITS,
        "{entries} indices are more than a mask can describe"
    );
    let ellipsis_len = ellipsis_len(s, rank, entries)?;

    let mut steps = Vec::new();
    let mut axes = 0..rank;
    for entry in 0..entries {
        if is_set(s, ELLIPSIS_MASK, entry) {
            steps.extend(axes.by_ref().take(ellipsis_len).map(Step::whole));
        } else if is_set(s, NEW_AXIS_MASK, entry) {
            steps.push(Step::NewAxis);
        } else if let Some(axis) = axes.next() {
            steps.push(Step::on_axis(s, axis, entry));
        }
    }
    steps.extend(axes.map(Step::whole));
    Ok(Some(steps))
}

pub fn is_set(s: &Site, mask: Key<i64>, entry: usize) -> bool {
    (s.attr(mask) >> entry) & 1 == 1
}

/// The common length of begin, end and strides, if any of them has a known one.
fn entry_count(s: &Site) -> Result<Option<usize>> {
    let operands = [BEGIN, END, STRIDES];
    let are_vectors = operands
        .iter()
        .all(|&operand| s.rank(operand).is_none_or(|rank| rank == 1));
    let lengths: Vec<_> = operands
        .iter()
        .filter_map(|&operand| s.ty(operand).count())
        .collect();
    ensure!(
        are_vectors && lengths.iter().all(|&len| len == lengths[0]),
        "begin, end and strides must be vectors of one length"
    );
    Ok(lengths.first().copied())
}

/// The number of axes that no entry takes, and that an ellipsis therefore stands for.
fn ellipsis_len(s: &Site, rank: usize, entries: usize) -> Result<usize> {
    let mut ellipses = 0;
    let mut taken_axes = 0;
    for entry in 0..entries {
        if is_set(s, ELLIPSIS_MASK, entry) {
            ellipses += 1;
        } else if !is_set(s, NEW_AXIS_MASK, entry) {
            taken_axes += 1;
        }
    }

    ensure!(
        ellipses <= 1 && taken_axes <= rank,
        "the indices do not fit {}",
        s.ty(INPUT)
    );
    Ok(rank - taken_axes)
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

    /// For an entry that is neither an ellipsis nor a new axis.
    fn on_axis(s: &Site, axis: usize, entry: usize) -> Step {
        if is_set(s, SHRINK_AXIS_MASK, entry) {
            return Step::Index { axis, entry };
        }

        let unless_masked = |mask| (!is_set(s, mask, entry)).then_some(entry);
        Step::Range {
            axis,
            begin: unless_masked(BEGIN_MASK),
            end: unless_masked(END_MASK),
            stride: Some(entry),
        }
    }

    /// The elements that this step takes from an axis of a known extent, given constant begin, end and strides.
    pub fn span(self, extent: i64, [begins, ends, strides]: &[Vec<i64>; 3]) -> Option<Span> {
        match self {
            Step::NewAxis => None,
            Step::Index { entry, .. } => {
                let index = begins[entry].rem_euclid(extent.max(1));
                Some(Span::run(index as usize, 1))
            }
            Step::Range {
                begin, end, stride, ..
            } => {
                let begin = begin.map(|entry| begins[entry]);
                let end = end.map(|entry| ends[entry]);
                let stride = stride.map_or(1, |entry| strides[entry]);
                Some(range_span(extent, begin, end, stride))
            }
        }
    }

    pub fn axis(self) -> Option<usize> {
        match self {
            Step::NewAxis => None,
            Step::Index { axis, .. } | Step::Range { axis, .. } => Some(axis),
        }
    }
}

/// Python's slicing rules: a negative bound counts from the end, and any bound is clamped to the axis.
pub fn range_span(extent: i64, begin: Option<i64>, end: Option<i64>, stride: i64) -> Span {
    let default_begin = if stride > 0 { 0 } else { extent - 1 };
    let default_end = if stride > 0 { extent } else { -1 };
    let resolve = |index: i64| {
        let index = if index < 0 { index + extent } else { index };
        index.clamp(
            default_begin.min(default_end),
            default_begin.max(default_end),
        )
    };
    let begin = begin.map_or(default_begin, resolve);
    let end = end.map_or(default_end, resolve);

    let distance = ((end - begin) * stride.signum()).max(0) as u64;
    let len = distance.div_ceil(stride.unsigned_abs()) as usize;
    Span {
        start: if len == 0 { 0 } else { begin as usize },
        step: stride as isize,
        len,
    }
}

//! STRIDED_SLICE without masks, new axes, backward strides or computed bounds.
//!
//! The shapes are known, so the slice comes down to a first element, a stride and a length for each axis. A reshape at
//! the end adds and drops the axes of size 1.

use super::reverse_axis;
use crate::conform::restrict::indexing::{MOST_RUNS, pick};
use crate::conform::restrict::{joined, part, shaped_as, sizes};
use crate::ir::{Op, Value};
use crate::ops::{Builder, Site, Step, slice_steps};
use crate::schema::Code;
use anyhow::{Context, Result, ensure};

const BEGIN: usize = 1;
const STRIDES: usize = 3;

/// The elements that a strided slice takes along one axis.
struct Run {
    first: i64,
    stride: i64,
    len: i64,
}

impl Run {
    fn place(&self, step: i64) -> i64 {
        self.first + step * self.stride
    }

    fn lowest(&self) -> i64 {
        self.first.min(self.place(self.len - 1))
    }

    fn highest(&self) -> i64 {
        self.first.max(self.place(self.len - 1))
    }
}

fn steps(b: &Builder, op: &Op) -> Result<Vec<Step>> {
    slice_steps(&Site::of(b, op))?.context("the rank is unknown")
}

/// One for each axis of the operand.
fn runs(b: &Builder, op: &Op) -> Result<Vec<Run>> {
    let steps = steps(b, op)?;
    let shape = sizes(b, op.inputs[0])?;
    let mut result_sizes = sizes(b, op.output())?.into_iter();
    let begins = b.known_ints(op.inputs[BEGIN], "the starts")?;
    let strides = b.known_ints(op.inputs[STRIDES], "the strides")?;

    let mut runs = Vec::new();
    for step in steps {
        match step {
            Step::NewAxis => {
                result_sizes.next();
            }
            Step::Index { axis, entry } => runs.push(Run {
                first: from_front(begins[entry], shape[axis]),
                stride: 1,
                len: 1,
            }),
            Step::Range {
                axis,
                begin,
                stride,
                ..
            } => {
                let begin = begin.map(|entry| begins[entry]);
                let stride = stride.map_or(1, |entry| strides[entry]);
                let len = result_sizes.next().context("the result has too few axes")?;
                runs.push(range_run(shape[axis], begin, stride, len));
            }
        }
    }
    Ok(runs)
}

/// The `len` elements that a range takes from an axis of `size`.
fn range_run(size: i64, begin: Option<i64>, stride: i64, len: i64) -> Run {
    let last = (size - 1).max(0);
    let first = match begin {
        Some(begin) => from_front(begin, size).clamp(0, last),
        None if stride > 0 => 0,
        None => last,
    };
    let stride = if len == 1 { 1 } else { stride };
    Run { first, stride, len }
}

fn from_front(place: i64, size: i64) -> i64 {
    if place < 0 { place + size } else { place }
}

/// A slice that goes forward along every axis, followed by the reversals.
pub fn in_plain_form(b: &mut Builder, op: &Op) -> Result<Value> {
    let runs = runs(b, op)?;
    let mut x = slice_forward(b, op.inputs[0], &runs)?;
    for (axis, run) in runs.iter().enumerate() {
        if run.stride < 0 {
            x = reverse_axis(b, x, axis as i64)?;
        }
    }
    shaped_as(b, x, op.output())
}

/// A SLICE, unless some run skips elements.
fn slice_forward(b: &mut Builder, x: Value, runs: &[Run]) -> Result<Value> {
    let begins: Vec<_> = runs.iter().map(Run::lowest).collect();
    let strides: Vec<_> = runs.iter().map(|run| run.stride.abs()).collect();
    if strides.iter().any(|&stride| stride != 1) {
        let ends: Vec<_> = runs.iter().map(|run| run.highest() + 1).collect();
        let operands = [x, b.ints(&begins), b.ints(&ends), b.ints(&strides)];
        return b.apply(Code::StridedSlice, &operands);
    }

    let lens: Vec<_> = runs.iter().map(|run| run.len).collect();
    if sizes(b, x)? == lens {
        return Ok(x);
    }
    b.slice(x, &begins, &lens)
}

/// As a SLICE. The result's sizes are known, so only the starts matter.
pub fn from_computed_start(b: &mut Builder, op: &Op) -> Result<Value> {
    let steps = steps(b, op)?;
    let shape = sizes(b, op.inputs[0])?;
    let mut result_sizes = sizes(b, op.output())?.into_iter();
    let strides = b.known_ints(op.inputs[STRIDES], "the strides")?;
    ensure!(
        strides.iter().all(|&stride| stride == 1),
        "it skips elements"
    );

    let mut starts = Vec::new();
    let mut lens = Vec::new();
    for step in steps {
        let len = match step {
            Step::Index { .. } => 1,
            _ => result_sizes.next().unwrap_or(1),
        };
        let start = match step {
            Step::NewAxis => continue,
            Step::Index { axis, entry } => computed_start(b, op, entry, shape[axis], len)?,
            Step::Range {
                axis,
                begin: Some(entry),
                ..
            } if len < shape[axis] => computed_start(b, op, entry, shape[axis], len)?,
            Step::Range { .. } => b.ints(&[0]),
        };
        starts.push(start);
        lens.push(len);
    }

    let begin = joined(b, &starts, 0)?;
    let size = b.ints(&lens);
    let piece = b.apply(Code::Slice, &[op.inputs[0], begin, size])?;
    shaped_as(b, piece, op.output())
}

/// One entry of `begin`, counted from the front and moved to where `len` elements fit into an axis of `size`.
fn computed_start(b: &mut Builder, op: &Op, entry: usize, size: i64, len: i64) -> Result<Value> {
    let start = part(b, op.inputs[BEGIN], 0, entry as i64, 1)?;
    // Arithmetic in place of a SELECT, which some platforms lack for int32.
    let minus_one_if_negative = b.clamp(start, -1, 0)?;
    let offset = b.mul(minus_one_if_negative, size)?;
    let from_front = b.sub(start, offset)?;
    b.clamp(from_front, 0, size - len)
}

/// As slices and concatenations, one axis after another.
pub fn by_picking(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    for (axis, run) in runs(b, op)?.into_iter().enumerate() {
        if run.stride == 1 {
            x = part(b, x, axis, run.first, run.len)?;
            continue;
        }
        ensure!(run.len <= MOST_RUNS as i64, "it takes too many pieces");
        let places: Vec<_> = (0..run.len).map(|step| run.place(step)).collect();
        x = pick(b, x, axis, &places)?;
    }
    shaped_as(b, x, op.output())
}

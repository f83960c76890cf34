//! Unpooling, which TensorFlow spells as the gradient of a pool.
//!
//! There is a value for each window of the pool. It is handed to some of the window's taps, and each pixel of the result is
//! the sum of the taps that lie on it.

use super::NodeWindow;
use crate::compose::windows::{Sliding, TAP_AXIS, Windows};
use crate::legalize::lower::layout::{Layout, image_extents_in};
use crate::legalize::lower::prelude::*;

/// In three dimensions, TensorFlow takes every pixel that is this close to its window's maximum for a maximum.
const TIE_MARGIN: f64 = 1e-5;

/// Shares each value equally among the pixels of its window.
pub fn average<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, values] = n.inputs()?;
    let layout = Layout::<N>::of(n)?;
    let extents = image_extents_in(b, shape, layout)?;
    let values = layout.enter(b, values)?;

    let window = NodeWindow::from_attrs(n)?;
    let sliding = Sliding::undilated(window.spatial_strides(layout)?, layout.border(n)?);
    let windows = Windows::new(b, &extents, window.spatial_size(layout)?, sliding)?;

    let coverage = windows.coverage(b, b.dtype(values))?;
    let values = windows.per_window(b, values)?;
    let pixel_counts = b.reduce(Code::Sum, coverage, &[TAP_AXIS], true)?;
    let shares = b.div(values, pixel_counts)?;
    let taps = b.mul(shares, coverage)?;

    let y = windows.accumulate(b, taps)?;
    layout.leave(b, y)
}

pub fn max<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, maxima, values] = n.inputs()?;
    let window = NodeWindow::from_attrs(n)?;
    move_to_maxima::<N>(b, n, x, maxima, values, &window)
}

pub fn max_v2(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, maxima, values, size, strides] = n.inputs()?;
    let window = NodeWindow::from_operands(b, size, strides)?;
    move_to_maxima::<2>(b, n, x, maxima, values, &window)
}

/// Moves each value to where its window of `x` has its maximum.
fn move_to_maxima<const N: usize>(
    b: &mut Builder,
    n: &Node,
    x: Value,
    maxima: Value,
    values: Value,
    window: &NodeWindow,
) -> Result<Value> {
    let layout = Layout::<N>::of(n)?;
    let x = layout.enter(b, x)?;
    // Two dimensions do without the maxima, so a fault in them must not fail those.
    let maxima = layout.enter(b, maxima);
    let values = layout.enter(b, values)?;

    let sliding = Sliding::undilated(window.spatial_strides(layout)?, layout.border(n)?);
    let windows = Windows::over(b, x, window.spatial_size(layout)?, sliding)?;
    let taps = windows.read(b, x, f64::NEG_INFINITY)?;
    let values = windows.per_window(b, values)?;

    let is_chosen = if N == 2 {
        is_first_maximum(b, taps)?
    } else {
        let maxima = windows.per_window(b, maxima?)?;
        is_near_maximum(b, taps, maxima)?
    };
    let taps = b.select(is_chosen, values, 0)?;

    let y = windows.accumulate(b, taps)?;
    layout.leave(b, y)
}

fn is_first_maximum(b: &mut Builder, taps: Value) -> Result<Value> {
    let axis = b.int(TAP_AXIS);
    let tap_count = b.dim(taps, TAP_AXIS)?;
    let winners = b.emit(
        Code::ArgMax,
        &[taps, axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;
    let numbers = b.iota(tap_count)?;

    let winners = b.expand_dims(winners, TAP_AXIS)?;
    let numbers = b.expand_dims(numbers, 1)?;
    b.equal(winners, numbers)
}

fn is_near_maximum(b: &mut Builder, taps: Value, maxima: Value) -> Result<Value> {
    let differences = b.sub(taps, maxima)?;
    let distances = b.abs(differences)?;
    b.less(distances, TIE_MARGIN)
}

/// Moves each value to its flat position.
pub fn by_positions(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, values, positions] = n.inputs()?;
    let extents = b.dim_values(x)?;
    let mut positions = b.narrow_indices(positions)?;
    ensure!(extents.len() == 4, "the image must have four axes");

    if !n.flag("include_batch_in_index")? {
        let starts = image_starts(b, &extents)?;
        positions = b.add(positions, starts)?;
    }

    let values = b.flatten(values)?;
    let positions = b.flatten(positions)?;
    let count = b.product(&extents)?;
    let sums = b.apply(Code::UnsortedSegmentSum, &[values, positions, count])?;
    b.reshape_by(sums, &extents)
}

/// The flat position at which each image of a batch starts, shaped to broadcast.
fn image_starts(b: &mut Builder, extents: &[Value]) -> Result<Value> {
    let images = b.iota(extents[0])?;
    let image_size = b.product(&extents[1..])?;
    let starts = b.mul(images, image_size)?;
    b.reshape_to(starts, &[-1, 1, 1, 1])
}

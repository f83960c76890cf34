//! Unpooling, which TensorFlow spells as the gradient of a pool.

use super::window_steps;
use crate::legalize::lower::layout::Layout;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::{Windows, extents_in};

/// In three dimensions, TensorFlow takes every pixel that is this close to its window's maximum for a maximum.
const TIE_MARGIN: f64 = 1e-5;

/// Shares each value equally among the pixels of its window.
pub fn average<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([shape, values], layout) = (n.inputs()?, Layout::<N>::of(n)?);
    let (extents, values) = (extents_in(b, shape, N + 2)?, layout.enter(b, values)?);
    let extents: Vec<_> = layout
        .order()
        .into_iter()
        .map(|axis| extents[axis])
        .collect();
    let (size, sliding) = window_steps(n, layout, [n.attr("ksize")?, n.attr("strides")?])?;
    let windows = Windows::new(b, &extents, size, sliding)?;
    let (coverage, values) = (
        windows.coverage(b, b.dtype(values))?,
        windows.per_window(b, values)?,
    );
    let counts = b.reduce(Code::Sum, coverage, &[2], true)?;
    let shares = b.div(values, counts)?;
    let taps = b.mul(shares, coverage)?;
    let y = windows.accumulate(b, taps)?;
    layout.leave(b, y)
}

/// Moves each value to where its window has its maximum.
pub fn max<const N: usize>(
    b: &mut Builder,
    n: &Node,
    operands: [Value; 3],
    window: [Vec<i64>; 2],
) -> Result<Value> {
    let layout = Layout::<N>::of(n)?;
    let [x, maxima, values] = operands.map(|operand| layout.enter(b, operand));
    let (x, (size, sliding)) = (x?, window_steps(n, layout, window)?);
    let windows = Windows::over(b, x, size, sliding)?;
    let (taps, values) = (
        windows.read(b, x, f64::NEG_INFINITY)?,
        windows.per_window(b, values?)?,
    );
    let is_chosen = if N == 2 {
        is_first_maximum(b, taps)?
    } else {
        let maxima = windows.per_window(b, maxima?)?;
        let differences = b.sub(taps, maxima)?;
        let distances = b.abs(differences)?;
        b.less(distances, TIE_MARGIN)?
    };
    let taps = b.select(is_chosen, values, 0)?;
    let y = windows.accumulate(b, taps)?;
    layout.leave(b, y)
}

fn is_first_maximum(b: &mut Builder, taps: Value) -> Result<Value> {
    let (axis, count) = (b.int(2), b.dim(taps, 2)?);
    let (winners, numbers) = (
        b.emit(
            Code::ArgMax,
            &[taps, axis],
            attrs![OUTPUT_TYPE = DType::I32],
        )?,
        b.iota(count)?,
    );
    let (winners, numbers) = (b.expand_dims(winners, 2)?, b.expand_dims(numbers, 1)?);
    b.equal(winners, numbers)
}

/// Moves each value to its flat position.
pub fn by_positions(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, values, positions] = n.inputs()?;
    let (extents, mut positions) = (b.dim_values(x)?, b.narrow_indices(positions)?);
    ensure!(extents.len() == 4, "the image must have four axes");
    if !n.flag("include_batch_in_index")? {
        let (images, volume) = (b.iota(extents[0])?, b.product(&extents[1..])?);
        let starts = b.mul(images, volume)?;
        let starts = b.reshape_to(starts, &[-1, 1, 1, 1])?;
        positions = b.add(positions, starts)?;
    }
    let operands = [
        b.flatten(values)?,
        b.flatten(positions)?,
        b.product(&extents)?,
    ];
    let sums = b.apply(Code::UnsortedSegmentSum, &operands)?;
    b.reshape_by(sums, &extents)
}

//! Ops that look at every window of an image.

use crate::legalize::lower::layout::Layout;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::{Sliding, Windows, filter_size};

fn sliding<const N: usize>(n: &Node, layout: Layout<N>) -> Result<Sliding<N>> {
    Ok(Sliding {
        strides: layout.steps(n, "strides")?,
        dilations: layout.steps(n, "rates")?,
        border: layout.border(n)?,
    })
}

pub fn extract<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let (x, layout) = (n.input()?, Layout::<N>::of(n)?);
    let windows = Windows::over(b, x, layout.steps(n, "ksizes")?, sliding(n, layout)?)?;
    let taps = windows.read(b, x, 0.0)?;
    let (count, channels) = (b.dim(taps, 2)?, b.dim(x, -1)?);
    let depth = b.mul(count, channels)?;
    windows.image(b, taps, depth)
}

/// Grayscale dilation: the greatest sum of a pixel and the filter's entry over it.
pub fn dilate(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, filter] = n.inputs()?;
    let (size, lowest) = (filter_size::<2>(b, filter)?, f64::from(f32::MIN));
    let windows = Windows::over(b, x, size, sliding(n, Layout::of(n)?)?)?;
    let (taps, channels) = (windows.read(b, x, lowest)?, b.dim(x, 3)?);
    let count = b.dim(taps, 2)?;
    let filter = b.reshape_by(filter, &[count, channels])?;
    let mut sums = b.add(taps, filter)?;
    if b.dtype(x).is_integer() {
        // The sums in the padding may have wrapped around.
        let is_inside = windows.coverage(b, DType::Bool)?;
        sums = b.select(is_inside, sums, lowest)?;
    }
    let greatest = b.reduce(Code::ReduceMax, sums, &[2], false)?;
    windows.image(b, greatest, channels)
}

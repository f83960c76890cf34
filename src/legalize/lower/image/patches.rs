//! Ops that look at every window of an image.

use crate::compose::windows::{Sliding, TAP_AXIS, Windows, filter_size, patches};
use crate::legalize::lower::layout::Layout;
use crate::legalize::lower::prelude::*;

pub fn extract<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let layout = Layout::<N>::of(n)?;
    let size = layout.steps(n, "ksizes")?;
    let sliding = Sliding::of(n, layout, "rates")?;

    patches(b, x, size, sliding)
}

/// Grayscale dilation: the greatest sum of a pixel and the filter's entry over it.
pub fn dilate(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, filter] = n.inputs()?;
    let size = filter_size::<2>(b, filter)?;
    let sliding = Sliding::of(n, Layout::of(n)?, "rates")?;
    let lowest = f64::from(f32::MIN);

    let windows = Windows::over(b, x, size, sliding)?;
    let taps = windows.read(b, x, lowest)?;
    let channels = b.dim(x, 3)?;
    let tap_count = b.dim(taps, TAP_AXIS)?;
    let filter = b.reshape_by(filter, &[tap_count, channels])?;

    let mut sums = b.add(taps, filter)?;
    if b.dtype(x).is_integer() {
        // The sums in the padding may have wrapped around.
        let is_inside = windows.coverage(b, DType::Bool)?;
        sums = b.select(is_inside, sums, lowest)?;
    }
    let greatest = b.reduce(Code::ReduceMax, sums, &[TAP_AXIS], false)?;
    windows.image(b, greatest, channels)
}

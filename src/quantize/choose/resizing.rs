//! The integer RESIZE_BILINEAR keeps the distance between output pixels with ten bits behind the point. What is lost there
//! adds up along each axis, so that its far edge shows the wrong part of the image, or what lies beyond it in memory.

use crate::ir::{Dim, Graph, Op};
use crate::schema::keys::{ALIGN_CORNERS, HALF_PIXEL_CENTERS};

/// The kernel's unit, in pixels of the input.
const UNIT: f64 = 1.0 / 1024.0;
/// In pixels of the input. Less than this is left to the measure of accuracy.
const MOST_DRIFT: f64 = 1.0 / 8.0;

/// Whether the kernel drifts little on both axes.
pub fn keeps_its_place(graph: &Graph, op: &Op) -> bool {
    let dims = |value| graph.ty(value).dims.as_deref();
    let (Some(&[_, height, width, _]), Some(&[_, new_height, new_width, _])) =
        (dims(op.inputs[0]), dims(op.output()))
    else {
        return false;
    };
    drifts_little(op, height, new_height) && drifts_little(op, width, new_width)
}

fn drifts_little(op: &Op, input: Dim, output: Dim) -> bool {
    let aligns_corners = op.attrs.get(ALIGN_CORNERS);
    match (input.value(), output.value()) {
        (Some(input), Some(output)) => drifts_little_between(op, input as f64, output as f64),
        // Rounding loses half a unit at most.
        (None, Some(output)) => output as f64 * UNIT / 2.0 <= MOST_DRIFT,
        _ => !aligns_corners && (0..=10).any(|power| input.times(Dim::known(1 << power)) == output),
    }
}

fn drifts_little_between(op: &Op, input: f64, output: f64) -> bool {
    let distance = if op.attrs.get(ALIGN_CORNERS) && output > 1.0 {
        (input - 1.0) / (output - 1.0)
    } else {
        input / output
    };
    let kept = (distance / UNIT).round() * UNIT;
    let offset = if op.attrs.get(HALF_PIXEL_CENTERS) {
        0.5
    } else {
        0.0
    };
    let last_position = (output - 1.0 + offset) * kept - offset;
    (kept - distance).abs() * output <= MOST_DRIFT && last_position < input
}

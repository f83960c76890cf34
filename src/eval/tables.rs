//! The int16 kernels that interpolate in a table. Where the function is steep, that errs far more than rounding does.
//!
//! The table samples the function at evenly spaced *knots* over the operand's whole range, and the kernel draws a
//! straight line between the two knots around each value. This does the same in float, so that the error shows.

use crate::ir::{Graph, Op, Value};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};

/// The table has one knot more than this.
const SEGMENTS: usize = 512;

/// How many of int16's values fall into each segment.
const STEPS_PER_SEGMENT: usize = (1 << i16::BITS) / SEGMENTS;

/// The real numbers that an int16 tensor can hold.
#[derive(Clone, Copy)]
struct Bounds {
    lowest: f32,
    highest: f32,
}

impl Bounds {
    /// `None` unless `value` is quantized to int16.
    fn of(graph: &Graph, value: Value) -> Option<Bounds> {
        if graph.dtype(value) != DType::I16 {
            return None;
        }
        let [lowest, highest] = graph.quantization(value)?.bounds(DType::I16);
        Some(Bounds { lowest, highest })
    }

    fn width(self) -> f32 {
        self.highest - self.lowest
    }
}

/// The result of `op`, or `None` unless it is such a kernel.
pub fn interpolated(graph: &Graph, op: &Op, operands: &[Option<Tensor>]) -> Option<Tensor> {
    let (&[input], &[output], [Some(x)]) = (&op.inputs[..], &op.outputs[..], operands) else {
        return None;
    };
    let input = Bounds::of(graph, input)?;
    let output = Bounds::of(graph, output)?;
    let function: &dyn Fn(f32) -> f32 = match op.code {
        Code::Exp => &libm::expf,
        Code::Log => &|x| {
            if x > 0.0 {
                libm::logf(x)
            } else {
                output.lowest
            }
        },
        Code::Rsqrt => &|x| {
            if x > 0.0 {
                x.sqrt().recip()
            } else {
                output.highest
            }
        },
        _ => return None,
    };

    let table = tabulate(function, input, output);
    let values = x.values::<f32>();
    let results = values.iter().map(|&x| look_up(&table, input, x));
    Some(Tensor::from_vec(x.shape(), results.collect()))
}

/// The table's entry for each knot.
fn tabulate(function: &dyn Fn(f32) -> f32, input: Bounds, output: Bounds) -> Vec<f32> {
    let at = |knot: f32| function(input.lowest + knot * input.width() / SEGMENTS as f32);

    let mut table = Vec::new();
    for index in 0..=SEGMENTS {
        let knot = index as f32;
        let mut entry = at(knot);
        // Each entry takes on half of the error in the middle of the segment that it starts.
        if index < SEGMENTS {
            let midpoint_error = (entry + at(knot + 1.0)) / 2.0 - at(knot + 0.5);
            entry -= midpoint_error / 2.0;
        }
        // Unlike `clamp`, this turns the NaN that an overflow leaves into the highest value.
        table.push(entry.min(output.highest).max(output.lowest));
    }
    table
}

fn look_up(table: &[f32], input: Bounds, x: f32) -> f32 {
    let steps = ((x - input.lowest) / input.width() * f32::from(u16::MAX)).round();
    let position = steps / STEPS_PER_SEGMENT as f32;
    let knot = (position as usize).min(SEGMENTS - 1);
    table[knot] + (table[knot + 1] - table[knot]) * (position - knot as f32)
}

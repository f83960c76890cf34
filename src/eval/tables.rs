//! The int16 kernels that interpolate in a table. Where the function is steep, that errs far more than rounding does.

use crate::ir::{Graph, Op};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};

/// The table's segments divide the operand's whole range evenly.
const SEGMENTS: usize = 512;

/// `None` unless `op` is such a kernel.
pub fn interpolated(graph: &Graph, op: &Op, operands: &[Option<Tensor>]) -> Option<Tensor> {
    let (&[input], &[output], [Some(x)]) = (&op.inputs[..], &op.outputs[..], operands) else {
        return None;
    };
    let bounds = |value| {
        let stored = graph
            .quantization(value)
            .filter(|_| graph.dtype(value) == DType::I16)?;
        Some(stored.bounds(DType::I16))
    };
    let ([first, last], [lowest, highest]) = (bounds(input)?, bounds(output)?);
    let function: &dyn Fn(f32) -> f32 = match op.code {
        Code::Exp => &libm::expf,
        Code::Log => &|x| if x > 0.0 { libm::logf(x) } else { lowest },
        Code::Rsqrt => &|x| if x > 0.0 { x.sqrt().recip() } else { highest },
        _ => return None,
    };
    let at = |knot: f32| function(first + knot * (last - first) / SEGMENTS as f32);
    // Each entry takes on half of the error in the middle of its segment.
    let entry = |knot: f32| {
        let sag = if knot < SEGMENTS as f32 {
            (at(knot) + at(knot + 1.0)) / 2.0 - at(knot + 0.5)
        } else {
            0.0
        };
        (at(knot) - sag / 2.0).min(highest).max(lowest)
    };
    let table: Vec<_> = (0..=SEGMENTS).map(|knot| entry(knot as f32)).collect();
    let look_up = |&x: &f32| {
        let place = ((x - first) / (last - first) * f32::from(u16::MAX)).round()
            / (65536 / SEGMENTS) as f32;
        let knot = (place as usize).min(SEGMENTS - 1);
        table[knot] + (table[knot + 1] - table[knot]) * (place - knot as f32)
    };
    Some(Tensor::from_vec(
        x.shape(),
        x.values::<f32>().iter().map(look_up).collect(),
    ))
}

//! TensorFlow's Dequantize, as arithmetic: its ranges are tensors, and need not have an exact zero point.

use crate::legalize::lower::prelude::*;

pub fn dequantize(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, min, max] = n.inputs()?;
    let (dtype, axis, narrow_range) = (b.dtype(x), n.attr_or("axis", -1)?, n.flag("narrow_range")?);
    ensure!(
        dtype.is_integer(),
        "it needs quantized integers, not {dtype}"
    );
    let steps = (8.0 * dtype.size() as f64).exp2() - 1.0;
    let lowest = if dtype.is_unsigned() {
        0.0
    } else {
        -(steps + 1.0) / 2.0
    };
    let (min, max) = (along_axis(b, min, x, axis)?, along_axis(b, max, x, axis)?);
    let levels = b.cast(x, DType::F32)?;
    let values = match n.text_or("mode", "MIN_COMBINED")?.as_str() {
        "SCALED" => {
            let mut scale = b.div(max, lowest + steps)?;
            if lowest < 0.0 {
                let negative_scale = b.div(min, lowest + f64::from(narrow_range))?;
                scale = b.maximum(scale, negative_scale)?;
            }
            b.mul(levels, scale)?
        }
        mode @ ("MIN_COMBINED" | "MIN_FIRST") => {
            let span = b.sub(max, min)?;
            let scale = b.div(span, steps)?;
            let start = if mode == "MIN_FIRST" {
                nearest_multiple(b, min, scale)?
            } else {
                min
            };
            let (scaled, bias) = (b.mul(levels, scale)?, b.mul(scale, -lowest)?);
            let offset = b.add(start, bias)?;
            b.add(scaled, offset)?
        }
        other => bail!("there is no mode {other}"),
    };
    b.cast(values, n.attr_or("dtype", DType::F32)?)
}

/// Shapes a bound to broadcast along `axis` of `x`. An axis of -1 means one bound for the whole tensor.
fn along_axis(b: &mut Builder, bound: Value, x: Value, axis: i64) -> Result<Value> {
    if axis == -1 {
        return b.reshape_to(bound, &[]);
    }
    let rank = b.rank(x)?;
    let mut sizes = vec![1; rank - axis_index(axis, rank)?];
    sizes[0] = -1;
    b.reshape_to(bound, &sizes)
}

/// Halves round away from zero. A step of zero leaves `x` as it is.
fn nearest_multiple(b: &mut Builder, x: Value, step: Value) -> Result<Value> {
    let quotient = b.div(x, step)?;
    let (size, sign) = (b.abs(quotient)?, b.sign(quotient)?);
    let raised = b.add(size, 0.5)?;
    let (count, signed_step) = (b.floor(raised)?, b.mul(sign, step)?);
    let (no_step, multiple) = (b.equal(step, 0.0)?, b.mul(count, signed_step)?);
    b.select(no_step, x, multiple)
}

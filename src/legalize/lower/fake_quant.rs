//! The ops with which a model is trained for quantization.

use super::prelude::*;
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};
use crate::ops::Grid;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        structural("FakeQuantWithMinMaxArgs", |s, n| {
            let [x] = s.tensors(n.items()?)?;
            let [min, max] = [n.attr_or("min", -6.0f32)?, n.attr_or("max", 6.0)?]
                .map(|bound| s.b.constant(Tensor::scalar(bound)));
            trained(s, |b| fake_quant(b, n, [x, min, max]))
        }),
        structural(
            "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
            |s, n| {
                let operands = s.tensors(n.items()?)?;
                trained(s, |b| fake_quant(b, n, operands))
            },
        ),
        structural("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", |s, n| {
            let operands = s.tensors(n.items()?)?;
            trained(s, |b| {
                round_trip(
                    b,
                    n,
                    operands,
                    n.attr_or("num_bits", 8)?,
                    n.flag("range_given")?,
                )
            })
        }),
        structural("QuantizeAndDequantizeV3", |s, n| {
            let [x, min, max, bits] = s.tensors(n.items()?)?;
            trained(s, |b| {
                round_trip(
                    b,
                    n,
                    [x, min, max],
                    b.known_int(bits, "num_bits")?,
                    n.attr_or("range_given", true)?,
                )
            })
        }),
    ]
}

/// Weights fold to the floats that training saw. The quantizer finds their grid again, once it is told to look.
fn trained(s: &mut Scope, lower: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Vec<Item>> {
    s.cx.module.is_quantization_aware = true;
    Ok(vec![Item::Tensor(lower(&mut s.b)?)])
}

fn fake_quant(b: &mut Builder, n: &Node, [x, min, max]: [Value; 3]) -> Result<Value> {
    let (bits, is_narrow) = (n.attr_or("num_bits", 8)?, n.flag("narrow_range")?);
    let known = |bound| {
        b.as_constant(bound)
            .filter(|bound| bound.dtype().is_float())
            .map(|bound| bound.values::<f32>().into_owned())
    };
    if let (Some(&[min]), Some(&[max])) = (known(min).as_deref(), known(max).as_deref()) {
        return on_grid(b, x, Grid::new(min, max, bits, is_narrow)?, bits, is_narrow);
    }
    ensure!(
        (2..=16).contains(&bits),
        "num_bits must be from 2 to 16, not {bits}"
    );
    let (first, last) = (i64::from(is_narrow), (1 << bits) - 1);
    let span = b.sub(max, min)?;
    let step = b.div(span, last - first)?;
    let is_empty = b.equal(step, 0.0)?;
    let divisor = b.select(is_empty, 1.0, step)?;
    let offset = b.div(min, divisor)?;
    let zero = b.sub(first as f64 + 0.5, offset)?;
    let zero = b.floor(zero)?;
    let zero = b.clamp(zero, first, last)?;
    let (lowest, highest) = (b.sub(first, zero)?, b.sub(last, zero)?);
    snap(b, x, [step, divisor], [lowest, highest], false)
}

/// One op where the quantizer can use it as a trained range, and arithmetic otherwise.
fn on_grid(b: &mut Builder, x: Value, grid: Grid, bits: i64, is_narrow: bool) -> Result<Value> {
    let [min, max] = grid.bounds();
    if grid.step == 0.0 {
        return b.fill_like(x, 0.0);
    }
    if b.dtype(x) == DType::F32 && (bits == 8 || !is_narrow) {
        return b.emit(
            Code::FakeQuant,
            &[x],
            attrs![
                MIN = min,
                MAX = max,
                NUM_BITS = bits,
                NARROW_RANGE = is_narrow
            ],
        );
    }
    let [step, lowest, highest] = [grid.step.into(), grid.ends[0] as f64, grid.ends[1] as f64]
        .map(|number| b.scalar_like(x, number));
    snap(b, x, [step, step], [lowest, highest], false)
}

/// Rounds `x` to a whole number of steps within `ends`. `divisor` is `step` wherever that is not zero.
fn snap(
    b: &mut Builder,
    x: Value,
    [step, divisor]: [Value; 2],
    ends: [Value; 2],
    ties_to_even: bool,
) -> Result<Value> {
    let steps = b.div(x, divisor)?;
    let steps = b.clamp(steps, ends[0], ends[1])?;
    let whole = if ties_to_even {
        b.round(steps)?
    } else {
        b.add(steps, 0.5).and_then(|shifted| b.floor(shifted))?
    };
    b.mul(whole, step)
}

/// A grid around zero, with the step that makes the wider side of the range just fit.
fn round_trip(
    b: &mut Builder,
    n: &Node,
    [x, mut min, mut max]: [Value; 3],
    bits: i64,
    is_range_given: bool,
) -> Result<Value> {
    let (is_signed, is_narrow, axis) = (
        n.attr_or("signed_input", true)?,
        n.flag("narrow_range")?,
        n.attr_or("axis", -1)?,
    );
    ensure!(
        (2..=24).contains(&bits),
        "num_bits must be from 2 to 24, not {bits}"
    );
    let ends = if is_signed {
        [
            i64::from(is_narrow) - (1 << (bits - 1)),
            (1 << (bits - 1)) - 1,
        ]
    } else {
        [0, (1 << bits) - 1]
    };
    if !is_range_given || axis != -1 {
        let rank = b.rank(x)? as i64;
        let others: Vec<_> = (0..rank).filter(|&other| other != axis).collect();
        let per_channel: Vec<_> = (0..rank)
            .map(|other| if other == axis { -1 } else { 1 })
            .collect();
        for (bound, code) in [(&mut min, Code::ReduceMin), (&mut max, Code::ReduceMax)] {
            *bound = if is_range_given {
                b.reshape_to(*bound, &per_channel)?
            } else {
                b.reduce(code, x, &others, true)?
            };
        }
    }
    let above = b.div(max, ends[1])?;
    let below = if is_signed {
        b.div(min, ends[0])?
    } else {
        above
    };
    let step = b.maximum(above, below)?;
    let ties_to_even = n.text_or("round_mode", "HALF_TO_EVEN")? == "HALF_TO_EVEN";
    if let Some(step) = b
        .uniform_value(step)
        .filter(|&step| step > 0.0 && bits == 8 && b.as_constant(x).is_none())
    {
        return on_grid(
            b,
            x,
            Grid {
                step: step as f32,
                ends,
            },
            bits,
            is_signed && is_narrow,
        );
    }
    let (divisor, ends) = (
        b.maximum(step, f64::from(f32::MIN_POSITIVE))?,
        ends.map(|end| b.scalar_like(x, end as f64)),
    );
    snap(b, x, [step, divisor], ends, ties_to_even)
}

//! The ops with which a model is trained for quantization.
//!
//! Each rounds its input to a grid of evenly spaced values. A single grid that is known at conversion becomes FAKE_QUANT
//! where it can, which the quantizer takes as a trained range. Any other is computed and applied by arithmetic.

use super::prelude::*;
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};
use crate::ops::Grid;

/// The `axis` of an op that has one range for the whole tensor.
const PER_TENSOR: i64 = -1;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        structural("FakeQuantWithMinMaxArgs", fake_quant_with_args),
        structural(
            "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
            fake_quant_with_vars,
        ),
        structural(
            "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
            quantize_and_dequantize_v2,
        ),
        structural("QuantizeAndDequantizeV3", quantize_and_dequantize_v3),
    ]
}

/// Scalars, or an element per channel.
#[derive(Clone, Copy)]
struct Range {
    min: Value,
    max: Value,
}

fn fake_quant_with_args(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [x] = s.tensors(n.items()?)?;
    let min = n.attr_or("min", -6f32)?;
    let max = n.attr_or("max", 6f32)?;
    let range = Range {
        min: s.b.constant(Tensor::scalar(min)),
        max: s.b.constant(Tensor::scalar(max)),
    };
    trained(s, |b| fake_quant(b, n, x, range))
}

fn fake_quant_with_vars(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [x, min, max] = s.tensors(n.items()?)?;
    trained(s, |b| fake_quant(b, n, x, Range { min, max }))
}

fn quantize_and_dequantize_v2(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [x, min, max] = s.tensors(n.items()?)?;
    trained(s, |b| {
        let bits = n.attr_or("num_bits", 8)?;
        let given = n.flag("range_given")?.then_some(Range { min, max });
        quantize_and_dequantize(b, n, x, given, bits)
    })
}

fn quantize_and_dequantize_v3(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [x, min, max, bits] = s.tensors(n.items()?)?;
    trained(s, |b| {
        let bits = b.known_int(bits, "num_bits")?;
        let given = n
            .attr_or("range_given", true)?
            .then_some(Range { min, max });
        quantize_and_dequantize(b, n, x, given, bits)
    })
}

/// Weights fold to the floats that training saw. The quantizer finds their grid again, once it is told to look.
fn trained(s: &mut Scope, lower: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Vec<Item>> {
    s.cx.module.is_quantization_aware = true;
    Ok(vec![Item::Tensor(lower(&mut s.b)?)])
}

/// A grid that spans the range, shifted so that zero lies on it.
fn fake_quant(b: &mut Builder, n: &Node, x: Value, range: Range) -> Result<Value> {
    let bits = n.attr_or("num_bits", 8)?;
    let is_narrow = n.flag("narrow_range")?;
    if let Some(min) = known_float(b, range.min)
        && let Some(max) = known_float(b, range.max)
    {
        let grid = Grid::new(min, max, bits, is_narrow)?;
        return round_to_known_grid(b, x, grid, bits, is_narrow);
    }
    ensure!(
        (2..=16).contains(&bits),
        "num_bits must be from 2 to 16, not {bits}"
    );

    let grid = ComputedGrid::spanning(b, range, bits, is_narrow)?;
    grid.round(b, x, Ties::Up)
}

/// The value of a constant that holds one float.
fn known_float(b: &Builder, value: Value) -> Option<f32> {
    let constant = b.as_constant(value)?;
    if !constant.dtype().is_float() {
        return None;
    }
    match constant.values::<f32>()[..] {
        [only] => Some(only),
        _ => None,
    }
}

/// A grid around zero, with the step that makes the wider side of the range just fit.
fn quantize_and_dequantize(
    b: &mut Builder,
    n: &Node,
    x: Value,
    given_range: Option<Range>,
    bits: i64,
) -> Result<Value> {
    let is_signed = n.attr_or("signed_input", true)?;
    let is_narrow = n.flag("narrow_range")?;
    let axis = n.attr_or("axis", PER_TENSOR)?;
    ensure!(
        (2..=24).contains(&bits),
        "num_bits must be from 2 to 24, not {bits}"
    );

    let [lowest, highest] = integer_range(bits, is_signed, is_narrow);
    let range = match given_range {
        None => measured_range(b, x, axis)?,
        Some(range) if axis == PER_TENSOR => range,
        Some(range) => along_axis(b, range, x, axis)?,
    };
    let step_above = b.div(range.max, highest)?;
    let step_below = if is_signed {
        b.div(range.min, lowest)?
    } else {
        step_above
    };
    let step = b.maximum(step_above, step_below)?;
    let ties = match n.text_or("round_mode", "HALF_TO_EVEN")?.as_str() {
        "HALF_TO_EVEN" => Ties::ToEven,
        _ => Ties::Up,
    };

    if let Some(step) = b.uniform_value(step)
        && step > 0.0
        && bits == 8
        && b.as_constant(x).is_none()
    {
        let grid = Grid {
            step: step as f32,
            ends: [lowest, highest],
        };
        return round_to_known_grid(b, x, grid, bits, is_signed && is_narrow);
    }

    let grid = ComputedGrid {
        step,
        divisor: b.maximum(step, f64::from(f32::MIN_POSITIVE))?,
        lowest: b.scalar_like(x, lowest as f64),
        highest: b.scalar_like(x, highest as f64),
    };
    grid.round(b, x, ties)
}

/// The lowest and the highest integer. A narrow range leaves out the lowest of the signed ones.
fn integer_range(bits: i64, is_signed: bool, is_narrow: bool) -> [i64; 2] {
    if !is_signed {
        return [0, (1 << bits) - 1];
    }
    let half = 1 << (bits - 1);
    [i64::from(is_narrow) - half, half - 1]
}

/// The extremes of `x` for each index along `axis`.
fn measured_range(b: &mut Builder, x: Value, axis: i64) -> Result<Range> {
    let rank = b.rank(x)? as i64;
    let other_axes: Vec<_> = (0..rank).filter(|&other| other != axis).collect();
    Ok(Range {
        min: b.reduce(Code::ReduceMin, x, &other_axes, true)?,
        max: b.reduce(Code::ReduceMax, x, &other_axes, true)?,
    })
}

/// Shapes a range so that it runs along `axis` of `x`.
fn along_axis(b: &mut Builder, range: Range, x: Value, axis: i64) -> Result<Range> {
    let rank = b.rank(x)? as i64;
    let shape: Vec<_> = (0..rank)
        .map(|other| if other == axis { -1 } else { 1 })
        .collect();
    Ok(Range {
        min: b.reshape_to(range.min, &shape)?,
        max: b.reshape_to(range.max, &shape)?,
    })
}

/// One op where the quantizer can use it as a trained range, and arithmetic otherwise.
fn round_to_known_grid(
    b: &mut Builder,
    x: Value,
    grid: Grid,
    bits: i64,
    is_narrow: bool,
) -> Result<Value> {
    if grid.step == 0.0 {
        return b.fill_like(x, 0.0);
    }
    if b.dtype(x) == DType::F32 && (bits == 8 || !is_narrow) {
        let [min, max] = grid.bounds();
        let options = attrs![
            MIN = min,
            MAX = max,
            NUM_BITS = bits,
            NARROW_RANGE = is_narrow
        ];
        return b.emit(Code::FakeQuant, &[x], options);
    }

    let step = b.scalar_like(x, grid.step.into());
    let [lowest, highest] = grid.ends;
    let grid = ComputedGrid {
        step,
        divisor: step,
        lowest: b.scalar_like(x, lowest as f64),
        highest: b.scalar_like(x, highest as f64),
    };
    grid.round(b, x, Ties::Up)
}

/// Where a value goes that is halfway between two of a grid's.
#[derive(Clone, Copy)]
enum Ties {
    Up,
    ToEven,
}

/// A [`Grid`] whose numbers are values of the graph.
struct ComputedGrid {
    step: Value,
    /// Equals `step` wherever that is not zero, and is never zero itself.
    divisor: Value,
    /// The ends, in steps.
    lowest: Value,
    highest: Value,
}

impl ComputedGrid {
    /// What [`Grid::new`] computes, as ops.
    fn spanning(b: &mut Builder, range: Range, bits: i64, is_narrow: bool) -> Result<ComputedGrid> {
        let first = i64::from(is_narrow);
        let last = (1 << bits) - 1;
        let span = b.sub(range.max, range.min)?;
        let step = b.div(span, last - first)?;
        let is_empty = b.equal(step, 0.0)?;
        let divisor = b.select(is_empty, 1.0, step)?;

        let min_in_steps = b.div(range.min, divisor)?;
        let zero_point = b.sub(first as f64 + 0.5, min_in_steps)?;
        let zero_point = b.floor(zero_point)?;
        let zero_point = b.clamp(zero_point, first, last)?;
        Ok(ComputedGrid {
            step,
            divisor,
            lowest: b.sub(first, zero_point)?,
            highest: b.sub(last, zero_point)?,
        })
    }

    fn round(&self, b: &mut Builder, x: Value, ties: Ties) -> Result<Value> {
        let steps = b.div(x, self.divisor)?;
        let steps = b.clamp(steps, self.lowest, self.highest)?;
        let whole_steps = match ties {
            Ties::ToEven => b.round(steps)?,
            Ties::Up => {
                let shifted = b.add(steps, 0.5)?;
                b.floor(shifted)?
            }
        };
        b.mul(whole_steps, self.step)
    }
}

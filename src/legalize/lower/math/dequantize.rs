//! TensorFlow's Dequantize, as arithmetic.
//!
//! TFLite's DEQUANTIZE does not serve: here the range is a pair of tensors, and need not have an
//! exact zero point.

use crate::legalize::lower::prelude::*;

/// The `axis` that stands for one range for the whole tensor.
const PER_TENSOR: i64 = -1;

pub fn dequantize(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, min, max] = n.inputs()?;
    let dtype = b.dtype(x);
    let axis = n.attr_or("axis", PER_TENSOR)?;
    let narrow_range = n.flag("narrow_range")?;
    ensure!(
        dtype.is_integer(),
        "it needs quantized integers, not {dtype}"
    );

    let min = along_axis(b, min, x, axis)?;
    let max = along_axis(b, max, x, axis)?;
    let range = Range::new(dtype, min, max);

    let levels = levels_as_floats(b, x, n)?;
    let values = match n.text_or("mode", "MIN_COMBINED")?.as_str() {
        "SCALED" => range.symmetric(b, levels, narrow_range)?,
        "MIN_COMBINED" => range.affine(b, levels, Start::AtMin)?,
        "MIN_FIRST" => range.affine(b, levels, Start::AtNearestStep)?,
        other => bail!("there is no mode {other}"),
    };
    b.cast(values, n.attr_or("dtype", DType::F32)?)
}

/// The real numbers from `min` to `max`, and the integers that stand for them.
struct Range {
    min: Value,
    max: Value,
    lowest_level: f64,
    /// From the lowest level to the highest.
    steps: f64,
}

/// What the lowest level stands for.
enum Start {
    AtMin,
    /// The multiple of the scale that is nearest to `min`.
    AtNearestStep,
}

impl Range {
    fn new(dtype: DType, min: Value, max: Value) -> Range {
        let level_count = (8.0 * dtype.size() as f64).exp2();
        let lowest_level = if dtype.is_unsigned() {
            0.0
        } else {
            -level_count / 2.0
        };
        Range {
            min,
            max,
            lowest_level,
            steps: level_count - 1.0,
        }
    }

    /// Zero stands for zero, and the scale is the least that covers both ends.
    fn symmetric(&self, b: &mut Builder, levels: Value, narrow_range: bool) -> Result<Value> {
        let highest_level = self.lowest_level + self.steps;
        let mut scale = b.div(self.max, highest_level)?;
        if self.lowest_level < 0.0 {
            let lowest_used = self.lowest_level + f64::from(narrow_range);
            let scale_for_min = b.div(self.min, lowest_used)?;
            scale = b.maximum(scale, scale_for_min)?;
        }
        b.mul(levels, scale)
    }

    /// `start + (levels - lowest_level) * scale`, as one product and one sum over `levels`.
    fn affine(&self, b: &mut Builder, levels: Value, start: Start) -> Result<Value> {
        let span = b.sub(self.max, self.min)?;
        let scale = b.div(span, self.steps)?;
        let start = match start {
            Start::AtMin => self.min,
            Start::AtNearestStep => nearest_multiple(b, self.min, scale)?,
        };

        let scaled = b.mul(levels, scale)?;
        let bias = b.mul(scale, -self.lowest_level)?;
        let offset = b.add(start, bias)?;
        b.add(scaled, offset)
    }
}

/// Shapes a bound to broadcast along `axis` of `x`.
fn along_axis(b: &mut Builder, bound: Value, x: Value, axis: i64) -> Result<Value> {
    if axis == PER_TENSOR {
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
    let magnitude = b.abs(quotient)?;
    let sign = b.sign(quotient)?;
    let raised = b.add(magnitude, 0.5)?;
    let count = b.floor(raised)?;

    let signed_step = b.mul(sign, step)?;
    let step_is_zero = b.equal(step, 0.0)?;
    let multiple = b.mul(count, signed_step)?;
    b.select(step_is_zero, x, multiple)
}

/// An offset need not be a whole number of steps, and weights that were folded with it would lie on no grid that a file can
/// store. So there they stay bytes, behind a DEQUANTIZE that folding leaves alone.
fn levels_as_floats(b: &mut Builder, x: Value, n: &Node) -> Result<Value> {
    const LEAST_ELEMENTS: usize = 1024;
    let is_bytes = |tensor: &&Tensor| {
        matches!(tensor.dtype(), DType::I8 | DType::U8) && tensor.len() >= LEAST_ELEMENTS
    };
    let has_any_offset = n.text_or("mode", "MIN_COMBINED")? == "MIN_COMBINED";
    let Some(weights) = b
        .as_constant(x)
        .filter(is_bytes)
        .filter(|_| has_any_offset)
        .cloned()
    else {
        return b.cast(x, DType::F32);
    };
    let stored = b.constant(weights);
    b.set_quantization(
        stored,
        crate::tensor::Quantization::per_tensor(1.0, 0).into(),
    );
    let ty = b.ty(x).with_dtype(DType::F32);
    Ok(b.emit_declared(Code::Dequantize, &[stored], attrs![], vec![ty])?[0])
}

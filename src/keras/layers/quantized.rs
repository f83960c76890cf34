//! A layer's kernel, which `model.quantize` may have stored as integers.
//!
//! The scales follow the layer's other weights. int8 has one for each output, which divides the result. int4 packs two
//! weights into a byte, the first in the lower half. It has either such scales, or a factor and a zero point for each group.
//! Keras also rounds such a layer's input; here that stays a float.

use crate::keras::prelude::*;

pub enum Use {
    /// `shape` is the kernel's, which a packed one has lost.
    Product {
        shape: Option<Vec<i64>>,
    },
    Table {
        width: i64,
    },
}

pub struct Kernel {
    /// Floats, but for an int8 table.
    pub weights: Value,
    divisors: Option<Value>,
}

impl Kernel {
    pub fn is_packed(call: &Call) -> bool {
        call.layer.quantization_mode.as_deref() == Some("int4")
    }

    pub fn of(b: &mut Builder, call: &Call, name: &str, usage: Use) -> Result<Kernel> {
        let stored = call
            .stored_weight(name)
            .with_context(|| format!("the file lacks its {name}"))?;
        let mode = call.layer.quantization_mode.as_deref();
        if mode.is_none() && stored.dtype().is_float() {
            return Ok(Kernel {
                weights: call.weight(b, name)?,
                divisors: None,
            });
        }
        let dtype = call.float_dtype();
        let further = call.further_weights(name);
        let has_numbers = further.iter().all(|own| own.dtype().size() > 0);
        ensure!(
            has_numbers && stored.dtype().size() > 0,
            "its weights are no numbers"
        );

        let codes = match (mode, &usage) {
            (None | Some("int8"), _) if stored.dtype() == DType::I8 && further.len() == 1 => {
                stored.clone()
            }
            (Some("int4"), Use::Product { shape: Some(shape) }) => {
                unpacked_kernel(stored, shape, further.first().copied())?
            }
            (Some("int4"), Use::Table { width }) => unpacked(stored, *width as usize)?,
            _ => unsupported!(
                "tf2lite does not read its quantized form\nsave the model before model.quantize, and pass --quantize"
            ),
        };
        let codes = b.constant(codes);
        let scales = b.constant(
            further
                .first()
                .context("the file lacks its scales")?
                .cast(dtype),
        );

        let (weights, divisors) = match (&further[..], &usage) {
            (&[_, zeros, groups], _) => {
                let axis = i64::from(matches!(usage, Use::Table { .. }));
                (by_groups(b, codes, scales, zeros, groups, axis)?, None)
            }
            ([_], Use::Table { .. }) => (codes, Some(b.reshape_to(scales, &[-1, 1])?)),
            ([_], Use::Product { shape: None }) => (b.cast(codes, dtype)?, Some(scales)),
            ([_], Use::Product { .. }) => {
                let steps = b.cast(codes, dtype)?;
                (b.div(steps, scales)?, None)
            }
            _ => bail!("it has {} scales and zero points", further.len()),
        };
        let weights = match usage {
            Use::Product { shape: Some(shape) } => b.reshape_to(weights, &shape)?,
            _ => weights,
        };
        Ok(Kernel { weights, divisors })
    }

    /// `y` is a product with the weights.
    pub fn unscaled(&self, b: &mut Builder, y: Value) -> Result<Value> {
        self.divisors.map_or(Ok(y), |divisors| b.div(y, divisors))
    }

    pub fn rows(&self, b: &mut Builder, call: &Call, ids: Value) -> Result<Value> {
        let rows = b.gather(self.weights, ids, 0)?;
        let Some(divisors) = self.divisors else {
            return Ok(rows);
        };
        let steps = b.cast(rows, call.float_dtype())?;
        let divisors = b.gather(divisors, ids, 0)?;
        b.div(steps, divisors)
    }
}

/// `groups` has the group of each place along `axis`.
fn by_groups(
    b: &mut Builder,
    codes: Value,
    scales: Value,
    zeros: &Tensor,
    groups: &Tensor,
    axis: i64,
) -> Result<Value> {
    let dtype = b.dtype(scales);
    let groups = b.constant(groups.cast(DType::I32));
    let zeros = b.constant(zeros.cast(dtype));
    let zeros = b.gather(zeros, groups, axis)?;
    let scales = b.gather(scales, groups, axis)?;
    let codes = b.cast(codes, dtype)?;
    let steps = b.sub(codes, zeros)?;
    b.mul(steps, scales)
}

/// The kernel as a matrix with a column for each scale. Older releases pack neighbouring rows, not columns.
fn unpacked_kernel(packed: &Tensor, shape: &[i64], scales: Option<&Tensor>) -> Result<Tensor> {
    let columns = scales
        .and_then(|scales| scales.shape().last().copied())
        .context("the file lacks its scales")?;
    let len = shape
        .iter()
        .fold(1, |len: usize, &size| len.saturating_mul(size as usize));
    let rows = len / columns.max(1);
    if packed.shape() == [rows, columns.div_ceil(2)] {
        return unpacked(packed, columns);
    }
    ensure!(
        shape.len() == 2 && packed.shape() == [rows.div_ceil(2), columns],
        "its packed kernel does not have the shape {shape:?}"
    );
    Ok(unpacked(&packed.permuted(&[1, 0]), rows)?.permuted(&[1, 0]))
}

fn unpacked(packed: &Tensor, width: usize) -> Result<Tensor> {
    let is_matrix =
        matches!(packed.shape(), &[_, bytes] if bytes == width.div_ceil(2) && bytes > 0);
    ensure!(
        is_matrix && packed.dtype() == DType::I8,
        "its packed weights do not have rows of {width}"
    );
    let mut codes = Vec::with_capacity(packed.shape()[0] * width);
    for row in packed.values::<i8>().chunks(width.div_ceil(2)) {
        codes.extend(
            row.iter()
                .flat_map(|&byte| [byte << 4 >> 4, byte >> 4])
                .take(width),
        );
    }
    Ok(Tensor::from_vec(&[packed.shape()[0], width], codes))
}

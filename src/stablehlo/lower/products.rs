//! Matrix products, convolutions and Fourier transforms.

use super::slicing::{ends_in, pad_or_crop, spread};
use crate::compose::convolution::General;
use crate::compose::einsum::einsum;
use crate::compose::fourier;
use crate::compose::windows::image_dims;
use crate::stablehlo::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        one("dot_general", dot_general),
        one("dot", dot),
        one("convolution dynamic_conv", convolution),
        one("fft", fft),
    ]
}

/// The first two operands. The result's dtype is the one that their products are summed in.
fn factors(b: &mut Builder, call: &Call) -> Result<[Value; 2]> {
    let mut factors = *call
        .all_inputs(b)?
        .first_chunk()
        .context("it needs two operands")?;
    for factor in &mut factors {
        *factor = b.cast(*factor, call.dtype()?)?;
    }
    Ok(factors)
}

fn dot(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, y] = factors(b, call)?;
    let depth = [b.rank(x)?.saturating_sub(1), 0];
    contract(b, [x, y], &[], &[depth])
}

fn dot_general(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, y] = factors(b, call)?;
    let pairs = |role: &str| {
        let left = call
            .attrs
            .axes(&format!("lhs_{role}_dimensions"), b.rank(x)?)?;
        let right = call
            .attrs
            .axes(&format!("rhs_{role}_dimensions"), b.rank(y)?)?;
        ensure!(left.len() == right.len(), "its {role} axes do not pair up");
        Ok(left
            .into_iter()
            .zip(right)
            .map(Into::into)
            .collect::<Vec<_>>())
    };
    let [batch, depth] = [pairs("batching")?, pairs("contracting")?];
    contract(b, [x, y], &batch, &depth)
}

/// Each pair is an axis of `x` and one of `y`. The result has the batch axes, and then the others of each operand.
fn contract(
    b: &mut Builder,
    [x, y]: [Value; 2],
    batch: &[[usize; 2]],
    depth: &[[usize; 2]],
) -> Result<Value> {
    // There are letters enough from here on for two tensors of the highest rank.
    let mut letters = 'Ā'..;
    let left: Vec<_> = letters.by_ref().take(b.rank(x)?).collect();
    let mut right: Vec<_> = letters.take(b.rank(y)?).collect();
    for &[own, other] in batch.iter().chain(depth) {
        *right.get_mut(other).context("a scalar has no axes")? =
            *left.get(own).context("a scalar has no axes")?;
    }
    let mut output: String = batch.iter().map(|&[own, _]| left[own]).collect();
    output.extend(left.iter().filter(|letter| !right.contains(letter)));
    output.extend(right.iter().filter(|letter| !left.contains(letter)));
    einsum(
        b,
        &format!(
            "{},{}->{output}",
            String::from_iter(left),
            String::from_iter(right)
        ),
        &[x, y],
    )
}

/// The number of feature groups follows from the shapes.
fn convolution(b: &mut Builder, call: &Call) -> Result<Value> {
    if call.attrs.int_or("batch_group_count", 1)? != 1 {
        unsupported!("TFLite's convolutions cannot group the batch");
    }
    let [mut x, filter] = factors(b, call)?;
    let rank = b.rank(x)?;
    let mut general = described(call, rank.saturating_sub(2))?;
    let filter = reversed(b, call, filter, &general)?;

    if let Some(padding) = call.operands.get(2) {
        let padding = padding.value(b)?;
        let ends = ends_in(b, padding, general.strides.len())?;
        match b.fact(padding).ints() {
            Some(known) => general.padding = known.as_chunks().0.to_vec(),
            None => {
                x = padded_ahead(
                    b,
                    x,
                    &call.attrs.axes("input_spatial_dimensions", rank)?,
                    &ends,
                    &mut general,
                )?
            }
        }
    }
    general.convolve(b, x, filter)
}

fn described(call: &Call, spatial_rank: usize) -> Result<General> {
    let attrs = &call.attrs;
    let image_axes = |tensor: &str| -> Result<Vec<i64>> {
        let batch = attrs.int(&format!("{tensor}_batch_dimension"))?;
        let channels = attrs.int(&format!("{tensor}_feature_dimension"))?;
        Ok(image_dims(
            batch,
            &attrs.ints(&format!("{tensor}_spatial_dimensions"))?,
            channels,
        ))
    };
    let channel_axes = [
        attrs.int("kernel_input_feature_dimension")?,
        attrs.int("kernel_output_feature_dimension")?,
    ];
    Ok(General {
        input_axes: image_axes("input")?,
        filter_axes: [&attrs.ints("kernel_spatial_dimensions")?[..], &channel_axes].concat(),
        output_axes: image_axes("output")?,
        strides: attrs.ints_or("window_strides", spatial_rank, 1)?,
        dilations: attrs.ints_or("rhs_dilation", spatial_rank, 1)?,
        input_dilations: attrs.ints_or("lhs_dilation", spatial_rank, 1)?,
        padding: attrs
            .ints_or("padding", 2 * spatial_rank, 0)?
            .as_chunks()
            .0
            .to_vec(),
    })
}

fn reversed(b: &mut Builder, call: &Call, filter: Value, general: &General) -> Result<Value> {
    let flags = call
        .attrs
        .ints_or("window_reversal", general.strides.len(), 0)?;
    let axes: Vec<_> = general
        .filter_axes
        .iter()
        .zip(flags)
        .filter(|&(_, flag)| flag != 0)
        .map(|(&axis, _)| axis)
        .collect();
    if axes.is_empty() {
        return Ok(filter);
    }
    let axes = b.ints(&axes);
    b.apply(Code::ReverseV2, &[filter, axes])
}

/// Dilates and pads the input by amounts that are known only at run time, which leaves `general` none of that to do.
fn padded_ahead(
    b: &mut Builder,
    x: Value,
    axes: &[usize],
    ends: &[[Value; 2]],
    general: &mut General,
) -> Result<Value> {
    let rank = b.rank(x)?;
    let mut steps = vec![1; rank];
    let mut all_ends = vec![[b.int(0); 2]; rank];
    for ((&axis, &pair), step) in axes.iter().zip(ends).zip(&mut general.input_dilations) {
        steps[axis] = std::mem::replace(step, 1);
        all_ends[axis] = pair;
    }
    general.padding.fill([0, 0]);
    let zero = b.zero_like(x);
    let spread = spread(b, x, zero, &steps)?;
    pad_or_crop(b, spread, zero, &all_ends)
}

fn fft(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let axis_count = call.attrs.ints("fft_length")?.len();
    ensure!(
        (1..=b.rank(x)?).contains(&axis_count),
        "it cannot transform {axis_count} axes of {}",
        b.ty(x)
    );
    let lengths = call.ints_value(b, "fft_length")?;
    match call.attrs.text("fft_type")? {
        "FFT" => fourier::complex(b, x, axis_count as i64, fourier::forward),
        "IFFT" => fourier::complex(b, x, axis_count as i64, fourier::inverse),
        "RFFT" => fourier::real(b, [x, lengths], axis_count),
        "IRFFT" => fourier::real_inverse(b, [x, lengths], axis_count),
        _ => bail!("it has an unknown type"),
    }
}

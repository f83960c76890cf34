//! The gradient of a convolution's filter: for each tap, the sum over all windows of its pixel times the window's gradient.

use crate::compose::einsum::einsum;
use crate::compose::windows::{Sliding, Windows};
use crate::legalize::lower::layout::Layout;
use crate::legalize::lower::prelude::*;

/// The operands with the windows spelled out.
struct Operands {
    /// By batch, window, tap and input channel.
    pixels: Value,
    /// By batch, window and output channel.
    gradient: Value,
    filter_shape: Vec<i64>,
}

impl Operands {
    fn of<const N: usize>(b: &mut Builder, n: &Node) -> Result<Operands> {
        let [x, filter_shape, gradient] = n.inputs()?;
        let filter_shape = b.known_ints(filter_shape, "the filter's shape")?;
        let Some((&size, &[_, _])) = filter_shape.split_first_chunk::<N>() else {
            bail!("the filter must have {} axes", N + 2)
        };
        let layout = Layout::<N>::of(n)?;
        let x = layout.enter(b, x)?;
        let gradient = layout.enter(b, gradient)?;
        let pixels =
            Windows::over(b, x, size, Sliding::of(n, layout, "dilations")?)?.read(b, x, 0.0)?;
        let extents = [b.dim(pixels, 0)?, b.dim(pixels, 1)?, b.dim(gradient, -1)?];
        Ok(Operands {
            pixels,
            gradient: b.reshape_by(gradient, &extents)?,
            filter_shape,
        })
    }
}

/// Splits the last axis into groups of `len`.
fn in_groups(b: &mut Builder, x: Value, len: Value) -> Result<Value> {
    let mut extents = b.dim_values(x)?;
    let channels = extents.pop().context("it needs channels")?;
    extents.extend([b.floor_div(channels, len)?, len]);
    b.reshape_by(x, &extents)
}

pub fn lower<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let Operands {
        pixels,
        gradient,
        filter_shape,
    } = Operands::of::<N>(b, n)?;
    let [inputs, outputs] = [filter_shape[N], filter_shape[N + 1]];
    let channels = b.dims(pixels)?[3].value().unwrap_or(inputs);
    ensure!(
        inputs > 0 && channels >= inputs,
        "the filter does not fit the input's channels"
    );
    let result = if channels == inputs {
        einsum(b, "bwti,bwo->tio", &[pixels, gradient])?
    } else {
        let [inputs, outputs] = [inputs, outputs / (channels / inputs)].map(|len| b.int(len));
        let operands = [
            in_groups(b, pixels, inputs)?,
            in_groups(b, gradient, outputs)?,
        ];
        einsum(b, "bwtgi,bwgo->tigo", &operands)?
    };
    b.reshape_to(result, &filter_shape)
}

pub fn depthwise(b: &mut Builder, n: &Node) -> Result<Value> {
    if n.attr_or("dilations", vec![1i64])?
        .iter()
        .any(|&dilation| dilation != 1)
    {
        unsupported!("TensorFlow's own kernels disagree on what its dilations mean");
    }
    let Operands {
        pixels,
        gradient,
        filter_shape,
    } = Operands::of::<2>(b, n)?;
    let multiplier = b.int(filter_shape[3]);
    let gradient = in_groups(b, gradient, multiplier)?;
    let result = einsum(b, "bwtc,bwcm->tcm", &[pixels, gradient])?;
    b.reshape_to(result, &filter_shape)
}

//! Convolutions. Keras stores their kernels in the order that `compose` takes.

use super::activation::activated;
use crate::compose::convolution::{convolve, convolve_depthwise, transposed_in_any_rank};
use crate::compose::einsum::einsum;
use crate::compose::windows::{AnySliding, padded_in_front, patches};
use crate::keras::prelude::*;
use crate::schema::Padding;

type Convolve = fn(&mut Builder, &Call, Value, Value) -> Result<Value>;

pub fn rows() -> Vec<Row> {
    // The number of groups follows from the shapes.
    const IMPLIED: &str = "use_bias groups lora_rank lora_alpha";
    let with_kernel = |names, convolve: Convolve| {
        layer(names, move |b, call| whole_layer(b, call, convolve))
            .weights(Layer::kernel_and_bias)
            .ignoring(IMPLIED)
    };
    let as_op = |names, functions, convolve: Convolve| {
        op(names, functions, move |b, call| whole_op(b, call, convolve))
            .taking("x kernel")
            .synonyms("kernel=filters kernel=filter dilation_rate=dilations strides=stride")
    };
    vec![
        with_kernel("Conv1D Conv2D Conv3D", plain),
        with_kernel("DepthwiseConv1D DepthwiseConv2D", depthwise),
        with_kernel(
            "Conv1DTranspose Conv2DTranspose Conv3DTranspose",
            transposed,
        ),
        with_kernel("SeparableConv1D SeparableConv2D", separable).weights(|layer| {
            Layer::those_present(&[
                ("kernel", true),
                ("pointwise_kernel", true),
                ("bias", layer.flag("use_bias", true)),
            ])
        }),
        with_kernel("LocallyConnected1D LocallyConnected2D", locally_connected),
        as_op(
            "Conv",
            "nn.conv1d nn.conv2d nn.conv3d nn.convolution",
            plain,
        ),
        as_op("DepthwiseConv", "nn.depthwise_conv2d", depthwise),
        as_op("ConvTranspose", "", transposed),
        as_op("SeparableConv", "", separable).taking("x kernel pointwise_kernel"),
    ]
}

fn whole_layer(b: &mut Builder, call: &Call, convolve: Convolve) -> Result<Value> {
    let x = call.float_input(b)?;
    let kernel = call.weight(b, "kernel")?;
    let y = call.with_channels_last(b, x, |b, x| {
        let y = convolve(b, call, x, kernel)?;
        if !call.arg("filters").is_none() {
            call.check_size(b, "filters", y, -1)?;
        }
        call.add_weight(b, y, "bias")
    })?;
    activated(b, call, "activation", y)
}

fn whole_op(b: &mut Builder, call: &Call, convolve: Convolve) -> Result<Value> {
    let x = call.float_input(b)?;
    let kernel = call
        .tensor_as(b, "kernel", b.dtype(x))?
        .context("it has no kernel")?;
    call.with_channels_last(b, x, |b, x| convolve(b, call, x, kernel))
}

/// The window of a kernel, which must agree with the layer's `kernel_size`.
pub fn window_of(
    b: &Builder,
    call: &Call,
    x: Value,
    kernel: Value,
) -> Result<(Vec<i64>, AnySliding)> {
    let rank = call.spatial_rank(b, x)?;
    let sizes = b.ty(kernel).sizes().unwrap_or_default();
    let size = sizes
        .get(..rank)
        .filter(|size| sizes.len() == rank + 2 && size.iter().all(|&size| size > 0));
    let size = size.with_context(|| format!("its kernel cannot be {}", b.ty(kernel)))?;
    let stated = call.per_axis("kernel_size", rank)?;
    ensure!(
        stated.is_none_or(|stated| stated == size),
        "its 'kernel_size' is not that of its kernel, {}",
        b.ty(kernel)
    );
    Ok((size.into(), call.sliding(size, vec![1; rank])?))
}

fn plain(b: &mut Builder, call: &Call, x: Value, kernel: Value) -> Result<Value> {
    let (_, sliding) = window_of(b, call, x, kernel)?;
    convolve(b, x, kernel, &sliding)
}

fn depthwise(b: &mut Builder, call: &Call, x: Value, kernel: Value) -> Result<Value> {
    let (_, sliding) = window_of(b, call, x, kernel)?;
    if !call.arg("depth_multiplier").is_none() {
        call.check_size(b, "depth_multiplier", kernel, -1)?;
    }
    convolve_depthwise(b, x, kernel, &sliding)
}

fn separable(b: &mut Builder, call: &Call, x: Value, kernel: Value) -> Result<Value> {
    let spread = depthwise(b, call, x, kernel)?;
    let pointwise = match call.tensor_as(b, "pointwise_kernel", b.dtype(x))? {
        Some(given) => given,
        None => call.weight(b, "pointwise_kernel")?,
    };
    convolve(
        b,
        spread,
        pointwise,
        &AnySliding::dense(call.spatial_rank(b, x)?, Padding::Valid),
    )
}

fn transposed(b: &mut Builder, call: &Call, x: Value, kernel: Value) -> Result<Value> {
    let (size, sliding) = window_of(b, call, x, kernel)?;
    ensure!(sliding.margins.is_none(), "its padding cannot be causal");
    let output_padding = call.per_axis("output_padding", size.len())?;

    let mut extents = Vec::new();
    for (axis, &stride) in sliding.strides.iter().enumerate() {
        let reach = (size[axis] - 1) * sliding.dilations[axis] + 1;
        // How much longer the result is than the input times the stride.
        let growth = match (
            sliding.padding,
            output_padding.as_ref().map(|all| all[axis]),
        ) {
            (Padding::Valid, None) => (reach - stride).max(0),
            (Padding::Valid, Some(extra)) => reach - stride + extra,
            (Padding::Same, None) => 0,
            (Padding::Same, Some(extra)) => reach % 2 - stride + extra,
        };
        let extent = b.dim(x, axis as i64 + 1)?;
        let stretched = b.mul(extent, stride)?;
        extents.push(b.add(stretched, growth)?);
    }
    transposed_in_any_rank(b, x, kernel, &extents, &sliding)
}

/// Each window has a matrix of its own.
fn locally_connected(b: &mut Builder, call: &Call, x: Value, kernel: Value) -> Result<Value> {
    if call.int_or("implementation", 1)? != 1 || call.has_channels_first()? {
        unsupported!(
            "tf2lite reads only its first implementation, with the channels last\nexport a SavedModel, and convert that"
        );
    }
    let rank = call.spatial_rank(b, x)?;
    let size = call
        .steps("kernel_size", rank)?
        .context("it has no 'kernel_size'")?;
    let sliding = call.sliding(&size, vec![1; rank])?;
    let windows = sliding.run::<2>(b, x, |b, x, sliding| {
        patches(b, x, padded_in_front(&size, 1)?, sliding)
    })?;

    let mut extents = b.dim_values(windows)?;
    let [batch, count, depth] = [extents[0], b.dim(kernel, 0)?, extents[rank + 1]];
    let rows = b.reshape_by(windows, &[batch, count, depth])?;
    let y = einsum(b, "bwi,wio->bwo", &[rows, kernel])?;
    extents[rank + 1] = b.dim(kernel, -1)?;
    b.reshape_by(y, &extents)
}

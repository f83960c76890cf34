//! Pooling that reports where each maximum was, its inverse, and warping. Images are NHWC.

use super::{Meter, float_shape};
use crate::flexbuffer::Flex;
use crate::ir::{Dim, attrs};
use crate::ops::{self, Window, Work};
use crate::schema::{Code, Padding};
use crate::tensor::Tensor;
use anyhow::{Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};
use std::ops::Range;

const HEIGHT_AXIS: usize = 1;
const WIDTH_AXIS: usize = 2;

/// MaxUnpooling2D's options are a C struct of 32-bit integers, of which only the first five matter.
const UNPOOLING_FIELDS: usize = 5;

/// `kTfLitePaddingSame` in that struct.
const PADDING_SAME: usize = 1;

/// The index of each element of an image, in order.
fn element_indices(
    [batch, height, width, channels]: [usize; 4],
) -> impl Iterator<Item = [usize; 4]> {
    (0..batch * height * width * channels).map(move |at| {
        let pixel = at / channels;
        let row = pixel / width;
        [row / height, row % height, pixel % width, at % channels]
    })
}

/// Gives the maxima, and the flat index of each within its own image of the batch.
pub fn max_pool_with_argmax(
    options: &Flex,
    image: &Tensor,
    meter: &mut Meter,
) -> Result<Vec<Tensor>> {
    let [batch, height, width, channels] = float_shape(image)?;
    let (Flex::Ints(size), Flex::Ints(strides)) = (options.get("ksize"), options.get("strides"))
    else {
        bail!("it needs ksize and strides")
    };
    ensure!(
        size.len() == 4 && strides.len() == 4,
        "ksize and strides must have four entries"
    );
    let padding = match options.get("padding") {
        Flex::String(name) if name == b"SAME" => Padding::Same,
        _ => Padding::Valid,
    };

    // An image without elements may have any number of rows.
    meter.admit::<Range<usize>>(&[height + width], 1)?;
    let rows = window_spans(height, size[HEIGHT_AXIS], strides[HEIGHT_AXIS], padding)?;
    let columns = window_spans(width, size[WIDTH_AXIS], strides[WIDTH_AXIS], padding)?;
    let shape = [batch, rows.len(), columns.len(), channels];
    let longest = |spans: &[Range<usize>]| spans.iter().map(Range::len).max().unwrap_or(0);
    meter.admit::<(f32, i32)>(&shape, longest(&rows) * longest(&columns))?;
    let values = image.values::<f32>();

    let mut maxima = Vec::new();
    let mut indices = Vec::new();
    for [item, row, column, channel] in element_indices(shape) {
        let own_image = &values[item * height * width * channels..];
        let mut best = None;
        for y in rows[row].clone() {
            for x in columns[column].clone() {
                let index = (y * width + x) * channels + channel;
                if best.is_none_or(|best| own_image[index] > own_image[best]) {
                    best = Some(index);
                }
            }
        }
        maxima.push(best.map_or(0.0, |best| own_image[best]));
        indices.push(best.unwrap_or(0) as i32);
    }

    Ok(vec![
        Tensor::from_vec(&shape, maxima),
        Tensor::from_vec(&shape, indices),
    ])
}

/// For each output position along an axis of `extent`, the input positions under its window.
fn window_spans(
    extent: usize,
    size: i64,
    stride: i64,
    padding: Padding,
) -> Result<Vec<Range<usize>>> {
    let window = Window {
        size: Dim::known(size),
        stride,
        dilation: 1,
        padding,
    };
    let count = window.output(extent.into())?.value().unwrap_or(0);
    let before = match window.same_padding(extent.into()) {
        Some([before, _]) if padding == Padding::Same => before,
        _ => 0,
    };

    let span = |position: i64| {
        let start = position * stride - before;
        let end = start.saturating_add(size) as usize;
        start.max(0) as usize..end.min(extent)
    };
    Ok((0..count).map(span).collect())
}

/// Puts each value at its flat index, in images that are otherwise zero.
pub fn max_unpool(
    options: &[u8],
    values: &Tensor,
    indices: &Tensor,
    meter: &mut Meter,
) -> Result<Tensor> {
    let pooled_shape @ [batch, height, width, channels] = float_shape(values)?;
    ensure!(
        options.len() >= UNPOOLING_FIELDS * size_of::<u32>()
            && indices.shape() == pooled_shape
            && indices.dtype().is_integer(),
        "its options or its indices are invalid"
    );

    let field =
        |index: usize| LittleEndian::read_u32(&options[index * size_of::<u32>()..]) as usize;
    let fields: [usize; UNPOOLING_FIELDS] = std::array::from_fn(field);
    let [
        padding,
        stride_width,
        stride_height,
        pool_width,
        pool_height,
    ] = fields;
    let unpooled = |extent: usize, stride: usize, pool: usize| match padding {
        PADDING_SAME => extent * stride,
        _ => extent.saturating_sub(1) * stride + pool,
    };
    let height = unpooled(height, stride_height, pool_height);
    let width = unpooled(width, stride_width, pool_width);
    let shape = [batch, height, width, channels];

    let mut result = vec![0f32; meter.admit::<f32>(&shape, 0)?];
    let input_image_len = values.len() / batch.max(1);
    let output_image_len = result.len() / batch.max(1);
    let values = values.values::<f32>();
    for (at, &index) in indices.values::<i64>().iter().enumerate() {
        ensure!(
            (0..output_image_len as i64).contains(&index),
            "index {index} is outside the image"
        );
        let item = at / input_image_len;
        result[item * output_image_len + index as usize] = values[at];
    }
    Ok(Tensor::from_vec(&shape, result))
}

/// Samples the image bilinearly, at each pixel's own position less its flow.
pub fn warp(image: &Tensor, flow: &Tensor) -> Result<Tensor> {
    let shape @ [batch, height, width, channels] = float_shape(image)?;
    ensure!(
        float_shape(flow)? == [batch, height, width, 2] && height.min(width) >= 2,
        "the flow does not match an image of at least 2x2"
    );
    let values = image.values::<f32>();
    let flow = flow.values::<f32>();

    let sample = |[item, y, x, channel]: [usize; 4]| {
        let pixel = |y: usize, x: usize| (item * height + y) * width + x;
        let offsets = &flow[pixel(y, x) * 2..];
        let (top, down) = lower_neighbour(y as f32 - offsets[0], height);
        let (left, across) = lower_neighbour(x as f32 - offsets[1], width);

        let at = |y: usize, x: usize| values[pixel(y, x) * channels + channel];
        let upper = lerp(at(top, left), at(top, left + 1), across);
        let lower = lerp(at(top + 1, left), at(top + 1, left + 1), across);
        lerp(upper, lower, down)
    };
    let result = element_indices(shape).map(sample).collect();
    Ok(Tensor::from_vec(&shape, result))
}

/// The first of the two pixels around `position`, and how far it lies towards the second. It is clamped to the image.
fn lower_neighbour(position: f32, extent: usize) -> (usize, f32) {
    let first = (position as usize).min(extent - 2);
    let fraction = (position - first as f32).clamp(0.0, 1.0);
    (first, fraction)
}

fn lerp(from: f32, to: f32, fraction: f32) -> f32 {
    from + fraction * (to - from)
}

/// MediaPipe's transposed convolution. Its options are three ints: the padding, and the strides across and down.
pub fn transpose_conv(
    options: &[u8],
    x: &Tensor,
    filter: &Tensor,
    bias: &Tensor,
    meter: &mut Meter,
) -> Result<Vec<Tensor>> {
    const SAME: i64 = 1;

    let numbers: Vec<_> = options
        .as_chunks()
        .0
        .iter()
        .map(|&word| i64::from(i32::from_le_bytes(word)))
        .collect();
    let [padding, across @ 1..1024, down @ 1..1024, ..] = numbers[..] else {
        bail!("its options must be a padding and two strides")
    };
    let [batch, height, width, _] = float_shape(x)?.map(|size| size as i64);
    let [channels, rows, columns, _] = float_shape(filter)?.map(|size| size as i64);
    let extent = |input: i64, size: i64, stride: i64| {
        if padding == SAME {
            input * stride
        } else {
            (input - 1) * stride + size
        }
    };
    let shape = Tensor::vector(vec![
        batch,
        extent(height, rows, down),
        extent(width, columns, across),
        channels,
    ])
    .cast(crate::tensor::DType::I32);
    let padding = if padding == SAME {
        Padding::Same
    } else {
        Padding::Valid
    };
    let attrs = attrs![PADDING = padding, STRIDE_H = down, STRIDE_W = across];
    let operands = [shape, filter.clone(), x.clone(), bias.clone()].map(Some);
    let work = Work::of(
        Code::TransposeConv,
        &attrs,
        operands.iter().map(Option::as_ref),
    );
    meter.spend(work.steps(0))?;
    ops::evaluate(Code::TransposeConv, &attrs, &operands)
}

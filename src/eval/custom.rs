//! Kernels for the custom ops whose contracts tf2lite knows.

mod audio;
mod detection;

use crate::error::unsupported;
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION, Dim, Op};
use crate::ops::Window;
use crate::schema::Padding;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};

pub fn evaluate(op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let (name, options) = (op.name(), op.attrs.get(CUSTOM_OPTIONS));
    match (name.as_str(), operands) {
        (DETECTION, [encodings, scores, anchors]) => {
            detection::post_process(&Flex::decode(&options)?, encodings, scores, anchors)
        }
        ("MaxPoolWithArgmax", [image]) => max_pool_with_argmax(&Flex::decode(&options)?, image),
        ("MaxUnpooling2D", [values, indices]) => Ok(vec![max_unpool(&options, values, indices)?]),
        ("DenseImageWarp", [image, flow]) => Ok(vec![warp(image, flow)?]),
        ("AudioSpectrogram", [audio]) => {
            Ok(vec![audio::spectrogram(&Flex::decode(&options)?, audio)?])
        }
        ("Mfcc", [spectrogram, rate]) => Ok(vec![audio::mfcc(
            &Flex::decode(&options)?,
            spectrogram,
            rate,
        )?]),
        _ => unsupported!("tf2lite has no kernel for the custom op {name}"),
    }
}

fn float_shape<const N: usize>(tensor: &Tensor) -> Result<[usize; N]> {
    tensor
        .shape()
        .try_into()
        .ok()
        .filter(|_| tensor.dtype() == DType::F32)
        .with_context(|| format!("an operand must be float32 with {N} axes"))
}

/// The index of each element of an image, in order.
fn pixels([batch, height, width, channels]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..batch * height * width * channels).map(move |at| {
        [
            at / channels / width / height,
            at / channels / width % height,
            at / channels % width,
            at % channels,
        ]
    })
}

fn max_pool_with_argmax(options: &Flex, image: &Tensor) -> Result<Vec<Tensor>> {
    let [batch, height, width, channels] = float_shape(image)?;
    let (Flex::Ints(size), Flex::Ints(strides)) = (options.get("ksize"), options.get("strides"))
    else {
        bail!("it needs ksize and strides")
    };
    ensure!(
        size.len() == 4 && strides.len() == 4,
        "ksize and strides must have four entries"
    );
    let padding = if *options.get("padding") == Flex::String("SAME".into()) {
        Padding::Same
    } else {
        Padding::Valid
    };
    // For each output position along an axis, the input positions under its window.
    let spans = |axis: usize, extent: usize| {
        let window = Window {
            size: Dim::known(size[axis]),
            stride: strides[axis],
            dilation: 1,
            padding,
        };
        let count = window.output(extent.into())?.value().unwrap_or(0);
        let before = window
            .same_padding(extent.into())
            .filter(|_| padding == Padding::Same)
            .map_or(0, |amounts| amounts[0]);
        let span = |start: i64| {
            start.max(0) as usize..extent.min(start.saturating_add(size[axis]) as usize)
        };
        anyhow::Ok(
            (0..count)
                .map(|place| span(place * strides[axis] - before))
                .collect::<Vec<_>>(),
        )
    };
    let (rows, columns, values) = (spans(1, height)?, spans(2, width)?, image.values::<f32>());
    let shape = [batch, rows.len(), columns.len(), channels];
    let winner = |[item, row, column, channel]: [usize; 4]| {
        let places = rows[row].clone().flat_map(|y| {
            columns[column]
                .clone()
                .map(move |x| (y * width + x) * channels + channel)
        });
        let candidates = places.map(|place| {
            (
                values[item * height * width * channels + place],
                place as i32,
            )
        });
        candidates
            .reduce(|best, next| if next.0 > best.0 { next } else { best })
            .unwrap_or_default()
    };
    let (maxima, indices): (Vec<_>, Vec<_>) = pixels(shape).map(winner).unzip();
    Ok(vec![
        Tensor::from_vec(&shape, maxima),
        Tensor::from_vec(&shape, indices),
    ])
}

fn max_unpool(options: &[u8], values: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let mut shape @ [batch, ..] = float_shape::<4>(values)?;
    ensure!(
        options.len() >= 20 && indices.shape() == shape && indices.dtype().is_integer(),
        "its options or its indices are invalid"
    );
    let [padding, stride_w, stride_h, pool_w, pool_h] =
        std::array::from_fn(|field| LittleEndian::read_u32(&options[4 * field..]) as usize);
    for (extent, stride, pool) in [(1, stride_h, pool_h), (2, stride_w, pool_w)] {
        shape[extent] = if padding == 1 {
            shape[extent] * stride
        } else {
            shape[extent].saturating_sub(1) * stride + pool
        };
    }
    let mut result = vec![0f32; checked_len(&shape)?];
    let (per_input, per_output) = (values.len() / batch.max(1), result.len() / batch.max(1));
    for (at, (&value, &index)) in values
        .values()
        .iter()
        .zip(indices.values::<i64>().iter())
        .enumerate()
    {
        ensure!(
            (0..per_output as i64).contains(&index),
            "index {index} is outside the image"
        );
        result[at / per_input * per_output + index as usize] = value;
    }
    Ok(Tensor::from_vec(&shape, result))
}

fn warp(image: &Tensor, flow: &Tensor) -> Result<Tensor> {
    let shape @ [batch, height, width, channels] = float_shape(image)?;
    ensure!(
        float_shape(flow)? == [batch, height, width, 2] && height.min(width) >= 2,
        "the flow does not match an image of at least 2x2"
    );
    let (values, flow) = (image.values::<f32>(), flow.values::<f32>());
    let sample = |[item, y, x, channel]: [usize; 4]| {
        let [(top, down), (left, across)] =
            [(y, height, 0), (x, width, 1)].map(|(own, extent, axis)| {
                let wanted = own as f32 - flow[((item * height + y) * width + x) * 2 + axis];
                let first = (wanted as usize).min(extent - 2);
                (first, (wanted - first as f32).clamp(0.0, 1.0))
            });
        let at =
            |y: usize, x: usize| values[((item * height + y) * width + x) * channels + channel];
        let row = |y| at(y, left) + across * (at(y, left + 1) - at(y, left));
        row(top) + down * (row(top + 1) - row(top))
    };
    Ok(Tensor::from_vec(
        &shape,
        pixels(shape).map(sample).collect(),
    ))
}

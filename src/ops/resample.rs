//! Ops that resize an image.
//!
//! Rows and columns are treated apart: each output row or column has a position in the input, which is rounded to the
//! nearest pixel or lies between two.

mod blocks;

use super::Site;
use super::matmul::floats;
use super::row::{Class, Limit, Row, version_if};
use super::shapes::may_equal;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ALIGN_CORNERS, HALF_PIXEL_CENTERS};
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

const IMAGE: usize = 0;
const SIZE: usize = 1;

// The axes of an image, after the batch.
const HEIGHT: usize = 1;
const WIDTH: usize = 2;
const CHANNELS: usize = 3;

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        resize(Code::ResizeBilinear)
            .eval(eval_bilinear)
            .dtypes(&[F32])
            .version(|s| version_if(s.attr(HALF_PIXEL_CENTERS), 3)),
        resize(Code::ResizeNearestNeighbor)
            .class(Class::Move)
            .eval(eval_nearest)
            .dtypes(&[F32, U8, I8, I16])
            .limit(fixed_point_limit)
            .version(|s| version_if(is_shifted(s), 3)),
    ];
    rows.extend(blocks::rows());
    rows
}

fn resize(code: Code) -> Row {
    Row::new(code, 2..=2, infer_resize)
        .int32_operands(&[SIZE])
        .dtype_versions(&[(I16, 4), (I8, 2)])
}

fn is_shifted(s: &Site) -> bool {
    s.attr(ALIGN_CORNERS) || s.attr(HALF_PIXEL_CENTERS)
}

fn infer_resize(s: &Site) -> Result<Type> {
    ensure!(
        !(s.attr(ALIGN_CORNERS) && s.attr(HALF_PIXEL_CENTERS)),
        "it cannot align both corners and pixel centres"
    );
    let [batch, height, width, channels] = s.dims_of_rank(IMAGE)?;
    let [count] = s.dims_of_rank(SIZE)?;
    ensure!(
        may_equal(count, Dim::known(2)),
        "the size must be a height and a width, but is {}",
        s.ty(SIZE)
    );

    let size = s
        .extents(SIZE)?
        .unwrap_or_else(|| vec![Dim::fresh(), Dim::fresh()]);
    let is_empty = [height, width, size[0], size[1]]
        .iter()
        .any(|dim| dim.is(0));
    ensure!(!is_empty, "an image must have pixels");
    Ok(Type::new(
        s.dtype(IMAGE),
        [batch, size[0], size[1], channels],
    ))
}

/// How far a pixel's centre lies from its index.
fn centre_offset(s: &Site) -> f32 {
    if s.attr(HALF_PIXEL_CENTERS) { 0.5 } else { 0.0 }
}

/// Where each output pixel of an axis lies in the input. The rounding of float32 decides between neighbours.
fn positions(s: &Site, input: usize, output: usize) -> impl Iterator<Item = f32> + use<> {
    let scale = if s.attr(ALIGN_CORNERS) && output > 1 {
        (input - 1) as f32 / (output - 1) as f32
    } else {
        input as f32 / output as f32
    };
    let offset = centre_offset(s);
    (0..output).map(move |index| (index as f32 + offset) * scale)
}

/// The input pixel that each output pixel of an axis copies.
fn nearest(s: &Site, input: usize, output: usize) -> Vec<usize> {
    let round = if s.attr(ALIGN_CORNERS) {
        f32::round
    } else {
        f32::floor
    };
    positions(s, input, output)
        .map(|position| (round(position) as usize).min(input - 1))
        .collect()
}

/// The plain uint8 kernel steps in 16.16 fixed point, and so picks other pixels for some sizes.
fn fixed_point_limit(s: &Site) -> Option<Limit> {
    if s.dtype(IMAGE) != U8 || is_shifted(s) {
        return None;
    }
    let agrees = |axis| fixed_point_agrees(s, axis) == Some(true);
    if agrees(HEIGHT) && agrees(WIDTH) {
        return None;
    }
    Some(Limit::DType(U8))
}

/// `None` if an extent is unknown.
fn fixed_point_agrees(s: &Site, axis: usize) -> Option<bool> {
    const FRACTION_BITS: u32 = 16;
    let input = s.dims(IMAGE)?[axis].value()? as usize;
    let output = s.outputs[0].dims.as_ref()?[axis].value()? as usize;

    let step = (input << FRACTION_BITS) / output + 1;
    let picked = (0..output).map(|index| ((index * step) >> FRACTION_BITS).min(input - 1));
    Some(picked.eq(nearest(s, input, output)))
}

fn eval_nearest(s: &Site) -> Result<Tensor> {
    let input = s.tensor(IMAGE).shape();
    let output = s.output_shape()?;
    let rows = nearest(s, input[HEIGHT], output[HEIGHT]);
    let columns = nearest(s, input[WIDTH], output[WIDTH]);

    let rows_of_image = |image| rows.iter().map(move |row| image * input[HEIGHT] + row);
    let pixels_of_row = |row| {
        columns
            .iter()
            .map(move |column| row * input[WIDTH] + column)
    };
    let pixels = (0..input[0])
        .flat_map(rows_of_image)
        .flat_map(pixels_of_row);

    let channels = input[CHANNELS];
    let starts = pixels.map(|pixel| pixel * channels);
    Ok(s.tensor(IMAGE).take(&output, channels, starts))
}

/// The two input pixels of an axis that an output pixel lies between.
#[derive(Clone, Copy)]
struct Neighbours {
    lower: usize,
    upper: usize,
    /// The weight of the upper one.
    fraction: f32,
}

impl Neighbours {
    fn along_axis(s: &Site, input: usize, output: usize) -> Vec<Neighbours> {
        let offset = centre_offset(s);
        let pixel = |position: f32| (position as usize).min(input - 1);

        positions(s, input, output)
            .map(|position| position - offset)
            .map(|position| Neighbours {
                lower: pixel(position.floor()),
                upper: pixel(position.ceil()),
                fraction: position - position.floor(),
            })
            .collect()
    }

    fn interpolate(self, lower: f32, upper: f32) -> f32 {
        lower + (upper - lower) * self.fraction
    }
}

fn eval_bilinear(s: &Site) -> Result<Tensor> {
    let x = floats(s.tensor(IMAGE))?;
    let input = s.tensor(IMAGE).shape();
    let output = s.output_shape()?;
    let rows = Neighbours::along_axis(s, input[HEIGHT], output[HEIGHT]);
    let columns = Neighbours::along_axis(s, input[WIDTH], output[WIDTH]);

    let channels = input[CHANNELS];
    let image_len = input[HEIGHT] * input[WIDTH] * channels;
    let mut out = Vec::with_capacity(output.iter().product());
    for image in x.chunks(image_len.max(1)) {
        let pixel = |row: usize, column: usize| {
            &image[(row * input[WIDTH] + column) * channels..][..channels]
        };
        let across = |row: usize, column: Neighbours| {
            let pairs = pixel(row, column.lower)
                .iter()
                .zip(pixel(row, column.upper));
            pairs.map(move |(&left, &right)| column.interpolate(left, right))
        };

        for &row in &rows {
            for &column in &columns {
                let pairs = across(row.lower, column).zip(across(row.upper, column));
                out.extend(pairs.map(|(top, bottom)| row.interpolate(top, bottom)));
            }
        }
    }
    Ok(Tensor::from_vec(&output, out))
}

//! Reading an image at computed coordinates, for the ops that crop and warp.
//!
//! The batch is flattened into one list of pixels, and a filler is appended to it. Coordinates become indices into that list,
//! those outside the image the filler's, and one GATHER reads them all. Bilinear sampling reads four times and mixes.
//!
//! Coordinates are rounded step by step as in TensorFlow, because the last bit decides what is inside the image.

use super::{float_iota, is_within};
use crate::legalize::lower::prelude::*;

/// Float32 coordinates, which broadcast to a result's number, row and column.
#[derive(Clone, Copy)]
pub struct Points {
    pub y: Value,
    pub x: Value,
}

/// A batch of images, from which each result reads one.
pub struct Source {
    /// A row per pixel, and a last one for all that is outside.
    pixels: Value,
    /// The index of that last row.
    outside: Value,
    width: Value,
    /// The height and the width less one, in float32.
    pub last: Points,
    /// The index of the first pixel of each result's image, with three axes.
    starts: Value,
}

impl Source {
    /// `image_indices` has an element for each result. The pixels take the dtype of `filler`.
    pub fn new(
        b: &mut Builder,
        images: Value,
        image_indices: Value,
        filler: Value,
    ) -> Result<Source> {
        let [batch, height, width, channels] = b.dim_values(images)?[..] else {
            bail!("the image must have four axes")
        };
        let images = b.cast(images, b.dtype(filler))?;
        let area = b.mul(height, width)?;
        let pixel_count = b.mul(batch, area)?;
        let starts = b.mul(image_indices, area)?;

        let one = b.int(1);
        let pixel_shape = b.vector(&[one, channels])?;
        let pixels = b.reshape_by(images, &[pixel_count, channels])?;
        let filler_pixel = b.apply(Code::Fill, &[pixel_shape, filler])?;

        let last = Points {
            y: last_coordinate(b, height)?,
            x: last_coordinate(b, width)?,
        };
        let starts = b.reshape_to(starts, &[-1, 1, 1])?;
        Ok(Source {
            pixels: b.concat(&[pixels, filler_pixel], 0)?,
            outside: pixel_count,
            width,
            last,
            starts,
        })
    }

    pub fn nearest(&self, b: &mut Builder, points: Points) -> Result<Value> {
        let y = round_half_away(b, points.y)?;
        let x = round_half_away(b, points.x)?;
        self.read(b, y, x)
    }

    pub fn bilinear(&self, b: &mut Builder, points: Points, formula: Formula) -> Result<Value> {
        let rows = formula.neighbours(b, points.y)?;
        let columns = formula.neighbours(b, points.x)?;
        let top = self.mix_in_row(b, rows.low, &columns, formula)?;
        let bottom = self.mix_in_row(b, rows.high, &columns, formula)?;
        formula.mix(b, top, bottom, rows.fraction)
    }

    fn mix_in_row(
        &self,
        b: &mut Builder,
        row: Value,
        columns: &Neighbours,
        formula: Formula,
    ) -> Result<Value> {
        let left = self.read(b, row, columns.low)?;
        let right = self.read(b, row, columns.high)?;
        formula.mix(b, left, right, columns.fraction)
    }

    /// The coordinates are whole floats.
    fn read(&self, b: &mut Builder, y: Value, x: Value) -> Result<Value> {
        let has_row = is_within(b, y, self.last.y)?;
        let has_column = is_within(b, x, self.last.x)?;
        let row = b.cast(y, DType::I32)?;
        let column = b.cast(x, DType::I32)?;

        // A row or a column outside the image takes the index to the filler's or past it.
        let row = b.select(has_row, row, 0)?;
        let column = b.select(has_column, column, self.outside)?;
        let row_start = b.mul(row, self.width)?;
        let row_start = b.add(row_start, self.starts)?;
        let row_start = b.select(has_row, row_start, self.outside)?;

        let indices = b.add(row_start, column)?;
        let indices = b.minimum(indices, self.outside)?;
        b.gather(self.pixels, indices, 0)
    }
}

fn last_coordinate(b: &mut Builder, extent: Value) -> Result<Value> {
    let extent = b.cast(extent, DType::F32)?;
    b.sub(extent, 1)
}

fn round_half_away(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let sign = b.sign(x)?;
    // With exactly one half, the float just below it would round up too.
    let raised = b.add(magnitude, f64::from(0.5f32.next_down()))?;
    let whole = b.floor(raised)?;
    b.mul(whole, sign)
}

/// TensorFlow's ops interpolate in two ways, which differ in rounding and at the image's edge.
#[derive(Clone, Copy)]
pub enum Formula {
    /// `low + (high - low) * fraction`, between the pixels at the floor and the ceiling.
    Difference,
    /// `low * (1 - fraction) + high * fraction`, between the pixel at the floor and the next.
    Weights,
}

/// The whole coordinates on each side of a point, along one axis.
struct Neighbours {
    low: Value,
    high: Value,
    /// How far the point is past `low`, with an axis for the channels.
    fraction: Value,
}

impl Formula {
    fn neighbours(self, b: &mut Builder, coordinates: Value) -> Result<Neighbours> {
        let low = b.floor(coordinates)?;
        let fraction = b.sub(coordinates, low)?;
        let high = match self {
            Formula::Difference => b.apply(Code::Ceil, &[coordinates])?,
            Formula::Weights => b.add(low, 1)?,
        };
        Ok(Neighbours {
            low,
            high,
            fraction: with_channel_axis(b, fraction)?,
        })
    }

    fn mix(self, b: &mut Builder, low: Value, high: Value, fraction: Value) -> Result<Value> {
        match self {
            Formula::Difference => {
                let difference = b.sub(high, low)?;
                let part = b.mul(difference, fraction)?;
                b.add(low, part)
            }
            Formula::Weights => {
                let rest = b.sub(1, fraction)?;
                let of_low = b.mul(low, rest)?;
                let of_high = b.mul(high, fraction)?;
                b.add(of_low, of_high)
            }
        }
    }
}

/// Lets a tensor with an element per point broadcast over the pixels read there.
pub fn with_channel_axis(b: &mut Builder, x: Value) -> Result<Value> {
    b.expand_dims(x, 3)
}

/// The `N` columns of a matrix with a row per result, each with three axes.
pub fn parameters<const N: usize>(b: &mut Builder, matrix: Value) -> Result<[Value; N]> {
    let count = N as i64;
    let width = b.dim(matrix, 1)?;
    ensure!(
        b.fact(width).int().is_none_or(|width| width == count),
        "each box or transform must have {count} numbers"
    );

    let rows = b.reshape_to(matrix, &[-1, 1, count])?;
    let last_axis = b.int(2);
    let columns = b.emit_several(Code::Split, &[last_axis, rows], attrs![NUM_SPLITS = count])?;
    Ok(columns[..].try_into()?)
}

/// Numbers the rows of a result, in float32 and shaped to broadcast over its columns.
pub fn row_numbers(b: &mut Builder, height: Value) -> Result<Value> {
    let numbers = float_iota(b, height)?;
    b.expand_dims(numbers, 1)
}

//! Ops that read an image at computed coordinates.
//!
//! Coordinates are rounded step by step as in TensorFlow, because the last bit decides what is inside the image.

use super::{float_iota, is_within};
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::extents_in;

/// A batch of images, from which each result reads one.
struct Source {
    /// A float32 row per pixel, and a last one for all that is outside.
    pixels: Value,
    outside: Value,
    width: Value,
    /// The height and the width less one, in float32.
    last: [Value; 2],
    /// The first row of each result's image, with three axes.
    starts: Value,
}

impl Source {
    /// The pixels take the dtype of `filler`.
    fn new(b: &mut Builder, images: Value, chosen: Value, filler: Value) -> Result<Source> {
        let [batch, height, width, channels] = b.dim_values(images)?[..] else {
            bail!("the image must have four axes")
        };
        let images = b.cast(images, b.dtype(filler))?;
        let area = b.mul(height, width)?;
        let (outside, starts, one) = (b.mul(batch, area)?, b.mul(chosen, area)?, b.int(1));
        let row = b.vector(&[one, channels])?;
        let parts = [
            b.reshape_by(images, &[outside, channels])?,
            b.apply(Code::Fill, &[row, filler])?,
        ];
        let [rows, columns] =
            [height, width].map(|extent| b.cast(extent, DType::F32).and_then(|all| b.sub(all, 1)));
        let starts = b.reshape_to(starts, &[-1, 1, 1])?;
        Ok(Source {
            pixels: b.concat(&parts, 0)?,
            outside,
            width,
            last: [rows?, columns?],
            starts,
        })
    }

    /// The coordinates are whole floats, which broadcast to a result's number, row and column.
    fn read(&self, b: &mut Builder, y: Value, x: Value) -> Result<Value> {
        let (has_row, has_column) = (
            is_within(b, y, self.last[0])?,
            is_within(b, x, self.last[1])?,
        );
        let (row, column) = (b.cast(y, DType::I32)?, b.cast(x, DType::I32)?);
        let (row, column) = (
            b.select(has_row, row, 0)?,
            b.select(has_column, column, self.outside)?,
        );
        let row = b.mul(row, self.width)?;
        let row = b.add(row, self.starts)?;
        let row = b.select(has_row, row, self.outside)?;
        let places = b.add(row, column)?;
        let places = b.minimum(places, self.outside)?;
        b.gather(self.pixels, places, 0)
    }

    fn nearest(&self, b: &mut Builder, [y, x]: [Value; 2]) -> Result<Value> {
        let (y, x) = (round_half_away(b, y)?, round_half_away(b, x)?);
        self.read(b, y, x)
    }

    /// `next` gives the far neighbour from a coordinate and its floor; `mix` goes a fraction from one pixel to another.
    fn bilinear(
        &self,
        b: &mut Builder,
        [y, x]: [Value; 2],
        next: fn(&mut Builder, Value, Value) -> Result<Value>,
        mix: fn(&mut Builder, [Value; 2], Value) -> Result<Value>,
    ) -> Result<Value> {
        let mut neighbours = |at: Value| -> Result<_> {
            let low = b.floor(at)?;
            let fraction = b.sub(at, low)?;
            Ok(([low, next(b, at, low)?], b.expand_dims(fraction, 3)?))
        };
        let ((rows, down), ([left, right], across)) = (neighbours(y)?, neighbours(x)?);
        let [top, bottom] = rows.map(|row| {
            let ends = [self.read(b, row, left)?, self.read(b, row, right)?];
            mix(b, ends, across)
        });
        mix(b, [top?, bottom?], down)
    }
}

fn round_half_away(b: &mut Builder, x: Value) -> Result<Value> {
    let (size, sign) = (b.abs(x)?, b.sign(x)?);
    // With exactly one half, the float just below it would round up too.
    let raised = b.add(size, f64::from(0.5f32.next_down()))?;
    let whole = b.floor(raised)?;
    b.mul(whole, sign)
}

fn mix_by_difference(b: &mut Builder, [from, to]: [Value; 2], fraction: Value) -> Result<Value> {
    let difference = b.sub(to, from)?;
    let part = b.mul(difference, fraction)?;
    b.add(from, part)
}

fn mix_by_weights(b: &mut Builder, [from, to]: [Value; 2], fraction: Value) -> Result<Value> {
    let rest = b.sub(1, fraction)?;
    let (from, to) = (b.mul(from, rest)?, b.mul(to, fraction)?);
    b.add(from, to)
}

/// The `count` columns of a matrix, each with three axes.
fn columns(b: &mut Builder, matrix: Value, count: i64) -> Result<Vec<Value>> {
    let width = b.dim(matrix, 1)?;
    ensure!(
        b.fact(width).int().is_none_or(|width| width == count),
        "each box or transform must have {count} numbers"
    );
    let (rows, last) = (b.reshape_to(matrix, &[-1, 1, count])?, b.int(2));
    b.emit_several(Code::Split, &[last, rows], attrs![NUM_SPLITS = count])
}

/// Numbers the rows of a result for `axis` 0, and its columns for 1.
fn grid_line(b: &mut Builder, count: Value, axis: usize) -> Result<Value> {
    let numbers = float_iota(b, count)?;
    if axis == 0 {
        b.expand_dims(numbers, 1)
    } else {
        Ok(numbers)
    }
}

pub fn crop_and_resize(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([images, boxes, chosen, size], outside) = (
        n.inputs()?,
        f64::from(n.attr_or("extrapolation_value", 0f32)?),
    );
    let (filler, corners, size) = (
        b.scalar(DType::F32, outside),
        columns(b, boxes, 4)?,
        extents_in(b, size, 2)?,
    );
    let source = Source::new(b, images, chosen, filler)?;
    let [y, x] = [0, 1].map(|axis| {
        let numbers = grid_line(b, size[axis], axis)?;
        crop_line(
            b,
            [corners[axis], corners[axis + 2]],
            numbers,
            size[axis],
            source.last[axis],
        )
    });
    let at = [y?, x?];
    match n.text_or("method", "bilinear")?.as_str() {
        "nearest" => source.nearest(b, at),
        "bilinear" => {
            let crops = source.bilinear(
                b,
                at,
                |b, at, _| b.apply(Code::Ceil, &[at]),
                mix_by_difference,
            )?;
            if !outside.is_infinite() {
                return Ok(crops);
            }
            // Mixing infinities gives NaN.
            let least = b.minimum(at[0], at[1])?;
            let least = b.expand_dims(least, 3)?;
            let is_outside = b.less(least, 0)?;
            b.select(is_outside, filler, crops)
        }
        other => bail!("'{other}' is not a method of sampling"),
    }
}

/// `count` coordinates from one edge of each box to the other, or its middle for one. They are -1 outside the image.
fn crop_line(
    b: &mut Builder,
    [from, to]: [Value; 2],
    numbers: Value,
    count: Value,
    last: Value,
) -> Result<Value> {
    ensure!(
        b.fact(count).int().is_none_or(|count| count > 0),
        "the crops' size must be positive"
    );
    let (side, both, count) = (
        b.sub(to, from)?,
        b.add(from, to)?,
        b.cast(count, DType::F32)?,
    );
    let (span, gaps, middle) = (b.mul(side, last)?, b.sub(count, 1)?, b.mul(both, 0.5)?);
    let (has_gaps, gaps) = (b.greater(gaps, 0)?, b.maximum(gaps, 1)?);
    let (first, step) = (b.select(has_gaps, from, middle)?, b.div(span, gaps)?);
    let (start, offsets) = (b.mul(first, last)?, b.mul(numbers, step)?);
    let at = b.add(start, offsets)?;
    let is_inside = is_within(b, at, last)?;
    b.select(is_inside, at, -1)
}

pub fn projective_transform(b: &mut Builder, n: &Node) -> Result<Value> {
    let (images, transforms, size, filler) = match *n.all_inputs() {
        [images, transforms, size] => (images, transforms, size, b.scalar(DType::F32, 0.0)),
        _ => n.inputs().map(<(_, _, _, _)>::from)?,
    };
    let (dtype, batch, mode) = (
        b.dtype(images),
        b.dim(images, 0)?,
        n.text_or("fill_mode", "CONSTANT")?,
    );
    let (filler, each) = (b.cast(filler, dtype)?, b.iota(batch)?);
    let interpolation = n.attr::<String>("interpolation")?;
    // TensorFlow mixes pixels in float32, but copies them with all their bits.
    let keeps_dtype =
        interpolation == "NEAREST" && matches!(dtype, DType::I32 | DType::I64 | DType::F64);
    let filler = b.cast(filler, if keeps_dtype { dtype } else { DType::F32 })?;
    let source = Source::new(b, images, each, filler)?;
    let (at, is_at_infinity) = project(b, transforms, size)?;
    let [y, x] = [0, 1].map(|axis| {
        let at = fold_back(b, &mode, at[axis], source.last[axis])?;
        b.select(is_at_infinity, -2, at)
    });
    let warped = match interpolation.as_str() {
        "NEAREST" => source.nearest(b, [y?, x?])?,
        "BILINEAR" => source.bilinear(b, [y?, x?], |b, _, low| b.add(low, 1), mix_by_weights)?,
        other => bail!("'{other}' is not a kind of interpolation"),
    };
    b.cast(warped, dtype)
}

/// The row and column that each new pixel comes from, and whether it has none.
fn project(b: &mut Builder, transforms: Value, size: Value) -> Result<([Value; 2], Value)> {
    let (mut matrix, size) = (columns(b, transforms, 8)?, extents_in(b, size, 2)?);
    matrix.push(b.scalar(DType::F32, 1.0));
    let (y, x) = (grid_line(b, size[0], 0)?, grid_line(b, size[1], 1)?);
    let mut apply = |row: &[Value]| {
        let (across, down) = (b.mul(row[0], x)?, b.mul(row[1], y)?);
        let linear = b.add(across, down)?;
        b.add(linear, row[2])
    };
    let (x, y, depth) = (
        apply(&matrix[..3])?,
        apply(&matrix[3..6])?,
        apply(&matrix[6..])?,
    );
    Ok(([b.div(y, depth)?, b.div(x, depth)?], b.equal(depth, 0)?))
}

/// Moves coordinates into the image, as a fill mode says.
fn fold_back(b: &mut Builder, mode: &str, at: Value, last: Value) -> Result<Value> {
    let (extent, is_before) = (b.add(last, 1)?, b.less(at, 0)?);
    let moved = match mode {
        "CONSTANT" => return Ok(at),
        "NEAREST" => at,
        "REFLECT" => {
            let (period, size) = (b.mul(extent, 2)?, b.abs(at)?);
            let phase = b.floor_mod(size, period)?;
            let (rest, is_first_half) = (b.sub(period, phase)?, b.less(phase, extent)?);
            let (near, far, is_near) = (
                b.sub(phase, 1)?,
                b.sub(rest, 1)?,
                b.less_equal(phase, extent)?,
            );
            let (before, after) = (
                b.select(is_near, near, rest)?,
                b.select(is_first_half, phase, far)?,
            );
            b.select(is_before, before, after)?
        }
        "WRAP" => {
            // TensorFlow counts the periods by the last pixel, but moves by the whole extent.
            let (size, period) = (b.abs(at)?, b.maximum(last, 1)?);
            let periods = b.div(size, period)?;
            let periods = b.floor(periods)?;
            let (is_after, backwards) = (b.greater(at, last)?, b.sub(-1, periods)?);
            let periods = b.select(is_after, periods, 0)?;
            let periods = b.select(is_before, backwards, periods)?;
            let shift = b.mul(periods, extent)?;
            b.sub(at, shift)?
        }
        other => bail!("'{other}' is not a fill mode"),
    };
    b.clamp(moved, 0, last)
}

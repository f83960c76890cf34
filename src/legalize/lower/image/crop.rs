//! CropAndResize: samples each box on an even grid, which runs from one of its edges to the other.

use super::sample::{Formula, Points, Source, parameters, row_numbers, with_channel_axis};
use super::{float_iota, is_within};
use crate::compose::windows::extents_in;
use crate::legalize::lower::prelude::*;

/// Replaces a coordinate outside the image. It is whole, so that both its neighbours are outside too.
const OUTSIDE: i64 = -1;

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    let [images, boxes, image_indices, size] = n.inputs()?;
    let extrapolation_value = n.attr_or("extrapolation_value", 0f32)?;
    let filler = b.scalar(DType::F32, extrapolation_value.into());
    let [top, left, bottom, right] = parameters(b, boxes)?;
    let [height, width] = extents_in(b, size, 2)?[..].try_into()?;
    let source = Source::new(b, images, image_indices, filler)?;

    let rows = row_numbers(b, height)?;
    let y = coordinates(b, [top, bottom], rows, height, source.last.y)?;
    let columns = float_iota(b, width)?;
    let x = coordinates(b, [left, right], columns, width, source.last.x)?;
    let points = Points { y, x };

    match n.text_or("method", "bilinear")?.as_str() {
        "nearest" => source.nearest(b, points),
        "bilinear" => {
            let crops = source.bilinear(b, points, Formula::Difference)?;
            if !extrapolation_value.is_infinite() {
                return Ok(crops);
            }
            // Mixing infinities gives NaN.
            refill_outside(b, crops, points, filler)
        }
        other => bail!("'{other}' is not a method of sampling"),
    }
}

/// `count` coordinates from one edge of each box to the other, or its middle for one. The edges are fractions of `last`.
fn coordinates(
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

    let side = b.sub(to, from)?;
    let edge_sum = b.add(from, to)?;
    let count = b.cast(count, DType::F32)?;
    let span = b.mul(side, last)?;
    let gaps = b.sub(count, 1)?;
    let middle = b.mul(edge_sum, 0.5)?;

    let has_gaps = b.greater(gaps, 0)?;
    let gaps = b.maximum(gaps, 1)?;
    let first = b.select(has_gaps, from, middle)?;
    let step = b.div(span, gaps)?;

    let start = b.mul(first, last)?;
    let offsets = b.mul(numbers, step)?;
    let coordinates = b.add(start, offsets)?;
    let is_inside = is_within(b, coordinates, last)?;
    b.select(is_inside, coordinates, OUTSIDE)
}

fn refill_outside(b: &mut Builder, crops: Value, points: Points, filler: Value) -> Result<Value> {
    let least = b.minimum(points.y, points.x)?;
    let least = with_channel_axis(b, least)?;
    let is_outside = b.less(least, 0)?;
    b.select(is_outside, filler, crops)
}

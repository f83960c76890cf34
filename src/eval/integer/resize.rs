//! RESIZE_BILINEAR. The kernel keeps the distance between output pixels with ten bits behind the point, so its positions
//! drift from the true ones towards the far edge.

use super::Call;
use super::format::map_integers;
use crate::schema::keys::{ALIGN_CORNERS, HALF_PIXEL_CENTERS};
use crate::tensor::Tensor;
use anyhow::{Context, Result};

/// One pixel, in the kernel's units.
const PIXEL: i64 = 1 << 10;

/// An input row or column, and its share in an output one.
#[derive(Clone, Copy)]
struct Neighbour {
    index: usize,
    weight: i64,
}

pub fn bilinear(call: &Call) -> Result<Tensor> {
    let shape = call.result_shape()?;
    let input = call.tensor(0)?;
    let output = call.output()?;
    let [images, height, width, channels] = input
        .shape()
        .try_into()
        .ok()
        .context("its image must have rank 4")?;
    let rows = neighbours(call, height, shape[1]);
    let columns = neighbours(call, width, shape[2]);

    let stored = map_integers(input, i64::from);
    let mut results = Vec::with_capacity(shape.iter().product());
    let mut sums = vec![0; channels];
    for image in 0..images {
        for (two_rows, two_columns) in rows
            .iter()
            .flat_map(|row| columns.iter().map(move |column| (row, column)))
        {
            sums.fill(0);
            for row in two_rows {
                for column in two_columns {
                    let pixel = (image * height + row.index) * width + column.index;
                    for (sum, value) in sums.iter_mut().zip(&stored[pixel * channels..]) {
                        *sum += value * row.weight * column.weight;
                    }
                }
            }
            results.extend(
                sums.iter()
                    .map(|&sum| rounded(sum) - output.format.zero_point),
            );
        }
    }
    Ok(output.store(&shape, results))
}

fn rounded(sum: i64) -> i32 {
    const WHOLE: i64 = PIXEL * PIXEL;
    ((sum + sum.signum() * (WHOLE / 2)) / WHOLE) as i32
}

/// For each output position of an axis.
fn neighbours(call: &Call, input: usize, output: usize) -> Vec<[Neighbour; 2]> {
    let last = input as i64 - 1;
    let ratio =
        |input: usize, output: usize| (PIXEL * input as i64 + output as i64 / 2) / output as i64;
    let distance = if call.op.attrs.get(ALIGN_CORNERS) && output > 1 {
        ratio(input - 1, output - 1)
    } else {
        ratio(input, output)
    };
    let first = if call.op.attrs.get(HALF_PIXEL_CENTERS) {
        distance / 2 - PIXEL / 2
    } else {
        0
    };

    let around = |position: i64| {
        // The kernel has no upper bound on the first of the two, and reads beyond the row if it has drifted that far.
        let before = (position / PIXEL).clamp(0, last);
        let after = ((position + PIXEL - 1) / PIXEL).clamp(0, last);
        let weight = position - before * PIXEL;
        [
            Neighbour {
                index: before as usize,
                weight: PIXEL - weight,
            },
            Neighbour {
                index: after as usize,
                weight,
            },
        ]
    };
    (0..output as i64)
        .map(|index| around(first + index * distance))
        .collect()
}

//! XLA's general convolution, which models converted from JAX use.

use super::{Convolve, Sliding, conv_2d, conv_3d, spread};
use crate::legalize::lower::layout::Border;
use crate::legalize::lower::prelude::*;
use bytes::Bytes;
use prost::Message;

/// The role of each axis. The tags are those of XLA's `ConvolutionDimensionNumbers`.
#[derive(Message)]
struct Axes {
    #[prost(int64, tag = "3")]
    filter_inputs: i64,
    #[prost(int64, tag = "4")]
    filter_outputs: i64,
    #[prost(int64, repeated, tag = "6")]
    filter_spatial: Vec<i64>,
    #[prost(int64, tag = "7")]
    input_batch: i64,
    #[prost(int64, tag = "8")]
    input_channels: i64,
    #[prost(int64, tag = "9")]
    output_batch: i64,
    #[prost(int64, tag = "10")]
    output_channels: i64,
    #[prost(int64, repeated, tag = "11")]
    input_spatial: Vec<i64>,
    #[prost(int64, repeated, tag = "12")]
    output_spatial: Vec<i64>,
}

impl Axes {
    /// For the input, the filter and the output: their axes in TensorFlow's usual order.
    fn orders(&self) -> Result<[Vec<usize>; 3]> {
        let orders = [
            [
                &[self.input_batch],
                &self.input_spatial[..],
                &[self.input_channels],
            ]
            .concat(),
            [
                &self.filter_spatial[..],
                &[self.filter_inputs, self.filter_outputs],
            ]
            .concat(),
            [
                &[self.output_batch],
                &self.output_spatial[..],
                &[self.output_channels],
            ]
            .concat(),
        ];
        let rank = orders[0].len();
        let is_complete = |order: &Vec<i64>| {
            order.len() == rank && (0..rank as i64).all(|axis| order.contains(&axis))
        };
        ensure!(
            orders.iter().all(is_complete),
            "'dimension_numbers' must name every axis once"
        );
        Ok(orders.map(|order| order.into_iter().map(|axis| axis as usize).collect()))
    }
}

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    // The number of groups follows from the shapes.
    let [x, filter, strides, padding, input_dilations, dilations, _] = n.inputs()?;
    if n.attr_or("batch_group_count", 1i64)? != 1 {
        unsupported!("TFLite's convolutions cannot group the batch");
    }
    let [input_order, filter_order, output_order] =
        Axes::decode(n.attr::<Bytes>("dimension_numbers")?)?.orders()?;
    let (spatial, dtype) = (
        input_order.len() - 2,
        n.attr_or("preferred_element_type", b.dtype(x))?,
    );
    let list = |operand, len, what: &str| {
        let values = b.known_ints(operand, what)?;
        ensure!(values.len() == len, "{what} must have {len} entries");
        Ok(values)
    };
    let (strides, dilations) = (
        list(strides, spatial, "the strides")?,
        list(dilations, spatial, "the dilations")?,
    );
    let padding = list(padding, 2 * spatial, "the padding")?;
    let input_dilations = list(input_dilations, spatial, "the input's dilations")?;

    let (x, filter) = (b.cast(x, dtype)?, b.cast(filter, dtype)?);
    let (mut x, filter) = (
        b.transpose(x, &input_order)?,
        b.transpose(filter, &filter_order)?,
    );
    let mut margins = Vec::new();
    for (axis, (&step, &ends)) in (1..).zip(input_dilations.iter().zip(padding.as_chunks::<2>().0))
    {
        ensure!(step > 0, "the input's dilations must be positive");
        x = spread(b, x, axis, step)?;
        x = crop(b, x, axis, ends.map(|end| end.min(0).saturating_neg()))?;
        margins.push(ends.map(|end| end.max(0)));
    }
    let y = match spatial {
        0..=2 => with_axes(b, conv_2d, [x, filter], &strides, &dilations, &margins)?,
        3 => with_axes(b, conv_3d, [x, filter], &strides, &dilations, &margins)?,
        _ => unsupported!("TFLite's convolutions have at most three spatial axes"),
    };
    let mut back: Vec<_> = (0..output_order.len()).collect();
    back.sort_by_key(|&place| output_order[place]);
    b.transpose(y, &back)
}

/// What negative padding does.
fn crop(b: &mut Builder, x: Value, axis: usize, [before, after]: [i64; 2]) -> Result<Value> {
    if [before, after] == [0, 0] {
        return Ok(x);
    }
    let extent = b.known(
        b.dims(x)?[axis],
        "the size of an axis with negative padding",
    )?;
    let rest = extent.saturating_sub(before).saturating_sub(after);
    ensure!(rest >= 0, "the negative padding exceeds the input");
    b.narrow(x, axis, before, rest)
}

/// Runs a convolution over `N` axes, after adding axes of size one in front of too few.
fn with_axes<const N: usize>(
    b: &mut Builder,
    convolve: Convolve<N>,
    [mut x, mut filter]: [Value; 2],
    strides: &[i64],
    dilations: &[i64],
    margins: &[[i64; 2]],
) -> Result<Value> {
    fn widened<T: Copy, const N: usize>(values: &[T], neutral: T) -> [T; N] {
        std::array::from_fn(|axis| {
            (axis + values.len())
                .checked_sub(N)
                .map_or(neutral, |index| values[index])
        })
    }
    let added: Vec<_> = (1..=(N - strides.len()) as i64).collect();
    for _ in &added {
        (x, filter) = (b.expand_dims(x, 1)?, b.expand_dims(filter, 0)?);
    }
    let border = Border::Explicit(widened(margins, [0, 0]));
    let y = convolve(
        b,
        x,
        filter,
        Sliding {
            strides: widened(strides, 1),
            dilations: widened(dilations, 1),
            border,
        },
    )?;
    b.squeeze(y, &added)
}

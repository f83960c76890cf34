//! XLA's general convolution, which models converted from JAX use.
//!
//! The operands are transposed to TensorFlow's usual order. Two things that TFLite's kernels lack are then done to the
//! input: its dilation inserts zeros, and negative padding crops it. What is left is an ordinary convolution with explicit
//! padding, whose result is transposed to the order asked for.

use super::{Convolve, Sliding, conv_2d, conv_3d, dilate};
use crate::legalize::lower::layout::Border;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::image_dims;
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

/// The axes of each tensor, listed in TensorFlow's usual order.
struct Orders {
    input: Vec<usize>,
    filter: Vec<usize>,
    output: Vec<usize>,
}

impl Axes {
    fn orders(&self) -> Result<Orders> {
        let rank = self.input_spatial.len() + 2;
        let input = image_dims(self.input_batch, &self.input_spatial, self.input_channels);
        let output = image_dims(
            self.output_batch,
            &self.output_spatial,
            self.output_channels,
        );
        let mut filter = self.filter_spatial.clone();
        filter.extend([self.filter_inputs, self.filter_outputs]);

        Ok(Orders {
            input: permutation(&input, rank)?,
            filter: permutation(&filter, rank)?,
            output: permutation(&output, rank)?,
        })
    }
}

fn permutation(order: &[i64], rank: usize) -> Result<Vec<usize>> {
    let is_complete = order.len() == rank && (0..rank as i64).all(|axis| order.contains(&axis));
    ensure!(is_complete, "'dimension_numbers' must name every axis once");
    Ok(order.iter().map(|&axis| axis as usize).collect())
}

fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<_> = (0..permutation.len()).collect();
    inverse.sort_by_key(|&place| permutation[place]);
    inverse
}

/// How the filter moves, with an entry for each spatial axis.
struct Window {
    strides: Vec<i64>,
    dilations: Vec<i64>,
    /// Before and after each axis. None is negative.
    padding: Vec<[i64; 2]>,
}

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    // The number of groups follows from the shapes.
    let [x, filter, strides, padding, input_dilations, dilations, _] = n.inputs()?;
    if n.attr_or("batch_group_count", 1i64)? != 1 {
        unsupported!("TFLite's convolutions cannot group the batch");
    }
    let orders = Axes::decode(n.attr::<Bytes>("dimension_numbers")?)?.orders()?;
    let spatial_rank = orders.input.len() - 2;
    let dtype = n.attr_or("preferred_element_type", b.dtype(x))?;

    let strides = known_list(b, strides, spatial_rank, "the strides")?;
    let dilations = known_list(b, dilations, spatial_rank, "the dilations")?;
    let padding = known_list(b, padding, 2 * spatial_rank, "the padding")?;
    let padding = padding.as_chunks::<2>().0;
    let input_dilations = known_list(b, input_dilations, spatial_rank, "the input's dilations")?;

    let x = b.cast(x, dtype)?;
    let filter = b.cast(filter, dtype)?;
    let x = b.transpose(x, &orders.input)?;
    let filter = b.transpose(filter, &orders.filter)?;
    let x = dilate_and_crop(b, x, &input_dilations, padding)?;

    let window = Window {
        strides,
        dilations,
        padding: padding
            .iter()
            .map(|ends| ends.map(|end| end.max(0)))
            .collect(),
    };
    let y = match spatial_rank {
        0..=2 => with_spatial_rank(b, conv_2d, x, filter, &window)?,
        3 => with_spatial_rank(b, conv_3d, x, filter, &window)?,
        _ => unsupported!("TFLite's convolutions have at most three spatial axes"),
    };
    b.transpose(y, &inverse(&orders.output))
}

/// The `len` values of an operand that has to be constant; `what` names it in a refusal.
fn known_list(b: &Builder, operand: Value, len: usize, what: &str) -> Result<Vec<i64>> {
    let values = b.known_ints(operand, what)?;
    ensure!(values.len() == len, "{what} must have {len} entries");
    Ok(values)
}

/// Applies the input's dilations, and the negative part of its padding.
fn dilate_and_crop(
    b: &mut Builder,
    mut x: Value,
    dilations: &[i64],
    padding: &[[i64; 2]],
) -> Result<Value> {
    for (spatial_axis, &dilation) in dilations.iter().enumerate() {
        ensure!(dilation > 0, "the input's dilations must be positive");
        let axis = spatial_axis + 1;
        let cropping = padding[spatial_axis].map(|end| end.min(0).saturating_neg());
        x = dilate(b, x, axis, dilation)?;
        x = crop(b, x, axis, cropping)?;
    }
    Ok(x)
}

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
fn with_spatial_rank<const N: usize>(
    b: &mut Builder,
    convolve: Convolve<N>,
    mut x: Value,
    mut filter: Value,
    window: &Window,
) -> Result<Value> {
    let missing = N - window.strides.len();
    for _ in 0..missing {
        x = b.expand_dims(x, 1)?;
        filter = b.expand_dims(filter, 0)?;
    }

    let sliding = Sliding {
        strides: padded_in_front(&window.strides, 1),
        dilations: padded_in_front(&window.dilations, 1),
        border: Border::Explicit(padded_in_front(&window.padding, [0, 0])),
    };
    let y = convolve(b, x, filter, sliding)?;

    let added_axes: Vec<_> = (1..=missing as i64).collect();
    b.squeeze(y, &added_axes)
}

/// There are at most `N` values.
fn padded_in_front<T: Copy, const N: usize>(values: &[T], neutral: T) -> [T; N] {
    let mut padded = [neutral; N];
    padded[N - values.len()..].copy_from_slice(values);
    padded
}

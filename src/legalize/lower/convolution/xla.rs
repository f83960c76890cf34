//! XLA's general convolution, which models converted from JAX use.

use crate::compose::convolution::General;
use crate::compose::windows::image_dims;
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

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    // The number of groups follows from the shapes.
    let [x, filter, strides, padding, input_dilations, dilations, _] = n.inputs()?;
    if n.attr_or("batch_group_count", 1i64)? != 1 {
        unsupported!("TFLite's convolutions cannot group the batch");
    }
    let axes = Axes::decode(n.attr::<Bytes>("dimension_numbers")?)?;
    let spatial_rank = axes.input_spatial.len();
    let padding = known_list(b, padding, 2 * spatial_rank, "the padding")?;
    let general = General {
        input_axes: image_dims(axes.input_batch, &axes.input_spatial, axes.input_channels),
        filter_axes: [
            &axes.filter_spatial[..],
            &[axes.filter_inputs, axes.filter_outputs],
        ]
        .concat(),
        output_axes: image_dims(
            axes.output_batch,
            &axes.output_spatial,
            axes.output_channels,
        ),
        strides: known_list(b, strides, spatial_rank, "the strides")?,
        dilations: known_list(b, dilations, spatial_rank, "the dilations")?,
        input_dilations: known_list(b, input_dilations, spatial_rank, "the input's dilations")?,
        padding: padding.as_chunks().0.to_vec(),
    };

    let dtype = n.attr_or("preferred_element_type", b.dtype(x))?;
    let x = b.cast(x, dtype)?;
    let filter = b.cast(filter, dtype)?;
    general.convolve(b, x, filter)
}

/// The `len` values of an operand that has to be constant; `what` names it in a refusal.
fn known_list(b: &Builder, operand: Value, len: usize, what: &str) -> Result<Vec<i64>> {
    let values = b.known_ints(operand, what)?;
    ensure!(values.len() == len, "{what} must have {len} entries");
    Ok(values)
}

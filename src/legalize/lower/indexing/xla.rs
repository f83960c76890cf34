//! XLA's gather, which models converted from JAX use.

use crate::compose::addressing::Addressing;
use crate::compose::slicing::clamp_bounds;
use crate::compose::windows::extents_in;
use crate::ir::Value;
use crate::legalize::node::Node;
use crate::ops::Builder;
use anyhow::Result;
use bytes::Bytes;
use prost::Message;

/// The tags are those of XLA's `GatherDimensionNumbers`.
#[derive(Message)]
struct DimensionNumbers {
    #[prost(int64, repeated, tag = "1")]
    offset_dims: Vec<i64>,
    #[prost(int64, repeated, tag = "2")]
    collapsed_slice_dims: Vec<i64>,
    #[prost(int64, repeated, tag = "3")]
    start_index_map: Vec<i64>,
    #[prost(int64, tag = "4")]
    index_vector_dim: i64,
    #[prost(int64, repeated, tag = "5")]
    operand_batching_dims: Vec<i64>,
    #[prost(int64, repeated, tag = "6")]
    start_indices_batching_dims: Vec<i64>,
}

pub(super) fn gather(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, starts, sizes] = n.inputs()?;
    let numbers = DimensionNumbers::decode(n.attr::<Bytes>("dimension_numbers")?)?;
    let axes = |list: &[i64]| list.iter().map(|&axis| axis as usize).collect();
    let addressing = Addressing {
        window_axes: axes(&numbers.offset_dims),
        collapsed_axes: axes(&numbers.collapsed_slice_dims),
        indexed_axes: axes(&numbers.start_index_map),
        operand_batch_axes: axes(&numbers.operand_batching_dims),
        starts_batch_axes: axes(&numbers.start_indices_batching_dims),
        coordinate_axis: numbers.index_vector_dim as usize,
    };
    let sizes = extents_in(b, sizes, b.rank(x)?)?;
    let starts = clamp_bounds(b, starts)?;
    addressing.gather(b, x, starts, &sizes)
}

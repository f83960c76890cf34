//! Stores pruned weights without their zeros.
//!
//! Each row along the last axis is cut into blocks, and only the blocks with something in them are kept. One table has
//! where each row's blocks start, and another the place of each block in its row. The float dense kernel reads that as it
//! is. Any other op gets its weights from a DENSIFY, which runs once. XNNPACK fails to load a layer that has integer
//! weights straight from a DENSIFY, so those pass a RESHAPE too, which leaves the layer to the built-in kernel.

use crate::ir::{Attrs, Graph, Module, OPAQUE, OpId, STATED_VERSION, Value};
use crate::kernels;
use crate::ops::Roles;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};

/// The lengths that pruning tools and kernels use.
const BLOCK_LENS: [usize; 3] = [1, 4, 16];
/// The sparse form must save this share of the bytes, and what its description and an op take.
const LEAST_SAVING: f64 = 0.2;
const DESCRIPTION_BYTES: usize = 512;
const DENSE_WITH_SPARSE_WEIGHTS: i64 = 8;

pub struct Sparse {
    /// For each row, and for the end: how many blocks lie before it.
    pub row_starts: Vec<u32>,
    /// For each block: its number in its row.
    pub places: Vec<u32>,
    pub bytes: Vec<u8>,
}

impl Sparse {
    /// `block_len` divides the last axis.
    pub fn of(tensor: &Tensor, block_len: usize) -> Sparse {
        let size = tensor.dtype().size();
        let mut sparse = Sparse {
            row_starts: vec![0],
            places: Vec::new(),
            bytes: Vec::new(),
        };
        for row in tensor
            .bytes()
            .chunks(size * tensor.shape()[tensor.rank() - 1])
        {
            for (place, block) in (0..).zip(row.chunks(size * block_len)) {
                if !block.chunks(size).all(is_zero) {
                    sparse.places.push(place);
                    sparse.bytes.extend(block);
                }
            }
            sparse.row_starts.push(sparse.places.len() as u32);
        }
        sparse
    }

    fn file_bytes(&self) -> usize {
        let table_bytes = |table: &[u32]| table.len() * index_size(table);
        self.bytes.len() + table_bytes(&self.row_starts) + table_bytes(&self.places)
    }
}

/// Pruning by a mask leaves floats of minus zero.
fn is_zero(element: &[u8]) -> bool {
    match element {
        [only] => *only == 0,
        [rest @ .., sign] => sign & 0x7f == 0 && rest.iter().all(|&byte| byte == 0),
        [] => true,
    }
}

/// How many bytes each number of a table takes.
pub fn index_size(table: &[u32]) -> usize {
    match table.iter().max() {
        Some(0x1_0000..) => 4,
        Some(0x100..) => 2,
        _ => 1,
    }
}

/// Marks the weights that the writer is to store so, and returns their dtypes.
pub fn mark_sparse(module: &mut Module) -> Vec<DType> {
    let mut dtypes = Vec::new();
    for graph in &mut module.graphs {
        for id in graph.op_ids().collect::<Vec<_>>() {
            if let Some(weights) = weights_of(graph, id)
                && graph.sparse_block_len(weights).is_none()
                && let Some(block_len) = best_block_len(graph, weights)
            {
                mark(graph, id, weights, block_len);
                dtypes.push(graph.dtype(weights));
            }
        }
    }
    dtypes
}

/// The constant that a dense layer or a convolution has as its weights, or that a DEQUANTIZE restores for such.
fn weights_of(graph: &Graph, id: OpId) -> Option<Value> {
    let is_weights_of = |value: Value, id: OpId| {
        let op = graph.op(id);
        matches!(op.code, Code::FullyConnected | Code::Conv2d)
            && Roles::of(op).weights_of(op) == Some(value)
    };
    let op = graph.op(id);
    let weights = match op.code {
        Code::Dequantize => {
            let mut readers = graph.users(op.output());
            readers
                .all(|reader| is_weights_of(op.output(), reader))
                .then_some(op.inputs[0])?
        }
        _ => {
            let weights = Roles::of(op).weights_of(op)?;
            graph
                .users(weights)
                .all(|reader| is_weights_of(weights, reader))
                .then_some(weights)?
        }
    };
    let is_zero_stored_so = graph
        .quantization(weights)
        .is_none_or(|own| own.zero_points.iter().all(|&zero_point| zero_point == 0));
    let has_kernel = matches!(graph.dtype(weights), DType::F32 | DType::F16 | DType::I8);
    (is_zero_stored_so && has_kernel).then_some(weights)
}

/// `None` if no form saves enough.
fn best_block_len(graph: &Graph, weights: Value) -> Option<usize> {
    let tensor = graph
        .as_constant(weights)
        .filter(|own| own.rank() > 1 && !own.is_empty())?;
    let tensor = tensor.materialized();
    let row_len = tensor.shape()[tensor.rank() - 1];
    let lens = BLOCK_LENS
        .into_iter()
        .filter(|&len| row_len.is_multiple_of(len));
    let forms = lens.map(|len| (len, Sparse::of(&tensor, len)));
    // With no block at all, a tensor would not count as a constant.
    let sizes = forms
        .filter(|(_, form)| !form.places.is_empty())
        .map(|(len, form)| (form.file_bytes(), len));
    let (bytes, block_len) = sizes.min()?;
    ((bytes + DESCRIPTION_BYTES) as f64 <= (1.0 - LEAST_SAVING) * tensor.byte_len() as f64)
        .then_some(block_len)
}

/// `first` is the first op that reads `weights`.
fn mark(graph: &mut Graph, first: OpId, weights: Value, block_len: usize) {
    graph.mark_sparse(weights, block_len);
    let readers: Vec<_> = graph.users(weights).collect();
    let reads_sparse = |&id: &OpId| graph.op(id).code == Code::FullyConnected;
    if graph.dtype(weights) == DType::F32 && block_len <= 4 && readers.iter().all(reads_sparse) {
        for id in readers {
            let attrs = graph.op(id).attrs.clone();
            graph.set_attrs(id, attrs.with(STATED_VERSION, DENSE_WITH_SPARSE_WEIGHTS));
        }
        return;
    }

    // The readers keep the version for constant weights.
    for &id in &readers {
        let version = i64::from(kernels::version(graph, graph.op(id)));
        let attrs = graph.op(id).attrs.clone();
        graph.set_attrs(id, attrs.with(STATED_VERSION, version));
    }
    let densify = insert_copy(graph, first, Code::Densify, weights);
    if graph.dtype(weights) == DType::I8 {
        let dense = graph.op(densify).output();
        let sizes = graph.ty(dense).sizes().unwrap_or_default();
        let shape = graph.add_value(Tensor::vector(sizes).cast(DType::I32).into());
        let reshape = insert_copy(graph, first, Code::Reshape, dense);
        graph.set_inputs(reshape, &[dense, shape]);
    }
}

/// Puts an op in front of `before`, whose result takes over all uses of its one operand.
fn insert_copy(graph: &mut Graph, before: OpId, code: Code, operand: Value) -> OpId {
    let results = vec![graph.ty(operand).clone().into()];
    let attrs = Attrs::default().with(OPAQUE, true).with(STATED_VERSION, 1);
    let origin = graph.op(before).origin.clone();
    let id = graph.insert(before, code, &[], attrs, results, origin);
    graph.replace_uses(operand, graph.op(id).output());
    graph.set_inputs(id, &[operand]);
    id
}

//! Writes a subgraph's tensors: their types, their quantization and their data.

use super::buffers::NO_DATA;
use super::{Table, Writer, names, table};
use crate::error::error;
use crate::ir::{Entry, Fact, Graph, Type, Value};
use crate::schema::{Numbered, slot};
use crate::tensor::{DType, Quantization, Tensor};
use crate::tflite::sparse::Sparse;
use crate::tflite::{BLOCKWISE, union_kind};
use anyhow::Result;

/// The index of an operand that is left out.
const NO_TENSOR: i32 = -1;
const OPEN_SIZE: i32 = -1;
const UNPLANNED: i32 = -1;

/// Each value's index among its subgraph's tensors.
pub struct TensorIndices(Vec<i32>);

impl TensorIndices {
    pub fn of(&self, value: Value) -> i32 {
        self.0[value.index()]
    }
}

/// What a file says of a tensor besides its type and its data.
#[derive(Default)]
struct Traits {
    quantization: Option<Table>,
    is_state: bool,
    starting_shape: Option<Vec<usize>>,

    sparse_block_len: Option<usize>,
}

impl Writer {
    pub(super) fn tensors(
        &mut self,
        graph: &Graph,
        entry: Option<&Entry>,
    ) -> Result<(Vec<Table>, TensorIndices)> {
        let named = names::tensors(graph, entry);
        let ports: rustc_hash::FxHashSet<_> = entry
            .iter()
            .flat_map(|_| graph.inputs.iter().chain(graph.outputs()))
            .collect();
        let mut indices = vec![NO_TENSOR; graph.value_capacity()];
        let mut tensors = Vec::new();
        // The scales of blocks are tensors that no op reads. They follow the others.
        let mut scale_tensors = Vec::new();
        for (value, name) in &named {
            indices[value.index()] = tensors.len() as i32;
            let quantization = match graph.quantization(*value) {
                Some(quantization) if let Some(size) = quantization.block_size => {
                    let scales_index = named.len() + scale_tensors.len();
                    let scales = block_scales(graph.ty(*value), quantization, size);
                    scale_tensors.push(self.tensor(
                        &scales.into(),
                        &format!("{name}/scales"),
                        Traits::default(),
                    )?);
                    Some(self.blocks(scales_index, size))
                }
                Some(quantization) => Some(self.quantization(quantization)),
                None => None,
            };
            let traits = Traits {
                quantization,
                is_state: graph.is_state(*value) && !graph.arena_offsets.contains_key(value),
                starting_shape: graph.starting_shapes.get(value).cloned(),
                sparse_block_len: graph.sparse_block_len(*value),
            };
            let is_named = !self.omits_names || ports.contains(value);
            tensors.push(self.tensor(
                graph.fact(*value),
                if is_named { name } else { "" },
                traits,
            )?);
            self.arena_offsets.push(
                graph
                    .arena_offsets
                    .get(value)
                    .map_or(UNPLANNED, |&offset| offset as i32),
            );
        }
        self.arena_offsets
            .extend(scale_tensors.iter().map(|_| UNPLANNED));
        tensors.append(&mut scale_tensors);
        Ok((tensors, TensorIndices(indices)))
    }

    fn tensor(&mut self, fact: &Fact, name: &str, traits: Traits) -> Result<Table> {
        let Traits {
            quantization,
            is_state,
            starting_shape,
            sparse_block_len,
        } = traits;
        let mut sparsity = None;
        let buffer = match (&fact.constant, sparse_block_len) {
            (Some(tensor), Some(block_len)) => {
                let sparse = Sparse::of(tensor, block_len);
                sparsity = Some(self.sparsity(&sparse, tensor.shape(), block_len));
                self.buffer(&Tensor::vector(sparse.bytes))?
            }
            (Some(tensor), None) => self.buffer(tensor)?,
            (None, _) => NO_DATA,
        };
        let dims = fact.ty.dims.iter().flatten();
        let sizes: Vec<_> = dims
            .map(|dim| dim.value().map_or(Ok(OPEN_SIZE), i32::try_from))
            .collect::<Result<_, _>>()?;

        let out = &mut self.out;
        let name = (!name.is_empty()).then(|| out.create_string(name));
        // An open size starts as 1, unless another has been picked. Only the signature shows that it is open.
        let start = |axis: usize| {
            starting_shape
                .as_ref()
                .and_then(|shape| shape.get(axis))
                .map_or(1, |&size| size as i32)
        };
        let shape = out.create_vector_from_iter(
            sizes
                .iter()
                .enumerate()
                .map(|(axis, &size)| if size == OPEN_SIZE { start(axis) } else { size }),
        );
        let signature = sizes
            .contains(&OPEN_SIZE)
            .then(|| out.create_vector(&sizes));
        Ok(table(out, |out| {
            out.push_slot_always(slot::tensor::SHAPE, shape);
            out.push_slot(slot::tensor::BUFFER, buffer, NO_DATA);
            if let Some(name) = name {
                out.push_slot_always(slot::tensor::NAME, name);
            }
            if let Some(signature) = signature {
                out.push_slot_always(slot::tensor::SHAPE_SIGNATURE, signature);
            }
            if let Some(quantization) = quantization {
                out.push_slot_always(slot::tensor::QUANTIZATION, quantization);
            }
            if let Some(sparsity) = sparsity {
                out.push_slot_always(slot::tensor::SPARSITY, sparsity);
            }
            out.push_slot(slot::tensor::TYPE, fact.ty.dtype.number() as i8, 0);
            out.push_slot(slot::tensor::IS_VARIABLE, is_state, false);
            out.push_slot(slot::tensor::HAS_RANK, fact.ty.dims.is_some(), false);
        }))
    }

    fn buffer(&mut self, tensor: &Tensor) -> Result<u32> {
        let flat = if tensor.dtype() == DType::String {
            pack_strings(tensor)?
        } else {
            tensor.reshaped(&[tensor.len()])
        };
        Ok(if flat.is_empty() {
            NO_DATA
        } else {
            self.buffers.index_of(flat)
        })
    }

    fn quantization(&mut self, quantization: &Quantization) -> Table {
        use slot::quantization_parameters::{QUANTIZED_DIMENSION, SCALE, ZERO_POINT};
        let scales = self.out.create_vector(&quantization.scales);
        let zero_points = self.out.create_vector(&quantization.zero_points);
        table(&mut self.out, |out| {
            out.push_slot_always(SCALE, scales);
            out.push_slot_always(ZERO_POINT, zero_points);
            out.push_slot(QUANTIZED_DIMENSION, quantization.axis as i32, 0);
        })
    }

    fn blocks(&mut self, scales_index: usize, size: usize) -> Table {
        let details = table(&mut self.out, |out| {
            out.push_slot_always(slot::blockwise_quantization::SCALES, scales_index as i32);
            out.push_slot_always(slot::blockwise_quantization::ZERO_POINTS, NO_TENSOR);
            out.push_slot_always(slot::blockwise_quantization::BLOCK_SIZE, size as i32);
        });
        table(&mut self.out, |out| {
            out.push_slot_always(slot::quantization_parameters::DETAILS, details);
            out.push_slot_always(
                union_kind(slot::quantization_parameters::DETAILS),
                BLOCKWISE,
            );
        })
    }
}

/// One float16 for each block of `size` in the last axis.
fn block_scales(ty: &Type, quantization: &Quantization, size: usize) -> Tensor {
    let mut shape = ty.shape().unwrap_or_default();
    if let Some(last) = shape.last_mut() {
        *last /= size;
    }
    Tensor::from_vec(&shape, quantization.scales.clone())
        .cast(DType::F16)
        .materialized()
}

/// The count, the offset of each string and of the end, then the bytes.
fn pack_strings(tensor: &Tensor) -> Result<Tensor> {
    let strings = tensor.strings();
    let mut offset = size_of::<i32>() * (strings.len() + 2);
    let mut header = vec![strings.len(), offset];
    for string in strings {
        offset += string.len();
        header.push(offset);
    }

    let mut bytes = Vec::new();
    for number in header {
        let number = i32::try_from(number)
            .map_err(|_| error!(Unsupported, "a string constant exceeds 2 GiB"))?;
        bytes.extend(number.to_le_bytes());
    }
    bytes.extend(strings.iter().flatten());
    Ok(Tensor::vector(bytes))
}

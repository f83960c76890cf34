//! Writes a subgraph's tensors: their types, their quantization and their data.

use super::{Table, Writer, table};
use crate::error::error;
use crate::ir::{Entry, Fact, Graph};
use crate::schema::{Numbered, slot};
use crate::tensor::{DType, Quantization, Tensor};
use crate::tflite::{BLOCKWISE, names};
use anyhow::Result;

impl Writer {
    /// Also returns each value's index among the tensors.
    pub(super) fn tensors(
        &mut self,
        graph: &Graph,
        entry: Option<&Entry>,
    ) -> Result<(Vec<Table>, Vec<i32>)> {
        let (named, mut ids) = (
            names::tensors(graph, entry),
            vec![-1; graph.value_capacity()],
        );
        // The scales of blocks are tensors that no op reads. They follow the others.
        let (mut tensors, mut scales) = (Vec::new(), Vec::new());
        for (value, name) in &named {
            ids[value.index()] = tensors.len() as i32;
            let quantization = match graph.quantization(*value) {
                Some(by) if let Some(size) = by.block_size => {
                    let mut shape = graph.ty(*value).shape().unwrap_or_default();
                    shape.last_mut().into_iter().for_each(|last| *last /= size);
                    let halves = Tensor::from_vec(&shape, by.scales.clone())
                        .cast(DType::F16)
                        .materialized();
                    scales.push(self.tensor(
                        &halves.into(),
                        &format!("{name}/scales"),
                        None,
                        false,
                    )?);
                    Some(self.blocks(named.len() + scales.len() - 1, size))
                }
                by => by.map(|by| self.quantization(by)),
            };
            tensors.push(self.tensor(
                graph.fact(*value),
                name,
                quantization,
                graph.is_state(*value),
            )?);
        }
        Ok(([tensors, scales].concat(), ids))
    }

    fn tensor(
        &mut self,
        fact: &Fact,
        name: &str,
        quantization: Option<Table>,
        is_state: bool,
    ) -> Result<Table> {
        let (ty, buffer) = (
            &fact.ty,
            fact.constant
                .as_ref()
                .map_or(Ok(0), |tensor| self.buffer(tensor))?,
        );
        let sizes: Vec<_> = ty
            .dims
            .iter()
            .flatten()
            .map(|dim| dim.value().map_or(Ok(-1), i32::try_from))
            .collect::<Result<_, _>>()?;
        let out = &mut self.out;
        let name = out.create_string(name);
        let shape = out.create_vector_from_iter(sizes.iter().map(|size| size.abs()));
        let signature = sizes.contains(&-1).then(|| out.create_vector(&sizes));
        Ok(table(out, |out| {
            out.push_slot_always(slot::tensor::SHAPE, shape);
            out.push_slot(slot::tensor::BUFFER, buffer, 0);
            out.push_slot_always(slot::tensor::NAME, name);
            signature.into_iter().for_each(|signature| {
                out.push_slot_always(slot::tensor::SHAPE_SIGNATURE, signature)
            });
            quantization
                .into_iter()
                .for_each(|table| out.push_slot_always(slot::tensor::QUANTIZATION, table));
            out.push_slot(slot::tensor::TYPE, ty.dtype.number() as i8, 0);
            out.push_slot(slot::tensor::IS_VARIABLE, is_state, false);
            out.push_slot(slot::tensor::HAS_RANK, ty.dims.is_some(), false);
        }))
    }

    fn buffer(&mut self, tensor: &Tensor) -> Result<u32> {
        let flat = if tensor.dtype() == DType::String {
            pack_strings(tensor)?
        } else {
            tensor.reshaped(&[tensor.len()])
        };
        Ok(if flat.is_empty() {
            0
        } else {
            self.flat_buffer(flat)
        })
    }

    fn quantization(&mut self, quantization: &Quantization) -> Table {
        let (scales, zero_points) = (
            self.out.create_vector(&quantization.scales),
            self.out.create_vector(&quantization.zero_points),
        );
        table(&mut self.out, |out| {
            out.push_slot_always(slot::quantization_parameters::SCALE, scales);
            out.push_slot_always(slot::quantization_parameters::ZERO_POINT, zero_points);
            out.push_slot(
                slot::quantization_parameters::QUANTIZED_DIMENSION,
                quantization.axis as i32,
                0,
            );
        })
    }

    fn blocks(&mut self, scales_index: usize, size: usize) -> Table {
        let details = table(&mut self.out, |out| {
            out.push_slot_always(slot::blockwise_quantization::SCALES, scales_index as i32);
            out.push_slot_always(slot::blockwise_quantization::ZERO_POINTS, -1);
            out.push_slot_always(slot::blockwise_quantization::BLOCK_SIZE, size as i32);
        });
        table(&mut self.out, |out| {
            out.push_slot_always(slot::quantization_parameters::DETAILS, details);
            out.push_slot_always(slot::quantization_parameters::DETAILS - 2, BLOCKWISE);
        })
    }
}

/// The count, the offset of each string and of the end, then the bytes.
fn pack_strings(tensor: &Tensor) -> Result<Tensor> {
    let strings = tensor.strings();
    let header = 4 * (strings.len() + 2);
    let ends = strings.iter().scan(header, |end, string| {
        Some(*end + string.len()).inspect(|&next| *end = next)
    });
    let mut bytes = Vec::new();
    for number in [strings.len(), header].into_iter().chain(ends) {
        bytes.extend(
            i32::try_from(number)
                .map_err(|_| error!(Unsupported, "a string constant exceeds 2 GiB"))?
                .to_le_bytes(),
        );
    }
    bytes.extend(strings.iter().flatten());
    Ok(Tensor::vector(bytes))
}

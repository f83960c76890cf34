//! Reads a tensor: its type, its quantization and its data.

use super::sparse;
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::slot::quantization_parameters::{
    DETAILS, QUANTIZED_DIMENSION, SCALE, ZERO_POINT,
};
use crate::schema::{Numbered, TensorType, slot};
use crate::tensor::{DType, Quantization, Tensor, checked_len};
use crate::tflite::table::Table;
use crate::tflite::{BLOCKWISE, union_kind};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;

/// Sparse weights are expanded in memory.
const MOST_DENSIFIED_BYTES: usize = 1 << 30;

pub fn ty(tensor: Table) -> Result<Type> {
    let dtype = dtype(tensor)?;
    let shape = tensor.ints(slot::tensor::SHAPE)?;
    let signature = tensor.ints(slot::tensor::SHAPE_SIGNATURE)?;
    let least_sizes: Vec<_> = shape.iter().map(|&size| size.max(1) as usize).collect();
    checked_len(&least_sizes)?;
    if shape.is_empty() && tensor.scalar(slot::tensor::HAS_RANK, 0u8)? == 0 {
        return Ok(Type::unranked(dtype));
    }

    let is_open = |axis: usize| signature.len() == shape.len() && signature[axis] < 0;
    let dim = |axis| {
        if is_open(axis) {
            Dim::fresh()
        } else {
            Dim::from_declared(shape[axis])
        }
    };
    Ok(Type::new(
        dtype,
        (0..shape.len()).map(dim).collect::<Vec<_>>(),
    ))
}

fn dtype(tensor: Table) -> Result<DType> {
    let number = tensor.scalar(slot::tensor::TYPE, 0i8)?.into();
    let Some(dtype) = DType::from_number(number) else {
        let name =
            TensorType::from_number(number).map_or(number.to_string(), |ty| format!("{ty:?}"));
        unsupported!("tf2lite cannot read its type, {name}");
    };
    Ok(dtype)
}

/// `constant_at` gives the data of another tensor of the subgraph, by its index.
pub fn quantization(
    tensor: Table,
    ty: &Type,
    constant_at: impl Fn(i64) -> Result<Tensor>,
) -> Result<Option<Quantization>> {
    let Some(parameters) = tensor.table(slot::tensor::QUANTIZATION)? else {
        return Ok(None);
    };
    let can_have_blocks = ty.dtype.is_integer() && ty.count().is_some_and(|count| count > 0);
    let quantization = match (
        parameters.scalar(union_kind(DETAILS), 0u8)?,
        parameters.table(DETAILS)?,
    ) {
        (0, _) => by_tensor_or_channel(parameters, ty)?,
        (BLOCKWISE, Some(details)) if can_have_blocks => {
            Some(by_blocks(parameters, details, constant_at)?)
        }
        _ => unsupported!("tf2lite cannot read multi-axis or custom quantization"),
    };
    let Some(quantization) = quantization else {
        return Ok(None);
    };

    let shape: Vec<_> = ty
        .sizes()
        .unwrap_or_default()
        .iter()
        .map(|&size| size as usize)
        .collect();
    ensure!(
        quantization.fits(&shape),
        "its scales do not match its shape"
    );
    Ok(Some(quantization))
}

fn by_tensor_or_channel(parameters: Table, ty: &Type) -> Result<Option<Quantization>> {
    let scales = parameters.vector::<f32>(SCALE)?;
    let mut zero_points = parameters.vector::<i64>(ZERO_POINT)?;
    if scales.is_empty() || !ty.dtype.is_integer() {
        return Ok(None);
    }
    if zero_points.len() <= 1 {
        zero_points.resize(scales.len(), zero_points.first().copied().unwrap_or(0));
    }
    // Old converters gave a depthwise bias the axis of its filter.
    let has_one_choice = scales.len() == 1 || ty.rank() == Some(1);
    let axis = if has_one_choice {
        0
    } else {
        parameters.scalar(QUANTIZED_DIMENSION, 0i32)? as usize
    };
    Ok(Some(Quantization {
        scales,
        zero_points,
        axis,
        block_size: None,
    }))
}

fn by_blocks(
    parameters: Table,
    details: Table,
    constant_at: impl Fn(i64) -> Result<Tensor>,
) -> Result<Quantization> {
    use slot::blockwise_quantization::{BLOCK_SIZE, SCALES, ZERO_POINTS};
    let scales = constant_at(details.scalar(SCALES, 0i32)?.into()).context("its scales")?;
    let is_symmetric = match details.scalar(ZERO_POINTS, 0i32)? {
        ..0 => true,
        index => {
            constant_at(index.into())
                .context("its zero points")?
                .uniform_value()
                == Some(0.0)
        }
    };
    let is_within_rows = parameters.scalar(QUANTIZED_DIMENSION, 0i32)? == 0;
    if scales.dtype() != DType::F16 || !is_within_rows || !is_symmetric {
        unsupported!(
            "tf2lite reads blocks only as the kernels do: within rows, with float16 scales and no zero points"
        );
    }
    let size = details.scalar(BLOCK_SIZE, 0i32)?.max(0) as usize;
    Ok(Quantization::in_blocks(scales.values().into_owned(), size))
}

pub fn constant(tensor: Table, dtype: DType, data: Bytes) -> Result<Tensor> {
    let sizes = tensor.ints(slot::tensor::SHAPE)?.into_iter();
    let shape: Option<Vec<_>> = sizes.map(|size| usize::try_from(size).ok()).collect();
    let shape = shape.context("it has data, but no fixed shape")?;
    let len = checked_len(&shape)?;

    if let Some(sparsity) = tensor.table(slot::tensor::SPARSITY)? {
        let can_expand = dtype.size() > 0 && len * dtype.size() <= MOST_DENSIFIED_BYTES;
        ensure!(can_expand, "it cannot be expanded from its sparse form");
        return sparse::densify(sparsity, &shape, dtype, &data)
            .context("its sparse form is inconsistent");
    }
    let too_short = || format!("its data is too short for {dtype}{shape:?}");
    if dtype == DType::String {
        let strings = unpack_strings(&data, len).with_context(too_short)?;
        return Ok(Tensor::from_strings(&shape, strings));
    }
    if dtype.is_packed() {
        return Tensor::from_bytes(dtype, &shape, unpack_nibbles(&data, len, dtype));
    }
    let elements = data.get(..len * dtype.size()).with_context(too_short)?;
    Tensor::from_bytes(dtype, &shape, data.slice_ref(elements))
}

/// The data holds the count, the offset of each string and of the end, then the bytes.
fn unpack_strings(data: &Bytes, count: usize) -> Option<Vec<Bytes>> {
    let offset = |index: usize| {
        let field = data.get(size_of::<u32>() * (index + 1)..)?.first_chunk()?;
        Some(u32::from_le_bytes(*field) as usize)
    };
    let string = |index| Some(data.slice_ref(data.get(offset(index)?..offset(index + 1)?)?));
    (0..count).map(string).collect()
}

/// Gives each 4-bit element a byte. The low half of a byte comes first.
fn unpack_nibbles(data: &[u8], count: usize, dtype: DType) -> Bytes {
    let high_half = |byte: u8| {
        if dtype.is_unsigned() {
            byte >> 4
        } else {
            (byte as i8 >> 4) as u8
        }
    };
    data.iter()
        .flat_map(|&byte| [byte << 4, byte])
        .take(count)
        .map(high_half)
        .collect()
}

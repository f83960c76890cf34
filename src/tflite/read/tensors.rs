//! Reads a tensor: its type, its quantization and its data.

use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::{Numbered, TensorType, slot};
use crate::tensor::{DType, Quantization, Tensor, checked_len, row_major_strides};
use crate::tflite::BLOCKWISE;
use crate::tflite::table::Table;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;

/// Sparse weights are expanded in memory.
const MOST_DENSIFIED_BYTES: usize = 1 << 30;

pub fn ty(tensor: Table) -> Result<Type> {
    let number = tensor.scalar(slot::tensor::TYPE, 0i8)?.into();
    let Some(dtype) = DType::from_number(number) else {
        unsupported!(
            "tf2lite cannot read its type, {}",
            TensorType::from_number(number).map_or(number.to_string(), |ty| format!("{ty:?}"))
        );
    };
    let (shape, signature) = (
        tensor.ints(slot::tensor::SHAPE)?,
        tensor.ints(slot::tensor::SHAPE_SIGNATURE)?,
    );
    checked_len(
        &shape
            .iter()
            .map(|&size| size.max(1) as usize)
            .collect::<Vec<_>>(),
    )?;
    let is_open = |axis: usize| signature.len() == shape.len() && signature[axis] < 0;
    let dims: Vec<_> = (0..shape.len())
        .map(|axis| {
            if is_open(axis) {
                Dim::fresh()
            } else {
                Dim::from_declared(shape[axis])
            }
        })
        .collect();
    let has_rank = !dims.is_empty() || tensor.scalar(slot::tensor::HAS_RANK, 0u8)? != 0;
    Ok(if has_rank {
        Type::new(dtype, dims)
    } else {
        Type::unranked(dtype)
    })
}

/// `constant_at` gives the data of another tensor of the subgraph, by its index.
pub fn quantization(
    tensor: Table,
    ty: &Type,
    constant_at: impl Fn(i64) -> Result<Tensor>,
) -> Result<Option<Quantization>> {
    use slot::quantization_parameters::*;
    let Some(parameters) = tensor.table(slot::tensor::QUANTIZATION)? else {
        return Ok(None);
    };
    let fitting = |quantization: Quantization| {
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
    };
    match (
        parameters.scalar(DETAILS - 2, 0u8)?,
        parameters.table(DETAILS)?,
    ) {
        (0, _) => {}
        (BLOCKWISE, Some(details))
            if ty.dtype.is_integer() && ty.count().is_some_and(|count| count > 0) =>
        {
            return fitting(blocks(
                details,
                parameters.scalar(QUANTIZED_DIMENSION, 0i32)?,
                constant_at,
            )?);
        }
        _ => unsupported!("tf2lite cannot read multi-axis or custom quantization"),
    }
    let (scales, mut zero_points) = (
        parameters.vector::<f32>(SCALE)?,
        parameters.vector::<i64>(ZERO_POINT)?,
    );
    if scales.is_empty() || !ty.dtype.is_integer() {
        return Ok(None);
    }
    if zero_points.len() <= 1 {
        zero_points.resize(scales.len(), zero_points.first().copied().unwrap_or(0));
    }
    // Old converters gave a depthwise bias the axis of its filter.
    let axis = if scales.len() == 1 || ty.rank() == Some(1) {
        0
    } else {
        parameters.scalar(QUANTIZED_DIMENSION, 0i32)? as usize
    };
    fitting(Quantization {
        scales,
        zero_points,
        axis,
        block_size: None,
    })
}

fn blocks(
    details: Table,
    axis: i32,
    constant_at: impl Fn(i64) -> Result<Tensor>,
) -> Result<Quantization> {
    use slot::blockwise_quantization::*;
    let scales = constant_at(details.scalar(SCALES, 0i32)?.into()).context("its scales")?;
    let zero_points = Some(details.scalar(ZERO_POINTS, 0i32)?).filter(|&index| index >= 0);
    let zero_points = zero_points
        .map(|index| constant_at(index.into()))
        .transpose()
        .context("its zero points")?;
    if scales.dtype() != DType::F16
        || axis != 0
        || zero_points.is_some_and(|own| own.uniform_value() != Some(0.0))
    {
        unsupported!(
            "tf2lite reads blocks only as the kernels do: within rows, with float16 scales and no zero points"
        );
    }
    Ok(Quantization::in_blocks(
        scales.values().into_owned(),
        details.scalar(BLOCK_SIZE, 0i32)?.max(0) as usize,
    ))
}

pub fn constant(tensor: Table, dtype: DType, data: Bytes) -> Result<Tensor> {
    let shape: Result<Vec<_>, _> = tensor
        .ints(slot::tensor::SHAPE)?
        .into_iter()
        .map(usize::try_from)
        .collect();
    let shape = shape.ok().context("it has data, but no fixed shape")?;
    let len = checked_len(&shape)?;
    let short = || format!("its data is too short for {dtype}{shape:?}");
    if let Some(sparsity) = tensor.table(slot::tensor::SPARSITY)? {
        ensure!(
            dtype.size() > 0 && len * dtype.size() <= MOST_DENSIFIED_BYTES,
            "it cannot be expanded from its sparse form"
        );
        return densify(sparsity, &shape, dtype, &data).context("its sparse form is inconsistent");
    }
    match dtype {
        DType::String if len == 0 => Ok(Tensor::from_strings(&shape, Vec::new())),
        DType::String => {
            let offset = |index: usize| {
                Some(u32::from_le_bytes(*data.get(4 * (index + 1)..)?.first_chunk()?) as usize)
            };
            let strings = (0..len)
                .map(|index| Some(data.slice_ref(data.get(offset(index)?..offset(index + 1)?)?)));
            Ok(Tensor::from_strings(
                &shape,
                strings.collect::<Option<_>>().with_context(short)?,
            ))
        }
        dtype if dtype.is_packed() => {
            let widen = |high: u8| {
                if dtype.is_unsigned() {
                    high >> 4
                } else {
                    (high as i8 >> 4) as u8
                }
            };
            Tensor::from_bytes(
                dtype,
                &shape,
                data.iter()
                    .flat_map(|&byte| [byte << 4, byte])
                    .take(len)
                    .map(widen)
                    .collect(),
            )
        }
        _ => Tensor::from_bytes(
            dtype,
            &shape,
            data.slice_ref(data.get(..len * dtype.size()).with_context(short)?),
        ),
    }
}

fn densify(sparsity: Table, shape: &[usize], dtype: DType, data: &[u8]) -> Option<Tensor> {
    use slot::{dimension_metadata::*, sparsity_parameters::*};
    let numbers = |slot| {
        sparsity.ints(slot).ok().map(|values| {
            values
                .into_iter()
                .map(|value| value as usize)
                .collect::<Vec<_>>()
        })
    };
    let (order, blocked, levels) = (
        numbers(TRAVERSAL_ORDER)?,
        numbers(BLOCK_MAP)?,
        sparsity.tables(DIM_METADATA).ok()?,
    );
    let dense_size = |level: &Table| usize::try_from(level.scalar(DENSE_SIZE, 0i32).ok()?).ok();

    // How far one step moves in the dense tensor: along each axis of whole blocks, then along each axis within a block.
    let mut steps = row_major_strides(shape);
    for (index, &axis) in blocked.iter().enumerate() {
        let block =
            dense_size(levels.get(order.iter().position(|&own| own == shape.len() + index)?)?)?;
        steps.push(*steps.get(axis)?);
        steps[axis] = steps[axis].checked_mul(block)?;
    }
    let (mut positions, mut dense) = (
        vec![0usize],
        vec![0; shape.iter().product::<usize>() * dtype.size()],
    );
    for (level, &axis) in levels.iter().zip(&order) {
        let is_dense = level.scalar(FORMAT, 0u8).ok()? == 0;
        let [segments, indices] = [ARRAY_SEGMENTS, ARRAY_INDICES]
            .map(|slot| index_vector(level, slot).unwrap_or_default());
        let (step, mut next) = (*steps.get(axis)?, Vec::new());
        for (parent, position) in positions.into_iter().enumerate() {
            let children = if is_dense {
                0..dense_size(level)?
            } else {
                *segments.get(parent)?..*segments.get(parent + 1)?
            };
            (next.len() + children.len() <= dense.len()).then_some(())?;
            for child in children {
                next.push(
                    position.checked_add(
                        if is_dense {
                            child
                        } else {
                            *indices.get(child)?
                        }
                        .checked_mul(step)?,
                    )?,
                );
            }
        }
        positions = next;
    }
    for (position, element) in positions.into_iter().zip(data.chunks_exact(dtype.size())) {
        dense
            .get_mut(position.checked_mul(element.len())?..)?
            .get_mut(..element.len())?
            .copy_from_slice(element);
    }
    Tensor::from_bytes(dtype, shape, dense.into()).ok()
}

fn index_vector(level: &Table, slot: u16) -> Option<Vec<usize>> {
    let (vector, values) = (level.table(slot).ok()??, slot::int32_vector::VALUES);
    Some(match level.scalar(slot - 2, 0u8).ok()? {
        1 => vector
            .vector::<u32>(values)
            .ok()?
            .into_iter()
            .map(|value| value as usize)
            .collect(),
        2 => vector
            .vector::<u16>(values)
            .ok()?
            .into_iter()
            .map(usize::from)
            .collect(),
        _ => vector
            .vector::<u8>(values)
            .ok()?
            .into_iter()
            .map(usize::from)
            .collect(),
    })
}

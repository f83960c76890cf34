//! TensorFlow's dtypes, shapes and constants as ours.

use super::proto::{self, DataType};
use crate::error::unsupported;
use crate::tensor::{DType, Element, Tensor, checked_len};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;

/// Each string of a constant takes memory, however few bytes describe it.
const MAX_STRINGS: usize = 1 << 24;
/// The number of a reference variable's dtype is that of its elements plus this.
pub const REFERENCE_OFFSET: i32 = 100;

pub fn dtype(number: i32) -> Result<DType> {
    use DataType::*;
    let plain = if number > REFERENCE_OFFSET {
        number - REFERENCE_OFFSET
    } else {
        number
    };
    let plain = DataType::try_from(plain).with_context(|| format!("unknown dtype {number}"))?;
    Ok(match plain {
        DtFloat => DType::F32,
        DtDouble => DType::F64,
        DtHalf => DType::F16,
        DtBfloat16 => DType::BF16,
        DtInt8 | DtQint8 => DType::I8,
        DtInt16 | DtQint16 => DType::I16,
        DtInt32 | DtQint32 => DType::I32,
        DtInt64 => DType::I64,
        DtUint8 | DtQuint8 => DType::U8,
        DtUint16 | DtQuint16 => DType::U16,
        DtUint32 => DType::U32,
        DtUint64 => DType::U64,
        DtBool => DType::Bool,
        DtString => DType::String,
        DtComplex64 => DType::C64,
        DtComplex128 => DType::C128,
        DtResource => DType::Resource,
        DtVariant => DType::Variant,
        other => unsupported!("TFLite's kernels have no dtype {}", other.as_str_name()),
    })
}

/// The shape of stored data, which must be fully known.
pub fn static_shape(shape: Option<&proto::Shape>) -> Result<Vec<usize>> {
    let sizes: Vec<_> = shape
        .iter()
        .flat_map(|shape| &shape.dim)
        .map(|dim| dim.size)
        .collect();
    let extents: Result<Vec<_>, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
    let extents = extents
        .ok()
        .with_context(|| format!("a constant cannot have the shape {sizes:?}"))?;
    checked_len(&extents)?;
    Ok(extents)
}

pub fn constant(proto: &proto::Tensor) -> Result<Tensor> {
    let dtype = dtype(proto.dtype)?;
    let shape = static_shape(proto.tensor_shape.as_ref())?;
    let len: usize = shape.iter().product();
    match dtype {
        DType::Resource | DType::Variant => {
            unsupported!("a constant of type {dtype} cannot be stored")
        }
        DType::String => ensure!(
            len <= MAX_STRINGS,
            "{len} strings are past the limit of {MAX_STRINGS} in a constant"
        ),
        _ => {}
    }
    if dtype == DType::String {
        crate::budget::admit_constants((len * size_of::<Bytes>()) as u64, 0)?;
    }
    if !proto.tensor_content.is_empty() {
        return match dtype {
            DType::String => strings(&shape, proto.tensor_content.clone(), 0),
            _ => Tensor::from_bytes(dtype, &shape, proto.tensor_content.clone()),
        };
    }
    filled(listed_values(proto, dtype)?, &shape)
}

/// TensorFlow drops surplus values, and repeats the last one where there are too few.
fn filled(listed: Tensor, shape: &[usize]) -> Result<Tensor> {
    let len = shape.iter().product();
    Ok(match listed.len() {
        0 => Tensor::zeros(listed.dtype(), shape),
        1 => listed.reshaped(&[]).broadcast(shape),
        count if count == len => listed.reshaped(shape),
        count if count > len => listed.take(shape, len, [0]),
        _ if listed.dtype() != DType::String => Tensor::filled(&listed, shape),
        count => {
            let missing = len - count;
            let rest = listed.take(&[], 1, [count - 1]).broadcast(&[missing]);
            Tensor::join(&[listed, rest], shape, [(0, 0, count), (1, 0, missing)])
        }
    })
}

fn listed_values(proto: &proto::Tensor, dtype: DType) -> Result<Tensor> {
    fn reinterpret<T: Element>(values: Vec<T>, dtype: DType) -> Result<Tensor> {
        let bytes = Tensor::vector(values).bytes();
        Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], bytes)
    }
    match dtype {
        DType::F32 => reinterpret(proto.float_val.clone(), dtype),
        DType::F64 => reinterpret(proto.double_val.clone(), dtype),
        DType::C64 => reinterpret(proto.scomplex_val.clone(), dtype),
        DType::C128 => reinterpret(proto.dcomplex_val.clone(), dtype),
        DType::F16 | DType::BF16 => reinterpret(
            proto.half_val.iter().map(|&bits| bits as u16).collect(),
            dtype,
        ),
        DType::Bool => reinterpret(
            proto.bool_val.iter().map(|&flag| u8::from(flag)).collect(),
            dtype,
        ),
        DType::I64 => reinterpret(proto.int64_val.clone(), dtype),
        DType::U32 if proto.int_val.is_empty() => reinterpret(proto.uint32_val.clone(), dtype),
        DType::U64 => reinterpret(proto.uint64_val.clone(), dtype),
        DType::String => Ok(Tensor::from_strings(
            &[proto.string_val.len()],
            proto.string_val.clone(),
        )),
        _ => Ok(Tensor::vector(proto.int_val.clone()).cast(dtype)),
    }
}

/// Decodes all the lengths, then `gap` bytes that are skipped, then all the strings.
pub fn strings(shape: &[usize], mut bytes: Bytes, gap: usize) -> Result<Tensor> {
    let damaged = "the data of a string tensor is cut short";
    let lengths =
        (0..shape.iter().product()).map(|_: usize| prost::encoding::decode_varint(&mut bytes));
    let lengths: Vec<u64> = lengths.collect::<Result<_, _>>().ok().context(damaged)?;
    let mut next = |len: u64| {
        (len <= bytes.len() as u64)
            .then(|| bytes.split_to(len as usize))
            .context(damaged)
    };
    next(gap as u64)?;
    Ok(Tensor::from_strings(
        shape,
        lengths.into_iter().map(next).collect::<Result<_>>()?,
    ))
}

//! Typed access to a tensor's elements, and conversion between element types.

use super::{DType, Data, Tensor, checked_len};
use crate::budget;
use anyhow::Result;
use bytemuck::Pod;
use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;
use half::{bf16, f16};
use std::borrow::Cow;

/// A Rust number that tensors are built from and read as.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}
elements!(f32: F32, f64: F64, i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    pub fn from_vec<T: Element>(shape: &[usize], values: Vec<T>) -> Tensor {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        Tensor::computed(T::DTYPE, shape, Bytes::from_owner(Owned(values)))
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Tensor {
        Tensor::from_vec(&[values.len()], values)
    }

    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::from_vec(&[], vec![value])
    }

    /// Zeros, false or empty strings.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Tensor {
        let zero = match dtype {
            DType::String => Tensor::from_strings(&[], vec![Bytes::new()]),
            _ => Tensor::scalar(0u8).cast(dtype),
        };
        zero.broadcast(shape)
    }

    /// The same in a shape that a model asks for. Unlike a number, a string takes memory each time that it is repeated.
    pub fn checked_zeros(dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let len = checked_len(shape)?;
        if dtype == DType::String {
            budget::admit_constants(len as u64 * size_of::<Bytes>() as u64, 0)?;
        }
        Ok(Tensor::zeros(dtype, shape))
    }

    /// The elements as `T`, converted if the dtype differs. The dtype must have a fixed size.
    pub fn values<T: Element>(&self) -> Cow<'_, [T]> {
        let in_place = self.stored().filter(|_| self.dtype == T::DTYPE);
        if let Some(values) = in_place.and_then(|bytes| bytemuck::try_cast_slice(bytes).ok()) {
            return Cow::Borrowed(values);
        }
        let mut values = vec![T::zeroed(); self.len()];
        if self.dtype == T::DTYPE {
            self.read(0, bytemuck::cast_slice_mut(&mut values));
        } else {
            convert(
                self.dtype,
                &self.bytes(),
                T::DTYPE,
                bytemuck::cast_slice_mut(&mut values),
            );
        }
        Cow::Owned(values)
    }

    /// The elements in memory of their own, which is aligned, so that [`values`](Self::values) can lend them.
    pub fn copied(&self) -> Tensor {
        let mut words = vec![0u64; self.byte_len().div_ceil(size_of::<u64>())];
        self.read(
            0,
            &mut bytemuck::cast_slice_mut(&mut words)[..self.byte_len()],
        );
        let bytes = Bytes::from_owner(Owned(words)).slice(..self.byte_len());
        Tensor::computed(self.dtype, &self.shape, bytes)
    }

    /// The value that every element of a non-empty real tensor has.
    pub fn uniform_value(&self) -> Option<f64> {
        /// Weights differ within their first few elements, so they are never read whole.
        const PROBED_BYTES: usize = 128;

        let size = self.dtype.size();
        if size == 0 || self.dtype.is_complex() || self.is_empty() {
            return None;
        }
        let repeats = |bytes: &[u8]| bytes[size..] == bytes[..bytes.len() - size];

        let mut buffer = [0; PROBED_BYTES];
        let probe = &mut buffer[..self.byte_len().min(PROBED_BYTES)];
        self.read(0, probe);
        if !repeats(probe) {
            return None;
        }
        let probe_shows_all =
            probe.len() == self.byte_len() || matches!(self.content.data, Data::Splat(_));
        if !probe_shows_all && !repeats(&self.bytes()) {
            return None;
        }

        Some(match load(self.dtype, &probe[..size]) {
            Number::Integer(value) => value as f64,
            Number::Float { real, .. } => real,
        })
    }
}

/// Wide enough to hold any element exactly.
#[derive(Clone, Copy)]
enum Number {
    Integer(i128),
    Float { real: f64, imaginary: f64 },
}

pub(super) fn convert(from: DType, source: &[u8], to: DType, out: &mut [u8]) {
    // Weights and activations take these paths, which are each compiled for their own pair of types.
    macro_rules! specialized {
        ($($from:ident $to:ident),*) => { match (from, to) {
            $((DType::$from, DType::$to) => convert_each(DType::$from, source, DType::$to, out),)*
            _ => convert_each(from, source, to, out),
        } };
    }
    specialized!(F32 F16, F16 F32, F32 F64, F64 F32, I4 F32, I4 I8, I8 F32, U8 F32, I16 F32, I32 I64)
}

#[inline(always)]
fn convert_each(from: DType, source: &[u8], to: DType, out: &mut [u8]) {
    for (element, slot) in source
        .chunks_exact(from.size())
        .zip(out.chunks_exact_mut(to.size()))
    {
        store(load(from, element), to, slot);
    }
}

#[inline(always)]
fn load(dtype: DType, bytes: &[u8]) -> Number {
    use bytemuck::pod_read_unaligned as read;
    let real = |real: f64| Number::Float {
        real,
        imaginary: 0.0,
    };
    match dtype {
        DType::F32 => real(read::<f32>(bytes).into()),
        DType::F64 => real(read(bytes)),
        DType::F16 => real(f16::from_bits(read(bytes)).into()),
        DType::BF16 => real(bf16::from_bits(read(bytes)).into()),
        DType::C64 => Number::Float {
            real: read::<f32>(&bytes[..4]).into(),
            imaginary: read::<f32>(&bytes[4..]).into(),
        },
        DType::C128 => Number::Float {
            real: read(&bytes[..8]),
            imaginary: read(&bytes[8..]),
        },
        DType::I4 | DType::I8 => Number::Integer(read::<i8>(bytes).into()),
        DType::I16 => Number::Integer(read::<i16>(bytes).into()),
        DType::I32 => Number::Integer(read::<i32>(bytes).into()),
        DType::I64 => Number::Integer(read::<i64>(bytes).into()),
        DType::Bool => Number::Integer((bytes[0] != 0).into()),
        _ => Number::Integer(LittleEndian::read_uint(bytes, bytes.len()).into()),
    }
}

#[inline(always)]
fn store(number: Number, dtype: DType, slot: &mut [u8]) {
    let (real, imaginary) = match number {
        Number::Integer(value) if dtype.is_integer() => {
            return slot.copy_from_slice(&value.to_le_bytes()[..slot.len()]);
        }
        Number::Integer(value) => (value as f64, 0.0),
        Number::Float { real, imaginary } => (real, imaginary),
    };
    match dtype {
        DType::F32 => slot.copy_from_slice(&(real as f32).to_le_bytes()),
        DType::F64 => slot.copy_from_slice(&real.to_le_bytes()),
        DType::F16 if f64::from(real as f32) == real => {
            slot.copy_from_slice(&f16::from_f32(real as f32).to_le_bytes())
        }
        DType::F16 => slot.copy_from_slice(&f16::from_f64(real).to_le_bytes()),
        DType::BF16 => slot.copy_from_slice(&bf16::from_f64(real).to_le_bytes()),
        DType::C64 => slot.copy_from_slice(bytemuck::bytes_of(&[real as f32, imaginary as f32])),
        DType::C128 => slot.copy_from_slice(bytemuck::bytes_of(&[real, imaginary])),
        DType::Bool => slot[0] = u8::from(real != 0.0),
        _ => store_saturated(real, dtype, slot),
    }
}

#[inline(always)]
fn store_saturated(real: f64, dtype: DType, slot: &mut [u8]) {
    let is_signed = dtype.is_signed_integer();
    let magnitude_bits = 8 * slot.len() - usize::from(is_signed);
    let lowest = if is_signed { -(1 << magnitude_bits) } else { 0 };
    let highest = (1 << magnitude_bits) - 1;

    let value = (real as i128).clamp(lowest, highest);
    slot.copy_from_slice(&value.to_le_bytes()[..slot.len()]);
}

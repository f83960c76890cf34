//! The attributes of an op.

use super::program::Type;
use crate::error::{printable, unsupported};
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use std::sync::Arc;

/// No list of sizes or axes is longer: it has at most two entries for each axis.
const MOST_INTS: usize = 512;

#[derive(Clone)]
pub enum Attr {
    /// A boolean too.
    Int(i64),
    Float(f64),
    /// A string, a symbol or the name of an enum's value.
    Text(Arc<str>),
    List(Arc<[Attr]>),
    Dict(Attrs),
    Tensor(Tensor),
    /// A tensor that cannot be used, and why. That matters only if it is needed.
    Unusable(Arc<str>),
    /// A kind that no lowering reads.
    Other,
}

#[derive(Clone, Default)]
pub struct Attrs(Arc<[(Arc<str>, Attr)]>);

impl FromIterator<(Arc<str>, Attr)> for Attrs {
    fn from_iter<T: IntoIterator<Item = (Arc<str>, Attr)>>(entries: T) -> Attrs {
        Attrs(entries.into_iter().collect())
    }
}

impl Attrs {
    pub fn entries(&self) -> &[(Arc<str>, Attr)] {
        &self.0
    }

    pub fn get(&self, name: &str) -> Option<&Attr> {
        self.0
            .iter()
            .find(|(own, _)| **own == *name)
            .map(|(_, attr)| attr)
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        match self.get(name) {
            Some(Attr::Text(text)) => Ok(text),
            _ => bail!("it has no '{name}'"),
        }
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        match self.get(name) {
            Some(Attr::Float(number)) => Ok(*number),
            _ => bail!("it has no '{name}'"),
        }
    }

    /// An empty one, if there is none.
    pub fn dict(&self, name: &str) -> Attrs {
        match self.get(name) {
            Some(Attr::Dict(entries)) => entries.clone(),
            _ => Attrs::default(),
        }
    }

    pub fn list(&self, name: &str) -> &[Attr] {
        match self.get(name) {
            Some(Attr::List(items)) => items,
            _ => &[],
        }
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.get(name) {
            Some(Attr::Tensor(tensor)) => Ok(tensor.clone()),
            Some(Attr::Unusable(reason)) => unsupported!("{reason}"),
            _ => bail!("it has no '{name}'"),
        }
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        self.ints(name)?
            .first()
            .copied()
            .with_context(|| format!("it has no '{name}'"))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.ints(name)?.first().copied().unwrap_or(default))
    }

    /// Flattened, and empty if there is none. Sizes and axes all fit 32 bits, so that sums of them cannot overflow.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        let mut numbers = Vec::new();
        if let Some(attr) = self.get(name) {
            flatten(attr, 2, &mut numbers)
                .with_context(|| format!("its '{name}' is not a short list of integers"))?;
        }
        ensure!(
            numbers.iter().all(|&number| i32::try_from(number).is_ok()),
            "its '{name}' does not fit 32 bits"
        );
        Ok(numbers)
    }

    /// `len` numbers, which are all `default` if there are none.
    pub fn ints_or(&self, name: &str, len: usize, default: i64) -> Result<Vec<i64>> {
        let numbers = self.ints(name)?;
        if numbers.is_empty() {
            return Ok(vec![default; len]);
        }
        ensure!(numbers.len() == len, "its '{name}' must have {len} entries");
        Ok(numbers)
    }

    /// Distinct axes below `rank`.
    pub fn axes(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        let axes: Vec<_> = self
            .ints(name)?
            .into_iter()
            .map(|axis| axis as usize)
            .collect();
        let is_valid =
            |(place, axis): (usize, &usize)| *axis < rank && !axes[..place].contains(axis);
        ensure!(
            axes.iter().enumerate().all(is_valid),
            "its '{name}' must be distinct axes below {rank}"
        );
        Ok(axes)
    }
}

fn flatten(attr: &Attr, depth: usize, numbers: &mut Vec<i64>) -> Option<()> {
    match attr {
        Attr::Int(number) => numbers.push(*number),
        Attr::Tensor(tensor) if tensor.len() <= MOST_INTS => {
            numbers.extend(&*tensor.cast(DType::I64).values::<i64>())
        }
        Attr::List(items) if items.len() <= MOST_INTS => {
            items
                .iter()
                .try_for_each(|item| flatten(item, depth.checked_sub(1)?, numbers))?;
        }
        _ => return None,
    }
    (numbers.len() <= MOST_INTS).then_some(())
}

/// The dtype in which values of a declared one are held.
pub fn held_as(declared: DType) -> DType {
    match declared {
        DType::I4 => DType::I8,
        DType::U4 => DType::U8,
        other => other,
    }
}

impl Attr {
    /// A constant of the type `ty`, whose elements `make` gives. A single element stands for all.
    pub fn dense(ty: &Type, make: impl FnOnce(DType, usize) -> Result<Bytes>) -> Result<Attr> {
        let (declared, sizes) = match ty {
            Type::Other(name) => {
                return Ok(Attr::Unusable(
                    format!("TFLite has no type like {}", printable(name)).into(),
                ));
            }
            _ => ty.as_tensor()?,
        };
        ensure!(
            sizes.iter().all(|&size| size >= 0),
            "a constant has an open size"
        );
        let shape: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
        let count: usize = shape.iter().product();
        let dtype = held_as(declared);
        let bytes = make(declared, count)?;
        if count == 0 {
            return Ok(Attr::Tensor(Tensor::zeros(dtype, &shape)));
        }
        if count > 1 && bytes.len() == dtype.size() {
            return Ok(Attr::Tensor(Tensor::filled(
                &Tensor::from_bytes(dtype, &[], bytes)?,
                &shape,
            )));
        }
        Tensor::from_bytes(dtype, &shape, bytes).map(Attr::Tensor)
    }

    /// From elements as MLIR holds them in memory. Most stay where they are.
    pub fn from_raw(ty: &Type, raw: Bytes) -> Result<Attr> {
        Attr::dense(ty, |dtype, count| {
            Ok(match dtype {
                DType::Bool if matches!(raw[..], [0 | 0xff]) => vec![raw[0] & 1].into(),
                DType::Bool if raw.len() == count.div_ceil(8) => (0..count)
                    .map(|bit| raw[bit / 8] >> (bit % 8) & 1)
                    .collect(),
                DType::Bool => raw.iter().map(|&byte| u8::from(byte != 0)).collect(),
                DType::I4 => raw
                    .iter()
                    .map(|&byte| ((byte << 4) as i8 >> 4) as u8)
                    .collect(),
                DType::U4 => raw.iter().map(|&byte| byte & 0xf).collect(),
                _ => raw,
            })
        })
    }
}

//! A list's elements as the rows of one tensor.

use crate::error::unsupported;
use crate::ir::{Dim, Graph, Type, Value};
use crate::legalize::lower::scatter::scatter_update;
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    /// Along an uneven axis, the rows are padded to the largest element so far.
    buffer: Value,
    /// For each axis of the buffer along which elements may differ: a vector of their extents plus one.
    /// So an element that was never written has a zero here too, and its extent of -1 slices a whole row.
    uneven: BTreeMap<usize, Value>,
}

/// What another graph has to know to make a list of the same form.
pub struct Layout {
    pub element: Type,
    pub uneven: BTreeSet<usize>,
}

impl Dense {
    pub fn even(buffer: Value) -> Dense {
        Dense {
            buffer,
            uneven: BTreeMap::new(),
        }
    }

    /// Nothing is written yet. `extents` are those of the buffer.
    pub fn blank(
        b: &mut Builder,
        extents: &[Value],
        dtype: DType,
        uneven: &BTreeSet<usize>,
    ) -> Result<Dense> {
        let uneven = uneven
            .iter()
            .map(|&axis| Ok((axis, fill_zeros(b, &extents[..1], DType::I32)?)));
        Ok(Dense {
            uneven: uneven.collect::<Result<_>>()?,
            buffer: fill_zeros(b, extents, dtype)?,
        })
    }

    pub fn layout(&self, graph: &Graph) -> Layout {
        let ty = graph.ty(self.buffer);
        let dims = ty
            .dims
            .as_ref()
            .map(|dims| dims.iter().skip(1).copied().collect());
        Layout {
            element: Type {
                dims,
                dtype: ty.dtype,
            },
            uneven: self.uneven.keys().copied().collect(),
        }
    }

    pub fn carriers(&self) -> Vec<Value> {
        [self.buffer]
            .into_iter()
            .chain(self.uneven.values().copied())
            .collect()
    }

    pub fn with_carriers(&self, carriers: &[Value]) -> Dense {
        Dense {
            buffer: carriers[0],
            uneven: self
                .uneven
                .keys()
                .copied()
                .zip(carriers[1..].iter().copied())
                .collect(),
        }
    }

    /// Does the same to the buffer and to each vector of extents.
    fn map(&self, change: impl FnMut(Value) -> Result<Value>) -> Result<Dense> {
        Ok(self.with_carriers(
            &self
                .carriers()
                .into_iter()
                .map(change)
                .collect::<Result<Vec<_>>>()?,
        ))
    }

    pub fn len(&self, b: &mut Builder) -> Result<Value> {
        b.dim(self.buffer, 0)
    }

    /// The same elements, with their extents along `axes` kept from now on.
    pub fn tracking(&self, b: &mut Builder, axes: &BTreeSet<usize>) -> Result<Dense> {
        let mut tracked = self.clone();
        for &axis in axes.iter().filter(|axis| !self.uneven.contains_key(axis)) {
            tracked
                .uneven
                .insert(axis, extents_of_rows(b, self.buffer, axis)?);
        }
        Ok(tracked)
    }

    /// Makes room for elements like the rows of `rows`. TensorFlow itself keeps them from differing from `declared`.
    fn admitting(&self, b: &mut Builder, rows: Value, declared: &Type) -> Result<Dense> {
        let (own, new) = (b.dims(self.buffer)?, b.dims(rows)?);
        if own.len() != new.len() {
            unsupported!("the list's elements differ in rank, which no dense tensor can hold");
        }
        let promised = |axis: usize| {
            declared
                .dims
                .as_ref()
                .and_then(|dims| dims.get(axis - 1).copied())
        };
        let differing = (1..own.len())
            .filter(|&axis| own[axis] != new[axis] && Some(own[axis]) != promised(axis));
        let tracked = self.tracking(b, &differing.collect())?;
        Ok(Dense {
            buffer: tracked.pad_like(b, tracked.buffer, rows)?,
            ..tracked
        })
    }

    /// Pads `x` along the uneven axes, until it is as large as `other`.
    fn pad_like(&self, b: &mut Builder, x: Value, other: Value) -> Result<Value> {
        if self.uneven.is_empty() {
            return Ok(x);
        }
        let mut amounts = vec![b.int(0); 2 * b.rank(x)?];
        let mut dims = b.dims(x)?;
        for &axis in self.uneven.keys() {
            let (wanted, own) = (b.dim(other, axis as i64)?, b.dim(x, axis as i64)?);
            let missing = b.sub(wanted, own)?;
            (amounts[2 * axis + 1], dims[axis]) = (b.maximum(missing, 0)?, Dim::fresh());
        }
        let amounts = b.pack(&amounts, 0)?;
        let amounts = b.reshape_to(amounts, &[-1, 2])?;
        let padded = b.apply(Code::Pad, &[x, amounts])?;
        b.assume_type(padded, &Type::new(b.dtype(x), dims))
    }

    /// Combines each carrier with what `rows` add to it.
    fn writing(
        &self,
        b: &mut Builder,
        [rows, padded]: [Value; 2],
        write: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
    ) -> Result<Dense> {
        let mut written = Dense::even(write(b, self.buffer, padded)?);
        for (&axis, &extents) in &self.uneven {
            let new = extents_of_rows(b, rows, axis)?;
            written.uneven.insert(axis, write(b, extents, new)?);
        }
        Ok(written)
    }

    pub fn set(
        &self,
        b: &mut Builder,
        index: Value,
        value: Value,
        declared: &Type,
    ) -> Result<Dense> {
        let row = b.expand_dims(value, 0)?;
        self.admitting(b, row, declared)?
            .writing(b, [row, row], |b, all, row| {
                let corner = b.row_start(all, index)?;
                b.apply(Code::DynamicUpdateSlice, &[all, row, corner])
            })
    }

    pub fn push(&self, b: &mut Builder, value: Value, declared: &Type) -> Result<Dense> {
        let row = b.expand_dims(value, 0)?;
        let roomy = self.admitting(b, row, declared)?;
        let padded = roomy.pad_like(b, row, roomy.buffer)?;
        roomy.writing(b, [row, padded], |b, all, row| b.concat(&[all, row], 0))
    }

    pub fn scatter(
        &self,
        b: &mut Builder,
        indices: Value,
        rows: Value,
        declared: &Type,
    ) -> Result<Dense> {
        let (roomy, indices) = (
            self.admitting(b, rows, declared)?,
            b.expand_dims(indices, -1)?,
        );
        let padded = roomy.pad_like(b, rows, roomy.buffer)?;
        roomy.writing(b, [rows, padded], |b, all, rows| {
            scatter_update(b, [all, indices, rows])
        })
    }

    /// Appends unwritten elements where there are fewer than `len`.
    pub fn lengthen(&self, b: &mut Builder, len: Value) -> Result<Dense> {
        self.map(|all| {
            let mut extents = b.dim_values(all)?;
            let missing = b.sub(len, extents[0])?;
            extents[0] = b.maximum(missing, 0)?;
            let added = fill_zeros(b, &extents, b.dtype(all))?;
            b.concat(&[all, added], 0)
        })
    }

    pub fn truncate(&self, b: &mut Builder, len: Value) -> Result<Dense> {
        self.map(|all| cut(b, all, &[(0, len)].into()))
    }

    pub fn select(&self, b: &mut Builder, indices: Value) -> Result<Dense> {
        self.map(|all| b.gather(all, indices, 0))
    }

    pub fn get(&self, b: &mut Builder, index: Value) -> Result<Value> {
        let one = self.select(b, index)?;
        let sizes = one
            .uneven
            .iter()
            .map(|(axis, &extent)| Ok((axis - 1, b.sub(extent, 1)?)));
        let sizes = sizes.collect::<Result<_>>()?;
        cut(b, one.buffer, &sizes)
    }

    /// TensorFlow needs the elements to have one shape for this, but a larger one may have been here before.
    pub fn stack(&self, b: &mut Builder) -> Result<Value> {
        let mut sizes = BTreeMap::new();
        for (&axis, &extents) in &self.uneven {
            let largest = b.reduce(Code::ReduceMax, extents, &[0], false)?;
            let largest = b.maximum(largest, 0)?;
            sizes.insert(axis, b.sub(largest, 1)?);
        }
        cut(b, self.buffer, &sizes)
    }

    /// The elements joined along their own first axis, and the length of each.
    pub fn concat(&self, b: &mut Builder) -> Result<(Value, Value)> {
        let mut rest = self.clone();
        let lengths = rest.uneven.remove(&1);
        let buffer = rest.stack(b)?;
        let extents = b.dim_values(buffer)?;
        ensure!(extents.len() >= 2, "scalars cannot be concatenated");
        let total = b.mul(extents[0], extents[1])?;
        let joined = b.reshape_by(buffer, &[&[total], &extents[2..]].concat())?;
        let Some(lengths) = lengths else {
            let count = b.pack(&extents[..1], 0)?;
            return Ok((joined, b.apply(Code::Fill, &[count, extents[1]])?));
        };
        let (is_unwritten, lengths) = (b.equal(lengths, 0)?, b.sub(lengths, 1)?);
        let lengths = b.select(is_unwritten, extents[1], lengths)?;
        let (places, ends) = (b.iota(extents[1])?, b.expand_dims(lengths, 1)?);
        let is_used = b.less(places, ends)?;
        let is_used = b.flatten(is_used)?;
        let used = b.true_places(is_used, DType::I64)?;
        Ok((b.gather(joined, used, 0)?, lengths))
    }
}

/// The extent of each row along `axis`, as [`Dense`] keeps it.
fn extents_of_rows(b: &mut Builder, rows: Value, axis: usize) -> Result<Value> {
    let (count, extent) = (b.dim(rows, 0)?, b.dim(rows, axis as i64)?);
    let operands = [b.pack(&[count], 0)?, b.add(extent, 1)?];
    b.apply(Code::Fill, &operands)
}

/// Keeps the start of each axis that `sizes` names.
fn cut(b: &mut Builder, x: Value, sizes: &BTreeMap<usize, Value>) -> Result<Value> {
    if sizes.is_empty() {
        return Ok(x);
    }
    let (rank, whole) = (b.rank(x)?, b.int(-1));
    let sizes: Vec<_> = (0..rank)
        .map(|axis| sizes.get(&axis).copied().unwrap_or(whole))
        .collect();
    let operands = [x, b.ints(&vec![0; rank]), b.pack(&sizes, 0)?];
    b.apply(Code::Slice, &operands)
}

fn fill_zeros(b: &mut Builder, extents: &[Value], dtype: DType) -> Result<Value> {
    let operands = [
        b.pack(extents, 0)?,
        b.constant(crate::tensor::Tensor::zeros(dtype, &[])),
    ];
    b.apply(Code::Fill, &operands)
}

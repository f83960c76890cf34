//! A list's elements as the rows of one tensor, the buffer.
//!
//! TensorFlow lets the elements of a list differ in shape. An axis along which they may is *uneven*: there the buffer is
//! as large as the largest element so far, and a vector beside it records each element's true extent. A write pads the
//! buffer as needed, and a read slices the padding off again. Most lists have no uneven axis, and pay for none of this.

use super::Concatenation;
use crate::compose::scatter::scatter_update;
use crate::error::unsupported;
use crate::ir::{Dim, Graph, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// The axis of the buffer that is the elements' own first one.
const FIRST_ELEMENT_AXIS: usize = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    buffer: Value,
    /// For each uneven axis of the buffer: a vector of the elements' extents plus one.
    /// So an element that was never written has a zero here too, and its extent of -1 slices a whole row.
    uneven: BTreeMap<usize, Value>,
}

/// What another graph has to know to make a list of the same form.
pub struct Layout {
    /// The type of one row of the buffer.
    pub element: Type,
    /// The buffer's uneven axes.
    pub uneven: BTreeSet<usize>,
}

impl Dense {
    /// The rows of `buffer`, each at its full size.
    pub fn even(buffer: Value) -> Dense {
        Dense {
            buffer,
            uneven: BTreeMap::new(),
        }
    }

    /// The rows of `values` that lie between `splits`.
    pub fn ragged(b: &mut Builder, values: Value, splits: Value) -> Result<Dense> {
        let splits = b.narrow_indices(splits)?;
        let split_count = b.dim(splits, 0)?;
        let count = b.sub(split_count, 1)?;
        let rows = b.iota(count)?;
        let next_rows = b.add(rows, 1)?;
        let starts = b.gather(splits, rows, 0)?;
        let ends = b.gather(splits, next_rows, 0)?;
        let lengths = b.sub(ends, starts)?;

        // Every row may be empty, but the buffer's are not, and they read one value past the last.
        let with_zero = b.pad(lengths, &[[0, 1]])?;
        let longest = b.reduce(Code::ReduceMax, with_zero, &[0], false)?;
        let width = b.maximum(longest, 1)?;
        let mut amounts = vec![[0, 0]; b.rank(values)?];
        ensure!(!amounts.is_empty(), "a scalar has no rows");
        amounts[0] = [0, 1];
        let padded = b.pad(values, &amounts)?;

        let columns = b.iota(width)?;
        let starts = b.expand_dims(starts, 1)?;
        let places = b.add(starts, columns)?;
        let value_count = b.dim(values, 0)?;
        let places = b.minimum(places, value_count)?;
        Ok(Dense {
            buffer: b.gather(padded, places, 0)?,
            uneven: BTreeMap::from([(FIRST_ELEMENT_AXIS, b.add(lengths, 1)?)]),
        })
    }

    /// Nothing is written yet. `extents` are those of the buffer.
    pub fn blank(
        b: &mut Builder,
        extents: &[Value],
        dtype: DType,
        uneven_axes: &BTreeSet<usize>,
    ) -> Result<Dense> {
        let mut uneven = BTreeMap::new();
        for &axis in uneven_axes {
            uneven.insert(axis, fill_zeros(b, &extents[..1], DType::I32)?);
        }
        let buffer = fill_zeros(b, extents, dtype)?;
        Ok(Dense { buffer, uneven })
    }

    pub fn layout(&self, graph: &Graph) -> Layout {
        let ty = graph.ty(self.buffer);
        let element = match &ty.dims {
            Some(dims) => Type::new(ty.dtype, dims.get(1..).unwrap_or_default()),
            None => Type::unranked(ty.dtype),
        };
        Layout {
            element,
            uneven: self.uneven.keys().copied().collect(),
        }
    }

    /// The buffer, and then each vector of extents.
    pub fn carriers(&self) -> Vec<Value> {
        let mut carriers = vec![self.buffer];
        carriers.extend(self.uneven.values());
        carriers
    }

    pub fn with_carriers(&self, carriers: &[Value]) -> Dense {
        let axes = self.uneven.keys().copied();
        let extents = carriers[1..].iter().copied();
        Dense {
            buffer: carriers[0],
            uneven: axes.zip(extents).collect(),
        }
    }

    /// Does the same to the buffer and to each vector of extents.
    fn map(&self, mut change: impl FnMut(Value) -> Result<Value>) -> Result<Dense> {
        let mut changed = Dense::even(change(self.buffer)?);
        for (&axis, &extents) in &self.uneven {
            changed.uneven.insert(axis, change(extents)?);
        }
        Ok(changed)
    }

    pub fn len(&self, b: &mut Builder) -> Result<Value> {
        b.dim(self.buffer, 0)
    }

    /// The same elements, with their extents along `axes` recorded from now on.
    pub fn tracking(&self, b: &mut Builder, axes: &BTreeSet<usize>) -> Result<Dense> {
        let mut tracked = self.clone();
        for &axis in axes {
            if !self.uneven.contains_key(&axis) {
                let extents = extents_of_rows(b, self.buffer, axis)?;
                tracked.uneven.insert(axis, extents);
            }
        }
        Ok(tracked)
    }

    /// Makes room for elements like the rows of `rows`. TensorFlow itself keeps them from differing from `declared`.
    fn widened_for(&self, b: &mut Builder, rows: Value, declared: &Type) -> Result<Dense> {
        let own = b.dims(self.buffer)?;
        let new = b.dims(rows)?;
        if own.len() != new.len() {
            unsupported!("the list's elements differ in rank, which no dense tensor can hold");
        }

        let declared = declared.dims.as_deref().unwrap_or_default();
        let may_differ = |&axis: &usize| {
            let is_declared = declared.get(axis - FIRST_ELEMENT_AXIS) == Some(&own[axis]);
            own[axis] != new[axis] && !is_declared
        };
        let differing = (FIRST_ELEMENT_AXIS..own.len()).filter(may_differ).collect();

        let mut widened = self.tracking(b, &differing)?;
        widened.buffer = widened.pad_like(b, widened.buffer, rows)?;
        Ok(widened)
    }

    /// Pads `x` at the end of each uneven axis, until it is as large as `other`.
    fn pad_like(&self, b: &mut Builder, x: Value, other: Value) -> Result<Value> {
        if self.uneven.is_empty() {
            return Ok(x);
        }

        // For each axis, the amounts before and after.
        let mut amounts = vec![b.int(0); 2 * b.rank(x)?];
        let mut dims = b.dims(x)?;
        for &axis in self.uneven.keys() {
            let wanted = b.dim(other, axis as i64)?;
            let own = b.dim(x, axis as i64)?;
            let missing = b.sub(wanted, own)?;
            amounts[2 * axis + 1] = b.maximum(missing, 0)?;
            dims[axis] = Dim::fresh();
        }

        let amounts = b.pack(&amounts, 0)?;
        let amounts = b.reshape_to(amounts, &[-1, 2])?;
        let padded = b.apply(Code::Pad, &[x, amounts])?;
        b.assume_type(padded, &Type::new(b.dtype(x), dims))
    }

    /// Writes `padded` to the buffer, and the extents of `rows`, from which it was padded, to the vectors beside it.
    ///
    /// `write` is given a whole carrier and the new rows for it.
    fn write_rows(
        &self,
        b: &mut Builder,
        rows: Value,
        padded: Value,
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
        let widened = self.widened_for(b, row, declared)?;

        // This op takes an update that is smaller than a row, so it needs no padding.
        widened.write_rows(b, row, row, |b, all, row| {
            let corner = b.row_start(all, index)?;
            b.apply(Code::DynamicUpdateSlice, &[all, row, corner])
        })
    }

    pub fn push(&self, b: &mut Builder, value: Value, declared: &Type) -> Result<Dense> {
        let row = b.expand_dims(value, 0)?;
        let widened = self.widened_for(b, row, declared)?;
        let padded = widened.pad_like(b, row, widened.buffer)?;
        widened.write_rows(b, row, padded, |b, all, row| b.concat(&[all, row], 0))
    }

    pub fn scatter(
        &self,
        b: &mut Builder,
        indices: Value,
        rows: Value,
        declared: &Type,
    ) -> Result<Dense> {
        let widened = self.widened_for(b, rows, declared)?;
        let indices = b.expand_dims(indices, -1)?;
        let padded = widened.pad_like(b, rows, widened.buffer)?;
        widened.write_rows(b, rows, padded, |b, all, rows| {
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

    /// The first `len` elements.
    pub fn truncate(&self, b: &mut Builder, len: Value) -> Result<Dense> {
        let sizes = BTreeMap::from([(0, len)]);
        self.map(|all| crop(b, all, &sizes))
    }

    /// The elements at `indices`.
    pub fn select(&self, b: &mut Builder, indices: Value) -> Result<Dense> {
        self.map(|all| b.gather(all, indices, 0))
    }

    pub fn get(&self, b: &mut Builder, index: Value) -> Result<Value> {
        // A scalar index drops the first axis, which leaves one padded element and its extents.
        let element = self.select(b, index)?;
        let mut sizes = BTreeMap::new();
        for (&axis, &recorded) in &element.uneven {
            sizes.insert(axis - FIRST_ELEMENT_AXIS, b.sub(recorded, 1)?);
        }
        crop(b, element.buffer, &sizes)
    }

    /// TensorFlow needs the elements to have one shape for this, but a larger one may have been here before.
    pub fn stack(&self, b: &mut Builder) -> Result<Value> {
        let mut sizes = BTreeMap::new();
        for (&axis, &extents) in &self.uneven {
            let largest = b.reduce(Code::ReduceMax, extents, &[0], false)?;
            // The maximum over an empty list is the lowest integer.
            let largest = b.maximum(largest, 0)?;
            sizes.insert(axis, b.sub(largest, 1)?);
        }
        crop(b, self.buffer, &sizes)
    }

    pub fn concat(&self, b: &mut Builder) -> Result<Concatenation> {
        // The elements may differ along the axis that is joined, so its padding stays for now.
        let mut rest = self.clone();
        let recorded_lengths = rest.uneven.remove(&FIRST_ELEMENT_AXIS);
        let buffer = rest.stack(b)?;

        let extents = b.dim_values(buffer)?;
        ensure!(extents.len() >= 2, "scalars cannot be concatenated");
        let count = extents[0];
        let longest = extents[FIRST_ELEMENT_AXIS];
        let mut joined_extents = vec![b.mul(count, longest)?];
        joined_extents.extend(&extents[FIRST_ELEMENT_AXIS + 1..]);
        let joined = b.reshape_by(buffer, &joined_extents)?;

        if let Some(recorded_lengths) = recorded_lengths {
            return drop_padding(b, joined, recorded_lengths, longest);
        }
        let shape = b.pack(&[count], 0)?;
        let lengths = b.apply(Code::Fill, &[shape, longest])?;
        Ok(Concatenation { joined, lengths })
    }
}

/// Keeps the true rows of a concatenation in which each element is padded to `longest`.
fn drop_padding(
    b: &mut Builder,
    padded: Value,
    recorded_lengths: Value,
    longest: Value,
) -> Result<Concatenation> {
    let is_unwritten = b.equal(recorded_lengths, 0)?;
    let lengths = b.sub(recorded_lengths, 1)?;
    let lengths = b.select(is_unwritten, longest, lengths)?;

    let positions = b.iota(longest)?;
    let ends = b.expand_dims(lengths, 1)?;
    let is_used = b.less(positions, ends)?;
    let is_used = b.flatten(is_used)?;
    let used = b.true_places(is_used, DType::I64)?;
    let joined = b.gather(padded, used, 0)?;
    Ok(Concatenation { joined, lengths })
}

/// The extent of each row along `axis`, plus one, as [`Dense`] records it.
fn extents_of_rows(b: &mut Builder, rows: Value, axis: usize) -> Result<Value> {
    let count = b.dim(rows, 0)?;
    let extent = b.dim(rows, axis as i64)?;
    let shape = b.pack(&[count], 0)?;
    let recorded = b.add(extent, 1)?;
    b.apply(Code::Fill, &[shape, recorded])
}

/// Keeps the start of each axis that `sizes` names, and the whole of the others.
fn crop(b: &mut Builder, x: Value, sizes: &BTreeMap<usize, Value>) -> Result<Value> {
    if sizes.is_empty() {
        return Ok(x);
    }

    let rank = b.rank(x)?;
    let whole = b.int(-1);
    let sizes: Vec<_> = (0..rank)
        .map(|axis| sizes.get(&axis).copied().unwrap_or(whole))
        .collect();
    let begin = b.ints(&vec![0; rank]);
    let size = b.pack(&sizes, 0)?;
    b.apply(Code::Slice, &[x, begin, size])
}

fn fill_zeros(b: &mut Builder, extents: &[Value], dtype: DType) -> Result<Value> {
    let shape = b.pack(extents, 0)?;
    let zero = b.constant(Tensor::zeros(dtype, &[]));
    b.apply(Code::Fill, &[shape, zero])
}

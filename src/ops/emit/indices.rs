//! Arithmetic on shapes and indices, which folds wherever the extents are known.

use crate::ir::{Value, attrs};
use crate::ops::slice::MASK_BITS;
use crate::ops::{Builder, Step};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

impl Builder<'_> {
    /// A scalar zero, false or empty string.
    pub fn zero_like(&mut self, like: Value) -> Value {
        self.constant(Tensor::zeros(self.dtype(like), &[]))
    }

    /// Packs int32 scalars, of which there may be none.
    pub fn vector(&mut self, scalars: &[Value]) -> Result<Value> {
        if scalars.is_empty() {
            Ok(self.ints(&[]))
        } else {
            self.pack(scalars, 0)
        }
    }

    /// `[index, 0, ...]`, with an entry for each axis of `rows`.
    pub fn row_start(&mut self, rows: Value, index: Value) -> Result<Value> {
        let zero = self.int(0);
        let mut start = vec![zero; self.rank(rows)? - 1];
        start.insert(0, index);
        self.pack(&start, 0)
    }

    /// Of int32 scalars.
    pub fn product(&mut self, factors: &[Value]) -> Result<Value> {
        let Some((&first, rest)) = factors.split_first() else {
            return Ok(self.int(1));
        };
        rest.iter()
            .try_fold(first, |product, &factor| self.mul(product, factor))
    }

    /// `shape(x)[start:end]`.
    pub fn shape_part(&mut self, x: Value, start: i64, end: Option<i64>) -> Result<Value> {
        let options = attrs![END_MASK = i64::from(end.is_none())];
        let shape = self.shape(x)?;
        let begin = self.ints(&[start]);
        let end = self.ints(&[end.unwrap_or(0)]);
        let strides = self.ints(&[1]);
        self.emit(Code::StridedSlice, &[shape, begin, end, strides], options)
    }

    /// The int32 vector 0, 1, ... of a given length.
    pub fn iota(&mut self, len: Value) -> Result<Value> {
        let start = self.int(0);
        let delta = self.int(1);
        self.apply(Code::Range, &[start, len, delta])
    }

    pub fn flatten(&mut self, x: Value) -> Result<Value> {
        if self.ty(x).rank() == Some(1) {
            Ok(x)
        } else {
            self.reshape_to(x, &[-1])
        }
    }

    /// An int32 tensor of the shape of `x`, whose elements count up from zero.
    pub fn positions(&mut self, x: Value) -> Result<Value> {
        let shape = self.shape(x)?;
        let count = self.reduce(Code::ReduceProd, shape, &[0], false)?;
        let numbers = self.iota(count)?;
        self.reshape(numbers, shape)
    }

    /// Casts to int32, which holds every valid index. A constant is checked.
    pub fn narrow_indices(&mut self, indices: Value) -> Result<Value> {
        let known = self.fact(indices).ints().unwrap_or_default();
        let all_fit = known.iter().all(|&index| i32::try_from(index).is_ok());
        ensure!(
            all_fit,
            "an index does not fit the 32 bits that TFLite has for it"
        );
        self.cast(indices, DType::I32)
    }

    /// Turns coordinates, which run along the last axis, into a vector of row-major places within `extents`.
    pub fn flat_indices(&mut self, coordinates: Value, extents: &[Value]) -> Result<Value> {
        let coordinates = self.narrow_indices(coordinates)?;
        if extents.len() == 1 {
            return self.flatten(coordinates);
        }

        let mut strides = Vec::new();
        for axis in 0..extents.len() {
            strides.push(self.product(&extents[axis + 1..])?);
        }
        let strides = self.vector(&strides)?;

        let terms = self.mul(coordinates, strides)?;
        let places = self.reduce(Code::Sum, terms, &[-1], false)?;
        self.flatten(places)
    }

    /// Where a vector is true.
    pub fn true_places(&mut self, mask: Value, dtype: DType) -> Result<Value> {
        let column = self.apply(Code::Where, &[mask])?;
        let places = self.flatten(column)?;
        self.cast(places, dtype)
    }

    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut order: Vec<_> = (0..self.rank(x)?).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    /// A strided slice with one of `steps` per axis, and so without an ellipsis or new axes.
    /// The steps refer to the entries of `bounds`, which are begin, end and strides.
    pub fn slice_by_steps(
        &mut self,
        x: Value,
        steps: &[Step],
        bounds: [Value; 3],
    ) -> Result<Value> {
        let entries: Vec<_> = steps.iter().map(Entries::of).collect();
        let [begin, end, strides] = bounds;
        let begin = self.pick_entries(begin, entries.iter().map(|step| step.begin), 0.0)?;
        let end = self.pick_entries(end, entries.iter().map(|step| step.end), 0.0)?;
        let strides = self.pick_entries(strides, entries.iter().map(|step| step.stride), 1.0)?;

        ensure!(
            steps.len() < MASK_BITS,
            "{} axes are more than a mask can describe",
            steps.len()
        );
        let options = attrs![
            BEGIN_MASK = mask(entries.iter().map(|step| step.begin.is_none())),
            END_MASK = mask(entries.iter().map(|step| step.end.is_none())),
            SHRINK_AXIS_MASK = mask(steps.iter().map(|step| matches!(step, Step::Index { .. }))),
        ];
        self.emit(Code::StridedSlice, &[x, begin, end, strides], options)
    }

    /// The given entries of a vector, with `default` for each `None`.
    fn pick_entries(
        &mut self,
        vector: Value,
        entries: impl Iterator<Item = Option<usize>>,
        default: f64,
    ) -> Result<Value> {
        let default = self.constant(Tensor::vector(vec![default]).cast(self.dtype(vector)));
        let choices = self.concat(&[default, vector], 0)?;

        let picks: Vec<_> = entries
            .map(|entry| entry.map_or(0, |entry| entry as i64 + 1))
            .collect();
        let picks = self.ints(&picks);
        self.gather(choices, picks, 0)
    }
}

/// The entries of begin, end and strides that a step of a strided slice reads.
#[derive(Default)]
struct Entries {
    begin: Option<usize>,
    end: Option<usize>,
    stride: Option<usize>,
}

impl Entries {
    fn of(step: &Step) -> Entries {
        match *step {
            Step::Index { entry, .. } => Entries {
                begin: Some(entry),
                end: Some(entry),
                stride: None,
            },
            Step::Range {
                begin, end, stride, ..
            } => Entries { begin, end, stride },
            Step::NewAxis => Entries::default(),
        }
    }
}

/// Packs flags into an integer, the first into the lowest bit.
fn mask(flags: impl Iterator<Item = bool>) -> i64 {
    flags
        .enumerate()
        .map(|(bit, flag)| i64::from(flag) << bit)
        .sum()
}

//! Arithmetic on shapes and indices, which folds wherever the extents are known.

use crate::ir::{Value, attrs};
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
        let start = [vec![index], vec![self.int(0); self.rank(rows)? - 1]].concat();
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
        let operands = [
            self.shape(x)?,
            self.ints(&[start]),
            self.ints(&[end.unwrap_or(0)]),
            self.ints(&[1]),
        ];
        self.emit(
            Code::StridedSlice,
            &operands,
            attrs![END_MASK = i64::from(end.is_none())],
        )
    }

    /// The int32 vector 0, 1, ... of a given length.
    pub fn iota(&mut self, len: Value) -> Result<Value> {
        let bounds = [self.int(0), len, self.int(1)];
        self.apply(Code::Range, &bounds)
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
        let all_fit = self
            .fact(indices)
            .ints()
            .into_iter()
            .flatten()
            .all(|index| i32::try_from(index).is_ok());
        ensure!(
            all_fit,
            "an index does not fit the 32 bits that TFLite has for it"
        );
        self.cast(indices, DType::I32)
    }

    /// Turns coordinates, which run along the last axis, into a vector of row-major places within `extents`.
    pub fn flat_indices(&mut self, coordinates: Value, extents: &[Value]) -> Result<Value> {
        let mut places = self.narrow_indices(coordinates)?;
        if extents.len() != 1 {
            let strides = (1..=extents.len())
                .map(|next| self.product(&extents[next..]))
                .collect::<Result<Vec<_>>>()?;
            let strides = self.vector(&strides)?;
            let terms = self.mul(places, strides)?;
            places = self.reduce(Code::Sum, terms, &[-1], false)?;
        }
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
        let entries = |step: &Step| match *step {
            Step::Index { entry, .. } => [Some(entry), Some(entry), None],
            Step::Range {
                begin, end, stride, ..
            } => [begin, end, stride],
            Step::NewAxis => [None; 3],
        };
        let mut operands = vec![x];
        for (which, default) in [0.0, 0.0, 1.0].into_iter().enumerate() {
            let picks: Vec<_> = steps
                .iter()
                .map(|step| entries(step)[which].map_or(0, |entry| entry as i64 + 1))
                .collect();
            let default =
                self.constant(Tensor::vector(vec![default]).cast(self.dtype(bounds[which])));
            let (pool, picks) = (
                self.concat(&[default, bounds[which]], 0)?,
                self.ints(&picks),
            );
            operands.push(self.gather(pool, picks, 0)?);
        }
        ensure!(
            steps.len() < 32,
            "{} axes are more than a mask can describe",
            steps.len()
        );
        let mask = |is_set: &dyn Fn(&Step) -> bool| {
            steps
                .iter()
                .rfold(0, |mask, step| mask << 1 | i64::from(is_set(step)))
        };
        let options = attrs![
            BEGIN_MASK = mask(&|step| entries(step)[0].is_none()),
            END_MASK = mask(&|step| entries(step)[1].is_none()),
            SHRINK_AXIS_MASK = mask(&|step| matches!(step, Step::Index { .. })),
        ];
        self.emit(Code::StridedSlice, &operands, options)
    }
}

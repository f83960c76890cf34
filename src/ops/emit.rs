//! Short names for the ops that lowerings and rewrites emit most.

mod indices;

use super::{Builder, axis_index};
use crate::ir::{Dim, Value, attrs};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

/// A value, or a number that takes the dtype of the other operand.
#[derive(Clone, Copy)]
pub enum Operand {
    Value(Value),
    Number(f64),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Operand::Value(value)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Operand::Number(number)
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Operand::Number(number as f64)
    }
}

macro_rules! unary {
    ($($name:ident: $code:ident),* $(,)?) => {$(
        pub fn $name(&mut self, x: Value) -> Result<Value> {
            self.apply(Code::$code, &[x])
        }
    )*};
}

macro_rules! binary {
    ($($name:ident: $code:ident),* $(,)?) => {$(
        pub fn $name(&mut self, x: impl Into<Operand>, y: impl Into<Operand>) -> Result<Value> {
            let operands = self.operands(x.into(), y.into());
            self.apply(Code::$code, &operands)
        }
    )*};
}

impl Builder<'_> {
    /// Emits an op whose options all have their defaults.
    pub fn apply(&mut self, code: Code, inputs: &[Value]) -> Result<Value> {
        self.emit(code, inputs, attrs![])
    }

    /// Makes constants of the numbers among two operands.
    fn operands(&mut self, x: Operand, y: Operand) -> [Value; 2] {
        let dtype = match (x, y) {
            (Operand::Value(value), _) | (_, Operand::Value(value)) => self.dtype(value),
            _ => DType::F32,
        };
        [x, y].map(|operand| match operand {
            Operand::Value(value) => value,
            Operand::Number(number) => self.scalar(dtype, number),
        })
    }

    unary! {
        abs: Abs,
        neg: Neg,
        sign: Sign,
        square: Square,
        sqrt: Sqrt,
        rsqrt: Rsqrt,
        exp: Exp,
        log: Log,
        floor: Floor,
        round: Round,
        not: LogicalNot,
    }

    binary! {
        add: Add,
        sub: Sub,
        mul: Mul,
        div: Div,
        floor_div: FloorDiv,
        floor_mod: FloorMod,
        maximum: Maximum,
        minimum: Minimum,
        equal: Equal,
        not_equal: NotEqual,
        less: Less,
        less_equal: LessEqual,
        greater: Greater,
        greater_equal: GreaterEqual,
        and: LogicalAnd,
        or: LogicalOr,
    }

    pub fn select(
        &mut self,
        condition: Value,
        x: impl Into<Operand>,
        y: impl Into<Operand>,
    ) -> Result<Value> {
        let [x, y] = self.operands(x.into(), y.into());
        self.apply(Code::SelectV2, &[condition, x, y])
    }

    pub fn clamp(
        &mut self,
        x: Value,
        low: impl Into<Operand>,
        high: impl Into<Operand>,
    ) -> Result<Value> {
        let raised = self.maximum(x, low)?;
        self.minimum(raised, high)
    }

    /// Readies `x` for a QUANTIZE, whose kernel wraps an infinity around. Rounding may have made zero of what a LOG or
    /// an RSQRT takes.
    pub fn without_pole(&mut self, x: Value, [lowest, highest]: [f32; 2]) -> Result<Value> {
        match self.code_after_dequantize(x) {
            Some(Code::Log) => self.maximum(x, f64::from(lowest)),
            Some(Code::Rsqrt) => self.minimum(x, f64::from(highest)),
            _ => Ok(x),
        }
    }

    /// The code of the op that computes `x`, if its first operand comes from a DEQUANTIZE.
    fn code_after_dequantize(&self, x: Value) -> Option<Code> {
        let op = self.op(self.producer(x)?);
        let source = self.op(self.producer(*op.inputs.first()?)?);
        (source.code == Code::Dequantize).then_some(op.code)
    }

    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let from = self.dtype(x);
        if from == dtype {
            Ok(x)
        } else {
            self.emit(
                Code::Cast,
                &[x],
                attrs![IN_DATA_TYPE = from, OUT_DATA_TYPE = dtype],
            )
        }
    }

    /// Reads the same bytes as `dtype`. A smaller dtype adds a last axis, and a larger one removes it.
    pub fn bitcast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype {
            Ok(x)
        } else {
            self.emit(Code::Bitcast, &[x], attrs![OUT_TYPE = dtype])
        }
    }

    /// As an int32 vector.
    pub fn shape(&mut self, x: Value) -> Result<Value> {
        self.emit(Code::Shape, &[x], attrs![OUT_TYPE = DType::I32])
    }

    /// One extent as an int32 scalar. A negative axis counts from the end, and needs no known rank.
    pub fn dim(&mut self, x: Value, axis: i64) -> Result<Value> {
        if let Some(dims) = &self.ty(x).dims
            && let Some(size) = dims[axis_index(axis, dims.len())?].value()
        {
            return Ok(self.int(size));
        }
        let shape = self.shape(x)?;
        self.element(shape, axis)
    }

    /// Every extent as an int32 scalar.
    pub fn dim_values(&mut self, x: Value) -> Result<Vec<Value>> {
        (0..self.rank(x)? as i64)
            .map(|axis| self.dim(x, axis))
            .collect()
    }

    /// `x[index]` along the first axis.
    pub fn element(&mut self, x: Value, index: i64) -> Result<Value> {
        let begin = self.ints(&[index]);
        let end = self.ints(&[index + 1]);
        let strides = self.ints(&[1]);
        self.emit(
            Code::StridedSlice,
            &[x, begin, end, strides],
            attrs![SHRINK_AXIS_MASK = 1],
        )
    }

    pub fn reshape(&mut self, x: Value, shape: Value) -> Result<Value> {
        self.apply(Code::Reshape, &[x, shape])
    }

    /// One size may be -1.
    pub fn reshape_to(&mut self, x: Value, sizes: &[i64]) -> Result<Value> {
        let shape = self.ints(sizes);
        self.reshape(x, shape)
    }

    /// Reshapes to extents given as int32 scalars.
    pub fn reshape_by(&mut self, x: Value, extents: &[Value]) -> Result<Value> {
        let shape = self.vector(extents)?;
        self.reshape(x, shape)
    }

    /// The constant shape operand that gives `dims`, if at most one is unknown and the others determine it.
    pub fn constant_shape(&mut self, dims: &[Dim]) -> Option<Value> {
        let sizes: Vec<_> = dims.iter().map(|dim| dim.value().unwrap_or(-1)).collect();
        let unknown = sizes.iter().filter(|&&size| size < 0).count();
        if unknown > 1 || (unknown == 1 && sizes.contains(&0)) {
            return None;
        }
        Some(self.ints(&sizes))
    }

    pub fn expand_dims(&mut self, x: Value, axis: i64) -> Result<Value> {
        let axis = self.int(axis);
        self.apply(Code::ExpandDims, &[x, axis])
    }

    /// Removes exactly the given axes.
    pub fn squeeze(&mut self, x: Value, axes: &[i64]) -> Result<Value> {
        if axes.is_empty() {
            Ok(x)
        } else {
            self.emit(Code::Squeeze, &[x], attrs![SQUEEZE_DIMS = axes.to_vec()])
        }
    }

    pub fn transpose(&mut self, x: Value, permutation: &[usize]) -> Result<Value> {
        let has_rank = self
            .ty(x)
            .rank()
            .is_none_or(|rank| rank == permutation.len());
        if has_rank && permutation.iter().copied().eq(0..permutation.len()) {
            return Ok(x);
        }
        let axes: Vec<_> = permutation.iter().map(|&axis| axis as i64).collect();
        let permutation = self.ints(&axes);
        self.apply(Code::Transpose, &[x, permutation])
    }

    pub fn concat(&mut self, parts: &[Value], axis: i64) -> Result<Value> {
        self.emit(Code::Concatenation, parts, attrs![AXIS = axis])
    }

    pub fn pack(&mut self, parts: &[Value], axis: i64) -> Result<Value> {
        self.emit(
            Code::Pack,
            parts,
            attrs![VALUES_COUNT = parts.len() as i64, AXIS = axis],
        )
    }

    /// A size of -1 takes the rest of its axis.
    pub fn slice(&mut self, x: Value, begin: &[i64], size: &[i64]) -> Result<Value> {
        let begin = self.ints(begin);
        let size = self.ints(size);
        self.apply(Code::Slice, &[x, begin, size])
    }

    /// A slice of one axis.
    pub fn narrow(&mut self, x: Value, axis: usize, start: i64, len: i64) -> Result<Value> {
        let rank = self.rank(x)?;
        let mut begin = vec![0; rank];
        let mut size = vec![-1; rank];
        if axis < rank {
            begin[axis] = start;
            size[axis] = len;
        }
        self.slice(x, &begin, &size)
    }

    pub fn gather(&mut self, x: Value, indices: Value, axis: i64) -> Result<Value> {
        self.emit(Code::Gather, &[x, indices], attrs![AXIS = axis])
    }

    /// Adds zeros before and after each axis.
    pub fn pad(&mut self, x: Value, amounts: &[[i64; 2]]) -> Result<Value> {
        let amounts = self.indices(&[amounts.len(), 2], amounts.as_flattened());
        self.apply(Code::Pad, &[x, amounts])
    }

    pub fn reduce(&mut self, code: Code, x: Value, axes: &[i64], keep_dims: bool) -> Result<Value> {
        let axes = self.ints(axes);
        self.emit(code, &[x, axes], attrs![KEEP_DIMS = keep_dims])
    }

    pub fn broadcast_to(&mut self, x: Value, shape: Value) -> Result<Value> {
        self.apply(Code::BroadcastTo, &[x, shape])
    }

    /// A tensor of the shape and dtype of `x`, in which every element is `value`.
    pub fn fill_like(&mut self, x: Value, value: f64) -> Result<Value> {
        let shape = self.shape(x)?;
        let value = self.scalar_like(x, value);
        self.apply(Code::Fill, &[shape, value])
    }
}

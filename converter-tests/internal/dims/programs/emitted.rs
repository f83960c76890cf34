//! A program as ops on inputs with open sizes.

use super::{Change, Operand, RANK, ScalarStep, Step, input_shapes};
use crate::ir::{Dim, Type, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};

/// `None` stands for what the builder has refused.
pub struct Program {
    pub tensors: Vec<Option<Value>>,
    pub scalars: Vec<Option<Value>>,
}

impl Program {
    pub fn of(b: &mut Builder, steps: &[Step]) -> Program {
        let shapes = input_shapes([Dim::fresh(), Dim::fresh(), Dim::fresh()], Dim::known);
        let inputs = shapes.map(|dims| b.add_input(Type::new(DType::F32, dims)));
        let mut program = Program {
            tensors: inputs.map(Some).to_vec(),
            scalars: vec![b.dim(inputs[0], 0).ok()],
        };

        for &step in steps {
            match step {
                Step::Scalar(step) => program.scalars.push(program.scalar(b, step)),
                Step::Tensor(tensor, axis, change) => {
                    let x = *tensor.get(&program.tensors);
                    let changed = x.and_then(|x| program.changed(b, x, axis, change));
                    program.tensors.push(changed);
                }
            }
        }
        program
    }

    fn operand(&self, b: &mut Builder, operand: Operand) -> Option<Value> {
        match operand {
            Operand::Number(number) => Some(b.int(number)),
            Operand::Scalar(index) => *index.get(&self.scalars),
            Operand::LatestScalar => *self.scalars.last()?,
            Operand::Extent { tensor, axis } => {
                b.dim((*tensor.get(&self.tensors))?, axis as i64).ok()
            }
        }
    }

    fn int32(&self, b: &mut Builder, operand: Operand) -> Option<Value> {
        let value = self.operand(b, operand)?;
        b.cast(value, DType::I32).ok()
    }

    fn scalar(&self, b: &mut Builder, step: ScalarStep) -> Option<Value> {
        match step {
            ScalarStep::Size(tensor) => {
                let shape = b.shape((*tensor.get(&self.tensors))?).ok()?;
                b.reduce(Code::ReduceProd, shape, &[0], false).ok()
            }
            ScalarStep::Binary(code, x, y) => {
                let x = self.operand(b, x)?;
                let y = self.operand(b, y)?;
                let dtype = b.dtype(x);
                let y = b.cast(y, dtype).ok()?;
                let result = b.apply(code, &[x, y]).ok()?;
                b.cast(result, dtype).ok()
            }
            ScalarStep::Cast(x) => {
                let x = self.operand(b, x)?;
                match b.dtype(x) {
                    DType::I32 => b.cast(x, DType::I64).ok(),
                    _ => b.cast(x, DType::I32).ok(),
                }
            }
        }
    }

    fn changed(&self, b: &mut Builder, x: Value, axis: usize, change: Change) -> Option<Value> {
        match change {
            Change::Reshape([first, second]) => {
                let mut sizes = vec![self.int32(b, first)?, self.int32(b, second)?];
                sizes.insert(axis, b.int(-1));
                b.reshape_by(x, &sizes).ok()
            }
            Change::Slice { begin, end, stride } => {
                let mask = |bound: Option<_>| 0b111 ^ (i64::from(bound.is_some()) << axis);
                let options = attrs![BEGIN_MASK = mask(begin), END_MASK = mask(end)];
                let begin = self.per_axis(b, axis, begin.unwrap_or(Operand::Number(0)), 0)?;
                let end = self.per_axis(b, axis, end.unwrap_or(Operand::Number(0)), 0)?;
                let strides = self.per_axis(b, axis, Operand::Number(stride), 1)?;
                let operands = [x, begin, end, strides];
                b.emit(Code::StridedSlice, &operands, options).ok()
            }
            Change::Pad(amount) => {
                let before = b.ints(&[0; RANK]);
                let after = self.per_axis(b, axis, amount, 0)?;
                let amounts = b.pack(&[before, after], 1).ok()?;
                b.apply(Code::Pad, &[x, amounts]).ok()
            }
            Change::Tile(count) => {
                let multiples = self.per_axis(b, axis, count, 1)?;
                b.apply(Code::Tile, &[x, multiples]).ok()
            }
            Change::ConcatWithItself => b.concat(&[x, x], axis as i64).ok(),
            Change::Convolve {
                size,
                stride,
                padding,
            } => {
                let rows = b.move_axis(x, axis, 1).ok()?;
                let image = b.expand_dims(rows, -1).ok()?;
                let filter = b.constant(Tensor::zeros(DType::F32, &[1, size as usize, 1, 1]));
                let bias = b.constant(Tensor::zeros(DType::F32, &[1]));
                let options = attrs![STRIDE_H = stride, STRIDE_W = 1, PADDING = padding];
                let image = b.emit(Code::Conv2d, &[image, filter, bias], options).ok()?;
                let rows = b.squeeze(image, &[-1]).ok()?;
                b.move_axis(rows, 1, axis).ok()
            }
        }
    }

    /// A vector with `own` for `axis`, and `others` for the rest.
    fn per_axis(&self, b: &mut Builder, axis: usize, own: Operand, others: i64) -> Option<Value> {
        let mut entries = [b.int(others); RANK];
        entries[axis] = self.int32(b, own)?;
        b.vector(&entries).ok()
    }
}

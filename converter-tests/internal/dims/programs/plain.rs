//! A program on plain integers, by TensorFlow's rules. It shares no code with the rows.

use super::{Change, Operand, RANK, ScalarStep, Step, input_shapes};
use crate::schema::{Code, Padding};

/// A step that makes a longer axis counts as failed.
const LONGEST_AXIS: i64 = 500;

type Shape = [i64; RANK];

#[derive(Clone, Copy)]
pub struct Scalar {
    pub value: i64,
    is_int64: bool,
    /// Whether it is a sum or a product that, at some step, did not fit its dtype.
    pub has_wrapped: bool,
}

impl Scalar {
    fn int32(value: i64) -> Scalar {
        Scalar {
            value,
            is_int64: false,
            has_wrapped: false,
        }
    }

    fn cast(self, is_int64: bool) -> Scalar {
        Scalar { is_int64, ..self }.holding(self.value.into())
    }

    fn holding(self, exact: i128) -> Scalar {
        let value = if self.is_int64 {
            exact as i64
        } else {
            (exact as i32).into()
        };
        Scalar {
            value,
            has_wrapped: self.has_wrapped || i128::from(value) != exact,
            ..self
        }
    }
}

pub struct Run {
    pub shapes: Vec<Option<Shape>>,
    pub scalars: Vec<Option<Scalar>>,
}

impl Run {
    pub fn of(sizes: [i64; 3], steps: &[Step]) -> Run {
        let mut run = Run {
            shapes: input_shapes(sizes, |size| size).map(Some).to_vec(),
            scalars: vec![Some(Scalar::int32(sizes[0]))],
        };
        for &step in steps {
            match step {
                Step::Scalar(step) => run.scalars.push(run.scalar(step)),
                Step::Tensor(tensor, axis, change) => {
                    let shape = *tensor.get(&run.shapes);
                    let changed = shape.and_then(|shape| run.changed(shape, axis, change));
                    run.shapes.push(changed);
                }
            }
        }
        run
    }

    fn operand(&self, operand: Operand) -> Option<Scalar> {
        match operand {
            Operand::Number(number) => Some(Scalar::int32(number)),
            Operand::Scalar(index) => *index.get(&self.scalars),
            Operand::LatestScalar => *self.scalars.last()?,
            Operand::Extent { tensor, axis } => {
                Some(Scalar::int32((*tensor.get(&self.shapes))?[axis]))
            }
        }
    }

    /// Nothing is promised of a tensor whose shape follows from a number that has wrapped around.
    fn index(&self, operand: Operand) -> Option<i64> {
        let scalar = self.operand(operand)?.cast(false);
        (!scalar.has_wrapped).then_some(scalar.value)
    }

    fn size(&self, operand: Operand) -> Option<i64> {
        self.index(operand).filter(|&size| size >= 0)
    }

    fn scalar(&self, step: ScalarStep) -> Option<Scalar> {
        match step {
            ScalarStep::Size(tensor) => {
                let shape = (*tensor.get(&self.shapes))?;
                Some(Scalar::int32(shape.iter().product()))
            }
            ScalarStep::Binary(code, x, y) => {
                let mut x = self.operand(x)?;
                let y = self.operand(y)?.cast(x.is_int64);
                x.has_wrapped |= y.has_wrapped;
                x.has_wrapped &= matches!(code, Code::Add | Code::Sub | Code::Mul);
                Some(x.holding(binary(code, x.value.into(), y.value.into())?))
            }
            ScalarStep::Cast(x) => self.operand(x).map(|x| x.cast(!x.is_int64)),
        }
    }

    fn changed(&self, mut shape: Shape, axis: usize, change: Change) -> Option<Shape> {
        let extent = shape[axis];
        shape[axis] = match change {
            Change::Reshape([first, second]) => {
                let count: i64 = shape.iter().product();
                let mut sizes = vec![self.size(first)?, self.size(second)?];
                sizes.insert(axis, 1);
                shape = sizes.try_into().ok()?;

                // Beside a size of zero, every number would do for the -1.
                let given: i64 = shape.iter().product();
                (count.checked_rem(given)? == 0).then(|| count / given)?
            }
            Change::Slice { begin, end, stride } => {
                let bound = |bound: Option<Operand>| match bound {
                    Some(operand) => self.index(operand).map(Some),
                    None => Some(None),
                };
                slice_len(extent, bound(begin)?, bound(end)?, stride)
            }
            Change::Pad(amount) => extent + self.size(amount)?,
            Change::Tile(count) => extent * self.size(count)?,
            Change::ConcatWithItself => 2 * extent,
            Change::Convolve {
                size,
                stride,
                padding,
            } => match padding {
                Padding::Same => (extent + stride - 1) / stride,
                Padding::Valid => (extent - size + stride) / stride,
            },
        };
        let is_valid = |size: &i64| (0..=LONGEST_AXIS).contains(size);
        shape.iter().all(is_valid).then_some(shape)
    }
}

fn binary(code: Code, x: i128, y: i128) -> Option<i128> {
    let floor_div = || {
        let rounds_up = x.checked_rem(y)? != 0 && (x < 0) != (y < 0);
        Some(x / y - i128::from(rounds_up))
    };
    Some(match code {
        Code::Add => x + y,
        Code::Sub => x - y,
        Code::Mul => x * y,
        Code::Div => x.checked_div(y)?,
        Code::FloorDiv => floor_div()?,
        Code::FloorMod => x - floor_div()? * y,
        Code::Maximum => x.max(y),
        Code::Less => (x < y).into(),
        Code::Equal => (x == y).into(),
        _ => unreachable!("{code} is not among the steps"),
    })
}

/// Counts the indices that Python would visit.
fn slice_len(extent: i64, begin: Option<i64>, end: Option<i64>, stride: i64) -> i64 {
    let from_front = |index: i64| if index < 0 { index + extent } else { index };
    let begin = begin.map(from_front);
    let end = end.map(from_front);

    let is_within = |&index: &i64| {
        if stride > 0 {
            begin.is_none_or(|begin| index >= begin) && end.is_none_or(|end| index < end)
        } else {
            begin.is_none_or(|begin| index <= begin) && end.is_none_or(|end| index > end)
        }
    };
    let visited = (0..extent).filter(is_within);
    visited.step_by(stride.unsigned_abs() as usize).count() as i64
}

//! Computes float64 arithmetic on integers exactly, in fixed point.
//!
//! Models work out crops and paddings in float64, as in `int((size - size * 0.875) / 2)`, where float32 could be off by
//! one. If every constant is a short binary fraction and no numerator passes 53 bits, float64 never rounds, so int64
//! gives the same result. Each such op gets a twin that computes the numerator. Casts and comparisons then read the
//! twins, and whatever is left unused is erased by the caller.

use super::interval::Interval;
use super::ranges::Ranges;
use crate::ir::{Graph, Op, Value};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, F32, F64, I32, I64};
use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

const MOST_NUMERATOR: i128 = 1 << f64::MANTISSA_DIGITS;
const MOST_SHIFT: u32 = 30;
/// Sizes and their factors come in short vectors.
const MOST_CONSTANT_ELEMENTS: usize = 32;

/// The exact value `numerator / 2^shift`.
#[derive(Clone, Copy)]
struct Fraction {
    numerator: Value,
    range: Interval,
    shift: u32,
}

type Fractions = FxHashMap<Value, Fraction>;

/// Returns whether the graph has changed. An error along the way only means that an op has no twin.
pub fn compute_exactly(graph: &mut Graph, ranges: &Ranges) -> bool {
    let mark = graph.op_capacity();
    let mut has_changed = false;
    let mut fractions = Fractions::default();
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if !graph.is_ordinary(&op) || op.outputs.len() != 1 {
            continue;
        }
        let b = &mut Builder::before(graph, id);
        if b.dtype(op.output()) == F64 {
            if let Ok(fraction) = twin(b, &op, &fractions, ranges).and_then(Fraction::checked) {
                fractions.insert(op.output(), fraction);
            }
        } else if op.inputs.iter().any(|input| fractions.contains_key(input))
            && let Ok(result) = read_twins(b, &op, &fractions)
        {
            graph.replace_uses(op.output(), result);
            graph.erase(id);
            has_changed = true;
        }
    }
    has_changed || graph.op_capacity() > mark
}

fn twin(b: &mut Builder, op: &Op, fractions: &Fractions, ranges: &Ranges) -> Result<Fraction> {
    use Code::*;
    if op.code == Cast {
        let x = op.inputs[0];
        ensure!(b.dtype(x).is_integer(), "it is not whole");
        let range = ranges.of(x).stored_as(b.dtype(x));
        ensure!(range.magnitude() <= MOST_NUMERATOR, "float64 rounds it");
        return Ok(Fraction::whole(b.cast(x, I64)?, range));
    }
    ensure!(
        op.inputs.iter().any(|input| fractions.contains_key(input)),
        "it has no exact operand"
    );

    match op.code {
        Mul => {
            let x = Fraction::of(b, op.inputs[0], fractions)?;
            let y = Fraction::of(b, op.inputs[1], fractions)?;
            x.times(b, y)
        }
        Div => {
            let x = Fraction::of(b, op.inputs[0], fractions)?;
            let divisor = b
                .uniform_value(op.inputs[1])
                .context("the divisor varies")?;
            let is_power_of_two =
                divisor.fract() == 0.0 && (divisor.abs() as u64).is_power_of_two();
            ensure!(is_power_of_two, "the quotient rounds");
            let reciprocal = b.div(1.0, op.inputs[1])?;
            let reciprocal = Fraction::of(b, reciprocal, fractions)?;
            x.times(b, reciprocal)
        }
        Floor | Ceil | Round => Fraction::of(b, op.inputs[0], fractions)?.rounded(b, op.code),
        _ => {
            let (numerator, operands) = on_numerators(b, op, fractions)?;
            let either = operands
                .iter()
                .map(|operand| operand.range)
                .fold(Interval::EMPTY, Interval::hull);
            let range = match (op.code, &operands[..]) {
                (Add, [x, y]) => x.range.plus(y.range),
                (Sub, [x, y]) => x.range.minus(y.range),
                (Neg, _) => Interval::ZERO.minus(either),
                (Abs, _) => either.abs(),
                (Maximum | Minimum | Select | SelectV2, _) => either,
                // The extreme of no elements is infinite.
                (ReduceMax | ReduceMin, _)
                    if b.ty(op.inputs[0]).count().is_some_and(|count| count > 0) =>
                {
                    either
                }
                _ if matches!(ops::row(op.code)?.class, Class::View | Class::Move) => {
                    either.hull(Interval::ZERO)
                }
                _ => bail!("it may round"),
            };
            Ok(Fraction {
                numerator,
                range,
                shift: operands[0].shift,
            })
        }
    }
}

/// Runs the op on the numerators of its data, over a common denominator. Gives its result, and those operands.
fn on_numerators(
    b: &mut Builder,
    op: &Op,
    fractions: &Fractions,
) -> Result<(Value, Vec<Fraction>)> {
    let places = ops::row(op.code)?.data_operands(&Site::of(b, op));
    let operands = places
        .iter()
        .map(|&place| Fraction::of(b, op.inputs[place], fractions));
    let mut operands = operands.collect::<Result<Vec<_>>>()?;
    let shift = operands
        .iter()
        .map(|operand| operand.shift)
        .max()
        .context("it has no data")?;

    let mut inputs = op.inputs.clone();
    for (operand, place) in operands.iter_mut().zip(places) {
        *operand = operand.with_shift(b, shift)?;
        inputs[place] = operand.numerator;
    }
    Ok((b.emit(op.code, &inputs, op.attrs.clone())?, operands))
}

/// For an op that takes float64 and gives something else.
fn read_twins(b: &mut Builder, op: &Op, fractions: &Fractions) -> Result<Value> {
    use Code::*;
    // Where nothing was computed in float64, there is nothing to gain.
    let is_computed = |&input: &Value| b.producer(input).is_some_and(|id| b.op(id).code != Cast);
    ensure!(op.inputs.iter().any(is_computed), "it is exact already");
    match op.code {
        Cast => Fraction::of(b, op.inputs[0], fractions)?.cast(b, b.dtype(op.output())),
        Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual | Shape => {
            Ok(on_numerators(b, op, fractions)?.0)
        }
        _ => bail!("it needs a float"),
    }
}

impl Fraction {
    fn whole(numerator: Value, range: Interval) -> Fraction {
        Fraction {
            numerator,
            range,
            shift: 0,
        }
    }

    fn of(b: &mut Builder, value: Value, fractions: &Fractions) -> Result<Fraction> {
        if let Some(&fraction) = fractions.get(&value) {
            return Ok(fraction);
        }
        let tensor = b.as_constant(value).context("it is not exact")?.clone();
        ensure!(
            tensor.dtype() == F64 && tensor.len() <= MOST_CONSTANT_ELEMENTS,
            "it is no factor"
        );
        let numbers = tensor.values::<f64>();
        let scaled = |shift: u32| numbers.iter().map(move |x| x * f64::from(1 << shift));
        let shift = (0..=MOST_SHIFT).find(|&shift| scaled(shift).all(|x| x.fract() == 0.0));
        let shift = shift.context("it is no short binary fraction")?;

        let numerators: Vec<_> = scaled(shift).map(|x| x as i64).collect();
        let range = Interval::around(numerators.iter().map(|&x| x.into()));
        let numerator = b.constant(Tensor::from_vec(tensor.shape(), numerators));
        Fraction {
            numerator,
            range,
            shift,
        }
        .checked()
    }

    fn checked(self) -> Result<Fraction> {
        let is_exact = !self.range.is_empty()
            && self.range.magnitude() <= MOST_NUMERATOR
            && self.shift <= MOST_SHIFT;
        ensure!(is_exact, "float64 may round it");
        Ok(self)
    }

    fn with_shift(self, b: &mut Builder, shift: u32) -> Result<Fraction> {
        if shift == self.shift {
            return Ok(self);
        }
        let factor = 1i64 << (shift - self.shift);
        let numerator = b.mul(self.numerator, factor)?;
        let range = self.range.times(Interval::around([factor.into()]));
        Fraction {
            numerator,
            range,
            shift,
        }
        .checked()
    }

    fn times(self, b: &mut Builder, other: Fraction) -> Result<Fraction> {
        Ok(Fraction {
            numerator: b.mul(self.numerator, other.numerator)?,
            range: self.range.times(other.range),
            shift: self.shift + other.shift,
        })
    }

    /// As FLOOR, CEIL or ROUND does.
    fn rounded(self, b: &mut Builder, code: Code) -> Result<Fraction> {
        if self.shift == 0 {
            return Ok(self);
        }
        let one = 1i64 << self.shift;
        let raised = match code {
            Code::Floor => self.numerator,
            Code::Ceil => b.add(self.numerator, one - 1)?,
            _ => {
                // Ties go to the even neighbour.
                let in_pair = b.floor_mod(self.numerator, 2 * one)?;
                let is_odd = b.greater_equal(in_pair, one)?;
                let tie_break = b.cast(is_odd, I64)?;
                let half = b.add(tie_break, one / 2 - 1)?;
                b.add(self.numerator, half)?
            }
        };
        let range = Interval::new(
            self.range.low >> self.shift,
            (self.range.high >> self.shift) + 1,
        );
        Ok(Fraction::whole(b.floor_div(raised, one)?, range))
    }

    fn cast(self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let one = 1i64 << self.shift;
        let value = match dtype {
            F32 => b
                .cast(self.numerator, F32)
                .and_then(|rounded| b.div(rounded, one))?,
            I32 | I64 if self.shift == 0 => self.numerator,
            I32 | I64 if self.range.low >= 0 => b.floor_div(self.numerator, one)?,
            I32 | I64 => b.div(self.numerator, one)?,
            _ => bail!("it may be out of range"),
        };
        b.cast(value, dtype)
    }
}

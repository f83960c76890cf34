//! Corrects an op's result at a corner, with a SELECT_V2, which passes infinities and NaNs on as they are.
//!
//! A result that equals the largest float may be a clamped infinity or truly that number, which is a common mask. To
//! tell them apart, arithmetic is repeated at a quarter of the scale. Scaling by a power of two rounds nothing, so this
//! *witness* exceeds a quarter of the largest float exactly where the true result is infinite.

use super::contents::Contents;
use super::{Candidate, huge, is_layer, number, producer, sole_reader};
use crate::ir::{Graph, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;

const QUARTER_OF_LARGEST: f64 = f32::MAX as f64 / 4.0;
const SECOND_LARGEST: f64 = f32::MAX.next_down() as f64;

pub enum Patch {
    /// The kernel clamps this infinity to the largest float.
    Infinity(f64),
    /// The kernel makes a number of a NaN in its first operand.
    Nan,
    /// The same for a kernel that gives one result for many elements.
    NanAmongMany,
    /// The kernel gives the largest float for no elements, in place of this infinity.
    Empty(f64),
    /// The kernel is wrong near the largest float.
    HugeArgument,
    /// The kernel makes a number of an infinite operand, which should pass as it is.
    InfiniteArgument,
}

pub fn choose(candidate: &Candidate) -> Option<Vec<Patch>> {
    use Code::*;
    let op = candidate.op;
    if !candidate.graph.is_ordinary(op) && !is_layer(op.code) {
        return None;
    }
    let attention = candidate.result_attention();
    let mut patches = Vec::new();

    let result = candidate.result();
    if attention.infinity.covers(result.infinite) && !is_restored(candidate.graph, op.output()) {
        match op.code {
            ReduceMax if may_be_empty(candidate) => patches.push(Patch::Empty(f64::NEG_INFINITY)),
            ReduceMin if may_be_empty(candidate) => patches.push(Patch::Empty(f64::INFINITY)),
            _ if clamps(candidate) => patches.extend(infinities(result).map(Patch::Infinity)),
            _ => {}
        }
    }

    // These come last, since XNNPACK's average of a NaN looks like a clamped infinity.
    let loses_nan = || attention.nan.covers(candidate.operand(0).nan);
    match op.code {
        Maximum | Minimum | Exp | Log if loses_nan() && !restores_nan(candidate.graph, op) => {
            patches.push(Patch::Nan)
        }
        ReduceMax | ReduceMin | AveragePool2d if loses_nan() => patches.push(Patch::NanAmongMany),
        _ => {}
    }
    match op.code {
        Sqrt | Log if huge::is_rescaled(candidate.graph, op) => {}
        Sqrt | Log if candidate.operand(0).peak > huge::LARGEST_SAFE_ARGUMENT => {
            patches.push(Patch::HugeArgument)
        }
        Log if must_stay_finite(candidate) => patches.push(Patch::HugeArgument),
        Log if must_pass_infinity(candidate) => patches.push(Patch::InfiniteArgument),
        _ => {}
    }
    (!patches.is_empty() && !huge::is_step_of_patch(candidate.graph, op)).then_some(patches)
}

fn clamps(candidate: &Candidate) -> bool {
    use Code::*;
    let op = candidate.op;
    match op.code {
        Add | Sub | Mul | Div | AveragePool2d | MaxPool2d => true,
        // The kernel multiplies where the exponent is one whole number.
        Pow => candidate.graph.ty(op.inputs[1]).count().unwrap_or(1) == 1,
        BatchMatmul => false,
        code => is_layer(code),
    }
}

/// With AVX-512, XNNPACK's LOG of a huge number is infinite. An operand that may be infinite may be huge too.
fn must_stay_finite(candidate: &Candidate) -> bool {
    let operand = candidate.operand(0);
    let attention = candidate.result_attention();
    attention.infinity.covers(operand.infinite) && operand.high == f32::INFINITY
}

/// Without AVX-512, XNNPACK's LOG of infinity is 88.4.
fn must_pass_infinity(candidate: &Candidate) -> bool {
    let operand = candidate.operand(0);
    let is_heeded = candidate
        .operand_attention(0)
        .infinity
        .covers(operand.infinite);
    is_heeded && operand.high == f32::INFINITY && !passes_infinity(candidate.graph, candidate.op)
}

/// Whether the op has that patch already, in a file that is converted again.
fn passes_infinity(graph: &Graph, op: &Op) -> bool {
    let mut readers = graph.users(op.output()).map(|id| graph.op(id));
    readers.any(|choice| choice.code == Code::SelectV2 && choice.inputs[1] == op.inputs[0])
}

/// The same for the patch of a NaN.
fn restores_nan(graph: &Graph, op: &Op) -> bool {
    let x = op.inputs[0];
    let tests_operand = |test: &Op| test.code == Code::NotEqual && test.inputs[..] == [x, x];
    sole_reader(graph, op).is_some_and(|choice| {
        choice.code == Code::SelectV2
            && producer(graph, choice.inputs[0]).is_some_and(tests_operand)
            && number(graph, choice.inputs[1]).is_some_and(f64::is_nan)
    })
}

fn may_be_empty(candidate: &Candidate) -> bool {
    let count = candidate.graph.ty(candidate.op.inputs[0]).count();
    count.is_none_or(|count| count == 0)
}

fn infinities(contents: Contents) -> impl Iterator<Item = f64> {
    let low = (contents.low == f32::NEG_INFINITY).then_some(f64::NEG_INFINITY);
    let high = (contents.high == f32::INFINITY).then_some(f64::INFINITY);
    low.into_iter().chain(high)
}

/// Whether this is the comparison of a patch, in a file that is converted again.
pub fn is_overflow_test(graph: &Graph, op: &Op) -> bool {
    let is_threshold = |bound: f64| [QUARTER_OF_LARGEST, SECOND_LARGEST].contains(&bound.abs());
    matches!(op.code, Code::Greater | Code::Less)
        && number(graph, op.inputs[1]).is_some_and(is_threshold)
}

fn is_restored(graph: &Graph, value: Value) -> bool {
    graph.users(value).map(|id| graph.op(id)).any(|choice| {
        choice.code == Code::SelectV2
            && producer(graph, choice.inputs[0]).is_some_and(|test| is_overflow_test(graph, test))
    })
}

pub fn emit(b: &mut Builder, op: &Op, patches: Vec<Patch>) -> Result<Value> {
    let x = op.inputs[0];
    let plain = repeat(b, op, x);
    let mut result = plain;
    let mut known_witness = None;
    for patch in patches {
        result = match patch {
            Patch::Infinity(infinity) => {
                let witness = match known_witness {
                    Some(witness) => witness,
                    None => *known_witness.insert(witness(b, op, plain)?),
                };
                restore(b, result, witness, infinity)?
            }
            Patch::Nan => {
                let is_nan = b.not_equal(x, x)?;
                b.select(is_nan, f64::NAN, result)?
            }
            Patch::NanAmongMany => {
                let has_nan = has_nan_among_many(b, op)?;
                b.select(has_nan, f64::NAN, result)?
            }
            Patch::Empty(infinity) => {
                // Of bounded elements, only none at all give the largest float.
                let bounded = b.apply(Code::ReluN1To1, &[x])?;
                let witness = Witness::of_clamped(repeat(b, op, bounded));
                restore(b, result, witness, infinity)?
            }
            Patch::InfiniteArgument => {
                let is_infinite = b.greater(x, f64::from(f32::MAX))?;
                b.select(is_infinite, x, result)?
            }
            Patch::HugeArgument => huge::rescale(b, op, result)?,
        };
    }
    Ok(result)
}

/// The same op, on another first operand of the same type.
fn repeat(b: &mut Builder, op: &Op, first: Value) -> Value {
    let mut inputs = op.inputs.clone();
    inputs[0] = first;
    let fact = b.fact(op.output()).clone();
    let place = b.producer(op.output()).expect("an op produces its result");
    let attrs = op.attrs.clone();
    let copy = b.insert(
        place,
        op.code,
        &inputs,
        attrs,
        vec![fact],
        op.origin.clone(),
    );
    b.op(copy).output()
}

/// A value whose magnitude exceeds `bound` where the true result is infinite, and that has its sign there.
#[derive(Clone, Copy)]
struct Witness {
    value: Value,
    bound: f64,
}

impl Witness {
    /// For ops whose finite results do not hit the largest float exactly, such as sums of many products.
    fn of_clamped(value: Value) -> Witness {
        let bound = SECOND_LARGEST;
        Witness { value, bound }
    }
}

/// Each formula also holds where an operand is infinite, though the kernels clamp it as they scale it.
fn witness(b: &mut Builder, op: &Op, result: Value) -> Result<Witness> {
    let x = op.inputs[0];
    let value = match op.code {
        Code::Add | Code::Sub => {
            let quarters = [b.mul(x, 0.25)?, b.mul(op.inputs[1], 0.25)?];
            b.apply(op.code, &quarters)?
        }
        // An infinite factor stays unscaled in one of the two terms.
        Code::Mul => {
            let first = eighth_of_product(b, x, op.inputs[1])?;
            let second = eighth_of_product(b, op.inputs[1], x)?;
            b.add(first, second)?
        }
        // The second term keeps `inf / inf` a NaN.
        Code::Div => {
            let divisor = b.mul(op.inputs[1], 8.0)?;
            let first = b.div(x, divisor)?;
            let second = b.mul(result, 0.125)?;
            b.add(first, second)?
        }
        _ => return Ok(Witness::of_clamped(result)),
    };
    let bound = QUARTER_OF_LARGEST;
    Ok(Witness { value, bound })
}

fn eighth_of_product(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let eighth = b.mul(y, 0.125)?;
    b.mul(x, eighth)
}

fn restore(b: &mut Builder, result: Value, witness: Witness, infinity: f64) -> Result<Value> {
    let is_infinite = if infinity > 0.0 {
        b.greater(witness.value, witness.bound)?
    } else {
        b.less(witness.value, -witness.bound)?
    };
    b.select(is_infinite, infinity, result)
}

/// Runs the op on marks that are zero but for the NaNs, with the sign that it will not skip.
fn has_nan_among_many(b: &mut Builder, op: &Op) -> Result<Value> {
    let is_nan = b.not_equal(op.inputs[0], op.inputs[0])?;
    if op.code == Code::ReduceMin {
        let marks = b.select(is_nan, -1.0, 0.0)?;
        let found = repeat(b, op, marks);
        b.less(found, 0.0)
    } else {
        let marks = b.select(is_nan, 1.0, 0.0)?;
        let found = repeat(b, op, marks);
        b.greater(found, 0.0)
    }
}

//! Rewrites that proven ranges make exact.

use super::interval::Interval;
use super::ranges::Ranges;
use crate::conform::dtype::compute_in;
use crate::ir::{Graph, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{F64, I32, I64};
use anyhow::Result;

/// Returns whether the graph has changed.
pub fn simplify(graph: &mut Graph, ranges: &Ranges) -> bool {
    let mut has_changed = false;
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if !graph.is_ordinary(&op) || op.outputs.len() != 1 {
            continue;
        }
        let b = &mut Builder::before(graph, id);
        let result = match op.code {
            Code::Maximum | Code::Minimum => Ok(without_idle_bound(b, &op, ranges)),
            Code::UnsortedSegmentMax | Code::UnsortedSegmentMin | Code::UnsortedSegmentProd => {
                in_int32(b, &op, ranges)
            }
            Code::Cast | Code::Floor | Code::Ceil => rounded_quotient(b, &op, ranges),
            _ => continue,
        };
        if let Ok(Some(result)) = result {
            graph.replace_uses(op.output(), result);
            graph.erase(id);
            has_changed = true;
        }
    }
    has_changed
}

/// Lowerings bound an int64 index wherever a kernel would wrap it. Most indices never come near the bound.
fn without_idle_bound(graph: &Graph, op: &Op, ranges: &Ranges) -> Option<Value> {
    let [x, bound] = op.inputs[..] else {
        return None;
    };
    if graph.dtype(x) != I64 || graph.ty(bound).rank() != Some(0) {
        return None;
    }
    let bound = i128::from(graph.fact(bound).int()?);
    let is_idle = match op.code {
        Code::Maximum => ranges.of(x).low >= bound,
        _ => ranges.of(x).high <= bound,
    };
    is_idle.then_some(x)
}

/// For the ops that have an int32 kernel, and whose int64 expansion is costly.
fn in_int32(b: &mut Builder, op: &Op, ranges: &Ranges) -> Result<Option<Value>> {
    let fits = |value: Value| b.dtype(value) == I64 && ranges.of(value).fits_int32();
    if !fits(op.inputs[0]) || !fits(op.output()) {
        return Ok(None);
    }
    Ok(compute_in(b, op, I32, |b, x, dtype| b.cast(x, dtype))?.pop())
}

/// Python's `/` divides integers in float64, which is precise enough that rounding the quotient of two int32 values is
/// integer division. Float32 is not.
fn rounded_quotient(b: &mut Builder, op: &Op, ranges: &Ranges) -> Result<Option<Value>> {
    let dtype = b.dtype(op.output());
    let Some(division) = b.producer(op.inputs[0]).map(|id| b.op(id).clone()) else {
        return Ok(None);
    };
    let is_rounding = op.code != Code::Cast || matches!(dtype, I32 | I64);
    if !is_rounding
        || division.code != Code::Div
        || !b.is_ordinary(&division)
        || b.dtype(division.output()) != F64
    {
        return Ok(None);
    }
    let (Some(x), Some(y)) = (
        Whole::of(b, division.inputs[0], ranges),
        Whole::of(b, division.inputs[1], ranges),
    ) else {
        return Ok(None);
    };
    // A zero divisor gives an infinity, which only a cast to an integer leaves undefined.
    let is_cut = |user| b.op(user).code == Code::Cast && b.dtype(b.op(user).output()).is_integer();
    let may_divide_by_zero = op.code == Code::Cast || b.users(op.output()).all(is_cut);
    let least_divisor = if may_divide_by_zero { 0 } else { 1 };
    let may_negate = x.range.low > Interval::INT32.low;
    if y.range.low < least_divisor || (op.code == Code::Ceil && !may_negate) {
        return Ok(None);
    }

    let x = b.cast(x.value, I32)?;
    let mut divisor = b.cast(y.value, I32)?;
    if y.range.low == 0 {
        // The kernels would fail the whole run.
        divisor = b.maximum(divisor, 1)?;
    }
    let quotient = match op.code {
        Code::Cast => b.div(x, divisor)?,
        Code::Floor => b.floor_div(x, divisor)?,
        _ => {
            let negated = b.neg(x)?;
            let rounded_down = b.floor_div(negated, divisor)?;
            b.neg(rounded_down)?
        }
    };
    b.cast(quotient, dtype).map(Some)
}

/// The whole numbers behind a float64 value, all of which fit int32.
struct Whole {
    value: Value,
    range: Interval,
}

impl Whole {
    fn of(graph: &Graph, float: Value, ranges: &Ranges) -> Option<Whole> {
        let whole = if let Some(tensor) = graph.as_constant(float) {
            let number = tensor
                .uniform_value()
                .filter(|number| number.fract() == 0.0)?;
            Whole {
                value: float,
                range: Interval::around([number as i128]),
            }
        } else {
            let cast = graph.op(graph.producer(float)?);
            let value = *cast.inputs.first()?;
            if cast.code != Code::Cast
                || !graph.is_ordinary(cast)
                || !graph.dtype(value).is_integer()
            {
                return None;
            }
            Whole {
                value,
                range: ranges.of(value).stored_as(graph.dtype(value)),
            }
        };
        whole.range.fits_int32().then_some(whole)
    }
}

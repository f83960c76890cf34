//! The bounds of an op's results, from those of its operands. They are exact numbers, which are yet to wrap or round.

use super::Ranges;
use crate::conform::narrowing::interval::Interval;
use crate::ir::{Graph, Op, Value};
use crate::ops::{self, Class, axis_index};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::DType;

/// No axis is longer, and no tensor has more elements.
const MOST_ELEMENTS: i128 = i32::MAX as i128;
/// A larger constant of floats or bytes holds weights, which are not worth reading.
const MOST_READ_WEIGHTS: usize = 4096;

/// Of a value that no op computes.
pub fn of_stored(graph: &Graph, value: Value) -> Interval {
    let dtype = graph.dtype(value);
    let Some(tensor) = graph.as_constant(value) else {
        return Interval::of_dtype(dtype);
    };
    if tensor.is_empty() {
        return Interval::ZERO;
    }

    let tensor = tensor.splat_element().unwrap_or_else(|| tensor.clone());
    let is_small = tensor.len() <= MOST_READ_WEIGHTS;
    let is_read = match dtype {
        DType::I32 | DType::I64 => true,
        DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::U32 => is_small,
        _ => false,
    };
    if is_read {
        Interval::around(tensor.values::<i64>().iter().map(|&x| x.into()))
    } else if dtype.is_float() && is_small {
        let ends = |x: &f64| [x.floor() as i128, x.ceil() as i128];
        Interval::around(tensor.values::<f64>().iter().flat_map(ends)).stored_as(dtype)
    } else {
        Interval::of_dtype(dtype)
    }
}

/// One interval for each result.
pub fn of_results(graph: &Graph, op: &Op, ranges: &Ranges) -> Vec<Interval> {
    let operands: Vec<_> = op.inputs.iter().map(|&input| ranges.of(input)).collect();
    if operands.iter().any(|operand| operand.is_empty()) {
        return vec![Interval::EMPTY; op.outputs.len()];
    }

    // A file's op may be malformed, and one with scales or an activation does more than its code says.
    let is_quantized = |&value: &Value| graph.quantization(value).is_some();
    let is_plain = !op.inputs.iter().chain(&op.outputs).any(is_quantized)
        && op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None
        && ops::row(op.code).is_ok_and(|row| row.arity.contains(&op.inputs.len()));
    let elements = if is_plain && !op.outputs.is_empty() {
        arithmetic(graph, op, &operands)
            .or_else(|| reduction(graph, op, &operands))
            .or_else(|| selection(graph, op, &operands))
    } else {
        None
    };
    let of_result = |result| {
        positions(graph, op, result)
            .or(elements)
            .unwrap_or(Interval::ALL)
    };
    (0..op.outputs.len()).map(of_result).collect()
}

/// For the results that are places in the first operand, or its sizes.
fn positions(graph: &Graph, op: &Op, result: usize) -> Option<Interval> {
    let x = *op.inputs.first()?;
    let longest = match (op.code, result) {
        (Code::Shape, 0) => return Some(Interval::new(0, longest_axis(graph, x))),
        (Code::ArgMax | Code::ArgMin, 0) => {
            let axis = op.inputs.get(1).and_then(|&axis| graph.fact(axis).int());
            axis.and_then(|axis| extent(graph, x, axis))
        }
        (Code::TopkV2 | Code::Multinomial, _) if result + 1 == op.outputs.len() => {
            extent(graph, x, -1)
        }
        (Code::Where, 0) | (Code::Unique, 1) => None,
        _ => return None,
    };
    let longest = longest.unwrap_or_else(|| longest_axis(graph, x));
    Some(Interval::new(0, longest.max(1) - 1))
}

fn extent(graph: &Graph, x: Value, axis: i64) -> Option<i128> {
    let dims = graph.ty(x).dims.as_ref()?;
    dims[axis_index(axis, dims.len()).ok()?]
        .value()
        .map(i128::from)
}

fn longest_axis(graph: &Graph, x: Value) -> i128 {
    let longest = graph
        .ty(x)
        .shape()
        .and_then(|shape| shape.into_iter().max());
    longest.map_or(MOST_ELEMENTS, |longest| longest as i128)
}

fn arithmetic(graph: &Graph, op: &Op, operands: &[Interval]) -> Option<Interval> {
    use Code::*;
    let dtype = graph.dtype(op.output());
    let is_integer = dtype.is_integer();
    Some(match (op.code, operands) {
        (Cast, _) if dtype == DType::Bool => Interval::of_dtype(dtype),
        (Cast | Floor | Ceil | Round, &[x]) => x,
        (Neg, &[x]) => Interval::ZERO.minus(x),
        (Abs, &[x]) => x.abs(),
        (Square, &[x]) => x.squared(),
        (Relu, &[x]) => x.combined(Interval::ZERO, i128::max),
        (Relu6, _) => Interval::new(0, 6),
        (Logistic | Softmax | Relu0To1 | RandomUniform, _) => Interval::new(0, 1),
        (Sign | Tanh | Sin | Cos | ReluN1To1, _) => Interval::new(-1, 1),
        (Add, &[x, y]) => x.plus(y),
        (AddN, _) if is_integer => operands.iter().copied().reduce(Interval::plus)?,
        (Sub, &[x, y]) => x.minus(y),
        (Mul, &[x, y]) => x.times(y),
        (SquaredDifference, &[x, y]) => x.minus(y).squared(),
        (Maximum, &[x, y]) => x.combined(y, i128::max),
        (Minimum, &[x, y]) => x.combined(y, i128::min),
        (Div | FloorDiv, &[x, y]) if y.low > 0 => quotient(x, y),
        (Div | FloorDiv, &[x, y]) if y.high < 0 => quotient(Interval::ZERO.minus(x), y.abs()),
        (Div | FloorDiv, &[x, y]) if is_integer && x.low >= 0 && y.low >= 0 => {
            x.hull(Interval::ZERO)
        }
        (Div | FloorDiv, &[x, _]) if is_integer => Interval::new(-x.magnitude(), x.magnitude()),
        (FloorMod, &[_, y]) if is_integer => {
            Interval::around([0, (y.low + 1).min(0), (y.high - 1).max(0)])
        }
        (Pow, &[x, y]) if is_integer && y.low >= 0 => power(x, y.high),
        (Range, &[start, limit, _]) if is_integer => start.hull(limit),
        _ => return None,
    })
}

/// By a positive divisor, and rounded either way.
fn quotient(x: Interval, divisor: Interval) -> Interval {
    let rounded_down = x.combined(divisor, i128::div_euclid);
    let rounded_up = x.combined(divisor, |x, y| -(-x).div_euclid(y));
    rounded_down.hull(rounded_up)
}

/// Of a product of at most `factors` integers.
fn power(x: Interval, factors: i128) -> Interval {
    let factors = factors.clamp(0, u32::MAX.into()) as u32;
    let most = x.magnitude().saturating_pow(factors).max(1);
    Interval::new(if x.low < 0 { -most } else { 0 }, most)
}

/// Of integers only: sums of floats round.
fn reduction(graph: &Graph, op: &Op, operands: &[Interval]) -> Option<Interval> {
    use Code::*;
    let dtype = graph.dtype(op.output());
    if !dtype.is_integer() {
        return None;
    }
    let terms = || terms_per_result(graph, op);
    let sum = |x: Interval| x.times(Interval::new(0, terms()));
    Some(match (op.code, operands) {
        (Sum | Cumsum | SegmentSum | UnsortedSegmentSum, &[x, ..]) | (ScatterNd, &[_, x, _]) => {
            sum(x)
        }
        (BatchMatmul, &[x, y]) => sum(x.times(y)),
        (Mean, &[x, _]) if sum(x).is_within(Interval::of_dtype(dtype)) => x.hull(Interval::ZERO),
        (ReduceProd | UnsortedSegmentProd, &[x, ..]) => power(x, terms()),
        _ => return None,
    })
}

/// The most elements that go into one element of a reduction, a running sum, a scatter or a matrix product.
pub fn terms_per_result(graph: &Graph, op: &Op) -> i128 {
    use Code::*;
    let count = |value: Value| {
        graph
            .ty(value)
            .count()
            .map_or(MOST_ELEMENTS, |count| count as i128)
    };
    let along_axes = |x: Value, axes: Value| {
        let axes = graph.fact(axes).ints()?;
        let times_extent = |terms: i128, axis| terms.checked_mul(extent(graph, x, axis)?);
        axes.into_iter().try_fold(1, times_extent)
    };
    match (op.code, &op.inputs[..]) {
        (Sum | Mean | ReduceProd | Cumsum, &[x, axes]) => along_axes(x, axes).unwrap_or(count(x)),
        (SegmentSum | UnsortedSegmentSum | UnsortedSegmentProd, &[_, ids, ..])
        | (ScatterNd, &[ids, ..]) => count(ids),
        (BatchMatmul, &[x, _]) => longest_axis(graph, x),
        _ => MOST_ELEMENTS,
    }
}

/// For the ops whose results are elements of their operands, or fillers.
fn selection(graph: &Graph, op: &Op, operands: &[Interval]) -> Option<Interval> {
    use Code::*;
    let row = ops::row(op.code).ok()?;
    let data = operands.iter().take(row.data.end).skip(row.data.start);
    let data = data.copied().reduce(Interval::hull)?;
    // The extreme of no elements is the end of the dtype.
    let may_be_empty = graph
        .ty(op.inputs[0])
        .count()
        .is_none_or(|count| count == 0);
    let all = Interval::of_dtype(graph.dtype(op.output()));
    Some(match op.code {
        Padv2 => data.hull(*operands.get(2)?),
        Pad | SpaceToBatchNd | MatrixDiag => data.hull(Interval::ZERO),
        ZerosLike => Interval::ZERO,
        ReduceMax if may_be_empty => Interval::new(all.low, data.high),
        ReduceMin if may_be_empty => Interval::new(data.low, all.high),
        ReduceMax | ReduceMin | Select | SelectV2 | TopkV2 | Unique => data,
        // There is no int64 kernel, so the lowering puts its own filler in the empty segments.
        UnsortedSegmentMax | UnsortedSegmentMin if graph.dtype(op.output()) == DType::I64 => data,
        _ if matches!(row.class, Class::View | Class::Move) => data,
        _ => return None,
    })
}

//! What each value may hold when TensorFlow computes it.
//!
//! One sweep of interval arithmetic bounds each value. Bounds alone say too little, since nearly anything can overflow.
//! So a value also records the most likely cause for which it may be infinite, NaN or zero.

use super::{constant, copied_operands, is_layer, number, producer};
use crate::ir::{Graph, Module, Op, Value};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};

const INFINITY: f32 = f32::INFINITY;
/// A larger constant is not read, unless all its elements are equal.
const MOST_READ_ELEMENTS: usize = 1 << 16;
/// A positive term up to this size is an epsilon, there to keep a sum from zero.
const LARGEST_EPSILON: f32 = 0.1;
/// Stands for a huge number of unknown size. An exponential gets this large from an argument of only 70.
const HUGE: f32 = 1e30;

/// Why a value may be at a corner, from the least likely to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Never,
    /// Sums and products overflow, or an epsilon cancels.
    Accident,
    /// The app passes such a value in, and no layer has mixed it with others.
    Input,
    /// One of the causes below, behind a layer or in another graph.
    Distant,
    /// An exponential overflows.
    Growth,
    /// Ordinary numbers lead to it: a zero divisor, a negative radicand, an infinite constant.
    Pole,
}

#[derive(Clone, Copy)]
pub struct Contents {
    /// Bounds on the elements that are not NaN.
    pub low: f32,
    pub high: f32,
    pub infinite: Cause,
    pub nan: Cause,
    pub zero: Cause,
    /// The largest finite magnitude that constants and exponentials put there.
    pub peak: f32,
}

impl Contents {
    /// Any number, and infinite or NaN for this cause.
    fn any(cause: Cause) -> Contents {
        Contents {
            low: -INFINITY,
            high: INFINITY,
            infinite: cause,
            nan: cause,
            zero: Cause::Pole,
            peak: 0.0,
        }
    }

    fn of_constant(tensor: &Tensor) -> Contents {
        if !tensor.dtype().is_float() {
            return Contents::any(Cause::Never);
        }
        let tensor = tensor.splat_element().unwrap_or_else(|| tensor.clone());
        if tensor.len() > MOST_READ_ELEMENTS {
            return Contents::any(Cause::Distant);
        }
        let values = tensor.values::<f32>();
        let elements = values.iter().map(|&value| Contents::of_number(value));
        elements
            .reduce(Contents::union)
            .unwrap_or(Contents::any(Cause::Never))
    }

    fn of_number(value: f32) -> Contents {
        let pole_if = |holds| if holds { Cause::Pole } else { Cause::Never };
        Contents {
            low: value,
            high: value,
            infinite: pole_if(value.is_infinite()),
            nan: pole_if(value.is_nan()),
            zero: pole_if(value == 0.0),
            peak: if value.is_finite() { value.abs() } else { 0.0 },
        }
    }

    fn union(self, other: Contents) -> Contents {
        Contents {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            infinite: self.infinite.max(other.infinite),
            nan: self.nan.max(other.nan),
            zero: self.zero.max(other.zero),
            peak: self.peak.max(other.peak),
        }
    }

    fn within(self, low: f32, high: f32) -> Contents {
        Contents { low, high, ..self }
    }

    fn clamped(self, low: f32, high: f32) -> Contents {
        self.within(self.low.max(low).min(high), self.high.min(high).max(low))
            .may_be_zero(Cause::Pole)
    }

    fn may_be_infinite(self, cause: Cause) -> Contents {
        let infinite = self.infinite.max(cause);
        Contents { infinite, ..self }
    }

    fn may_be_nan(self, cause: Cause) -> Contents {
        let nan = self.nan.max(cause);
        Contents { nan, ..self }
    }

    fn may_be_zero(self, cause: Cause) -> Contents {
        let zero = self.zero.max(cause);
        Contents { zero, ..self }
    }

    fn with_peak(self, peak: f32) -> Contents {
        Contents { peak, ..self }
    }

    /// Why the value may be below zero. What keeps it from zero also keeps it from there.
    fn negative(self) -> Cause {
        if self.high < 0.0 {
            Cause::Pole
        } else if self.low < 0.0 {
            self.zero
        } else {
            Cause::Never
        }
    }

    fn is_epsilon(self) -> bool {
        self.low > 0.0 && self.high <= LARGEST_EPSILON
    }

    /// Lets the bounds rule out causes, and the other way round. A bound that came out as NaN says nothing.
    fn settled(mut self) -> Contents {
        if self.low.is_nan() {
            self.low = -INFINITY;
        }
        if self.high.is_nan() {
            self.high = INFINITY;
        }
        if self.low.is_finite() && self.high.is_finite() {
            self.infinite = Cause::Never;
        }
        if self.low > 0.0 || self.high < 0.0 {
            self.zero = Cause::Never;
        }
        self.peak = self.peak.min(self.low.abs().max(self.high.abs()));
        self
    }
}

/// The contents of a graph's values. Constants are read on demand, so that weights never are.
pub struct GraphContents(Vec<Contents>);

impl GraphContents {
    pub fn of(&self, graph: &Graph, value: Value) -> Contents {
        match constant(graph, value) {
            Some(tensor) => Contents::of_constant(tensor).settled(),
            None => self.0[value.index()],
        }
    }
}

pub fn analyze(module: &Module) -> Vec<GraphContents> {
    let mut causes = vec![Cause::Distant; module.graphs.len()];
    for entry in &module.entries {
        causes[entry.graph] = Cause::Input;
    }
    let graphs = module.graphs.iter().zip(causes);
    graphs
        .map(|(graph, cause)| analyze_graph(graph, cause))
        .collect()
}

fn analyze_graph(graph: &Graph, cause_of_inputs: Cause) -> GraphContents {
    let mut known = GraphContents(vec![Contents::any(Cause::Never); graph.value_capacity()]);
    for &input in &graph.inputs {
        if graph.dtype(input).is_float() {
            known.0[input.index()] = Contents::any(cause_of_inputs);
        }
    }
    for op in graph.ops() {
        if !op.outputs.iter().any(|&y| graph.dtype(y).is_float()) {
            continue;
        }
        let result = activated(op, result_of(graph, op, &known).settled()).settled();
        for output in &op.outputs {
            known.0[output.index()] = result;
        }
    }
    known
}

fn activated(op: &Op, result: Contents) -> Contents {
    match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
        Activation::Relu => result.clamped(0.0, INFINITY),
        Activation::Relu6 => result.clamped(0.0, 6.0),
        Activation::ReluN1To1 => result.clamped(-1.0, 1.0),
        _ => result,
    }
}

fn result_of(graph: &Graph, op: &Op, known: &GraphContents) -> Contents {
    use Code::*;
    if is_layer(op.code) {
        return layer(graph, op, known);
    }
    if let Some(operands) = copied_operands(graph, op) {
        return copy(graph, op, &operands, known);
    }
    let operand = |index: usize| match op.inputs.get(index) {
        Some(&value) => known.of(graph, value),
        None => Contents::any(Cause::Never),
    };
    match op.code {
        Dequantize => Contents::any(Cause::Never),
        Cast | Mul | Sub if op.is_opaque() => Contents::any(Cause::Distant),
        Cast if graph.dtype(op.inputs[0]) == DType::Bool => operand(0).within(0.0, 1.0),
        Cast if graph.dtype(op.inputs[0]).is_float() => operand(0).may_be_infinite(Cause::Accident),
        Cast => Contents::any(Cause::Never),
        Add => sum(operand(0), operand(1)),
        AddN => always_clamped((1..op.inputs.len()).map(operand).fold(operand(0), sum)),
        Sub if is_reduction_of_first(graph, op, ReduceMax) => {
            sum(operand(0), negated(operand(1))).within(-INFINITY, 0.0)
        }
        Sub => sum(operand(0), negated(operand(1))),
        Mul if op.inputs[0] == op.inputs[1] => square(operand(0)),
        Mul => product(operand(0), operand(1)),
        Div if operand(0).low >= 0.0 && is_reduction_of_first(graph, op, Sum) => {
            quotient(operand(0), operand(1)).within(0.0, 1.0)
        }
        Div => quotient(operand(0), operand(1)),
        FloorDiv => rounded(quotient(operand(0), operand(1))),
        FloorMod => remainder(operand(0), operand(1)),
        Pow => always_clamped(power(operand(0), operand(1))),
        SquaredDifference => square(sum(operand(0), negated(operand(1))).settled()),
        Maximum => extremum(operand(0), operand(1), f32::max),
        Minimum => extremum(operand(0), operand(1), f32::min),
        Prelu | Atan2 => mixed(operand(0).union(operand(1))),
        _ => unary(op.code, operand(0)),
    }
}

fn unary(code: Code, x: Contents) -> Contents {
    use Code::*;
    match code {
        Neg => negated(x),
        Abs => magnitude(x),
        Square => square(x),
        Sqrt => root(x),
        Rsqrt => quotient(Contents::of_number(1.0), root(x).settled()),
        Exp => exponential(x),
        Log => logarithm(x),
        Floor | Ceil | Round => rounded(x),
        Relu => x.clamped(0.0, INFINITY),
        Relu6 => x.clamped(0.0, 6.0),
        Relu0To1 => x.clamped(0.0, 1.0),
        ReluN1To1 => x.clamped(-1.0, 1.0),
        Logistic => x.within(0.0, 1.0).may_be_zero(Cause::Pole),
        Tanh | Sign => x.within(-1.0, 1.0),
        Sin | Cos | L2Normalization => mixed(x).within(-1.0, 1.0),
        Softmax => mixed(x).within(0.0, 1.0),
        LogSoftmax => mixed(x).within(-INFINITY, 0.0),
        LeakyRelu | Elu | Gelu | HardSwish | ReduceProd => mixed(x),
        Sum | Cumsum | Mean | AveragePool2d | ResizeBilinear => total(x),
        // The maximum of no elements is minus infinity.
        ReduceMax => x.within(-INFINITY, x.high).may_be_infinite(Cause::Input),
        ReduceMin => x.within(x.low, INFINITY).may_be_infinite(Cause::Input),
        MaxPool2d | TopkV2 => x,
        _ => Contents::any(Cause::Distant),
    }
}

fn layer(graph: &Graph, op: &Op, known: &GraphContents) -> Contents {
    let is_computed = |&&x: &&Value| x != Value::ABSENT && constant(graph, x).is_none();
    let operands = op.inputs.iter().filter(is_computed);
    let cause = operands
        .map(|&value| known.of(graph, value))
        .map(|x| x.infinite.max(x.nan))
        .max();
    if cause >= Some(Cause::Distant) {
        Contents::any(Cause::Distant)
    } else {
        Contents::any(Cause::Accident)
    }
}

fn copy(graph: &Graph, op: &Op, operands: &[Value], known: &GraphContents) -> Contents {
    let nonzero = chosen_unless_zero(graph, op);
    let sources = operands.iter().map(|&value| {
        let mut contents = known.of(graph, value);
        if Some(value) == nonzero {
            contents.zero = Cause::Never;
        }
        contents
    });
    let padding = matches!(op.code, Code::Pad | Code::SpaceToBatchNd);
    sources
        .chain(padding.then(|| Contents::of_number(0.0)))
        .reduce(Contents::union)
        .unwrap_or(Contents::any(Cause::Distant))
}

/// `x` in a safe divisor such as `x == 0 ? 1 : x`.
fn chosen_unless_zero(graph: &Graph, op: &Op) -> Option<Value> {
    let (Code::Select | Code::SelectV2, &[condition, if_true, if_false]) =
        (op.code, &op.inputs[..])
    else {
        return None;
    };
    let test = producer(graph, condition).filter(|_| if_true != if_false)?;
    let [tested, bound] = test.inputs[..] else {
        return None;
    };
    let chosen = match test.code {
        Code::NotEqual | Code::Greater | Code::Less => if_true,
        Code::Equal | Code::LessEqual | Code::GreaterEqual => if_false,
        _ => return None,
    };
    (tested == chosen && number(graph, bound) == Some(0.0)).then_some(chosen)
}

/// Whether the second operand reduces the first, as in the steps of a softmax.
fn is_reduction_of_first(graph: &Graph, op: &Op, code: Code) -> bool {
    producer(graph, op.inputs[1]).is_some_and(|reduction| {
        reduction.code == code
            && reduction.inputs[0] == op.inputs[0]
            && graph.ty(op.inputs[1]).rank() == graph.ty(op.inputs[0]).rank()
    })
}

/// The result of a function of which nothing more is known.
fn mixed(x: Contents) -> Contents {
    x.within(-INFINITY, INFINITY)
        .may_be_nan(x.infinite)
        .may_be_infinite(Cause::Accident)
        .may_be_zero(Cause::Pole)
}

/// The result of a kernel that clamps even where XNNPACK runs its readers, which then meet a huge number.
fn always_clamped(result: Contents) -> Contents {
    if result.infinite == Cause::Pole {
        result.with_peak(result.peak.max(HUGE))
    } else {
        result
    }
}

fn negated(x: Contents) -> Contents {
    x.within(-x.high, -x.low)
}

fn magnitude(x: Contents) -> Contents {
    x.within(x.low.max(-x.high).max(0.0), x.high.max(-x.low))
}

fn rounded(x: Contents) -> Contents {
    x.within(x.low.floor(), x.high.ceil())
        .may_be_zero(Cause::Pole)
}

fn sum(x: Contents, y: Contents) -> Contents {
    let mut result = x
        .union(y)
        .within(x.low + y.low, x.high + y.high)
        .may_be_infinite(Cause::Accident)
        .may_be_nan(x.infinite.min(y.infinite));
    result.zero = if x.is_epsilon() || y.is_epsilon() {
        Cause::Accident
    } else {
        Cause::Pole
    };
    result
}

/// A sum or a mean of any number of elements keeps only their common sign.
fn total(x: Contents) -> Contents {
    let low = if x.low >= 0.0 { 0.0 } else { -INFINITY };
    let high = if x.high <= 0.0 { 0.0 } else { INFINITY };
    mixed(x).within(low, high)
}

fn product(x: Contents, y: Contents) -> Contents {
    let corners = [
        x.low * y.low,
        x.low * y.high,
        x.high * y.low,
        x.high * y.high,
    ];
    // Zero times an open bound: the finite factors near that bound give zero.
    let corners = corners.map(|corner| if corner.is_nan() { 0.0 } else { corner });
    let low = corners.into_iter().fold(INFINITY, f32::min);
    let high = corners.into_iter().fold(-INFINITY, f32::max);
    x.union(y)
        .within(low, high)
        .may_be_infinite(Cause::Accident)
        .may_be_nan(x.infinite.min(y.zero))
        .may_be_nan(y.infinite.min(x.zero))
        .may_be_zero(Cause::Accident)
}

fn square(x: Contents) -> Contents {
    let size = magnitude(x);
    size.within(size.low * size.low, size.high * size.high)
        .may_be_infinite(Cause::Accident)
        .may_be_zero(Cause::Accident)
}

fn quotient(x: Contents, y: Contents) -> Contents {
    let has_one_sign = y.low > 0.0 || y.high < 0.0;
    let mut reciprocal = Contents {
        infinite: y.zero,
        zero: y.infinite,
        ..Contents::any(y.nan)
    };
    if has_one_sign {
        reciprocal = reciprocal.within(y.high.recip(), y.low.recip());
    }
    product(x, reciprocal)
}

fn remainder(x: Contents, y: Contents) -> Contents {
    mixed(x.union(y))
        .within(y.low.min(0.0), y.high.max(0.0))
        .may_be_nan(y.zero)
}

fn root(x: Contents) -> Contents {
    x.within(x.low.max(0.0).sqrt(), x.high.sqrt())
        .may_be_nan(x.negative())
        .with_peak(x.peak.sqrt())
}

fn exponential(x: Contents) -> Contents {
    x.within(x.low.exp(), x.high.exp())
        .may_be_infinite(Cause::Growth)
        .may_be_zero(Cause::Pole)
        .with_peak(HUGE)
}

fn logarithm(x: Contents) -> Contents {
    x.within(x.low.ln(), x.high.ln())
        .may_be_infinite(x.zero)
        .may_be_nan(x.negative())
        .may_be_zero(Cause::Pole)
        .with_peak(0.0)
}

fn power(base: Contents, exponent: Contents) -> Contents {
    let is_fixed = exponent.low == exponent.high;
    let is_whole = is_fixed && exponent.low.fract() == 0.0;
    let mut result = mixed(base.union(exponent));
    if base.low >= 0.0 {
        result.low = 0.0;
    }
    if exponent.low < 0.0 {
        result = result.may_be_infinite(base.zero);
    }
    if !is_fixed {
        result = result.may_be_infinite(Cause::Growth);
    }
    if !is_whole {
        result = result.may_be_nan(base.negative());
    }
    result
}

fn extremum(x: Contents, y: Contents, pick: fn(f32, f32) -> f32) -> Contents {
    x.union(y).within(pick(x.low, y.low), pick(x.high, y.high))
}

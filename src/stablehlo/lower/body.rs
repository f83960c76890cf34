//! Tells what the small region of a reduction, a scatter or a sort computes, by writing it as a formula.

use crate::stablehlo::prelude::*;
use crate::stablehlo::program::{Id, Program, Region};

/// A value may be used many times, and its formula would grow without bound.
const MOST_BYTES: usize = 2000;

/// As in `select(LT(a0,a1),a0,a1)`. `name` says what to call the argument at a position, if it may occur.
pub fn formula(
    program: &Program,
    region: &Region,
    id: Id,
    name: &dyn Fn(usize) -> Option<String>,
) -> Option<String> {
    let mut text = String::new();
    write(program, region, id, name, &mut text).map(|()| text)
}

fn write(
    program: &Program,
    region: &Region,
    id: Id,
    name: &dyn Fn(usize) -> Option<String>,
    text: &mut String,
) -> Option<()> {
    if let Some(position) = region.arguments.iter().position(|&argument| argument == id) {
        *text += &name(position)?;
        return Some(());
    }
    let op = program
        .producer(id)
        .filter(|op| op.results.len() == 1 && op.regions.is_empty() && text.len() < MOST_BYTES)?;
    *text += &match &*op.name {
        "constant" => format!(
            "{:x}",
            op.attrs
                .tensor("value")
                .ok()
                .filter(|tensor| tensor.len() == 1)?
                .bytes()
        ),
        "compare" if super::math::is_total_order(&op.attrs) => {
            format!("total {}", op.attrs.text("comparison_direction").ok()?)
        }
        "compare" => op.attrs.text("comparison_direction").ok()?.into(),
        "convert" | "bitcast_convert" => {
            format!("{} {}", op.name, program.ty(id).as_tensor().ok()?.0)
        }
        "call" => format!("call {}", op.attrs.text("callee").ok()?),
        "broadcast_in_dim" => op.name.to_string(),
        // Only the dialects' own attributes have a dot, and they do not change a result.
        other
            if op
                .attrs
                .entries()
                .iter()
                .all(|(key, _)| key.contains('.') || &**key == "result_accuracy") =>
        {
            other.into()
        }
        _ => return None,
    };
    text.push('(');
    for (position, &operand) in op.operands.iter().enumerate() {
        *text += if position > 0 { "," } else { "" };
        write(program, region, operand, name, text)?;
    }
    text.push(')');
    Some(())
}

/// A body that builtins can reduce by.
#[derive(Clone, Copy, PartialEq)]
pub enum Combiner {
    Add,
    Multiply,
    Maximum,
    Minimum,
}

/// The formula of one result in terms of its own pair of arguments, `x` and `y`.
pub fn pair_formula(program: &Program, body: &Region, result: usize) -> Option<String> {
    let name = |position| match position {
        _ if position == result => Some("x".into()),
        _ if position == result + body.results.len() => Some("y".into()),
        _ => None,
    };
    formula(program, body, *body.results.get(result)?, &name)
}

impl Combiner {
    /// On booleans, there are only the maximum, which is "or", and the minimum.
    pub fn of(program: &Program, body: &Region, result: usize) -> Option<Combiner> {
        let formula = pair_formula(program, body, result)?;
        let op = formula
            .strip_suffix("(x,y)")
            .or(formula.strip_suffix("(y,x)"))?;
        let is_boolean = program.ty(body.results[result]).as_tensor().ok()?.0 == DType::Bool;
        match (op, is_boolean) {
            ("maximum", _) | ("or" | "add", true) => Some(Combiner::Maximum),
            ("minimum", _) | ("and" | "multiply", true) => Some(Combiner::Minimum),
            ("add", false) => Some(Combiner::Add),
            ("multiply", false) => Some(Combiner::Multiply),
            _ => None,
        }
    }

    /// Its infinities stand for the lowest and the highest value of any dtype.
    pub fn neutral(self) -> f64 {
        match self {
            Combiner::Add => 0.0,
            Combiner::Multiply => 1.0,
            Combiner::Maximum => f64::NEG_INFINITY,
            Combiner::Minimum => f64::INFINITY,
        }
    }

    pub fn is_neutral(self, b: &Builder, value: Value) -> bool {
        let neutral = match b.dtype(value) {
            DType::Bool => Tensor::scalar(i64::from(self == Combiner::Minimum)).cast(DType::Bool),
            dtype => Tensor::scalar(self.neutral()).cast(dtype),
        };
        b.as_constant(value)
            .is_some_and(|own| own.bytes() == neutral.bytes())
    }

    pub fn pairwise(self, dtype: DType) -> Code {
        match (self, dtype) {
            (Combiner::Maximum, DType::Bool) => Code::LogicalOr,
            (Combiner::Minimum, DType::Bool) => Code::LogicalAnd,
            (Combiner::Add, _) => Code::Add,
            (Combiner::Multiply, _) => Code::Mul,
            (Combiner::Maximum, _) => Code::Maximum,
            (Combiner::Minimum, _) => Code::Minimum,
        }
    }

    pub fn reduction(self, dtype: DType) -> Code {
        match (self, dtype) {
            (Combiner::Maximum, DType::Bool) => Code::ReduceAny,
            (Combiner::Minimum, DType::Bool) => Code::ReduceAll,
            (Combiner::Add, _) => Code::Sum,
            (Combiner::Multiply, _) => Code::ReduceProd,
            (Combiner::Maximum, _) => Code::ReduceMax,
            (Combiner::Minimum, _) => Code::ReduceMin,
        }
    }
}

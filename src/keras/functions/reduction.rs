//! Ops that reduce axes, or run along one.

use super::promotion::as_float;
use crate::compose::scan::{self, Scan};
use crate::keras::prelude::*;

/// The tensor, its axes to reduce, and whether they stay with a size of one.
struct Reduction {
    x: Value,
    axes: Vec<i64>,
    keeps_axes: bool,
}

pub fn rows() -> Vec<Row> {
    let reducing =
        |names, functions, reduce: fn(&mut Builder, &Call, Reduction) -> Result<Value>| {
            op(names, functions, move |b, call| {
                let reduction = Reduction::of(b, call)?;
                reduce(b, call, reduction)
            })
            .synonyms("keepdims=keep_dims")
        };
    vec![
        reducing("Sum", "math.reduce_sum", |b, call, own| {
            own.counting(b, call)?.by(b, Code::Sum)
        }),
        reducing("Prod", "math.reduce_prod", |b, call, own| {
            own.counting(b, call)?.by(b, Code::ReduceProd)
        }),
        reducing("Mean", "", |b, _, own| own.of_floats(b)?.by(b, Code::Mean)),
        reducing("", "math.reduce_mean", |b, _, own| own.by(b, Code::Mean)),
        reducing("Max Amax", "math.reduce_max", |b, call, own| {
            extreme(b, call, own, Code::ReduceMax, Code::Maximum)
        }),
        reducing("Min Amin", "math.reduce_min", |b, call, own| {
            extreme(b, call, own, Code::ReduceMin, Code::Minimum)
        }),
        reducing("Any", "math.reduce_any", |b, _, own| {
            own.cast(b, DType::Bool)?.by(b, Code::ReduceAny)
        }),
        reducing("All", "math.reduce_all", |b, _, own| {
            own.cast(b, DType::Bool)?.by(b, Code::ReduceAll)
        }),
        reducing("CountNonzero", "", |b, _, own| {
            own.cast(b, DType::Bool)?
                .cast(b, DType::I32)?
                .by(b, Code::Sum)
        }),
        reducing("Var", "math.reduce_variance", |b, _, own| {
            own.of_floats(b)?.variance(b)
        }),
        reducing("Std", "math.reduce_std", |b, _, own| {
            let variance = own.of_floats(b)?.variance(b)?;
            b.sqrt(variance)
        }),
        reducing("Logsumexp", "math.reduce_logsumexp", log_sum_exp),
        reducing("Norm", "norm", norm),
        op("Moments", "nn.moments", |b, call| {
            let own = Reduction::of(b, call)?.of_floats(b)?;
            Ok(vec![own.by(b, Code::Mean)?, own.variance(b)?])
        })
        .synonyms("axis=axes")
        .ignoring("synchronized"),
        op("Argmax", "math.argmax", |b, call| {
            place_of_extreme(b, call, Code::ArgMax)
        }),
        op("Argmin", "math.argmin", |b, call| {
            place_of_extreme(b, call, Code::ArgMin)
        }),
        op("Cumsum", "math.cumsum", |b, call| {
            running(b, call, Code::Sum)
        }),
        op("Cumprod", "math.cumprod", |b, call| {
            running(b, call, Code::ReduceProd)
        }),
    ]
}

impl Reduction {
    fn of(b: &mut Builder, call: &Call) -> Result<Reduction> {
        let x = call.input(b)?;
        Ok(Reduction {
            x,
            axes: call.axes(b, "axis", x)?,
            keeps_axes: call.flag("keepdims")?,
        })
    }

    fn of_other(&self, x: Value) -> Reduction {
        Reduction {
            x,
            axes: self.axes.clone(),
            keeps_axes: self.keeps_axes,
        }
    }

    fn cast(self, b: &mut Builder, dtype: DType) -> Result<Reduction> {
        Ok(self.of_other(b.cast(self.x, dtype)?))
    }

    fn of_floats(self, b: &mut Builder) -> Result<Reduction> {
        Ok(self.of_other(as_float(b, self.x)?))
    }

    fn counting(self, b: &mut Builder, call: &Call) -> Result<Reduction> {
        let dtype = accumulator(call, b.dtype(self.x))?;
        self.cast(b, dtype)
    }

    fn by(&self, b: &mut Builder, code: Code) -> Result<Value> {
        if self.axes.is_empty() {
            Ok(self.x)
        } else {
            b.reduce(code, self.x, &self.axes, self.keeps_axes)
        }
    }

    fn keeping_axes(&self) -> Reduction {
        Reduction {
            keeps_axes: true,
            ..self.of_other(self.x)
        }
    }

    fn variance(&self, b: &mut Builder) -> Result<Value> {
        let mean = self.keeping_axes().by(b, Code::Mean)?;
        let squares = b.apply(Code::SquaredDifference, &[self.x, mean])?;
        self.of_other(squares).by(b, Code::Mean)
    }
}

/// Keras sums and multiplies narrow integers in 32 bits.
fn accumulator(call: &Call, dtype: DType) -> Result<DType> {
    call.get_or(
        "dtype",
        match dtype {
            _ if call.is_tensorflow() => dtype,
            DType::Bool | DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            _ => dtype,
        },
    )
}

fn extreme(
    b: &mut Builder,
    call: &Call,
    reduction: Reduction,
    code: Code,
    pairwise: Code,
) -> Result<Value> {
    let y = reduction.by(b, code)?;
    match call.tensor_as(b, "initial", b.dtype(y))? {
        Some(initial) => b.apply(pairwise, &[y, initial]),
        None => Ok(y),
    }
}

fn log_sum_exp(b: &mut Builder, _: &Call, reduction: Reduction) -> Result<Value> {
    let reduction = reduction.of_floats(b)?;
    // The shift keeps EXP from overflowing. It must be finite, or the difference could be NaN.
    let highest = reduction.keeping_axes().by(b, Code::ReduceMax)?;
    let is_finite = crate::compose::math::is_finite(b, highest)?;
    let shift = b.select(is_finite, highest, 0.0)?;
    let shifted = b.sub(reduction.x, shift)?;
    let terms = b.exp(shifted)?;
    let sum = reduction.of_other(terms).by(b, Code::Sum)?;
    let log = b.log(sum)?;
    let shift = b.squeeze(
        shift,
        if reduction.keeps_axes {
            &[]
        } else {
            &reduction.axes
        },
    )?;
    b.add(log, shift)
}

fn norm(b: &mut Builder, call: &Call, reduction: Reduction) -> Result<Value> {
    let reduction = reduction.of_floats(b)?;
    let order = match call.arg("ord") {
        Arg::None => 2.0,
        Arg::Text(name) if name == "euclidean" || name == "fro" => 2.0,
        _ if reduction.axes.len() > 1 && !(call.is_tensorflow() && call.arg("axis").is_none()) => {
            unsupported!("tf2lite has only the Frobenius norm of a matrix")
        }
        _ => call.get("ord")?,
    };
    if order == 2.0 {
        let squares = b.square(reduction.x)?;
        let sum = reduction.of_other(squares).by(b, Code::Sum)?;
        return b.sqrt(sum);
    }
    let magnitudes = reduction.of_other(b.abs(reduction.x)?);
    match order {
        1.0 => magnitudes.by(b, Code::Sum),
        f64::INFINITY => magnitudes.by(b, Code::ReduceMax),
        f64::NEG_INFINITY => magnitudes.by(b, Code::ReduceMin),
        _ => unsupported!("tf2lite has no norm of order {order}"),
    }
}

/// With no axis, Keras takes the flattened tensor, and TensorFlow the first axis.
fn one_axis(b: &mut Builder, call: &Call, x: Value) -> Result<(Value, i64)> {
    match call.optional::<i32>("axis")? {
        Some(axis) => Ok((x, axis_index(axis.into(), b.rank(x)?)? as i64)),
        None if call.is_tensorflow() => Ok((x, 0)),
        None => Ok((b.flatten(x)?, 0)),
    }
}

fn place_of_extreme(b: &mut Builder, call: &Call, code: Code) -> Result<Value> {
    let given = call.input(b)?;
    let (x, axis) = one_axis(b, call, given)?;
    let dtype = call.get_or(
        "output_type",
        if call.is_tensorflow() {
            DType::I64
        } else {
            DType::I32
        },
    )?;
    let axis_value = b.int(axis);
    let places = b.emit(code, &[x, axis_value], attrs![OUTPUT_TYPE = dtype])?;
    match (call.flag("keepdims")?, x == given) {
        (false, _) => Ok(places),
        (true, true) => b.expand_dims(places, axis),
        (true, false) => b.reshape_to(places, &vec![1; b.rank(given)?]),
    }
}

fn running(b: &mut Builder, call: &Call, code: Code) -> Result<Value> {
    let x = call.input(b)?;
    let dtype = call.get_or(
        "dtype",
        if b.dtype(x) == DType::Bool {
            DType::I32
        } else {
            b.dtype(x)
        },
    )?;
    let x = b.cast(x, dtype)?;
    let (x, axis) = one_axis(b, call, x)?;
    let mut scan = Scan::along(b, x, axis)?;
    scan.exclusive = call.flag("exclusive")?;
    scan.reverse = call.flag("reverse")?;
    if code == Code::ReduceProd {
        return scan::cumprod(b, x, &scan);
    }
    let axis = b.int(axis);
    b.emit(
        Code::Cumsum,
        &[x, axis],
        attrs![EXCLUSIVE = scan.exclusive, REVERSE = scan.reverse],
    )
}

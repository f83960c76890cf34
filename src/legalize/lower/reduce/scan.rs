//! Running reductions that TFLite has no kernel for.

use crate::legalize::lower::prelude::*;

/// Each round combines this many partial results, and so reaches this many times as far.
const RADIX: i64 = 8;
/// What an axis of unknown length is assumed not to pass: a round over a longer one would not fit a tensor.
const LONGEST: i64 = i32::MAX as i64 / RADIX;

pub fn cumprod(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, axis], scan) = (n.inputs()?, Scan::of(b, n)?);
    let products = scan.run(b, x, 1.0, |b, windows, axis| {
        b.reduce(Code::ReduceProd, windows, &[axis], false)
    })?;
    if scan.longest <= RADIX || !b.dtype(x).is_float() {
        return Ok(products);
    }
    // A stretch after a zero may overflow on its own, and would turn the zero into NaN.
    let is_zero = b.equal(x, 0.0)?;
    let operands = [b.cast(is_zero, DType::I32)?, axis];
    let zeros = b.emit(
        Code::Cumsum,
        &operands,
        attrs![EXCLUSIVE = scan.exclusive, REVERSE = scan.reverse],
    )?;
    let has_zero = b.greater(zeros, 0)?;
    b.select(has_zero, 0.0, products)
}

pub fn cumulative_logsumexp(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, _] = n.inputs()?;
    let dtype = b.dtype(x);
    let wide = b.cast(
        x,
        if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        },
    )?;
    let result = Scan::of(b, n)?.run(b, wide, f64::NEG_INFINITY, logsumexp)?;
    b.cast(result, dtype)
}

fn logsumexp(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    let highest = b.reduce(Code::ReduceMax, x, &[axis], false)?;
    let shift = b.maximum(highest, f64::from(f32::MIN))?;
    let spread = b.expand_dims(shift, axis)?;
    let lowered = b.sub(x, spread)?;
    let terms = b.exp(lowered)?;
    let sum = b.reduce(Code::Sum, terms, &[axis], false)?;
    let (log, is_nothing) = (b.log(sum)?, b.equal(sum, 0.0)?);
    // The ADD kernel would make minus infinity finite.
    let result = b.add(log, shift)?;
    b.select(is_nothing, f64::NEG_INFINITY, result)
}

struct Scan {
    axis: usize,
    longest: i64,
    exclusive: bool,
    reverse: bool,
}

impl Scan {
    fn of(b: &Builder, n: &Node) -> Result<Scan> {
        let [x, axis] = n.inputs()?;
        let axis = axis_index(b.known_int(axis, "the axis")?, b.rank(x)?)?;
        let longest = b.dims(x)?[axis].value().unwrap_or(LONGEST);
        Ok(Scan {
            axis,
            longest,
            exclusive: n.flag("exclusive")?,
            reverse: n.flag("reverse")?,
        })
    }

    /// Puts `neutral` before the first element, where every window that reaches too far back ends up.
    fn run(
        &self,
        b: &mut Builder,
        x: Value,
        neutral: f64,
        combine: fn(&mut Builder, Value, i64) -> Result<Value>,
    ) -> Result<Value> {
        let (axis, mut extents) = (self.axis as i64, b.dim_values(x)?);
        let len = std::mem::replace(&mut extents[self.axis], b.int(1));
        let operands = [b.vector(&extents)?, b.scalar_like(x, neutral)];
        let start = b.apply(Code::Fill, &operands)?;
        let mut partial = b.concat(&if self.reverse { [x, start] } else { [start, x] }, axis)?;
        let (count, mut reach) = (b.add(len, 1)?, 1);
        let all = b.iota(count)?;
        while reach * RADIX < self.longest {
            let windows = self.windows(b, partial, all, len, reach)?;
            (partial, reach) = (combine(b, windows, axis + 1)?, reach * RADIX);
        }
        let places = b.iota(len)?;
        let wanted = b.add(places, i64::from(self.exclusive == self.reverse))?;
        let windows = self.windows(b, partial, wanted, len, reach)?;
        combine(b, windows, axis + 1)
    }

    /// Adds an axis with the partial results that lead up to each place, `reach` apart and the earliest first.
    fn windows(
        &self,
        b: &mut Builder,
        partial: Value,
        places: Value,
        len: Value,
        reach: i64,
    ) -> Result<Value> {
        let distances = (0..RADIX)
            .rev()
            .map(|step| step * reach)
            .filter(|&distance| distance < self.longest.max(1));
        let (distances, places) = (
            b.ints(&distances.collect::<Vec<_>>()),
            b.expand_dims(places, 1)?,
        );
        let sources = match self.reverse {
            true => b
                .add(places, distances)
                .and_then(|sources| b.minimum(sources, len))?,
            false => b
                .sub(places, distances)
                .and_then(|sources| b.maximum(sources, 0))?,
        };
        b.gather(partial, sources, self.axis as i64)
    }
}

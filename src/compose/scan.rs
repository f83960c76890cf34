//! Running reductions that TFLite has no kernel for.
//!
//! This is Hillis and Steele's parallel scan ("Data Parallel Algorithms", 1986), with a radix above
//! two. At first each position holds its own element. A round gathers, for every position, a window
//! of `RADIX` partial results that cover adjoining stretches, and reduces the window. So the
//! stretches grow by that factor each round, and the number of ops is logarithmic in the length.
//!
//! The operand gets one neutral element before its first. A window that reaches too far back reads
//! that one. A reversed scan is the mirror image.

use crate::compose::prelude::*;

/// Each round combines this many partial results, and so reaches this many times as far.
const RADIX: i64 = 8;
/// What an axis of unknown length is assumed not to pass: a round over a longer one would not fit a
/// tensor.
const MAX_LENGTH: i64 = i32::MAX as i64 / RADIX;

pub fn cumprod(b: &mut Builder, x: Value, scan: &Scan) -> Result<Value> {
    let products = scan.run(b, x, 1.0, product)?;
    if scan.max_length <= RADIX || !b.dtype(x).is_float() {
        return Ok(products);
    }

    // A stretch after a zero may overflow on its own, and would turn the zero into NaN.
    let is_zero = b.equal(x, 0.0)?;
    let is_zero = b.cast(is_zero, DType::I32)?;
    let axis = b.int(scan.axis as i64);
    let options = attrs![EXCLUSIVE = scan.exclusive, REVERSE = scan.reverse];
    let zeros_so_far = b.emit(Code::Cumsum, &[is_zero, axis], options)?;
    let has_zero = b.greater(zeros_so_far, 0)?;
    b.select(has_zero, 0.0, products)
}

fn product(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    b.reduce(Code::ReduceProd, x, &[axis], false)
}

pub fn cumulative_logsumexp(b: &mut Builder, x: Value, scan: &Scan) -> Result<Value> {
    let dtype = b.dtype(x);
    let working_dtype = if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    };

    let x = b.cast(x, working_dtype)?;
    let result = scan.run(b, x, f64::NEG_INFINITY, logsumexp)?;
    b.cast(result, dtype)
}

fn logsumexp(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    // The shift keeps EXP from overflowing. It must be finite, or the difference could be NaN.
    let highest = b.reduce(Code::ReduceMax, x, &[axis], false)?;
    let shift = b.maximum(highest, f64::from(f32::MIN))?;
    let broadcast_shift = b.expand_dims(shift, axis)?;
    let shifted = b.sub(x, broadcast_shift)?;

    let terms = b.exp(shifted)?;
    let sum = b.reduce(Code::Sum, terms, &[axis], false)?;
    let log = b.log(sum)?;

    // The ADD kernel would make minus infinity finite.
    let sum_is_zero = b.equal(sum, 0.0)?;
    let result = b.add(log, shift)?;
    b.select(sum_is_zero, f64::NEG_INFINITY, result)
}

/// Reduces one axis of a tensor.
type Reduction = fn(&mut Builder, Value, i64) -> Result<Value>;

pub struct Scan {
    axis: usize,
    /// The length of the axis, or a bound on it.
    max_length: i64,
    pub exclusive: bool,
    pub reverse: bool,
}

impl Scan {
    /// Inclusive, and from the start of the axis.
    pub fn along(b: &Builder, x: Value, axis: i64) -> Result<Scan> {
        let axis = axis_index(axis, b.rank(x)?)?;
        Ok(Scan {
            axis,
            max_length: b.dims(x)?[axis].value().unwrap_or(MAX_LENGTH),
            exclusive: false,
            reverse: false,
        })
    }

    pub fn run(
        &self,
        b: &mut Builder,
        x: Value,
        neutral: f64,
        reduction: Reduction,
    ) -> Result<Value> {
        let window_axis = self.axis as i64 + 1;
        let extents = b.dim_values(x)?;
        let len = extents[self.axis];

        let mut partials = self.with_neutral(b, x, extents, neutral)?;
        let padded_len = b.add(len, 1)?;
        let all_positions = b.iota(padded_len)?;

        // How many elements a partial result covers.
        let mut reach = 1;
        while reach * RADIX < self.max_length {
            let windows = self.windows(b, partials, all_positions, len, reach)?;
            partials = reduction(b, windows, window_axis)?;
            reach *= RADIX;
        }

        // The last round computes only the result. An exclusive scan starts at the neutral element
        // and an inclusive one does not, so one of the two ends is left out.
        let skips_first = self.exclusive == self.reverse;
        let positions = b.iota(len)?;
        let positions = b.add(positions, i64::from(skips_first))?;
        let windows = self.windows(b, partials, positions, len, reach)?;
        reduction(b, windows, window_axis)
    }

    /// Adds `neutral` at the end where the scan starts. `extents` are those of `x`.
    fn with_neutral(
        &self,
        b: &mut Builder,
        x: Value,
        mut extents: Vec<Value>,
        neutral: f64,
    ) -> Result<Value> {
        extents[self.axis] = b.int(1);
        let shape = b.vector(&extents)?;
        let neutral = b.scalar_like(x, neutral);
        let start = b.apply(Code::Fill, &[shape, neutral])?;

        let parts = if self.reverse { [x, start] } else { [start, x] };
        b.concat(&parts, self.axis as i64)
    }

    /// Adds an axis with the partial results that lead up to each position, `reach` apart and the
    /// earliest first.
    fn windows(
        &self,
        b: &mut Builder,
        partials: Value,
        positions: Value,
        len: Value,
        reach: i64,
    ) -> Result<Value> {
        let distances: Vec<_> = (0..RADIX)
            .rev()
            .map(|step| step * reach)
            .filter(|&distance| distance < self.max_length.max(1))
            .collect();
        let distances = b.ints(&distances);
        let positions = b.expand_dims(positions, 1)?;

        let indices = if self.reverse {
            let later = b.add(positions, distances)?;
            b.minimum(later, len)?
        } else {
            let earlier = b.sub(positions, distances)?;
            b.maximum(earlier, 0)?
        };
        b.gather(partials, indices, self.axis as i64)
    }
}

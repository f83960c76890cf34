//! Random numbers that follow from a seed.
//!
//! They must be TensorFlow's own, so they come from its generator, and each distribution turns the
//! generator's words into samples in the way that TensorFlow does.

use super::philox::{Stream, zero_extend};
use crate::legalize::lower::prelude::*;

const ALGORITHM_PHILOX: i64 = 1;
/// The device's choice, which on a CPU is Philox.
const ALGORITHM_AUTO: i64 = 3;
/// How many values the mantissa of a float32 has.
const MANTISSA_STEPS: i64 = 1 << 23;

pub fn rows() -> Vec<Lowering> {
    vec![
        several("StatelessRandomGetKeyCounter", key_and_counter),
        one(
            "StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2",
            all_bits,
        ),
        one("StatelessRandomGetAlg", |b, _| Ok(b.int(ALGORITHM_PHILOX))),
        one("StatelessRandomUniform StatelessRandomUniformV2", |b, n| {
            floats(b, n, uniform)
        }),
        one("StatelessRandomNormal StatelessRandomNormalV2", |b, n| {
            floats(b, n, normal)
        }),
        one(
            "StatelessRandomUniformInt StatelessRandomUniformIntV2",
            integers,
        ),
    ]
}

fn key_and_counter(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let stream = Stream::seeded(b, n.input()?)?;
    let key = b.reshape_to(stream.key, &[1, 2])?;
    let counter = b.reshape_to(stream.counter, &[2, 2])?;

    let key = b.bitcast(key, DType::U64)?;
    let counter = b.bitcast(counter, DType::U64)?;
    Ok(vec![key, counter])
}

/// The operands of a node that draws samples.
pub struct Request<'n> {
    shape: Value,
    pub stream: Stream,
    /// Of the distribution.
    parameters: &'n [Value],
}

impl<'n> Request<'n> {
    /// A V2 op takes a key, a counter and an algorithm in place of a seed.
    fn of(b: &mut Builder, n: &'n Node) -> Result<Self> {
        let is_v2 = n.op().ends_with("V2");
        match *n.all_inputs() {
            [shape, seed, ref parameters @ ..] if !is_v2 => {
                let stream = Stream::seeded(b, seed)?;
                Ok(Request {
                    shape,
                    stream,
                    parameters,
                })
            }
            [shape, key, counter, algorithm, ref parameters @ ..] if is_v2 => {
                let algorithm = b.known_int(algorithm, "the algorithm")?;
                if !matches!(algorithm, ALGORITHM_PHILOX | ALGORITHM_AUTO) {
                    unsupported!("tf2lite has only the Philox generator");
                }
                let stream = Stream::new(b, key, counter)?;
                Ok(Request {
                    shape,
                    stream,
                    parameters,
                })
            }
            _ => bail!("it has too few inputs"),
        }
    }

    pub fn for_floats(b: &mut Builder, n: &'n Node) -> Result<Self> {
        let dtype = n.attr_or("dtype", DType::F32)?;
        if dtype != DType::F32 {
            unsupported!(
                "tf2lite draws seeded samples in float32, not {dtype}\ndraw float32 and cast it"
            );
        }
        Request::of(b, n)
    }

    pub fn count(&self, b: &mut Builder) -> Result<Value> {
        let shape = b.narrow_indices(self.shape)?;
        b.reduce(Code::ReduceProd, shape, &[0], false)
    }

    /// `distribution` turns the generator's bits, read as `dtype`, into as many samples.
    fn draw(
        &self,
        b: &mut Builder,
        dtype: DType,
        distribution: impl Fn(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        let words_per_sample = dtype.size() as i64 / 4;
        let count = self.count(b)?;
        let word_count = b.mul(count, words_per_sample)?;
        let mut words = self.stream.blocks(b, word_count)?;
        if words_per_sample > 1 {
            words = b.reshape_to(words, &[-1, words_per_sample])?;
        }
        let bits = b.bitcast(words, dtype)?;
        let samples = distribution(b, bits)?;
        self.shaped(b, samples)
    }

    /// The last block may have given too many.
    pub fn shaped(&self, b: &mut Builder, samples: Value) -> Result<Value> {
        let samples = b.flatten(samples)?;
        let begin = b.ints(&[0]);
        let count = self.count(b)?;
        let size = b.vector(&[count])?;
        let samples = b.apply(Code::Slice, &[samples, begin, size])?;
        let shape = b.narrow_indices(self.shape)?;
        b.reshape(samples, shape)
    }
}

fn floats(
    b: &mut Builder,
    n: &Node,
    distribution: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    Request::for_floats(b, n)?.draw(b, DType::I32, distribution)
}

fn all_bits(b: &mut Builder, n: &Node) -> Result<Value> {
    let dtype = n.attr_or("dtype", DType::U64)?;
    let signed = match dtype {
        DType::I32 | DType::U32 => DType::I32,
        DType::I64 | DType::U64 => DType::I64,
        _ => bail!("it cannot draw {dtype}"),
    };
    let bits = Request::of(b, n)?.draw(b, signed, |_, bits| Ok(bits))?;
    b.bitcast(bits, dtype)
}

/// The low bits of each word, as a fraction below one.
fn uniform(b: &mut Builder, words: Value) -> Result<Value> {
    let low_bits = b.floor_mod(words, MANTISSA_STEPS)?;
    let mantissas = b.cast(low_bits, DType::F32)?;
    b.div(mantissas, MANTISSA_STEPS)
}

/// The Box-Muller transform of each pair of words.
pub fn normal(b: &mut Builder, words: Value) -> Result<Value> {
    /// Keeps the logarithm finite.
    const EPSILON: f64 = 1e-7;

    let fractions = uniform(b, words)?;
    let pairs = b.reshape_to(fractions, &[-1, 2])?;
    let first = b.narrow(pairs, 1, 0, 1)?;
    let second = b.narrow(pairs, 1, 1, 1)?;

    let positive = b.maximum(first, EPSILON)?;
    let log = b.log(positive)?;
    let squared_radius = b.mul(log, -2)?;
    let radius = b.sqrt(squared_radius)?;

    let angle = b.mul(second, std::f64::consts::TAU)?;
    let sine = b.apply(Code::Sin, &[angle])?;
    let cosine = b.apply(Code::Cos, &[angle])?;
    let directions = b.concat(&[sine, cosine], 1)?;
    b.mul(directions, radius)
}

fn integers(b: &mut Builder, n: &Node) -> Result<Value> {
    let request = Request::of(b, n)?;
    let &[low, high] = request.parameters else {
        bail!("it needs a lower and an upper bound");
    };
    let dtype = b.dtype(low);
    if dtype == DType::I64 {
        return request.draw(b, dtype, |b, bits| wrap_long_into_range(b, bits, low, high));
    }
    ensure!(dtype == DType::I32, "it cannot draw {dtype}");
    let low = b.cast(low, DType::I64)?;
    let high = b.cast(high, DType::I64)?;
    request.draw(b, dtype, |b, words| wrap_into_range(b, words, low, high))
}

/// The bits count as unsigned. Where they are negative as an int64, they stand for 2⁶⁴ more.
fn wrap_long_into_range(b: &mut Builder, bits: Value, low: Value, high: Value) -> Result<Value> {
    let span = b.sub(high, low)?;
    if b.fact(span).int().is_some_and(|span| span <= 0) {
        unsupported!("its bounds must be less than 2⁶³ apart");
    }
    // Each sum of two remainders has the span taken off first, so that it cannot overflow.
    let add_wrapping = |b: &mut Builder, x: Value, y: Value| {
        let below = b.sub(x, span)?;
        let sum = b.add(below, y)?;
        b.floor_mod(sum, span)
    };
    let lowest = b.constant(Tensor::scalar(i64::MIN));
    let lowest_remainder = b.floor_mod(lowest, span)?;
    let half_range = b.sub(span, lowest_remainder)?;
    let whole_range = add_wrapping(b, half_range, half_range)?;
    let is_negative = b.less(bits, 0)?;
    let correction = b.select(is_negative, whole_range, 0)?;
    let remainder = b.floor_mod(bits, span)?;
    let offsets = add_wrapping(b, remainder, correction)?;
    b.add(low, offsets)
}

/// The bounds are int64, since the distance between them may not fit an int32.
fn wrap_into_range(b: &mut Builder, words: Value, low: Value, high: Value) -> Result<Value> {
    let numbers = zero_extend(b, words)?;
    let span = b.sub(high, low)?;
    let offsets = b.floor_mod(numbers, span)?;
    let samples = b.add(low, offsets)?;
    b.cast(samples, DType::I32)
}

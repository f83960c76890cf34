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
struct Request<'n> {
    shape: Value,
    stream: Stream,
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

    /// `distribution` turns words into as many samples.
    fn draw(
        &self,
        b: &mut Builder,
        distribution: impl Fn(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        let shape = b.narrow_indices(self.shape)?;
        let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
        let words = self.stream.blocks(b, count)?;
        let samples = distribution(b, words)?;

        // The last block may have given too many.
        let samples = b.flatten(samples)?;
        let begin = b.ints(&[0]);
        let size = b.vector(&[count])?;
        let samples = b.apply(Code::Slice, &[samples, begin, size])?;
        b.reshape(samples, shape)
    }
}

fn floats(
    b: &mut Builder,
    n: &Node,
    distribution: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let request = Request::of(b, n)?;
    let dtype = n.attr_or("dtype", DType::F32)?;
    if dtype != DType::F32 {
        unsupported!(
            "tf2lite draws seeded samples in float32, not {dtype}\ndraw float32 and cast it"
        );
    }
    request.draw(b, distribution)
}

/// The low bits of each word, as a fraction below one.
fn uniform(b: &mut Builder, words: Value) -> Result<Value> {
    let low_bits = b.floor_mod(words, MANTISSA_STEPS)?;
    let mantissas = b.cast(low_bits, DType::F32)?;
    b.div(mantissas, MANTISSA_STEPS)
}

/// The Box-Muller transform of each pair of words.
fn normal(b: &mut Builder, words: Value) -> Result<Value> {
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
    if dtype != DType::I32 {
        unsupported!("tf2lite draws seeded integers in int32, not {dtype}\ndraw int32 and cast it");
    }

    let low = b.cast(low, DType::I64)?;
    let high = b.cast(high, DType::I64)?;
    request.draw(b, |b, words| wrap_into_range(b, words, low, high))
}

/// The bounds are int64, since the distance between them may not fit an int32.
fn wrap_into_range(b: &mut Builder, words: Value, low: Value, high: Value) -> Result<Value> {
    let numbers = zero_extend(b, words)?;
    let span = b.sub(high, low)?;
    let offsets = b.floor_mod(numbers, span)?;
    let samples = b.add(low, offsets)?;
    b.cast(samples, DType::I32)
}

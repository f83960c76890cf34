//! Random numbers that follow from a seed. They are TensorFlow's own: Philox4x32-10, in integer ops.

use crate::legalize::lower::prelude::*;

const ROUNDS: usize = 10;
const MULTIPLIERS: [i64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [i64; 2] = [0x9E37_79B9, 0xBB67_AE85];
/// The key with which a seed is scrambled into a key and a counter.
const SEEDING_KEY: [i32; 2] = [0x3EC8_F720, 0x0246_1E29];
/// The numbers of Philox, and of the device's choice, which on a CPU is Philox.
const ALGORITHMS: [i64; 2] = [1, 3];
const MANTISSA_STEPS: i64 = 1 << 23;

pub fn rows() -> Vec<Lowering> {
    vec![
        several("StatelessRandomGetKeyCounter", |b, n| {
            let Stream { key, counter } = Stream::seeded(b, n.input()?)?;
            let (key, counter) = (b.reshape_to(key, &[1, 2])?, b.reshape_to(counter, &[2, 2])?);
            Ok(vec![
                b.bitcast(key, DType::U64)?,
                b.bitcast(counter, DType::U64)?,
            ])
        }),
        one("StatelessRandomGetAlg", |b, _| Ok(b.int(ALGORITHMS[0]))),
        one("StatelessRandomUniform StatelessRandomUniformV2", |b, n| {
            sample(b, n, fractions)
        }),
        one("StatelessRandomNormal StatelessRandomNormalV2", |b, n| {
            sample(b, n, normals)
        }),
        one(
            "StatelessRandomUniformInt StatelessRandomUniformIntV2",
            integers,
        ),
    ]
}

/// Two and four int32 words.
struct Stream {
    key: Value,
    counter: Value,
}

impl Stream {
    fn seeded(b: &mut Builder, seed: Value) -> Result<Stream> {
        let (seed, key) = (
            b.cast(seed, DType::I64)?,
            b.constant(Tensor::vector(SEEDING_KEY.to_vec())),
        );
        let counter = words(b, seed).and_then(|words| b.reshape_to(words, &[1, 4]))?;
        let mixed = philox(b, counter, key).and_then(|block| b.flatten(block))?;
        let upper = b.narrow(mixed, 0, 2, 2)?;
        Ok(Stream {
            key: b.narrow(mixed, 0, 0, 2)?,
            counter: b.pad(upper, &[[2, 0]])?,
        })
    }

    /// The shape that a node asks for, its stream, and its remaining operands.
    fn of<'n>(b: &mut Builder, n: &'n Node) -> Result<(Value, Stream, &'n [Value])> {
        match (n.all_inputs(), n.op().ends_with("V2")) {
            (&[shape, seed, ref rest @ ..], false) => Ok((shape, Stream::seeded(b, seed)?, rest)),
            (&[shape, key, counter, algorithm, ref rest @ ..], true) => {
                if !ALGORITHMS.contains(&b.known_int(algorithm, "the algorithm")?) {
                    unsupported!("tf2lite has only the Philox generator");
                }
                Ok((
                    shape,
                    Stream {
                        key: words(b, key)?,
                        counter: words(b, counter)?,
                    },
                    rest,
                ))
            }
            _ => bail!("it has too few inputs"),
        }
    }

    /// Enough blocks of four words, one to a row. The counter's upper half stays: no stream is long enough to reach it.
    fn blocks(&self, b: &mut Builder, words_needed: Value) -> Result<Value> {
        let count = b
            .add(words_needed, 3)
            .and_then(|rounded| b.floor_div(rounded, 4))?;
        let steps = b.iota(count).and_then(|steps| b.cast(steps, DType::I64))?;
        let steps = b
            .expand_dims(steps, 1)
            .and_then(|steps| b.pad(steps, &[[0, 0], [0, 1]]))?;
        let start = b
            .reshape_to(self.counter, &[2, 2])
            .and_then(|halves| b.bitcast(halves, DType::I64))?;
        let counters = b
            .add(start, steps)
            .and_then(|counters| words(b, counters))?;
        let counters = b.reshape_to(counters, &[-1, 4])?;
        philox(b, counters, self.key)
    }
}

/// The bits of `x` as a vector of int32.
fn words(b: &mut Builder, x: Value) -> Result<Value> {
    let words = b.bitcast(x, DType::I32)?;
    b.flatten(words)
}

fn unsigned(b: &mut Builder, words: Value) -> Result<Value> {
    let unsigned = b.bitcast(words, DType::U32)?;
    b.cast(unsigned, DType::I64)
}

/// Scrambles each row of four words.
fn philox(b: &mut Builder, counters: Value, key: Value) -> Result<Value> {
    let columns = |b: &mut Builder, x, picks: [i64; 2]| {
        let picks = b.ints(&picks);
        b.gather(x, picks, 1)
    };
    let (mut even, mut odd) = (columns(b, counters, [0, 2])?, columns(b, counters, [1, 3])?);
    let (key, multipliers) = (
        unsigned(b, key)?,
        b.constant(Tensor::vector(MULTIPLIERS.to_vec())),
    );
    for round in 0..ROUNDS as i64 {
        let advance = b.constant(Tensor::vector(KEY_STEPS.map(|step| step * round).to_vec()));
        let key = b
            .add(key, advance)
            .and_then(|key| b.cast(key, DType::I32))?;
        let products = unsigned(b, even).and_then(|factors| b.mul(factors, multipliers))?;
        let halves = b
            .bitcast(products, DType::I32)
            .and_then(|halves| b.reshape_to(halves, &[-1, 4]))?;
        let high = columns(b, halves, [3, 1])?;
        let mixed = b.apply(Code::BitwiseXor, &[high, odd])?;
        (even, odd) = (
            b.apply(Code::BitwiseXor, &[mixed, key])?,
            columns(b, halves, [2, 0])?,
        );
    }
    let pairs = b.pack(&[even, odd], 2)?;
    b.reshape_to(pairs, &[-1, 4])
}

/// Cuts what `shape_words` makes of the stream's words down to `shape`.
fn draw(
    b: &mut Builder,
    (shape, stream): (Value, Stream),
    shape_words: impl Fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let shape = b.narrow_indices(shape)?;
    let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let samples = stream
        .blocks(b, count)
        .and_then(|blocks| shape_words(b, blocks))?;
    let operands = [b.flatten(samples)?, b.ints(&[0]), b.vector(&[count])?];
    let samples = b.apply(Code::Slice, &operands)?;
    b.reshape(samples, shape)
}

fn sample(
    b: &mut Builder,
    n: &Node,
    distribution: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let ((shape, stream, _), dtype) = (Stream::of(b, n)?, n.attr_or("dtype", DType::F32)?);
    if dtype != DType::F32 {
        unsupported!(
            "tf2lite draws seeded samples in float32, not {dtype}\ndraw float32 and cast it"
        );
    }
    draw(b, (shape, stream), distribution)
}

fn fractions(b: &mut Builder, words: Value) -> Result<Value> {
    let mantissas = b
        .floor_mod(words, MANTISSA_STEPS)
        .and_then(|low_bits| b.cast(low_bits, DType::F32))?;
    b.div(mantissas, MANTISSA_STEPS)
}

/// The Box-Muller transform of each pair of words.
fn normals(b: &mut Builder, words: Value) -> Result<Value> {
    let pairs = fractions(b, words).and_then(|fractions| b.reshape_to(fractions, &[-1, 2]))?;
    let (first, second) = (b.narrow(pairs, 1, 0, 1)?, b.narrow(pairs, 1, 1, 1)?);
    let log = b
        .maximum(first, 1e-7)
        .and_then(|positive| b.log(positive))?;
    let (radius, angle) = (
        b.mul(log, -2).and_then(|square| b.sqrt(square))?,
        b.mul(second, std::f64::consts::TAU)?,
    );
    let waves = [b.apply(Code::Sin, &[angle])?, b.apply(Code::Cos, &[angle])?];
    let waves = b.concat(&waves, 1)?;
    b.mul(waves, radius)
}

fn integers(b: &mut Builder, n: &Node) -> Result<Value> {
    let (shape, stream, &[low, high]) = Stream::of(b, n)? else {
        bail!("it needs a lower and an upper bound")
    };
    if b.dtype(low) != DType::I32 {
        unsupported!(
            "tf2lite draws seeded integers in int32, not {}\ndraw int32 and cast it",
            b.dtype(low)
        );
    }
    let (low, high) = (b.cast(low, DType::I64)?, b.cast(high, DType::I64)?);
    draw(b, (shape, stream), |b, words| {
        let (numbers, span) = (unsigned(b, words)?, b.sub(high, low)?);
        let samples = b
            .floor_mod(numbers, span)
            .and_then(|offsets| b.add(low, offsets))?;
        b.cast(samples, DType::I32)
    })
}

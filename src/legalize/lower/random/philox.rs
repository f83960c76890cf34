//! TensorFlow's generator, Philox4x32-10, in integer ops.
//!
//! Philox scrambles a counter of four 32-bit words under a key of two, and the stream is what the
//! successive counters become. No block depends on another, so all are computed at once, as the rows
//! of a matrix. Words are held in int32. They are multiplied in int64, and BITCAST splits a product
//! into its low and its high word.
//!
//! Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).

use crate::legalize::lower::prelude::*;

const WORDS_PER_BLOCK: i64 = 4;
const ROUNDS: i64 = 10;
const MULTIPLIERS: [i64; 2] = [0xD251_1F53, 0xCD9E_8D57];
/// What each round adds to the key.
const KEY_STEPS: [i64; 2] = [0x9E37_79B9, 0xBB67_AE85];
/// The key with which a seed is scrambled into a key and a counter.
const SEEDING_KEY: [i32; 2] = [0x3EC8_F720, 0x0246_1E29];

pub struct Stream {
    /// Two words.
    pub key: Value,
    /// Four words, the least significant first.
    pub counter: Value,
}

impl Stream {
    /// `key` and `counter` may have any shape and integer dtype: only their bits count.
    pub fn new(b: &mut Builder, key: Value, counter: Value) -> Result<Stream> {
        let key = as_words(b, key)?;
        let counter = as_words(b, counter)?;
        Ok(Stream { key, counter })
    }

    /// Scrambles a seed of two integers into one block: the key, and the upper half of the counter.
    pub fn seeded(b: &mut Builder, seed: Value) -> Result<Stream> {
        let seed = b.cast(seed, DType::I64)?;
        let seeding_key = b.constant(Tensor::vector(SEEDING_KEY.to_vec()));
        let seed = as_words(b, seed)?;
        let seed = b.reshape_to(seed, &[1, WORDS_PER_BLOCK])?;
        let block = scramble(b, seed, seeding_key)?;
        let block = b.flatten(block)?;

        let upper_half = b.narrow(block, 0, 2, 2)?;
        let key = b.narrow(block, 0, 0, 2)?;
        let counter = b.pad(upper_half, &[[2, 0]])?;
        Ok(Stream { key, counter })
    }

    /// At least the first `word_count` words, with a block to a row.
    pub fn blocks(&self, b: &mut Builder, word_count: Value) -> Result<Value> {
        let rounded_up = b.add(word_count, WORDS_PER_BLOCK - 1)?;
        let block_count = b.floor_div(rounded_up, WORDS_PER_BLOCK)?;
        let numbers = b.iota(block_count)?;
        let numbers = b.cast(numbers, DType::I64)?;
        self.blocks_at(b, numbers)
    }

    /// The blocks whose numbers an int64 vector has.
    pub fn blocks_at(&self, b: &mut Builder, numbers: Value) -> Result<Value> {
        let counters = self.counters(b, numbers)?;
        scramble(b, counters, self.key)
    }

    /// The counters that are `steps` on from the first, one to a row.
    fn counters(&self, b: &mut Builder, steps: Value) -> Result<Value> {
        // A row is two int64 halves. The upper one stays: no stream is long enough to reach it.
        let steps = b.expand_dims(steps, 1)?;
        let steps = b.pad(steps, &[[0, 0], [0, 1]])?;

        let first = b.reshape_to(self.counter, &[2, 2])?;
        let first = b.bitcast(first, DType::I64)?;
        let counters = b.add(first, steps)?;

        let words = as_words(b, counters)?;
        b.reshape_to(words, &[-1, WORDS_PER_BLOCK])
    }
}

/// The bits of `x` as a vector of int32.
fn as_words(b: &mut Builder, x: Value) -> Result<Value> {
    let words = b.bitcast(x, DType::I32)?;
    b.flatten(words)
}

/// Words as int64 numbers from zero up.
pub fn zero_extend(b: &mut Builder, words: Value) -> Result<Value> {
    let unsigned = b.bitcast(words, DType::U32)?;
    b.cast(unsigned, DType::I64)
}

/// Blocks between rounds, as two matrices of two columns.
struct Lanes {
    /// Words 0 and 2, which a round multiplies.
    even: Value,
    /// Words 1 and 3, which a round mixes into the products.
    odd: Value,
}

/// Runs all rounds on each row of `counters`.
fn scramble(b: &mut Builder, counters: Value, key: Value) -> Result<Value> {
    let mut lanes = Lanes {
        even: columns(b, counters, [0, 2])?,
        odd: columns(b, counters, [1, 3])?,
    };
    let key = zero_extend(b, key)?;
    let multipliers = b.constant(Tensor::vector(MULTIPLIERS.to_vec()));

    for number in 0..ROUNDS {
        let key = round_key(b, key, number)?;
        lanes = round(b, lanes, key, multipliers)?;
    }

    let interleaved = b.pack(&[lanes.even, lanes.odd], 2)?;
    b.reshape_to(interleaved, &[-1, WORDS_PER_BLOCK])
}

fn round_key(b: &mut Builder, key: Value, round: i64) -> Result<Value> {
    let advance = KEY_STEPS.map(|step| step * round);
    let advance = b.constant(Tensor::vector(advance.to_vec()));
    let advanced = b.add(key, advance)?;
    b.cast(advanced, DType::I32)
}

fn round(b: &mut Builder, lanes: Lanes, key: Value, multipliers: Value) -> Result<Lanes> {
    // Of the two products in a row, the second comes first: a round swaps the halves of a block.
    const HIGH_WORDS: [i64; 2] = [3, 1];
    const LOW_WORDS: [i64; 2] = [2, 0];

    let factors = zero_extend(b, lanes.even)?;
    let products = b.mul(factors, multipliers)?;
    let words = b.bitcast(products, DType::I32)?;
    let words = b.reshape_to(words, &[-1, WORDS_PER_BLOCK])?;

    let high = columns(b, words, HIGH_WORDS)?;
    let mixed = b.apply(Code::BitwiseXor, &[high, lanes.odd])?;
    let even = b.apply(Code::BitwiseXor, &[mixed, key])?;
    let odd = columns(b, words, LOW_WORDS)?;
    Ok(Lanes { even, odd })
}

fn columns(b: &mut Builder, matrix: Value, indices: [i64; 2]) -> Result<Value> {
    let indices = b.ints(&indices);
    b.gather(matrix, indices, 1)
}

//! The seeded distributions that take more than one word for a sample, with TensorFlow's bits.

use super::philox::{Stream, zero_extend};
use super::stateless::{Request, normal};
use crate::compose::indexing::{sorting_order, take_along_axis};
use crate::legalize::lower::prelude::*;

/// TensorFlow draws a truncated normal in groups of four, and gives each group this many blocks of the stream.
const BLOCKS_PER_GROUP: i64 = 256;
const GROUP: i64 = 4;
/// Of sixteen candidates, fewer than four are accepted once in 10¹⁴ groups.
const USED_BLOCKS: i64 = 4;
const CUT_OFF: f64 = 2.0;

pub fn rows() -> Vec<Lowering> {
    vec![
        one("StatelessMultinomial", categorical),
        one(
            "StatelessTruncatedNormal StatelessTruncatedNormalV2",
            truncated_normal,
        ),
    ]
}

/// A sample is the first class whose running total of weights passes a random share of the whole.
fn categorical(b: &mut Builder, n: &Node) -> Result<Value> {
    let [logits, count, seed] = n.inputs()?;
    let logits = b.cast(logits, DType::F32)?;
    let magnitudes = b.abs(logits)?;
    let is_finite = b.less(magnitudes, f64::INFINITY)?;
    let finite = b.select(is_finite, logits, f64::from(f32::MIN))?;
    let weights = b.emit(Code::Softmax, &[finite], attrs![BETA = 1.0])?;
    let axis = b.int(1);
    let totals = b.apply(Code::Cumsum, &[weights, axis])?;
    let whole = b.reduce(Code::ReduceMax, totals, &[1], true)?;

    let extents = [b.dim(logits, 0)?, b.reshape_to(count, &[])?];
    let shares = fractions(b, seed, extents)?;
    let marks = b.mul(shares, whole)?;
    let marks = b.expand_dims(marks, 2)?;
    let totals = b.expand_dims(totals, 1)?;
    let is_passed = b.less_equal(totals, marks)?;
    let is_passed = b.cast(is_passed, DType::I32)?;
    let classes = b.reduce(Code::Sum, is_passed, &[2], false)?;
    b.cast(classes, n.attr_or("output_dtype", DType::I64)?)
}

/// TensorFlow makes a double of two words: the low 20 bits of the first, and then the second. Here that is rounded to a
/// float, which must stay far enough below one for a product with it to be less than its other factor.
fn fractions(b: &mut Builder, seed: Value, extents: [Value; 2]) -> Result<Value> {
    const HIGH_STEPS: i64 = 1 << 20;
    let count = b.product(&extents)?;
    let word_count = b.mul(count, 2)?;
    let words = Stream::seeded(b, seed)?.blocks(b, word_count)?;
    let pairs = b.reshape_to(words, &[-1, 2])?;
    let [high, low] = [0, 1].map(|column| {
        let operands = [pairs, b.ints(&[0, column]), b.int(1)];
        let size = b.vector(&[count, operands[2]])?;
        b.apply(Code::Slice, &[operands[0], operands[1], size])
    });
    let high = b.floor_mod(high?, HIGH_STEPS)?;
    let high = b.cast(high, DType::F32)?;
    let low = zero_extend(b, low?)?;
    let low = b.cast(low, DType::F32)?;
    let low = b.div(low, 1i64 << 32)?;
    let steps = b.add(high, low)?;
    let fractions = b.div(steps, HIGH_STEPS)?;
    let fractions = b.minimum(fractions, 1.0 - f64::from(f32::EPSILON))?;
    b.reshape_by(fractions, &extents)
}

/// Each group takes the first four normal samples of its own blocks that lie within the cut-off.
fn truncated_normal(b: &mut Builder, n: &Node) -> Result<Value> {
    let request = Request::for_floats(b, n)?;
    let count = request.count(b)?;
    let rounded_up = b.add(count, GROUP - 1)?;
    let group_count = b.floor_div(rounded_up, GROUP)?;
    let groups = b.iota(group_count)?;
    let groups = b.cast(groups, DType::I64)?;
    let firsts = b.mul(groups, BLOCKS_PER_GROUP)?;
    let firsts = b.expand_dims(firsts, 1)?;
    let offsets = b.constant(Tensor::vector((0..USED_BLOCKS).collect()));
    let numbers = b.add(firsts, offsets)?;
    let numbers = b.flatten(numbers)?;
    let words = request.stream.blocks_at(b, numbers)?;

    let candidates = normal(b, words)?;
    let candidates = b.reshape_to(candidates, &[-1, USED_BLOCKS * GROUP])?;
    let magnitudes = b.abs(candidates)?;
    let is_accepted = b.less(magnitudes, CUT_OFF)?;
    let is_accepted = b.cast(is_accepted, DType::F32)?;
    let order = sorting_order(b, is_accepted, 1, true)?;
    let first = b.narrow(order, 1, 0, GROUP)?;
    let samples = take_along_axis(b, candidates, first, 1)?;
    request.shaped(b, samples)
}

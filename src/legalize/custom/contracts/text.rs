//! The custom ops of TensorFlow Text. A model marks a function as one of them with its `_implements` attribute, the
//! annotation, which also holds the options. Each function here checks the arguments, and emits a custom op of that name.
//!
//! A ragged tensor travels as its values, followed by row splits for each ragged axis.

use super::Call;
use crate::flexbuffer::Flex;
use crate::ir::{Dim, Type, Value};
use crate::ops::Builder;
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};

/// Splits strings into a ragged tensor of words.
pub fn whitespace_tokenizer(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [text] = call.arguments()?;
    check_ragged_strings(b, &[text])?;
    let rank = b
        .ty(text)
        .rank()
        .filter(|&rank| rank <= 2)
        .context("the kernel takes text with a known rank of at most two")?;

    // The words, then a vector of row splits for each axis of the text.
    let mut types = vec![Type::of_rank(DType::String, Some(1))];
    for _ in 0..rank {
        types.push(Type::of_rank(DType::I64, Some(1)));
    }
    call.emit_as_named(b, Vec::new(), types)
}

/// Joins each run of neighbouring words.
pub fn ngrams(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    check_ragged_strings(b, call.inputs)?;
    let width = call.annotation.attr("width")?;
    let separator: String = call.annotation.attr("string_separator")?;
    let axis = call.annotation.attr("axis")?;
    let reduction: String = call.annotation.attr("reduction_type")?;
    let options = Flex::map([
        ("width", Flex::Int(width)),
        ("string_separator", Flex::String(separator.into())),
        ("axis", Flex::Int(axis)),
        ("reduction_type", Flex::String(reduction.into())),
    ]);

    let types = call
        .inputs
        .iter()
        .map(|&input| Type::of_rank(b.dtype(input), b.ty(input).rank()))
        .collect();
    call.emit_as_named(b, options.encode(), types)
}

/// Hashes each row of n-grams to one float for each seed.
pub fn sgnn_projection(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [values, row_splits] = call.arguments()?;
    check_ragged_strings(b, &[values, row_splits])?;
    let seeds: Vec<i64> = call.annotation.attr("hash_seed")?;
    let buckets = call.annotation.attr("buckets")?;

    let types = vec![Type::new(DType::F32, [Dim::fresh(), seeds.len().into()])];
    let options = Flex::map([
        ("hash_seed", Flex::Ints(seeds)),
        ("buckets", Flex::Int(buckets)),
    ]);
    call.emit_as_named(b, options.encode(), types)
}

fn check_ragged_strings(b: &Builder, inputs: &[Value]) -> Result<()> {
    let (_, row_splits) = inputs
        .split_first()
        .filter(|&(&values, _)| b.dtype(values) == DType::String)
        .context("the first argument must hold strings")?;
    ensure!(
        row_splits
            .iter()
            .all(|&splits| b.dtype(splits).is_integer()),
        "row splits must be integers"
    );
    Ok(())
}

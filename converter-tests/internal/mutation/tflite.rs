//! Changes to a `.tflite` file that leave it a valid flatbuffer, so that they reach the passes.

use super::{Random, huge_size, pick};
use crate::schema::{Code, slot};
use crate::tflite::table::{File, Table};
use anyhow::Result;
use bytes::Bytes;

const WORD_BYTES: usize = 4;
const WORDS: [i32; 12] = [-1, 0, 1, 1, 2, 3, 5, 64, -7, 1 << 16, i32::MAX, i32::MIN];
const SCALES: [f32; 7] = [0.0, -1.0, 1e-40, 1e-12, 1e12, f32::INFINITY, f32::NAN];
const TENSOR_TYPES: usize = 19;
/// Constants up to this size are shapes, axes and the like.
const SMALL_BUFFER_BYTES: usize = 32;
/// Fields of an op's options beyond these are left alone.
const OPTION_SLOTS: [u16; 6] = [4, 6, 8, 10, 12, 14];

/// Bytes to write at a position in the file.
struct Edit {
    at: usize,
    bytes: Vec<u8>,
}

pub fn mutated(seed: &[u8], random: &mut Random) -> Vec<u8> {
    let file = File::new(Bytes::copy_from_slice(seed));
    let model = file.root().unwrap();
    let mut bytes = seed.to_vec();
    for _ in 0..1 + random.below(2) {
        for edit in random_edits(model, random).unwrap() {
            bytes[edit.at..][..edit.bytes.len()].copy_from_slice(&edit.bytes);
        }
    }
    bytes
}

fn random_edits(model: Table, random: &mut Random) -> Result<Vec<Edit>> {
    let subgraph = *pick(&model.tables(slot::model::SUBGRAPHS)?, random);
    let tensors = subgraph.tables(slot::sub_graph::TENSORS)?;
    let operators = subgraph.tables(slot::sub_graph::OPERATORS)?;
    if operators.is_empty() {
        return Ok(Vec::new());
    }
    let tensor = *pick(&tensors, random);
    let operator = *pick(&operators, random);
    let word = *pick(&WORDS, random);
    let tensor_index = random.below(tensors.len() + 1) as i32 - 1;

    let edit = match random.below(18) {
        0 | 1 => in_list(operator, slot::operator::INPUTS, tensor_index, random)?,
        2 => in_list(operator, slot::operator::OUTPUTS, tensor_index, random)?,
        3 | 4 => in_list(tensor, slot::tensor::SHAPE, word, random)?,
        5 => in_list(tensor, slot::tensor::SHAPE_SIGNATURE, word, random)?,
        6 => in_field(
            tensor,
            slot::tensor::TYPE,
            &[random.below(TENSOR_TYPES) as u8],
        )?,
        7 => in_options(operator, word, random)?,
        8 => in_small_buffer(model, word, random)?,
        9 | 10 => in_quantization(tensor, word, random)?,
        11 => in_custom_options(operator, word, random)?,
        12..=14 => return enlarged(subgraph, random),
        _ => return another_op(model, random),
    };
    Ok(Vec::from_iter(edit))
}

/// Makes one size huge in all tensors but constants, so that the model may stay valid.
fn enlarged(subgraph: Table, random: &mut Random) -> Result<Vec<Edit>> {
    let tensors = subgraph.tables(slot::sub_graph::TENSORS)?;
    let mut computed = subgraph.ints(slot::sub_graph::INPUTS)?;
    for operator in subgraph.tables(slot::sub_graph::OPERATORS)? {
        computed.extend(operator.ints(slot::operator::OUTPUTS)?);
    }

    // Each size, and its position in the file.
    let mut sizes = Vec::new();
    for tensor in computed
        .iter()
        .filter_map(|&index| tensors.get(index as usize))
    {
        for list in [slot::tensor::SHAPE, slot::tensor::SHAPE_SIGNATURE] {
            let (start, _) = tensor.span(list)?;
            sizes.extend(
                tensor
                    .ints(list)?
                    .into_iter()
                    .zip((start..).step_by(WORD_BYTES)),
            );
        }
    }
    if sizes.is_empty() {
        return Ok(Vec::new());
    }

    let (old, _) = *pick(&sizes, random);
    let new = huge_size(random);
    sizes.retain(|&(size, _)| size == old);
    Ok(sizes.iter().map(|&(_, at)| word_at(at, new)).collect())
}

/// Sets one word of a list, or shortens it.
fn in_list(table: Table, slot: u16, word: i32, random: &mut Random) -> Result<Option<Edit>> {
    let (start, len) = table.span(slot)?;
    if len == 0 {
        return Ok(None);
    }
    let index = random.below(len);
    Ok(Some(match random.below(3) {
        0 => word_at(start - WORD_BYTES, index as i32),
        _ => word_at(start + WORD_BYTES * index, word),
    }))
}

fn word_at(at: usize, word: i32) -> Edit {
    Edit {
        at,
        bytes: word.to_le_bytes().into(),
    }
}

fn in_field(table: Table, slot: u16, bytes: &[u8]) -> Result<Option<Edit>> {
    Ok(table.field(slot)?.map(|at| Edit {
        at,
        bytes: bytes.into(),
    }))
}

fn in_options(operator: Table, word: i32, random: &mut Random) -> Result<Option<Edit>> {
    match operator.table(slot::operator::BUILTIN_OPTIONS)? {
        Some(options) => in_field(options, *pick(&OPTION_SLOTS, random), &[word as u8]),
        None => Ok(None),
    }
}

fn in_custom_options(operator: Table, word: i32, random: &mut Random) -> Result<Option<Edit>> {
    let (start, len) = operator.span(slot::operator::CUSTOM_OPTIONS)?;
    Ok((len > 0).then(|| Edit {
        at: start + random.below(len),
        bytes: vec![word as u8],
    }))
}

fn in_quantization(tensor: Table, word: i32, random: &mut Random) -> Result<Option<Edit>> {
    use slot::quantization_parameters::{QUANTIZED_DIMENSION, SCALE, ZERO_POINT};
    let Some(parameters) = tensor.table(slot::tensor::QUANTIZATION)? else {
        return Ok(None);
    };
    let scale = pick(&SCALES, random).to_bits() as i32;
    match random.below(5) {
        0 => in_field(parameters, QUANTIZED_DIMENSION, &word.to_le_bytes()),
        1 | 2 => in_list(parameters, ZERO_POINT, word, random),
        _ => in_list(parameters, SCALE, scale, random),
    }
}

fn in_small_buffer(model: Table, word: i32, random: &mut Random) -> Result<Option<Edit>> {
    let buffer = *pick(&model.tables(slot::model::BUFFERS)?, random);
    let (start, len) = buffer.span(slot::buffer::DATA)?;
    let is_small = (WORD_BYTES..=SMALL_BUFFER_BYTES).contains(&len);
    Ok(is_small.then(|| word_at(start + WORD_BYTES * random.below(len / WORD_BYTES), word)))
}

/// A file holds an op's number twice, and the larger one counts.
fn another_op(model: Table, random: &mut Random) -> Result<Vec<Edit>> {
    let opcode = *pick(&model.tables(slot::model::OPERATOR_CODES)?, random);
    let number = random.below(Code::all().count()) as i32;
    let short_number = number.min(i8::MAX.into()) as u8;
    let edits = [
        in_field(
            opcode,
            slot::operator_code::BUILTIN_CODE,
            &number.to_le_bytes(),
        )?,
        in_field(
            opcode,
            slot::operator_code::DEPRECATED_BUILTIN_CODE,
            &[short_number],
        )?,
    ];
    Ok(edits.into_iter().flatten().collect())
}

//! Tensors that a checkpoint holds in pieces, as it does for partitioned variables.

use super::proto::BundleSlice;
use crate::tensor::{DType, Tensor, row_major_strides};

/// A box cut out of a tensor.
pub struct Piece {
    pub tensor: Tensor,
    /// Where it begins on each axis.
    pub starts: Vec<usize>,
}

/// A run of elements along a piece's last axis.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    position_in_whole: usize,
    piece: usize,
    position_in_piece: usize,
    len: usize,
}

/// `None` unless the pieces cover the shape exactly once.
pub fn assemble(pieces: Vec<Piece>, dtype: DType, shape: &[usize]) -> Option<Tensor> {
    if !pieces
        .iter()
        .all(|piece| piece.tensor.dtype() == dtype && piece.lies_within(shape))
    {
        return None;
    }
    let mut rows: Vec<_> = pieces
        .iter()
        .enumerate()
        .flat_map(|(index, piece)| piece.rows(index, shape))
        .collect();
    rows.sort_unstable();

    let mut end = 0;
    for row in &rows {
        if row.position_in_whole != end {
            return None;
        }
        end += row.len;
    }
    if end != shape.iter().product::<usize>() {
        return None;
    }
    let tensors: Vec<_> = pieces.into_iter().map(|piece| piece.tensor).collect();
    Some(Tensor::join(
        &tensors,
        shape,
        rows.into_iter()
            .map(|row| (row.piece, row.position_in_piece, row.len)),
    ))
}

impl Piece {
    fn lies_within(&self, shape: &[usize]) -> bool {
        let fits = |axis: usize| {
            self.starts[axis].saturating_add(self.tensor.shape()[axis]) <= shape[axis]
        };
        self.tensor.rank() == shape.len()
            && self.starts.len() == shape.len()
            && (0..shape.len()).all(fits)
    }

    fn rows(&self, piece: usize, whole_shape: &[usize]) -> Vec<Row> {
        let shape = self.tensor.shape();
        let strides = row_major_strides(shape);
        let whole_strides = row_major_strides(whole_shape);
        let len = *shape.last().unwrap_or(&1);
        let row = |position_in_piece: usize| {
            let index =
                |axis: usize| self.starts[axis] + position_in_piece / strides[axis] % shape[axis];
            let position_in_whole = (0..shape.len())
                .map(|axis| index(axis) * whole_strides[axis])
                .sum();
            Row {
                position_in_whole,
                piece,
                position_in_piece,
                len,
            }
        };
        (0..self.tensor.len())
            .step_by(len.max(1))
            .map(row)
            .collect()
    }
}

/// The key of one piece: a zero, the name, the rank, and each axis's start and length, in a code that preserves order.
pub fn key(name: &str, slice: &BundleSlice) -> Vec<u8> {
    let mut key = Vec::new();
    push_count(&mut key, 0);
    push_string(&mut key, name);
    push_count(&mut key, slice.extent.len() as u8);
    for extent in &slice.extent {
        push_signed(&mut key, extent.start);
        push_signed(&mut key, extent.length.unwrap_or(-1));
    }
    key
}

/// The number of bytes, then the bytes.
fn push_count(key: &mut Vec<u8>, count: u8) {
    if count == 0 {
        key.push(0)
    } else {
        key.extend([1, count])
    }
}

/// A zero is escaped, since `0, 1` ends the string.
fn push_string(key: &mut Vec<u8>, text: &str) {
    for byte in text.bytes() {
        key.push(byte);
        if byte == 0 {
            key.push(0xff);
        }
    }
    key.extend([0, 1]);
}

/// As many ones as the code has bytes, a zero, then the magnitude. A negative number has every bit flipped.
fn push_signed(key: &mut Vec<u8>, value: i64) {
    let magnitude = if value < 0 { !value } else { value } as u128;
    let len = (1..10)
        .find(|len| magnitude < 1 << (7 * len - 1))
        .unwrap_or(10);
    let ones = ((1 << len) - 1) << (7 * len);
    let code = if value < 0 {
        !(ones | magnitude)
    } else {
        ones | magnitude
    };
    key.extend(&code.to_be_bytes()[size_of::<u128>() - len..]);
}

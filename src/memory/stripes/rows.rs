//! Which rows of its operands an op needs for some rows of its result.

use crate::ir::{Dim, Graph, Op, Value};
use crate::memory::{ALIGNMENT, aligned, is_activation, stored_bytes};
use crate::ops::{self, Class, Window, axis_index};
use crate::schema::keys::{ALIGN_CORNERS, AXIS, FILTER_HEIGHT, FILTER_WIDTH, KEEP_DIMS};
use crate::schema::{Code, Padding};
use crate::tensor::DType;
use std::ops::Range;

/// Micro slices and joins no tensor with more.
const MOST_AXES: usize = 4;
const TRANSPOSED_INPUT: usize = 2;

/// A tensor as rows along its first axis that is longer than one. So a range of rows is a range of bytes.
#[derive(Clone, Copy)]
pub struct Rows {
    pub axis: usize,
    pub count: i64,
    row_bytes: u64,
}

impl Rows {
    pub fn of(graph: &Graph, value: Value) -> Option<Rows> {
        let shape = graph
            .ty(value)
            .shape()
            .filter(|shape| shape.len() <= MOST_AXES && !shape.contains(&0))?;
        let axis = shape.iter().position(|&size| size > 1)?;
        let is_movable = graph.dtype(value) == DType::F32
            || graph
                .quantization(value)
                .is_some_and(|own| !own.is_per_channel())
                && matches!(graph.dtype(value), DType::I8 | DType::I16);
        let rows = Rows {
            axis,
            count: shape[axis] as i64,
            row_bytes: stored_bytes(graph, value) / shape[axis] as u64,
        };
        (is_movable && is_activation(graph, value)).then_some(rows)
    }

    pub fn bytes(&self, rows: &Range<i64>) -> u64 {
        aligned((rows.end - rows.start) as u64 * self.row_bytes)
    }

    /// Rows that are this far apart are aligned alike.
    fn period(&self) -> i64 {
        (ALIGNMENT >> self.row_bytes.trailing_zeros().min(ALIGNMENT.ilog2())) as i64
    }

    pub fn is_aligned(&self, row: i64) -> bool {
        row % self.period() == 0
    }

    /// With rows before them, so that they can lie within the whole tensor.
    pub fn aligned(&self, rows: Range<i64>) -> Range<i64> {
        rows.start - rows.start % self.period()..rows.end
    }

    /// One of `count` aligned parts.
    pub fn share(&self, number: i64, count: i64) -> Range<i64> {
        let periods = (self.count + self.period() - 1) / self.period();
        let start_of =
            |number: i64| ((number * periods + count / 2) / count * self.period()).min(self.count);
        start_of(number)..start_of(number + 1)
    }
}

pub struct RowRule {
    /// The positions of the operands that are read by rows. All have as many.
    pub operands: Vec<usize>,
    kind: Kind,
}

enum Kind {
    /// Each row comes from the same row.
    Alike,
    /// Each row comes from a window of rows.
    Sliding(Sliding),
    /// A PAD, which puts this many rows in front.
    Shifted(i64),
    /// Each row spreads over `reach` rows, `stride` further on than the row before. The result starts `cropped` rows in,
    /// and has `tail` rows beyond `stride` for each.
    Spreading {
        stride: i64,
        reach: i64,
        cropped: i64,
        tail: i64,
    },
}

struct Sliding {
    stride: i64,
    reach: i64,
    /// Along the rows, if the op pads.
    padding: Option<[i64; 2]>,
    /// For a convolution that an op can pad for: the amounts along the other spatial axis, and that axis's extent.
    across: Option<([i64; 2], i64)>,
}

/// An op on some rows.
#[derive(Clone)]
pub struct Piece {
    pub reads: Range<i64>,
    /// Some of them may be spoilt, but none that was asked for.
    pub makes: Range<i64>,
    /// The rows that a PAD adds before and after. A window then pads nothing itself.
    pub border: Option<[i64; 2]>,
}

impl RowRule {
    pub fn of(graph: &Graph, op: &Op) -> Option<RowRule> {
        use Code::*;
        let [result] = op.outputs[..] else {
            return None;
        };
        let rows = Rows::of(graph, result).filter(|_| !op.is_opaque())?;
        let rank = graph.ty(result).rank()?;
        let position = if op.code == TransposeConv {
            TRANSPOSED_INPUT
        } else {
            0
        };
        let is_elementwise = ops::known_row(op.code)?.class == Class::Elementwise
            || matches!(op.code, Quantize | Dequantize | Prelu);
        if is_elementwise {
            return Some(RowRule {
                operands: unbroadcast_operands(graph, op, rows, rank)?,
                kind: Kind::Alike,
            });
        }

        let source = *op.inputs.get(position)?;
        let source_rows = Rows::of(graph, source)?;
        let keeps_axis = source_rows.axis == rows.axis && graph.ty(source).rank()? == rank;
        let is_spatial = keeps_axis && rank == 4 && (1..3).contains(&rows.axis);
        let kind = match op.code {
            Reshape | Squeeze | ExpandDims if source_rows.count == rows.count => Kind::Alike,
            FullyConnected | Softmax | L2Normalization
                if source_rows.count == rows.count
                    && rows.axis < rank - 1
                    && source_rows.axis < graph.ty(source).rank()? - 1 =>
            {
                Kind::Alike
            }
            Mean | Sum | ReduceMax
                if keeps_axis && op.attrs.get(KEEP_DIMS) && source_rows.count == rows.count =>
            {
                Kind::Alike
            }
            Concatenation if axis_index(op.attrs.get(AXIS), rank).ok()? > rows.axis => {
                return Some(RowRule {
                    operands: (0..op.inputs.len()).collect(),
                    kind: Kind::Alike,
                });
            }
            Pad if keeps_axis => Kind::Shifted(graph.fact(op.inputs[1]).ints()?[2 * rows.axis]),
            Conv2d | DepthwiseConv2d | MaxPool2d | AveragePool2d if is_spatial => {
                Kind::Sliding(sliding(graph, op, rows.axis)?)
            }
            TransposeConv if is_spatial => transposed(graph, op, source_rows, rows)?,
            ResizeNearestNeighbor if is_spatial && !op.attrs.get(ALIGN_CORNERS) => {
                repeating(source_rows, rows)?
            }
            _ => return None,
        };
        Some(RowRule {
            operands: vec![position],
            kind,
        })
    }

    pub fn may_pad(&self) -> bool {
        matches!(
            self.kind,
            Kind::Sliding(Sliding {
                padding: Some(_),
                across: Some(_),
                ..
            })
        )
    }

    /// What a PAD in front of a window adds along the other spatial axis.
    pub fn border_across(&self) -> Option<[i64; 2]> {
        let Kind::Sliding(Sliding {
            across: Some((amounts, _)),
            ..
        }) = self.kind
        else {
            return None;
        };
        Some(amounts)
    }

    /// The result of the PAD in front of a window, if the piece has one.
    pub fn padded_bytes(&self, piece: &Piece, source: &Rows) -> Option<u64> {
        let Kind::Sliding(Sliding {
            across: Some((amounts, extent)),
            ..
        }) = self.kind
        else {
            return None;
        };
        let [before, after] = piece
            .border
            .filter(|&border| border != [0, 0] || amounts != [0, 0])?;
        Some(
            source.bytes(&(piece.reads.start - before..piece.reads.end + after))
                * (extent + amounts[0] + amounts[1]) as u64
                / extent as u64,
        )
    }

    /// The op on as few of its operands' `len` rows as give the rows `wanted`.
    pub fn piece(&self, wanted: Range<i64>, len: i64, pads: bool) -> Option<Piece> {
        let piece = match self.kind {
            Kind::Alike => Piece {
                reads: wanted.clone(),
                makes: wanted,
                border: None,
            },
            Kind::Shifted(before) => {
                padded(wanted.start - before..wanted.end - before, len, wanted)
            }
            Kind::Sliding(ref sliding) => sliding.piece(wanted, len, pads),
            Kind::Spreading {
                stride,
                reach,
                cropped,
                tail,
            } => {
                let first = ((wanted.start + cropped - reach).div_euclid(stride) + 1)
                    .min(wanted.start / stride);
                let last = (wanted.end - 1 + cropped) / stride;
                let reads = first.max(0)..len.min(last + 1);
                Piece {
                    makes: reads.start * stride..reads.end * stride + tail,
                    reads,
                    border: None,
                }
            }
        };
        (!piece.reads.is_empty()).then_some(piece)
    }
}

/// Reads the rows of `needed` that exist, and pads for the others.
fn padded(needed: Range<i64>, len: i64, makes: Range<i64>) -> Piece {
    let reads = needed.start.max(0)..needed.end.min(len);
    Piece {
        border: Some([reads.start - needed.start, needed.end - reads.end]),
        reads,
        makes,
    }
}

impl Sliding {
    fn piece(&self, wanted: Range<i64>, len: i64, pads: bool) -> Piece {
        let Sliding { stride, reach, .. } = *self;
        let [before, _] = self.padding.unwrap_or_default();
        let needed = wanted.start * stride - before..(wanted.end - 1) * stride - before + reach;
        if self.padding.is_none() {
            return Piece {
                reads: needed,
                makes: wanted,
                border: None,
            };
        }
        if pads && self.across.is_some() {
            return padded(needed, len, wanted);
        }

        // The op pads the stripe as it pads the whole, provided that both ends keep their phase of the stride.
        let start = needed.start.max(0) / stride * stride;
        let end = len - (len - needed.end).max(0) / stride * stride;
        Piece {
            reads: start..end,
            makes: start / stride..(end + stride - 1) / stride,
            border: None,
        }
    }
}

/// The windows along the height and the width.
fn windows(graph: &Graph, op: &Op) -> Option<Vec<Window>> {
    let size = match op.code {
        Code::MaxPool2d | Code::AveragePool2d => vec![
            Dim::known(op.attrs.get(FILTER_HEIGHT)),
            Dim::known(op.attrs.get(FILTER_WIDTH)),
        ],
        _ => graph.ty(op.inputs[1]).dims.as_ref()?.get(1..3)?.into(),
    };
    Some(Window::per_axis(&op.attrs, &size))
}

fn sliding(graph: &Graph, op: &Op, axis: usize) -> Option<Sliding> {
    let windows = windows(graph, op)?;
    let dims = graph.ty(op.inputs[0]).dims.as_ref()?;
    let [along, across] = [axis, 3 - axis].map(|axis| (windows[axis - 1], dims[axis]));
    let is_same = along.0.padding == Padding::Same;
    Some(Sliding {
        stride: along.0.stride,
        reach: along.0.reach()?,
        padding: if is_same {
            Some(along.0.same_padding(along.1)?)
        } else {
            None
        },
        // The other ops repeat so little work that a copy would not pay, and a pooling cannot be padded with zeros.
        across: (op.code == Code::Conv2d && along.0.reach()? > 1)
            .then_some((across.0.same_padding(across.1)?, across.1.value()?)),
    })
}

fn transposed(graph: &Graph, op: &Op, source: Rows, result: Rows) -> Option<Kind> {
    let window = windows(graph, op)?[result.axis - 1];
    let stride = window.stride;
    let reach = window.reach()?;
    let overhang = (reach - stride).max(0);
    let (cropped, tail) = if window.padding == Padding::Same {
        (overhang / 2, 0)
    } else {
        (0, overhang)
    };
    (result.count == source.count * stride + tail).then_some(Kind::Spreading {
        stride,
        reach,
        cropped,
        tail,
    })
}

/// The kernel finds a row's source by a division in floats, which is exact for a power of two.
fn repeating(source: Rows, result: Rows) -> Option<Kind> {
    let factor = result.count / source.count;
    (result.count == source.count * factor && factor.count_ones() == 1).then_some(Kind::Spreading {
        stride: factor,
        reach: factor,
        cropped: 0,
        tail: 0,
    })
}

/// The operands that have the result's rows. The others must be the same for every row.
fn unbroadcast_operands(graph: &Graph, op: &Op, rows: Rows, rank: usize) -> Option<Vec<usize>> {
    let mut positions = Vec::new();
    for (position, &operand) in op.inputs.iter().enumerate() {
        let shape = graph.ty(operand).shape()?;
        if (rows.axis + shape.len())
            .checked_sub(rank)
            .is_some_and(|axis| shape[axis] > 1)
        {
            Rows::of(graph, operand)?;
            positions.push(position);
        }
    }
    (!positions.is_empty()).then_some(positions)
}

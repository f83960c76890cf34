//! Reading and writing a band of diagonals.
//!
//! A diagonal's offset is its column minus its row, so the main one has offset zero. TensorFlow
//! packs a band as a matrix with a row per diagonal, from the highest offset down, and pads the
//! shorter ones to the length of the longest. A band of one diagonal is packed as a vector.
//!
//! TFLite has ops only for the main diagonal, so both directions are a GATHER from the flattened
//! source. The indices are computed in the graph, and fold wherever the matrix size is known.

use crate::legalize::lower::prelude::*;

/// The diagonals with offsets from `lowest` to `highest`, both included.
pub struct Band {
    lowest: i64,
    highest: i64,
    /// Of the diagonals above the main one.
    above: Alignment,
    /// Of the diagonals below the main one.
    below: Alignment,
}

/// Where a short diagonal lies in its row of the packed band.
#[derive(Clone, Copy)]
enum Alignment {
    Left,
    Right,
}

impl Band {
    pub const MAIN: Band = Band {
        lowest: 0,
        highest: 0,
        above: Alignment::Left,
        below: Alignment::Left,
    };

    /// `k` is the node's operand that holds one offset, or the lowest and the highest.
    pub fn of(b: &Builder, n: &Node, k: Value) -> Result<Band> {
        use Alignment::{Left, Right};

        let (lowest, highest) = match b.known_ints(k, "the choice of diagonals")?[..] {
            [only] => (only, only),
            [lowest, highest] if lowest <= highest => (lowest, highest),
            ref other => bail!("{other:?} is not a range of diagonals"),
        };
        ensure!(
            b.dtype(k) == DType::I32,
            "the diagonals must be numbered in int32"
        );

        let default = if n.op().ends_with("V3") {
            "RIGHT_LEFT"
        } else {
            "LEFT_LEFT"
        };
        let (above, below) = match n.text_or("align", default)?.as_str() {
            "LEFT_LEFT" => (Left, Left),
            "LEFT_RIGHT" => (Left, Right),
            "RIGHT_LEFT" => (Right, Left),
            "RIGHT_RIGHT" => (Right, Right),
            other => bail!("'{other}' is not an alignment"),
        };
        Ok(Band {
            lowest,
            highest,
            above,
            below,
        })
    }

    fn is_single(&self) -> bool {
        self.lowest == self.highest
    }

    pub fn is_main(&self) -> bool {
        self.is_single() && self.lowest == 0
    }

    /// The least size at which the band's longest diagonal has the length `width`.
    pub fn smallest_matrix(&self, b: &mut Builder, width: Value) -> Result<MatrixSize> {
        let rows = b.add(width, -self.highest.min(0))?;
        let columns = b.add(width, self.lowest.max(0))?;
        Ok(MatrixSize { rows, columns })
    }

    /// Matrices that hold the packed `diagonals` in the band, and `background` elsewhere.
    pub fn write(
        &self,
        b: &mut Builder,
        diagonals: Value,
        background: Value,
        size: MatrixSize,
    ) -> Result<Value> {
        let Position { row, column } = size.positions(b)?;
        let offsets = b.sub(column, row)?;
        let is_high_enough = b.greater_equal(offsets, self.lowest)?;
        let is_low_enough = b.less_equal(offsets, self.highest)?;
        let is_inside = b.and(is_high_enough, is_low_enough)?;

        // How far along its diagonal each element is.
        let mut indices = b.minimum(row, column)?;
        let mut packed = diagonals;
        if !self.is_single() {
            let starts = self.packed_starts(b, diagonals, offsets, size)?;
            indices = b.add(starts, indices)?;
            packed = flatten_matrices(b, diagonals)?;
        }
        if b.ty(packed).count() == Some(0) {
            // Nothing is inside, but the gather needs an element to read.
            packed = one_zero_per_row(b, packed)?;
        }

        let indices = b.select(is_inside, indices, 0)?;
        let gathered = b.gather(packed, indices, -1)?;
        b.select(is_inside, gathered, background)
    }

    /// The band of `x`, packed. A single diagonal needs no `padding`.
    pub fn read(&self, b: &mut Builder, x: Value, padding: Option<Value>) -> Result<Value> {
        let size = MatrixSize::of(b, x)?;
        let width = self.width(b, size)?;
        let flat = flatten_matrices(b, x)?;
        let steps = b.iota(width)?;
        let highest = b.int(self.highest);

        let Some(padding) = padding.filter(|_| !self.is_single()) else {
            let indices = size.flat_indices(b, highest, steps)?;
            return b.gather(flat, indices, -1);
        };

        let offsets = self.offset_column(b, highest)?;
        let leading = self.leading_padding(b, offsets, size)?;
        let lengths = size.diagonal_lengths(b, offsets)?;
        let steps = b.sub(steps, leading)?;

        let has_begun = b.greater_equal(steps, 0)?;
        let has_not_ended = b.less(steps, lengths)?;
        let is_inside = b.and(has_begun, has_not_ended)?;

        let indices = size.flat_indices(b, offsets, steps)?;
        let indices = b.select(is_inside, indices, 0)?;
        let gathered = b.gather(flat, indices, -1)?;
        b.select(is_inside, gathered, padding)
    }

    /// The offset for each row of the packed band, as a column.
    fn offset_column(&self, b: &mut Builder, highest: Value) -> Result<Value> {
        let end = b.int(self.lowest - 1);
        let step = b.int(-1);
        let offsets = b.apply(Code::Range, &[highest, end, step])?;
        b.expand_dims(offsets, 1)
    }

    /// The length of the longest diagonal, which is the one nearest to the main one.
    fn width(&self, b: &mut Builder, size: MatrixSize) -> Result<Value> {
        let nearest = b.int(0.clamp(self.lowest, self.highest));
        size.diagonal_lengths(b, nearest)
    }

    /// Where the diagonals at `offsets` start in the flattened `packed`.
    fn packed_starts(
        &self,
        b: &mut Builder,
        packed: Value,
        offsets: Value,
        size: MatrixSize,
    ) -> Result<Value> {
        let rows = b.sub(self.highest, offsets)?;
        let width = b.dim(packed, -1)?;
        let row_starts = b.mul(rows, width)?;
        let leading = self.leading_padding(b, offsets, size)?;
        b.add(row_starts, leading)
    }

    /// How much padding comes before each of the diagonals at `offsets`.
    fn leading_padding(&self, b: &mut Builder, offsets: Value, size: MatrixSize) -> Result<Value> {
        use Alignment::{Left, Right};

        if self.is_single() {
            return Ok(b.int(0));
        }
        let is_right_aligned = match (self.above, self.below) {
            (Left, Left) => return Ok(b.int(0)),
            (Right, Left) => b.greater(offsets, 0)?,
            (Left, Right) => b.less(offsets, 0)?,
            (Right, Right) => b.not_equal(offsets, 0)?,
        };

        let width = self.width(b, size)?;
        let lengths = size.diagonal_lengths(b, offsets)?;
        let padding = b.sub(width, lengths)?;
        b.select(is_right_aligned, padding, 0)
    }
}

/// The last two extents of a tensor, as int32 scalars.
#[derive(Clone, Copy)]
pub struct MatrixSize {
    pub rows: Value,
    pub columns: Value,
}

/// Of one element of a matrix, or of many.
pub struct Position {
    pub row: Value,
    pub column: Value,
}

impl MatrixSize {
    pub fn of(b: &mut Builder, x: Value) -> Result<MatrixSize> {
        let rows = b.dim(x, -2)?;
        let columns = b.dim(x, -1)?;
        Ok(MatrixSize { rows, columns })
    }

    /// The position of every element, in shapes that broadcast to the matrix.
    pub fn positions(self, b: &mut Builder) -> Result<Position> {
        let row = b.iota(self.rows)?;
        let row = b.expand_dims(row, 1)?;
        let column = b.iota(self.columns)?;
        Ok(Position { row, column })
    }

    fn diagonal_lengths(self, b: &mut Builder, offsets: Value) -> Result<Value> {
        let start = diagonal_starts(b, offsets)?;
        let rows_left = b.sub(self.rows, start.row)?;
        let columns_left = b.sub(self.columns, start.column)?;
        b.minimum(rows_left, columns_left)
    }

    /// The indices, in the flattened matrix, that lie `steps` along the diagonals at `offsets`.
    fn flat_indices(self, b: &mut Builder, offsets: Value, steps: Value) -> Result<Value> {
        let start = diagonal_starts(b, offsets)?;
        let row_start = b.mul(start.row, self.columns)?;
        let stride = b.add(self.columns, 1)?;
        let first = b.add(row_start, start.column)?;
        let distance = b.mul(steps, stride)?;
        b.add(first, distance)
    }
}

fn diagonal_starts(b: &mut Builder, offsets: Value) -> Result<Position> {
    let column = b.maximum(offsets, 0)?;
    let row = b.sub(column, offsets)?;
    Ok(Position { row, column })
}

/// Merges the last two axes.
fn flatten_matrices(b: &mut Builder, x: Value) -> Result<Value> {
    let size = MatrixSize::of(b, x)?;
    let area = b.mul(size.rows, size.columns)?;
    let batch_shape = b.shape_part(x, 0, Some(-2))?;
    let last_axis = b.vector(&[area])?;
    let shape = b.concat(&[batch_shape, last_axis], 0)?;
    b.reshape(x, shape)
}

/// Zeros like `x`, but with a last axis of length one.
fn one_zero_per_row(b: &mut Builder, x: Value) -> Result<Value> {
    let batch_shape = b.shape_part(x, 0, Some(-1))?;
    let last_axis = b.ints(&[1]);
    let shape = b.concat(&[batch_shape, last_axis], 0)?;
    let zero = b.zero_like(x);
    b.apply(Code::Fill, &[shape, zero])
}

//! Ops on the diagonals of matrices.
//!
//! TFLite has only the main diagonal. The others are gathered at indices that fold wherever the matrix size is known.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("MatrixDiag", Code::MatrixDiag),
        one("MatrixDiagV2 MatrixDiagV3", matrix_diag),
        direct("MatrixSetDiag", Code::MatrixSetDiag),
        one("MatrixSetDiagV2 MatrixSetDiagV3", matrix_set_diag),
        one("MatrixDiagPart", |b, n| {
            Band::MAIN.read(b, n.input()?, None)
        }),
        one("MatrixDiagPartV2 MatrixDiagPartV3", |b, n| {
            let [x, k, padding] = n.inputs()?;
            Band::of(b, n, k)?.read(b, x, Some(padding))
        }),
        one("MatrixBandPart", band_part),
        one("Diag", diag),
        one("DiagPart", diag_part),
    ]
}

/// A run of diagonals. Each is numbered by column minus row, and they are packed from the highest down.
struct Band {
    lowest: i64,
    highest: i64,
    /// Whether the short diagonals above, and those below, the main one are padded at their start.
    right_aligned: [bool; 2],
}

impl Band {
    const MAIN: Band = Band {
        lowest: 0,
        highest: 0,
        right_aligned: [false; 2],
    };

    fn of(b: &Builder, n: &Node, k: Value) -> Result<Band> {
        let (lowest, highest) = match b.known_ints(k, "the choice of diagonals")?[..] {
            [only] => (only, only),
            [lowest, highest] if lowest <= highest => (lowest, highest),
            ref other => bail!("{other:?} is not a range of diagonals"),
        };
        ensure!(
            b.dtype(k) == DType::I32,
            "the diagonals must be numbered in int32"
        );
        let right_aligned = match n
            .text_or(
                "align",
                if n.op().ends_with("V3") {
                    "RIGHT_LEFT"
                } else {
                    "LEFT_LEFT"
                },
            )?
            .as_str()
        {
            "LEFT_LEFT" => [false, false],
            "LEFT_RIGHT" => [false, true],
            "RIGHT_LEFT" => [true, false],
            "RIGHT_RIGHT" => [true, true],
            other => bail!("'{other}' is not an alignment"),
        };
        Ok(Band {
            lowest,
            highest,
            right_aligned,
        })
    }

    fn is_single(&self) -> bool {
        self.lowest == self.highest
    }

    fn is_main(&self) -> bool {
        self.is_single() && self.lowest == 0
    }

    /// The length of the band's longest diagonal, which is the one nearest to the main one.
    fn width(&self, b: &mut Builder, size: [Value; 2]) -> Result<Value> {
        let nearest = b.int(0.clamp(self.lowest, self.highest));
        length(b, nearest, size)
    }

    /// How much padding comes before each of the diagonals `numbers`.
    fn lead(&self, b: &mut Builder, numbers: Value, size: [Value; 2]) -> Result<Value> {
        let padded = match self.right_aligned {
            _ if self.is_single() => return Ok(b.int(0)),
            [false, false] => return Ok(b.int(0)),
            [true, false] => b.greater(numbers, 0)?,
            [false, true] => b.less(numbers, 0)?,
            [true, true] => b.not_equal(numbers, 0)?,
        };
        let (width, own) = (self.width(b, size)?, length(b, numbers, size)?);
        let lack = b.sub(width, own)?;
        b.select(padded, lack, 0)
    }

    /// Matrices that hold `diagonals` in the band, and `background` elsewhere.
    fn write(
        &self,
        b: &mut Builder,
        diagonals: Value,
        background: Value,
        size: [Value; 2],
    ) -> Result<Value> {
        let [row, column] = coordinates(b, size)?;
        let numbers = b.sub(column, row)?;
        let (from_lowest, to_highest) = (
            b.greater_equal(numbers, self.lowest)?,
            b.less_equal(numbers, self.highest)?,
        );
        let inside = b.and(from_lowest, to_highest)?;
        let (mut source, mut packed) = (b.minimum(row, column)?, diagonals);
        if !self.is_single() {
            let (line, width) = (b.sub(self.highest, numbers)?, b.dim(diagonals, -1)?);
            let (start, lead) = (b.mul(line, width)?, self.lead(b, numbers, size)?);
            let first = b.add(start, lead)?;
            (source, packed) = (b.add(first, source)?, flatten_matrices(b, diagonals)?);
        }
        if b.ty(packed).count() == Some(0) {
            // Nothing is inside, but the gather needs an element to read.
            let (batch, one) = (b.shape_part(packed, 0, Some(-1))?, b.ints(&[1]));
            let (shape, zero) = (b.concat(&[batch, one], 0)?, b.zero_like(packed));
            packed = b.apply(Code::Fill, &[shape, zero])?;
        }
        let source = b.select(inside, source, 0)?;
        let spread = b.gather(packed, source, -1)?;
        b.select(inside, spread, background)
    }

    /// The band's diagonals, packed. A single one needs no `padding`.
    fn read(&self, b: &mut Builder, x: Value, padding: Option<Value>) -> Result<Value> {
        let size = matrix_size(b, x)?;
        let (width, flat) = (self.width(b, size)?, flatten_matrices(b, x)?);
        let (steps, highest) = (b.iota(width)?, b.int(self.highest));
        let Some(padding) = padding.filter(|_| !self.is_single()) else {
            let source = flat_index(b, highest, steps, size)?;
            return b.gather(flat, source, -1);
        };
        let bounds = [highest, b.int(self.lowest - 1), b.int(-1)];
        let numbers = b.apply(Code::Range, &bounds)?;
        let numbers = b.expand_dims(numbers, 1)?;
        let (lead, own) = (self.lead(b, numbers, size)?, length(b, numbers, size)?);
        let steps = b.sub(steps, lead)?;
        let (begun, unfinished) = (b.greater_equal(steps, 0)?, b.less(steps, own)?);
        let (inside, source) = (
            b.and(begun, unfinished)?,
            flat_index(b, numbers, steps, size)?,
        );
        let source = b.select(inside, source, 0)?;
        let packed = b.gather(flat, source, -1)?;
        b.select(inside, packed, padding)
    }
}

fn matrix_size(b: &mut Builder, x: Value) -> Result<[Value; 2]> {
    Ok([b.dim(x, -2)?, b.dim(x, -1)?])
}

/// The row and the column of each element of a matrix, in shapes that broadcast to it.
fn coordinates(b: &mut Builder, [rows, columns]: [Value; 2]) -> Result<[Value; 2]> {
    let row = b.iota(rows)?;
    Ok([b.expand_dims(row, 1)?, b.iota(columns)?])
}

/// The row and the column at which each of the diagonals `numbers` starts.
fn origin(b: &mut Builder, numbers: Value) -> Result<[Value; 2]> {
    let column = b.maximum(numbers, 0)?;
    Ok([b.sub(column, numbers)?, column])
}

fn length(b: &mut Builder, numbers: Value, [rows, columns]: [Value; 2]) -> Result<Value> {
    let [row, column] = origin(b, numbers)?;
    let (down, across) = (b.sub(rows, row)?, b.sub(columns, column)?);
    b.minimum(down, across)
}

/// Where in a flattened matrix the diagonals `numbers` are after `steps`.
fn flat_index(
    b: &mut Builder,
    numbers: Value,
    steps: Value,
    [_, columns]: [Value; 2],
) -> Result<Value> {
    let [row, column] = origin(b, numbers)?;
    let (row_start, stride) = (b.mul(row, columns)?, b.add(columns, 1)?);
    let (start, distance) = (b.add(row_start, column)?, b.mul(steps, stride)?);
    b.add(start, distance)
}

/// Merges the last two axes.
fn flatten_matrices(b: &mut Builder, x: Value) -> Result<Value> {
    let size = matrix_size(b, x)?;
    let area = b.product(&size)?;
    let parts = [b.shape_part(x, 0, Some(-2))?, b.vector(&[area])?];
    let shape = b.concat(&parts, 0)?;
    b.reshape(x, shape)
}

fn matrix_diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let [diagonals, k, rows, columns, padding] = n.inputs()?;
    let (band, width) = (Band::of(b, n, k)?, b.dim(diagonals, -1)?);
    let given = [
        b.known_int(rows, "the number of rows")?,
        b.known_int(columns, "the number of columns")?,
    ];
    let is_tight = |size: &i64| *size == -1 || Some(*size) == b.fact(width).int();
    if band.is_main() && given.iter().all(is_tight) && b.uniform_value(padding) == Some(0.0) {
        return b.apply(Code::MatrixDiag, &[diagonals]);
    }
    let least = [
        b.add(width, -band.highest.min(0))?,
        b.add(width, band.lowest.max(0))?,
    ];
    let size = match given {
        [-1, -1] => [b.maximum(least[0], least[1])?; 2],
        _ => [0, 1].map(|axis| {
            if given[axis] == -1 {
                least[axis]
            } else {
                b.int(given[axis])
            }
        }),
    };
    band.write(b, diagonals, padding, size)
}

fn matrix_set_diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, diagonals, k] = n.inputs()?;
    let (band, size) = (Band::of(b, n, k)?, matrix_size(b, x)?);
    if band.is_main() {
        b.apply(Code::MatrixSetDiag, &[x, diagonals])
    } else {
        band.write(b, diagonals, x, size)
    }
}

fn band_part(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, below, above] = n.inputs()?;
    let size = matrix_size(b, x)?;
    let [row, column] = coordinates(b, size)?;
    let [row, column] = [
        b.cast(row, b.dtype(below))?,
        b.cast(column, b.dtype(below))?,
    ];
    let mut kept = None;
    for (most, from, to) in [(below, row, column), (above, column, row)] {
        if let Some(near) = is_within(b, from, to, most)? {
            kept = Some(kept.map_or(Ok(near), |kept| b.and(kept, near))?);
        }
    }
    let zero = b.zero_like(x);
    kept.map_or(Ok(x), |kept| b.select(kept, x, zero))
}

/// Whether `from - to <= most`, where a negative `most` sets no bound. `None` if that is known to hold everywhere.
fn is_within(b: &mut Builder, from: Value, to: Value, most: Value) -> Result<Option<Value>> {
    let most = match b.fact(most).int() {
        Some(..0) => return Ok(None),
        Some(_) => most,
        None => {
            let is_open = b.less(most, 0)?;
            b.select(is_open, i64::from(i32::MAX), most)?
        }
    };
    let nearest = b.sub(from, most)?;
    b.less_equal(nearest, to).map(Some)
}

fn diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let (flat, half) = (b.flatten(x)?, b.shape(x)?);
    let (matrix, shape) = (
        b.apply(Code::MatrixDiag, &[flat])?,
        b.concat(&[half, half], 0)?,
    );
    b.reshape(matrix, shape)
}

fn diag_part(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let extents = b.dim_values(x)?;
    let half = &extents[..extents.len() / 2];
    let side = b.product(half)?;
    let matrix = b.reshape_by(x, &[side, side])?;
    let diagonal = Band::MAIN.read(b, matrix, None)?;
    b.reshape_by(diagonal, half)
}

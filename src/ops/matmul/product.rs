//! The float32 matrix product that dense layers and convolutions are evaluated with.
//!
//! The left matrix is cut into bands of rows. The bands run in parallel, each as one single-threaded call of `gemm`.

use crate::error::unsupported;
use crate::ops::Site;
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rayon::prelude::*;
use std::borrow::Cow;
use std::ops::Range;

/// Rows per task. It does not depend on the number of cores, so neither does the rounding.
const BAND: usize = 256;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// The row-major matrix at the start of `values`.
    pub fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Matrix {
            values: &values[..rows * columns],
            rows,
            columns,
            row_stride: columns,
            column_stride: 1,
        }
    }

    pub fn transposed(self) -> Self {
        Matrix {
            values: self.values,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    /// The part in these rows and columns.
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = rows.start * self.row_stride + columns.start * self.column_stride;
        Matrix {
            values: self.values.get(start..).unwrap_or_default(),
            rows: rows.len(),
            columns: columns.len(),
            ..self
        }
    }

    /// The product, in row-major order.
    pub fn times(self, other: Matrix) -> Vec<f32> {
        let mut product = vec![0.0; self.rows * other.columns];
        multiply(self, other, &mut product, other.columns);
        product
    }

    /// Up to `BAND` rows, from row `first` on.
    fn band(self, first: usize) -> Self {
        Matrix {
            values: &self.values[first * self.row_stride..],
            rows: BAND.min(self.rows - first),
            ..self
        }
    }
}

/// The values of a tensor, which can be evaluated only if it is float32.
pub fn floats(tensor: &Tensor) -> Result<Cow<'_, [f32]>> {
    if tensor.dtype() != DType::F32 {
        unsupported!("it cannot be evaluated for {}", tensor.dtype());
    }
    Ok(tensor.values())
}

/// What a layer's result starts from: its bias, or zeros, for every position.
pub fn repeated_bias(s: &Site, operand: usize) -> Result<Vec<f32>> {
    let len = s.output_shape()?.iter().product();
    if !s.has(operand) || len == 0 {
        return Ok(vec![0.0; len]);
    }
    let bias = s.tensor(operand).values::<f32>();
    Ok(bias.repeat(len / bias.len()))
}

/// Adds the product to `out`, whose rows start `stride` apart.
pub fn multiply(x: Matrix, y: Matrix, out: &mut [f32], stride: usize) {
    add_product(1.0, x, y, out, stride);
}

/// The same with the product times `factor`.
pub fn add_product(factor: f32, x: Matrix, y: Matrix, out: &mut [f32], stride: usize) {
    if x.rows == 0 || x.columns == 0 || y.columns == 0 {
        return;
    }
    assert!(x.columns == y.rows && y.columns <= stride);

    let out = &mut out[..(x.rows - 1) * stride + y.columns];
    let bands = out.par_chunks_mut(BAND * stride);
    bands.enumerate().for_each(|(index, out)| {
        let x = x.band(index * BAND);
        // SAFETY: a `Matrix` holds every element that its extents and strides reach, and `out` was cut to hold
        // `x.rows` rows that do not overlap.
        unsafe {
            gemm::gemm(
                x.rows,
                y.columns,
                x.columns,
                out.as_mut_ptr(),
                1, // the column stride of `out`
                stride as isize,
                true, // read `out`, to add to it
                x.values.as_ptr(),
                x.column_stride as isize,
                x.row_stride as isize,
                y.values.as_ptr(),
                y.column_stride as isize,
                y.row_stride as isize,
                1.0, // the factor of `out`
                factor,
                false, // conjugate `out`
                false, // conjugate `x`
                false, // conjugate `y`
                gemm::Parallelism::None,
            );
        }
    });
}

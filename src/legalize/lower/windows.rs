//! Sliding windows as gathers, for ops that no convolution or pooling kernel covers.

use super::layout::Border;
use super::prelude::*;
use crate::schema::Padding;

/// How a window moves over `N` spatial axes.
#[derive(Clone, Copy)]
pub struct Sliding<const N: usize> {
    pub strides: [i64; N],
    pub dilations: [i64; N],
    pub border: Border<N>,
}

/// A window's course along one axis, in int32 scalars.
pub struct Course {
    pub stops: Value,
    /// The padding before and after the image.
    pub margins: [Value; 2],
    pub padded: Value,
}

impl<const N: usize> Sliding<N> {
    pub fn course(self, b: &mut Builder, axis: usize, extent: Value, size: i64) -> Result<Course> {
        let (stride, reach) = (
            self.strides[axis],
            (size - 1)
                .saturating_mul(self.dilations[axis])
                .saturating_add(1),
        );
        ensure!(
            size > 0 && reach <= i32::MAX.into(),
            "a window must span from 1 to 2^31 - 1 pixels"
        );
        ensure!(
            (1..=i32::MAX.into()).contains(&stride),
            "a stride must be from 1 to 2^31 - 1"
        );
        let margins = match self.border {
            Border::Explicit(amounts) => amounts[axis].map(|amount| b.int(amount)),
            Border::Implied(Padding::Valid) => [b.int(0); 2],
            Border::Implied(Padding::Same) => {
                let last = b.sub(extent, 1)?;
                let beyond_last_stop = b.floor_mod(last, stride)?;
                let missing = b.sub(reach - 1, beyond_last_stop)?;
                let total = b.maximum(missing, 0)?;
                let before = b.floor_div(total, 2)?;
                [before, b.sub(total, before)?]
            }
        };
        let growth = b.add(margins[0], margins[1])?;
        let padded = b.add(extent, growth)?;
        let room = b.add(padded, stride - reach)?;
        let stops = b.floor_div(room, stride)?;
        Ok(Course {
            stops: b.maximum(stops, 0)?,
            margins,
            padded,
        })
    }
}

/// Every window of an image that has its channels last.
pub struct Windows {
    extents: Vec<Value>,
    courses: Vec<Course>,
    /// By window and tap: the number of a pixel in the padded image.
    places: Value,
}

impl Windows {
    /// `extents` are those of the image, with its batch and channels.
    pub fn new<const N: usize>(
        b: &mut Builder,
        extents: &[Value],
        size: [i64; N],
        by: Sliding<N>,
    ) -> Result<Self> {
        ensure!(extents.len() == N + 2, "the image must have {} axes", N + 2);
        let (mut starts, mut offsets, mut courses) = (b.ints(&[0]), b.ints(&[0]), Vec::new());
        for axis in 0..N {
            let (course, taps) = (
                by.course(b, axis, extents[axis + 1], size[axis])?,
                b.int(size[axis]),
            );
            starts = with_axis(b, starts, course.padded, course.stops, by.strides[axis])?;
            offsets = with_axis(b, offsets, course.padded, taps, by.dilations[axis])?;
            courses.push(course);
        }
        let starts = b.expand_dims(starts, 1)?;
        Ok(Windows {
            extents: extents.to_vec(),
            courses,
            places: b.add(starts, offsets)?,
        })
    }

    pub fn over<const N: usize>(
        b: &mut Builder,
        x: Value,
        size: [i64; N],
        by: Sliding<N>,
    ) -> Result<Self> {
        let extents = b.dim_values(x)?;
        Windows::new(b, &extents, size, by)
    }

    fn padded_extents(&self) -> Vec<Value> {
        self.courses.iter().map(|course| course.padded).collect()
    }

    /// The pixels of `x` by batch, window, tap and channel.
    pub fn read(&self, b: &mut Builder, x: Value, filler: f64) -> Result<Value> {
        let margins: Vec<_> = self.courses.iter().map(|course| course.margins).collect();
        let (padded, area) = (
            pad_spatial(b, x, &margins, filler)?,
            b.product(&self.padded_extents())?,
        );
        let extents = [b.dim(x, 0)?, area, b.dim(x, -1)?];
        let pixels = b.reshape_by(padded, &extents)?;
        b.gather(pixels, self.places, 1)
    }

    /// By window and tap, with axes of one for the batch and channels: one within the image, and zero in its padding.
    pub fn coverage(&self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let (one, spatial) = (b.int(1), &self.extents[1..=self.courses.len()]);
        let operands = [
            b.vector(&[&[one], spatial, &[one]].concat())?,
            b.scalar(dtype, 1.0),
        ];
        let ones = b.apply(Code::Fill, &operands)?;
        self.read(b, ones, 0.0)
    }

    /// The transpose of `read`: an image in which each pixel is the sum of the taps on it.
    pub fn accumulate(&self, b: &mut Builder, taps: Value) -> Result<Value> {
        let (batch, channels, padded) = (
            self.extents[0],
            self.extents[self.courses.len() + 1],
            self.padded_extents(),
        );
        let (taps, places) = (b.transpose(taps, &[1, 2, 0, 3])?, b.flatten(self.places)?);
        let (count, area) = (b.dim(places, 0)?, b.product(&padded)?);
        let taps = b.reshape_by(taps, &[count, batch, channels])?;
        let sums = b.apply(Code::UnsortedSegmentSum, &[taps, places, area])?;
        let sums = b.transpose(sums, &[1, 0, 2])?;
        let image = b.reshape_by(sums, &[&[batch], &padded[..], &[channels]].concat())?;
        let before: Vec<_> = self
            .courses
            .iter()
            .map(|course| course.margins[0])
            .collect();
        crop_spatial(b, image, &before, &self.extents)
    }

    /// Arranges results that are ordered by batch and window as an image.
    pub fn image(&self, b: &mut Builder, results: Value, channels: Value) -> Result<Value> {
        let stops = self.courses.iter().map(|course| course.stops);
        b.reshape_by(
            results,
            &[self.extents[0]]
                .into_iter()
                .chain(stops)
                .chain([channels])
                .collect::<Vec<_>>(),
        )
    }

    /// Shapes an image with a pixel per window so that it broadcasts over the taps.
    pub fn per_window(&self, b: &mut Builder, y: Value) -> Result<Value> {
        let extents = [
            self.extents[0],
            b.dim(self.places, 0)?,
            b.int(1),
            b.dim(y, -1)?,
        ];
        b.reshape_by(y, &extents)
    }
}

/// Extends row-major `places` by an axis of `extent` pixels, along which `count` are taken, `step` apart.
fn with_axis(
    b: &mut Builder,
    places: Value,
    extent: Value,
    count: Value,
    step: i64,
) -> Result<Value> {
    let (rows, numbers) = (b.mul(places, extent)?, b.iota(count)?);
    let (rows, columns) = (b.expand_dims(rows, 1)?, b.mul(numbers, step)?);
    let grid = b.add(rows, columns)?;
    b.flatten(grid)
}

/// Pads the axes that follow the batch.
pub fn pad_spatial(
    b: &mut Builder,
    x: Value,
    margins: &[[Value; 2]],
    filler: f64,
) -> Result<Value> {
    if margins
        .as_flattened()
        .iter()
        .all(|&margin| b.fact(margin).int() == Some(0))
    {
        return Ok(x);
    }
    let mut amounts = vec![[b.int(0); 2]; b.rank(x)?];
    amounts[1..=margins.len()].copy_from_slice(margins);
    let (amounts, filler) = (b.vector(amounts.as_flattened())?, b.scalar_like(x, filler));
    let amounts = b.reshape_to(amounts, &[-1, 2])?;
    b.apply(Code::Padv2, &[x, amounts, filler])
}

/// The image of `extents` that starts `before` pixels into each spatial axis.
pub fn crop_spatial(
    b: &mut Builder,
    x: Value,
    before: &[Value],
    extents: &[Value],
) -> Result<Value> {
    let zero = b.int(0);
    let operands = [
        x,
        b.vector(&[&[zero], before, &[zero]].concat())?,
        b.vector(extents)?,
    ];
    b.apply(Code::Slice, &operands)
}

/// The spatial extents of a filter in TensorFlow's order.
pub fn filter_size<const N: usize>(b: &Builder, filter: Value) -> Result<[i64; N]> {
    let (dims, mut size) = (b.dims(filter)?, [0; N]);
    ensure!(dims.len() > N, "the filter has too few axes");
    for (size, dim) in size.iter_mut().zip(dims) {
        *size = b.known(dim, "the filter's size")?;
    }
    Ok(size)
}

/// The entries of a shape operand of length `len`, as int32 scalars.
pub fn extents_in(b: &mut Builder, shape: Value, len: usize) -> Result<Vec<Value>> {
    ensure!(
        b.ty(shape).count().is_none_or(|count| count == len),
        "a shape or size must have {len} entries"
    );
    let shape = b.narrow_indices(shape)?;
    (0..len as i64).map(|axis| b.element(shape, axis)).collect()
}

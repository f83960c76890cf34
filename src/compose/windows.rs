//! Sliding windows as gathers, for ops that no convolution or pooling kernel covers.
//!
//! The image is padded, and its spatial axes are flattened into one list of pixels. A *tap* is one place in the window. The
//! index of the pixel under a tap is the index at which the window starts plus the tap's offset, so one table, with a row
//! per window and a column per tap, describes them all. GATHER with that table reads every window at once, and
//! UNSORTED_SEGMENT_SUM with it adds them back into an image. The table is computed by ops, which fold when the sizes are known.

use super::prelude::*;
use crate::schema::Padding;

/// Where the taps are in what `Windows::read` gives.
pub const TAP_AXIS: i64 = 2;

/// How a window moves over `N` spatial axes.
#[derive(Clone, Copy)]
pub struct Sliding<const N: usize> {
    pub strides: [i64; N],
    pub dilations: [i64; N],
    pub border: Border<N>,
}

/// How an image is padded.
#[derive(Clone, Copy)]
pub enum Border<const N: usize> {
    /// SAME or VALID, which TFLite's ops have too.
    Implied(Padding),
    /// Before and after each spatial axis.
    Explicit([[i64; 2]; N]),
}

impl<const N: usize> Border<N> {
    /// Pads a channels-last image with `filler` where TFLite's window cannot, and gives the padding left to the op.
    pub fn apply(self, b: &mut Builder, x: Value, filler: f64) -> Result<(Value, Padding)> {
        let spatial = match self {
            Border::Implied(padding) => return Ok((x, padding)),
            Border::Explicit(spatial) => spatial,
        };

        let mut amounts = vec![[0, 0]; N + 2];
        amounts[1..=N].copy_from_slice(&spatial);
        let amounts = b.indices(&[N + 2, 2], amounts.as_flattened());
        let filler = b.scalar_like(x, filler);
        let padded = b.apply(Code::Padv2, &[x, amounts, filler])?;
        Ok((padded, Padding::Valid))
    }
}

/// A [`Sliding`] whose number of axes is known only when the model is read.
#[derive(Clone)]
pub struct AnySliding {
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding: Padding,
    /// Before and after each axis, in place of `padding`. None is negative.
    pub margins: Option<Vec<[i64; 2]>>,
}

impl AnySliding {
    /// One step at a time.
    pub fn dense(rank: usize, padding: Padding) -> AnySliding {
        AnySliding {
            strides: vec![1; rank],
            dilations: vec![1; rank],
            padding,
            margins: None,
        }
    }

    pub fn rank(&self) -> usize {
        self.strides.len()
    }

    /// With axes of size one in front of too few.
    pub fn widened<const N: usize>(&self) -> Result<Sliding<N>> {
        let mut steps = self.strides.iter().chain(&self.dilations);
        ensure!(
            steps.all(|step| (1..=i32::MAX.into()).contains(step)),
            "strides and dilations must be from 1 to 2^31 - 1"
        );
        Ok(Sliding {
            strides: padded_in_front(&self.strides, 1)?,
            dilations: padded_in_front(&self.dilations, 1)?,
            border: match &self.margins {
                Some(margins) => Border::Explicit(padded_in_front(margins, [0, 0])?),
                None => Border::Implied(self.padding),
            },
        })
    }

    /// Runs `kernel` on the image, which first gets axes of size one if it has fewer than `N` spatial ones.
    pub fn run<const N: usize>(
        &self,
        b: &mut Builder,
        mut x: Value,
        kernel: impl FnOnce(&mut Builder, Value, Sliding<N>) -> Result<Value>,
    ) -> Result<Value> {
        let sliding = self.widened()?;
        ensure!(
            b.rank(x)? == self.rank() + 2,
            "its input must have {} axes, but is {}",
            self.rank() + 2,
            b.ty(x)
        );
        let added_axes: Vec<_> = (1..=(N - self.rank()) as i64).collect();
        for _ in &added_axes {
            x = b.expand_dims(x, 1)?;
        }
        let y = kernel(b, x, sliding)?;
        b.squeeze(y, &added_axes)
    }
}

pub fn padded_in_front<T: Copy, const N: usize>(values: &[T], neutral: T) -> Result<[T; N]> {
    let Some(missing) = N.checked_sub(values.len()) else {
        unsupported!("TFLite's windows have at most {N} spatial axes");
    };
    let mut padded = [neutral; N];
    padded[missing..].copy_from_slice(values);
    Ok(padded)
}

/// The windows along one axis, in int32 scalars.
pub struct AxisGeometry {
    pub window_count: Value,
    /// Before and after the image.
    pub padding: [Value; 2],
    pub padded_extent: Value,
}

impl<const N: usize> Sliding<N> {
    pub fn undilated(strides: [i64; N], border: Border<N>) -> Self {
        Sliding {
            strides,
            dilations: [1; N],
            border,
        }
    }

    /// For a window of `size` taps along a spatial axis of `extent` pixels.
    pub fn geometry(
        self,
        b: &mut Builder,
        axis: usize,
        extent: Value,
        size: i64,
    ) -> Result<AxisGeometry> {
        let stride = self.strides[axis];
        let dilation = self.dilations[axis];
        let span = size
            .saturating_sub(1)
            .saturating_mul(dilation)
            .saturating_add(1);
        ensure!(
            size > 0 && span <= i32::MAX.into(),
            "a window must span from 1 to 2^31 - 1 pixels"
        );
        ensure!(
            (1..=i32::MAX.into()).contains(&stride),
            "a stride must be from 1 to 2^31 - 1"
        );

        let [before, after] = match self.border {
            Border::Explicit(amounts) => amounts[axis].map(|amount| b.int(amount)),
            Border::Implied(Padding::Valid) => [b.int(0); 2],
            Border::Implied(Padding::Same) => same_padding(b, extent, span, stride)?,
        };
        let growth = b.add(before, after)?;
        let padded_extent = b.add(extent, growth)?;

        let room = b.add(padded_extent, stride - span)?;
        let window_count = b.floor_div(room, stride)?;
        Ok(AxisGeometry {
            window_count: b.maximum(window_count, 0)?,
            padding: [before, after],
            padded_extent,
        })
    }
}

/// Just enough for the last window that starts in the image. An odd pixel goes after it.
fn same_padding(b: &mut Builder, extent: Value, span: i64, stride: i64) -> Result<[Value; 2]> {
    let last_pixel = b.sub(extent, 1)?;
    let beyond_last_start = b.floor_mod(last_pixel, stride)?;
    let missing = b.sub(span - 1, beyond_last_start)?;
    let total = b.maximum(missing, 0)?;

    let before = b.floor_div(total, 2)?;
    let after = b.sub(total, before)?;
    Ok([before, after])
}

/// Every window of an image that has its channels last.
pub struct Windows {
    /// Those of the unpadded image, with its batch and channels.
    extents: Vec<Value>,
    axes: Vec<AxisGeometry>,
    /// By window and tap: the index of a pixel in the padded image.
    pixel_indices: Value,
}

impl Windows {
    /// `extents` are those of the image, with its batch and channels.
    pub fn new<const N: usize>(
        b: &mut Builder,
        extents: &[Value],
        size: [i64; N],
        sliding: Sliding<N>,
    ) -> Result<Self> {
        ensure!(extents.len() == N + 2, "the image must have {} axes", N + 2);

        let mut starts = b.ints(&[0]);
        let mut offsets = b.ints(&[0]);
        let mut axes = Vec::new();
        for axis in 0..N {
            let geometry = sliding.geometry(b, axis, extents[axis + 1], size[axis])?;
            let extent = geometry.padded_extent;
            let tap_count = b.int(size[axis]);
            starts = with_axis(
                b,
                starts,
                extent,
                geometry.window_count,
                sliding.strides[axis],
            )?;
            offsets = with_axis(b, offsets, extent, tap_count, sliding.dilations[axis])?;
            axes.push(geometry);
        }

        let starts = b.expand_dims(starts, 1)?;
        Ok(Windows {
            extents: extents.to_vec(),
            axes,
            pixel_indices: b.add(starts, offsets)?,
        })
    }

    pub fn over<const N: usize>(
        b: &mut Builder,
        x: Value,
        size: [i64; N],
        sliding: Sliding<N>,
    ) -> Result<Self> {
        let extents = b.dim_values(x)?;
        Windows::new(b, &extents, size, sliding)
    }

    fn batch(&self) -> Value {
        self.extents[0]
    }

    fn spatial_extents(&self) -> &[Value] {
        &self.extents[1..=self.axes.len()]
    }

    fn channels(&self) -> Value {
        self.extents[self.axes.len() + 1]
    }

    fn padded_extents(&self) -> Vec<Value> {
        self.axes.iter().map(|axis| axis.padded_extent).collect()
    }

    /// The pixels of `x` by batch, window, tap and channel.
    pub fn read(&self, b: &mut Builder, x: Value, filler: f64) -> Result<Value> {
        let padding: Vec<_> = self.axes.iter().map(|axis| axis.padding).collect();
        let padded = pad_spatial(b, x, &padding, filler)?;

        let area = b.product(&self.padded_extents())?;
        let batch = b.dim(x, 0)?;
        let channels = b.dim(x, -1)?;
        let pixels = b.reshape_by(padded, &[batch, area, channels])?;
        b.gather(pixels, self.pixel_indices, 1)
    }

    /// By window and tap, with axes of one for the batch and channels: one within the image, and zero in its padding.
    pub fn coverage(&self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let single = b.int(1);
        let shape = b.vector(&image_dims(single, self.spatial_extents(), single))?;
        let one = b.scalar(dtype, 1.0);
        let ones = b.apply(Code::Fill, &[shape, one])?;
        self.read(b, ones, 0.0)
    }

    /// The transpose of `read`: an image in which each pixel is the sum of the taps on it.
    pub fn accumulate(&self, b: &mut Builder, taps: Value) -> Result<Value> {
        let padded_extents = self.padded_extents();

        // Segments run along the first axis, so the windows and taps go before the batch.
        let taps = b.transpose(taps, &[1, 2, 0, 3])?;
        let segments = b.flatten(self.pixel_indices)?;
        let count = b.dim(segments, 0)?;
        let area = b.product(&padded_extents)?;
        let taps = b.reshape_by(taps, &[count, self.batch(), self.channels()])?;
        let sums = b.apply(Code::UnsortedSegmentSum, &[taps, segments, area])?;

        let sums = b.transpose(sums, &[1, 0, 2])?;
        let extents = image_dims(self.batch(), &padded_extents, self.channels());
        let padded = b.reshape_by(sums, &extents)?;
        let before: Vec<_> = self.axes.iter().map(|axis| axis.padding[0]).collect();
        crop_spatial(b, padded, &before, &self.extents)
    }

    /// Arranges results that are ordered by batch and window as an image.
    pub fn image(&self, b: &mut Builder, results: Value, channels: Value) -> Result<Value> {
        let counts: Vec<_> = self.axes.iter().map(|axis| axis.window_count).collect();
        b.reshape_by(results, &image_dims(self.batch(), &counts, channels))
    }

    /// Shapes an image with a pixel per window so that it broadcasts over the taps.
    pub fn per_window(&self, b: &mut Builder, y: Value) -> Result<Value> {
        let window_count = b.dim(self.pixel_indices, 0)?;
        let tap_count = b.int(1);
        let channels = b.dim(y, -1)?;
        b.reshape_by(y, &[self.batch(), window_count, tap_count, channels])
    }
}

/// Extends row-major `indices` by an axis of `extent` pixels, along which `count` are taken, `step` apart.
fn with_axis(
    b: &mut Builder,
    indices: Value,
    extent: Value,
    count: Value,
    step: i64,
) -> Result<Value> {
    let rows = b.mul(indices, extent)?;
    let numbers = b.iota(count)?;
    let rows = b.expand_dims(rows, 1)?;
    let columns = b.mul(numbers, step)?;
    let grid = b.add(rows, columns)?;
    b.flatten(grid)
}

/// A list with an entry for each axis of an image that has its channels last.
pub fn image_dims<T: Copy>(batch: T, spatial: &[T], channels: T) -> Vec<T> {
    [&[batch], spatial, &[channels]].concat()
}

/// Pads the axes that follow the batch.
pub fn pad_spatial(
    b: &mut Builder,
    x: Value,
    padding: &[[Value; 2]],
    filler: f64,
) -> Result<Value> {
    let is_zero = |&amount: &Value| b.fact(amount).int() == Some(0);
    if padding.as_flattened().iter().all(is_zero) {
        return Ok(x);
    }

    let mut amounts = vec![[b.int(0); 2]; b.rank(x)?];
    amounts[1..=padding.len()].copy_from_slice(padding);
    let amounts = b.vector(amounts.as_flattened())?;
    let filler = b.scalar_like(x, filler);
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
    let begin = b.vector(&image_dims(zero, before, zero))?;
    let size = b.vector(extents)?;
    b.apply(Code::Slice, &[x, begin, size])
}

/// The spatial extents of a filter in TensorFlow's order.
pub fn filter_size<const N: usize>(b: &Builder, filter: Value) -> Result<[i64; N]> {
    let dims = b.dims(filter)?;
    ensure!(dims.len() > N, "the filter has too few axes");

    let mut size = [0; N];
    for (extent, dim) in size.iter_mut().zip(dims) {
        *extent = b.known(dim, "the filter's size")?;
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

/// An image with a pixel per window, whose channels are those of all the window's taps.
pub fn patches<const N: usize>(
    b: &mut Builder,
    x: Value,
    size: [i64; N],
    sliding: Sliding<N>,
) -> Result<Value> {
    let windows = Windows::over(b, x, size, sliding)?;
    let taps = windows.read(b, x, 0.0)?;
    let tap_count = b.dim(taps, TAP_AXIS)?;
    let channels = b.dim(x, -1)?;
    let depth = b.mul(tap_count, channels)?;
    windows.image(b, taps, depth)
}

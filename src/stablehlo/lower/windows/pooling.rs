//! The windows that TFLite's pooling kernels can reduce. A sum is an average times the number of its elements.

use super::{Span, padded};
use crate::compose::pooling::pool_in_any_rank;
use crate::compose::windows::AnySliding;
use crate::ir::Dim;
use crate::schema::Padding;
use crate::stablehlo::lower::body::Combiner;
use crate::stablehlo::prelude::*;

const MOST_SPATIAL_AXES: usize = 3;

pub(super) fn pooled(
    b: &mut Builder,
    mut x: Value,
    combiner: Combiner,
    spans: &[Span],
) -> Result<Option<Value>> {
    let is_plain = |span: &Span| span.dilation == 1 && b.fact(span.size).int().is_some();
    if !b.dtype(x).is_float()
        || !matches!(combiner, Combiner::Add | Combiner::Maximum)
        || !spans.iter().all(is_plain)
    {
        return Ok(None);
    }

    let axes = Axes::of(b, spans);
    if !(1..=MOST_SPATIAL_AXES).contains(&axes.spatial.len()) {
        return Ok(None);
    }

    let padding = kernel_padding(b, x, combiner, spans, &axes.spatial)?;
    if padding == Padding::Valid {
        let filler = b.scalar_like(x, combiner.neutral());
        x = padded(b, x, filler, spans)?;
    }

    let image = axes.to_image(b, x)?;
    let spans: Vec<_> = axes.spatial.iter().map(|&axis| spans[axis]).collect();
    let pooled = pool(b, image, combiner, &spans, padding)?;
    axes.restored(b, pooled).map(Some)
}

/// The kernels want an axis for the batch and one for the channels. Where no axis is left for that, they get a new one.
struct Axes {
    batch: Option<usize>,
    spatial: Vec<usize>,
    channels: Option<usize>,
}

impl Axes {
    fn of(b: &Builder, spans: &[Span]) -> Axes {
        let mut idle = (0..spans.len()).filter(|&axis| spans[axis].is_idle(b));
        let batch = idle.next();
        let channels = idle.next_back();
        let is_spatial = |&axis: &usize| ![batch, channels].contains(&Some(axis));
        Axes {
            batch,
            spatial: (0..spans.len()).filter(is_spatial).collect(),
            channels,
        }
    }

    fn order(&self) -> Vec<usize> {
        [
            self.batch.as_slice(),
            &self.spatial,
            self.channels.as_slice(),
        ]
        .concat()
    }

    fn added(&self) -> Vec<i64> {
        let mut added = Vec::new();
        if self.batch.is_none() {
            added.push(0);
        }
        if self.channels.is_none() {
            added.push(-1);
        }
        added
    }

    fn to_image(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let mut image = b.transpose(x, &self.order())?;
        for axis in self.added() {
            image = b.expand_dims(image, axis)?;
        }
        Ok(image)
    }

    fn restored(&self, b: &mut Builder, image: Value) -> Result<Value> {
        let squeezed = b.squeeze(image, &self.added())?;
        let order = self.order();
        let mut back: Vec<_> = (0..order.len()).collect();
        back.sort_by_key(|&place| order[place]);
        b.transpose(squeezed, &back)
    }
}

/// SAME if the kernel can do the padding that there is. For a sum that takes known extents, to count each window's elements.
fn kernel_padding(
    b: &Builder,
    x: Value,
    combiner: Combiner,
    spans: &[Span],
    spatial: &[usize],
) -> Result<Padding> {
    let dims = b.dims(x)?;
    let needs_extents = combiner == Combiner::Add;
    let suits_kernel = |&axis: &usize| {
        pads_as_same(b, &spans[axis], dims[axis])
            && (!needs_extents || dims[axis].value().is_some())
    };
    let is_padded = |&axis: &usize| spans[axis].known_padding(b) != Some([0, 0]);
    if spatial.iter().all(suits_kernel) && spatial.iter().any(is_padded) {
        return Ok(Padding::Same);
    }
    Ok(Padding::Valid)
}

fn pads_as_same(b: &Builder, span: &Span, extent: Dim) -> bool {
    let size = b.fact(span.size).int().unwrap_or(0);
    let last_step = match extent.value() {
        Some(extent) => (extent - 1).rem_euclid(span.stride) + 1,
        None if extent.is_multiple_of(span.stride) => span.stride,
        None => return false,
    };
    let total = (size - last_step).max(0);
    span.base_dilation == 1 && span.known_padding(b) == Some([total / 2, total - total / 2])
}

fn pool(
    b: &mut Builder,
    image: Value,
    combiner: Combiner,
    spans: &[Span],
    padding: Padding,
) -> Result<Value> {
    let sizes: Vec<_> = spans
        .iter()
        .map(|span| b.known_int(span.size, "its window"))
        .collect::<Result<_>>()?;
    let sliding = AnySliding {
        strides: spans.iter().map(|span| span.stride).collect(),
        ..AnySliding::dense(spans.len(), padding)
    };
    if combiner == Combiner::Maximum {
        return pool_in_any_rank(b, Code::MaxPool2d, image, &sizes, &sliding);
    }
    let average = pool_in_any_rank(b, Code::AveragePool2d, image, &sizes, &sliding)?;
    if padding == Padding::Valid {
        return b.mul(
            average,
            sizes.iter().map(|&size| size as f64).product::<f64>(),
        );
    }

    let mut counts = b.int(1);
    for (axis, span) in (1..).zip(spans) {
        let mut along_axis = covered(b, span, b.known(b.dims(image)?[axis], "its input's size")?)?;
        for _ in axis..=spans.len() {
            along_axis = b.expand_dims(along_axis, -1)?;
        }
        counts = b.mul(counts, along_axis)?;
    }
    let counts = b.cast(counts, b.dtype(image))?;
    b.mul(average, counts)
}

/// How many elements each window has within an axis. The kernel averages only those.
fn covered(b: &mut Builder, span: &Span, extent: i64) -> Result<Value> {
    let operands = [0, extent, span.stride].map(|number| b.int(number));
    let starts = b.apply(Code::Range, &operands)?;
    let starts = b.sub(starts, span.padding[0])?;
    let ends = b.add(starts, span.size)?;
    let ends = b.minimum(ends, extent)?;
    let starts = b.maximum(starts, 0)?;
    b.sub(ends, starts)
}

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

    // The kernels want an axis for the batch and one for the channels. Where no axis is left for that, they get a new one.
    let rank = spans.len();
    let mut idle = (0..rank).filter(|&axis| spans[axis].is_idle(b));
    let batch = idle.next();
    let channels = idle.next_back();
    let spatial: Vec<_> = (0..rank)
        .filter(|&axis| ![batch, channels].contains(&Some(axis)))
        .collect();
    if !(1..=MOST_SPATIAL_AXES).contains(&spatial.len()) {
        return Ok(None);
    }

    let dims = b.dims(x)?;
    let needs_extents = combiner == Combiner::Add;
    let is_same = spatial.iter().all(|&axis| {
        pads_as_same(b, &spans[axis], dims[axis])
            && (!needs_extents || dims[axis].value().is_some())
    });
    let is_same = is_same
        && spatial
            .iter()
            .any(|&axis| spans[axis].known_padding(b) != Some([0, 0]));
    if !is_same {
        let filler = b.scalar_like(x, combiner.neutral());
        x = padded(b, x, filler, spans)?;
    }

    let order: Vec<_> = batch
        .into_iter()
        .chain(spatial.iter().copied())
        .chain(channels)
        .collect();
    let added_axes: Vec<_> = [(batch, 0), (channels, -1)]
        .into_iter()
        .filter(|(own, _)| own.is_none())
        .map(|(_, axis)| axis)
        .collect();
    let image = b.transpose(x, &order)?;
    let image = added_axes
        .iter()
        .try_fold(image, |image, &axis| b.expand_dims(image, axis))?;
    let spans: Vec<_> = spatial.iter().map(|&axis| spans[axis]).collect();
    let pooled = pool(
        b,
        image,
        combiner,
        &spans,
        if is_same {
            Padding::Same
        } else {
            Padding::Valid
        },
    )?;

    let pooled = b.squeeze(pooled, &added_axes)?;
    let mut back: Vec<_> = (0..rank).collect();
    back.sort_by_key(|&place| order[place]);
    b.transpose(pooled, &back).map(Some)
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

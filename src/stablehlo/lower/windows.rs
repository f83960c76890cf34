//! Reductions over sliding windows.
//!
//! JAX writes both pooling and running sums this way, and those get their builtins. Any other window is reduced one axis
//! at a time, by gathering each window's elements along a new axis.

mod pooling;

use super::body::Combiner;
use super::reduce::Reduction;
use super::slicing::{ends_in, pad_or_crop, spread};
use crate::compose::scan::{self, Scan};
use crate::compose::windows::extents_in;
use crate::ir::Dim;
use crate::stablehlo::attr::Attr;
use crate::stablehlo::prelude::*;
use crate::stablehlo::program::Region;

pub fn rows() -> Vec<Row> {
    vec![
        structural("reduce_window", fixed_window),
        structural("stablehlo.dynamic_reduce_window", computed_window),
    ]
}

/// The window along one axis. The values are int32 scalars.
#[derive(Clone, Copy)]
struct Span {
    size: Value,
    stride: i64,
    /// Between the input's elements.
    base_dilation: i64,
    /// Between the window's.
    dilation: i64,
    padding: [Value; 2],
}

impl Span {
    /// From the sizes, the strides, the two dilations and the padding of all axes.
    fn all(
        b: &mut Builder,
        [sizes, strides, base_dilations, dilations, padding]: [Value; 5],
        rank: usize,
    ) -> Result<Vec<Span>> {
        let sizes = extents_in(b, sizes, rank)?;
        let padding = ends_in(b, padding, rank)?;
        let steps = |steps| {
            let steps = b.known_ints(steps, "its strides and dilations")?;
            ensure!(
                steps.len() == rank
                    && steps
                        .iter()
                        .all(|step| (1..=i32::MAX.into()).contains(step)),
                "it needs positive strides and dilations for {rank} axes"
            );
            Ok(steps)
        };
        let [strides, base_dilations, dilations] =
            [steps(strides)?, steps(base_dilations)?, steps(dilations)?];
        ensure!(
            sizes
                .iter()
                .all(|&size| b.fact(size).int().is_none_or(|size| size > 0)),
            "its window is empty"
        );
        let span = |axis: usize| Span {
            size: sizes[axis],
            stride: strides[axis],
            base_dilation: base_dilations[axis],
            dilation: dilations[axis],
            padding: padding[axis],
        };
        Ok((0..rank).map(span).collect())
    }

    fn known_padding(&self, b: &Builder) -> Option<[i64; 2]> {
        Some([
            b.fact(self.padding[0]).int()?,
            b.fact(self.padding[1]).int()?,
        ])
    }

    /// Whether it leaves its axis as it is.
    fn is_idle(&self, b: &Builder) -> bool {
        b.fact(self.size).int() == Some(1)
            && self.stride == 1
            && self.base_dilation == 1
            && self.known_padding(b) == Some([0, 0])
    }

    /// For a window that reaches from each element to one end of an axis: whether that is the last end.
    fn running_direction(&self, b: &Builder, extent: Dim) -> Option<bool> {
        let known = |value| *b.fact(value).elements()?.first()?;
        let is_dense = [self.stride, self.base_dilation, self.dilation] == [1; 3];
        let others = extent.plus(Dim::known(-1));
        match self.padding.map(known) {
            _ if !is_dense || known(self.size)? != extent => None,
            [Some(before), Some(after)] if before == others && after.is(0) => Some(false),
            [Some(before), Some(after)] if before.is(0) && after == others => Some(true),
            _ => None,
        }
    }
}

fn fixed_window<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [body] = call.regions()?;
    let rank = call.sizes()?.len();
    let mut window = [Value::ABSENT; 5];
    for (value, name) in window.iter_mut().zip([
        "window_dimensions",
        "window_strides",
        "base_dilations",
        "window_dilations",
    ]) {
        *value = b.ints(&call.attrs.ints_or(name, rank, 1)?);
    }
    window[4] = b.ints(&call.attrs.ints_or("padding", 2 * rank, 0)?);
    let operands = call.all_inputs(b)?;
    reduce_windows(importer, b, call, body, &operands, window)
}

fn computed_window<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [Attr::Text(function)] = call.attrs.list("called_computations") else {
        bail!("it needs one function to reduce by")
    };
    let body = &call.program.function(function)?.regions[0];
    let operands = call.all_inputs(b)?;
    let (operands, &window) = operands
        .split_last_chunk()
        .context("it has too few operands")?;
    reduce_windows(importer, b, call, body, operands, window)
}

fn reduce_windows<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
    body: &'p Region,
    operands: &[Value],
    window: [Value; 5],
) -> Result<Vec<Array>> {
    let (reduction, mut inputs) = Reduction::new(b, call, body, operands)?;
    let spans = Span::all(b, window, b.rank(inputs[0])?)?;
    if let Some(&[combiner]) = reduction.combiners.as_deref()
        && combiner.is_neutral(b, reduction.initial_values[0])
    {
        if let Some(result) = running(b, inputs[0], combiner, &spans)? {
            return Ok(vec![result.into()]);
        }
        if let Some(result) = pooling::pooled(b, inputs[0], combiner, &spans)? {
            return Ok(vec![result.into()]);
        }
    }

    for (x, &initial) in inputs.iter_mut().zip(&reduction.initial_values) {
        *x = padded(b, *x, initial, &spans)?;
    }
    for (axis, span) in spans.iter().enumerate() {
        if !span.is_idle(b) {
            let places = tap_places(b, inputs[0], axis, span)?;
            let taps: Vec<_> = inputs
                .iter()
                .map(|&x| b.gather(x, places, axis as i64))
                .collect::<Result<_>>()?;
            inputs = reduction.along(importer, b, &taps, &[axis + 1])?;
        }
    }
    Ok(Array::all(inputs))
}

fn padded(b: &mut Builder, x: Value, filler: Value, spans: &[Span]) -> Result<Value> {
    let spread = spread(
        b,
        x,
        filler,
        &spans
            .iter()
            .map(|span| span.base_dilation)
            .collect::<Vec<_>>(),
    )?;
    pad_or_crop(
        b,
        spread,
        filler,
        &spans.iter().map(|span| span.padding).collect::<Vec<_>>(),
    )
}

/// By window and tap: a place along `axis` of the padded input.
fn tap_places(b: &mut Builder, x: Value, axis: usize, span: &Span) -> Result<Value> {
    let taps = b.iota(span.size)?;
    let offsets = b.mul(taps, span.dilation)?;
    let last_tap = b.sub(span.size, 1)?;
    let reach = b.mul(last_tap, span.dilation)?;
    let extent = b.dim(x, axis as i64)?;
    let limit = b.sub(extent, reach)?;
    let limit = b.maximum(limit, 0)?;
    let operands = [b.int(0), limit, b.int(span.stride)];
    let starts = b.apply(Code::Range, &operands)?;
    let starts = b.expand_dims(starts, 1)?;
    b.add(starts, offsets)
}

/// Matches a cumulative sum, product or extreme.
fn running(b: &mut Builder, x: Value, combiner: Combiner, spans: &[Span]) -> Result<Option<Value>> {
    let active: Vec<_> = (0..spans.len())
        .filter(|&axis| !spans[axis].is_idle(b))
        .collect();
    let [axis] = active[..] else { return Ok(None) };
    let Some(is_reversed) = spans[axis]
        .running_direction(b, b.dims(x)?[axis])
        .filter(|_| b.dtype(x) != DType::Bool)
    else {
        return Ok(None);
    };
    let mut scan = Scan::along(b, x, axis as i64)?;
    scan.reverse = is_reversed;
    let result = match combiner {
        Combiner::Add => {
            let axis = b.int(axis as i64);
            b.emit(Code::Cumsum, &[x, axis], attrs![REVERSE = is_reversed])
        }
        Combiner::Multiply => scan::cumprod(b, x, &scan),
        Combiner::Maximum => scan.run(b, x, combiner.neutral(), |b, x, axis| {
            b.reduce(Code::ReduceMax, x, &[axis], false)
        }),
        Combiner::Minimum => scan.run(b, x, combiner.neutral(), |b, x, axis| {
            b.reduce(Code::ReduceMin, x, &[axis], false)
        }),
    };
    result.map(Some)
}

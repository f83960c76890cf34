//! Pooling.
//!
//! TFLite's kernels pool over the height and width of an image that has its channels last. A 3-D pool is two of those, and
//! a maximum over channels, or of wide integers, is a reduction.

mod unpool;

use super::layout::{Border, Layout};
use super::prelude::*;
use super::windows::{Sliding, TAP_AXIS, Windows};
use crate::ir::Attrs;
use crate::schema::Padding;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MaxPool", |b, n| pool_2d(b, n, Code::MaxPool2d)),
        one("MaxPoolV2", max_pool_v2),
        one("AvgPool", |b, n| pool_2d(b, n, Code::AveragePool2d)),
        one("MaxPool3D", |b, n| pool_3d(b, n, Code::MaxPool2d)),
        one("AvgPool3D", |b, n| pool_3d(b, n, Code::AveragePool2d)),
        one("AvgPoolGrad", unpool::average::<2>),
        one("AvgPool3DGrad", unpool::average::<3>),
        one("MaxPoolGrad", unpool::max::<2>),
        one("MaxPoolGradV2", unpool::max_v2),
        one("MaxPool3DGrad", unpool::max::<3>),
        one("MaxPoolGradWithArgmax", unpool::by_positions)
            .ignoring(&["ksize", "strides", "padding"]),
    ]
}

/// A window as a node states it, with an entry for each of the node's axes.
struct NodeWindow {
    size: Vec<i64>,
    strides: Vec<i64>,
}

impl NodeWindow {
    fn from_attrs(n: &Node) -> Result<NodeWindow> {
        Ok(NodeWindow {
            size: n.attr("ksize")?,
            strides: n.attr("strides")?,
        })
    }

    fn from_operands(b: &Builder, size: Value, strides: Value) -> Result<NodeWindow> {
        Ok(NodeWindow {
            size: b.known_ints(size, "the window's size")?,
            strides: b.known_ints(strides, "the strides")?,
        })
    }

    fn spatial_size<const N: usize>(&self, layout: Layout<N>) -> Result<[i64; N]> {
        layout.spatial("ksize", &self.size, 1)
    }

    fn spatial_strides<const N: usize>(&self, layout: Layout<N>) -> Result<[i64; N]> {
        layout.spatial("strides", &self.strides, 1)
    }

    /// The window's length, if it only cuts the channels into runs that do not overlap.
    fn channel_run(&self, layout: Layout<2>) -> Option<i64> {
        let mut size = Vec::new();
        for axis in layout.order() {
            size.push(*self.size.get(axis)?);
        }
        match size[..] {
            [1, 1, 1, run] if run > 1 && self.size == self.strides => Some(run),
            _ => None,
        }
    }
}

fn pool_2d(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let x = n.input()?;
    let window = NodeWindow::from_attrs(n)?;
    pool_in_layout(b, n, code, x, &window)
}

fn max_pool_v2(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size, strides] = n.inputs()?;
    let window = NodeWindow::from_operands(b, size, strides)?;
    pool_in_layout(b, n, Code::MaxPool2d, x, &window)
}

fn pool_in_layout(
    b: &mut Builder,
    n: &Node,
    code: Code,
    x: Value,
    window: &NodeWindow,
) -> Result<Value> {
    let layout = Layout::of(n)?;
    let x = layout.enter(b, x)?;
    let border = layout.border(n)?;

    let y = match window.channel_run(layout) {
        Some(run) if code == Code::MaxPool2d => max_over_channels(b, x, run)?,
        _ => {
            let size = window.spatial_size(layout)?;
            let strides = window.spatial_strides(layout)?;
            pool(b, code, x, size, Sliding::undilated(strides, border))?
        }
    };
    layout.leave(b, y)
}

/// Pools each plane, and then across the planes. That holds for averages too, since a clipped window is still a box.
fn pool_3d(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<3>::of(n)?;
    let [size_d, size_h, size_w] = layout.steps(n, "ksize")?;
    let [stride_d, stride_h, stride_w] = layout.steps(n, "strides")?;
    let x = layout.enter(b, n.input()?)?;
    let Border::Implied(padding) = layout.border(n)? else {
        bail!("its padding cannot be explicit")
    };
    let batch = b.dim(x, 0)?;
    let depth = b.dim(x, 1)?;
    let channels = b.dim(x, 4)?;

    // Each plane is an image of its own.
    let extents = [b.mul(batch, depth)?, b.dim(x, 2)?, b.dim(x, 3)?, channels];
    let planes = b.reshape_by(x, &extents)?;
    let sliding = Sliding::undilated([stride_h, stride_w], Border::Implied(padding));
    let planes = pool(b, code, planes, [size_h, size_w], sliding)?;

    // Each pooled plane is one row of an image.
    let height = b.dim(planes, 1)?;
    let width = b.dim(planes, 2)?;
    let area = b.mul(height, width)?;
    let stacks = b.reshape_by(planes, &[batch, depth, area, channels])?;
    let sliding = Sliding::undilated([stride_d, 1], Border::Implied(padding));
    let stacks = pool(b, code, stacks, [size_d, 1], sliding)?;

    let depth = b.dim(stacks, 1)?;
    let y = b.reshape_by(stacks, &[batch, depth, height, width, channels])?;
    layout.leave(b, y)
}

/// For an image with its channels last, and a window without dilation.
fn pool(
    b: &mut Builder,
    code: Code,
    x: Value,
    size: [i64; 2],
    sliding: Sliding<2>,
) -> Result<Value> {
    if code == Code::MaxPool2d && matches!(b.dtype(x), DType::I32 | DType::I64) {
        return exact_max_pool(b, x, size, sliding);
    }

    // Only MaxPool has explicit padding.
    let (x, padding) = sliding.border.apply(b, x, f64::NEG_INFINITY)?;
    if size == [1, 1] && sliding.strides == [1, 1] {
        return Ok(x);
    }
    b.emit(code, &[x], pool_options(size, sliding.strides, padding))
}

pub(super) fn pool_options(size: [i64; 2], strides: [i64; 2], padding: Padding) -> Attrs {
    attrs![
        PADDING = padding,
        FILTER_HEIGHT = size[0],
        FILTER_WIDTH = size[1],
        STRIDE_H = strides[0],
        STRIDE_W = strides[1]
    ]
}

/// For integers that the pooling kernel's floats would round.
fn exact_max_pool(b: &mut Builder, x: Value, size: [i64; 2], sliding: Sliding<2>) -> Result<Value> {
    let windows = Windows::over(b, x, size, sliding)?;
    let channels = b.dim(x, 3)?;
    let taps = windows.read(b, x, f64::NEG_INFINITY)?;
    let maxima = b.reduce(Code::ReduceMax, taps, &[TAP_AXIS], false)?;
    windows.image(b, maxima, channels)
}

/// The greatest of each `run` of channels.
fn max_over_channels(b: &mut Builder, x: Value, run: i64) -> Result<Value> {
    let channels = b.dim(x, 3)?;
    let extents = [
        b.dim(x, 0)?,
        b.dim(x, 1)?,
        b.dim(x, 2)?,
        b.floor_div(channels, run)?,
        b.int(run),
    ];
    let runs = b.reshape_by(x, &extents)?;
    b.reduce(Code::ReduceMax, runs, &[4], false)
}

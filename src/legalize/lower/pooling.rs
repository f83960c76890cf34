//! Pooling.

mod unpool;

use super::layout::Layout;
use super::prelude::*;
use crate::compose::pooling::{pool, pool_volume};
use crate::compose::windows::Sliding;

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

fn pool_3d(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<3>::of(n)?;
    let size = layout.steps(n, "ksize")?;
    let sliding = Sliding::undilated(layout.steps(n, "strides")?, layout.border(n)?);
    let x = layout.enter(b, n.input()?)?;
    let y = pool_volume(b, code, x, size, sliding)?;
    layout.leave(b, y)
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

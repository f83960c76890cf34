//! Pooling.

use super::layout::Layout;
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MaxPool", |b, n| pool_2d(b, n, Code::MaxPool2d)),
        one("AvgPool", |b, n| pool_2d(b, n, Code::AveragePool2d)),
    ]
}

fn pool_2d(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::of(n)?;
    let ([height, width], [stride_h, stride_w]) = (layout.steps(n, "ksize")?, layout.steps(n, "strides")?);
    let x = layout.enter(b, n.input()?)?;
    // Only MaxPool has explicit padding.
    let (x, padding) = layout.border(n)?.apply(b, x, f64::NEG_INFINITY)?;
    let options = attrs![
        PADDING = padding,
        FILTER_HEIGHT = height,
        FILTER_WIDTH = width,
        STRIDE_H = stride_h,
        STRIDE_W = stride_w
    ];
    let y = b.emit(code, &[x], options)?;
    layout.leave(b, y)
}

//! Ops that resample or rearrange images.

use super::layout::Layout;
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("DepthToSpace", |b, n| move_blocks(b, n, Code::DepthToSpace)),
        one("SpaceToDepth", |b, n| move_blocks(b, n, Code::SpaceToDepth)),
        direct("SpaceToBatchND", Code::SpaceToBatchNd),
        direct("BatchToSpaceND", Code::BatchToSpaceNd),
        one("SpaceToBatch", |b, n| move_squares(b, n, Code::SpaceToBatchNd)),
        one("BatchToSpace", |b, n| move_squares(b, n, Code::BatchToSpaceNd)),
        one("ResizeBilinear", |b, n| {
            let [x, size] = n.inputs()?;
            let x = b.cast(x, DType::F32)?;
            resize(b, n, Code::ResizeBilinear, [x, size])
        }),
        one("ResizeNearestNeighbor", |b, n| resize(b, n, Code::ResizeNearestNeighbor, n.inputs()?)),
    ]
}

fn move_blocks(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<2>::of(n)?;
    let x = layout.enter(b, n.input()?)?;
    let y = b.emit(code, &[x], attrs![BLOCK_SIZE = n.attr("block_size")?])?;
    layout.leave(b, y)
}

fn move_squares(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let ([x, margins], block) = (n.inputs()?, b.ints(&[n.attr("block_size")?; 2]));
    b.apply(code, &[x, block, margins])
}

fn resize(b: &mut Builder, n: &Node, code: Code, operands: [Value; 2]) -> Result<Value> {
    let options = attrs![ALIGN_CORNERS = n.flag("align_corners")?, HALF_PIXEL_CENTERS = n.flag("half_pixel_centers")?];
    b.emit(code, &operands, options)
}

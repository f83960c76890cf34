//! Ops that resample or rearrange images.

use super::layout::Layout;
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("DepthToSpace", |b, n| move_blocks(b, n, Code::DepthToSpace)),
        one("SpaceToDepth", |b, n| move_blocks(b, n, Code::SpaceToDepth)),
    ]
}

fn move_blocks(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<2>::of(n)?;
    let x = layout.enter(b, n.input()?)?;
    let y = b.emit(code, &[x], attrs![BLOCK_SIZE = n.attr("block_size")?])?;
    layout.leave(b, y)
}

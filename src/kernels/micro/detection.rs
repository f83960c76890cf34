//! Where Micro's detection post-processing falls short of LiteRT's.

use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION};
use crate::kernels::Usage;
use crate::kernels::table::when;
use crate::ops::Limit;
use crate::tensor::DType;

const ANCHORS: usize = 2;
/// An anchor is a centre, then a height and a width.
const ANCHOR_LEN: usize = 4;
const DEFAULT_DETECTIONS_PER_CLASS: f64 = 100.0;

pub fn limit(u: &Usage) -> Option<Limit> {
    if u.op.name() != DETECTION {
        return None;
    }
    if !u.is_static() {
        return Some(Limit::OpenShape);
    }
    let mut dtypes = u.operands().map(|input| u.graph.dtype(input));
    if let Some(dtype) = dtypes.find(|&dtype| dtype != DType::F32) {
        return Some(Limit::DType(dtype));
    }
    flat_anchor(u).or_else(|| limit_of_options(u))
}

/// LiteRT lets a box without area pass.
fn flat_anchor(u: &Usage) -> Option<Limit> {
    let anchors = u.graph.as_constant(u.operand(ANCHORS)?)?.values::<f32>();
    let (anchors, _) = anchors.as_chunks::<ANCHOR_LEN>();
    let is_flat = |&[_, _, height, width]: &[f32; ANCHOR_LEN]| height <= 0.0 || width <= 0.0;
    when(
        anchors.iter().any(is_flat),
        "fails on an anchor without area",
    )
}

fn limit_of_options(u: &Usage) -> Option<Limit> {
    let options = Flex::decode(&u.attr(CUSTOM_OPTIONS)).ok()?;
    let number = |key| options.get(key).number();
    if number("use_regular_nms").unwrap_or(0.0) == 0.0 {
        return when(
            number("max_classes_per_detection")? > 1.0,
            "writes past its results if max_classes_per_detection is above 1",
        );
    }

    // The best of the earlier classes and the survivors of the next share a buffer.
    let boxes = *u.sizes(0).get(1)? as f64;
    let max_detections = number("max_detections")?;
    let per_class = number("detections_per_class").unwrap_or(DEFAULT_DETECTIONS_PER_CLASS);
    let survivors = per_class.min(boxes);
    let earlier = max_detections.min((number("num_classes")? - 1.0) * survivors);
    when(
        earlier + survivors > max_detections * boxes,
        "overruns a buffer with so few boxes, or a max_detections of 1",
    )
}

//! SSD post-processing, from an annotated function or from a frozen graph's node.

use super::{emit, float_dims};
use crate::flexbuffer::Flex;
use crate::ir::{Dim, Type, Value};
use crate::ops::Builder;
use crate::tensor::DType;
use crate::tf::proto::AttrEntry;
use crate::tf::{find_attr, require_attr};
use anyhow::{Result, ensure};

/// The name of the annotation, of the node's op and of the custom op alike.
pub const NAME: &str = crate::ir::DETECTION;

/// How many numbers describe a box or an anchor.
const COORDINATES: i64 = 4;

const FLOAT_OPTIONS: [&str; 6] = [
    "nms_score_threshold",
    "nms_iou_threshold",
    "y_scale",
    "x_scale",
    "h_scale",
    "w_scale",
];

const COUNT_OPTIONS: [&str; 3] = ["max_detections", "max_classes_per_detection", "num_classes"];

/// Emits the op for box encodings, class scores and anchors. It gives boxes, classes, scores and their number.
///
/// `regular_by_default` stands in for a missing `use_regular_nms`; without it, that attribute is required.
pub fn emit_post_process(
    b: &mut Builder,
    inputs: [Value; 3],
    attrs: &[AttrEntry],
    regular_by_default: Option<bool>,
) -> Result<Vec<Value>> {
    let options = read_options(attrs, regular_by_default)?;
    check_shapes(b, inputs, count_attr(attrs, "num_classes")?)?;

    let max_detections = count_attr(attrs, "max_detections")?;
    let classes_per_detection = count_attr(attrs, "max_classes_per_detection")?;
    let slots = Dim::known(max_detections * classes_per_detection);
    let types = vec![
        Type::new(DType::F32, [Dim::ONE, slots, Dim::known(COORDINATES)]),
        Type::new(DType::F32, [Dim::ONE, slots]),
        Type::new(DType::F32, [Dim::ONE, slots]),
        Type::new(DType::F32, [Dim::ONE]),
    ];
    emit(b, NAME, &inputs, options.encode(), types)
}

fn read_options(attrs: &[AttrEntry], regular_by_default: Option<bool>) -> Result<Flex> {
    let mut options = Vec::new();
    for name in FLOAT_OPTIONS {
        let value = float_attr(attrs, name)?;
        if name == "nms_iou_threshold" {
            ensure!(
                value > 0.0 && value <= 1.0,
                "attribute '{name}' must be above 0 and at most 1"
            );
        }
        options.push((name, Flex::Float(value.into())));
    }

    let is_regular = match regular_by_default {
        Some(default) => find_attr(attrs, "use_regular_nms")?.unwrap_or(default),
        None => require_attr(attrs, "use_regular_nms")?,
    };
    options.push(("use_regular_nms", Flex::Bool(is_regular)));

    for name in COUNT_OPTIONS {
        options.push((name, Flex::Int(count_attr(attrs, name)?)));
    }
    let optional = "detections_per_class";
    if attrs.iter().any(|entry| entry.key == optional) {
        options.push((optional, Flex::Int(count_attr(attrs, optional)?)));
    }
    Ok(Flex::map(options))
}

/// Python writes a whole number such as 10 as an integer.
fn float_attr(attrs: &[AttrEntry], name: &str) -> Result<f32> {
    match require_attr::<i64>(attrs, name) {
        Ok(whole) => Ok(whole as f32),
        Err(_) => require_attr(attrs, name),
    }
}

fn count_attr(attrs: &[AttrEntry], name: &str) -> Result<i64> {
    let value: i64 = require_attr(attrs, name)?;
    ensure!(
        (1..=i32::MAX.into()).contains(&value),
        "attribute '{name}' must be positive and fit 32 bits, but is {value}"
    );
    Ok(value)
}

fn check_shapes(b: &Builder, [encodings, scores, anchors]: [Value; 3], classes: i64) -> Result<()> {
    let [batch, boxes, encoding_len] = float_dims(b, encodings, "the box encodings")?;
    let [score_batch, scored_boxes, columns] = float_dims(b, scores, "the class scores")?;
    let [anchor_count, anchor_len] = float_dims(b, anchors, "the anchors")?;
    ensure!(
        may_be_equal(batch, score_batch, Dim::ONE),
        "the kernel takes a batch of one image only"
    );

    // An encoding may have keypoints after the box.
    let has_coordinates = encoding_len.value().is_none_or(|len| len >= COORDINATES)
        && anchor_len.merge(Dim::known(COORDINATES)).is_some();
    ensure!(
        has_coordinates && may_be_equal(boxes, scored_boxes, anchor_count),
        "it needs four coordinates, scores and an anchor for each box"
    );

    // The scores may start with a column for the background.
    let has_classes = columns
        .value()
        .is_none_or(|columns| columns == classes || columns == classes + 1);
    ensure!(
        has_classes,
        "attribute 'num_classes' is {classes}, but the scores have {columns:?} columns"
    );
    Ok(())
}

fn may_be_equal(first: Dim, second: Dim, third: Dim) -> bool {
    let merged = first.merge(second);
    merged.is_some_and(|merged| merged.merge(third).is_some())
}

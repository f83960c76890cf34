//! SSD post-processing, from an annotated function or from a frozen graph's node.

use super::{emit, float_dims};
use crate::flexbuffer::Flex;
use crate::ir::{Dim, Type, Value};
use crate::ops::Builder;
use crate::tensor::DType;
use crate::tf::proto::AttrEntry;
use crate::tf::{find_attr, require_attr};
use anyhow::{Result, ensure};

pub const NAME: &str = crate::ir::DETECTION;

/// `regular_by_default` stands in for a missing `use_regular_nms`; without it, that attribute is required.
pub fn emit_post_process(
    b: &mut Builder,
    inputs: [Value; 3],
    attrs: &[AttrEntry],
    regular_by_default: Option<bool>,
) -> Result<Vec<Value>> {
    let count = |name: &str| {
        let value: i64 = require_attr(attrs, name)?;
        ensure!(
            (1..=i32::MAX.into()).contains(&value),
            "attribute '{name}' must be positive and fit 32 bits, but is {value}"
        );
        Ok(value)
    };
    let mut options = Vec::new();
    for name in [
        "nms_score_threshold",
        "nms_iou_threshold",
        "y_scale",
        "x_scale",
        "h_scale",
        "w_scale",
    ] {
        // Python writes a whole number such as 10 as an integer.
        let value = require_attr(attrs, name).or_else(|error| {
            require_attr::<i64>(attrs, name)
                .map(|whole| whole as f32)
                .or(Err(error))
        })?;
        ensure!(
            name != "nms_iou_threshold" || (value > 0.0 && value <= 1.0),
            "attribute '{name}' must be above 0 and at most 1"
        );
        options.push((name, Flex::Float(value.into())));
    }
    let regular = match regular_by_default {
        Some(default) => find_attr(attrs, "use_regular_nms")?.unwrap_or(default),
        None => require_attr(attrs, "use_regular_nms")?,
    };
    options.push(("use_regular_nms", Flex::Bool(regular)));
    let per_class = attrs
        .iter()
        .any(|entry| entry.key == "detections_per_class")
        .then_some("detections_per_class");
    for name in ["max_detections", "max_classes_per_detection", "num_classes"]
        .into_iter()
        .chain(per_class)
    {
        options.push((name, Flex::Int(count(name)?)));
    }
    check_shapes(b, inputs, count("num_classes")?)?;

    let slots = Dim::known(count("max_detections")? * count("max_classes_per_detection")?);
    let shapes = [
        vec![Dim::ONE, slots, Dim::known(4)],
        vec![Dim::ONE, slots],
        vec![Dim::ONE, slots],
        vec![Dim::ONE],
    ];
    emit(
        b,
        NAME,
        &inputs,
        Flex::map(options).encode(),
        shapes.map(|dims| Type::new(DType::F32, dims)).into(),
    )
}

fn check_shapes(b: &Builder, [encodings, scores, anchors]: [Value; 3], classes: i64) -> Result<()> {
    let [batch, boxes, coordinates] = float_dims(b, encodings, "the box encodings")?;
    let [score_batch, scored, columns] = float_dims(b, scores, "the class scores")?;
    let [anchored, anchor_size] = float_dims(b, anchors, "the anchors")?;
    ensure!(
        batch
            .merge(score_batch)
            .and_then(|batch| batch.merge(Dim::ONE))
            .is_some(),
        "the kernel takes a batch of one image only"
    );
    let fits = boxes
        .merge(scored)
        .and_then(|count| count.merge(anchored))
        .and(anchor_size.merge(Dim::known(4)))
        .is_some();
    ensure!(
        fits && coordinates.value().is_none_or(|count| count >= 4),
        "it needs four coordinates, scores and an anchor for each box"
    );
    let has_classes = columns
        .value()
        .is_none_or(|columns| columns == classes || columns == classes + 1);
    ensure!(
        has_classes,
        "attribute 'num_classes' is {classes}, but the scores have {columns:?} columns"
    );
    Ok(())
}

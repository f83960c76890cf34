//! The annotations that tf2lite knows. Each entry checks a call against its kernel's contract, and emits the op.

mod image;
mod text;

use super::attrs::to_flex;
use super::{detection, emit};
use crate::ir::{Type, Value, attrs};
use crate::legalize::lower::detection::{ranks, with_area};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use crate::tf::FunctionRef;
use anyhow::{Context, Result, bail, ensure};

/// Emits the op for a call, and returns its results. An error means that the annotation is malformed.
pub type Contract = fn(&mut Builder, &Call) -> Result<Vec<Value>>;

/// By the annotation's name.
const CONTRACTS: &[(&str, Contract)] = &[
    ("addons:MaxUnpooling2D", image::max_unpooling),
    ("MaxUnpooling2D", image::max_unpooling),
    ("addons:DenseImageWarp", image::dense_image_warp),
    ("DenseImageWarp", image::dense_image_warp),
    (detection::NAME, detection_post_process),
    ("non_max_suppression_padded_v2", padded_suppression),
    ("embedding_matmul", embedding_lookup),
    ("tftext:WhitespaceTokenizer", text::whitespace_tokenizer),
    ("tftext:Ngrams", text::ngrams),
    ("tftext:custom:SgnnProjection", text::sgnn_projection),
];

/// The attribute by which any annotation asks to become a custom op of its own name.
const FUSABLE_MARK: &str = "tfl_fusable_op";

/// The contract for calls of a function with `annotation`, if there is one.
pub fn find(annotation: &FunctionRef) -> Option<Contract> {
    if let Some((_, contract)) = CONTRACTS.iter().find(|(name, _)| annotation.name == *name) {
        return Some(*contract);
    }
    let is_fusable = annotation.attr(FUSABLE_MARK).unwrap_or(false);
    is_fusable.then_some(fusable_op)
}

/// A call of an annotated function.
pub struct Call<'a> {
    /// The name of what the function implements, and its attributes.
    pub annotation: &'a FunctionRef,
    /// The arguments.
    pub inputs: &'a [Value],
    /// How many results the function has.
    pub result_count: usize,
    /// Their types, if the function's body or the model's declarations tell.
    pub body_types: Option<Vec<Type>>,
}

impl Call<'_> {
    fn arguments<const N: usize>(&self) -> Result<[Value; N]> {
        self.inputs
            .try_into()
            .ok()
            .with_context(|| format!("it must take {N} arguments, not {}", self.inputs.len()))
    }

    /// Fails unless the function has `count` results, as the op that replaces it does.
    pub fn expect_results(&self, count: usize) -> Result<()> {
        ensure!(
            self.result_count == count,
            "it must have {count} results, not {}",
            self.result_count
        );
        Ok(())
    }

    /// Emits a custom op that has the annotation's name, and takes the arguments as they are.
    fn emit_as_named(
        &self,
        b: &mut Builder,
        options: Vec<u8>,
        types: Vec<Type>,
    ) -> Result<Vec<Value>> {
        emit(b, &self.annotation.name, self.inputs, options, types)
    }
}

fn detection_post_process(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    detection::emit_post_process(b, call.arguments()?, &call.annotation.attr, None)
}

fn padded_suppression(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let &[
        boxes,
        scores,
        max_output_size,
        iou_threshold,
        score_threshold,
        ..,
    ] = call.inputs
    else {
        bail!("it must take at least 5 arguments")
    };
    ensure!(
        b.ty(boxes).rank() == Some(2),
        "TFLite's op takes no batch of boxes"
    );

    // The function takes a box without any positive coordinate for padding, and never chooses it.
    let farthest = b.reduce(Code::ReduceMax, boxes, &[1], false)?;
    let is_real = b.greater(farthest, 0.0)?;
    let scores = b.select(is_real, scores, f64::NEG_INFINITY)?;

    let boxes = with_area(b, boxes, None)?;
    let ranks = ranks(b, scores, score_threshold)?;
    let iou_threshold = b.minimum(iou_threshold, 1.0)?;
    let rank_threshold = b.scalar(DType::F32, 0.0);
    let operands = [boxes, ranks, max_output_size, iou_threshold, rank_threshold];
    b.emit_several(Code::NonMaxSuppressionV4, &operands, attrs![])
}

fn embedding_lookup(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [table, ids] = call.arguments()?;
    Ok(vec![b.apply(Code::EmbeddingLookup, &[ids, table])?])
}

/// An op that only the app knows. The annotation's other attributes become its options.
fn fusable_op(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let mut entries = call.annotation.attr.clone();
    entries.retain(|entry| entry.key != FUSABLE_MARK);
    let options = to_flex(&entries);
    if let Some(name) = options.left_out.first() {
        bail!("attribute '{name}' has no form in a flexbuffer");
    }

    let Some(types) = call.body_types.clone() else {
        bail!("the types of its results are unknown")
    };
    call.emit_as_named(b, options.map.encode(), types)
}

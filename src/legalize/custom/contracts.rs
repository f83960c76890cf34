//! The annotations that tf2lite knows. Each entry checks a call against its kernel's contract, and emits the op.

mod boxes;
mod image;
mod lookup;
mod text;

use super::attrs::to_flex;
use super::trial::Sampler;
use super::{detection, emit};
use crate::ir::{Type, Value};
use crate::ops::Builder;
use crate::tensor::Tensor;
use crate::tf::FunctionRef;
use anyhow::{Context, Result, bail, ensure};

/// Emits the op for a call, and returns its results. An error means that the annotation is malformed.
type Emit = fn(&mut Builder, &Call) -> Result<Vec<Value>>;

/// Gives arguments on which to compare the op with the body. It is called only for a call that has been emitted.
pub type Draw = fn(&mut Sampler) -> Result<Vec<Tensor>>;

#[derive(Clone, Copy)]
pub struct Contract {
    pub emit: Emit,
    /// `None` where only the app has the kernel, so that nothing can be compared.
    pub draw: Option<Draw>,
    /// What the user must know about the op.
    pub caveats: fn(&Call) -> Vec<&'static str>,
}

const fn trusted(emit: Emit) -> Contract {
    Contract {
        emit,
        draw: None,
        caveats: |_| Vec::new(),
    }
}

const fn tried(emit: Emit, draw: Draw) -> Contract {
    Contract {
        draw: Some(draw),
        ..trusted(emit)
    }
}

const UNPOOLING: Contract = Contract {
    caveats: image::unpooling_caveats,
    ..tried(image::max_unpooling, image::draw_unpooling)
};
const WARP: Contract = tried(image::dense_image_warp, image::draw_warp);

/// By the annotation's name.
const CONTRACTS: &[(&str, Contract)] = &[
    ("addons:MaxUnpooling2D", UNPOOLING),
    ("MaxUnpooling2D", UNPOOLING),
    ("addons:DenseImageWarp", WARP),
    ("DenseImageWarp", WARP),
    (
        detection::NAME,
        tried(boxes::post_process, boxes::draw_post_process),
    ),
    (
        "non_max_suppression_padded_v2",
        tried(boxes::padded_suppression, boxes::draw_suppression),
    ),
    (
        "embedding_matmul",
        tried(lookup::embedding, lookup::draw_embedding),
    ),
    (
        "tftext:WhitespaceTokenizer",
        trusted(text::whitespace_tokenizer),
    ),
    ("tftext:Ngrams", trusted(text::ngrams)),
    (
        "tftext:custom:SgnnProjection",
        trusted(text::sgnn_projection),
    ),
];

/// The attribute by which any annotation asks to become a custom op of its own name.
const FUSABLE_MARK: &str = "tfl_fusable_op";

/// The contract for calls of a function with `annotation`, if there is one.
pub fn find(annotation: &FunctionRef) -> Option<Contract> {
    if let Some((_, contract)) = CONTRACTS.iter().find(|(name, _)| annotation.name == *name) {
        return Some(*contract);
    }
    let is_fusable = annotation.attr(FUSABLE_MARK).unwrap_or(false);
    is_fusable.then_some(trusted(fusable_op))
}

/// A call of an annotated function.
#[derive(Clone)]
pub struct Call<'a> {
    /// The name of what the function implements, and its attributes.
    pub annotation: &'a FunctionRef,
    /// The arguments.
    pub inputs: &'a [Value],
    /// How many results the function has.
    pub result_count: usize,
    /// Their types, if the function's body or the model's declarations tell.
    pub body_types: Option<Vec<Type>>,
    /// For each argument: whether the app supplies it, so that the model says nothing about its values.
    pub are_fed: Vec<bool>,
    /// Whether the function's body has a side effect.
    pub has_effect: bool,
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

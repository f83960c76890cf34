//! The public interface. Everything that it exposes is a promise; the IR stays behind it.

mod blame;
mod checks;
mod destinations;
mod gates;
mod inspection;
mod interface;
mod json;
mod model;
mod outputs;
mod report;
mod source;

pub use checks::{CheckOptions, diff, verify};
pub use inspection::{Format, Inspection};
pub use model::Model;
pub use outputs::{Outputs, Written};
pub use report::{CustomOpUse, Provider, Quantization, Report, Signature, TensorInfo};
pub use source::Source;

/// Related TensorFlow ops that tf2lite converts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpFamily {
    /// A heading, such as "Convolutions".
    pub title: &'static str,
    /// The source's names for the ops, in alphabetical order.
    pub ops: Vec<&'static str>,
}

/// Every TensorFlow op that tf2lite has a lowering for.
pub fn supported_ops() -> Vec<OpFamily> {
    let families = crate::legalize::supported_ops().into_iter();
    families
        .map(|(title, ops)| OpFamily { title, ops })
        .collect()
}

/// Every op and custom call of StableHLO that tf2lite has a lowering for.
pub fn supported_stablehlo_ops() -> Vec<OpFamily> {
    let families = crate::stablehlo::supported_ops().into_iter();
    families
        .map(|(title, ops)| OpFamily { title, ops })
        .collect()
}

/// The names of the passes that follow legalization, in order, for [`Source::dump_pass`]. They may change.
pub fn pass_names() -> Vec<&'static str> {
    crate::pipeline::pass_names().collect()
}

/// Related layers and ops of Keras that tf2lite converts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerFamily {
    /// A heading, such as "Pooling".
    pub title: &'static str,
    /// In alphabetical order. The ops of Keras 3 start with `ops.`, and the functions in Keras 2's op layers with `tf.`.
    pub layers: Vec<String>,
}

/// Everything that tf2lite converts from a Keras file.
pub fn supported_layers() -> Vec<LayerFamily> {
    let families = crate::keras::supported_layers().into_iter();
    families
        .map(|(title, layers)| LayerFamily { title, layers })
        .collect()
}

//! The public interface. Everything that it exposes is a promise; the IR stays behind it.

mod calibration;
mod checks;
mod interface;
mod model;
mod options;
mod pipeline;
mod quantization;
mod report;
mod source;

pub use calibration::{Array, Calibration, Progress};
pub use checks::{CheckOptions, Format, Inspection, diff, verify};
pub use model::Model;
pub use options::{Options, Stage};
pub use report::{CustomOpUse, Provider, Quantization, Report, Signature, TensorInfo};
pub use source::Source;

/// Related TensorFlow ops that tf2lite converts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpFamily {
    /// A heading, such as "Convolutions".
    pub title: &'static str,
    /// TensorFlow's names for the ops, in alphabetical order.
    pub ops: Vec<&'static str>,
}

/// Every TensorFlow op that tf2lite has a lowering for.
pub fn supported_ops() -> Vec<OpFamily> {
    crate::legalize::supported_ops()
        .into_iter()
        .map(|(title, ops)| OpFamily { title, ops })
        .collect()
}

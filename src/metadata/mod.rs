//! The description of a model that MediaPipe Tasks reads.

/// What a model's inputs and outputs mean.
#[derive(Clone, Debug, Default)]
pub struct Metadata {}

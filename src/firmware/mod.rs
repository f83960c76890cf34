//! A model as C++ source for a microcontroller.

/// The C++ files that hold a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CArray {}

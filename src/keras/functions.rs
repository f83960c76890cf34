//! The ops of Keras 3 and the TensorFlow functions of Keras 2 that do no layer's work.

pub mod elementwise;
pub mod indexing;
pub mod product;
pub mod promotion;
pub mod reduction;
pub mod shape;
mod tensorflow_op;

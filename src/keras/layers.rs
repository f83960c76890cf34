//! What each layer means, by family. An op of `keras.ops` that does a layer's work is beside that layer.

pub mod activation;
pub mod attention;
pub mod audio;
pub mod categorical;
pub mod cells;
pub mod convolution;
pub mod dense;
pub mod image;
pub mod merging;
pub mod normalization;
pub mod pooling;
mod quantized;
pub mod recurrent;
pub mod reshaping;
mod spatial;
pub mod training;
pub mod wrappers;

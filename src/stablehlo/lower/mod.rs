//! The lowerings, by family.

pub mod bits;
mod body;
pub mod calls;
pub mod control;
pub mod indexing;
pub mod math;
pub mod products;
pub mod reduce;
pub mod shapes;
pub mod slicing;
pub mod sort;
pub mod windows;

//! Reading files without copying them, and writing them without risk to what was there.

mod reading;
mod writing;

pub use reading::{Stamps, map};
pub use writing::Delivery;

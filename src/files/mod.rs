//! Reading files without copying them, and writing them without risk to what was there.

mod reading;
mod writing;

#[cfg(feature = "cli")]
pub use reading::is_same_file;
pub use reading::{Stamps, map};
pub use writing::Delivery;

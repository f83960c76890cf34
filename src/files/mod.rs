//! Reading files without copying them, and writing them without risk to what was there.

mod reading;
#[cfg(unix)]
mod truncation;
mod writing;

/// Windows lets no program cut a file short while it is mapped.
#[cfg(not(unix))]
mod truncation {
    pub struct Watch;

    impl Watch {
        pub fn new(_: &memmap2::Mmap) -> Option<Watch> {
            Some(Watch)
        }
    }

    pub fn losses() -> usize {
        0
    }
}

#[cfg(feature = "cli")]
pub use reading::is_same_file;
pub use reading::{Stamps, map};
pub use writing::Delivery;

//! Reading files without copying them, and writing them without risk to what was there.

mod reading;
mod stamps;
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

pub use reading::map;
#[cfg(feature = "cli")]
pub use stamps::is_same_file;
pub use stamps::{Readings, Stamps, note_reading};
pub use writing::Delivery;

//! Mapped files, whose pages can be handed back once they have been read.

use super::Tensor;
use bytes::Bytes;
use memmap2::Mmap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The pages of a smaller file may all stay resident, which saves touching them twice.
const LEAST_RELEASED_FILE: usize = 128 << 20;

/// `Bytes` does not say what it points into, and releasing heap memory would destroy it.
static LARGE_MAPPINGS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// `mapping` must be a read-only view of a file.
pub fn mapped_bytes(mapping: Mmap) -> Bytes {
    let mapping = Arc::new(mapping);
    if mapping.len() >= LEAST_RELEASED_FILE {
        let mut known = LARGE_MAPPINGS
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        known.retain(|earlier| earlier.strong_count() > 0);
        known.push(Arc::downgrade(&mapping));
    }
    Bytes::from_owner(Shared(mapping))
}

/// Lets the pages behind `bytes` leave resident memory, if they belong to a large mapped file. They remain readable.
pub fn release(bytes: &[u8]) {
    let known = LARGE_MAPPINGS
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let holder = known
        .iter()
        .filter_map(Weak::upgrade)
        .find(|mapping| mapping.as_ptr_range().contains(&bytes.as_ptr()));
    drop(known);
    if let Some(mapping) = holder {
        drop_pages(&mapping, bytes);
    }
}

#[cfg(unix)]
fn drop_pages(mapping: &Mmap, bytes: &[u8]) {
    let offset = bytes.as_ptr().addr() - mapping.as_ptr().addr();
    // SAFETY: the mapping is read-only and backed by a file, so a dropped page comes back with the same content.
    // Failing to drop one only costs memory.
    let _ = unsafe {
        mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len())
    };
}

/// Windows trims the pages of a mapped file by itself.
#[cfg(not(unix))]
fn drop_pages(_: &Mmap, _: &[u8]) {}

impl Tensor {
    /// Calls [`release`] on the data that the tensor is made from.
    pub fn release(&self) {
        if let Some(bytes) = self.stored() {
            release(bytes);
        } else if let Some(base) = self.content.data.base() {
            base.release();
        }
    }
}

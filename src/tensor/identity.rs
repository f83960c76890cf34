//! Equality and hashing that never run a recipe. Equal tensors have equal elements; the reverse holds for stored ones.

use super::{Data, Tensor};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

/// Larger data is hashed by its two ends, so that hashing does not page the weights in.
const HASHED_BYTES: usize = 4096;
const HASHED_END_BYTES: usize = 256;

impl PartialEq for Tensor {
    fn eq(&self, other: &Tensor) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && (Arc::ptr_eq(&self.content, &other.content)
                || same_data(&self.content.data, &other.content.data))
    }
}

impl Eq for Tensor {}

fn same_data(a: &Data, b: &Data) -> bool {
    match (a, b) {
        (Data::Stored(a), Data::Stored(b))
        | (Data::Splat(a), Data::Splat(b))
        | (Data::Filled(a), Data::Filled(b)) => std::ptr::eq(&**a, &**b) || a == b,
        (Data::Strings(a), Data::Strings(b)) => a == b,
        (Data::Strided(a), Data::Strided(b)) => a.layout == b.layout && a.base == b.base,
        (Data::Scaled(a), Data::Scaled(b)) => a == b,
        (Data::Cast(a), Data::Cast(b)) => a == b,
        (Data::Rounded(a), Data::Rounded(b)) | (Data::Restored(a), Data::Restored(b)) => a == b,
        _ => false,
    }
}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let content = self
            .content
            .hash
            .get_or_init(|| FxBuildHasher.hash_one(&self.content.data));
        (self.dtype, &self.shape, content).hash(state);
    }
}

impl Hash for Data {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Data::Stored(bytes) if bytes.len() > HASHED_BYTES => {
                bytes[..HASHED_END_BYTES].hash(state);
                bytes[bytes.len() - HASHED_END_BYTES..].hash(state);
            }
            Data::Stored(bytes) | Data::Splat(bytes) | Data::Filled(bytes) => bytes.hash(state),
            Data::Strings(strings) => strings.hash(state),
            Data::Rounded(conversion) | Data::Restored(conversion) => conversion.base.hash(state),
            Data::Strided(view) => (&view.layout, &view.base).hash(state),
            Data::Scaled(scaled) => scaled.base.hash(state),
            Data::Cast(base) => base.hash(state),
        }
    }
}

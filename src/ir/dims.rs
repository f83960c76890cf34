//! The extents of a type, shared between types.
//!
//! A model has few shapes and many tensors. A list for each tensor would cost memory, and a cache miss for each tensor in
//! each pass. So each thread remembers the lists that it has made lately, in slots chosen by their hash, and hands them
//! out again. Changing a list copies it first.

use super::Dim;
use rustc_hash::FxBuildHasher;
use std::cell::RefCell;
use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

const SLOTS: usize = 256;

thread_local! {
    static RECENT: RefCell<[Option<Dims>; SLOTS]> = const { RefCell::new([const { None }; SLOTS]) };
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dims(Arc<[Dim]>);

impl Dims {
    pub fn new(dims: &[Dim]) -> Dims {
        // Open extents that are equal may differ in what is proven of them.
        if dims.iter().any(|dim| dim.value().is_none()) {
            return Dims(dims.into());
        }
        let slot = FxBuildHasher.hash_one(dims) as usize % SLOTS;
        RECENT.with_borrow_mut(|recent| match &mut recent[slot] {
            Some(known) if **known == *dims => known.clone(),
            other => other.insert(Dims(dims.into())).clone(),
        })
    }

    pub fn insert(&mut self, axis: usize, dim: Dim) {
        let mut longer = self.to_vec();
        longer.insert(axis, dim);
        *self = Dims::new(&longer);
    }
}

impl Deref for Dims {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl DerefMut for Dims {
    fn deref_mut(&mut self) -> &mut [Dim] {
        Arc::make_mut(&mut self.0)
    }
}

impl AsRef<[Dim]> for Dims {
    fn as_ref(&self) -> &[Dim] {
        self
    }
}

impl<'a> IntoIterator for &'a Dims {
    type Item = &'a Dim;
    type IntoIter = slice::Iter<'a, Dim>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Dims {
    type Item = &'a mut Dim;
    type IntoIter = slice::IterMut<'a, Dim>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_reaches_no_other_list() {
        let original = [Dim::known(2), Dim::known(3)];
        let kept = Dims::new(&original);
        let mut changed = Dims::new(&original);
        changed[0] = Dim::ONE;

        assert_eq!(*changed, [Dim::ONE, Dim::known(3)]);
        assert_eq!(*kept, original);
        assert_eq!(*Dims::new(&original), original);
    }

    #[test]
    fn an_open_extent_keeps_what_is_proven_of_it() {
        let product = Dim::fresh().times(Dim::known(4));
        let axis = product.of_axis();
        let is_short = |dims: Dims| dims[0].is_below(Dim::LONGEST_AXIS + 1);

        assert_eq!(product, axis);
        assert!(is_short(Dims::new(&[axis])));
        assert!(!is_short(Dims::new(&[product])));
    }
}

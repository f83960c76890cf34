//! Runs a loop with the widest vectors that the processor has.

/// Only what is inlined into `work` is compiled for them, so the closure and all that it calls need `#[inline(always)]`.
///
/// A loop over slices belongs in a function of its own: the compiler knows that parameters do not overlap, and does not
/// know that of what a closure has captured.
///
/// The bound makes the closure one that runs once. Any other is called through a shim, which is compiled without them.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// `f` of each element. What `f` uses must be moved into it, so that it stays in registers.
pub fn map_vectorized<E: Copy, T: Clone + Default>(elements: &[E], f: impl Fn(E) -> T) -> Vec<T> {
    #[inline(always)]
    fn fill<E: Copy, T>(results: &mut [T], elements: &[E], f: impl Fn(E) -> T) {
        for (result, &element) in results.iter_mut().zip(elements) {
            *result = f(element);
        }
    }
    let mut results = vec![T::default(); elements.len()];
    vectorized(
        #[inline(always)]
        || fill(&mut results, elements, f),
    );
    results
}

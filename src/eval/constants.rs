//! A module's constants during evaluation.
//!
//! Most are recipes over a mapped file. Up to a budget, each runs once and its result is kept. The others run for each use,
//! and their pages are then handed back, so that a large model needs little more memory than its largest layer.

use crate::ir::{Module, Value};
use crate::tensor::Tensor;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

const MOST_KEPT_BYTES: usize = 96 << 20;

pub struct Constants {
    /// By graph and value. It holds `None` for a constant that there was no room for.
    kept: Vec<Vec<OnceLock<Option<Tensor>>>>,
    room: AtomicUsize,
}

impl Constants {
    pub fn new(module: &Module) -> Constants {
        let slots = module
            .graphs
            .iter()
            .map(|graph| vec![OnceLock::new(); graph.value_capacity()]);
        Constants {
            kept: slots.collect(),
            room: AtomicUsize::new(MOST_KEPT_BYTES),
        }
    }

    /// `constant` is what graph `index` has for `value`. The result's elements lie in memory, unless they are all equal.
    pub fn ready(&self, index: usize, value: Value, constant: &Tensor) -> Tensor {
        if constant.splat_element().is_some() || constant.dtype().size() == 0 {
            return constant.clone();
        }
        let kept = self.kept[index][value.index()]
            .get_or_init(|| self.reserve(constant).then(|| copy(constant)));
        kept.clone().unwrap_or_else(|| copy(constant))
    }

    fn reserve(&self, constant: &Tensor) -> bool {
        let take = |room: usize| room.checked_sub(constant.byte_len());
        self.room
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)
            .is_ok()
    }
}

fn copy(constant: &Tensor) -> Tensor {
    let copy = constant.copied();
    constant.release();
    copy
}

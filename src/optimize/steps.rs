//! A limit on the number of rewrites, for finding a bad one by bisection.

use std::cell::{Cell, RefCell};

#[derive(Default)]
pub struct Steps {
    /// `None` for no limit.
    left: Cell<Option<usize>>,
    last: RefCell<Option<String>>,
}

impl Steps {
    pub fn new(limit: Option<usize>) -> Steps {
        Steps {
            left: Cell::new(limit),
            last: RefCell::default(),
        }
    }

    pub(super) fn are_left(&self) -> bool {
        self.left.get() != Some(0)
    }

    pub(super) fn count(&self, describe: impl FnOnce() -> String) {
        self.left
            .set(self.left.get().map(|left| left.saturating_sub(1)));
        if !self.are_left() {
            self.last.replace(Some(describe()));
        }
    }

    /// Runs a pass over a whole graph as one step. `pass` returns whether it changed anything, and so does this.
    pub(super) fn pass(&self, name: &str, pass: impl FnOnce() -> bool) -> bool {
        let changed = self.are_left() && pass();
        if changed {
            self.count(|| name.into());
        }
        changed
    }

    /// The rewrite that used up the limit.
    pub fn last(&self) -> Option<String> {
        self.last.borrow().clone()
    }
}

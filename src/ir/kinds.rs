//! The kinds of op that a graph has had.
//!
//! A walk over a large graph waits for memory at every op, and many passes are about ops that most graphs lack.

use super::Op;
use crate::schema::Code;

const WORDS: usize = 4;

/// It never forgets a kind, so it can only tell that a graph has none of one.
#[derive(Clone, Default)]
pub(super) struct Kinds {
    /// A bit for each code.
    codes: [u64; WORDS],
    has_callers: bool,
}

impl Kinds {
    pub fn add(&mut self, op: &Op) {
        let (word, bit) = position(op.code);
        self.codes[word] |= bit;
        self.has_callers |= op.is_caller();
    }

    pub fn has(&self, code: Code) -> bool {
        let (word, bit) = position(code);
        self.codes[word] & bit != 0
    }

    pub fn has_callers(&self) -> bool {
        self.has_callers
    }
}

/// If a schema outgrows the words, codes share a bit, which only costs a walk.
fn position(code: Code) -> (usize, u64) {
    let number = code as usize;
    (number / 64 % WORDS, 1 << (number % 64))
}

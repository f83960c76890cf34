//! Sums up the changes that differ only in their place and their numbers, as a retraining makes to every layer.

use super::{Change, Comparison};
use rustc_hash::FxHashMap;

/// Up to this many changes that are alike stay apart.
const MOST_LISTED: usize = 3;

impl Comparison {
    /// The [`changes`](Self::changes) for people to read: where many are alike, the first stands for all.
    pub fn summed_changes(&self) -> Vec<Change> {
        let mut groups: Vec<Vec<&Change>> = Vec::new();
        let mut positions = FxHashMap::default();
        for change in &self.changes {
            let position = *positions.entry(likeness(change)).or_insert(groups.len());
            groups.resize(groups.len().max(position + 1), Vec::new());
            groups[position].push(change);
        }
        groups.into_iter().flat_map(summed).collect()
    }
}

/// What changes that are alike share: their kind, the op's name, and the words of their detail.
fn likeness(change: &Change) -> (&'static str, &str, Vec<&str>) {
    let op = change.subject.split(' ').next().unwrap_or_default();
    let words = change.detail.split([' ', '[', '(', '<']);
    let is_word = |word: &&str| word.starts_with(char::is_alphabetic);
    (change.kind.name(), op, words.filter(is_word).collect())
}

fn summed(group: Vec<&Change>) -> Vec<Change> {
    if group.len() <= MOST_LISTED {
        return group.into_iter().cloned().collect();
    }
    let first = group[0];
    vec![Change {
        detail: format!("{}; likewise {} more", first.detail, group.len() - 1),
        ..first.clone()
    }]
}

//! Looks up integer keys without a hash table, by an unrolled binary search.
//!
//! The search finds the rank of the last sorted key that is not above the wanted one, a bit at a time from the highest.
//! All wanted keys are searched at once, so the number of ops grows only with the logarithm of the table's size.

use crate::ir::Value;
use crate::ops::Builder;
use crate::tensor::Tensor;
use anyhow::Result;

/// The position of each wanted integer among `keys`, or their number where it is missing.
pub fn positions(b: &mut Builder, keys: &[i64], wanted: Value) -> Result<Value> {
    let entries = sorted_entries(keys);
    let sorted_keys = Tensor::vector(entries.iter().map(|entry| entry.key).collect());
    let sorted_keys = b.constant(sorted_keys.cast(b.dtype(wanted)));
    let positions: Vec<_> = entries.iter().map(|entry| entry.position).collect();
    let positions = b.ints(&positions);

    let mut rank = b.int(0);
    for bit in (0..entries.len().ilog2()).rev() {
        let probe = b.add(rank, 1i64 << bit)?;
        let key = b.gather(sorted_keys, probe, 0)?;
        let is_past = b.less(wanted, key)?;
        rank = b.select(is_past, rank, probe)?;
    }

    let key = b.gather(sorted_keys, rank, 0)?;
    let position = b.gather(positions, rank, 0)?;
    let is_found = b.equal(key, wanted)?;
    b.select(is_found, position, keys.len() as i64)
}

#[derive(Clone, Copy, Default)]
struct Entry {
    key: i64,
    position: i64,
}

/// Repeats the largest key up to a power of two, which keeps every probe in range.
fn sorted_entries(keys: &[i64]) -> Vec<Entry> {
    let mut entries: Vec<_> = keys
        .iter()
        .zip(0..)
        .map(|(&key, position)| Entry { key, position })
        .collect();
    entries.sort_by_key(|entry| entry.key);

    // Without any key, position 0 is the one that means "missing".
    let largest = entries.last().copied().unwrap_or_default();
    entries.resize(keys.len().next_power_of_two(), largest);
    entries
}

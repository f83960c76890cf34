//! Places buffers in one block of memory, as TFLite Micro's default planner does.
//!
//! Micro compares each buffer with all that it has placed. Here a binary tree over the steps keeps the addresses that are
//! taken, merged into ranges, so that a buffer meets only a few short lists of them.

use std::collections::BTreeMap;
use std::ops::Range;

/// A buffer that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
}

/// The size of the block. The largest buffer goes first, and of equal ones the last listed. Each takes the lowest gap that
/// is free for its lifetime.
pub fn extent(mut buffers: Vec<Buffer>) -> u64 {
    buffers.sort_by_key(|buffer| buffer.bytes);

    let mut block = Block::for_steps(
        buffers
            .iter()
            .map(|buffer| buffer.last + 1)
            .max()
            .unwrap_or(0),
    );
    let mut extent = 0;
    for buffer in buffers.iter().rev() {
        let offset = block.lowest_gap(buffer);
        block.take(buffer, offset);
        extent = extent.max(offset + buffer.bytes);
    }
    extent
}

/// Which addresses are taken at which steps.
pub struct Block {
    /// Node 1 spans all steps, the halves of node `n` are `2n` and `2n + 1`, and the last half of the nodes are single steps.
    nodes: Vec<Node>,
}

#[derive(Clone, Default)]
struct Node {
    /// By the buffers whose lifetimes have this node as one of their [`Block::parts`].
    throughout: Addresses,
    /// By those that have it, or a node below it, as one.
    at_some_step: Addresses,
}

impl Block {
    pub fn for_steps(count: usize) -> Block {
        Block {
            nodes: vec![Node::default(); 2 * count.next_power_of_two()],
        }
    }

    pub fn lowest_gap(&self, buffer: &Buffer) -> u64 {
        let parts = self.parts(buffer);
        let within = parts.iter().map(|&node| &self.nodes[node].at_some_step);
        let around = ancestors(&parts)
            .into_iter()
            .map(|node| &self.nodes[node].throughout);
        let taken: Vec<_> = within.chain(around).collect();

        let mut offset = 0;
        while let Some(end) = taken
            .iter()
            .filter_map(|own| own.end_of_overlap(offset..offset + buffer.bytes))
            .max()
        {
            offset = end;
        }
        offset
    }

    pub fn take(&mut self, buffer: &Buffer, offset: u64) {
        let range = offset..offset + buffer.bytes;
        let parts = self.parts(buffer);
        for &node in &parts {
            self.nodes[node].throughout.add(range.clone());
        }
        for node in ancestors(&parts).into_iter().chain(parts) {
            self.nodes[node].at_some_step.add(range.clone());
        }
    }

    /// The fewest nodes that make up the buffer's lifetime.
    fn parts(&self, buffer: &Buffer) -> Vec<usize> {
        let first_step = self.nodes.len() / 2;
        let mut start = first_step + buffer.first;
        let mut end = first_step + buffer.last + 1;
        let mut parts = Vec::new();
        while start < end {
            if start % 2 == 1 {
                parts.push(start);
            }
            if end % 2 == 1 {
                parts.push(end - 1);
            }
            start = start.div_ceil(2);
            end /= 2;
        }
        parts
    }
}

fn ancestors(nodes: &[usize]) -> Vec<usize> {
    let mut found = Vec::new();
    for &node in nodes {
        let earlier = found.len();
        let mut parent = node / 2;
        while parent > 0 && !found[..earlier].contains(&parent) {
            found.push(parent);
            parent /= 2;
        }
    }
    found
}

/// The end of each range by its start. No two touch.
#[derive(Clone, Default)]
struct Addresses(BTreeMap<u64, u64>);

impl Addresses {
    fn end_of_overlap(&self, range: Range<u64>) -> Option<u64> {
        let (_, &end) = self.0.range(..range.end).next_back()?;
        (end > range.start).then_some(end)
    }

    fn add(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back()
            && end >= range.start
        {
            if start <= range.start && range.end <= end {
                return;
            }
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        if !range.is_empty() {
            self.0.insert(range.start, range.end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_is_the_lowest_that_no_live_buffer_touches() {
        let mut random = fastrand::Rng::with_seed(0);
        for steps in 1..60 {
            let mut block = Block::for_steps(steps);
            let mut placed: Vec<(u64, Buffer)> = Vec::new();
            for _ in 0..30 {
                let first = random.usize(..steps);
                let buffer = Buffer {
                    bytes: random.u64(1..9),
                    first,
                    last: random.usize(first..steps),
                };
                let is_free = |offset: &u64| {
                    placed.iter().all(|(start, other)| {
                        other.last < buffer.first
                            || buffer.last < other.first
                            || start + other.bytes <= *offset
                            || offset + buffer.bytes <= *start
                    })
                };
                let lowest = (0..).find(is_free).unwrap();
                assert_eq!(block.lowest_gap(&buffer), lowest);
                block.take(&buffer, lowest);
                placed.push((lowest, buffer));
            }
        }
    }
}

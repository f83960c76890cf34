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

/// The offset of each buffer. Those that have one keep it. Of the others the largest goes first, and of equal ones the last
/// listed. Each takes the lowest gap that is free for its lifetime.
pub fn place(buffers: &[(Option<u64>, Buffer)]) -> Vec<u64> {
    let mut order: Vec<_> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| (buffers[index].0.is_some(), buffers[index].1.bytes));
    let mut block = Block::for_buffers(buffers.iter().map(|(_, buffer)| buffer));
    let mut offsets = vec![0; buffers.len()];
    for index in order.into_iter().rev() {
        let (given, buffer) = &buffers[index];
        offsets[index] = given.unwrap_or_else(|| block.lowest_gap(buffer, 0));
        block.take(buffer, offsets[index]);
    }
    offsets
}

/// How many addresses the buffers at these offsets take at each step.
pub fn taken_by_step(placed: &[(u64, Buffer)]) -> Vec<u64> {
    let mut block = Block::for_buffers(placed.iter().map(|(_, buffer)| buffer));
    placed
        .iter()
        .for_each(|(offset, buffer)| block.take(buffer, *offset));
    let first_step = block.nodes.len() / 2;
    let taken_at = |leaf: usize| {
        let mut taken = Addresses::default();
        for node in ancestors(&[leaf]).into_iter().chain([leaf]) {
            block.nodes[node]
                .throughout
                .0
                .iter()
                .for_each(|(&start, &end)| taken.add(start..end));
        }
        taken.0.iter().map(|(start, end)| end - start).sum()
    };
    (first_step..block.nodes.len()).map(taken_at).collect()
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
    pub fn for_buffers<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> Block {
        Block::for_steps(buffers.map(|buffer| buffer.last + 1).max().unwrap_or(0))
    }

    fn for_steps(count: usize) -> Block {
        Block {
            nodes: vec![Node::default(); 2 * count.next_power_of_two()],
        }
    }

    /// From `offset` on.
    pub fn lowest_gap(&self, buffer: &Buffer, mut offset: u64) -> u64 {
        let parts = self.parts(buffer);
        let within = parts.iter().map(|&node| &self.nodes[node].at_some_step);
        let around = ancestors(&parts)
            .into_iter()
            .map(|node| &self.nodes[node].throughout);
        let taken: Vec<_> = within.chain(around).collect();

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
                assert_eq!(block.lowest_gap(&buffer, 0), lowest);
                block.take(&buffer, lowest);
                placed.push((lowest, buffer));
            }
        }
    }
}

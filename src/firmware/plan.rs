//! Places buffers in one block of memory, as TFLite Micro's default planner does.

/// A buffer that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
}

impl Buffer {
    fn is_live_with(&self, other: &Buffer) -> bool {
        other.first <= self.last && self.first <= other.last
    }
}

struct Placement {
    offset: u64,
    buffer: Buffer,
}

impl Placement {
    fn end(&self) -> u64 {
        self.offset + self.buffer.bytes
    }
}

/// The size of the block. The largest buffer goes first, and of equal ones the last listed. Each takes the lowest gap that
/// is free for its lifetime. A better plan would be of no use: the device makes its own.
pub fn extent(mut buffers: Vec<Buffer>) -> u64 {
    buffers.sort_by_key(|buffer| buffer.bytes);

    let mut placed = Vec::new();
    for buffer in buffers.into_iter().rev() {
        let offset = lowest_gap(&placed, &buffer);
        let position = placed.partition_point(|other| other.offset <= offset);
        placed.insert(position, Placement { offset, buffer });
    }
    placed.iter().map(Placement::end).max().unwrap_or(0)
}

/// `placed` is sorted by offset.
fn lowest_gap(placed: &[Placement], buffer: &Buffer) -> u64 {
    let mut offset = 0;
    for other in placed {
        if !other.buffer.is_live_with(buffer) {
            continue;
        }
        if other.offset >= offset + buffer.bytes {
            break;
        }
        offset = other.end().max(offset);
    }
    offset
}

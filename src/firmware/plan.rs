//! Places buffers in one block of memory, as TFLite Micro's default planner does.

/// A buffer that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
}

/// The largest buffer goes first, and of equal ones the last listed. Each takes the lowest gap that is free for its
/// lifetime. A better plan would be of no use: the device makes its own.
pub fn extent(mut buffers: Vec<Buffer>) -> u64 {
    buffers.sort_by_key(|buffer| buffer.bytes);
    let mut placed: Vec<(u64, Buffer)> = Vec::new();
    for buffer in buffers.into_iter().rev() {
        let mut offset = 0;
        for (start, other) in placed
            .iter()
            .filter(|(_, other)| other.first <= buffer.last && buffer.first <= other.last)
        {
            if *start >= offset + buffer.bytes {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        placed.insert(
            placed.partition_point(|&(start, _)| start <= offset),
            (offset, buffer),
        );
    }
    placed
        .iter()
        .map(|(offset, buffer)| offset + buffer.bytes)
        .max()
        .unwrap_or(0)
}

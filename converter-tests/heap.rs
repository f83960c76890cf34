//! The command's allocator, as the allocator of this test.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[path = "../src/heap.rs"]
mod heap;

use std::sync::mpsc::sync_channel;

/// Each block is filled with its own mark, so an overlap or a bad move shows.
fn is_intact((mark, block): &(u8, Vec<u8>)) -> bool {
    *block == vec![*mark; block.len()]
}

#[test]
fn blocks_keep_their_content_across_threads_and_past_the_end_of_the_pool() {
    let from_before = (7, vec![7; 40]);
    heap::prepare();
    let (sender, receiver) = sync_channel(64);
    std::thread::scope(|scope| {
        for thread in 0..2_usize {
            let sender = sender.clone();
            scope.spawn(move || {
                let mut blocks: Vec<_> = (0..251).map(|mark| (mark, Vec::new())).collect();
                for turn in 0..50_000_usize {
                    let scrambled = (turn * 2 + thread).wrapping_mul(2_654_435_761) >> 7;
                    let (mark, block) = &mut blocks[turn % 251];
                    block.resize(scrambled % 700, *mark);
                    block.shrink_to_fit();
                    assert!(is_intact(&blocks[turn % 251]));
                    if scrambled % 5 == 0 {
                        sender.send(blocks[turn % 251].clone()).unwrap();
                    }
                }
            });
        }
        drop(sender);
        assert!(receiver.iter().all(|block| is_intact(&block)));
    });
    let many: Vec<_> = (0..600_000)
        .map(|index| (index as u8 | 1, vec![index as u8 | 1; 500]))
        .collect();
    assert!(many.iter().all(is_intact) && is_intact(&from_before));
}

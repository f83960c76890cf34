//! Changes to raw bytes, which know nothing of the format.

use super::{Random, pick};

const LONGEST_RUN: usize = 16;
/// For offsets and lengths in binary formats.
const WORDS: [i32; 7] = [0, 1, 2, 5, -1, i32::MAX, i32::MIN];
/// For digits in text formats.
const NUMBERS: [&str; 6] = [
    "0",
    "-1",
    "7",
    "2147483647",
    "4294967296",
    "9223372036854775807",
];

pub fn damaged(seed: &[u8], random: &mut Random) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for _ in 0..1 + random.below(3) {
        damage_once(&mut bytes, seed, random);
    }
    bytes
}

fn damage_once(bytes: &mut Vec<u8>, seed: &[u8], random: &mut Random) {
    let at = random.below(bytes.len() + 1);
    let donor = &seed[random.below(seed.len())..];
    let len = 1 + random.below(LONGEST_RUN);
    let Some(&byte) = bytes.get(at) else {
        return;
    };

    match random.below(16) {
        0 => bytes.truncate(at),
        1 => {
            let end = (at + len).min(bytes.len());
            bytes.drain(at..end);
        }
        2 => {
            bytes.splice(at..at, donor.iter().take(len).copied());
        }
        3..=5 => {
            let start = at - at % size_of::<i32>();
            let end = (start + size_of::<i32>()).min(bytes.len());
            bytes.splice(start..end, pick(&WORDS, random).to_le_bytes());
        }
        6..=9 if byte.is_ascii_digit() => {
            bytes.splice(at..=at, pick(&NUMBERS, random).bytes());
        }
        6..=9 => bytes[at] = byte.wrapping_add_signed(*pick(&[1, -1], random)),
        10..=12 => bytes[at] = donor[0],
        _ => bytes[at] ^= 1 << random.below(8),
    }
}

//! Reads the sorted key-value table in which a checkpoint keeps its index.
//!
//! It is LevelDB's format. A footer points to an index block, whose values point to the data blocks. In a block, each key
//! is stored as what it adds to a prefix of the key before it.

use anyhow::{Context, Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;
use prost::encoding::decode_varint;

const FOOTER_BYTES: usize = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
/// A block ends with its kind of compression and a checksum.
const TRAILER_BYTES: usize = 5;
const UNCOMPRESSED: u8 = 0;
const SNAPPY: u8 = 1;
/// Bounds both a decompressed block and the keys that its shared prefixes expand to.
const MAX_EXPANDED_BYTES: usize = 1 << 28;

/// TensorFlow stores a CRC rotated and offset, so that data which holds CRCs checksums well.
pub fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

type Entries = Vec<(Vec<u8>, Bytes)>;

pub fn entries(file: &Bytes) -> Result<Entries> {
    let footer_start = file
        .len()
        .checked_sub(FOOTER_BYTES)
        .context("it is cut short")?;
    let mut footer = file.slice(footer_start..);
    let magic = LittleEndian::read_u64(&footer[FOOTER_BYTES - size_of::<u64>()..]);
    ensure!(magic == MAGIC, "it does not end as a checkpoint index does");
    let _metadata = Handle::read(&mut footer)?;
    let index = Handle::read(&mut footer)?;

    let mut entries = Vec::new();
    let mut end = 0;
    for (_, mut value) in block(file, index)? {
        let handle = Handle::read(&mut value)?;
        ensure!(handle.offset >= end, "its blocks overlap");
        end = handle.offset.saturating_add(handle.size);
        entries.extend(block(file, handle)?);
    }
    Ok(entries)
}

/// Where a block lies, without its trailer.
struct Handle {
    offset: usize,
    size: usize,
}

impl Handle {
    fn read(bytes: &mut Bytes) -> Result<Handle> {
        let mut next = || number(bytes).context("a number in it is cut short");
        Ok(Handle {
            offset: next()?,
            size: next()?,
        })
    }
}

fn number(bytes: &mut Bytes) -> Option<usize> {
    decode_varint(bytes).ok()?.try_into().ok()
}

fn take(bytes: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= bytes.len()).then(|| bytes.split_to(len))
}

fn block(file: &Bytes, Handle { offset, size }: Handle) -> Result<Entries> {
    let end = offset.saturating_add(size).saturating_add(TRAILER_BYTES);
    let stored = file.get(offset..end).context("a block is cut short")?;
    let (checked, checksum) = stored.split_at(size + 1);
    ensure!(
        mask(crc32c::crc32c(checked)) == LittleEndian::read_u32(checksum),
        "a block fails its checksum"
    );

    let content = match checked[size] {
        UNCOMPRESSED => file.slice(offset..offset + size),
        SNAPPY => decompress(&stored[..size])?,
        other => bail!("a block has the unknown compression {other}"),
    };
    block_entries(content).context("a block is malformed")
}

fn decompress(block: &[u8]) -> Result<Bytes> {
    let len = snap::raw::decompress_len(block)?;
    ensure!(
        len <= MAX_EXPANDED_BYTES,
        "a block is past the limit of {MAX_EXPANDED_BYTES} decompressed bytes"
    );
    Ok(snap::raw::Decoder::new().decompress_vec(block)?.into())
}

fn block_entries(mut content: Bytes) -> Option<Entries> {
    // It ends with offsets for a binary search, and their count.
    let offset_count = u32::from_le_bytes(*content.last_chunk()?) as usize;
    let tail_bytes = offset_count.checked_add(1)?.checked_mul(size_of::<u32>())?;
    content.truncate(content.len().checked_sub(tail_bytes)?);

    let mut entries = Entries::new();
    let mut key_bytes = 0;
    while !content.is_empty() {
        let shared_len = number(&mut content)?;
        let own_len = number(&mut content)?;
        let value_len = number(&mut content)?;
        let previous_key = entries.last().map_or(&[][..], |(key, _)| key);
        let key = [
            previous_key.get(..shared_len)?,
            &take(&mut content, own_len)?,
        ]
        .concat();
        key_bytes += key.len();
        if key_bytes > MAX_EXPANDED_BYTES {
            return None;
        }
        entries.push((key, take(&mut content, value_len)?));
    }
    Some(entries)
}

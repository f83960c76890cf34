//! Reads the sorted key-value table in which a checkpoint keeps its index.

use anyhow::{Context, Result, bail, ensure};
use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;
use prost::encoding::decode_varint;

const FOOTER_BYTES: usize = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
const TRAILER_BYTES: usize = 5;
/// Bounds both a decompressed block and the keys that its shared prefixes expand to.
const MAX_EXPANDED_BYTES: usize = 1 << 28;

/// TensorFlow stores a CRC rotated and offset, so that data which holds CRCs checksums well.
pub fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

pub fn entries(file: &Bytes) -> Result<Vec<(Vec<u8>, Bytes)>> {
    let footer_start = file
        .len()
        .checked_sub(FOOTER_BYTES)
        .context("it is cut short")?;
    let mut footer = file.slice(footer_start..);
    ensure!(
        LittleEndian::read_u64(&footer[FOOTER_BYTES - 8..]) == MAGIC,
        "it does not end as a checkpoint index does"
    );
    let _metadata = handle(&mut footer)?;
    let (mut entries, mut end) = (Vec::new(), 0);
    for (_, mut value) in block(file, handle(&mut footer)?)? {
        let (offset, size) = handle(&mut value)?;
        ensure!(offset >= end, "its blocks overlap");
        end = offset.saturating_add(size);
        entries.extend(block(file, (offset, size))?);
    }
    Ok(entries)
}

fn number(bytes: &mut Bytes) -> Result<usize> {
    decode_varint(bytes)
        .ok()
        .and_then(|value| value.try_into().ok())
        .context("a number in it is cut short")
}

fn handle(bytes: &mut Bytes) -> Result<(usize, usize)> {
    Ok((number(bytes)?, number(bytes)?))
}

fn block(file: &Bytes, (offset, size): (usize, usize)) -> Result<Vec<(Vec<u8>, Bytes)>> {
    let stored = file
        .get(offset..offset.saturating_add(size).saturating_add(TRAILER_BYTES))
        .context("a block is cut short")?;
    let (checked, checksum) = stored.split_at(size + 1);
    ensure!(
        mask(crc32c::crc32c(checked)) == LittleEndian::read_u32(checksum),
        "a block fails its checksum"
    );
    let content = match checked[size] {
        0 => file.slice(offset..offset + size),
        1 => {
            let len = snap::raw::decompress_len(&stored[..size])?;
            ensure!(
                len <= MAX_EXPANDED_BYTES,
                "a block is past the limit of {MAX_EXPANDED_BYTES} decompressed bytes"
            );
            snap::raw::Decoder::new()
                .decompress_vec(&stored[..size])?
                .into()
        }
        other => bail!("a block has the unknown compression {other}"),
    };
    block_entries(content).context("a block is malformed")
}

fn block_entries(mut content: Bytes) -> Option<Vec<(Vec<u8>, Bytes)>> {
    let restarts = u32::from_le_bytes(*content.last_chunk()?) as usize;
    content.truncate(
        content
            .len()
            .checked_sub(restarts.checked_add(1)?.checked_mul(4)?)?,
    );
    let (mut entries, mut key_bytes) = (Vec::<(Vec<u8>, Bytes)>::new(), 0);
    while !content.is_empty() {
        let [shared, unshared, value_len] = [(); 3].map(|()| number(&mut content).ok());
        let mut next = |len: usize| (len <= content.len()).then(|| content.split_to(len));
        let prefix = entries
            .last()
            .map_or(&[][..], |entry| &entry.0)
            .get(..shared?)?;
        let key = [prefix, &next(unshared?)?].concat();
        key_bytes = Some(key_bytes + key.len()).filter(|&total| total <= MAX_EXPANDED_BYTES)?;
        entries.push((key, next(value_len?)?));
    }
    Some(entries)
}

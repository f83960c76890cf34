//! The zip archive of labels and other files that task metadata appends to a model.
//!
//! A zip archive is its members, then a central directory with an entry for each, then an end record. The offsets in the
//! last two count from the start of the whole file, so moving the archive means rewriting them. An archive in the
//! zip64 format keeps its offsets elsewhere, and is packed again in the plain one.

use anyhow::{Context, Result};
use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;
use std::io::Cursor;
use zip::{ZipArchive, ZipWriter};

/// In place of an offset that a zip64 record holds.
const SEE_ZIP64: u32 = u32::MAX;

/// The layout of the end record, which only a comment may follow.
mod end_record {
    pub const MARK: &[u8] = b"PK\x05\x06";
    pub const DIRECTORY_LEN: usize = 12;
    pub const DIRECTORY_OFFSET: usize = 16;
    pub const COMMENT_LEN: usize = 20;
    pub const BYTES: usize = 22;
}

/// The layout of a directory entry, which a name, extra fields and a comment follow.
mod entry {
    pub const MARK: &[u8] = b"PK\x01\x02";
    pub const NAME_LEN: usize = 28;
    pub const EXTRA_LEN: usize = 30;
    pub const COMMENT_LEN: usize = 32;
    pub const MEMBER_OFFSET: usize = 42;
    pub const BYTES: usize = 46;
}

/// The archive at the end of `file`, with offsets that count from its own start. One that cannot be read is an error.
pub fn find(file: &[u8]) -> Result<Option<Bytes>> {
    if find_end_record(file).is_none() {
        return Ok(None);
    }
    if let Some(plain) = find_plain(file) {
        return Ok(Some(plain));
    }

    let mut archive = ZipArchive::new(Cursor::new(file))?;
    if archive.is_empty() {
        return Ok(None);
    }
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        writer.raw_copy_file(archive.by_index_raw(index)?)?;
    }
    let packed = writer.finish()?.into_inner();
    let plain = find_plain(&packed).context("it is too large for the plain zip format")?;
    Ok(Some(plain))
}

fn find_plain(file: &[u8]) -> Option<Bytes> {
    let directory = Directory::find(file)?;
    let member_offsets = directory
        .member_offset_fields
        .iter()
        .map(|&at| read_u32(file, at));
    let own_offset = read_u32(file, directory.own_offset_field);
    if own_offset == SEE_ZIP64 || member_offsets.clone().any(|offset| offset == SEE_ZIP64) {
        return None;
    }
    let first_member = member_offsets.min()?;

    // The stated offsets need not be positions in this file, so only their difference is trusted.
    let members_len = own_offset.checked_sub(first_member)?;
    let start = directory.start.checked_sub(members_len as usize)?;
    moved(&file[start..], -i64::from(first_member)).map(Bytes::from)
}

/// `None` if an offset would not fit its 32 bits.
pub fn moved(archive: &[u8], distance: i64) -> Option<Vec<u8>> {
    let directory = Directory::find(archive)?;
    let mut fields = directory.member_offset_fields;
    fields.push(directory.own_offset_field);

    let mut moved = archive.to_vec();
    for at in fields {
        let offset = i64::from(read_u32(archive, at)) + distance;
        LittleEndian::write_u32(&mut moved[at..], offset.try_into().ok()?);
    }
    Some(moved)
}

/// Where the central directory starts, and where the offsets are stored.
struct Directory {
    start: usize,
    member_offset_fields: Vec<usize>,
    own_offset_field: usize,
}

impl Directory {
    fn find(bytes: &[u8]) -> Option<Directory> {
        let end = find_end_record(bytes)?;
        let len = read_u32(bytes, end + end_record::DIRECTORY_LEN);
        let start = end.checked_sub(len as usize)?;

        let mut member_offset_fields = Vec::new();
        let mut at = start;
        while at < end {
            member_offset_fields.push(at + entry::MEMBER_OFFSET);
            at += entry_len(&bytes[at..end])?;
        }
        Some(Directory {
            start,
            member_offset_fields,
            own_offset_field: end + end_record::DIRECTORY_OFFSET,
        })
    }
}

/// Searches backwards for a record whose comment ends just where the bytes do.
fn find_end_record(bytes: &[u8]) -> Option<usize> {
    let latest = bytes.len().checked_sub(end_record::BYTES)?;
    let earliest = latest.saturating_sub(u16::MAX.into());
    (earliest..=latest).rfind(|&at| {
        bytes[at..].starts_with(end_record::MARK)
            && read_len(bytes, at + end_record::COMMENT_LEN) == latest - at
    })
}

/// `None` if `bytes` does not start with an entry.
fn entry_len(bytes: &[u8]) -> Option<usize> {
    if bytes.len() < entry::BYTES || !bytes.starts_with(entry::MARK) {
        return None;
    }

    let name = read_len(bytes, entry::NAME_LEN);
    let extra = read_len(bytes, entry::EXTRA_LEN);
    let comment = read_len(bytes, entry::COMMENT_LEN);
    Some(entry::BYTES + name + extra + comment)
}

fn read_len(bytes: &[u8], at: usize) -> usize {
    LittleEndian::read_u16(&bytes[at..]).into()
}

fn read_u32(bytes: &[u8], at: usize) -> u32 {
    LittleEndian::read_u32(&bytes[at..])
}

//! The zip archive of labels and other files that task metadata appends to a model.
//!
//! Its offsets count from the start of the whole file, so moving it means rewriting them.

use byteorder::{ByteOrder, LittleEndian};
use bytes::Bytes;

const END_MARK: &[u8] = b"PK\x05\x06";
const END_BYTES: usize = 22;
const ENTRY_MARK: &[u8] = b"PK\x01\x02";
const ENTRY_BYTES: usize = 46;

/// The archive at the end of `file`, with offsets that count from its own start.
pub fn find(file: &[u8]) -> Option<Bytes> {
    let (directory, fields) = offset_fields(file)?;
    let (declared, entries) = fields.split_last()?;
    let first = entries
        .iter()
        .map(|&at| LittleEndian::read_u32(&file[at..]))
        .min()?;
    let before_directory = LittleEndian::read_u32(&file[*declared..]).checked_sub(first)?;
    moved(
        &file[directory.checked_sub(before_directory as usize)?..],
        -i64::from(first),
    )
    .map(Bytes::from)
}

/// `None` if an offset would not fit its 32 bits.
pub fn moved(archive: &[u8], distance: i64) -> Option<Vec<u8>> {
    let mut moved = archive.to_vec();
    for at in offset_fields(archive)?.1 {
        let offset = i64::from(LittleEndian::read_u32(&archive[at..])) + distance;
        LittleEndian::write_u32(&mut moved[at..], offset.try_into().ok()?);
    }
    Some(moved)
}

/// Where the directory starts, and where each offset is stored: those of the files, then the directory's own.
fn offset_fields(bytes: &[u8]) -> Option<(usize, Vec<usize>)> {
    let last = bytes.len().checked_sub(END_BYTES)?;
    let ends_here = |&at: &usize| {
        bytes[at..].starts_with(END_MARK)
            && usize::from(LittleEndian::read_u16(&bytes[at + 20..])) == last - at
    };
    let end = (last.saturating_sub(u16::MAX.into())..=last)
        .rev()
        .find(ends_here)?;
    let directory = end.checked_sub(LittleEndian::read_u32(&bytes[end + 12..]) as usize)?;
    let (mut at, mut fields) = (directory, Vec::new());
    while at < end {
        let entry = bytes[at..end]
            .get(..ENTRY_BYTES)
            .filter(|entry| entry.starts_with(ENTRY_MARK))?;
        fields.push(at + 42);
        at += ENTRY_BYTES
            + [28, 30, 32]
                .map(|field| usize::from(LittleEndian::read_u16(&entry[field..])))
                .iter()
                .sum::<usize>();
    }
    fields.push(end + 16);
    Some((directory, fields))
}

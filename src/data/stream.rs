//! Reads an array in a file piece by piece, so that memory does not grow with its length.

use super::npy::Header;
use crate::tensor::{Tensor, checked_len};
use anyhow::{Result, anyhow};
use bytes::{Buf, Bytes};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use zip::ZipArchive;

const CHUNK_BYTES: u64 = 256 << 10;
/// Streaming a smaller file is not worth a thread, and each stream reads the whole list of an archive's members.
const LEAST_BYTES: u64 = 1 << 20;
const MOST_MEMBERS: usize = 64;

#[derive(Clone)]
pub struct Stream {
    pub header: Header,
    path: PathBuf,
    /// Its index, if the file is an archive.
    member: Option<usize>,
}

/// The arrays of a file, with their names. `None` for a file to be read whole, which also tells what is wrong with a
/// faulty one: a small file, a pipe, or an array in Fortran order, whose samples are spread all over it.
pub fn streams(path: &Path) -> Option<Vec<(String, Stream)>> {
    let stream = |content: &mut dyn Read, size: u64, member| {
        let header = Header::read(content)
            .ok()
            .filter(|header| !header.is_fortran)?;
        let bytes = header
            .shape
            .iter()
            .try_fold(header.element_bytes, |bytes, &extent| {
                bytes.checked_mul(extent.max(1))
            })?;
        (header.len.checked_add(bytes as u64)? <= size).then(|| Stream {
            header,
            path: path.into(),
            member,
        })
    };
    let size = path
        .metadata()
        .ok()
        .filter(|metadata| metadata.is_file())?
        .len();
    let mut file = BufReader::new(File::open(path).ok()?);
    if let Some(only) = stream(&mut file, size, None) {
        return (size >= LEAST_BYTES).then(|| vec![(String::new(), only)]);
    }
    let mut archive = ZipArchive::new(file).ok()?;
    let count = archive.len();
    if count > MOST_MEMBERS
        || archive
            .decompressed_size()
            .is_some_and(|size| size < LEAST_BYTES.into())
    {
        return None;
    }
    let member = |index| {
        let mut member = archive.by_index(index).ok()?;
        let (name, size) = (
            member.name().trim_end_matches(".npy").to_string(),
            member.size(),
        );
        Some((name, stream(&mut member, size, Some(index))?))
    };
    (0..count).map(member).collect()
}

impl Stream {
    /// The first `count` tensors of `shape` that the elements make.
    pub fn pieces(
        &self,
        count: usize,
        shape: Vec<usize>,
    ) -> impl Iterator<Item = Result<Tensor>> + use<> {
        let (header, mut content) = (self.header.clone(), self.content());
        (0..count).map(move |index| {
            let damaged = |error: io::Error| anyhow!("it is damaged: {error}");
            let mut next =
                |len: u64, out: &mut dyn io::Write| io::copy(&mut (&mut content).take(len), out);
            next(if index == 0 { header.len } else { 0 }, &mut io::sink()).map_err(damaged)?;
            let mut bytes = Vec::new();
            next(
                (checked_len(&shape)? * header.element_bytes) as u64,
                &mut bytes,
            )
            .map_err(damaged)?;
            // Reading to the end tests the checksum.
            next(
                if index + 1 == count { u64::MAX } else { 0 },
                &mut io::sink(),
            )
            .map_err(damaged)?;
            header.elements(&shape, bytes.into())
        })
    }

    /// A thread reads and unpacks a little ahead. It ends when the result is dropped.
    fn content(&self) -> Content {
        let (path, member, (sender, chunks)) =
            (self.path.clone(), self.member, mpsc::sync_channel(2));
        std::thread::spawn(move || {
            let send = |content: &mut dyn Read| loop {
                let mut chunk = Vec::new();
                if content.take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0
                    || sender.send(Ok(chunk.into())).is_err()
                {
                    return Ok(());
                }
            };
            let outcome = File::open(path)
                .map(BufReader::new)
                .and_then(|mut file| match member {
                    Some(index) => send(&mut ZipArchive::new(file)?.by_index(index)?),
                    None => send(&mut file),
                });
            outcome.unwrap_or_else(|error| drop(sender.send(Err(error))));
        });
        Content {
            chunks,
            current: Bytes::new(),
        }
    }
}

struct Content {
    chunks: Receiver<io::Result<Bytes>>,
    current: Bytes,
}

impl Read for Content {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.chunks.recv().unwrap_or(Ok(Bytes::new()))?;
        }
        (&mut self.current).reader().read(out)
    }
}

//! Reads an array in a file sample by sample, so that memory does not grow with its length.
//!
//! A thread reads and unpacks the file a little ahead, and sends it on in chunks.

use super::cut::Cut;
use super::npy::{Header, array_name};
use crate::tensor::{Tensor, checked_len};
use anyhow::{Result, anyhow};
use bytes::{Buf, Bytes};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use zip::ZipArchive;

const CHUNK_BYTES: u64 = 256 << 10;
const CHUNKS_AHEAD: usize = 2;
/// Streaming a smaller file is not worth a thread.
const LEAST_BYTES: u64 = 1 << 20;
/// Each stream reads the whole list of an archive's members.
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
    let metadata = path.metadata().ok()?;
    if !metadata.is_file() {
        return None;
    }

    let mut file = BufReader::new(File::open(path).ok()?);
    let Some(header) = streamable_header(&mut file, metadata.len()) else {
        return streams_in_archive(path, ZipArchive::new(file).ok()?);
    };
    let only = Stream {
        header,
        path: path.into(),
        member: None,
    };
    (metadata.len() >= LEAST_BYTES).then(|| vec![(String::new(), only)])
}

fn streams_in_archive(
    path: &Path,
    mut archive: ZipArchive<BufReader<File>>,
) -> Option<Vec<(String, Stream)>> {
    let is_small = archive
        .decompressed_size()
        .is_some_and(|size| size < LEAST_BYTES.into());
    if is_small || archive.len() > MOST_MEMBERS {
        return None;
    }

    let mut streams = Vec::new();
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).ok()?;
        let size = member.size();
        let stream = Stream {
            header: streamable_header(&mut member, size)?,
            path: path.into(),
            member: Some(index),
        };
        streams.push((array_name(member.name()), stream));
    }
    Some(streams)
}

/// The header of an array in row-major order whose elements all lie within `size` bytes.
fn streamable_header(content: &mut dyn Read, size: u64) -> Option<Header> {
    let header = Header::read(content).ok()?;
    let mut data_bytes = header.element_bytes;
    for &extent in &header.shape {
        data_bytes = data_bytes.checked_mul(extent.max(1))?;
    }
    let is_complete = header.len.checked_add(data_bytes as u64)? <= size;
    (is_complete && !header.is_fortran).then_some(header)
}

impl Stream {
    pub fn samples(&self, cut: Cut) -> impl Iterator<Item = Result<Tensor>> + use<> {
        let header = self.header.clone();
        let mut content = self.read_ahead();
        (0..cut.count).map(move |index| {
            if index == 0 {
                content.copy(header.len, &mut io::sink())?;
            }
            let mut bytes = Vec::new();
            let sample_bytes = checked_len(&cut.shape)? * header.element_bytes;
            content.copy(sample_bytes as u64, &mut bytes)?;
            if index + 1 == cut.count {
                // Reading to the end tests the checksum.
                content.copy(u64::MAX, &mut io::sink())?;
            }
            header.elements(&cut.shape, bytes.into())
        })
    }

    /// The thread ends when the result is dropped.
    fn read_ahead(&self) -> Content {
        let stream = self.clone();
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        std::thread::spawn(move || {
            if let Err(error) = stream.send(&sender) {
                // A reader that has gone needs no error.
                let _ = sender.send(Err(error));
            }
        });
        Content {
            chunks,
            current: Bytes::new(),
        }
    }

    fn send(&self, sender: &SyncSender<io::Result<Bytes>>) -> io::Result<()> {
        let file = BufReader::new(File::open(&self.path)?);
        match self.member {
            Some(index) => send_chunks(ZipArchive::new(file)?.by_index(index)?, sender),
            None => send_chunks(file, sender),
        }
    }
}

fn send_chunks(mut content: impl Read, sender: &SyncSender<io::Result<Bytes>>) -> io::Result<()> {
    loop {
        let mut chunk = Vec::new();
        content.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)?;
        if chunk.is_empty() || sender.send(Ok(chunk.into())).is_err() {
            return Ok(());
        }
    }
}

/// The receiving end of the chunks.
struct Content {
    chunks: Receiver<io::Result<Bytes>>,
    current: Bytes,
}

impl Content {
    /// Passes on the next `len` bytes, or as many as are left.
    fn copy(&mut self, len: u64, out: &mut dyn Write) -> Result<()> {
        io::copy(&mut self.take(len), out).map_err(|error| anyhow!("it is damaged: {error}"))?;
        Ok(())
    }
}

impl Read for Content {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.chunks.recv().unwrap_or(Ok(Bytes::new()))?;
        }
        (&mut self.current).reader().read(out)
    }
}

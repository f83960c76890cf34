//! The numbers, lists and sections that bytecode is made of.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

const ALIGNED_SECTION: u8 = 0x80;
const FILLER: u8 = 0xcb;

#[derive(Clone, Default)]
pub struct Cursor {
    rest: Bytes,
    /// Within the file.
    offset: usize,
}

impl Cursor {
    pub fn new(file: Bytes) -> Cursor {
        Cursor {
            rest: file,
            offset: 0,
        }
    }

    pub fn rest(&self) -> &Bytes {
        &self.rest
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn take(&mut self, len: usize) -> Result<Cursor> {
        ensure!(len <= self.rest.len(), "it ends too early");
        let taken = Cursor {
            rest: self.rest.split_to(len),
            offset: self.offset,
        };
        self.offset += len;
        Ok(taken)
    }

    pub fn byte(&mut self) -> Result<u8> {
        let byte = bytes::Buf::try_get_u8(&mut self.rest)
            .ok()
            .context("it ends too early")?;
        self.offset += 1;
        Ok(byte)
    }

    /// The trailing zeros of the first byte count the bytes that follow.
    pub fn number(&mut self) -> Result<u64> {
        let first = self.byte()?;
        let further = first.trailing_zeros();
        let mut bits = u128::from(first);
        for place in 1..=further {
            bits |= u128::from(self.byte()?) << (8 * place);
        }
        Ok((bits >> (further + 1).min(8)) as u64)
    }

    /// The lowest bit is the sign.
    pub fn signed(&mut self) -> Result<i64> {
        let number = self.number()?;
        Ok((number >> 1) as i64 ^ -((number & 1) as i64))
    }

    pub fn index(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.number()?)?)
    }

    pub fn flagged(&mut self) -> Result<(usize, bool)> {
        let number = self.index()?;
        Ok((number >> 1, number & 1 != 0))
    }

    /// Of things that follow, each of which takes at least a byte.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.index()?;
        ensure!(count <= self.rest.len(), "it ends too early");
        Ok(count)
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Cursor) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    /// A length and that many bytes.
    pub fn blob(&mut self) -> Result<Cursor> {
        let len = self.index()?;
        self.take(len)
    }

    /// Its id and its content.
    pub fn section(&mut self) -> Result<(u8, Cursor)> {
        let id = self.byte()?;
        let len = self.index()?;
        if id & ALIGNED_SECTION != 0 {
            let alignment = self.index()?.max(1);
            while !self.offset.is_multiple_of(alignment) {
                ensure!(self.byte()? == FILLER, "a section is not aligned");
            }
        }
        Ok((id & !ALIGNED_SECTION, self.take(len)?))
    }
}

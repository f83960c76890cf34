//! Access to a flatbuffer's tables that checks every offset.

use anyhow::{Context, Result};
use bytemuck::Pod;
use bytes::Bytes;
use std::cell::Cell;

const DAMAGED: &str = "an offset points outside the file";

pub struct File {
    pub bytes: Bytes,
    /// Tables may share their parts, so a small file could otherwise describe a huge model.
    budget: Cell<usize>,
}

impl File {
    pub fn new(bytes: Bytes) -> File {
        File {
            budget: Cell::new((1 << 20) + 16 * bytes.len()),
            bytes,
        }
    }

    pub fn root(&self) -> Result<Table<'_>> {
        self.table(self.follow(0)?)
    }

    pub fn spend(&self, amount: usize) -> Result<()> {
        self.budget.set(
            self.budget
                .get()
                .checked_sub(amount)
                .context("its parts are shared so often that it expands without bound")?,
        );
        Ok(())
    }

    pub fn slice(&self, at: usize, len: usize) -> Result<Bytes> {
        self.bytes
            .get(at..)
            .and_then(|rest| rest.get(..len))
            .map(|part| self.bytes.slice_ref(part))
            .context(DAMAGED)
    }

    fn scalar<T: Pod>(&self, at: usize) -> Result<T> {
        self.bytes
            .get(at..)
            .and_then(|rest| rest.get(..size_of::<T>()))
            .map(bytemuck::pod_read_unaligned)
            .context(DAMAGED)
    }

    fn follow(&self, at: usize) -> Result<usize> {
        Ok(at + self.scalar::<u32>(at)? as usize)
    }

    fn table(&self, at: usize) -> Result<Table<'_>> {
        self.spend(16)?;
        let vtable = at
            .checked_add_signed(-(self.scalar::<i32>(at)? as isize))
            .context(DAMAGED)?;
        Ok(Table {
            file: self,
            at,
            vtable,
            vtable_len: self.scalar(vtable)?,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Table<'a> {
    file: &'a File,
    at: usize,
    vtable: usize,
    vtable_len: u16,
}

impl<'a> Table<'a> {
    /// A vtable starts with two sizes, so the first field's slot is 4.
    pub const BEFORE_FIRST_SLOT: u16 = 2;
    fn field(&self, slot: u16) -> Result<Option<usize>> {
        let offset: u16 = if slot + 2 <= self.vtable_len {
            self.file.scalar(self.vtable + usize::from(slot))?
        } else {
            0
        };
        Ok((offset != 0).then(|| self.at + usize::from(offset)))
    }

    pub fn has(&self, slot: u16) -> Result<bool> {
        Ok(self.field(slot)?.is_some())
    }

    /// Whether a field after `slot` is set: one that a newer schema has added.
    pub fn has_any_after(&self, slot: u16) -> Result<bool> {
        (slot + 2..self.vtable_len.min(1024))
            .step_by(2)
            .try_fold(false, |found, slot| Ok(found || self.has(slot)?))
    }

    pub fn scalar<T: Pod>(&self, slot: u16, default: T) -> Result<T> {
        self.field(slot)?
            .map_or(Ok(default), |at| self.file.scalar(at))
    }

    pub fn table(&self, slot: u16) -> Result<Option<Table<'a>>> {
        self.field(slot)?
            .map(|at| self.file.table(self.file.follow(at)?))
            .transpose()
    }

    /// Where a vector's elements start, and their number. A missing vector is empty.
    fn span(&self, slot: u16) -> Result<(usize, usize)> {
        let Some(at) = self.field(slot)? else {
            return Ok((0, 0));
        };
        let start = self.file.follow(at)?;
        Ok((start + 4, self.file.scalar::<u32>(start)? as usize))
    }

    pub fn bytes(&self, slot: u16) -> Result<Bytes> {
        self.span(slot)
            .and_then(|(start, len)| self.file.slice(start, len))
    }

    pub fn text(&self, slot: u16) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.vector::<u8>(slot)?).into_owned())
    }

    pub fn vector<T: Pod>(&self, slot: u16) -> Result<Vec<T>> {
        let (start, len) = self.span(slot)?;
        let bytes = self.file.slice(start, len * size_of::<T>())?;
        self.file.spend(bytes.len())?;
        Ok(bytes
            .chunks_exact(size_of::<T>())
            .map(bytemuck::pod_read_unaligned)
            .collect())
    }

    pub fn ints(&self, slot: u16) -> Result<Vec<i64>> {
        Ok(self
            .vector::<i32>(slot)?
            .into_iter()
            .map(i64::from)
            .collect())
    }

    pub fn tables(&self, slot: u16) -> Result<Vec<Table<'a>>> {
        let (start, len) = self.span(slot)?;
        (0..len)
            .map(|index| self.file.table(self.file.follow(start + 4 * index)?))
            .collect()
    }
}

//! Access to a flatbuffer's tables that checks every offset.
//!
//! A table starts with the distance back to its vtable. The vtable has a slot for each field, with the field's offset in
//! the table, or zero where the field has its default. Fields that are tables, vectors or strings hold a forward offset.

use anyhow::{Context, Result};
use bytemuck::Pod;
use bytes::Bytes;
use std::cell::Cell;

const DAMAGED: &str = "an offset points outside the file";

const SLOT_BYTES: u16 = 2;
/// The size of an offset, and of the length in front of a vector.
const WORD_BYTES: usize = 4;
/// How much of a vtable is searched for unknown fields.
const MOST_VTABLE_BYTES: u16 = 1024;

// Reading a vector costs its bytes, and reading a table a fixed amount.
const BASE_BUDGET: usize = 1 << 20;
const BUDGET_PER_BYTE: usize = 16;
const TABLE_COST: usize = 16;

pub struct File {
    pub bytes: Bytes,
    /// Tables may share their parts, so a small file could otherwise describe a huge model.
    budget: Cell<usize>,
}

impl File {
    pub fn new(bytes: Bytes) -> File {
        File {
            budget: Cell::new(BASE_BUDGET + BUDGET_PER_BYTE * bytes.len()),
            bytes,
        }
    }

    pub fn root(&self) -> Result<Table<'_>> {
        self.table(self.follow(0)?)
    }

    pub fn spend(&self, amount: usize) -> Result<()> {
        let left = self.budget.get().checked_sub(amount);
        let left = left.context("its parts are shared so often that it expands without bound")?;
        self.budget.set(left);
        Ok(())
    }

    pub fn slice(&self, at: usize, len: usize) -> Result<Bytes> {
        Ok(self.bytes.slice_ref(self.part(at, len)?))
    }

    fn scalar<T: Pod>(&self, at: usize) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(self.part(at, size_of::<T>())?))
    }

    fn part(&self, at: usize, len: usize) -> Result<&[u8]> {
        let rest = self.bytes.get(at..).context(DAMAGED)?;
        rest.get(..len).context(DAMAGED)
    }

    /// Where the offset that is stored at `at` points.
    fn follow(&self, at: usize) -> Result<usize> {
        Ok(at + self.scalar::<u32>(at)? as usize)
    }

    fn table(&self, at: usize) -> Result<Table<'_>> {
        self.spend(TABLE_COST)?;

        let distance = self.scalar::<i32>(at)? as isize;
        let vtable = at.checked_add_signed(-distance).context(DAMAGED)?;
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

    /// The field's position in the file, if it is set.
    pub fn field(&self, slot: u16) -> Result<Option<usize>> {
        if slot + SLOT_BYTES > self.vtable_len {
            return Ok(None);
        }

        let offset: u16 = self.file.scalar(self.vtable + usize::from(slot))?;
        Ok((offset != 0).then(|| self.at + usize::from(offset)))
    }

    pub fn has(&self, slot: u16) -> Result<bool> {
        Ok(self.field(slot)?.is_some())
    }

    /// Whether a field after `slot` is set: one that a newer schema has added.
    pub fn has_any_after(&self, slot: u16) -> Result<bool> {
        let end = self.vtable_len.min(MOST_VTABLE_BYTES);
        for later in (slot + SLOT_BYTES..end).step_by(SLOT_BYTES.into()) {
            if self.has(later)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn scalar<T: Pod>(&self, slot: u16, default: T) -> Result<T> {
        match self.field(slot)? {
            Some(at) => self.file.scalar(at),
            None => Ok(default),
        }
    }

    pub fn table(&self, slot: u16) -> Result<Option<Table<'a>>> {
        let Some(at) = self.field(slot)? else {
            return Ok(None);
        };
        self.file.table(self.file.follow(at)?).map(Some)
    }

    /// Where a vector's elements start, and their number. A missing vector is empty.
    pub fn span(&self, slot: u16) -> Result<(usize, usize)> {
        let Some(at) = self.field(slot)? else {
            return Ok((0, 0));
        };
        let start = self.file.follow(at)?;
        let len: u32 = self.file.scalar(start)?;
        Ok((start + WORD_BYTES, len as usize))
    }

    pub fn bytes(&self, slot: u16) -> Result<Bytes> {
        let (start, len) = self.span(slot)?;
        self.file.slice(start, len)
    }

    pub fn text(&self, slot: u16) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.vector::<u8>(slot)?).into_owned())
    }

    pub fn vector<T: Pod>(&self, slot: u16) -> Result<Vec<T>> {
        let (start, len) = self.span(slot)?;
        let bytes = self.file.slice(start, len * size_of::<T>())?;
        self.file.spend(bytes.len())?;

        let elements = bytes.chunks_exact(size_of::<T>());
        Ok(elements.map(bytemuck::pod_read_unaligned).collect())
    }

    pub fn ints(&self, slot: u16) -> Result<Vec<i64>> {
        let narrow = self.vector::<i32>(slot)?;
        Ok(narrow.into_iter().map(i64::from).collect())
    }

    pub fn tables(&self, slot: u16) -> Result<Vec<Table<'a>>> {
        let (start, len) = self.span(slot)?;
        let mut tables = Vec::new();
        for index in 0..len {
            let at = self.file.follow(start + WORD_BYTES * index)?;
            tables.push(self.file.table(at)?);
        }
        Ok(tables)
    }
}

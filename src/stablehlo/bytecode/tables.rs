//! The sections of a file, split into their entries.

use super::MAGIC;
use super::cursor::Cursor;
use super::versions::OpKind;
use crate::error::{printable, unsupported};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::sync::Arc;

/// The first format that has each feature.
pub mod format {
    pub const DIALECT_VERSIONS: u64 = 1;
    pub const NESTED_SECTIONS: u64 = 2;
    pub const USE_ORDERS: u64 = 3;
    pub const OPTIONAL_LOCATIONS: u64 = 4;
    pub const PROPERTIES: u64 = 5;
    pub const NEWEST: u64 = 6;
}

mod section {
    pub const STRINGS: usize = 0;
    pub const DIALECTS: usize = 1;
    pub const ENTRIES: usize = 2;
    pub const ENTRY_SIZES: usize = 3;
    pub const OPS: usize = 4;
    pub const PROPERTIES: usize = 8;
    pub const COUNT: usize = 9;
}

/// An attribute or a type, not yet decoded.
pub struct Entry {
    /// `None` where it is stored as text, which only dialects that do not matter here do.
    pub dialect: Option<Arc<str>>,
    pub data: Cursor,
}

#[derive(Default)]
pub struct Tables {
    pub format: u64,
    strings: Vec<Arc<str>>,
    dialects: Vec<Arc<str>>,
    pub op_kinds: Vec<OpKind>,
    pub attrs: Vec<Entry>,
    pub types: Vec<Entry>,
    pub properties: Vec<Cursor>,
    pub ops: Cursor,
}

impl Tables {
    pub fn read(file: &Bytes) -> Result<Tables> {
        let mut data = Cursor::new(file.clone());
        let mut tables = Tables {
            format: read_header(&mut data)?,
            ..Tables::default()
        };
        let mut sections: [Cursor; section::COUNT] = Default::default();
        while !data.is_empty() {
            let (id, content) = data.section()?;
            *sections
                .get_mut(usize::from(id))
                .context("it has an unknown section")? = content;
        }

        tables.read_strings(&mut sections[section::STRINGS])?;
        tables.read_dialects(&mut sections[section::DIALECTS])?;
        tables.read_entries(
            &mut sections[section::ENTRY_SIZES].clone(),
            &mut sections[section::ENTRIES],
        )?;
        if !sections[section::PROPERTIES].is_empty() {
            tables.properties = sections[section::PROPERTIES].list(Cursor::blob)?;
        }
        tables.ops = sections[section::OPS].clone();
        Ok(tables)
    }

    pub fn string(&self, index: usize) -> Result<Arc<str>> {
        self.strings
            .get(index)
            .cloned()
            .context("a string is missing")
    }

    /// The lengths come last first, and count a closing NUL.
    fn read_strings(&mut self, data: &mut Cursor) -> Result<()> {
        for len in data.list(Cursor::index)?.into_iter().rev() {
            let string = data.take(len)?;
            self.strings
                .push(String::from_utf8_lossy(&string.rest()[..len.saturating_sub(1)]).into());
        }
        Ok(())
    }

    fn read_dialects(&mut self, data: &mut Cursor) -> Result<()> {
        for _ in 0..data.count()? {
            let (name, has_version) = if self.format >= format::DIALECT_VERSIONS {
                data.flagged()?
            } else {
                (data.index()?, false)
            };
            if has_version {
                data.section()?;
            }
            self.dialects.push(self.string(name)?);
        }
        if self
            .dialects
            .iter()
            .any(|name| matches!(&**name, "stablehlo" | "mhlo"))
        {
            unsupported!(
                "its bytecode is of the unversioned dialect, which only the compiler that wrote it can read\nsave jax.export's mlir_module_serialized, or the module as text"
            );
        }

        if self.format >= format::OPTIONAL_LOCATIONS {
            let _op_count = data.number()?;
        }
        while !data.is_empty() {
            let dialect = self.dialect(data)?;
            for _ in 0..data.count()? {
                let name = if self.format >= format::PROPERTIES {
                    data.flagged()?.0
                } else {
                    data.index()?
                };
                self.op_kinds
                    .push(OpKind::new(&dialect, &self.string(name)?)?);
            }
        }
        Ok(())
    }

    fn dialect(&self, data: &mut Cursor) -> Result<Arc<str>> {
        self.dialects
            .get(data.index()?)
            .cloned()
            .context("a dialect is missing")
    }

    fn read_entries(&mut self, sizes: &mut Cursor, data: &mut Cursor) -> Result<()> {
        let attr_count = sizes.index()?;
        let _type_count = sizes.index()?;
        while !sizes.is_empty() {
            let dialect = self.dialect(sizes)?;
            for _ in 0..sizes.count()? {
                let (size, is_binary) = sizes.flagged()?;
                self.attrs.push(Entry {
                    dialect: is_binary.then(|| dialect.clone()),
                    data: data.take(size)?,
                });
            }
        }
        ensure!(attr_count <= self.attrs.len(), "attributes are missing");
        self.types = self.attrs.split_off(attr_count);
        Ok(())
    }
}

/// Gives the format.
fn read_header(data: &mut Cursor) -> Result<u64> {
    data.take(MAGIC.len())?;
    let format = data.number()?;
    let producer_len = data
        .rest()
        .iter()
        .position(|&byte| byte == 0)
        .context("it ends too early")?;
    let producer = data.take(producer_len)?;
    data.byte()?;
    if format > format::NEWEST {
        let producer = printable(&String::from_utf8_lossy(producer.rest()));
        unsupported!(
            "{producer} has written it in format {format}, and tf2lite reads up to {}\nuse a newer tf2lite, or save the module as text",
            format::NEWEST
        );
    }
    Ok(format)
}

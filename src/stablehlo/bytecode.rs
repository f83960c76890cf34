//! Reads MLIR's bytecode, of the formats 0 to 6, with ops of the versioned dialect VHLO.
//!
//! A file is a list of sections. Most are tables, of strings, op names, attributes and types, and one holds the ops, which
//! refer to the tables by index. Values are numbered within an isolated region, such as a function. Any other region
//! numbers its own after all those of the regions around it, and its siblings use the same numbers again.

mod cursor;
mod entries;
mod tables;
mod versions;

use super::program::{Id, Location, MOST_NESTING, Op, Program, Region};
use crate::error::{ErrorKind, kind_of};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use cursor::Cursor;
use entries::Entries;
use tables::{Tables, format};

pub const MAGIC: &[u8] = b"ML\xefR";

/// The bits that say which parts an op has.
mod has {
    pub const ATTRS: u8 = 0x01;
    pub const RESULTS: u8 = 0x02;
    pub const OPERANDS: u8 = 0x04;
    pub const SUCCESSORS: u8 = 0x08;
    pub const REGIONS: u8 = 0x10;
    pub const USE_ORDERS: u8 = 0x20;
    pub const PROPERTIES: u8 = 0x40;
}

pub fn read(bytes: &Bytes) -> Result<Program> {
    read_sections(bytes).map_err(|error| match kind_of(&error) {
        ErrorKind::InvalidModel => anyhow::anyhow!(
            "its MLIR bytecode is damaged: {error:#}\nexport or download the model again"
        ),
        _ => error,
    })
}

fn read_sections(bytes: &Bytes) -> Result<Program> {
    let tables = Tables::read(bytes)?;
    let mut reader = Reader {
        tables: &tables,
        entries: Entries::new(&tables),
        program: Program::default(),
        depth: 0,
    };
    reader.block(&mut tables.ops.clone(), &mut Numbering::default())?;
    Ok(reader.program)
}

/// The values of an isolated region, and of the regions in it that are being read.
#[derive(Default)]
struct Numbering {
    /// `None` is yet to be defined.
    values: Vec<Option<Id>>,
    next: usize,
}

struct Reader<'a> {
    tables: &'a Tables,
    entries: Entries<'a>,
    program: Program,
    depth: usize,
}

impl Reader<'_> {
    fn region(&mut self, data: &mut Cursor, numbering: &mut Numbering) -> Result<Region> {
        match data.number()? {
            0 => return Ok(Region::default()),
            1 => {}
            _ => bail!("a region has several blocks"),
        }
        let outer_next = numbering.next;
        let first = numbering.values.len();
        numbering.values.resize(first + data.count()?, None);
        numbering.next = first;
        self.depth += 1;
        ensure!(
            self.depth <= MOST_NESTING,
            "regions nest past the limit of {MOST_NESTING} levels"
        );
        let region = self.block(data, numbering)?;
        self.depth -= 1;
        numbering.values.truncate(first);
        numbering.next = outer_next;
        Ok(region)
    }

    fn block(&mut self, data: &mut Cursor, numbering: &mut Numbering) -> Result<Region> {
        let mut region = Region::default();
        let (op_count, has_arguments) = data.flagged()?;
        if has_arguments {
            region.arguments = data.list(|data| self.argument(data, numbering))?;
            if self.tables.format >= format::USE_ORDERS && data.byte()? != 0 {
                skip_use_orders(data, region.arguments.len())?;
            }
        }
        for _ in 0..op_count {
            let op = self.op(data, numbering)?;
            self.program.append(&mut region, op)?;
        }
        Ok(region)
    }

    fn argument(&mut self, data: &mut Cursor, numbering: &mut Numbering) -> Result<Id> {
        let (ty, has_location) = if self.tables.format >= format::OPTIONAL_LOCATIONS {
            data.flagged()?
        } else {
            (data.index()?, true)
        };
        let location = if has_location {
            self.entries.location(data.index()?)
        } else {
            Location::default()
        };
        self.define(ty, location, numbering)
    }

    fn define(&mut self, ty: usize, location: Location, numbering: &mut Numbering) -> Result<Id> {
        let id = self.program.new_value(self.entries.ty(ty)?, location.name);
        *numbering
            .values
            .get_mut(numbering.next)
            .context("a region has more values than it says")? = Some(id);
        numbering.next += 1;
        Ok(id)
    }

    fn op(&mut self, data: &mut Cursor, numbering: &mut Numbering) -> Result<Op> {
        let kind = self
            .tables
            .op_kinds
            .get(data.index()?)
            .context("an op has no name")?;
        let parts = data.byte()?;
        let mut op = Op {
            name: kind.name.clone(),
            location: self.entries.location(data.index()?),
            ..Op::default()
        };

        if parts & has::ATTRS != 0 {
            op.attrs = self.entries.dict(data.index()?)?;
        }
        if parts & has::PROPERTIES != 0 {
            let mut properties = self
                .tables
                .properties
                .get(data.index()?)
                .context("an op's properties are missing")?
                .clone();
            let mut all = Vec::new();
            for name in &kind.properties {
                all.push((name.clone(), self.entries.attr(properties.index()?)?));
            }
            op.attrs = all
                .into_iter()
                .chain(op.attrs.entries().iter().cloned())
                .collect();
        }
        if parts & has::RESULTS != 0 {
            op.results =
                data.list(|data| self.define(data.index()?, Location::default(), numbering))?;
        }
        if parts & has::OPERANDS != 0 {
            op.operands = data.list(|data| {
                numbering
                    .values
                    .get(data.index()?)
                    .copied()
                    .flatten()
                    .context("an operand is not defined")
            })?;
        }
        ensure!(parts & has::SUCCESSORS == 0, "an op jumps to another block");
        if parts & has::USE_ORDERS != 0 {
            skip_use_orders(data, op.results.len())?;
        }
        if parts & has::REGIONS != 0 {
            op.regions = self.regions(data, numbering)?;
        }
        Ok(op)
    }

    fn regions(&mut self, data: &mut Cursor, numbering: &mut Numbering) -> Result<Vec<Region>> {
        let (count, is_isolated) = data.flagged()?;
        let numbering = if is_isolated {
            &mut Numbering::default()
        } else {
            numbering
        };
        let data = if is_isolated && self.tables.format >= format::NESTED_SECTIONS {
            &mut data.section()?.1
        } else {
            data
        };
        (0..count).map(|_| self.region(data, numbering)).collect()
    }
}

/// The order in which a value's uses are listed means nothing to the program.
fn skip_use_orders(data: &mut Cursor, value_count: usize) -> Result<()> {
    let entry_count = if value_count > 1 { data.count()? } else { 1 };
    for _ in 0..entry_count {
        if value_count > 1 {
            data.number()?;
        }
        for _ in 0..data.flagged()?.0 {
            data.number()?;
        }
    }
    Ok(())
}

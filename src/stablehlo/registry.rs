//! The table of StableHLO's ops: a row per lowering, gathered from the families.

use super::array::Array;
use super::call::Call;
use super::import::Importer;
use super::lower;
use crate::compose::prelude::*;
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

type Structural = for<'p> fn(&mut Importer<'p, '_>, &mut Builder, &Call<'p>) -> Result<Vec<Array>>;

#[derive(Clone, Copy)]
pub enum Lower {
    /// One elementwise op with the same operands.
    Direct(Code),
    /// It reads its operands before they are broadcast.
    Elementwise(fn(&mut Builder, &Call) -> Result<Value>),
    One(fn(&mut Builder, &Call) -> Result<Value>),
    /// Its result may be a broadcast that is put off.
    Lazy(fn(&mut Builder, &Call) -> Result<Array>),
    /// For ops with several results, and those that run a region or a function.
    Structural(Structural),
}

#[derive(Clone, Copy)]
pub struct Row {
    /// Separated by spaces. A custom call goes by its target.
    ops: &'static str,
    pub lower: Lower,
}

pub fn direct(ops: &'static str, code: Code) -> Row {
    Row {
        ops,
        lower: Lower::Direct(code),
    }
}

pub fn elementwise(ops: &'static str, lower: fn(&mut Builder, &Call) -> Result<Value>) -> Row {
    Row {
        ops,
        lower: Lower::Elementwise(lower),
    }
}

pub fn one(ops: &'static str, lower: fn(&mut Builder, &Call) -> Result<Value>) -> Row {
    Row {
        ops,
        lower: Lower::One(lower),
    }
}

pub fn lazy(ops: &'static str, lower: fn(&mut Builder, &Call) -> Result<Array>) -> Row {
    Row {
        ops,
        lower: Lower::Lazy(lower),
    }
}

pub fn structural(ops: &'static str, lower: Structural) -> Row {
    Row {
        ops,
        lower: Lower::Structural(lower),
    }
}

/// A title for the documentation, and the rows.
type Family = (&'static str, fn() -> Vec<Row>);

const FAMILIES: &[Family] = &[
    ("Calls", lower::calls::rows),
    ("Control flow", lower::control::rows),
    ("Arithmetic and logic", lower::math::rows),
    ("Bits", lower::bits::rows),
    ("Shapes", lower::shapes::rows),
    ("Slicing and padding", lower::slicing::rows),
    ("Gathering and scattering", lower::indexing::rows),
    ("Products and transforms", lower::products::rows),
    ("Reductions", lower::reduce::rows),
    ("Windows", lower::windows::rows),
    ("Sorting", lower::sort::rows),
];

static ROWS: LazyLock<FxHashMap<&str, Lower>> = LazyLock::new(|| {
    let rows = FAMILIES.iter().flat_map(|(_, rows)| rows());
    rows.flat_map(|row| row.ops.split(' ').map(move |op| (op, row.lower)))
        .collect()
});

pub fn find(title: &str) -> Option<Lower> {
    ROWS.get(title).copied()
}

/// Each family's title, and its ops in alphabetical order.
pub fn supported_ops() -> Vec<(&'static str, Vec<&'static str>)> {
    let family = |&(title, rows): &Family| {
        let mut ops: Vec<_> = rows().iter().flat_map(|row| row.ops.split(' ')).collect();
        ops.sort_unstable();
        (title, ops)
    };
    FAMILIES.iter().map(family).collect()
}

//! Hash tables.

mod mutable;
mod text_file;

use super::one_tensor;
use crate::compose::lookup::{Contents, Table};
use crate::error::unsupported;
use crate::legalize::failure::FailureId;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail, ensure};
use mutable::Mutable;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use text_file::TextFile;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        structural("HashTable HashTableV2", handle).ignoring(&[
            "container",
            "shared_name",
            "use_node_name_sharing",
        ]),
        structural(
            "LookupTableImport LookupTableImportV2 InitializeTable InitializeTableV2",
            import,
        ),
        structural(
            "InitializeTableFromTextFile InitializeTableFromTextFileV2",
            import_file,
        ),
        structural(
            "MutableHashTableV2 MutableHashTableOfTensorsV2 MutableDenseHashTableV2",
            handle,
        )
        .ignoring(&[
            "container",
            "shared_name",
            "use_node_name_sharing",
            "value_shape",
            "initial_num_buckets",
            "max_load_factor",
        ]),
        structural("LookupTableInsertV2", |s, n| {
            let [handle, keys, values] = n.items()?;
            let [keys, values] = [s.tensor(keys)?, s.tensor(values)?];
            written_table(s, handle)?.map_or(Ok(Vec::new()), |table| table.insert(s, keys, values))
        }),
        structural("LookupTableRemoveV2", |s, n| {
            let [handle, keys] = n.items()?;
            let keys = s.tensor(keys)?;
            written_table(s, handle)?.map_or(Ok(Vec::new()), |table| table.remove(s, keys))
        }),
        structural("LookupTableFind  LookupTableFindV2", find),
        structural("LookupTableSize LookupTableSizeV2", size),
    ]
}

#[derive(Default)]
pub(super) struct Tables {
    all: Vec<Table>,
    /// By index: for each that can change, its form, or `None` while a static table stands for it.
    mutable: BTreeMap<usize, Option<Mutable>>,
    /// The failures of the init op. They are reported if a table that is needed turns out to be empty.
    pub init_failures: Vec<FailureId>,
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let name = n.definition.resource_name();
    let key = n.attr("key_dtype")?;
    let value = n.attr("value_dtype")?;
    ensure!(
        matches!(key, DType::String | DType::I32 | DType::I64),
        "a table cannot have keys of {key}"
    );

    let tables = &s.cx.state.tables.all;
    if let Some(index) = tables.iter().position(|table| table.name == name) {
        return Ok(vec![Item::Table(index)]);
    }

    let index = tables.len();
    let mut table = Table::new(name, index, key, value);
    if n.op().starts_with("Mutable") {
        let mutable = Mutable::load(s, n, &mut table)?;
        s.cx.state.tables.mutable.insert(index, mutable);
    }
    s.cx.state.tables.all.push(table);
    Ok(vec![Item::Table(index)])
}

/// Notes that a signature writes the table. `None` if that is news: the model is then lowered again.
fn written_table(s: &mut Scope, handle: &Item) -> Result<Option<Mutable>> {
    let state = &mut s.cx.state;
    let name = state.tables.get_mut(handle)?.name.clone();
    let can_change =
        matches!(handle, Item::Table(index) if state.tables.mutable.contains_key(index));
    if !can_change || state.is_initializing {
        unsupported!("only a signature can write a table, and only a mutable one");
    }
    let is_news = state.knowledge.written.insert(name);
    Ok(state.tables.as_mutable(handle).filter(|_| !is_news))
}

impl Tables {
    fn as_mutable(&self, handle: &Item) -> Option<Mutable> {
        let Item::Table(index) = handle else {
            return None;
        };
        self.mutable.get(index)?.clone()
    }

    fn get_mut(&mut self, handle: &Item) -> Result<&mut Table> {
        let Item::Table(index) = handle else {
            unsupported!("what it reads is not a table of the model")
        };
        Ok(&mut self.all[*index])
    }
}

/// A table that is about to be read.
fn filled_table(s: &mut Scope, handle: &Item) -> Result<Table> {
    let table = s.cx.state.tables.get_mut(handle)?.clone();
    if let Contents::Empty = table.contents {
        for &failure in &s.cx.state.tables.init_failures {
            s.cx.failures.mark_needed(failure);
        }
        bail!(
            "nothing fills table '{}'\nexport the model with its init op",
            table.name
        );
    }
    Ok(table)
}

fn import(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, keys, values] = n.items()?;
    let keys = s.tensor(keys)?;
    let values = s.tensor(values)?;
    let state = &mut s.cx.state;
    if matches!(handle, Item::Table(index) if state.tables.mutable.contains_key(index)) {
        unsupported!("tf2lite cannot replace all of a mutable table\nuse its insert and remove");
    }
    if let Some(keys) = s.b.as_constant(keys)
        && let Some(values) = s.b.as_constant(values)
    {
        let table = state.tables.get_mut(handle)?;
        table.fill(keys.clone(), values.clone())?;
        return Ok(Vec::new());
    }

    if state.is_initializing || !state.tables.get_mut(handle)?.is_native() {
        unsupported!("the table's contents must be constant");
    }
    let table = state.tables.get_mut(handle)?;
    table.contents = Contents::Computed;
    table.emit_import(&mut s.b, keys, values)?;
    Ok(Vec::new())
}

fn import_file(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, path] = n.items()?;
    let path = s.tensor(path)?;
    let Some([path]) = s.b.as_constant(path).map(Tensor::strings) else {
        unsupported!("the path of its file must be constant")
    };
    let path = String::from_utf8_lossy(path).into_owned();
    let file = TextFile::read(s.cx.program, path, n)?;

    let table = s.cx.state.tables.get_mut(handle)?;
    let keys = file.column(n.attr("key_index")?, table.key)?;
    let values = file.column(n.attr("value_index")?, table.value)?;
    table.fill(keys, values)?;
    Ok(Vec::new())
}

fn size(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle] = n.items()?;
    if let Some(table) = s.cx.state.tables.as_mutable(handle) {
        return table.size(s);
    }
    let table = filled_table(s, handle)?;
    let Contents::Known { keys, .. } = &table.contents else {
        return one_tensor(table.emit_size(&mut s.b)?);
    };

    let distinct = match table.key {
        DType::String => keys.strings().iter().collect::<FxHashSet<_>>().len(),
        _ => keys.values::<i64>().iter().collect::<FxHashSet<_>>().len(),
    };
    one_tensor(s.b.constant(Tensor::scalar(distinct as i64)))
}

fn find(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, wanted, default] = n.items()?;
    let wanted = s.tensor(wanted)?;
    let default = s.tensor(default)?;
    if let Some(table) = s.cx.state.tables.as_mutable(handle) {
        return table.find(s, wanted, default);
    }
    let table = filled_table(s, handle)?;
    ensure!(
        s.b.dtype(wanted) == table.key && s.b.dtype(default) == table.value,
        "its operands do not match the table's dtypes"
    );

    let table = s.cx.state.tables.get_mut(handle)?;
    one_tensor(table.look_up(&mut s.b, wanted, default)?)
}

impl Scope<'_, '_> {
    /// Fills the runtime's tables whose contents are known.
    pub(super) fn initialize_tables(&mut self) -> Result<()> {
        for table in &self.cx.state.tables.all {
            table.initialize(&mut self.b)?;
        }
        for table in self.cx.state.tables.mutable.clone().into_values().flatten() {
            table.initialize(self)?;
        }
        Ok(())
    }
}

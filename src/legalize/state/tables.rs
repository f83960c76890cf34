//! Static hash tables.
//!
//! The runtime has two kinds only: from strings to int64, and back. For any other kind, the values are a constant, and a
//! lookup finds each key's position in it and gathers. The position of a string comes from a table of the runtime's, and
//! that of an integer from a binary search.

mod search;
mod text_file;

use super::one_tensor;
use crate::error::unsupported;
use crate::ir::{Dim, Type, Value, attrs};
use crate::legalize::failure::FailureId;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashSet;
use text_file::TextFile;

/// The runtime numbers its variables from zero, in the same space.
const FIRST_TABLE_ID: i64 = 1 << 24;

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
        structural("LookupTableFind LookupTableFindV2", find),
        structural("LookupTableSize LookupTableSizeV2", size),
    ]
}

#[derive(Default)]
pub(super) struct Tables {
    all: Vec<Table>,
    /// The failures of the init op. They are reported if a table that is needed turns out to be empty.
    pub init_failures: Vec<FailureId>,
}

#[derive(Clone)]
struct Table {
    name: String,
    id: i64,
    key: DType,
    value: DType,
    contents: Contents,
    /// Whether a lookup uses the runtime's table, which then has to be filled.
    is_in_runtime: bool,
}

#[derive(Clone)]
enum Contents {
    Empty,
    Known {
        keys: Tensor,
        values: Tensor,
    },
    /// The model fills it while it runs.
    Computed,
}

impl Table {
    /// Whether the runtime's table can hold the values themselves. Otherwise it holds their positions.
    fn is_native(&self) -> bool {
        matches!(
            (self.key, self.value),
            (DType::String, DType::I64) | (DType::I32 | DType::I64, DType::String)
        )
    }

    fn stored_key(&self) -> DType {
        match self.key {
            DType::String => DType::String,
            _ => DType::I64,
        }
    }

    fn stored_value(&self) -> DType {
        match self.key {
            DType::String => DType::I64,
            _ => DType::String,
        }
    }

    fn fill(&mut self, keys: Tensor, values: Tensor) -> Result<()> {
        ensure!(
            keys.len() == values.len() && keys.dtype() == self.key && values.dtype() == self.value,
            "its keys and values do not match each other or the table"
        );
        self.contents = Contents::Known {
            keys: keys.reshaped(&[keys.len()]),
            values: values.reshaped(&[values.len()]),
        };
        Ok(())
    }

    fn emit_handle(&self, b: &mut Builder) -> Result<Value> {
        let options = attrs![
            TABLE_ID = self.id,
            KEY_DTYPE = self.stored_key(),
            VALUE_DTYPE = self.stored_value()
        ];
        b.emit(Code::Hashtable, &[], options)
    }

    fn emit_import(&self, b: &mut Builder, keys: Value, values: Value) -> Result<()> {
        let handle = self.emit_handle(b)?;
        let keys = b.cast(keys, self.stored_key())?;
        let operands = [handle, keys, values];
        b.emit_declared(Code::HashtableImport, &operands, attrs![], Vec::new())?;
        Ok(())
    }

    fn emit_find(&self, b: &mut Builder, keys: Value, default: Value) -> Result<Value> {
        let handle = self.emit_handle(b)?;
        let keys = b.cast(keys, self.stored_key())?;
        b.apply(Code::HashtableFind, &[handle, keys, default])
    }

    fn emit_size(&self, b: &mut Builder) -> Result<Value> {
        let handle = self.emit_handle(b)?;
        let types = vec![Type::new(DType::I64, [Dim::ONE])];
        let size = b.emit_declared(Code::HashtableSize, &[handle], attrs![], types)?[0];
        b.reshape_to(size, &[])
    }

    /// The value of each key in `wanted`, or `default` where it is missing.
    fn look_up(&self, b: &mut Builder, wanted: Value, default: Value) -> Result<Value> {
        let default = b.reshape_to(default, &[1])?;
        let (keys, values) = match &self.contents {
            Contents::Known { keys, values } if !self.is_native() => (keys, values),
            _ => return self.emit_find(b, wanted, default),
        };

        // The default follows the values, so that a missing key has a position too.
        let missing = b.constant(Tensor::vector(vec![values.len() as i64]));
        let positions = if self.key == DType::String {
            self.emit_find(b, wanted, missing)?
        } else {
            search::positions(b, &keys.values(), wanted)?
        };

        let values = b.constant(values.clone());
        let choices = b.concat(&[values, default], 0)?;
        b.gather(choices, positions, 0)
    }
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let name = n.definition.resource_name();
    let key = n.attr("key_dtype")?;
    let value = n.attr("value_dtype")?;
    ensure!(
        matches!(key, DType::String | DType::I32 | DType::I64),
        "a table cannot have keys of {key}"
    );

    let tables = &mut s.cx.state.tables.all;
    if let Some(index) = tables.iter().position(|table| table.name == name) {
        return Ok(vec![Item::Table(index)]);
    }

    let index = tables.len();
    tables.push(Table {
        name,
        id: FIRST_TABLE_ID + index as i64,
        key,
        value,
        contents: Contents::Empty,
        is_in_runtime: false,
    });
    Ok(vec![Item::Table(index)])
}

impl Tables {
    fn get_mut(&mut self, handle: &Item) -> Result<&mut Table> {
        let Item::Table(index) = handle else {
            unsupported!("its table is not a static hash table")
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
    let table = filled_table(s, handle)?;
    let wanted = s.tensor(wanted)?;
    let default = s.tensor(default)?;
    ensure!(
        s.b.dtype(wanted) == table.key && s.b.dtype(default) == table.value,
        "its operands do not match the table's dtypes"
    );

    if table.is_native() || table.key == DType::String {
        s.cx.state.tables.get_mut(handle)?.is_in_runtime = true;
    }
    one_tensor(table.look_up(&mut s.b, wanted, default)?)
}

impl Scope<'_, '_> {
    /// Fills the runtime's tables whose contents are known.
    pub(super) fn initialize_tables(&mut self) -> Result<()> {
        for table in &self.cx.state.tables.all {
            if table.is_in_runtime
                && let Contents::Known { keys, values } = &table.contents
            {
                let stored = if table.is_native() {
                    values.clone()
                } else {
                    Tensor::vector((0..keys.len() as i64).collect())
                };
                let keys = self.b.constant(keys.clone());
                let stored = self.b.constant(stored);
                table.emit_import(&mut self.b, keys, stored)?;
            }
        }
        Ok(())
    }
}

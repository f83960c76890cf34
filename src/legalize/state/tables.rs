//! Static hash tables. The runtime has them from strings to int64 and back; the other kinds are built from lookups.

use crate::error::unsupported;
use crate::ir::{Dim, Type, Value, attrs};
use crate::legalize::failure::FailureId;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rustc_hash::FxHashSet;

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
    /// They are reported if a table that is needed turns out to be empty.
    pub init_failures: Vec<FailureId>,
}

#[derive(Clone)]
struct Table {
    name: String,
    id: i64,
    key: DType,
    value: DType,
    contents: Contents,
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

    fn stored_dtypes(&self) -> [DType; 2] {
        if self.key == DType::String {
            [DType::String, DType::I64]
        } else {
            [DType::I64, DType::String]
        }
    }

    fn handle(&self, b: &mut Builder) -> Result<Value> {
        let [key, value] = self.stored_dtypes();
        b.emit(
            Code::Hashtable,
            &[],
            attrs![TABLE_ID = self.id, KEY_DTYPE = key, VALUE_DTYPE = value],
        )
    }

    fn import(&self, b: &mut Builder, keys: Value, values: Value) -> Result<()> {
        let operands = [
            self.handle(b)?,
            b.cast(keys, self.stored_dtypes()[0])?,
            values,
        ];
        b.emit_declared(Code::HashtableImport, &operands, attrs![], Vec::new())
            .map(drop)
    }

    fn find(&self, b: &mut Builder, keys: Value, default: Value) -> Result<Value> {
        let operands = [
            self.handle(b)?,
            b.cast(keys, self.stored_dtypes()[0])?,
            default,
        ];
        b.apply(Code::HashtableFind, &operands)
    }
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (name, tables) = (n.definition.resource_name(), &mut s.cx.state.tables.all);
    let (key, value, id) = (
        n.attr("key_dtype")?,
        n.attr("value_dtype")?,
        FIRST_TABLE_ID + tables.len() as i64,
    );
    ensure!(
        matches!(key, DType::String | DType::I32 | DType::I64),
        "a table cannot have keys of {key}"
    );
    let index = tables
        .iter()
        .position(|table| table.name == name)
        .unwrap_or_else(|| {
            tables.push(Table {
                name,
                id,
                key,
                value,
                contents: Contents::Empty,
                is_in_runtime: false,
            });
            tables.len() - 1
        });
    Ok(vec![Item::Table(index)])
}

fn table<'a>(s: &'a mut Scope, item: &Item) -> Result<&'a mut Table> {
    if let Item::Table(index) = item {
        Ok(&mut s.cx.state.tables.all[*index])
    } else {
        unsupported!("its table is not a static hash table")
    }
}

fn fill(table: &mut Table, keys: Tensor, values: Tensor) -> Result<Vec<Item>> {
    let fits =
        keys.len() == values.len() && [keys.dtype(), values.dtype()] == [table.key, table.value];
    ensure!(
        fits,
        "its keys and values do not match each other or the table"
    );
    table.contents = Contents::Known {
        keys: keys.reshaped(&[keys.len()]),
        values: values.reshaped(&[values.len()]),
    };
    Ok(Vec::new())
}

fn import(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, keys, values] = n.items()?;
    let (keys, values) = (s.tensor(keys)?, s.tensor(values)?);
    if let (Some(keys), Some(values)) = (
        s.b.as_constant(keys).cloned(),
        s.b.as_constant(values).cloned(),
    ) {
        return fill(table(s, handle)?, keys, values);
    }
    if s.cx.state.is_initializing || !table(s, handle)?.is_native() {
        unsupported!("the table's contents must be constant");
    }
    table(s, handle)?.contents = Contents::Computed;
    table(s, handle)?
        .clone()
        .import(&mut s.b, keys, values)
        .map(|()| Vec::new())
}

fn import_file(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, path] = n.items()?;
    let path = s.tensor(path)?;
    let Some([path]) = s.b.as_constant(path).map(Tensor::strings) else {
        unsupported!("the path of its file must be constant")
    };
    let path = String::from_utf8_lossy(path).into_owned();
    let text = s.cx.program.asset(&path)?;
    let mut lines: Vec<_> = text
        .split_inclusive(|&byte| byte == b'\n')
        .map(|line| {
            line.iter()
                .copied()
                .filter(|byte| !b"\r\n".contains(byte))
                .collect::<Bytes>()
        })
        .collect();
    if let Ok(size) = usize::try_from(n.attr_or("vocab_size", -1)?) {
        ensure!(
            size <= lines.len(),
            "'{path}' has {} lines, not {size}",
            lines.len()
        );
        lines.truncate(size);
    }
    let (delimiter, offset, table) = (
        n.text_or("delimiter", "\t")?.bytes().next(),
        n.attr_or("offset", 0)?,
        table(s, handle)?,
    );
    let column = |name, dtype| {
        column(&lines, n.attr(name)?, dtype, delimiter, offset)
            .with_context(|| format!("asset '{path}'"))
    };
    fill(
        table,
        column("key_index", table.key)?,
        column("value_index", table.value)?,
    )
}

/// `index` is a column, -1 for the line's number or -2 for the whole line.
fn column(
    lines: &[Bytes],
    index: i64,
    dtype: DType,
    delimiter: Option<u8>,
    offset: i64,
) -> Result<Tensor> {
    let field = |(number, line): (i64, &Bytes)| match index {
        -1 => Ok(number.saturating_add(offset).to_string().into()),
        -2 => Ok(line.clone()),
        _ => {
            let field = line
                .split(|&byte| Some(byte) == delimiter)
                .nth(index as usize);
            Ok(line.slice_ref(
                field.with_context(|| format!("line {} has no column {index}", number + 1))?,
            ))
        }
    };
    let fields: Vec<Bytes> = (0..).zip(lines).map(field).collect::<Result<_>>()?;
    fn parse<T: std::str::FromStr>(fields: &[Bytes]) -> Result<Vec<T>> {
        let number = |field: &Bytes| str::from_utf8(field).ok()?.trim().parse().ok();
        fields
            .iter()
            .enumerate()
            .map(|(line, field)| {
                number(field).with_context(|| format!("line {} has no number", line + 1))
            })
            .collect()
    }
    Ok(match dtype {
        DType::String => Tensor::from_strings(&[fields.len()], fields),
        dtype if dtype.is_float() => Tensor::vector(parse::<f64>(&fields)?).cast(dtype),
        dtype => Tensor::vector(parse::<i64>(&fields)?).cast(dtype),
    })
}

/// A table that is about to be read.
fn filled(s: &mut Scope, handle: &Item) -> Result<Table> {
    let table = table(s, handle)?.clone();
    if let Contents::Empty = table.contents {
        s.cx.state
            .tables
            .init_failures
            .iter()
            .for_each(|&failure| s.cx.failures.mark_needed(failure));
        bail!(
            "nothing fills table '{}'\nexport the model with its init op",
            table.name
        );
    }
    Ok(table)
}

fn size(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let table = filled(s, &n.items::<1>()?[0])?;
    let Contents::Known { keys, .. } = &table.contents else {
        let handle = table.handle(&mut s.b)?;
        let size = s.b.emit_declared(
            Code::HashtableSize,
            &[handle],
            attrs![],
            vec![Type::new(DType::I64, [Dim::ONE])],
        )?[0];
        return Ok(vec![Item::Tensor(s.b.reshape_to(size, &[])?)]);
    };
    let distinct = match table.key {
        DType::String => keys.strings().iter().collect::<FxHashSet<_>>().len(),
        _ => keys.values::<i64>().iter().collect::<FxHashSet<_>>().len(),
    };
    Ok(vec![Item::Tensor(
        s.b.constant(Tensor::scalar(distinct as i64)),
    )])
}

fn find(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, wanted, default] = n.items()?;
    let (found, wanted, default) = (filled(s, handle)?, s.tensor(wanted)?, s.tensor(default)?);
    ensure!(
        s.b.dtype(wanted) == found.key && s.b.dtype(default) == found.value,
        "its operands do not match the table's dtypes"
    );
    table(s, handle)?.is_in_runtime |= found.is_native() || found.key == DType::String;
    let b = &mut s.b;
    let default = b.reshape_to(default, &[1])?;
    let Some((keys, values)) = found.known().filter(|_| !found.is_native()) else {
        return Ok(vec![Item::Tensor(found.find(b, wanted, default)?)]);
    };
    // The default follows the values, so that a missing key has a position too.
    let missing = b.constant(Tensor::vector(vec![values.len() as i64]));
    let positions = if found.key == DType::String {
        found.find(b, wanted, missing)?
    } else {
        bisect(b, &keys.values(), wanted)?
    };
    let values = b.constant(values.clone());
    let choices = b.concat(&[values, default], 0)?;
    Ok(vec![Item::Tensor(b.gather(choices, positions, 0)?)])
}

impl Table {
    fn known(&self) -> Option<(&Tensor, &Tensor)> {
        if let Contents::Known { keys, values } = &self.contents {
            Some((keys, values))
        } else {
            None
        }
    }
}

/// The position of each wanted integer among `keys`, or their number where it is missing, by an unrolled binary search.
fn bisect(b: &mut Builder, keys: &[i64], wanted: Value) -> Result<Value> {
    let mut order: Vec<_> = (0..keys.len()).collect();
    order.sort_by_key(|&position| keys[position]);
    // Repeating the largest key up to a power of two keeps every probe in range.
    let len = keys.len().next_power_of_two();
    let at_rank = |rank: usize| order.get(rank).or(order.last()).copied();
    let sorted = b.constant(
        Tensor::vector(
            (0..len)
                .map(|rank| at_rank(rank).map_or(0, |position| keys[position]))
                .collect(),
        )
        .cast(b.dtype(wanted)),
    );
    let positions = b.ints(
        &(0..len)
            .map(|rank| at_rank(rank).unwrap_or(0) as i64)
            .collect::<Vec<_>>(),
    );
    let mut rank = b.int(0);
    for step in (0..len.ilog2()).rev().map(|bit| 1i64 << bit) {
        let probe = b.add(rank, step)?;
        let key = b.gather(sorted, probe, 0)?;
        let is_past = b.less(wanted, key)?;
        rank = b.select(is_past, rank, probe)?;
    }
    let (key, position) = (b.gather(sorted, rank, 0)?, b.gather(positions, rank, 0)?);
    let is_found = b.equal(key, wanted)?;
    b.select(is_found, position, keys.len() as i64)
}

impl Scope<'_, '_> {
    pub(super) fn initialize_tables(&mut self) -> Result<()> {
        for table in self
            .cx
            .state
            .tables
            .all
            .iter()
            .filter(|table| table.is_in_runtime)
        {
            let Some((keys, values)) = table.known() else {
                continue;
            };
            let stored = if table.is_native() {
                values.clone()
            } else {
                Tensor::vector((0..keys.len() as i64).collect())
            };
            let (keys, stored) = (self.b.constant(keys.clone()), self.b.constant(stored));
            table.import(&mut self.b, keys, stored)?;
        }
        Ok(())
    }
}

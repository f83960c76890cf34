//! Tables that a model can change.
//!
//! One that no signature writes is a static table, with the contents of the checkpoint. The runtime's tables cannot change,
//! so any other is a pair of variables: its keys, and a row of values for each. A lookup compares with every key.

use crate::compose::lookup::Table;
use crate::compose::state::Cell;
use crate::error::unsupported;
use crate::ir::{Type, Value, attrs};
use crate::legalize::node::Node;
use crate::legalize::state::one_tensor;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use crate::tf::Shape;
use anyhow::{Context, Result, ensure};

#[derive(Clone)]
pub struct Mutable {
    name: String,
    /// What it starts with.
    keys: Tensor,
    values: Tensor,
}

/// The keys as a vector, and their rows.
#[derive(Clone, Copy)]
struct Entries {
    keys: Value,
    values: Value,
}

impl Mutable {
    /// Also gives the table its contents, if a static one can stand for it.
    pub fn load(s: &mut Scope, n: &Node, table: &mut Table) -> Result<Option<Mutable>> {
        let row_shape = n
            .attr_or("value_shape", Shape(Some(Vec::new())))?
            .with_dtype(table.value)
            .shape()
            .context("its values have open sizes")?;
        let row_len: usize = row_shape.iter().product();
        let nothing = [
            Tensor::zeros(table.key, &[0]),
            Tensor::zeros(table.value, &[0]),
        ];
        let [keys, values] = s.cx.program.saved_table(n.definition)?.unwrap_or(nothing);
        if keys.len() * row_len != values.len() {
            unsupported!("tf2lite converts only tables whose keys are scalars");
        }

        // A dense table is saved with all its buckets. Its operands are the keys that mark those without an entry.
        let mut markers = Vec::new();
        for item in n.all_items() {
            let marker = s.tensor(item)?;
            markers.push(
                s.b.as_constant(marker)
                    .context("its empty and deleted keys must be constant")?
                    .reshaped(&[]),
            );
        }
        let rows: Vec<_> = (0..keys.len())
            .filter(|&row| !markers.contains(&keys.take(&[], 1, [row])))
            .collect();
        let keys = keys.take(&[rows.len()], 1, rows.iter().copied());
        let values = values.take(
            &[&[rows.len()], &row_shape[..]].concat(),
            row_len,
            rows.iter().map(|row| row * row_len),
        );

        let is_static = !s.cx.state.knowledge.written.contains(&table.name)
            && row_shape.is_empty()
            && !keys.is_empty();
        if is_static {
            return table.fill(keys, values).map(|()| None);
        }
        Ok(Some(Mutable {
            name: table.name.clone(),
            keys,
            values,
        }))
    }

    fn cells(&self) -> Result<[Cell; 2]> {
        if [&self.keys, &self.values]
            .iter()
            .any(|part| part.dtype() == DType::String)
        {
            unsupported!(
                "TFLite has no table of strings that can change or hold vectors\nlook the strings up in a static table first"
            );
        }
        let cell = |part: &str, initial: &Tensor| {
            let mut sizes: Vec<_> = initial.shape().iter().map(|&size| size as i64).collect();
            sizes[0] = -1;
            Cell {
                name: format!("{}/{part}", self.name),
                ty: Type::declared(initial.dtype(), Some(&sizes)),
            }
        };
        Ok([cell("keys", &self.keys), cell("values", &self.values)])
    }

    fn is_written(&self, s: &Scope) -> bool {
        s.cx.state.knowledge.written.contains(&self.name)
    }

    fn initial(&self, b: &mut Builder) -> Entries {
        Entries {
            keys: b.constant(self.keys.clone()),
            values: b.constant(self.values.clone()),
        }
    }

    fn read(&self, s: &mut Scope) -> Result<Entries> {
        if !self.is_written(s) {
            return Ok(self.initial(&mut s.b));
        }
        let [keys, values] = self.cells()?;
        Ok(Entries {
            keys: keys.read(&mut s.b)?,
            values: values.read(&mut s.b)?,
        })
    }

    fn write(&self, b: &mut Builder, entries: Entries) -> Result<Vec<Item>> {
        let [keys, values] = self.cells()?;
        keys.write(b, entries.keys)?;
        values.write(b, entries.values)?;
        Ok(Vec::new())
    }

    pub fn initialize(&self, s: &mut Scope) -> Result<()> {
        if self.is_written(s) {
            let entries = self.initial(&mut s.b);
            self.write(&mut s.b, entries)?;
        }
        Ok(())
    }

    pub fn size(&self, s: &mut Scope) -> Result<Vec<Item>> {
        let keys = self.read(s)?.keys;
        let count = s.b.dim(keys, 0)?;
        one_tensor(s.b.cast(count, DType::I64)?)
    }

    /// The default follows the rows, with a key that matches all. So it is found where no other is.
    pub fn find(&self, s: &mut Scope, wanted: Value, default: Value) -> Result<Vec<Item>> {
        let Entries { keys, values } = self.read(s)?;
        let b = &mut s.b;
        if b.ty(default).count() != Some(self.values.shape()[1..].iter().product()) {
            unsupported!("tf2lite takes one default for all keys");
        }
        let flat = b.flatten(wanted)?;
        let column = b.expand_dims(flat, 1)?;
        let matches = b.equal(column, keys)?;
        let matches = b.cast(matches, DType::F32)?;
        let scores = b.mul(matches, 2.0)?;
        let scores = b.sub(scores, 1.0)?;
        let scores = b.pad(scores, &[[0, 0], [0, 1]])?;
        let axis = b.int(1);
        let rows = b.emit(
            Code::ArgMax,
            &[scores, axis],
            attrs![OUTPUT_TYPE = DType::I32],
        )?;
        let shape = b.shape(wanted)?;
        let rows = b.reshape(rows, shape)?;

        let default = self.as_rows(b, default)?;
        let choices = b.concat(&[values, default], 0)?;
        one_tensor(b.gather(choices, rows, 0)?)
    }

    fn as_rows(&self, b: &mut Builder, values: Value) -> Result<Value> {
        let mut sizes: Vec<_> = self
            .values
            .shape()
            .iter()
            .map(|&size| size as i64)
            .collect();
        sizes[0] = -1;
        b.reshape_to(values, &sizes)
    }

    /// Of entries with one key, the last stays.
    pub fn insert(&self, s: &mut Scope, keys: Value, values: Value) -> Result<Vec<Item>> {
        let old = self.read(s)?;
        let b = &mut s.b;
        let new = Entries {
            keys: b.flatten(keys)?,
            values: self.as_rows(b, values)?,
        };
        let all = Entries {
            keys: b.concat(&[old.keys, new.keys], 0)?,
            values: b.concat(&[old.values, new.values], 0)?,
        };

        let [count, old_count] = [b.dim(all.keys, 0)?, b.dim(old.keys, 0)?];
        let places = b.iota(count)?;
        let places = b.expand_dims(places, 1)?;
        let operands = [old_count, count, b.int(1)];
        let new_places = b.apply(Code::Range, &operands)?;
        let is_later = b.less(places, new_places)?;
        let matches = all.matching(b, new.keys)?;
        let is_replaced = b.and(matches, is_later)?;
        let kept = all.without(b, is_replaced)?;
        self.write(b, kept)
    }

    pub fn remove(&self, s: &mut Scope, keys: Value) -> Result<Vec<Item>> {
        let old = self.read(s)?;
        let keys = s.b.flatten(keys)?;
        let matches = old.matching(&mut s.b, keys)?;
        let kept = old.without(&mut s.b, matches)?;
        self.write(&mut s.b, kept)
    }
}

impl Entries {
    /// By entry and given key.
    fn matching(self, b: &mut Builder, keys: Value) -> Result<Value> {
        ensure!(
            b.dtype(keys) == b.dtype(self.keys),
            "its keys do not have the table's dtype"
        );
        let column = b.expand_dims(self.keys, 1)?;
        b.equal(column, keys)
    }

    /// Without the entries whose row of `marks` has any that is true.
    fn without(self, b: &mut Builder, marks: Value) -> Result<Entries> {
        let is_marked = b.reduce(Code::ReduceAny, marks, &[1], false)?;
        let stays = b.not(is_marked)?;
        let rows = b.true_places(stays, DType::I32)?;
        Ok(Entries {
            keys: b.gather(self.keys, rows, 0)?,
            values: b.gather(self.values, rows, 0)?,
        })
    }
}

//! Static hash tables.
//!
//! The runtime has two kinds only: from strings to int64, and back. For any other kind, the values are a constant, and a
//! lookup finds each key's position in it and gathers. The position of a string comes from a table of the runtime's, and that
//! of an integer from a binary search.

mod search;

use super::prelude::*;
use crate::ir::{Dim, Type};

/// The runtime numbers its variables from zero, in the same space.
const FIRST_TABLE_ID: i64 = 1 << 24;

#[derive(Clone)]
pub struct Table {
    pub name: String,
    id: i64,
    pub key: DType,
    pub value: DType,
    pub contents: Contents,
    /// Whether a lookup uses the runtime's table, which then has to be filled.
    is_in_runtime: bool,
}

#[derive(Clone)]
pub enum Contents {
    Empty,
    Known {
        keys: Tensor,
        values: Tensor,
    },
    /// The model fills it while it runs.
    Computed,
}

impl Table {
    /// `number` tells the tables of a module apart.
    pub fn new(name: String, number: usize, key: DType, value: DType) -> Table {
        Table {
            name,
            id: FIRST_TABLE_ID + number as i64,
            key,
            value,
            contents: Contents::Empty,
            is_in_runtime: false,
        }
    }

    /// Fills the runtime's table, if a lookup uses it and its contents are known.
    pub fn initialize(&self, b: &mut Builder) -> Result<()> {
        let (true, Contents::Known { keys, values }) = (self.is_in_runtime, &self.contents) else {
            return Ok(());
        };
        let stored = if self.is_native() {
            values.clone()
        } else {
            Tensor::vector((0..keys.len() as i64).collect())
        };
        let keys = b.constant(keys.clone());
        let stored = b.constant(stored);
        self.emit_import(b, keys, stored)
    }

    /// Whether the runtime's table can hold the values themselves. Otherwise it holds their positions.
    pub fn is_native(&self) -> bool {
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

    pub fn fill(&mut self, keys: Tensor, values: Tensor) -> Result<()> {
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

    pub fn emit_import(&self, b: &mut Builder, keys: Value, values: Value) -> Result<()> {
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

    pub fn emit_size(&self, b: &mut Builder) -> Result<Value> {
        let handle = self.emit_handle(b)?;
        let types = vec![Type::new(DType::I64, [Dim::ONE])];
        let size = b.emit_declared(Code::HashtableSize, &[handle], attrs![], types)?[0];
        b.reshape_to(size, &[])
    }

    /// The value of each key in `wanted`, or `default` where it is missing.
    pub fn look_up(&mut self, b: &mut Builder, wanted: Value, default: Value) -> Result<Value> {
        self.is_in_runtime |= self.is_native() || self.key == DType::String;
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

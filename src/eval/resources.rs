//! Variables and hash tables during evaluation. A handle is a string tensor that holds the resource's name.

use crate::ir::Op;
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME, TABLE_ID};
use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// What a module keeps from one run to the next.
#[derive(Clone, Default)]
pub struct Resources {
    /// By handle, as are the tables.
    pub variables: FxHashMap<Tensor, Tensor>,
    tables: FxHashMap<Tensor, Arc<Table>>,
    /// The graphs that a CALL_ONCE has run.
    initialized: FxHashSet<i64>,
}

impl Resources {
    /// Whether [`evaluate`](Self::evaluate) is what runs ops of `code`.
    pub fn handles(code: Code) -> bool {
        use Code::*;
        matches!(
            code,
            VarHandle
                | ReadVariable
                | AssignVariable
                | Hashtable
                | HashtableImport
                | HashtableFind
                | HashtableSize
        )
    }

    /// Whether a CALL_ONCE has yet to run `graph`. From now on it counts as run.
    pub fn is_first_call(&mut self, graph: i64) -> bool {
        self.initialized.insert(graph)
    }

    pub fn evaluate(&mut self, op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match (op.code, operands) {
            (Code::VarHandle, []) => {
                let container = op.attrs.get(CONTAINER);
                let name = op.attrs.get(SHARED_NAME);
                Ok(vec![handle_named(format!("{container}/{name}"))])
            }
            (Code::ReadVariable, [handle]) => Ok(vec![self.variable(handle)?.clone()]),
            (Code::AssignVariable, [handle, value]) => {
                self.variables.insert(handle.clone(), value.clone());
                Ok(Vec::new())
            }
            (Code::Hashtable, []) => Ok(vec![handle_named(op.attrs.get(TABLE_ID).to_string())]),
            (Code::HashtableImport, [handle, keys, values]) => {
                self.import(handle, keys, values)?;
                Ok(Vec::new())
            }
            (Code::HashtableFind, [handle, keys, default]) => {
                Ok(vec![self.table(handle)?.find(keys, default)?])
            }
            (Code::HashtableSize, [handle]) => {
                let size = self.table(handle)?.positions.len();
                Ok(vec![Tensor::vector(vec![size as i64])])
            }
            (code, _) => bail!("{code} cannot take {} operands", operands.len()),
        }
    }

    fn variable(&self, handle: &Tensor) -> Result<&Tensor> {
        self.variables
            .get(handle)
            .context("the variable is read before it is assigned")
    }

    fn table(&self, handle: &Tensor) -> Result<&Table> {
        self.tables
            .get(handle)
            .map(Arc::as_ref)
            .context("the table is read before it is filled")
    }

    /// Only a table's first import counts.
    fn import(&mut self, handle: &Tensor, keys: &Tensor, values: &Tensor) -> Result<()> {
        ensure!(
            keys.len() == values.len(),
            "its keys and values differ in number"
        );
        self.tables
            .entry(handle.clone())
            .or_insert_with(|| Table::new(keys, values).into());
        Ok(())
    }
}

struct Table {
    /// For each key, as a scalar: where its value is.
    positions: FxHashMap<Tensor, usize>,
    values: Tensor,
}

impl Table {
    fn new(keys: &Tensor, values: &Tensor) -> Table {
        // Backwards, so that a key that is repeated keeps its first value.
        let indices = (0..keys.len()).rev();
        let positions = indices.map(|index| (scalar_at(keys, index), index));
        Table {
            positions: positions.collect(),
            values: values.clone(),
        }
    }

    fn find(&self, keys: &Tensor, default: &Tensor) -> Result<Tensor> {
        const FROM_VALUES: usize = 0;
        const FROM_DEFAULT: usize = 1;
        ensure!(
            default.dtype() == self.values.dtype() && !default.is_empty(),
            "its default does not match the table"
        );

        // Each key gives a run of one element: its source, its start and its length.
        let sources = [self.values.clone(), default.clone()];
        let run = |index| match self.positions.get(&scalar_at(keys, index)) {
            Some(&position) => (FROM_VALUES, position, 1),
            None => (FROM_DEFAULT, 0, 1),
        };
        Ok(Tensor::join(
            &sources,
            keys.shape(),
            (0..keys.len()).map(run),
        ))
    }
}

fn handle_named(name: String) -> Tensor {
    Tensor::from_strings(&[], vec![Bytes::from(name)])
}

fn scalar_at(tensor: &Tensor, index: usize) -> Tensor {
    tensor.take(&[], 1, [index])
}

//! Variables and hash tables during evaluation. A handle is a string tensor that holds the resource's name.

use crate::ir::Op;
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME, TABLE_ID};
use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct Resources {
    variables: FxHashMap<Tensor, Tensor>,
    /// Each key's position, and the values.
    tables: FxHashMap<Tensor, (FxHashMap<Tensor, usize>, Tensor)>,
    initialized: FxHashSet<i64>,
}

impl Resources {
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

    pub fn is_first_call(&mut self, graph: i64) -> bool {
        self.initialized.insert(graph)
    }

    pub fn evaluate(&mut self, op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let named = |name: String| Tensor::from_strings(&[], vec![Bytes::from(name)]);
        let table = |handle| {
            self.tables
                .get(handle)
                .context("the table is read before it is filled")
        };
        let result = match (op.code, operands) {
            (Code::VarHandle, []) => Some(named(format!(
                "{}/{}",
                op.attrs.get(CONTAINER),
                op.attrs.get(SHARED_NAME)
            ))),
            (Code::Hashtable, []) => Some(named(op.attrs.get(TABLE_ID).to_string())),
            (Code::ReadVariable, [handle]) => Some(
                self.variables
                    .get(handle)
                    .context("the variable is read before it is assigned")?
                    .clone(),
            ),
            (Code::AssignVariable, [handle, value]) => self
                .variables
                .insert(handle.clone(), value.clone())
                .and(None),
            (Code::HashtableSize, [handle]) => {
                Some(Tensor::vector(vec![table(handle)?.0.len() as i64]))
            }
            (Code::HashtableImport, [handle, keys, values]) => {
                ensure!(
                    keys.len() == values.len(),
                    "its keys and values differ in number"
                );
                let positions = (0..keys.len())
                    .rev()
                    .map(|index| (keys.take(&[], 1, [index]), index));
                self.tables
                    .entry(handle.clone())
                    .or_insert_with(|| (positions.collect(), values.clone()));
                None
            }
            (Code::HashtableFind, [handle, keys, default]) => {
                let (positions, values) = table(handle)?;
                ensure!(
                    default.dtype() == values.dtype() && !default.is_empty(),
                    "its default does not match the table"
                );
                let found = (0..keys.len()).map(|index| {
                    positions
                        .get(&keys.take(&[], 1, [index]))
                        .map_or((1, 0, 1), |&position| (0, position, 1))
                });
                Some(Tensor::join(
                    &[values.clone(), default.clone()],
                    keys.shape(),
                    found,
                ))
            }
            (code, _) => bail!("{code} cannot take {} operands", operands.len()),
        };
        Ok(result.into_iter().collect())
    }
}

//! Variables, which become the constants that the checkpoint holds for them.

use super::node::Node;
use super::registry::{Lowering, structural};
use super::{Item, Scope};
use crate::ir::Value;
use crate::tensor::Tensor;
use crate::tf;
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("VarHandleOp Variable VariableV2", handle).ignoring(&[
            "shape",
            "shared_name",
            "container",
            "debug_name",
            "allowed_devices",
        ]),
        structural("ReadVariableOp", |s, n| Ok(vec![Item::Tensor(s.tensor(&n.items::<1>()?[0])?)])),
    ]
}

struct Variable {
    definition: tf::Node,
    /// Read from the checkpoint when first needed.
    saved: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct Variables {
    all: Vec<Variable>,
    by_name: FxHashMap<String, usize>,
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let Variables { all, by_name } = &mut s.cx.variables;
    let index = *by_name.entry(n.definition.resource_name()).or_insert_with(|| {
        all.push(Variable { definition: n.definition.clone(), saved: None });
        all.len() - 1
    });
    Ok(vec![Item::Variable(index)])
}

impl Scope<'_, '_> {
    pub(super) fn read_variable(&mut self, index: usize) -> Result<Value> {
        let variable = &mut self.cx.variables.all[index];
        if variable.saved.is_none() {
            variable.saved = self.cx.program.saved_value(&variable.definition)?;
        }
        let name = &variable.definition.name;
        let saved = variable.saved.clone().with_context(|| {
            format!("variable '{name}' has no saved value\nfreeze the graph, or export a SavedModel")
        })?;
        Ok(self.b.constant(saved))
    }
}

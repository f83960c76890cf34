//! The kinds of op that a file lists, each with one version.

use crate::ir::{CUSTOM_CODE, Module, Op};
use crate::kernels;
use crate::schema::Code;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Opcode {
    pub code: Code,
    /// Empty for a builtin.
    pub custom_name: String,
}

impl Opcode {
    pub fn of(op: &Op) -> Opcode {
        Opcode {
            code: op.code,
            custom_name: op.attrs.get(CUSTOM_CODE),
        }
    }

    pub fn name(&self) -> &str {
        if self.code == Code::Custom {
            &self.custom_name
        } else {
            self.code.name()
        }
    }
}

pub type OpVersions = BTreeMap<Opcode, u32>;

/// Each kind of op, with the highest version that any use of it needs.
pub fn op_versions(module: &Module) -> OpVersions {
    let mut versions = FxHashMap::default();
    for graph in &module.graphs {
        for op in graph.ops() {
            let version = versions.entry(Opcode::of(op)).or_insert(1);
            *version = kernels::version(graph, op).max(*version);
        }
    }
    versions.into_iter().collect()
}

//! Ops that run other graphs or foreign kernels, and which ops have effects.

use super::row::{MANY, Purity, Row};
use crate::ir::{Module, Op};
use crate::schema::Code;

pub fn rows() -> Vec<Row> {
    vec![
        Row::declared(Code::Return, 0..=MANY).purity(Purity::Writes),
        Row::declared(Code::Custom, 0..=MANY).purity(Purity::Reads),
        Row::declared(Code::If, 1..=MANY).purity(Purity::Reads),
        Row::declared(Code::While, 0..=MANY).purity(Purity::Reads),
        Row::declared(Code::CallOnce, 0..=0).purity(Purity::Writes),
    ]
}

/// Tells the purity of any op of a module, including those that run other graphs.
pub struct Effects {
    graph_writes: Vec<bool>,
}

impl Effects {
    pub fn of(module: &Module) -> Effects {
        let mut effects = Effects {
            graph_writes: vec![false; module.graphs.len()],
        };
        loop {
            let writes = |op: &Op| effects.purity(op) == Purity::Writes;
            let graph_writes: Vec<_> = module
                .graphs
                .iter()
                .map(|graph| graph.ops().any(|op| writes(op)))
                .collect();
            if graph_writes == effects.graph_writes {
                return effects;
            }
            effects.graph_writes = graph_writes;
        }
    }

    pub fn purity(&self, op: &Op) -> Purity {
        let is_effect_only = op.code == Code::Custom && op.outputs.is_empty();
        if is_effect_only || op.callees().any(|(_, callee)| self.graph_writes[callee]) {
            return Purity::Writes;
        }
        // A pinned op may hold state or quantization that its options do not show.
        let least = if op.is_pinned() {
            Purity::Reads
        } else {
            Purity::Pure
        };
        super::row(op.code).map_or(Purity::Writes, |row| row.purity.max(least))
    }
}

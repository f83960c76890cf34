//! Ops that run other graphs or foreign kernels, and which ops have effects.

use super::row::{MANY, Purity, Row};
use crate::ir::{KEPT, Module, Op};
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
        // Only a graph that is called can give an op an effect. The others are not read, and count as writers.
        let is_uncalled: Vec<_> = module
            .call_counts()
            .iter()
            .map(|&count| count == 0)
            .collect();
        let mut effects = Effects {
            graph_writes: is_uncalled,
        };
        loop {
            let writes = |op: &Op| effects.purity(op) == Purity::Writes;
            let graphs = module.graphs.iter().zip(&effects.graph_writes);
            let graph_writes: Vec<_> = graphs
                .map(|(graph, &is_writer)| is_writer || graph.ops().any(writes))
                .collect();
            if graph_writes == effects.graph_writes {
                return effects;
            }
            effects.graph_writes = graph_writes;
        }
    }

    pub fn purity(&self, op: &Op) -> Purity {
        let is_effect_only =
            op.attrs.get(KEPT) || (op.code == Code::Custom && op.outputs.is_empty());
        let calls_a_writer = op.callees().any(|(_, callee)| self.graph_writes[callee]);
        let Some(row) = super::known_row(op.code).filter(|_| !is_effect_only && !calls_a_writer)
        else {
            return Purity::Writes;
        };
        // An opaque op may hold state that its options do not show.
        if op.is_opaque() {
            row.purity.max(Purity::Reads)
        } else {
            row.purity
        }
    }
}

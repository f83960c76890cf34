//! An op with other types than it has, to ask a platform about before anything is changed.

use super::{Kernel, Platform};
use crate::ir::{Attrs, Fact, Graph, Op, OpId, Origin, Type, Value};
use crate::ops::Limit;
use crate::schema::Code;

pub struct Proposal {
    pub code: Code,
    pub attrs: Attrs,
    /// `None` is an absent operand.
    pub operands: Vec<Option<Fact>>,
    pub results: Vec<Type>,
}

impl Proposal {
    /// The op as it is, for the caller to change.
    pub fn of(graph: &Graph, op: &Op) -> Proposal {
        let operand = |&input: &Value| (input != Value::ABSENT).then(|| graph.fact(input).clone());
        Proposal {
            code: op.code,
            attrs: op.attrs.clone(),
            operands: op.inputs.iter().map(operand).collect(),
            results: op
                .outputs
                .iter()
                .map(|&output| graph.ty(output).clone())
                .collect(),
        }
    }

    /// The kernel that would run it. The op is put into a graph of its own, so that the tables see it as any other.
    pub fn kernel(self, platform: &Platform) -> Result<Kernel, Limit> {
        let mut graph = Graph::new("");
        let operands = self
            .operands
            .into_iter()
            .map(|fact| fact.map_or(Value::ABSENT, |fact| graph.add_value(fact)));
        let operands: Vec<_> = operands.collect();
        let results = self.results.into_iter().map(Fact::from).collect();
        let id = graph.insert(
            OpId::RETURN,
            self.code,
            &operands,
            self.attrs,
            results,
            Origin::default(),
        );
        platform.kernel(&graph, graph.op(id))
    }
}

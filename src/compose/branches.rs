//! Builds an IF. Its sides get the values that they read as a loop's parts get its fixed ones.

use super::loops::Loop;
use super::prelude::*;
use crate::ir::{Graph, Module};

pub struct Choice(Loop);

impl Choice {
    pub fn new(outer: &Builder, read: &[Value]) -> Choice {
        Choice(Loop::new(outer, read, &[]))
    }

    /// `compute` gets the values that are read as values of the new graph.
    pub fn side(
        &self,
        outer: &Builder,
        name: &str,
        compute: impl FnOnce(Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Graph> {
        self.0.part(outer, name, |b, read, _| compute(b, read))
    }

    /// Each result has a type that covers what either side gives.
    pub fn emit(
        &self,
        b: &mut Builder,
        module: &mut Module,
        predicate: Value,
        [then, otherwise]: [Graph; 2],
    ) -> Result<Vec<Value>> {
        ensure!(
            then.outputs().len() == otherwise.outputs().len(),
            "its branches differ in their number of results"
        );
        let pairs = then.outputs().iter().zip(otherwise.outputs());
        let types: Option<_> = pairs
            .map(|(&first, &second)| then.ty(first).join(otherwise.ty(second)))
            .collect();
        let types = types.context("its branches give different dtypes")?;
        let options = attrs![
            THEN_SUBGRAPH_INDEX = module.add_graph(then) as i64,
            ELSE_SUBGRAPH_INDEX = module.add_graph(otherwise) as i64
        ];
        b.emit_declared(
            Code::If,
            &[&[predicate], self.0.carried()].concat(),
            options,
            types,
        )
    }
}

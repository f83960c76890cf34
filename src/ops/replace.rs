//! The one way to replace an op: emit new ops, keep them if they fit, and else leave the graph as it was.

use super::{Builder, readers_stay_valid};
use crate::ir::{Graph, OpId, Value};
use anyhow::Result;

impl Builder<'_> {
    /// Lets `replacement` emit ops in front of the op `id`, and give a value for each of its results. If it does, they take
    /// over the results' uses and the op is erased. If it gives `None` or an error, all that it has emitted is erased.
    ///
    /// Returns whether the op was replaced. Values that conflict with the results' types or readers count as `None`.
    pub fn try_replace(
        graph: &mut Graph,
        id: OpId,
        replacement: impl FnOnce(&mut Builder) -> Result<Option<Vec<Value>>>,
    ) -> Result<bool> {
        let mut b = Builder::before(graph, id);
        match replacement(&mut b) {
            Ok(Some(results)) if b.can_stand_for(id, &results) && b.suit_readers(id, &results) => {
                b.commit(id, &results);
                Ok(true)
            }
            outcome => {
                b.roll_back();
                outcome.map(|_| false)
            }
        }
    }

    /// Whether `results` have the types of the results of the op `id`, as far as both are known.
    pub fn can_stand_for(&self, id: OpId, results: &[Value]) -> bool {
        let outputs = &self.op(id).outputs;
        let agrees = |(&old, &new): (&Value, &Value)| self.ty(old).merge(self.ty(new)).is_some();
        outputs.len() == results.len() && outputs.iter().zip(results).all(agrees)
    }

    fn suit_readers(&self, id: OpId, results: &[Value]) -> bool {
        let mut pairs = self.op(id).outputs.iter().zip(results);
        pairs.all(|(&old, &new)| readers_stay_valid(self, old, new))
    }

    /// The ops that have been created since this builder was, and are still there.
    pub fn new_ops(&self) -> Vec<OpId> {
        self.ops_since(self.first_new_op)
            .filter(|&id| !self.is_erased(id))
            .collect()
    }

    /// Whether one of [`Builder::new_ops`] computes `value`.
    pub fn is_new(&self, value: Value) -> bool {
        self.producer(value)
            .is_some_and(|id| id.index() >= self.first_new_op)
    }

    fn commit(&mut self, id: OpId, results: &[Value]) {
        for (old, &new) in self.op(id).outputs.clone().into_iter().zip(results) {
            if self.is_new(new) {
                self.take_over_facts(old, new);
            }
            self.replace_uses(old, new);
        }
        self.erase(id);
    }

    /// A new result takes over the symbols that its users already know.
    fn take_over_facts(&mut self, old: Value, new: Value) {
        let old = self.fact(old).clone();
        let new = self.fact_mut(new);
        new.ty = old.ty.merge(&new.ty).unwrap_or(old.ty);
        if old.partial.is_some() {
            new.partial = old.partial;
        }
    }

    fn roll_back(&mut self) {
        for id in self.new_ops().into_iter().rev() {
            self.erase(id);
        }
    }
}

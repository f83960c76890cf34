//! Conditionals and loops.
//!
//! TF1's Switch and Merge nodes have been raised to If and While before legalization. The ones that arrive here are
//! those that formed no whole conditional or loop.

mod branch;
mod looping;
mod nested;

use super::failure::{FailureId, Problem};
use super::node::Node;
use super::registry::{Lowering, structural};
use super::{Item, Scope};
use crate::error::unsupported;
use crate::ir::Value;
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use crate::tf::{Function, FunctionRef};
use anyhow::{Result, anyhow};
use std::sync::Arc;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("If StatelessIf", branch::lower_if)
            .ignoring(&["output_shapes"])
            .taking_failures(),
        structural("Case StatelessCase", branch::lower_case)
            .ignoring(&["output_shapes"])
            .taking_failures(),
        structural("While StatelessWhile", looping::lower_while)
            .ignoring(&["output_shapes", "parallel_iterations"])
            .taking_failures(),
        structural("Switch RefSwitch", lone_switch),
        structural("Merge RefMerge", lone_merge),
        structural(
            "Enter RefEnter Exit RefExit NextIteration RefNextIteration LoopCond",
            lone_loop_node,
        ),
    ]
}

/// A Switch that no Merge closes. Its side that is not taken has no value.
fn lone_switch(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [data, predicate] = n.items()?;
    let predicate = s.tensor(predicate)?;
    let Some(known) = s.b.uniform_value(predicate) else {
        unsupported!("no Merge joins its two sides again")
    };

    // The first result is the side for false.
    let dead = s.fail(anyhow!("an output needs the side that is never taken"));
    if known == 0.0 {
        Ok(vec![data.clone(), dead])
    } else {
        Ok(vec![dead, data.clone()])
    }
}

fn lone_merge(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [only] = n.all_items() else {
        unsupported!("its inputs are not the two sides of one predicate")
    };
    let value_index = s.b.int(0);
    Ok(vec![only.clone(), Item::Tensor(value_index)])
}

fn lone_loop_node(_: &mut Scope, _: &Node) -> Result<Vec<Item>> {
    unsupported!("it is not part of a whole loop\nkeep --inputs and --outputs outside loops")
}

/// TensorFlow's truth: a scalar is true unless it is zero or empty, and anything else unless it has no elements.
fn truth(b: &mut Builder, x: Value) -> Result<Value> {
    if b.ty(x).rank().is_some_and(|rank| rank > 0) {
        let shape = b.shape(x)?;
        let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
        return b.not_equal(count, 0.0);
    }

    let dtype = b.dtype(x);
    if dtype == DType::Bool {
        return Ok(x);
    }
    let zero = b.constant(Tensor::zeros(dtype, &[]));
    b.not_equal(x, zero)
}

impl Scope<'_, '_> {
    fn function(&self, reference: FunctionRef) -> Result<Arc<Function>> {
        self.cx.program.library.function(&reference.name)
    }

    /// An item that stands for `error`, which is reported only if the item is needed.
    fn fail(&mut self, error: anyhow::Error) -> Item {
        let origin = self.b.origin.clone();
        let problem = Problem::Error(error);
        Item::Failed(self.cx.failures.add(origin, problem, Vec::new()))
    }

    /// An item that stands for all of `causes`, so that each is reported if it is needed.
    fn fail_by(&mut self, causes: impl IntoIterator<Item = FailureId>) -> Item {
        let origin = self.b.origin.clone();
        let causes = causes.into_iter().collect();
        Item::Failed(self.cx.failures.add(origin, Problem::Inherited, causes))
    }

    /// The results of a loop or a conditional whose predicate is `failure`. Each also stands for what else is wrong with
    /// it, among the `candidates`: the results of the functions that it might have run.
    fn fail_all(&mut self, n: &Node, failure: FailureId, candidates: &[Vec<Item>]) -> Vec<Item> {
        self.note_lost_effect(failure, n.definition, n.all_items());

        let count = candidates.iter().map(Vec::len).max().unwrap_or(0);
        let mut results = Vec::new();
        for index in 0..count {
            let others = candidates
                .iter()
                .filter_map(|items| items.get(index)?.failure());
            results.push(self.fail_by(others.chain([failure])));
        }
        results
    }
}

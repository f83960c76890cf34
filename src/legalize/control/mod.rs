//! Conditionals and loops, and how items cross into the graphs that they run.

mod branch;
mod looping;

use super::failure::{FailureId, Problem};
use super::node::Node;
use super::registry::{Lowering, structural};
use super::state::List;
use super::{Item, Scope};
use crate::error::unsupported;
use crate::ir::{Fact, Graph, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use crate::tf::{Function, FunctionRef};
use anyhow::Result;
use std::{rc::Rc, sync::Arc};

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
            |_, _| {
                unsupported!(
                    "it is not part of a whole loop\nkeep --inputs and --outputs outside loops"
                )
            },
        ),
    ]
}

/// A Switch that no Merge closes. Its side that is not taken has no value.
fn lone_switch(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [data, pred] = n.items()?;
    let pred = s.tensor(pred)?;
    let Some(taken) = s.b.uniform_value(pred) else {
        unsupported!("no Merge joins its two sides again")
    };
    let dead = s.fail(anyhow::anyhow!(
        "an output needs the side that is never taken"
    ));
    Ok(if taken == 0.0 {
        vec![data.clone(), dead]
    } else {
        vec![dead, data.clone()]
    })
}

fn lone_merge(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [only] = n.all_items() else {
        unsupported!("its inputs are not the two sides of one predicate")
    };
    Ok(vec![only.clone(), Item::Tensor(s.b.int(0))])
}

/// TensorFlow's truth: a scalar is true unless it is zero or empty, and anything else unless it has no elements.
fn truth(b: &mut Builder, x: Value) -> Result<Value> {
    match (b.ty(x).rank(), b.dtype(x)) {
        (Some(0) | None, DType::Bool) => Ok(x),
        (Some(0) | None, dtype) => {
            let zero = b.constant(crate::tensor::Tensor::zeros(dtype, &[]));
            b.not_equal(x, zero)
        }
        _ => {
            let shape = b.shape(x)?;
            let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
            b.not_equal(count, 0.0)
        }
    }
}

impl Item {
    /// The values that carry the item into or out of another graph. Handles need none: any graph can make its own.
    fn carriers(&self) -> Vec<Value> {
        match self {
            Item::Tensor(value) => vec![*value],
            Item::List(list) => list.carriers(),
            _ => Vec::new(),
        }
    }

    /// Takes as many values as the item has carriers.
    fn with_carriers(&self, values: &mut impl Iterator<Item = Value>) -> Item {
        let values: Vec<_> = values.take(self.carriers().len()).collect();
        match self {
            Item::Tensor(_) => Item::Tensor(values[0]),
            Item::List(list) => Item::List(Rc::new(list.with_carriers(&values))),
            _ => self.clone(),
        }
    }
}

/// A graph that has been lowered, but whose results are not settled yet.
struct Body {
    graph: Graph,
    /// What the arguments are inside it.
    parameters: Vec<Item>,
    results: Vec<Item>,
}

impl Scope<'_, '_> {
    fn function(&self, reference: FunctionRef) -> Result<Arc<Function>> {
        self.cx.program.library.function(&reference.name)
    }

    /// An item that stands for `error`, which is reported only if the item is needed.
    fn fail(&mut self, error: anyhow::Error) -> Item {
        Item::Failed(
            self.cx
                .failures
                .add(self.b.origin.clone(), Problem::Error(error), Vec::new()),
        )
    }

    fn list_or_failure(&mut self, list: Result<List>) -> Item {
        list.map_or_else(|error| self.fail(error), |list| Item::List(Rc::new(list)))
    }

    /// Gives result `index` of `body`, if it is a list, a place for each carrier of `other`, a list of `graph` or this one.
    fn cover(&mut self, body: &mut Body, index: usize, other: &Item, graph: Option<&Graph>) {
        if let (Item::List(list), Item::List(other)) = (&body.results[index], other)
            && let Some(layout) = other.layout(graph.unwrap_or(&self.b))
        {
            let list = list.covering(
                &mut Builder::new(&mut body.graph, self.b.origin.clone()),
                &layout,
            );
            body.results[index] = self.list_or_failure(list);
        }
    }

    /// The results of a node that cannot be lowered at all.
    fn fail_all(&mut self, failure: FailureId, arguments: &[Item], count: usize) -> Vec<Item> {
        if arguments.iter().any(Item::is_state) {
            self.cx.failures.mark_needed(failure);
        }
        vec![Item::Failed(failure); count]
    }

    /// Gives every list carriers.
    fn portable(&mut self, items: &[Item]) -> Vec<Item> {
        let portable = |item: &Item| match item {
            Item::List(list) => {
                let list = list.portable(&mut self.b);
                self.list_or_failure(list)
            }
            _ => item.clone(),
        };
        items.iter().map(portable).collect()
    }

    /// Lowers a new graph with an input for each carrier of `arguments`. `facts_of` says what is known of those inside.
    fn nested(
        &mut self,
        role: &str,
        arguments: &[Item],
        facts_of: impl Fn(&Builder, usize) -> Vec<Fact>,
        lower: impl FnOnce(&mut Scope, &[Item]) -> Result<Vec<Item>>,
    ) -> Result<Body> {
        let mut graph = Graph::new(format!("{}/{role}", self.b.origin.path()));
        let mut inside = |fact: Fact| {
            let input = graph.add_input(fact.ty.clone());
            graph.fact_mut(input).partial = fact.partial.clone();
            // A constant is repeated inside, where folding can use it. Its input is then unused, and is dropped later.
            if fact.constant.is_some() {
                graph.add_value(fact)
            } else {
                input
            }
        };
        let mut values = (0..arguments.len())
            .flat_map(|index| facts_of(&self.b, index))
            .map(&mut inside);
        let parameters: Vec<_> = arguments
            .iter()
            .map(|argument| argument.with_carriers(&mut values))
            .collect();
        let inner_nodes = self.cx.inner_nodes.take();
        let mut scope = Scope {
            cx: self.cx,
            b: Builder::new(&mut graph, self.b.origin.clone()),
        };
        let results = lower(&mut scope, &parameters).map(|results| scope.portable(&results));
        self.cx.inner_nodes = inner_nodes;
        Ok(Body {
            graph,
            parameters,
            results: results?,
        })
    }

    /// Adds a finished graph to the module, and returns its index as an option's value.
    fn adopt(&mut self, mut graph: Graph, outputs: &[Value]) -> i64 {
        graph.set_outputs(outputs);
        self.cx.module.add_graph(graph) as i64
    }
}

fn carriers(items: &[Item]) -> Vec<Value> {
    items.iter().flat_map(Item::carriers).collect()
}

fn facts(graph: &Graph, item: &Item) -> Vec<Fact> {
    item.carriers()
        .into_iter()
        .map(|carrier| graph.fact(carrier).clone())
        .collect()
}

fn types(graph: &Graph, item: &Item) -> Vec<Type> {
    item.carriers()
        .into_iter()
        .map(|carrier| graph.ty(carrier).clone())
        .collect()
}

//! How items cross into and out of the graphs that IF and WHILE run.
//!
//! A subgraph takes and returns only tensors, so each item travels as its *carriers*: a tensor as itself, and a list as
//! its buffer and the extents of its elements. A handle needs none, since any graph can make its own. On the other side,
//! the item is put together again around the values that arrive there.

use crate::ir::{Fact, Graph, Type, Value};
use crate::legalize::state::List;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use anyhow::Result;
use std::rc::Rc;

/// A graph that has been lowered, but whose outputs are not settled yet.
pub(super) struct Body {
    pub graph: Graph,
    /// What the arguments are inside it.
    pub parameters: Vec<Item>,
    pub results: Vec<Item>,
}

impl Item {
    /// The values that carry the item into or out of another graph.
    pub(super) fn carriers(&self) -> Vec<Value> {
        match self {
            Item::Tensor(value) => vec![*value],
            Item::List(list) => list.carriers(),
            _ => Vec::new(),
        }
    }

    /// The same item with other carriers. Takes as many of `values` as it needs.
    pub(super) fn with_carriers(&self, values: &mut impl Iterator<Item = Value>) -> Item {
        let values: Vec<_> = values.take(self.carriers().len()).collect();
        match self {
            Item::Tensor(_) => Item::Tensor(values[0]),
            Item::List(list) => Item::List(Rc::new(list.with_carriers(&values))),
            _ => self.clone(),
        }
    }
}

pub(super) fn all_carriers(items: &[Item]) -> Vec<Value> {
    items.iter().flat_map(Item::carriers).collect()
}

/// The same items, carried by `values` in order.
pub(super) fn all_with_carriers(
    items: &[Item],
    mut values: impl Iterator<Item = Value>,
) -> Vec<Item> {
    items
        .iter()
        .map(|item| item.with_carriers(&mut values))
        .collect()
}

pub(super) fn carrier_facts(graph: &Graph, item: &Item) -> Vec<Fact> {
    item.carriers()
        .into_iter()
        .map(|carrier| graph.fact(carrier).clone())
        .collect()
}

pub(super) fn carrier_types(graph: &Graph, item: &Item) -> Vec<Type> {
    item.carriers()
        .into_iter()
        .map(|carrier| graph.ty(carrier).clone())
        .collect()
}

impl Scope<'_, '_> {
    pub(super) fn list_or_failure(&mut self, list: Result<List>) -> Item {
        match list {
            Ok(list) => Item::List(Rc::new(list)),
            Err(error) => self.fail(error),
        }
    }

    /// The same items, with every list in a form that has carriers.
    pub(super) fn portable(&mut self, items: &[Item]) -> Vec<Item> {
        let mut portable = Vec::new();
        for item in items {
            if let Item::List(list) = item {
                let list = list.portable(&mut self.b);
                portable.push(self.list_or_failure(list));
            } else {
                portable.push(item.clone());
            }
        }
        portable
    }

    /// Gives result `index` of `body`, if it is a list, a place for each carrier of `other`.
    ///
    /// `other` belongs to `other_graph`, or without one to this scope's graph.
    pub(super) fn cover(
        &mut self,
        body: &mut Body,
        index: usize,
        other: &Item,
        other_graph: Option<&Graph>,
    ) {
        let (Item::List(list), Item::List(other)) = (&body.results[index], other) else {
            return;
        };
        let Some(layout) = other.layout(other_graph.unwrap_or(&self.b)) else {
            return;
        };

        let mut inside = Builder::new(&mut body.graph, self.b.origin.clone());
        let list = list.covering(&mut inside, &layout);
        body.results[index] = self.list_or_failure(list);
    }

    /// Lowers a new graph with an input for each carrier of `arguments`.
    ///
    /// `facts_of` is given an argument's index, and says what is known of its carriers inside.
    pub(super) fn nested(
        &mut self,
        role: &str,
        arguments: &[Item],
        facts_of: impl Fn(&Builder, usize) -> Vec<Fact>,
        lower: impl FnOnce(&mut Scope, &[Item]) -> Result<Vec<Item>>,
    ) -> Result<Body> {
        let mut graph = Graph::new(format!("{}/{role}", self.b.origin.path()));
        let values = (0..arguments.len())
            .flat_map(|index| facts_of(&self.b, index))
            .map(|fact| add_parameter(&mut graph, fact));
        let parameters = all_with_carriers(arguments, values);

        // A value of a subgraph cannot be an inner output of the signature.
        let inner_nodes = self.cx.inner_nodes.take();
        self.cx.nesting += 1;
        let mut scope = Scope {
            cx: self.cx,
            b: Builder::new(&mut graph, self.b.origin.clone()),
        };
        let results = lower(&mut scope, &parameters).map(|results| scope.portable(&results));
        self.cx.nesting -= 1;
        self.cx.inner_nodes = inner_nodes;

        Ok(Body {
            graph,
            parameters,
            results: results?,
        })
    }

    /// Adds a finished graph to the module, and returns its index as an option's value.
    pub(super) fn add_subgraph(&mut self, mut graph: Graph, outputs: &[Value]) -> i64 {
        graph.set_outputs(outputs);
        self.cx.module.add_graph(graph) as i64
    }
}

/// Adds an input, and returns the value that stands for it inside the graph.
fn add_parameter(graph: &mut Graph, fact: Fact) -> Value {
    let input = graph.add_input(fact.ty.clone());
    graph.fact_mut(input).partial = fact.partial.clone();

    // A constant is repeated inside, where folding can use it. Its input is then unused, and is dropped later.
    if fact.constant.is_some() {
        graph.add_value(fact)
    } else {
        input
    }
}

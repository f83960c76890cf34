//! If and Case.
//!
//! A predicate that is known at conversion picks its branch, which is inlined. Otherwise both branches are lowered as
//! subgraphs, and each result takes a type that covers what either gives. A Case becomes a binary search of such
//! conditionals.

use super::nested::{Body, all_carriers, all_with_carriers, carrier_facts, carrier_types};
use super::truth;
use crate::error::error;
use crate::ir::{Type, Value, attrs};
use crate::legalize::failure::FailureId;
use crate::legalize::node::Node;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tf::{Function, FunctionRef};
use anyhow::{Context, Result, ensure};
use std::rc::Rc;
use std::sync::Arc;

/// Lowers one side of a conditional, from its arguments to its results.
type Branch<'a> = &'a dyn Fn(&mut Scope, &[Item]) -> Result<Vec<Item>>;

pub fn lower_if(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (predicate, arguments) = n.all_items().split_first().context("it has no predicate")?;
    let then_function = s.function(n.attr("then_branch")?)?;
    let else_function = s.function(n.attr("else_branch")?)?;
    if let Some(failure) = predicate.failure() {
        return fail_with_branches(s, n, failure, &[then_function, else_function]);
    }

    let predicate = s.tensor(predicate)?;
    let predicate = truth(&mut s.b, predicate)?;
    let then_branch: Branch = &|s, arguments| s.inline(&then_function, arguments);
    let else_branch: Branch = &|s, arguments| s.inline(&else_function, arguments);
    choose(s, predicate, arguments, then_branch, else_branch)
}

pub fn lower_case(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let mut branches = Vec::new();
    for reference in n.attr::<Vec<FunctionRef>>("branches")? {
        branches.push(s.function(reference)?);
    }
    let mut items = n.all_items().to_vec();
    ensure!(
        !branches.is_empty() && !items.is_empty(),
        "it needs an index and a branch"
    );
    if let Some(failure) = items[0].failure() {
        return fail_with_branches(s, n, failure, &branches);
    }

    // An index out of range takes the last branch. The search does that by itself for one that is too large.
    let index = s.tensor(&items[0])?;
    let is_negative = s.b.less(index, 0.0)?;
    let index = s.b.select(is_negative, branches.len() as i64, index)?;
    items[0] = Item::Tensor(index);
    bisect(s, &branches, 0, &items)
}

/// For a node whose predicate or index is `failure`. Its branches are lowered only to list their problems with that one.
fn fail_with_branches(
    s: &mut Scope,
    n: &Node,
    failure: FailureId,
    branches: &[Arc<Function>],
) -> Result<Vec<Item>> {
    let arguments = s.portable(&n.all_items()[1..]);
    let as_outside = |b: &Builder, index: usize| carrier_facts(b, &arguments[index]);

    let mut candidates = Vec::new();
    for branch in branches {
        let lower = |s: &mut Scope, arguments: &[Item]| s.inline(branch, arguments);
        candidates.push(s.nested("branch", &arguments, as_outside, lower)?.results);
    }
    Ok(s.fail_all(n, failure, &candidates))
}

/// Picks among `branches`, the first of which has the number `first`. `items` are the index and then the arguments.
fn bisect(
    s: &mut Scope,
    branches: &[Arc<Function>],
    first: usize,
    items: &[Item],
) -> Result<Vec<Item>> {
    if let [only] = branches {
        return s.inline(only, &items[1..]);
    }

    let (lower, upper) = branches.split_at(branches.len() / 2);
    let middle = first + lower.len();
    let index = s.tensor(&items[0])?;
    let is_lower = s.b.less(index, middle as i64)?;

    let search_lower: Branch = &|s, items| bisect(s, lower, first, items);
    let search_upper: Branch = &|s, items| bisect(s, upper, middle, items);
    choose(s, is_lower, items, search_lower, search_upper)
}

fn choose(
    s: &mut Scope,
    predicate: Value,
    arguments: &[Item],
    then_branch: Branch,
    else_branch: Branch,
) -> Result<Vec<Item>> {
    if let Some(known) = s.b.uniform_value(predicate) {
        let taken = if known == 0.0 {
            else_branch
        } else {
            then_branch
        };
        return taken(s, arguments);
    }

    let arguments = s.portable(arguments);
    let as_outside = |b: &Builder, index: usize| carrier_facts(b, &arguments[index]);
    let then_body = s.nested("then", &arguments, as_outside, then_branch)?;
    let else_body = s.nested("else", &arguments, as_outside, else_branch)?;
    ensure!(
        then_body.results.len() == else_body.results.len(),
        "its branches differ in their number of results"
    );
    emit_if(s, predicate, &arguments, then_body, else_body)
}

fn emit_if(
    s: &mut Scope,
    predicate: Value,
    arguments: &[Item],
    mut then_body: Body,
    mut else_body: Body,
) -> Result<Vec<Item>> {
    let mut results = Vec::new();
    let mut types = Vec::new();
    let mut then_outputs = Vec::new();
    let mut else_outputs = Vec::new();
    for index in 0..then_body.results.len() {
        match unify(s, &mut then_body, &mut else_body, index) {
            Unified::Failed(item) => results.push(item),
            Unified::Carried { item, joined } => {
                results.push(item);
                types.extend(joined);
                then_outputs.extend(then_body.results[index].carriers());
                else_outputs.extend(else_body.results[index].carriers());
            }
        }
    }

    let options = attrs![
        THEN_SUBGRAPH_INDEX = s.add_subgraph(then_body.graph, &then_outputs),
        ELSE_SUBGRAPH_INDEX = s.add_subgraph(else_body.graph, &else_outputs)
    ];
    let mut operands = vec![predicate];
    operands.extend(all_carriers(arguments));
    let values = s.b.emit_declared(Code::If, &operands, options, types)?;
    Ok(all_with_carriers(&results, values.into_iter()))
}

/// One result as the conditional gives it.
enum Unified {
    /// `joined` has a type for each carrier of `item`.
    Carried { item: Item, joined: Vec<Type> },
    /// Neither subgraph returns anything for it.
    Failed(Item),
}

/// Brings result `index` of both branches into one form.
fn unify(s: &mut Scope, then_body: &mut Body, else_body: &mut Body, index: usize) -> Unified {
    s.cover(
        then_body,
        index,
        &else_body.results[index],
        Some(&else_body.graph),
    );
    s.cover(
        else_body,
        index,
        &then_body.results[index],
        Some(&then_body.graph),
    );

    let then_result = &then_body.results[index];
    let else_result = &else_body.results[index];
    let failures = [then_result.failure(), else_result.failure()];
    if failures.iter().any(Option::is_some) {
        return Unified::Failed(s.fail_by(failures.into_iter().flatten()));
    }

    let then_types = carrier_types(&then_body.graph, then_result);
    let else_types = carrier_types(&else_body.graph, else_result);
    if let Some(item) = join_items(then_result, else_result)
        && let Some(joined) = join_types(&then_types, &else_types)
    {
        return Unified::Carried { item, joined };
    }
    Unified::Failed(s.fail(error!(
        Unsupported,
        "its branches give different kinds of thing as result {index}"
    )))
}

/// An item that can stand for either, once it has new carriers.
fn join_items(first: &Item, second: &Item) -> Option<Item> {
    match (first, second) {
        (Item::List(first), Item::List(second)) => Some(Item::List(Rc::new(first.join(second)?))),
        (Item::Tensor(_), Item::Tensor(_)) => Some(first.clone()),
        _ if first == second => Some(first.clone()),
        _ => None,
    }
}

fn join_types(first: &[Type], second: &[Type]) -> Option<Vec<Type>> {
    first
        .iter()
        .zip(second)
        .map(|(first, second)| first.join(second))
        .collect()
}

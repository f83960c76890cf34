//! If and Case.

use super::{Body, carriers, facts, truth, types};
use crate::error::error;
use crate::ir::{Type, Value, attrs};
use crate::legalize::node::Node;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tf::{Function, FunctionRef};
use anyhow::{Context, Result, ensure};
use std::{rc::Rc, sync::Arc};

type Branch<'a> = &'a dyn Fn(&mut Scope, &[Item]) -> Result<Vec<Item>>;

pub fn lower_if(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (pred, arguments) = n.all_items().split_first().context("it has no predicate")?;
    let (yes, no) = (
        s.function(n.attr("then_branch")?)?,
        s.function(n.attr("else_branch")?)?,
    );
    if let Some(failure) = pred.failure() {
        return Ok(s.fail_all(failure, arguments, yes.results.len()));
    }
    let pred = s.tensor(pred)?;
    let pred = truth(&mut s.b, pred)?;
    choose(
        s,
        pred,
        arguments,
        [
            &|s, arguments| s.inline(&yes, arguments),
            &|s, arguments| s.inline(&no, arguments),
        ],
    )
}

pub fn lower_case(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let branches: Vec<_> = n
        .attr::<Vec<FunctionRef>>("branches")?
        .into_iter()
        .map(|branch| s.function(branch))
        .collect::<Result<_>>()?;
    ensure!(
        !branches.is_empty() && !n.all_items().is_empty(),
        "it needs an index and a branch"
    );
    if let Some(failure) = n.all_items()[0].failure() {
        return Ok(s.fail_all(failure, n.all_items(), branches[0].results.len()));
    }
    // An index out of range takes the last branch.
    let index = s.tensor(&n.all_items()[0])?;
    let is_negative = s.b.less(index, 0.0)?;
    let index = s.b.select(is_negative, branches.len() as i64, index)?;
    bisect(
        s,
        &branches,
        0,
        &[&[Item::Tensor(index)], &n.all_items()[1..]].concat(),
    )
}

/// Picks among `branches`, the first of which has the number `first`. The index is the first item.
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
    let (index, middle) = (s.tensor(&items[0])?, first + lower.len());
    let pred = s.b.less(index, middle as i64)?;
    choose(
        s,
        pred,
        items,
        [&|s, items| bisect(s, lower, first, items), &|s, items| {
            bisect(s, upper, middle, items)
        }],
    )
}

fn choose(
    s: &mut Scope,
    pred: Value,
    arguments: &[Item],
    [yes, no]: [Branch; 2],
) -> Result<Vec<Item>> {
    if let Some(known) = s.b.uniform_value(pred) {
        return if known == 0.0 {
            no(s, arguments)
        } else {
            yes(s, arguments)
        };
    }
    let arguments = s.portable(arguments);
    let as_outside = |b: &Builder, index: usize| facts(b, &arguments[index]);
    let mut bodies = [
        s.nested("then", &arguments, as_outside, yes)?,
        s.nested("else", &arguments, as_outside, no)?,
    ];
    ensure!(
        bodies[0].results.len() == bodies[1].results.len(),
        "its branches differ in their number of results"
    );

    let (mut results, mut types, mut outputs) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    for index in 0..bodies[0].results.len() {
        results.push(match unify(s, &mut bodies, index) {
            Ok((failed @ Item::Failed(_), _)) => failed,
            Ok((item, joined)) => {
                types.extend(joined);
                outputs
                    .iter_mut()
                    .zip(&bodies)
                    .for_each(|(outputs, body)| outputs.extend(body.results[index].carriers()));
                item
            }
            Err(error) => s.fail(error),
        });
    }
    let [yes, no] = bodies;
    let options = attrs![
        THEN_SUBGRAPH_INDEX = s.adopt(yes.graph, &outputs[0]),
        ELSE_SUBGRAPH_INDEX = s.adopt(no.graph, &outputs[1])
    ];
    let values = s.b.emit_declared(
        Code::If,
        &[vec![pred], carriers(&arguments)].concat(),
        options,
        types,
    )?;
    let mut values = values.into_iter();
    Ok(results
        .iter()
        .map(|item| item.with_carriers(&mut values))
        .collect())
}

/// One result as the If gives it, and the types of its carriers.
fn unify(s: &mut Scope, [yes, no]: &mut [Body; 2], index: usize) -> Result<(Item, Vec<Type>)> {
    s.cover(yes, index, &no.results[index], Some(&no.graph));
    s.cover(no, index, &yes.results[index], Some(&yes.graph));
    let mismatch = || {
        error!(
            Unsupported,
            "its branches give different kinds of thing as result {index}"
        )
    };
    let item = match (&yes.results[index], &no.results[index]) {
        (failed @ Item::Failed(_), _) | (_, failed @ Item::Failed(_)) => {
            return Ok((failed.clone(), Vec::new()));
        }
        (Item::List(first), Item::List(second)) => {
            Item::List(Rc::new(first.admitting(second).ok_or_else(mismatch)?))
        }
        (first @ Item::Tensor(_), Item::Tensor(_)) => first.clone(),
        (first, second) if first == second => first.clone(),
        _ => return Err(mismatch()),
    };
    let [first, second] = [yes, no].map(|body| types(&body.graph, &body.results[index]));
    let joined: Option<_> = first
        .iter()
        .zip(&second)
        .map(|(first, second)| first.join(second))
        .collect();
    Ok((item, joined.ok_or_else(mismatch)?))
}

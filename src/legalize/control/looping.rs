//! While. The body is lowered under assumptions about its variables, which are revised until it confirms them.

use super::{Body, carriers, facts, truth, types};
use crate::error::error;
use crate::ir::{Dim, Fact, Graph, Op, Type, attrs};
use crate::legalize::node::Node;
use crate::legalize::{Item, Scope};
use crate::ops::{self, Purity};
use crate::schema::Code;
use crate::tensor::Tensor;
use crate::tf::{Function, Shape};
use anyhow::{Result, ensure};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Unknown,
    /// The body returns it as it came, so all that is known of it outside holds inside.
    Never,
    Varies,
}

struct Variable {
    given: Item,
    /// What was given, in the form that the loop carries.
    initial: Item,
    change: Change,
    /// The carriers' types over all iterations, where those are wider than their first.
    widened: Option<Vec<Type>>,
}

impl Variable {
    fn types(&self, outer: &Graph) -> Vec<Type> {
        self.widened
            .clone()
            .unwrap_or_else(|| types(outer, &self.initial))
    }

    fn facts(&self, outer: &Graph) -> Vec<Fact> {
        match self.change {
            Change::Never => facts(outer, &self.initial),
            _ => self.types(outer).into_iter().map(Fact::from).collect(),
        }
    }
}

pub fn lower_while(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (cond, body) = (s.function(n.attr("cond")?)?, s.function(n.attr("body")?)?);
    ensure!(
        body.results.len() == n.all_items().len() && cond.results.len() == 1,
        "its functions do not match its inputs"
    );
    let new = |given: Item| Variable {
        initial: given.clone(),
        given,
        change: Change::Unknown,
        widened: None,
    };
    let mut variables: Vec<_> = s.portable(n.all_items()).into_iter().map(new).collect();
    if never_starts(s, &cond, &variables)? {
        return Ok(n.all_items().to_vec());
    }

    let mut declared: Vec<Shape> = n.attr_or("output_shapes", Vec::new())?;
    let body = loop {
        let attempt = s.cx.begin_attempt();
        let mut body = lower_part(s, "body", &body, &variables, false)?;
        variables
            .iter()
            .enumerate()
            .for_each(|(index, variable)| s.cover(&mut body, index, &variable.initial, None));
        // Knowing more can make a type narrower again, so widening waits until nothing more is learned.
        let revised = learn_invariants(&mut variables, &body)
            || allocate_lists(s, &mut variables, &body)
            || widen(s, &mut variables, &body)
            || give_up_failed(s, &mut variables, &body, &mut declared);
        if !revised {
            break body;
        }
        s.cx.discard(attempt);
    };
    let cond = lower_part(s, "cond", &cond, &variables, true)?;
    emit(s, &variables, cond, body)
}

/// Whether the condition is false from the start and has no effect. The body then need not suit the variables' shapes.
fn never_starts(s: &mut Scope, cond: &Function, variables: &[Variable]) -> Result<bool> {
    let as_given = |variable: &Variable| Variable {
        given: variable.given.clone(),
        initial: variable.initial.clone(),
        change: Change::Never,
        widened: None,
    };
    let variables: Vec<_> = variables.iter().map(as_given).collect();
    let attempt = s.cx.begin_attempt();
    let first = lower_part(s, "cond", cond, &variables, true)?;
    let has_failed = s.cx.failures.needed_count() > attempt.needed_failures;
    s.cx.discard(attempt);

    let Item::Tensor(goes_on) = first.results[0] else {
        return Ok(false);
    };
    let is_pure = |op: &Arc<Op>| ops::row(op.code).is_ok_and(|row| row.purity == Purity::Pure);
    let truth = first
        .graph
        .as_constant(goes_on)
        .and_then(Tensor::uniform_value);
    Ok(truth == Some(0.0) && !has_failed && first.graph.ops().all(is_pure))
}

fn lower_part(
    s: &mut Scope,
    role: &str,
    function: &Function,
    variables: &[Variable],
    is_condition: bool,
) -> Result<Body> {
    let arguments: Vec<_> = variables
        .iter()
        .map(|variable| variable.initial.clone())
        .collect();
    s.nested(
        role,
        &arguments,
        |b, index| variables[index].facts(b),
        |s, arguments| {
            let results = s.inline(function, arguments)?;
            match results[..] {
                [Item::Tensor(pred)] if is_condition => {
                    Ok(vec![Item::Tensor(truth(&mut s.b, pred)?)])
                }
                _ => Ok(results),
            }
        },
    )
}

fn learn_invariants(variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (index, variable) in variables.iter_mut().enumerate() {
        let is_unchanged = body.results[index] == body.parameters[index];
        let change = match variable.change {
            Change::Unknown if is_unchanged => Change::Never,
            Change::Never if !is_unchanged => Change::Varies,
            unchanged => unchanged,
        };
        revised |= std::mem::replace(&mut variable.change, change) != change;
    }
    if revised {
        variables
            .iter_mut()
            .for_each(|variable| variable.widened = None);
    }
    revised
}

/// A list needs its buffer before the loop, and a place for the extents in which the body makes its elements differ.
fn allocate_lists(s: &mut Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        if let (Item::List(given), Item::List(list), Item::List(written)) =
            (&variable.given, &variable.initial, result)
            && let Some(layout) = written
                .layout(&body.graph)
                .filter(|layout| !list.covers(&s.b, layout))
        {
            let list = given.covering(&mut s.b, &layout);
            (variable.initial, variable.widened, revised) = (s.list_or_failure(list), None, true);
        }
    }
    revised
}

/// Opens the extents that an iteration changes. Each of them opens once, so this ends.
fn widen(s: &Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        let (first, next, mut widened) = (
            types(&s.b, &variable.initial),
            types(&body.graph, result),
            variable.types(&s.b),
        );
        widened
            .iter_mut()
            .zip(first.iter().zip(&next))
            .for_each(|(ty, (first, next))| open_changing(ty, first, next));
        if widened != variable.types(&s.b) {
            (variable.widened, revised) = (Some(widened), true);
        }
    }
    revised
}

fn open_changing(ty: &mut Type, first: &Type, next: &Type) {
    match (&mut ty.dims, &first.dims, &next.dims) {
        (Some(dims), Some(first), Some(next)) if dims.len() == next.len() => {
            let changing = dims
                .iter_mut()
                .zip(first)
                .zip(next)
                .filter(|((dim, first), next)| **dim == **first && **dim != **next);
            changing.for_each(|((dim, _), _)| *dim = Dim::fresh());
        }
        (dims, ..) => *dims = None,
    }
}

/// A variable that cannot be carried fails from the start, which matters only if something needs it.
fn give_up_failed(
    s: &mut Scope,
    variables: &mut [Variable],
    body: &Body,
    declared: &mut Vec<Shape>,
) -> bool {
    let is_carried = |index: &usize| match (&body.parameters[*index], &body.results[*index]) {
        (Item::Tensor(before), Item::Tensor(after)) => {
            body.graph.dtype(*before) == body.graph.dtype(*after)
        }
        (Item::List(before), Item::List(after)) => before.dtype() == after.dtype(),
        (before, after) => before == after || before.failure().is_some(),
    };
    let failed: Vec<_> = (0..variables.len())
        .filter(|index| !is_carried(index))
        .collect();
    if !failed.is_empty() && !declared.is_empty() {
        // The body may fail only for the first iteration's shapes, so the wider ones that the loop declares get a try.
        for (variable, shape) in variables.iter_mut().zip(std::mem::take(declared)) {
            if let (Item::Tensor(value), None) = (&variable.initial, &variable.widened) {
                variable.widened =
                    s.b.ty(*value)
                        .join(&shape.with_dtype(s.b.dtype(*value)))
                        .map(|ty| vec![ty]);
            }
        }
        return true;
    }
    for &index in &failed {
        let changes_kind = || {
            s.fail(error!(
                Unsupported,
                "loop variable {index} changes its dtype, or which resource it is"
            ))
        };
        variables[index].initial = body.results[index]
            .failure()
            .map_or_else(changes_kind, Item::Failed);
    }
    !failed.is_empty()
}

fn emit(s: &mut Scope, variables: &[Variable], cond: Body, body: Body) -> Result<Vec<Item>> {
    let items: Vec<_> = variables
        .iter()
        .map(|variable| variable.initial.clone())
        .collect();
    let pred = match cond.results[0] {
        Item::Tensor(pred) => pred,
        Item::Failed(failure) => return Ok(s.fail_all(failure, &items, items.len())),
        _ => anyhow::bail!("its condition is not a tensor"),
    };
    let (mut inputs, mut nexts) = (body.graph.inputs.iter().copied(), Vec::new());
    for (variable, result) in variables.iter().zip(&body.results) {
        let unchanged = variable.initial.with_carriers(&mut inputs).carriers();
        nexts.extend(
            if variable.change == Change::Never || unchanged.is_empty() {
                unchanged
            } else {
                result.carriers()
            },
        );
    }
    let types = body
        .graph
        .inputs
        .iter()
        .map(|&input| body.graph.ty(input).clone())
        .collect();
    let options = attrs![
        COND_SUBGRAPH_INDEX = s.adopt(cond.graph, &[pred]),
        BODY_SUBGRAPH_INDEX = s.adopt(body.graph, &nexts)
    ];
    let mut values =
        s.b.emit_declared(Code::While, &carriers(&items), options, types)?
            .into_iter();
    let last = |variable: &Variable| {
        let last = variable.initial.with_carriers(&mut values);
        if variable.change == Change::Never {
            variable.initial.clone()
        } else {
            last
        }
    };
    Ok(variables.iter().map(last).collect())
}

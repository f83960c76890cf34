//! While. The body is lowered under assumptions about its variables, which are revised until it confirms them.

use super::{Body, carriers, truth};
use crate::error::error;
use crate::ir::{Fact, Type, Value, attrs};
use crate::legalize::node::Node;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tf::{Function, Shape};
use anyhow::{Result, ensure};
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Unknown,
    /// The body returns it as it came, so all that is known of it outside holds inside.
    Never,
    Varies,
}

struct Variable {
    initial: Item,
    change: Change,
    /// The carrier's type over all iterations, where that is wider than its first.
    widened: Option<Type>,
}

impl Variable {
    fn fact(&self, b: &Builder, carrier: Value) -> Fact {
        match self.change {
            Change::Never => b.fact(carrier).clone(),
            _ => self.widened.as_ref().unwrap_or(b.ty(carrier)).clone().into(),
        }
    }
}

pub fn lower_while(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (cond, body) = (s.function(n.attr("cond")?)?, s.function(n.attr("body")?)?);
    ensure!(
        body.results.len() == n.all_items().len() && cond.results.len() == 1,
        "its functions do not match its inputs"
    );
    let new = |initial| Variable { initial, change: Change::Unknown, widened: None };
    let mut variables: Vec<_> = s.portable(n.all_items()).into_iter().map(new).collect();
    let mut declared: Vec<Shape> = n.attr_or("output_shapes", Vec::new())?;
    let body = loop {
        let attempt = s.cx.begin_attempt();
        let body = lower_part(s, "body", &body, &variables, false)?;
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

fn lower_part(
    s: &mut Scope,
    role: &str,
    function: &Function,
    variables: &[Variable],
    is_condition: bool,
) -> Result<Body> {
    let arguments: Vec<_> = variables.iter().map(|variable| variable.initial.clone()).collect();
    s.nested(
        role,
        &arguments,
        |b, index, carrier| variables[index].fact(b, carrier),
        |s, arguments| {
            let results = s.inline(function, arguments)?;
            match results[..] {
                [Item::Tensor(pred)] if is_condition => Ok(vec![Item::Tensor(truth(&mut s.b, pred)?)]),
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
        variables.iter_mut().for_each(|variable| variable.widened = None);
    }
    revised
}

/// A list that the body is the first to write needs its buffer before the loop.
fn allocate_lists(s: &mut Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        if let (Item::List(list), Item::List(written)) = (&variable.initial, result) {
            let matching = list.matching(&mut s.b, written, written.stored_element(&body.graph));
            let matching = matching.map_or_else(|error| s.fail(error), |list| Item::List(Rc::new(list)));
            if matching != variable.initial {
                (variable.initial, variable.widened, revised) = (matching, None, true);
            }
        }
    }
    revised
}

/// Opens the extents that an iteration changes. Each of them opens once, so this ends.
fn widen(s: &Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        let (Some(initial), Some(next)) = (variable.initial.carrier(), result.carrier()) else { continue };
        let (first, next) = (s.b.ty(initial), body.graph.ty(next));
        let mut ty = variable.widened.as_ref().unwrap_or(first).clone();
        match (&mut ty.dims, &first.dims, &next.dims) {
            (Some(dims), Some(first), Some(next)) if dims.len() == next.len() => {
                let changing = dims
                    .iter_mut()
                    .zip(first)
                    .zip(next)
                    .filter(|((dim, first), next)| **dim == **first && **dim != **next);
                changing.for_each(|((dim, _), _)| *dim = crate::ir::Dim::fresh());
            }
            (dims, ..) => *dims = None,
        }
        if ty != *variable.widened.as_ref().unwrap_or(first) {
            (variable.widened, revised) = (Some(ty), true);
        }
    }
    revised
}

/// A variable that cannot be carried fails from the start, which matters only if something needs it.
fn give_up_failed(s: &mut Scope, variables: &mut [Variable], body: &Body, declared: &mut Vec<Shape>) -> bool {
    let is_carried = |index: &usize| match (body.parameters[*index].carrier(), body.results[*index].carrier()) {
        (Some(before), Some(after)) => {
            body.graph.dtype(before) == body.graph.dtype(after)
                && std::mem::discriminant(&body.parameters[*index]) == std::mem::discriminant(&body.results[*index])
        }
        _ => body.parameters[*index] == body.results[*index] || body.parameters[*index].failure().is_some(),
    };
    let failed: Vec<_> = (0..variables.len()).filter(|index| !is_carried(index)).collect();
    if !failed.is_empty() && !declared.is_empty() {
        // The body may fail only for the first iteration's shapes, so the wider ones that the loop declares get a try.
        for (variable, shape) in variables.iter_mut().zip(std::mem::take(declared)) {
            if let (Item::Tensor(value), None) = (&variable.initial, &variable.widened) {
                variable.widened = s.b.ty(*value).join(&shape.with_dtype(s.b.dtype(*value)));
            }
        }
        return true;
    }
    for &index in &failed {
        let changes_kind =
            || s.fail(error!(Unsupported, "loop variable {index} changes its dtype, or which resource it is"));
        variables[index].initial = body.results[index].failure().map_or_else(changes_kind, Item::Failed);
    }
    !failed.is_empty()
}

fn emit(s: &mut Scope, variables: &[Variable], cond: Body, body: Body) -> Result<Vec<Item>> {
    let mut items: Vec<_> = variables.iter().map(|variable| variable.initial.clone()).collect();
    let pred = match cond.results[0] {
        Item::Tensor(pred) => pred,
        Item::Failed(failure) => return Ok(s.fail_all(failure, &items, items.len())),
        _ => anyhow::bail!("its condition is not a tensor"),
    };
    let carried: Vec<_> = (0..items.len()).filter(|&index| items[index].carrier().is_some()).collect();
    let next = |(&index, &input): (&usize, &Value)| match variables[index].change {
        Change::Never => input,
        _ => body.results[index].carrier().unwrap_or(input),
    };
    let nexts: Vec<_> = carried.iter().zip(&body.graph.inputs).map(next).collect();
    let types = body.graph.inputs.iter().map(|&input| body.graph.ty(input).clone()).collect();
    let options =
        attrs![COND_SUBGRAPH_INDEX = s.adopt(cond.graph, &[pred]), BODY_SUBGRAPH_INDEX = s.adopt(body.graph, &nexts)];
    for (index, value) in carried.into_iter().zip(s.b.emit_declared(Code::While, &carriers(&items), options, types)?) {
        if variables[index].change != Change::Never {
            items[index] = items[index].with_carrier(value);
        }
    }
    Ok(items)
}

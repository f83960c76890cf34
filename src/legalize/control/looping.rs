//! While.
//!
//! The types inside a loop's body must hold for every iteration, but only those of the first are known. So the body is
//! lowered under assumptions about the loop variables, which are revised until it confirms them. Each round makes the
//! first of these revisions that applies, and lowers the body again:
//!
//! 1. A variable that the body returns unchanged is invariant, and keeps all that is known of it outside.
//! 2. A list that the body writes gets a buffer before the loop.
//! 3. An extent that an iteration changes becomes unknown.
//! 4. A variable that cannot be carried from one iteration to the next becomes a failure.

use super::nested::{Body, all_carriers, all_with_carriers, carrier_facts, carrier_types};
use super::truth;
use crate::error::error;
use crate::ir::{Dim, Fact, Graph, Op, Type, Value, attrs};
use crate::legalize::node::Node;
use crate::legalize::{Item, Scope};
use crate::ops::{self, Builder, Purity};
use crate::schema::Code;
use crate::tensor::Tensor;
use crate::tf::{Function, Shape};
use anyhow::{Result, bail, ensure};

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Unknown,
    /// The body returns it as it came, so all that is known of it outside holds inside.
    Never,
    /// It was taken to be invariant, and turned out not to be. This is final, so that the rounds end.
    Varies,
}

/// A loop variable, and what is assumed of it.
struct Variable {
    given: Item,
    /// What was given, in the form that the loop carries.
    initial: Item,
    change: Change,
    /// The carriers' types over all iterations, where those are wider than their first.
    widened: Option<Vec<Type>>,
}

impl Variable {
    fn new(given: Item, change: Change) -> Variable {
        Variable {
            initial: given.clone(),
            given,
            change,
            widened: None,
        }
    }

    /// The types of its carriers inside the loop.
    fn types(&self, outer: &Graph) -> Vec<Type> {
        match &self.widened {
            Some(types) => types.clone(),
            None => carrier_types(outer, &self.initial),
        }
    }

    /// What is known of its carriers inside the loop.
    fn facts(&self, outer: &Graph) -> Vec<Fact> {
        match self.change {
            Change::Never => carrier_facts(outer, &self.initial),
            _ => self.types(outer).into_iter().map(Fact::from).collect(),
        }
    }
}

fn new_variables(items: &[Item], change: Change) -> Vec<Variable> {
    items
        .iter()
        .map(|item| Variable::new(item.clone(), change))
        .collect()
}

fn initial_items(variables: &[Variable]) -> Vec<Item> {
    variables
        .iter()
        .map(|variable| variable.initial.clone())
        .collect()
}

pub fn lower_while(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let condition = s.function(n.attr("cond")?)?;
    let body = s.function(n.attr("body")?)?;
    ensure!(
        body.results.len() == n.all_items().len() && condition.results.len() == 1,
        "its functions do not match its inputs"
    );

    let given = s.portable(n.all_items());
    if never_starts(s, &condition, &given)? {
        return Ok(n.all_items().to_vec());
    }

    let mut variables = new_variables(&given, Change::Unknown);
    let declared = n.attr_or("output_shapes", Vec::new())?;
    let body = settle_body(s, &body, &mut variables, declared)?;
    let condition = lower_condition(s, &condition, &variables)?;
    emit_while(s, n, &variables, condition, body)
}

/// Whether the condition is false from the start and has no effect. The body then need not suit the variables' shapes.
fn never_starts(s: &mut Scope, condition: &Function, given: &[Item]) -> Result<bool> {
    let attempt = s.cx.begin_attempt();
    let first = lower_condition(s, condition, &new_variables(given, Change::Never))?;
    let has_failed = s.cx.failures.needed_count() > attempt.needed_failures;
    s.cx.discard(attempt);

    let Item::Tensor(predicate) = first.results[0] else {
        return Ok(false);
    };
    let known = first
        .graph
        .as_constant(predicate)
        .and_then(Tensor::uniform_value);
    Ok(known == Some(0.0) && !has_failed && first.graph.ops().all(is_pure))
}

fn is_pure(op: &Op) -> bool {
    ops::row(op.code).is_ok_and(|row| row.purity == Purity::Pure)
}

fn lower_condition(s: &mut Scope, function: &Function, variables: &[Variable]) -> Result<Body> {
    let facts_of = |b: &Builder, index: usize| variables[index].facts(b);
    s.nested(
        "cond",
        &initial_items(variables),
        facts_of,
        |s, arguments| {
            let mut results = s.inline(function, arguments)?;
            if let [Item::Tensor(predicate)] = &mut results[..] {
                *predicate = truth(&mut s.b, *predicate)?;
            }
            Ok(results)
        },
    )
}

fn lower_body(s: &mut Scope, function: &Function, variables: &[Variable]) -> Result<Body> {
    let facts_of = |b: &Builder, index: usize| variables[index].facts(b);
    let mut body = s.nested(
        "body",
        &initial_items(variables),
        facts_of,
        |s, arguments| s.inline(function, arguments),
    )?;

    // A list must come back with all the carriers that it went in with.
    for (index, variable) in variables.iter().enumerate() {
        s.cover(&mut body, index, &variable.initial, None);
    }
    Ok(body)
}

/// Lowers the body until it confirms what is assumed of `variables`. `declared` are the node's shapes for them, if any.
fn settle_body(
    s: &mut Scope,
    function: &Function,
    variables: &mut [Variable],
    mut declared: Vec<Shape>,
) -> Result<Body> {
    loop {
        let attempt = s.cx.begin_attempt();
        let body = lower_body(s, function, variables)?;

        // Knowing more can make a type narrower again, so widening waits until nothing more is learned.
        let revised = learn_invariants(variables, &body)
            || allocate_lists(s, variables, &body)
            || widen(s, variables, &body)
            || revise_uncarried(s, variables, &body, &mut declared);
        if !revised {
            return Ok(body);
        }
        s.cx.discard(attempt);
    }
}

fn learn_invariants(variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (index, variable) in variables.iter_mut().enumerate() {
        let is_unchanged = body.results[index] == body.parameters[index];
        variable.change = match variable.change {
            Change::Unknown if is_unchanged => Change::Never,
            Change::Never if !is_unchanged => Change::Varies,
            _ => continue,
        };
        revised = true;
    }

    if revised {
        for variable in variables {
            variable.widened = None;
        }
    }
    revised
}

/// A list needs its buffer before the loop, and a place for the extents in which the body makes its elements differ.
fn allocate_lists(s: &mut Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        if let Item::List(given) = &variable.given
            && let Item::List(initial) = &variable.initial
            && let Item::List(written) = result
            && let Some(layout) = written.layout(&body.graph)
            && !initial.covers(&s.b, &layout)
        {
            let list = given.covering(&mut s.b, &layout);
            variable.initial = s.list_or_failure(list);
            variable.widened = None;
            revised = true;
        }
    }
    revised
}

/// Opens the extents that an iteration changes. Each of them opens once, so this ends.
fn widen(s: &Scope, variables: &mut [Variable], body: &Body) -> bool {
    let mut revised = false;
    for (variable, result) in variables.iter_mut().zip(&body.results) {
        let first = carrier_types(&s.b, &variable.initial);
        let next = carrier_types(&body.graph, result);
        let assumed = variable.types(&s.b);

        let mut widened = assumed.clone();
        for ((ty, first), next) in widened.iter_mut().zip(&first).zip(&next) {
            open_changing_extents(ty, first, next);
        }
        if widened != assumed {
            variable.widened = Some(widened);
            revised = true;
        }
    }
    revised
}

/// `ty` is what the body was told of a carrier, `first` its type before the loop, and `next` what the body returned.
fn open_changing_extents(ty: &mut Type, first: &Type, next: &Type) {
    if let Some(dims) = &mut ty.dims
        && let Some(first) = &first.dims
        && let Some(next) = &next.dims
        && dims.len() == next.len()
    {
        for ((dim, first), next) in dims.iter_mut().zip(first).zip(next) {
            let is_opened = dim != first;
            if !is_opened && dim != next {
                *dim = Dim::fresh();
            }
        }
    } else {
        ty.dims = None;
    }
}

/// A variable that cannot be carried fails from the start, which matters only if something needs it.
fn revise_uncarried(
    s: &mut Scope,
    variables: &mut [Variable],
    body: &Body,
    declared: &mut Vec<Shape>,
) -> bool {
    let uncarried: Vec<_> = (0..variables.len())
        .filter(|&index| !is_carried(body, index))
        .collect();
    if uncarried.is_empty() {
        return false;
    }

    // The body may fail only for the first iteration's shapes, so the wider ones that the loop declares get one try.
    if !declared.is_empty() {
        widen_to_declared(&s.b, variables, std::mem::take(declared));
        return true;
    }

    for index in uncarried {
        variables[index].widened = None;
        variables[index].initial = match body.results[index].failure() {
            Some(failure) => Item::Failed(failure),
            None => s.fail(error!(
                Unsupported,
                "loop variable {index} changes its dtype, or which resource it is"
            )),
        };
    }
    true
}

/// Whether what the body returns for variable `index` can enter the next iteration in its place.
fn is_carried(body: &Body, index: usize) -> bool {
    match (&body.parameters[index], &body.results[index]) {
        (Item::Tensor(before), Item::Tensor(after)) => {
            body.graph.dtype(*before) == body.graph.dtype(*after)
        }
        (Item::List(before), Item::List(after)) => before.dtype() == after.dtype(),
        (before, after) => before == after || before.failure().is_some(),
    }
}

fn widen_to_declared(outer: &Graph, variables: &mut [Variable], declared: Vec<Shape>) {
    for (variable, shape) in variables.iter_mut().zip(declared) {
        if let Item::Tensor(value) = variable.initial
            && variable.widened.is_none()
        {
            let first = outer.ty(value);
            let joined = first.join(&shape.with_dtype(first.dtype));
            variable.widened = joined.map(|ty| vec![ty]);
        }
    }
}

fn emit_while(
    s: &mut Scope,
    n: &Node,
    variables: &[Variable],
    condition: Body,
    body: Body,
) -> Result<Vec<Item>> {
    let initial = initial_items(variables);
    let predicate = match condition.results[0] {
        Item::Tensor(predicate) => predicate,
        Item::Failed(failure) => return Ok(s.fail_all(n, failure, &[initial])),
        _ => bail!("its condition is not a tensor"),
    };

    let outputs = body_outputs(variables, &body);
    let inputs = body.graph.inputs.iter();
    let types = inputs.map(|&input| body.graph.ty(input).clone()).collect();
    let options = attrs![
        COND_SUBGRAPH_INDEX = s.add_subgraph(condition.graph, &[predicate]),
        BODY_SUBGRAPH_INDEX = s.add_subgraph(body.graph, &outputs)
    ];
    let operands = all_carriers(&initial);
    let values = s.b.emit_declared(Code::While, &operands, options, types)?;

    let mut results = all_with_carriers(&initial, values.into_iter());
    for (result, variable) in results.iter_mut().zip(variables) {
        // More is known of an invariant as it went in than as it comes out.
        if variable.change == Change::Never {
            *result = variable.initial.clone();
        }
    }
    Ok(results)
}

/// The carriers for the next iteration. An invariant passes on its own inputs, and not a constant that stands for them.
fn body_outputs(variables: &[Variable], body: &Body) -> Vec<Value> {
    let mut inputs = body.graph.inputs.iter().copied();
    let mut outputs = Vec::new();
    for (variable, result) in variables.iter().zip(&body.results) {
        let own_inputs = variable.initial.with_carriers(&mut inputs).carriers();
        if variable.change == Change::Never || own_inputs.is_empty() {
            outputs.extend(own_inputs);
        } else {
            outputs.extend(result.carriers());
        }
    }
    outputs
}

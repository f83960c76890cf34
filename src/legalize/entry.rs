//! Builds the graph for one signature.

use super::interpret::unfed_nodes;
use super::{Context, Item, Scope, Settings};
use crate::error::{error, printable, unsupported};
use crate::ir::{Entry, Graph, Origin, Type, Value};
use crate::ops::Builder;
use crate::tensor::{DType, checked_len};
use crate::tf::{Feed, Port, Program, Shape, Signature};
use anyhow::{Context as _, Result, bail};
use rustc_hash::FxHashMap;

pub(super) fn lower(cx: &mut Context, signature: &Signature) -> Result<()> {
    let name = match &signature.key {
        Some(key) if cx.program.signatures.len() > 1 => key.as_str(),
        _ => "main",
    };
    let mut graph = Graph::new(name);
    let inputs = add_inputs(&mut graph, cx.program, signature)?;

    let mut scope = Scope {
        cx,
        b: Builder::new(&mut graph, Origin::default()),
    };
    let items = run_signature(&mut scope, signature, inputs)?;
    let outputs = output_values(&mut scope, signature, &items)?;
    graph.set_outputs(&outputs);

    let input_names = signature.inputs.iter().map(|feed| feed.name.clone());
    let output_names = signature.outputs.iter().map(|(name, _)| name.clone());
    let entry = Entry {
        key: signature.key.clone(),
        graph: cx.module.add_graph(graph),
        inputs: input_names.collect(),
        outputs: output_names.collect(),
    };
    cx.module.entries.push(entry);
    Ok(())
}

fn add_inputs(
    graph: &mut Graph,
    program: &Program,
    signature: &Signature,
) -> Result<FxHashMap<Port, Item>> {
    let mut inputs = FxHashMap::default();
    for feed in &signature.inputs {
        let ty = input_type(program, feed)
            .with_context(|| format!("input '{}'", printable(&feed.name)))?;
        inputs.insert(feed.port, Item::Tensor(graph.add_input(ty)));
    }
    Ok(inputs)
}

/// Returns an item for each output.
fn run_signature(
    scope: &mut Scope,
    signature: &Signature,
    inputs: FxHashMap<Port, Item>,
) -> Result<Vec<Item>> {
    let program = scope.cx.program;
    let fed: FxHashMap<_, _> = scope.asset_paths().into_iter().chain(inputs).collect();
    let ports: Vec<_> = signature.outputs.iter().map(|(_, port)| *port).collect();
    let root = program.root_for(&unfed_nodes(&ports, &fed), &fed)?;

    // A tensor inside a function has no port in the root, so it is looked up among the nodes that ran.
    scope.cx.inner_nodes = (!signature.inner_outputs.is_empty()).then(Default::default);
    let mut items = scope.run(&root, fed, &ports)?;
    let inner_nodes = scope.cx.inner_nodes.take().unwrap_or_default();

    for ((name, _), item) in signature.outputs.iter().zip(&mut items) {
        if signature.inner_outputs.contains(name) {
            *item = inner_nodes.find(name)?;
        }
    }
    Ok(items)
}

/// An output that failed is left out, and is reported later with all the others.
fn output_values(scope: &mut Scope, signature: &Signature, items: &[Item]) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    for ((name, _), item) in signature.outputs.iter().zip(items) {
        if let Some(failure) = item.failure() {
            scope.cx.failures.mark_needed(failure);
            continue;
        }
        let value = scope.tensor(item);
        values.push(value.with_context(|| format!("output '{}'", printable(name)))?);
    }
    Ok(values)
}

fn input_type(program: &Program, feed: &Feed) -> Result<Type> {
    let ty = match (feed.dtype, &feed.shape) {
        (Some(dtype), Some(shape)) => shape.with_dtype(dtype),
        _ => completed_type(program, feed)?,
    };
    if matches!(ty.dtype, DType::Resource | DType::Variant) {
        unsupported!("an app cannot supply a {} tensor", ty.dtype);
    }

    let dims = ty.dims.iter().flatten();
    let least_shape: Vec<_> = dims.map(|dim| dim.value().unwrap_or(1) as usize).collect();
    checked_len(&least_shape)?;
    Ok(ty)
}

/// Takes from the graph what the feed does not state.
fn completed_type(program: &Program, feed: &Feed) -> Result<Type> {
    let Some(found) = inferred_type(program, feed).or_else(|| declared_type(program, feed)) else {
        bail!(error!(
            InvalidOptions,
            "its type is unknown\nname another tensor with --inputs"
        ));
    };

    // Each input gets symbols of its own: an app may resize one without the others.
    let shape = feed.shape.clone().unwrap_or(Shape(found.sizes()));
    Ok(shape.with_dtype(found.dtype))
}

fn declared_type(program: &Program, feed: &Feed) -> Option<Type> {
    let node = &program.root.nodes[feed.port.node];
    let types = program.declared_types(node)?;
    types.get(feed.port.output).cloned()
}

/// Lowers what comes before an inner tensor, only to learn its type.
fn inferred_type(program: &Program, feed: &Feed) -> Option<Type> {
    let settings = Settings::default();
    let mut cx = Context::new(program, &settings);
    cx.feeds_placeholders = true;
    let mut graph = Graph::new("");
    let mut scope = Scope {
        cx: &mut cx,
        b: Builder::new(&mut graph, Origin::default()),
    };

    let fed = FxHashMap::default();
    let root = program.root_for(&[feed.port.node], &fed).ok()?;
    let items = scope.run(&root, fed, &[feed.port]).ok()?;
    let value = scope.tensor(items.last()?).ok()?;
    Some(graph.ty(value).clone())
}

//! Builds the graph for one signature.

use super::{Context, Item, Scope, Settings};
use crate::error::{error, printable, unsupported};
use crate::ir::{Entry, Graph, Origin, Type};
use crate::ops::Builder;
use crate::tensor::{DType, checked_len};
use crate::tf::{Feed, Program, Shape, Signature};
use anyhow::{Context as _, Result};
use rustc_hash::FxHashMap;

pub(super) fn lower(cx: &mut Context, signature: &Signature) -> Result<()> {
    let program = cx.program;
    let name = signature
        .key
        .as_deref()
        .filter(|_| program.signatures.len() > 1)
        .unwrap_or("main");
    let mut graph = Graph::new(name);
    let mut fed = FxHashMap::default();
    for feed in &signature.inputs {
        let ty = input_type(program, feed)
            .with_context(|| format!("input '{}'", printable(&feed.name)))?;
        fed.insert(feed.port, Item::Tensor(graph.add_input(ty)));
    }
    let mut scope = Scope {
        cx,
        b: Builder::new(&mut graph, Origin::default()),
    };
    let ports: Vec<_> = signature.outputs.iter().map(|(_, port)| *port).collect();
    let fed: FxHashMap<_, _> = scope.asset_paths().into_iter().chain(fed).collect();
    let roots: Vec<_> = ports
        .iter()
        .filter(|port| !fed.contains_key(port))
        .map(|port| port.node)
        .collect();
    scope.cx.inner_nodes = (!signature.inner_outputs.is_empty()).then(Default::default);
    let mut items = scope.run(&*program.root_for(&roots, &fed)?, fed, &ports)?;
    let inner_nodes = scope.cx.inner_nodes.take().unwrap_or_default();
    for ((name, _), item) in signature.outputs.iter().zip(&mut items) {
        if signature.inner_outputs.contains(name) {
            *item = inner_nodes.find(name)?;
        }
    }

    let mut outputs = Vec::new();
    for ((name, _), item) in signature.outputs.iter().zip(&items) {
        match item {
            Item::Failed(failure) => scope.cx.failures.mark_needed(*failure),
            item => outputs.push(
                scope
                    .tensor(item)
                    .with_context(|| format!("output '{}'", printable(name)))?,
            ),
        }
    }
    graph.set_outputs(&outputs);
    let entry = Entry {
        key: signature.key.clone(),
        graph: cx.module.add_graph(graph),
        inputs: signature
            .inputs
            .iter()
            .map(|feed| feed.name.clone())
            .collect(),
        outputs: signature
            .outputs
            .iter()
            .map(|(name, _)| name.clone())
            .collect(),
    };
    cx.module.entries.push(entry);
    Ok(())
}

fn input_type(program: &Program, feed: &Feed) -> Result<Type> {
    let ty = match (feed.dtype, &feed.shape) {
        (Some(dtype), Some(shape)) => shape.with_dtype(dtype),
        _ => {
            let declared = || {
                program
                    .library
                    .declared_types(&program.root.nodes[feed.port.node])?
                    .get(feed.port.output)
                    .cloned()
            };
            let found = inferred_type(program, feed).or_else(declared);
            let found = found.ok_or_else(|| {
                error!(
                    InvalidOptions,
                    "its type is unknown\nname another tensor with --inputs"
                )
            })?;
            // Each input gets symbols of its own: an app may resize one without the others.
            feed.shape
                .clone()
                .unwrap_or(Shape(found.sizes()))
                .with_dtype(found.dtype)
        }
    };
    if matches!(ty.dtype, DType::Resource | DType::Variant) {
        unsupported!("an app cannot supply a {} tensor", ty.dtype);
    }
    checked_len(
        &ty.dims
            .iter()
            .flatten()
            .map(|dim| dim.value().unwrap_or(1) as usize)
            .collect::<Vec<_>>(),
    )?;
    Ok(ty)
}

/// Lowers what comes before an inner tensor, only to learn its type.
fn inferred_type(program: &Program, feed: &Feed) -> Option<Type> {
    let settings = Settings::default();
    let mut cx = Context {
        feeds_placeholders: true,
        ..Context::new(program, &settings)
    };
    let mut graph = Graph::new("");
    let mut scope = Scope {
        cx: &mut cx,
        b: Builder::new(&mut graph, Origin::default()),
    };
    let fed = FxHashMap::default();
    let item = scope
        .run(
            &*program.root_for(&[feed.port.node], &fed).ok()?,
            fed,
            &[feed.port],
        )
        .ok()?
        .pop()?;
    let value = scope.tensor(&item).ok()?;
    Some(graph.ty(value).clone())
}

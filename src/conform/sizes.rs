//! Gives a module's inputs fixed sizes, and works out all that follows from them.

use crate::error::{error, listed, printable, suggestion};
use crate::ir::{Dim, Fact, Graph, Module, Op, OpId, PINNED_VERSION, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::BODY_SUBGRAPH_INDEX;
use crate::target::{Platform, Usage};
use crate::tensor::{DType, checked_len};
use anyhow::{Context, Result, ensure};

/// Deeper control flow keeps the sizes that it has.
const MOST_NESTING: usize = 32;

/// The sizes that an input gets on a device, where they are not all known: an open first axis is taken for the batch.
pub fn device_sizes(
    name: &str,
    sizes: Option<&[i64]>,
    platform: &Platform,
    warnings: &mut Vec<String>,
) -> Result<Option<Vec<i64>>> {
    let name = printable(name);
    match sizes {
        Some(sizes) if platform.device.is_none() || sizes.iter().all(|&size| size >= 0) => Ok(None),
        None if platform.device.is_none() => Ok(None),
        Some([_, rest @ ..]) if rest.iter().all(|&size| size >= 0) => {
            warnings.push(format!(
                "{platform} needs fixed sizes, so input '{name}' gets a batch of 1; --shape sets another"
            ));
            Ok(Some([&[1], rest].concat()))
        }
        _ => {
            let spelled = |(axis, &size): (usize, &i64)| match (axis, size) {
                (0, ..0) => "1".into(),
                (_, ..0) => "SIZE".into(),
                _ => size.to_string(),
            };
            let example = sizes.map_or("SIZES".into(), |sizes| {
                sizes
                    .iter()
                    .enumerate()
                    .map(spelled)
                    .collect::<Vec<_>>()
                    .join(",")
            });
            Err(error!(
                InvalidOptions,
                "{platform} needs fixed sizes, but input '{name}' has open ones\ngive them with --shape {name}={example}"
            ))
        }
    }
}

/// For a file's inputs, and those of a graph whose types only lowering could tell. `shapes` only fills in open sizes.
pub fn fix_sizes(
    module: &mut Module,
    shapes: &[(String, Vec<i64>)],
    platform: &Platform,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let names = || {
        module
            .entries
            .iter()
            .flat_map(|entry| &entry.inputs)
            .map(String::as_str)
    };

    let named = |name: &str| {
        module
            .only_input()
            .filter(|_| name.is_empty())
            .unwrap_or(name)
            .to_string()
    };
    let shapes: Vec<_> = shapes
        .iter()
        .map(|(name, sizes)| (named(name), sizes))
        .collect();
    if let Some((name, _)) = shapes
        .iter()
        .find(|(name, _)| !names().any(|own| own == name))
    {
        ensure!(
            !name.is_empty(),
            error!(
                InvalidOptions,
                "--shape: write NAME=SIZES to say which of {} is meant",
                listed(names())
            )
        );
        let hint = suggestion(name, names());
        return Err(error!(
            InvalidOptions,
            "--shape: '{name}' is not among the inputs {}{hint}",
            listed(names())
        ));
    }
    let is_open = |graph: &Graph| graph.ops().any(|op| !Usage::of(graph, op).is_static());
    let is_due =
        !shapes.is_empty() || (platform.device.is_some() && module.graphs.iter().any(is_open));
    for entry in module.entries.clone() {
        let graph = &mut module.graphs[entry.graph];
        for (name, input) in entry.inputs.iter().zip(graph.inputs.clone()) {
            for (_, sizes) in shapes.iter().filter(|(own, _)| own == name) {
                set_sizes(graph, input, sizes)
                    .with_context(|| format!("--shape: input '{name}'"))?;
            }
            if let Some(sizes) =
                device_sizes(name, graph.ty(input).sizes().as_deref(), platform, warnings)?
            {
                set_sizes(graph, input, &sizes)?;
            }
        }
        if is_due {
            propagate(module, entry.graph, 0)?;
        }
    }
    Ok(())
}

fn set_sizes(graph: &mut Graph, input: Value, sizes: &[i64]) -> Result<()> {
    checked_len(
        &sizes
            .iter()
            .map(|&size| size.max(1) as usize)
            .collect::<Vec<_>>(),
    )
    .map_err(|error| error!(InvalidOptions, "{error}"))?;
    let ty = Type::new(
        graph.dtype(input),
        sizes
            .iter()
            .map(|&size| Dim::from_declared(size))
            .collect::<Vec<_>>(),
    );
    let merged = graph.ty(input).merge(&ty);
    ensure!(
        merged.is_some(),
        error!(
            InvalidOptions,
            "the file has {}, and only its open sizes can be set",
            graph.ty(input)
        )
    );
    graph.fact_mut(input).ty = merged.unwrap_or(ty);
    Ok(())
}

fn propagate(module: &mut Module, index: usize, depth: usize) -> Result<()> {
    for id in module.graphs[index].op_ids().collect::<Vec<_>>() {
        let op = module.graphs[index].op(id).clone();
        match op.code {
            Code::If | Code::While if depth < MOST_NESTING => {
                through_callees(module, index, &op, depth)?
            }
            _ => refine(&mut module.graphs[index], id, &op)
                .with_context(|| format!("with these sizes, {}", op.origin))?,
        }
    }
    Ok(())
}

fn refine(graph: &mut Graph, id: OpId, op: &Op) -> Result<()> {
    let usage = Usage::of(graph, op);
    let is_settled = op
        .outputs
        .iter()
        .all(|&output| graph.ty(output).shape().is_some() && !graph.dtype(output).is_integer());
    let is_quantized = usage.tensors().any(|value| usage.is_quantized(value));
    if is_settled || crate::ops::row(op.code).is_err() {
        return Ok(());
    }
    // Rows describe float ops, and a quantized one has the same shapes.
    let as_float = |graph: &mut Graph, &input: &Value| match graph.quantization(input).is_some()
        && is_quantized
    {
        true => graph.add_value(graph.ty(input).with_dtype(DType::F32).into()),
        false => input,
    };
    let inputs: Vec<_> = op
        .inputs
        .iter()
        .map(|input| as_float(graph, input))
        .collect();
    let facts = Builder::before(graph, id).result_facts(
        op.code,
        &inputs,
        &op.attrs.clone().without(PINNED_VERSION),
    );
    let Some(facts) = (if op.is_pinned() {
        facts.unwrap_or(None)
    } else {
        facts?
    }) else {
        return Ok(());
    };
    for (&output, fact) in op.outputs.iter().zip(facts) {
        let ty = graph
            .ty(output)
            .merge(&fact.ty.with_dtype(graph.dtype(output)));
        let ty = ty.ok_or_else(|| {
            error!(
                InvalidOptions,
                "it gives {}, but the file has {}",
                fact.ty,
                graph.ty(output)
            )
        })?;
        match fact.constant.filter(|constant| {
            constant.dtype() == ty.dtype
                && ty.dtype.is_integer()
                && graph.quantization(output).is_none()
        }) {
            Some(constant) => {
                let known = graph.add_value(constant.into());
                graph.replace_uses(output, known);
            }
            None => {
                *graph.fact_mut(output) = Fact {
                    partial: fact.partial,
                    ..ty.into()
                }
            }
        }
    }
    Ok(())
}

/// A loop's variables keep their first sizes only if its body gives them back.
fn through_callees(module: &mut Module, index: usize, op: &Op, depth: usize) -> Result<()> {
    let callees: Vec<_> = op.callees().map(|(_, callee)| callee).collect();
    let all_ops = module.graphs.iter().flat_map(Graph::ops);
    let calls = all_ops
        .flat_map(|op| op.callees())
        .filter(|(_, callee)| callees.contains(callee))
        .count();
    if calls != callees.len()
        || module
            .entries
            .iter()
            .any(|entry| callees.contains(&entry.graph))
    {
        return Ok(());
    }
    let types = |graph: &Graph, values: &[Value]| {
        values
            .iter()
            .map(|&value| graph.ty(value).clone())
            .collect::<Vec<_>>()
    };
    let given = types(
        &module.graphs[index],
        op.inputs
            .get(usize::from(op.code == Code::If)..)
            .unwrap_or_default(),
    );
    let mut trial = module.clone();
    for &callee in &callees {
        let graph = &mut trial.graphs[callee];
        graph
            .inputs
            .clone()
            .into_iter()
            .zip(&given)
            .for_each(|(input, ty)| narrow(graph, input, ty));
        if propagate(&mut trial, callee, depth + 1).is_err() {
            return Ok(());
        }
    }
    let results = |callee: usize| types(&trial.graphs[callee], trial.graphs[callee].outputs());
    let found = match op.code {
        Code::If => callees
            .iter()
            .map(|&callee| results(callee))
            .reduce(|a, b| if a == b { a } else { Vec::new() }),
        _ => Some(results(op.attrs.get(BODY_SUBGRAPH_INDEX) as usize))
            .filter(|results| *results == given),
    };
    if let Some(found) = found {
        *module = trial;
        op.outputs
            .iter()
            .zip(&found)
            .for_each(|(&output, ty)| narrow(&mut module.graphs[index], output, ty));
    }
    Ok(())
}

fn narrow(graph: &mut Graph, value: Value, ty: &Type) {
    if let Some(merged) = graph.ty(value).merge(ty) {
        graph.fact_mut(value).ty = merged;
    }
}

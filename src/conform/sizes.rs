//! Gives a module's inputs fixed sizes, and works out all that follows from them.
//!
//! Each op's results are inferred again from its operands' new types, in order. A loop or a branch passes the sizes on to
//! its graphs in a trial, which counts only if they give consistent ones back.

use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, printable, suggestion};
use crate::ir::{Dim, Fact, Graph, Module, Op, OpId, Type, Value};
use crate::kernels::{Platform, Usage};
use crate::ops::{self, Builder};
use crate::schema::Code;
use crate::tensor::{DType, checked_len};
use anyhow::{Context, Result, ensure};

/// Deeper control flow keeps the sizes that it has.
const MOST_NESTING: usize = 32;

/// The sizes that an input gets on a device, where they are not all known: an open first axis is taken for the batch.
pub fn device_sizes(
    name: &str,
    sizes: Option<&[i64]>,
    platform: &Platform,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Option<Vec<i64>>> {
    let are_fixed = |sizes: &[i64]| sizes.iter().all(|&size| size >= 0);
    if platform.device.is_none() || sizes.is_some_and(are_fixed) {
        return Ok(None);
    }
    let name = printable(name);
    if let Some([_, rest @ ..]) = sizes
        && are_fixed(rest)
    {
        let warning = diagnostic!(
            SizesChanged,
            "{platform} needs fixed sizes, so input '{name}' gets a batch of 1"
        );
        diagnostics.push(warning.about(name).remedy("--shape sets another"));
        return Ok(Some([&[1], rest].concat()));
    }

    let example = sizes.map_or("SIZES".into(), example_shape);
    Err(error!(
        InvalidOptions,
        "{platform} needs fixed sizes, but input '{name}' has open ones\ngive them with --shape {name}={example}"
    ))
}

/// Such as "1,SIZE,SIZE,3".
fn example_shape(sizes: &[i64]) -> String {
    let spelled = |(axis, &size): (usize, &i64)| match (axis, size) {
        (0, ..0) => "1".into(),
        (_, ..0) => "SIZE".into(),
        _ => size.to_string(),
    };
    let sizes: Vec<_> = sizes.iter().enumerate().map(spelled).collect();
    sizes.join(",")
}

/// For a file's inputs, and those of a graph whose types only lowering could tell. `shapes` only fills in open sizes.
pub fn fix_sizes(
    module: &mut Module,
    shapes: &[(String, Vec<i64>)],
    platform: &Platform,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<()> {
    if shapes.is_empty() && platform.device.is_none() {
        return Ok(());
    }
    let names = shapes
        .iter()
        .map(|(name, _)| input_name(module, name))
        .collect::<Result<Vec<_>>>()?;
    let has_open_sizes = |graph: &Graph| graph.ops().any(|op| !Usage::of(graph, op).is_static());
    let must_propagate = !shapes.is_empty()
        || (platform.device.is_some() && module.graphs.iter().any(has_open_sizes));

    for entry in module.entries.clone() {
        let graph = &mut module.graphs[entry.graph];
        for (name, input) in entry.inputs.iter().zip(graph.inputs.clone()) {
            for (_, (_, sizes)) in names.iter().zip(shapes).filter(|(own, _)| *own == name) {
                set_sizes(graph, input, sizes)
                    .with_context(|| format!("--shape: input '{name}'"))?;
            }
            if let Some(sizes) = device_sizes(
                name,
                graph.ty(input).sizes().as_deref(),
                platform,
                diagnostics,
            )? {
                set_sizes(graph, input, &sizes)?;
            }
        }
        if must_propagate {
            propagate(module, entry.graph, 0)?;
        }
    }
    Ok(())
}

/// A file with an open batch as a device sees it that reads only the stored sizes, where an open one is 1. `None` unless
/// a batch of 1 really makes each open size 1.
pub fn at_stored_sizes(module: &Module, platform: &Platform) -> Option<Module> {
    platform.device.filter(|device| device.reads_stored_sizes)?;
    let mut inferred = module.clone();
    ops::adopt(&mut inferred);
    fix_sizes(&mut inferred, &[], platform, &mut Vec::new()).ok()?;

    let mut stored = module.clone();
    for (graph, inferred) in stored.graphs.iter_mut().zip(&inferred.graphs) {
        let mut values = graph.inputs.clone();
        values.extend(graph.ops().flat_map(|op| op.outputs.clone()));
        for value in values {
            let Some(dims) = &mut graph.fact_mut(value).ty.dims else {
                continue;
            };
            for dim in dims.iter_mut().filter(|dim| dim.value().is_none()) {
                *dim = Dim::ONE;
            }
            if graph.ty(value).shape() != inferred.ty(value).shape() {
                return None;
            }
        }
    }
    Some(stored)
}

/// The input that a shape is given for. An empty name means the only one.
fn input_name(module: &Module, given: &str) -> Result<String> {
    let names = || {
        module
            .entries
            .iter()
            .flat_map(|entry| &entry.inputs)
            .map(String::as_str)
    };
    let name = module
        .only_input()
        .filter(|_| given.is_empty())
        .unwrap_or(given);
    if names().any(|own| own == name) {
        return Ok(name.into());
    }
    ensure!(
        !name.is_empty(),
        error!(
            InvalidOptions,
            "--shape: write NAME=SIZES to say which of {} is meant",
            listed(names())
        )
    );
    let hint = suggestion(name, names());
    Err(error!(
        InvalidOptions,
        "--shape: '{name}' is not among the inputs {}{hint}",
        listed(names())
    ))
}

fn set_sizes(graph: &mut Graph, input: Value, sizes: &[i64]) -> Result<()> {
    let least_shape: Vec<_> = sizes.iter().map(|&size| size.max(1) as usize).collect();
    checked_len(&least_shape).map_err(|error| error!(InvalidOptions, "{error}"))?;

    let dims: Vec<_> = sizes.iter().map(|&size| Dim::from_declared(size)).collect();
    let Some(merged) = graph.ty(input).merge(&Type::new(graph.dtype(input), dims)) else {
        return Err(error!(
            InvalidOptions,
            "the file has {}, and only its open sizes can be set",
            graph.ty(input)
        ));
    };
    graph.fact_mut(input).ty = merged;
    Ok(())
}

pub(super) fn propagate(module: &mut Module, index: usize, depth: usize) -> Result<()> {
    for id in module.graphs[index].op_ids().collect::<Vec<_>>() {
        let op = module.graphs[index].op(id).clone();
        if matches!(op.code, Code::If | Code::While) && depth < MOST_NESTING {
            propagate_through_call(module, index, &op, depth);
        } else {
            refine(&mut module.graphs[index], id, &op)
                .with_context(|| format!("with these sizes, {}", op.origin))?;
        }
    }
    Ok(())
}

/// Infers an op's results again.
fn refine(graph: &mut Graph, id: OpId, op: &Op) -> Result<()> {
    // A small integer result may become a constant, which later shapes depend on.
    let is_settled =
        |&output: &Value| graph.ty(output).shape().is_some() && !graph.dtype(output).is_integer();
    if ops::known_row(op.code).is_none() {
        return Ok(());
    }
    if op.outputs.iter().all(is_settled) {
        // A file may fix the sizes of a result that in truth follow an input's.
        return ops::check_against_row(graph, op);
    }

    let inputs: Vec<_> = op
        .inputs
        .iter()
        .map(|&input| real_stand_in(graph, input))
        .collect();
    let facts = match Builder::before(graph, id).result_facts(op.code, &inputs, &op.attrs) {
        Err(_) if op.is_opaque() => None,
        facts => facts?,
    };
    for (&output, fact) in op.outputs.iter().zip(facts.unwrap_or_default()) {
        refine_result(graph, output, fact)?;
    }
    Ok(())
}

/// Rows describe float ops, and a quantized one has the same shapes.
fn real_stand_in(graph: &mut Graph, value: Value) -> Value {
    if !graph.ty(value).is_quantized() {
        return value;
    }
    graph.add_value(graph.ty(value).with_dtype(DType::F32).into())
}

fn refine_result(graph: &mut Graph, output: Value, inferred: Fact) -> Result<()> {
    let declared = graph.ty(output);
    let Some(ty) = declared.merge(&inferred.ty.with_dtype(declared.dtype)) else {
        return Err(error!(
            InvalidOptions,
            "it gives {}, but the file has {declared}", inferred.ty
        ));
    };
    match inferred.constant {
        Some(constant)
            if constant.dtype() == ty.dtype && ty.dtype.is_integer() && !ty.is_quantized() =>
        {
            let known = graph.add_value(constant.into());
            graph.replace_uses(output, known);
        }
        _ => {
            *graph.fact_mut(output) = Fact {
                partial: inferred.partial,
                ..ty.into()
            }
        }
    }
    Ok(())
}

/// A loop's variables keep their first sizes only if its body gives them back.
fn propagate_through_call(module: &mut Module, index: usize, op: &Op, depth: usize) {
    let callees: Vec<_> = op.callees().map(|(_, callee)| callee).collect();
    if have_other_callers(module, &callees) {
        return;
    }
    let first_argument = usize::from(op.code == Code::If);
    let given = types_of(
        &module.graphs[index],
        op.inputs.get(first_argument..).unwrap_or_default(),
    );

    let mut trial = module.clone();
    for &callee in &callees {
        let graph = &mut trial.graphs[callee];
        narrow_all(graph, &graph.inputs.clone(), &given);
        if propagate(&mut trial, callee, depth + 1).is_err() {
            return;
        }
    }

    let results_of =
        |callee: usize| types_of(&trial.graphs[callee], trial.graphs[callee].outputs());
    let results = match (op.code, &callees[..]) {
        (Code::If, &[first, second]) if results_of(first) == results_of(second) => {
            results_of(first)
        }
        (Code::If, _) => Vec::new(),
        _ if results_of(op.loop_parts()[1]) == given => given,
        _ => return,
    };
    *module = trial;
    narrow_all(&mut module.graphs[index], &op.outputs, &results);
}

/// Whether anything but one op names `callees`.
fn have_other_callers(module: &Module, callees: &[usize]) -> bool {
    let all_ops = module.graphs.iter().flat_map(Graph::ops);
    let calls = all_ops
        .flat_map(|op| op.callees())
        .filter(|(_, callee)| callees.contains(callee));
    calls.count() != callees.len()
        || module
            .entries
            .iter()
            .any(|entry| callees.contains(&entry.graph))
}

/// Without their quantization, which a call need not keep.
fn types_of(graph: &Graph, values: &[Value]) -> Vec<Type> {
    values
        .iter()
        .map(|&value| graph.ty(value).with_dtype(graph.dtype(value)))
        .collect()
}

fn narrow_all(graph: &mut Graph, values: &[Value], types: &[Type]) {
    for (&value, ty) in values.iter().zip(types) {
        if let Some(merged) = graph.ty(value).merge(ty) {
            graph.fact_mut(value).ty = merged;
        }
    }
}

//! Checks the invariants of the IR, so that a faulty pass stops the conversion instead of reaching a file.

use super::{RealOp, Site, known_row, row};
use crate::error::error;
use crate::ir::{Graph, Module, Op, OpId, Type, Value};
use crate::schema::Code;
use anyhow::{Result, ensure};

const MOST_PROBLEMS: usize = 10;

pub fn verify(module: &Module) -> Result<()> {
    let problems = module
        .graphs
        .iter()
        .flat_map(|graph| problems(module, graph));
    let problems: Vec<_> = problems.take(MOST_PROBLEMS).collect();
    ensure!(
        problems.is_empty(),
        error!(
            Internal,
            "the graph is inconsistent: {}",
            problems.join("; ")
        )
    );
    Ok(())
}

/// The first op of a file whose tensors, as declared, do not fit it. The runtime may yet run it at other sizes.
pub fn first_contradiction(module: &Module) -> Option<String> {
    let contradiction = |graph: &Graph, op: &Op| {
        known_row(op.code)?;
        let problem = check_against_row(graph, op)
            .and(check_call(module, graph, op))
            .err()?;
        Some(format!("{}: {problem:#}", op.origin))
    };
    let in_graph = |graph: &Graph| graph.ops().find_map(|op| contradiction(graph, op));
    module.graphs.iter().find_map(in_graph)
}

/// What a loop or a branch passes must be what its graphs take, and its results what they give.
fn check_call(module: &Module, graph: &Graph, op: &Op) -> Result<()> {
    for (_, index) in op.callees() {
        let callee = &module.graphs[index];
        // From the end, since a branch keeps its condition to itself.
        for (&given, &taken) in op.inputs.iter().rev().zip(callee.inputs.iter().rev()) {
            let given = graph.ty(given);
            let taken = callee.ty(taken);
            ensure!(
                given.merge(taken).is_some(),
                "it passes {given} for {taken}"
            );
        }

        if op.code == Code::While && index != op.loop_parts()[1] {
            continue;
        }
        for (&declared, &given) in op.outputs.iter().zip(callee.outputs()) {
            let declared = graph.ty(declared);
            let given = callee.ty(given);
            ensure!(
                declared.merge(given).is_some(),
                "a result is declared {declared}, but is {given}"
            );
        }
    }
    Ok(())
}

fn problems(module: &Module, graph: &Graph) -> Vec<String> {
    let mut is_defined = vec![false; graph.value_capacity()];
    for input in graph.inputs.iter().chain([&Value::ABSENT]) {
        is_defined[input.index()] = true;
    }

    let mut problems = Vec::new();
    for op in graph.ops().chain([graph.op(OpId::RETURN)]) {
        if let Err(problem) = check_op(module, graph, op, &is_defined) {
            problems.push(format!(
                "graph '{}', {} from {}: {problem:#}",
                graph.name, op.code, op.origin
            ));
        }
        for output in &op.outputs {
            is_defined[output.index()] = true;
        }
    }
    problems
}

fn check_op(module: &Module, graph: &Graph, op: &Op, is_defined: &[bool]) -> Result<()> {
    for (index, &input) in op.inputs.iter().enumerate() {
        let is_available = is_defined[input.index()]
            || graph.as_constant(input).is_some()
            || graph.is_state(input);
        ensure!(is_available, "operand {index} is not computed before it");
    }
    ensure!(
        op.callees().all(|(_, callee)| callee < module.graphs.len()),
        "it runs a graph that does not exist"
    );
    check_against_row(graph, op)
}

/// Its operands must suit it, and give the results that it has.
pub fn check_against_row(graph: &Graph, op: &Op) -> Result<()> {
    if op.is_opaque() {
        Ok(())
    } else if graph.is_quantized(op) {
        check_quantized(graph, op)
    } else {
        check_types(op, &Site::of(graph, op))
    }
}

/// Its scales must fit its tensors, and its shapes must be those of the op on real numbers.
pub(super) fn check_quantized(graph: &Graph, op: &Op) -> Result<()> {
    for value in op.tensors() {
        check_scales(graph.ty(value))?;
    }
    check_types(op, &RealOp::of(graph, op).site())
}

fn check_scales(ty: &Type) -> Result<()> {
    let Some(quantization) = &ty.quantization else {
        return Ok(());
    };
    ensure!(ty.dtype.is_integer(), "{ty} has a scale");
    ensure!(
        ty.shape().is_none_or(|shape| quantization.fits(&shape)),
        "{ty} has {quantization}"
    );
    Ok(())
}

pub(super) fn check_types(op: &Op, site: &Site) -> Result<()> {
    let Some(inferred) = row(op.code)?.infer(site)? else {
        return Ok(());
    };
    ensure!(
        inferred.len() == site.outputs.len(),
        "it has {} results, not {}",
        site.outputs.len(),
        inferred.len()
    );
    for (declared, inferred) in site.outputs.iter().zip(&inferred) {
        ensure!(
            declared.merge(inferred).is_some(),
            "a result is declared {declared}, but is {inferred}"
        );
    }
    Ok(())
}

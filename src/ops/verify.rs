//! Checks the invariants of the IR, so that a faulty stage stops the conversion instead of reaching a file.

use super::{Site, row};
use crate::error::error;
use crate::ir::{Graph, Module, Op, OpId, Value};
use anyhow::{Result, ensure};

pub fn verify(module: &Module) -> Result<()> {
    let problems: Vec<_> = module
        .graphs
        .iter()
        .flat_map(|graph| problems(module, graph))
        .take(10)
        .collect();
    ensure!(
        problems.is_empty(),
        error!(
            Internal,
            "the graph is inconsistent\n{}",
            problems.join("\n")
        )
    );
    Ok(())
}

fn problems(module: &Module, graph: &Graph) -> Vec<String> {
    let mut defined = vec![false; graph.value_capacity()];
    graph
        .inputs
        .iter()
        .chain([&Value::ABSENT])
        .for_each(|input| defined[input.index()] = true);
    let mut problems = Vec::new();
    for op in graph.ops().chain([graph.op(OpId::RETURN)]) {
        if let Err(problem) = check(module, graph, op, &defined) {
            problems.push(format!(
                "graph '{}', {} from {}: {problem:#}",
                graph.name, op.code, op.origin
            ));
        }
        op.outputs
            .iter()
            .for_each(|output| defined[output.index()] = true);
    }
    problems
}

fn check(module: &Module, graph: &Graph, op: &Op, defined: &[bool]) -> Result<()> {
    for (index, &input) in op.inputs.iter().enumerate() {
        ensure!(
            defined[input.index()] || graph.as_constant(input).is_some() || graph.is_state(input),
            "operand {index} is not computed before it"
        );
    }
    ensure!(
        op.callees().all(|(_, callee)| callee < module.graphs.len()),
        "it runs a graph that does not exist"
    );
    if op.is_pinned() {
        return Ok(());
    }
    let Some(inferred) = row(op.code)?.infer(&Site::of(graph, op))? else {
        return Ok(());
    };
    ensure!(
        inferred.len() == op.outputs.len(),
        "it has {} results, not {}",
        op.outputs.len(),
        inferred.len()
    );
    for (&output, inferred) in op.outputs.iter().zip(&inferred) {
        ensure!(
            graph.ty(output).merge(inferred).is_some(),
            "a result is declared {}, but is {inferred}",
            graph.ty(output)
        );
    }
    Ok(())
}

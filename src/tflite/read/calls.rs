//! Checks that each subgraph that an op runs exists, has the inputs and outputs that the op needs, and does not run itself.
//! Every later stage follows calls, and relies on this.

use crate::ir::{Graph, Module, Op};
use crate::schema::Code;
use crate::schema::keys::COND_SUBGRAPH_INDEX;
use anyhow::{Context, Result, ensure};

pub fn check(module: &Module) -> Result<()> {
    let mut call_counts = vec![0; module.graphs.len()];
    for op in module.graphs.iter().flat_map(Graph::ops) {
        for (option, index) in op.callees() {
            let callee = module
                .graphs
                .get(index)
                .with_context(|| format!("{} runs a subgraph that does not exist", op.origin))?;
            ensure!(
                fits(op, option, callee),
                "{} does not match subgraph {index}",
                op.origin
            );
            call_counts[index] += 1;
        }
    }
    ensure!(
        !has_cycle(module, call_counts),
        "its subgraphs run each other in a cycle"
    );
    Ok(())
}

/// Whether `callee`, which the op's `option` names, has as many inputs and outputs as the op needs.
fn fits(op: &Op, option: &str, callee: &Graph) -> bool {
    let inputs = callee.inputs.len();
    let outputs = callee.outputs().len();
    match op.code {
        // The first operand is the condition.
        Code::If => op.inputs.len() == inputs + 1 && op.outputs.len() == outputs,
        Code::While => {
            let carried = op.inputs.len();
            let needed_outputs = if option == COND_SUBGRAPH_INDEX.name {
                1
            } else {
                carried
            };
            op.outputs.len() == carried && inputs == carried && outputs == needed_outputs
        }
        // CALL_ONCE passes nothing, and no stage looks into the calls of any other op.
        _ => true,
    }
}

/// Takes away, one by one, the graphs that nothing calls. Those of a cycle remain.
fn has_cycle(module: &Module, mut call_counts: Vec<usize>) -> bool {
    let mut uncalled: Vec<_> = (0..call_counts.len())
        .filter(|&graph| call_counts[graph] == 0)
        .collect();
    while let Some(graph) = uncalled.pop() {
        for (_, callee) in module.graphs[graph].ops().flat_map(|op| op.callees()) {
            call_counts[callee] -= 1;
            if call_counts[callee] == 0 {
                uncalled.push(callee);
            }
        }
    }
    call_counts.iter().any(|&count| count > 0)
}

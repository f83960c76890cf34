//! Rewrites ideal ops into ones that the runtime's kernels really run, or says why that cannot be done.
//!
//! [`conform`] asks `kernels` about each op, and replaces one that exceeds a limit by the remedy for that limit. The new ops
//! are asked about in turn. The other passes here narrow the result for a platform, and steer around the runtime's quirks.

mod aliasing;
mod corners;
mod deferral;
mod dtype;
mod emptiness;
mod expand;
mod finish;
mod loops;
mod narrowing;
mod rank;
mod restrict;
mod sizes;
mod squaring;
mod starting_sizes;
mod unroll;

pub use aliasing::guard_shared_memory;
pub use corners::guard_corners;
pub use deferral::defer_preparation;
pub use emptiness::guard_empty_operands;
pub use finish::finish;
pub use narrowing::{Narrowing, narrow, settle_narrowing};
pub use restrict::{Floats, restrict, restrict_ideal_ops};
pub use sizes::{at_stored_sizes, device_sizes, fix_sizes};
pub use squaring::separate_factors;
pub use starting_sizes::pick_starting_sizes;
pub use unroll::unroll;

use crate::diagnostic::Diagnostic;
use crate::error::{ErrorKind, error, kind_of, unsupported};
use crate::ir::{Graph, Module, Op, OpId, Origin, Value};
use crate::kernels::{self, runtime_limit};
use crate::ops::{Builder, Limit};
use anyhow::{Result, ensure};
use narrowing::Loss;

/// A replacement may need replacing in turn, but never this often.
const MAX_GENERATIONS: usize = 32;
/// Problems beyond these are counted, not spelled out.
const SHOWN: usize = 3;

/// The values that replace an op's results, or `None` where a remedy does not apply.
type Replacement = Result<Option<Vec<Value>>>;

/// What the passes here note for later ones.
#[derive(Default)]
pub struct Findings {
    /// The nodes behind the ops that cannot be made to run.
    pub refused: Vec<Origin>,
    /// What has been computed in a narrower type with no proof that it is harmless.
    losses: Vec<Loss>,
}

/// Why one op cannot be made to run.
#[derive(PartialEq)]
struct Problem {
    kind: ErrorKind,
    text: String,
}

pub fn conform(module: &mut Module, findings: &mut Findings) -> Result<()> {
    let mut problems = Vec::new();
    for graph in &mut module.graphs {
        conform_graph(graph, findings, &mut problems);
    }
    problems.dedup();
    let Some(first) = problems.first() else {
        return Ok(());
    };

    let mut lines: Vec<_> = problems
        .iter()
        .take(SHOWN)
        .map(|problem| problem.text.clone())
        .collect();
    if problems.len() > SHOWN {
        lines.push(format!("and {} more problems", problems.len() - SHOWN));
    }
    Err(Diagnostic::new(first.kind.code(), lines.join("\n"))
        .error(first.kind)
        .into())
}

fn conform_graph(graph: &mut Graph, findings: &mut Findings, problems: &mut Vec<Problem>) {
    // Each op, with the number of replacements that have led to it. The last is taken first.
    let mut pending: Vec<_> = graph.op_ids().map(|id| (id, 0)).collect();
    pending.reverse();
    while let Some((id, generation)) = pending.pop() {
        let Some(limit) = runtime_limit(graph, graph.op(id)) else {
            continue;
        };
        let mark = graph.op_capacity();
        match replace(graph, id, limit, generation, &mut findings.losses) {
            Ok(()) => pending.extend(graph.ops_since(mark).rev().map(|new| (new, generation + 1))),
            Err(error) => {
                let origin = graph.op(id).origin.clone();
                problems.push(Problem {
                    kind: kind_of(&error),
                    text: format!("{origin}: {error:#}"),
                });
                findings.refused.push(origin);
            }
        }
    }
}

fn replace(
    graph: &mut Graph,
    id: OpId,
    limit: Limit,
    generation: usize,
    losses: &mut Vec<Loss>,
) -> Result<()> {
    let op = graph.op(id).clone();
    ensure!(
        generation < MAX_GENERATIONS,
        error!(
            Internal,
            "the rewrites of {} do not come to an end", op.code
        )
    );
    let is_replaced = Builder::try_replace(graph, id, |b| {
        let results = remedy(b, &op, limit, losses)?;
        let keeps_types = results
            .as_ref()
            .is_none_or(|results| b.can_stand_for(id, results));
        ensure!(
            keeps_types,
            error!(Internal, "a rewrite of {} changes a result's type", op.code)
        );
        Ok(results)
    })?;
    if !is_replaced {
        unsupported!("{}", refusal(&op, limit));
    }
    Ok(())
}

/// An expansion written for the op comes before the remedies that serve all ops.
fn remedy(b: &mut Builder, op: &Op, limit: Limit, losses: &mut Vec<Loss>) -> Replacement {
    if b.is_quantized(op) {
        return Ok(None);
    }
    if let Some(results) = expand::expand(b, op, limit)? {
        return Ok(Some(results));
    }
    match limit {
        Limit::IndexType(operand) => dtype::narrow_indices(b, op, operand),
        Limit::DType(dtype) => dtype::compute_in_another(b, op, dtype, losses),
        Limit::Rank(most) => rank::reduce_rank(b, op, most),
        _ => Ok(None),
    }
}

fn refusal(op: &Op, limit: Limit) -> String {
    let code = op.code;
    match limit {
        Limit::Internal => format!("TFLite has no builtin for {code}"),
        Limit::IndexType(operand) => {
            format!("TFLite's {code} kernel needs operand {operand} in int32")
        }
        Limit::DType(dtype) => format!(
            "TFLite's {code} kernel does not take {dtype}\ncast to a dtype that it takes before exporting"
        ),
        Limit::Rank(most) => format!(
            "TFLite's {code} kernel takes at most {most} axes\nif sizes are unknown, fixing them with --shape may help"
        ),
        Limit::Other(limit) => format!("TFLite's {code} kernel {limit}"),
        _ => format!("TFLite cannot run {code}: {}", kernels::reason(code, limit)),
    }
}

/// The last guard before the writer: no op, plain or quantized, exceeds its kernel's limits.
pub fn check(module: &Module) -> Result<()> {
    for graph in &module.graphs {
        for op in graph.ops() {
            if let Some(limit) = runtime_limit(graph, op) {
                return Err(error!(Internal, "{}: {}", op.origin, refusal(op, limit)));
            }
        }
    }
    Ok(())
}

//! Rewrites ideal ops into ones that the runtime's kernels really run, or says why that cannot be done.

mod aliasing;
mod corners;
mod deferral;
mod dtype;
mod expand;
mod finish;
mod loops;
mod narrowing;
mod rank;
mod restrict;
mod sizes;
mod unroll;

pub use aliasing::guard_shared_memory;
pub use corners::guard_corners;
pub use deferral::defer_preparation;
pub use finish::finish;
pub use narrowing::{Narrowing, narrow, settle_narrowing};
pub use restrict::{Floats, restrict, restrict_ideal_ops};
pub use sizes::{device_sizes, fix_sizes};
pub use unroll::unroll;

use crate::error::{error, kind_of, unsupported};
use crate::ir::{Graph, Module, Op, OpId, Origin, Value};
use crate::ops::{self, Builder, Limit, Site};
use anyhow::{Result, ensure};
use narrowing::Loss;

/// A replacement may need replacing in turn, but never this often.
const MAX_GENERATIONS: usize = 32;
/// Problems beyond these are counted, not spelled out.
const SHOWN: usize = 3;

/// The values that replace an op's results, or `None` where a remedy does not apply.
type Replacement = Result<Option<Vec<Value>>>;

/// What [`conform`] has to say besides its error.
#[derive(Default)]
pub struct Findings {
    pub warnings: Vec<String>,
    /// The nodes behind the ops that cannot be made to run.
    pub refused: Vec<Origin>,
    /// What has been computed in a narrower type with no proof that it is harmless.
    losses: Vec<Loss>,
}

pub fn conform(module: &mut Module, findings: &mut Findings) -> Result<()> {
    let mut problems = Vec::new();
    for graph in &mut module.graphs {
        let mut pending: Vec<_> = graph.op_ids().map(|id| (id, 0)).collect();
        pending.reverse();
        while let Some((id, generation)) = pending.pop() {
            let (mark, origin) = (graph.op_capacity(), graph.op(id).origin.clone());
            match conform_op(graph, id, generation, &mut findings.losses) {
                Ok(()) => {
                    pending.extend(graph.ops_since(mark).rev().map(|new| (new, generation + 1)))
                }
                Err(problem) => {
                    problems.push((kind_of(&problem), format!("{origin}: {problem:#}")));
                    findings.refused.push(origin);
                }
            }
        }
    }
    problems.dedup();
    let Some(&(kind, _)) = problems.first() else {
        return Ok(());
    };
    let mut lines: Vec<_> = problems
        .iter()
        .take(SHOWN)
        .map(|(_, line)| line.clone())
        .collect();
    lines.extend(
        (problems.len() > SHOWN).then(|| format!("and {} more problems", problems.len() - SHOWN)),
    );
    Err(crate::error::Error::new(kind, lines.join("\n")).into())
}

fn exceeded_limit(graph: &Graph, op: &Op) -> Result<Option<Limit>> {
    Ok(if op.is_pinned() {
        None
    } else {
        ops::row(op.code)?.exceeded_limit(&Site::of(graph, op))
    })
}

fn conform_op(
    graph: &mut Graph,
    id: OpId,
    generation: usize,
    losses: &mut Vec<Loss>,
) -> Result<()> {
    let op = graph.op(id).clone();
    let Some(limit) = exceeded_limit(graph, &op)? else {
        return Ok(());
    };
    ensure!(
        generation < MAX_GENERATIONS,
        error!(
            Internal,
            "the rewrites of {} do not come to an end", op.code
        )
    );
    let (mark, mut b) = (graph.op_capacity(), Builder::before(graph, id));
    let Some(results) = remedy(&mut b, &op, limit, losses)? else {
        unsupported!("{}", refusal(&op, limit))
    };
    for (&old, new) in op.outputs.iter().zip(results) {
        let known = b.ty(old).merge(b.ty(new));
        let known = known.ok_or_else(|| {
            error!(
                Internal,
                "a rewrite of {} turns {} into {}",
                op.code,
                b.ty(old),
                b.ty(new)
            )
        })?;
        if b.producer(new)
            .is_some_and(|producer| producer.index() >= mark)
        {
            b.fact_mut(new).ty = known;
        }
        b.replace_uses(old, new);
    }
    graph.erase(id);
    Ok(())
}

/// An expansion written for the op comes before the remedies that serve all ops.
fn remedy(b: &mut Builder, op: &Op, limit: Limit, losses: &mut Vec<Loss>) -> Replacement {
    if let Some(results) = expand::expand(b, op, limit)? {
        return Ok(Some(results));
    }
    match limit {
        Limit::IndexType(operand) => dtype::narrow_indices(b, op, operand),
        Limit::DType(dtype) => dtype::compute_in_another(b, op, dtype, losses),
        Limit::Rank(most) => rank::reduce_rank(b, op, most),
        Limit::Internal | Limit::Other(_) => Ok(None),
    }
}

fn refusal(op: &Op, limit: Limit) -> String {
    let lack = match limit {
        Limit::Internal => return format!("TFLite has no builtin for {}", op.code),
        Limit::IndexType(operand) => format!("needs operand {operand} in int32"),
        Limit::DType(dtype) => {
            format!("does not take {dtype}\ncast to a dtype that it takes before exporting")
        }
        Limit::Rank(most) => {
            format!(
                "takes at most {most} axes\nif sizes are unknown, fixing them with --shape may help"
            )
        }
        Limit::Other(lack) => lack.into(),
    };
    format!("TFLite's {} kernel {lack}", op.code)
}

/// The last guard before the writer: no op exceeds its kernel's limits.
pub fn check(module: &Module) -> Result<()> {
    for graph in &module.graphs {
        for op in graph.ops() {
            if let Some(limit) = exceeded_limit(graph, op)? {
                return Err(error!(Internal, "{}: {}", op.origin, refusal(op, limit)));
            }
        }
    }
    Ok(())
}

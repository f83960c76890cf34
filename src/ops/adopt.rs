//! Checks a file's ops against the rows. Those that a row describes fully become ops like any other. The rest are marked
//! opaque, and stay as the file has them.

use super::verify::check_quantized;
use super::{RealOp, Site, fold, known_row};
use crate::ir::{Fact, Graph, INTERMEDIATES, KEPT, Module, OPAQUE, Op, OpId, STATED_VERSION, Type};
use crate::schema::Code;
use anyhow::{Result, bail, ensure};

pub fn adopt(module: &mut Module) {
    for graph in &mut module.graphs {
        for id in graph.op_ids().collect::<Vec<_>>() {
            adopt_op(graph, id);
        }
    }
}

/// Refuses an op that no runtime would take. So a pass may rely on a first result, and on the operands that an op's row
/// requires other than a bias, even if the op is opaque.
pub fn check_operand_counts(module: &Module) -> Result<()> {
    for graph in &module.graphs {
        for op in graph.ops() {
            if let Err(fault) = check_counts(graph, op) {
                bail!(
                    "{}: {fault}\nconvert or download the model again",
                    op.origin
                );
            }
        }
    }
    Ok(())
}

fn check_counts(graph: &Graph, op: &Op) -> Result<()> {
    let Some(row) = known_row(op.code) else {
        return Ok(());
    };
    let site = Site::of(graph, op);
    // Some kernels can do without a bias that the row requires.
    let bias = row.roles.biases.start;
    let lacks_only_bias = row.roles.axes.is_some()
        && row.roles.input.is_some()
        && (bias..=bias + 1).contains(&site.arity())
        && (0..bias).all(|index| site.has(index));
    if !lacks_only_bias {
        row.check_arity(&site)?;
    }

    let intermediates = op.attrs.get(INTERMEDIATES) as usize;
    ensure!(
        row.infer.is_none() || op.outputs.len() > intermediates,
        "{} has no result",
        op.code
    );
    Ok(())
}

fn adopt_op(graph: &mut Graph, id: OpId) {
    let op = graph.op(id).clone();
    let is_described = if is_never_described(graph, &op) {
        false
    } else if graph.is_quantized(&op) {
        // It keeps its version: the file may use a form of the kernel that tf2lite does not write.
        fits_row_when_real(graph, &op)
    } else if let Some(facts) = inferred_facts(graph, &op) {
        graph.set_attrs(id, op.attrs.clone().without(STATED_VERSION));
        for (&output, fact) in op.outputs.iter().zip(facts) {
            *graph.fact_mut(output) = fact;
        }
        true
    } else {
        false
    };

    if !is_described {
        graph.set_attrs(id, op.attrs.clone().with(OPAQUE, true));
    }
    // A custom op whose results nothing reads can only be in the file for its effect.
    if op.code == Code::Custom && graph.is_unused(id) {
        let attrs = graph.op(id).attrs.clone();
        graph.set_attrs(id, attrs.with(KEPT, true));
    }
}

/// No row covers a kernel's own state or a custom kernel. A file's FAKE_QUANT is an op to run, not a trained range.
fn is_never_described(graph: &Graph, op: &Op) -> bool {
    matches!(op.code, Code::Custom | Code::FakeQuant)
        || op.tensors().any(|value| graph.is_state(value))
}

fn fits_row_when_real(graph: &Graph, op: &Op) -> bool {
    let Some(row) = known_row(op.code) else {
        return false;
    };
    check_quantized(graph, op).is_ok()
        && row.exceeded_limit(&RealOp::of(graph, op).site()).is_none()
}

/// What is known of the results of a plain op that fits its row. A file's symbols say nothing; inferred ones do.
fn inferred_facts(graph: &Graph, op: &Op) -> Option<Vec<Fact>> {
    let row = known_row(op.code)?;
    let site = Site::of(graph, op);
    let operands: Vec<_> = site.inputs.iter().map(|fact| fact.map(folded)).collect();
    let known = Site {
        attrs: site.attrs,
        inputs: operands.iter().map(Option::as_ref).collect(),
        outputs: Vec::new(),
    };
    let declared = || {
        op.outputs
            .iter()
            .map(|&output| graph.fact(output).clone())
            .collect()
    };
    let facts = fold::inferred_facts(row, &known)
        .ok()?
        .unwrap_or_else(declared);

    let has_declared_dtypes = facts
        .iter()
        .map(|fact| fact.ty.dtype)
        .eq(site.outputs.iter().map(|ty| ty.dtype));
    if !has_declared_dtypes || row.exceeded_limit(&site).is_some() {
        return None;
    }
    Some(
        facts
            .iter()
            .zip(&site.outputs)
            .map(|(fact, declared)| combined(fact, declared))
            .collect(),
    )
}

/// An operand such as an axis may be computed, and yet known. A row reads it only once it is a constant.
fn folded(fact: &Fact) -> Fact {
    match &fact.partial {
        Some(elements) => fold::fact_from(&fact.ty, Some(elements.clone())),
        None => fact.clone(),
    }
}

fn combined(inferred: &Fact, declared: &Type) -> Fact {
    // The runtime recomputes shapes, so where the declared one conflicts it is the one that is wrong.
    let ty = inferred
        .ty
        .merge(declared)
        .unwrap_or_else(|| inferred.ty.clone());
    Fact {
        partial: inferred.elements(),
        ..ty.into()
    }
}

//! Makes graphs leaner without changing their results, for NaN, infinite, empty and broadcasting inputs too.

mod activation;
mod algebra;
mod control;
mod dense;
mod dilation;
mod fusion;
mod lstm;
mod padding;
mod pattern;
mod reshapes;
mod rewriter;
mod sharing;
mod weights;

use crate::ir::Module;
use crate::ops::Effects;
use rewriter::{Rewriter, Rule};

/// Where several rules share a root, the earlier one is tried first.
const SIMPLIFICATIONS: &[&[Rule]] = &[
    algebra::RULES,
    reshapes::RULES,
    dense::RULES,
    weights::RULES,
    activation::RULES,
    padding::RULES,
    lstm::RULES,
    dilation::RULES,
];

/// Simplifies ideal ops.
pub fn optimize(module: &mut Module) {
    loop {
        simplify(module, false);
        // Each of these leaves fewer loops or fewer carried values, so this ends.
        let effects = Effects::of(module);
        if !control::prune(module, &effects) && !lstm::fuse(module, &effects) {
            return;
        }
    }
}

/// Simplifies what `conform` left, keeping every op within its kernel's limits, and then fuses activations.
///
/// Fusion comes last so that no other rule has to look out for an activation hidden in an op.
pub fn tidy(module: &mut Module) {
    simplify(module, true);
    let effects = Effects::of(module);
    let fuser = Rewriter::new(&[fusion::RULES], &effects, true);
    module.graphs.iter_mut().for_each(|graph| fuser.run(graph));
}

fn simplify(module: &mut Module, keep_runnable: bool) {
    let effects = Effects::of(module);
    let rewriter = Rewriter::new(SIMPLIFICATIONS, &effects, keep_runnable);
    for graph in &mut module.graphs {
        sharing::merge_equal_ops(graph, &effects);
        rewriter.run(graph);
        // Each round leaves fewer ops than the last, so this ends.
        while sharing::merge_equal_ops(graph, &effects) {
            rewriter.run(graph);
        }
    }
    module.compact();
}

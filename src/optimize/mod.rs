//! Makes graphs leaner without changing their results, for NaN, infinite, empty and broadcasting inputs too.

mod activation;
mod algebra;
mod broadcasts;
mod control;
mod dense;
mod dilation;
mod extents;
mod fusion;
mod hoisting;
mod layout;
mod logic;
mod lstm;
mod movement;
mod normalization;
mod padding;
mod pattern;
mod reshapes;
mod rewriter;
mod sharing;
mod steps;
mod weights;
mod windows;

pub use steps::Steps;

use crate::ir::{Graph, Module};
use crate::ops::Effects;
use rewriter::{Rewriter, Rule};

/// Where several rules share a root, the earlier one is tried first.
const SIMPLIFICATIONS: &[&[Rule]] = &[
    algebra::RULES,
    logic::RULES,
    broadcasts::RULES,
    reshapes::RULES,
    movement::RULES,
    dense::RULES,
    weights::RULES,
    activation::RULES,
    normalization::RULES,
    hoisting::RULES,
    padding::RULES,
    lstm::RULES,
    dilation::RULES,
];

/// Simplifies ideal ops.
pub fn optimize(module: &mut Module, steps: &Steps) {
    loop {
        simplify(module, false, steps);
        // Each of these leaves fewer loops or fewer carried values, so this ends.
        let effects = Effects::of(module);
        if !steps.pass("prune", || control::prune(module, &effects))
            && !steps.pass("fuse_lstm", || lstm::fuse(module, &effects))
        {
            return;
        }
    }
}

/// Speeds up loops that fill long lists. It hides them from every other pass, so it comes after [`optimize`].
pub fn nest_long_loops(module: &mut Module, steps: &Steps) {
    let effects = Effects::of(module);
    if steps.pass("fill_through_windows", || {
        windows::fill_through_windows(module, &effects)
    }) {
        simplify(module, false, steps);
    }
}

/// Simplifies what `conform` left, keeping every op within its kernel's limits, and then fuses activations.
///
/// Fusion comes last so that no other rule has to look out for an activation hidden in an op.
pub fn tidy(module: &mut Module, steps: &Steps) {
    simplify(module, true, steps);
    let effects = Effects::of(module);
    let fuser = Rewriter::new(&[fusion::RULES], &effects, true, steps);
    for graph in &mut module.graphs {
        fuser.run(graph);
    }
}

fn simplify(module: &mut Module, keep_runnable: bool, steps: &Steps) {
    let effects = Effects::of(module);
    let rewriter = Rewriter::new(SIMPLIFICATIONS, &effects, keep_runnable, steps);
    for graph in &mut module.graphs {
        settle(graph, &rewriter, &effects, steps);
        if !keep_runnable && steps.pass("cancel_transposes", || layout::cancel_transposes(graph)) {
            settle(graph, &rewriter, &effects, steps);
        }
    }
    module.compact();
}

/// Sharing and rewriting each give the other more to do.
fn settle(graph: &mut Graph, rewriter: &Rewriter, effects: &Effects, steps: &Steps) {
    /// Real graphs settle in two or three rounds. The bound keeps the time linear for all others.
    const MOST_ROUNDS: usize = 8;
    let share = |graph: &mut Graph| {
        steps.pass("share_extents", || extents::share_extents(graph))
            | steps.pass("merge_equal_ops", || {
                sharing::merge_equal_ops(graph, effects)
            })
    };
    share(graph);
    for round in 1..=MOST_ROUNDS {
        if !rewriter.run(graph) || round == MOST_ROUNDS || !share(graph) {
            return;
        }
    }
}

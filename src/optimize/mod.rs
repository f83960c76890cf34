//! Makes graphs leaner without changing their results, for NaN, infinite, empty and broadcasting inputs too.

mod activation;
mod algebra;
mod broadcasts;
mod control;
mod dense;
mod dilation;
mod division;
mod extents;
mod fusion;
mod hoisting;
mod inlined;
mod layer;
mod layout;
mod logic;
mod loops;
mod lstm;
mod movement;
mod normalization;
mod operands;
mod padding;
mod pattern;
mod reads;
mod reshapes;
mod rewriter;
mod sharing;
mod steps;
mod weights;
mod windows;

pub use steps::Steps;
pub use weights::Rounding;

use crate::ir::{Graph, Module, Value};
use crate::ops::Effects;
use crate::schema::Code;
use rewriter::{Rewriter, Rule};

/// Real graphs settle in two or three rounds. The bound keeps the time linear for all others.
const MOST_ROUNDS: usize = 8;

#[derive(Default)]
pub struct Optimizer {
    pub steps: Steps,
    pub rounding: Rounding,
}

/// What a graph has to share. A walk over a large graph is slow, so those that would find nothing are left out.
#[derive(Clone, Copy, Default)]
struct Contents {
    has_open_sizes: bool,
    has_reads: bool,
}

impl Contents {
    fn of(graph: &Graph) -> Contents {
        let mut contents = Contents::default();
        let is_open =
            |value: Value| graph.fact(value).partial.is_some() || graph.ty(value).count().is_none();
        for op in graph.ops() {
            contents.has_open_sizes |= op.outputs.iter().copied().any(is_open);
            contents.has_reads |= op.code == Code::ReadVariable;
        }
        contents
    }
}

impl Optimizer {
    /// Simplifies ideal ops.
    pub fn optimize(&self, module: &mut Module) {
        loop {
            self.simplify(module);
            // Each of these leaves fewer loops or fewer carried values, so this ends.
            let effects = Effects::of(module);
            let changed = self
                .steps
                .pass("prune", || control::prune(module, &effects))
                || self
                    .steps
                    .pass("fuse_lstm", || lstm::fuse(module, &effects));
            if !changed {
                return;
            }
        }
    }

    /// Speeds up loops that fill long lists. It hides them from every other pass, so it comes after [`Self::optimize`].
    pub fn nest_long_loops(&self, module: &mut Module) {
        let effects = Effects::of(module);
        if self.steps.pass("fill_through_windows", || {
            windows::fill_through_windows(module, &effects)
        }) {
            self.simplify(module);
        }
    }

    /// Simplifies what `conform` left, keeping every op within its kernel's limits, and then fuses activations.
    ///
    /// Fusion comes last so that no other rule has to look out for an activation hidden in an op.
    pub fn tidy(&self, module: &mut Module) {
        let effects = Effects::of(module);
        let simplifier = Rewriter::new(&self.simplifications(module), &effects, true, &self.steps);
        let fuser = Rewriter::new(&[fusion::RULES], &effects, true, &self.steps);
        for graph in &mut module.graphs {
            self.settle(graph, &simplifier, &effects);
            fuser.run(graph);
        }
        module.compact();
    }

    /// Where several rules share a root, the earlier one is tried first.
    fn simplifications(&self, module: &Module) -> Vec<&'static [Rule]> {
        let [output_folds, input_folds] = weights::rules_for(self.rounding);
        // Each signature may prepare its input in its own way, and would then get a copy of the weights.
        let input_folds = if sharing::entries_share_weights(module) {
            &[]
        } else {
            input_folds
        };
        vec![
            algebra::RULES,
            logic::RULES,
            division::RULES,
            broadcasts::RULES,
            reshapes::RULES,
            movement::RULES,
            dense::RULES,
            output_folds,
            input_folds,
            inlined::RULES,
            activation::RULES,
            normalization::RULES,
            hoisting::RULES,
            padding::RULES,
            lstm::RULES,
            dilation::RULES,
        ]
    }

    fn simplify(&self, module: &mut Module) {
        let effects = Effects::of(module);
        let rewriter = Rewriter::new(&self.simplifications(module), &effects, false, &self.steps);
        for graph in &mut module.graphs {
            self.settle(graph, &rewriter, &effects);
            if self
                .steps
                .pass("cancel_transposes", || layout::cancel_transposes(graph))
            {
                self.settle(graph, &rewriter, &effects);
            }
        }
        module.compact();
    }

    /// Sharing and rewriting each give the other more to do.
    fn settle(&self, graph: &mut Graph, rewriter: &Rewriter, effects: &Effects) {
        let contents = Contents::of(graph);
        self.share(graph, effects, contents);
        for round in 1..=MOST_ROUNDS {
            if !rewriter.run(graph) || round == MOST_ROUNDS || !self.share(graph, effects, contents)
            {
                return;
            }
        }
    }

    /// Returns whether anything changed.
    fn share(&self, graph: &mut Graph, effects: &Effects, contents: Contents) -> bool {
        let shared_extents = contents.has_open_sizes
            && self
                .steps
                .pass("share_extents", || extents::share_extents(graph));
        let merged_ops = self.steps.pass("merge_equal_ops", || {
            sharing::merge_equal_ops(graph, effects)
        });
        let merged_reads = contents.has_reads
            && self
                .steps
                .pass("merge_reads", || reads::merge_reads(graph, effects));
        shared_extents || merged_ops || merged_reads
    }
}

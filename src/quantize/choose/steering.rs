//! Finds the values that decide when a loop ends. Rounded, a small step or a tolerance could make it run for ever.
//!
//! The walk goes back from each loop's condition. At a loop variable it goes on from what the body gives that variable,
//! and it stops at the ops that rounding cannot mislead for long.

use super::Chooser;
use crate::ir::{Module, Op, Value};
use crate::quantize::sites::{Located, OpSite, Place, sites};
use crate::schema::Code;
use rustc_hash::{FxHashMap, FxHashSet};

/// A decoder that waits for its last token has a limit on its steps as well, and no rounding changes a shape.
fn ends_walk(code: Code) -> bool {
    matches!(
        code,
        Code::ArgMax | Code::ArgMin | Code::Multinomial | Code::Shape | Code::Rank
    )
}

pub fn steering_values(module: &Module) -> FxHashSet<Located> {
    let loops: Vec<_> = sites(module)
        .filter(|site| site.op.code == Code::While)
        .collect();
    let mut walker = Walker {
        module,
        loops_by_part: FxHashMap::default(),
    };
    for &site in &loops {
        for part in site.op.loop_parts() {
            walker.loops_by_part.entry(part).or_default().push(site);
        }
    }
    loops.iter().flat_map(|&root| walker.walk(root)).collect()
}

struct Walker<'a> {
    module: &'a Module,
    /// By graph: the loops that have it as their condition or their body.
    loops_by_part: FxHashMap<usize, Vec<OpSite<'a>>>,
}

impl Walker<'_> {
    fn walk(&self, root: OpSite) -> FxHashSet<Located> {
        let mut pending = vec![self.decision(root.op)];
        let mut seen = FxHashSet::default();
        while let Some(located) = pending.pop() {
            if seen.insert(located) {
                self.add_earlier_iterations(located, root.place(), &mut pending);
                self.add_operands(located, &mut pending);
            }
        }
        seen
    }

    /// The result of a loop's condition.
    fn decision(&self, op: &Op) -> Located {
        let [condition, _] = op.loop_parts();
        (condition, self.module.graphs[condition].outputs()[0])
    }

    /// For a loop variable, adds where it gets its values from.
    fn add_earlier_iterations(
        &self,
        (index, value): Located,
        root: Place,
        pending: &mut Vec<Located>,
    ) {
        let Some(variable) = self.module.graphs[index]
            .inputs
            .iter()
            .position(|&input| input == value)
        else {
            return;
        };
        for site in self.loops_by_part.get(&index).into_iter().flatten() {
            let [_, body] = site.op.loop_parts();
            pending.push((body, self.module.graphs[body].outputs()[variable]));
            // An inner loop starts afresh on every iteration of the root.
            if site.place() != root {
                pending.push((site.index, site.op.inputs[variable]));
            }
        }
    }

    /// For a result, adds what its op computes it from.
    fn add_operands(&self, (index, value): Located, pending: &mut Vec<Located>) {
        let graph = &self.module.graphs[index];
        let Some(op) = graph
            .producer(value)
            .map(|id| graph.op(id))
            .filter(|op| !ends_walk(op.code))
        else {
            return;
        };
        if op.code == Code::While {
            let [_, body] = op.loop_parts();
            if let Some(variable) = op.outputs.iter().position(|&output| output == value) {
                pending.push((body, self.module.graphs[body].inputs[variable]));
            }
            pending.push(self.decision(op));
            return;
        }
        pending.extend(op.inputs.iter().map(|&input| (index, input)));
        for (_, callee) in op.callees() {
            pending.extend(
                self.module.graphs[callee]
                    .outputs()
                    .iter()
                    .map(|&result| (callee, result)),
            );
        }
    }
}

impl Chooser<'_> {
    /// An inner loop does not as a whole: each of its variables is stored or not.
    pub(super) fn steers_a_loop(&self, site: OpSite) -> bool {
        let steers = |&output: &Value| self.steering.contains(&(site.index, output));
        !ends_walk(site.op.code)
            && site.op.code != Code::While
            && site.op.outputs.iter().any(steers)
    }
}

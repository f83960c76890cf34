//! When each tensor and each op's scratch memory is in use, as TFLite Micro counts it.
//!
//! Entering a graph is one step, and so is starting an op. The steps of a branch or a loop's body lie inside the op that
//! runs it, so that op's operands stay alive through them.

use crate::error::error;
use crate::ir::{Module, Op, Value};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

/// A graph counts each time that an op names it, so a few that share each other could take for ever.
const MOST_STEPS: usize = 1 << 22;

/// Both ends are included. The default is a step before the run, shared by whatever the first graph never reaches.
#[derive(Clone, Copy, Default)]
pub struct Lifetime {
    pub first: usize,
    pub last: usize,
}

impl Lifetime {
    fn at(step: usize) -> Lifetime {
        Lifetime {
            first: step,
            last: step,
        }
    }
}

#[derive(Default)]
pub struct Timeline {
    now: usize,
    /// By graph and value.
    values: FxHashMap<(usize, Value), Lifetime>,
    /// By graph and the op's position.
    ops: FxHashMap<(usize, usize), Lifetime>,
}

enum Event {
    Enter { graph: usize },
    Start { graph: usize, position: usize },
    End { graph: usize, position: usize },
    Leave { graph: usize },
}

impl Timeline {
    pub fn of(module: &Module) -> Result<Timeline> {
        let mut ops: Vec<Vec<&Op>> = Vec::new();
        for graph in &module.graphs {
            ops.push(graph.ops().collect());
        }

        let mut timeline = Timeline::default();
        let mut pending = vec![Event::Enter { graph: 0 }];
        while let Some(event) = pending.pop() {
            ensure!(
                timeline.now < MOST_STEPS,
                error!(Unsupported, "the model has too many nested calls")
            );

            match event {
                Event::Enter { graph } => {
                    timeline.now += 1;
                    timeline.touch(graph, &module.graphs[graph].inputs);

                    pending.push(Event::Leave { graph });
                    for position in (0..ops[graph].len()).rev() {
                        pending.push(Event::Start { graph, position });
                    }
                }
                Event::Start { graph, position } => {
                    let op = ops[graph][position];
                    timeline.now += 1;
                    timeline.touch(graph, &op.outputs);
                    timeline.touch_op(graph, position);

                    pending.push(Event::End { graph, position });
                    // The options are sorted by name, which puts the body and the else branch first; they run last.
                    for (_, callee) in op.callees() {
                        pending.push(Event::Enter { graph: callee });
                    }
                }
                Event::End { graph, position } => {
                    let op = ops[graph][position];
                    timeline.touch(graph, &op.inputs);
                    timeline.touch(graph, &op.outputs);
                }
                Event::Leave { graph } => timeline.touch(graph, module.graphs[graph].outputs()),
            }
        }
        Ok(timeline)
    }

    pub fn value(&self, graph: usize, value: Value) -> Lifetime {
        self.values
            .get(&(graph, value))
            .copied()
            .unwrap_or_default()
    }

    pub fn op(&self, graph: usize, position: usize) -> Lifetime {
        self.ops
            .get(&(graph, position))
            .copied()
            .unwrap_or_default()
    }

    fn touch(&mut self, graph: usize, values: &[Value]) {
        for &value in values {
            let entry = self.values.entry((graph, value));
            entry.or_insert(Lifetime::at(self.now)).last = self.now;
        }
    }

    fn touch_op(&mut self, graph: usize, position: usize) {
        let entry = self.ops.entry((graph, position));
        entry.or_insert(Lifetime::at(self.now)).last = self.now;
    }
}

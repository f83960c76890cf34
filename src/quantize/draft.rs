//! A copy of the float module that is being made ready for one choice of precisions.
//!
//! Its ops and values keep their ids, so all that is known of the original holds for them too.

use super::observe::{Focus, Held, Notetaker, Ranges, play_apart, samples_together};
use super::precisions::{OpMode, Precisions};
use super::sites::{Place, Places, floats, sites};
use super::{Context, prepare};
use crate::eval::Evaluator;
use crate::ir::{Module, Value};
use crate::ops::Builder;
use anyhow::Result;
use rustc_hash::FxHashMap;

pub struct Draft {
    pub module: Module,
    pub ranges: Ranges,
    pub precisions: Precisions,
    /// For an op of the original that has been replaced: the ops that do its work now.
    pieces: FxHashMap<Place, Vec<Place>>,
}

impl Draft {
    pub fn new(module: &Module, ranges: &Ranges, precisions: &Precisions) -> Draft {
        Draft {
            module: module.clone(),
            ranges: ranges.clone(),
            precisions: precisions.clone(),
            pieces: FxHashMap::default(),
        }
    }

    /// The ops that stand for an op of the original.
    pub fn ops_for(&self, original: Place) -> Vec<Place> {
        let pieces = self.pieces.get(&original).into_iter().flatten().copied();
        let all = pieces.chain([original]);
        all.filter(|&(index, id)| !self.module.graphs[index].is_erased(id))
            .collect()
    }

    /// The precisions without those of the added ops, whose ids another draft gives to others.
    pub fn original_precisions(&self, original: &Module) -> Precisions {
        let mut precisions = self.precisions.clone();
        precisions.retain(|(index, id)| id.index() < original.graphs[index].op_capacity());
        precisions
    }

    /// Emits ops in front of the one at `before`, which are to run in `mode`.
    pub fn emit(
        &mut self,
        (index, before): Place,
        mode: OpMode,
        emit: impl FnOnce(&mut Builder) -> Result<Value>,
    ) -> Result<Value> {
        let mut b = Builder::before(&mut self.module.graphs[index], before);
        let result = emit(&mut b)?;
        for id in b.new_ops() {
            self.precisions.set((index, id), mode);
        }
        Ok(result)
    }

    /// Counts the ops that have been added since the graph had `mark` of them as parts of `original`, with its mode.
    pub fn adopt_pieces(&mut self, original: Place, mark: usize) {
        let (index, _) = original;
        for id in self.module.graphs[index].ops_since(mark) {
            self.precisions
                .set((index, id), self.precisions.of(original));
            self.pieces.entry(original).or_default().push((index, id));
        }
    }

    /// `prepare` has replaced the ops that lack a kernel for the model's usual activations. This does so for those that
    /// are to have others.
    pub fn substitute(&mut self, held: &[Held], cx: &Context) -> Result<()> {
        let departures = sites(&self.module).filter_map(|site| {
            let dtype = self.precisions.activations(site.place())?;
            (Some(dtype) != cx.settings.activations()).then_some((site.place(), dtype))
        });

        let mut added = Places::default();
        for ((index, id), dtype) in departures.collect::<Vec<_>>() {
            let graph = &mut self.module.graphs[index];
            let mark = graph.op_capacity();
            prepare::substitute_op(graph, id, dtype, cx.platform)?;
            let new_ops = graph.ops_since(mark).filter(|&id| !graph.is_erased(id));
            added.extend(new_ops.map(|id| (index, id)));
            self.adopt_pieces((index, id), mark);
        }
        if added.is_empty() {
            return Ok(());
        }
        self.learn_ranges(&added, held)
    }

    fn learn_ranges(&mut self, ops: &Places, held: &[Held]) -> Result<()> {
        let evaluator = Evaluator::new(&self.module);
        let focus = Focus::on_ranges(&self.module);
        let samples: Vec<_> = held.iter().flat_map(|own| &own.samples).collect();

        let mut ranges = Ranges::empty(&self.module);
        for group in samples.chunks(samples_together()) {
            let notetaker = |_| Notetaker::new(&self.module, &focus, 0);
            let mut notetakers: Vec<_> = group.iter().map(notetaker).collect();
            play_apart(&evaluator, group, &mut notetakers)?;
            for notetaker in notetakers {
                ranges.widen_all(notetaker.notes.ranges);
            }
        }

        for &(index, id) in ops {
            let graph = &self.module.graphs[index];
            for result in floats(graph, &graph.op(id).outputs) {
                if let Some(range) = ranges.get(index, graph, result) {
                    self.ranges.set((index, result), range);
                }
            }
        }
        Ok(())
    }
}

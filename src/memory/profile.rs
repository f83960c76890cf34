//! What a model takes on TFLite Micro, for people to read.

use super::block::{self, Buffer};
use super::estimate::{self, Inventory};
use crate::ir::{Graph, Module, Value};
use anyhow::Result;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The memory that a model takes on TFLite Micro with the reference kernels.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// Whether these are the figures of a `.tflite` file after a conversion, since Micro cannot run it as it is.
    pub needs_converting: bool,
    /// The size of the file.
    pub flash_bytes: u64,
    /// An arena that is large enough.
    pub arena_bytes: u64,
    /// The part of the arena that holds Micro's records and the model's state throughout.
    pub lasting_bytes: u64,
    /// Whether the file says where its tensors go.
    pub is_planned: bool,
    /// The ops of the main graph, in order.
    pub steps: Vec<ArenaStep>,
    /// What is alive at the step with the most bytes, the largest first.
    pub peak: Vec<ArenaTensor>,
}

/// The arena while one op runs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArenaStep {
    /// The builtin's name, or the custom op's.
    pub op: String,
    /// The layer that it computes.
    pub name: String,
    /// Of the tensors and the scratch space that are in use. Bytes that tensors share count once.
    pub bytes: u64,
}

/// Something that takes room in the arena.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArenaTensor {
    /// The layer that writes it, an input's name, or `scratch`.
    pub name: String,
    /// Its size.
    pub bytes: u64,
}

impl Memory {
    pub(crate) fn of(module: &Module, flash_bytes: u64) -> Result<Memory> {
        let inventory = Inventory::of(module)?;
        let placed: Vec<_> = inventory
            .offsets()
            .into_iter()
            .zip(inventory.buffers.iter().map(|&(_, buffer)| buffer))
            .collect();
        let in_use = block::taken_by_step(&placed);
        let main = &module.graphs[0];
        let mut steps = Vec::new();
        for (position, op) in main.ops().enumerate() {
            let start = inventory.timeline.op(0, position).first;
            let end = Some(inventory.timeline.op(0, position + 1).first)
                .filter(|&next| next > start)
                .unwrap_or(in_use.len());
            let bytes = in_use
                .get(start..end)
                .and_then(|own| own.iter().max())
                .copied()
                .unwrap_or(0);
            steps.push(ArenaStep {
                op: op.name(),
                name: op.origin.short_path(),
                bytes,
            });
        }

        let peak_step = (0..in_use.len())
            .max_by_key(|&step| (in_use[step], Reverse(step)))
            .unwrap_or(0);
        let tensors = inventory.buffers.iter().map(|&(tensor, _)| tensor);
        let alive = tensors
            .zip(placed)
            .filter(|(_, (_, buffer))| (buffer.first..=buffer.last).contains(&peak_step));
        Ok(Memory {
            needs_converting: false,
            flash_bytes,
            arena_bytes: estimate::arena_bytes(module)?,
            lasting_bytes: estimate::lasting_bytes(module)?,
            is_planned: !main.arena_offsets.is_empty(),
            steps,
            peak: by_name(module, alive),
        })
    }

    /// At most `count` steps, each the highest of its neighbours.
    pub fn highest_steps(&self, count: usize) -> Vec<&ArenaStep> {
        let groups = self.steps.chunks(self.steps.len().div_ceil(count).max(1));
        groups
            .filter_map(|group| group.iter().max_by_key(|step| step.bytes))
            .collect()
    }

    /// The step with the most bytes.
    pub fn peak_step(&self) -> Option<&ArenaStep> {
        self.steps.iter().rev().max_by_key(|step| step.bytes)
    }
}

/// The stripes of one tensor are listed as one, and the bytes that they share count once.
fn by_name(
    module: &Module,
    alive: impl Iterator<Item = (Option<(usize, Value)>, (u64, Buffer))>,
) -> Vec<ArenaTensor> {
    let mut places = BTreeMap::<String, Vec<_>>::new();
    for (tensor, (offset, buffer)) in alive {
        let name = tensor.map_or("scratch".into(), |(graph, value)| {
            name_of(module, &module.graphs[graph], value)
        });
        places.entry(name).or_default().push((
            offset,
            Buffer {
                first: 0,
                last: 0,
                ..buffer
            },
        ));
    }
    let mut tensors: Vec<_> = places
        .into_iter()
        .map(|(name, placed)| ArenaTensor {
            name,
            bytes: block::taken_by_step(&placed)[0],
        })
        .collect();
    tensors.sort_by_key(|tensor| Reverse(tensor.bytes));
    tensors
}

fn name_of(module: &Module, graph: &Graph, mut value: Value) -> String {
    while let Some(op) = graph.producer(value).map(|id| graph.op(id)) {
        match op.inputs.first() {
            Some(&source)
                if op.code == crate::schema::Code::Slice && graph.as_constant(source).is_none() =>
            {
                value = source
            }
            _ => {
                return Some(op.origin.short_path())
                    .filter(|path| !path.is_empty())
                    .unwrap_or_else(|| op.name());
            }
        }
    }
    let position = graph
        .inputs
        .iter()
        .position(|&input| input == value)
        .filter(|_| std::ptr::eq(graph, &module.graphs[0]));
    position
        .and_then(|position| module.entries.first()?.inputs.get(position).cloned())
        .unwrap_or_else(|| "input".into())
}

//! What a model takes on TFLite Micro, for people to read.

use std::cmp::Reverse;

use anyhow::Result;
use serde::Serialize;

use super::block::Buffer;
use super::estimate::{self, Inventory};
use crate::ir::{Graph, Module, Value};

/// The memory that a model takes on TFLite Micro with the reference kernels.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Memory {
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
        let in_use = bytes_by_step(&inventory);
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
        let alive = inventory
            .buffers
            .iter()
            .filter(|(_, buffer)| (buffer.first..=buffer.last).contains(&peak_step));
        Ok(Memory {
            flash_bytes,
            arena_bytes: estimate::arena_bytes(module)?,
            lasting_bytes: estimate::lasting_bytes(module)?,
            is_planned: !main.arena_offsets.is_empty(),
            steps,
            peak: by_name(module, alive),
        })
    }

    /// The step with the most bytes.
    pub fn peak_step(&self) -> Option<&ArenaStep> {
        self.steps.iter().rev().max_by_key(|step| step.bytes)
    }
}

fn bytes_by_step(inventory: &Inventory) -> Vec<u64> {
    let placed: Vec<_> = inventory
        .offsets()
        .into_iter()
        .zip(inventory.buffers.iter().map(|&(_, buffer)| buffer))
        .collect();
    super::block::taken_by_step(&placed)
}

/// The stripes of one tensor are listed as one.
fn by_name<'a>(
    module: &Module,
    buffers: impl Iterator<Item = &'a (Option<(usize, Value)>, Buffer)>,
) -> Vec<ArenaTensor> {
    let mut sizes = std::collections::BTreeMap::<String, u64>::new();
    for (tensor, buffer) in buffers {
        let name = tensor.map_or("scratch".into(), |(graph, value)| {
            name_of(module, &module.graphs[graph], value)
        });
        *sizes.entry(name).or_default() += buffer.bytes;
    }
    let mut tensors: Vec<_> = sizes
        .into_iter()
        .map(|(name, bytes)| ArenaTensor { name, bytes })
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

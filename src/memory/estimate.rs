//! How large an arena TFLite Micro needs.
//!
//! The interpreter fills the arena from both ends. The tail holds what persists: its records of graphs, ops and tensors,
//! the kernels' own data, and state. The head holds the activations and scratch buffers, placed by their lifetimes. While
//! the model loads, the head's space serves for temporary records, so it is as large as the greater of the two needs.
//!
//! The records have their sizes on a 64-bit machine, which a smaller one never exceeds.

use super::block::{self, Buffer};
use super::timeline::{Lifetime, Timeline};
use super::{MOST_BYTES, aligned, is_activation, kernels, stored_bytes};
use crate::error::error;
use crate::ir::{Graph, Module, Op, Value};
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME};
use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

/// The allocators, in their larger form that records usage, and an arena that is not aligned.
const FIXED: u64 = 640;
const PER_GRAPH: u64 = 32;
const PER_OP: u64 = 64;
const PER_TENSOR: u64 = 24;
const PER_SCRATCH: u64 = 8;
const PER_VARIABLE: u64 = 48;
/// A tensor's full description with its quantization, which only the interface keeps.
const DESCRIPTION: u64 = 64 + 40;
const POINTER: u64 = 8;
const ZERO_POINT: u64 = 4;

// While loading, there is a note for each request of scratch memory, for each tensor, and for each buffer to place.
const REQUEST: u64 = 16;
const SPARE_REQUESTS: u64 = 12;
const LIFETIME: u64 = 32;
const PLACEMENT: u64 = 40;

/// What each further op of these kinds adds, with its result and its settings.
pub const SLICE_BYTES: u64 = 88 + PER_TENSOR;
pub const PAD_BYTES: u64 = 152;
pub const JOIN_BYTES: u64 = 176;

pub fn arena_bytes(module: &Module) -> Result<u64> {
    let inventory = Inventory::of(module)?;
    let tail = tail_bytes(module, &inventory);
    let loading = loading_bytes(module, &inventory);
    let ends = inventory
        .offsets()
        .into_iter()
        .zip(&inventory.buffers)
        .map(|(offset, (_, buffer))| offset + buffer.bytes);
    let running = ends.max().unwrap_or(0);
    let total = aligned(tail + loading.max(running));
    ensure!(
        total < MOST_BYTES,
        error!(Unsupported, "the model's tensors need more than 2 GiB")
    );
    Ok(total)
}

/// The part of the arena that no activation can use.
pub fn lasting_bytes(module: &Module) -> Result<u64> {
    Ok(tail_bytes(module, &Inventory::of(module)?))
}

fn tail_bytes(module: &Module, inventory: &Inventory) -> u64 {
    record_bytes(module, inventory) + kernel_bytes(module) + state_bytes(module, inventory)
}

/// What one more copy of an op adds to that, with its result.
pub fn op_bytes(graph: &Graph, op: &Op) -> u64 {
    PER_OP
        + PER_TENSOR
        + kernels::persistent(graph, op)
            .into_iter()
            .map(aligned)
            .sum::<u64>()
}

/// The same for a copy with weights of its own, apart from what it keeps for each channel.
pub fn op_bytes_for_any_channels(code: Code) -> u64 {
    PER_OP + 3 * PER_TENSOR + kernels::records(code).into_iter().map(aligned).sum::<u64>()
}

/// What the interpreter finds in a model.
pub struct Inventory {
    pub timeline: Timeline,
    /// By buffer: where the file puts it.
    planned: Vec<Option<u64>>,
    /// By graph.
    tensors: Vec<Vec<Value>>,
    /// What the planner places: the activations, then the scratch buffers. An activation has its graph and its value.
    pub buffers: Vec<(Option<(usize, Value)>, Buffer)>,
    scratch_count: u64,
}

impl Inventory {
    pub fn of(module: &Module) -> Result<Inventory> {
        let timeline = Timeline::of(module)?;
        let mut tensors = Vec::new();
        let mut buffers = Vec::new();
        let mut scratch = Vec::new();

        for (index, graph) in module.graphs.iter().enumerate() {
            let values = tensors_in_file_order(module, index);
            for &value in &values {
                if is_activation(graph, value) {
                    buffers.push((
                        Some((index, value)),
                        buffer(stored_bytes(graph, value), timeline.value(index, value)),
                    ));
                }
            }
            tensors.push(values);

            for (position, op) in graph.ops().enumerate() {
                for bytes in kernels::scratch(graph, op) {
                    scratch.push((None, buffer(bytes, timeline.op(index, position))));
                }
            }
        }

        let scratch_count = scratch.len() as u64;
        buffers.retain(|(_, buffer)| buffer.bytes > 0);
        buffers.extend(scratch);
        let offset_of = |(graph, value): (usize, Value)| {
            module.graphs[graph].arena_offsets.get(&value).copied()
        };
        Ok(Inventory {
            timeline,
            planned: buffers
                .iter()
                .map(|(tensor, _)| offset_of((*tensor)?))
                .collect(),
            tensors,
            buffers,
            scratch_count,
        })
    }

    /// Where each buffer lies.
    pub fn offsets(&self) -> Vec<u64> {
        let buffers = self.buffers.iter().map(|&(_, buffer)| buffer);
        block::place(
            &self
                .planned
                .iter()
                .copied()
                .zip(buffers)
                .collect::<Vec<_>>(),
        )
    }

    fn tensor_count(&self) -> u64 {
        self.tensors.iter().map(|values| values.len() as u64).sum()
    }
}

/// The order decides between buffers of one size.
fn tensors_in_file_order(module: &Module, index: usize) -> Vec<Value> {
    let graph = &module.graphs[index];
    let is_entry = module.entries.iter().any(|entry| entry.graph == index);

    let mut values = graph.inputs.clone();
    if is_entry {
        values.extend(graph.outputs());
    }
    for op in graph.ops() {
        values.extend(&op.inputs);
        values.extend(&op.outputs);
    }
    values.extend(graph.outputs());

    let mut seen = FxHashSet::from_iter([Value::ABSENT]);
    values.retain(|&value| seen.insert(value));
    values
}

fn buffer(bytes: u64, lifetime: Lifetime) -> Buffer {
    Buffer {
        bytes: aligned(bytes),
        first: lifetime.first,
        last: lifetime.last,
    }
}

/// The interpreter's own bookkeeping.
fn record_bytes(module: &Module, inventory: &Inventory) -> u64 {
    let mut bytes = FIXED
        + PER_GRAPH * module.graphs.len() as u64
        + PER_TENSOR * inventory.tensor_count()
        + PER_SCRATCH * inventory.scratch_count;

    let main = &module.graphs[0];
    for &value in main.inputs.iter().chain(main.outputs()) {
        bytes += POINTER + description_bytes(main, value);
    }
    bytes
}

fn kernel_bytes(module: &Module) -> u64 {
    let mut bytes = 0;
    for graph in &module.graphs {
        for op in graph.ops() {
            let buffers = kernels::persistent(graph, op);
            bytes += PER_OP + buffers.into_iter().map(aligned).sum::<u64>();
        }
    }
    bytes
}

/// What keeps its content between calls: the tensors of recurrent kernels, and resource variables.
fn state_bytes(module: &Module, inventory: &Inventory) -> u64 {
    let mut bytes = 0;
    for (graph, values) in module.graphs.iter().zip(&inventory.tensors) {
        for &value in values {
            if super::has_own_room(graph, value) {
                bytes += aligned(stored_bytes(graph, value));
            }
        }
    }
    for size in variables(module) {
        bytes += PER_VARIABLE + aligned(size);
    }
    bytes
}

/// The kernels are prepared one by one, and then the buffers are planned. Each stage frees what it took.
fn loading_bytes(module: &Module, inventory: &Inventory) -> u64 {
    let mut preparing = 0;
    for graph in &module.graphs {
        for op in graph.ops() {
            preparing = preparing_bytes(graph, op).max(preparing);
        }
    }

    let planning = LIFETIME * (inventory.tensor_count() + inventory.scratch_count)
        + PLACEMENT * inventory.buffers.len() as u64
        + PER_GRAPH * module.graphs.len() as u64;
    let requests = REQUEST * (inventory.scratch_count + SPARE_REQUESTS);
    requests + preparing.max(planning)
}

/// A kernel may ask for each operand's description twice, and none is freed until it is done. The LSTM's asks once.
fn preparing_bytes(graph: &Graph, op: &Op) -> u64 {
    let mut once = 0;
    for &value in op.inputs.iter().chain(&op.outputs) {
        if value != Value::ABSENT {
            once += description_bytes(graph, value);
        }
    }

    match op.code {
        Code::UnidirectionalSequenceLstm => once,
        _ => 2 * once,
    }
}

fn description_bytes(graph: &Graph, value: Value) -> u64 {
    let channels = graph
        .quantization(value)
        .map_or(0, |stored| stored.scales.len());
    DESCRIPTION + ZERO_POINT * channels as u64
}

/// The bytes of each resource variable.
pub fn variables(module: &Module) -> Vec<u64> {
    let mut sizes = FxHashMap::default();
    for graph in &module.graphs {
        for op in graph.ops().filter(|op| op.code == Code::VarHandle) {
            let name = (op.attrs.get(CONTAINER), op.attrs.get(SHARED_NAME));
            let size = sizes.entry(name).or_default();
            *size = largest_content(graph, op).max(*size);
        }
    }
    sizes.into_values().collect()
}

/// The bytes of the largest tensor that is assigned or read through a VAR_HANDLE.
fn largest_content(graph: &Graph, handle: &Op) -> u64 {
    let mut largest = 0;
    for id in handle.outputs.iter().flat_map(|&value| graph.users(value)) {
        let user = graph.op(id);
        let content = match user.code {
            Code::AssignVariable => user.inputs.get(1),
            Code::ReadVariable => user.outputs.first(),
            _ => None,
        };
        if let Some(&value) = content {
            largest = stored_bytes(graph, value).max(largest);
        }
    }
    largest
}

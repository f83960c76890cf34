//! How large an arena TFLite Micro needs: records that last from one end of it, and from the other the tensors, in space
//! that loading uses first. The records have their sizes on a 64-bit machine, which a smaller one never exceeds.

use super::plan::{self, Buffer};
use super::{MOST_BYTES, kernels, stored_bytes};
use crate::error::error;
use crate::ir::{Graph, Module, Op, Value};
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME};
use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

/// A graph counts each time that an op names it, so a few that share each other could take for ever.
const MOST_STEPS: usize = 1 << 22;
const ALIGNMENT: u64 = 16;
/// The allocators, in their larger form that records usage, and an arena that is not aligned.
const FIXED: u64 = 640;
const PER_GRAPH: u64 = 32;
const PER_OP: u64 = 64;
const PER_TENSOR: u64 = 24;
const PER_SCRATCH: u64 = 8;
const PER_VARIABLE: u64 = 48;
/// A tensor's full description with its quantization, which only the interface keeps.
const DESCRIPTION: u64 = 64 + 40;
/// While loading: a note for each request of scratch memory and twelve spare, each tensor, and each buffer to place.
const REQUEST: u64 = 16;
const SPARE_REQUESTS: u64 = 12;
const LIFETIME: u64 = 32;
const PLACEMENT: u64 = 40;

fn aligned(bytes: u64) -> u64 {
    bytes.min(MOST_BYTES).next_multiple_of(ALIGNMENT)
}

pub fn arena_bytes(module: &Module) -> Result<u64> {
    let tensors: Vec<_> = module
        .graphs
        .iter()
        .enumerate()
        .map(|(index, graph)| tensors(module, index, graph))
        .collect();
    let (buffers, scratch_count) = Timeline::of(module)?.buffers(module, &tensors);
    let tensor_count = tensors.iter().map(Vec::len).sum::<usize>() as u64;
    let ops = || {
        module
            .graphs
            .iter()
            .flat_map(|graph| graph.ops().map(move |op| (graph, &**op)))
    };

    let preparing = ops()
        .map(|(graph, op)| preparing(graph, op))
        .max()
        .unwrap_or(0);
    let planning = LIFETIME * (tensor_count + scratch_count)
        + PLACEMENT * buffers.len() as u64
        + PER_GRAPH * module.graphs.len() as u64;
    let loading = REQUEST * (scratch_count + SPARE_REQUESTS) + preparing.max(planning);

    let kernels = ops().map(|(graph, op)| {
        PER_OP
            + kernels::persistent(graph, op)
                .into_iter()
                .map(aligned)
                .sum::<u64>()
    });
    let states = module
        .graphs
        .iter()
        .zip(&tensors)
        .flat_map(|(graph, values)| {
            values
                .iter()
                .filter(|&&value| graph.is_state(value))
                .map(|&value| aligned(stored_bytes(graph, value)))
        });
    let main = &module.graphs[0];
    let interface = main
        .inputs
        .iter()
        .chain(main.outputs())
        .map(|&value| 8 + description(main, value));
    let variables = variables(module)
        .into_iter()
        .map(|bytes| PER_VARIABLE + aligned(bytes));
    let records = FIXED
        + PER_GRAPH * module.graphs.len() as u64
        + PER_TENSOR * tensor_count
        + PER_SCRATCH * scratch_count;
    let lasting = records
        + kernels
            .chain(states)
            .chain(interface)
            .chain(variables)
            .sum::<u64>();
    let total = aligned(lasting + loading.max(plan::extent(buffers)));
    ensure!(
        total < MOST_BYTES,
        error!(
            Unsupported,
            "--c-array: the model's tensors need more than 2 GiB"
        )
    );
    Ok(total)
}

fn description(graph: &Graph, value: Value) -> u64 {
    DESCRIPTION
        + 4 * graph
            .quantization(value)
            .map_or(0, |stored| stored.scales.len()) as u64
}

/// A kernel may ask for each operand's description twice, and none is freed until it is done. The LSTM's asks once.
fn preparing(graph: &Graph, op: &Op) -> u64 {
    let present = op
        .inputs
        .iter()
        .chain(&op.outputs)
        .filter(|&&value| value != Value::ABSENT);
    let times = if op.code == Code::UnidirectionalSequenceLstm {
        1
    } else {
        2
    };
    times * present.map(|&value| description(graph, value)).sum::<u64>()
}

/// The bytes of each resource variable.
pub fn variables(module: &Module) -> Vec<u64> {
    let name = |op: &Op| (op.attrs.get(CONTAINER), op.attrs.get(SHARED_NAME));
    let mut sizes = FxHashMap::default();
    for graph in &module.graphs {
        for op in graph.ops().filter(|op| op.code == Code::VarHandle) {
            let users = op
                .outputs
                .iter()
                .flat_map(|&handle| graph.users(handle))
                .map(|id| graph.op(id));
            let contents = users.filter_map(|user| match user.code {
                Code::AssignVariable => user.inputs.get(1),
                Code::ReadVariable => user.outputs.first(),
                _ => None,
            });
            let size = sizes.entry(name(op)).or_default();
            *size = contents
                .map(|&value| stored_bytes(graph, value))
                .fold(*size, u64::max);
        }
    }
    sizes.into_values().collect()
}

/// In the order of the file, which decides between buffers of one size.
fn tensors(module: &Module, index: usize, graph: &Graph) -> Vec<Value> {
    let results = graph.outputs().iter();
    let is_entry = module.entries.iter().any(|entry| entry.graph == index);
    let operands = graph
        .ops()
        .flat_map(|op| op.inputs.iter().chain(&op.outputs));
    let all = graph
        .inputs
        .iter()
        .chain(results.clone().filter(|_| is_entry))
        .chain(operands)
        .chain(results);
    let mut seen = FxHashSet::from_iter([Value::ABSENT]);
    all.copied().filter(|&value| seen.insert(value)).collect()
}

/// Numbers the steps of a run, with those of a branch or a loop inside the op that runs it.
#[derive(Default)]
struct Timeline {
    now: usize,
    /// By graph and value.
    values: FxHashMap<(usize, Value), [usize; 2]>,
    /// By graph and the op's position.
    ops: FxHashMap<(usize, usize), [usize; 2]>,
}

enum Event {
    Enter(usize),
    /// A graph, and the position of one of its ops.
    Start(usize, usize),
    End(usize, usize),
    Leave(usize),
}

impl Timeline {
    /// The buffers to place, and how many of them are scratch.
    fn buffers(&self, module: &Module, tensors: &[Vec<Value>]) -> (Vec<Buffer>, u64) {
        // Whatever the first graph never reaches shares a step before the run.
        let buffer = |bytes, span: Option<&[usize; 2]>| {
            let [first, last] = span.copied().unwrap_or_default();
            Buffer {
                bytes: aligned(bytes),
                first,
                last,
            }
        };
        let (mut buffers, mut scratch) = (Vec::new(), Vec::new());
        for (index, graph) in module.graphs.iter().enumerate() {
            let computed = tensors[index]
                .iter()
                .filter(|&&value| graph.as_constant(value).is_none() && !graph.is_state(value));
            buffers.extend(computed.map(|&value| {
                buffer(stored_bytes(graph, value), self.values.get(&(index, value)))
            }));
            for (position, op) in graph.ops().enumerate() {
                let span = self.ops.get(&(index, position));
                scratch.extend(
                    kernels::scratch(graph, op)
                        .into_iter()
                        .map(|bytes| buffer(bytes, span)),
                );
            }
        }
        let scratch_count = scratch.len() as u64;
        buffers.retain(|buffer| buffer.bytes > 0);
        ([buffers, scratch].concat(), scratch_count)
    }

    fn of(module: &Module) -> Result<Timeline> {
        let ops: Vec<Vec<_>> = module
            .graphs
            .iter()
            .map(|graph| graph.ops().collect())
            .collect();
        let (mut timeline, mut pending) = (Timeline::default(), vec![Event::Enter(0)]);
        while let Some(event) = pending.pop() {
            ensure!(
                timeline.now < MOST_STEPS,
                error!(
                    Unsupported,
                    "--c-array: the model has too many nested calls"
                )
            );
            match event {
                Event::Enter(graph) => {
                    timeline.now += 1;
                    timeline.touch(graph, &module.graphs[graph].inputs);
                    pending.push(Event::Leave(graph));
                    pending.extend(
                        (0..ops[graph].len())
                            .rev()
                            .map(|position| Event::Start(graph, position)),
                    );
                }
                Event::Start(graph, position) => {
                    timeline.now += 1;
                    timeline.touch(graph, &ops[graph][position].outputs);
                    timeline
                        .ops
                        .entry((graph, position))
                        .or_insert([timeline.now; 2])[1] = timeline.now;
                    // The options are sorted by name, which puts the body and the else branch first; they run last.
                    pending.push(Event::End(graph, position));
                    pending.extend(
                        ops[graph][position]
                            .callees()
                            .map(|(_, callee)| Event::Enter(callee)),
                    );
                }
                Event::End(graph, position) => {
                    timeline.touch(graph, &ops[graph][position].inputs);
                    timeline.touch(graph, &ops[graph][position].outputs);
                }
                Event::Leave(graph) => timeline.touch(graph, module.graphs[graph].outputs()),
            }
        }
        Ok(timeline)
    }

    fn touch(&mut self, graph: usize, values: &[Value]) {
        values.iter().for_each(|&value| {
            self.values.entry((graph, value)).or_insert([self.now; 2])[1] = self.now
        });
    }
}

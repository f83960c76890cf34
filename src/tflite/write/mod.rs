//! Lays a module out as a file.
//!
//! Only the graph goes through `flatbuffers`, which would copy every weight. Its buffer tables get placeholders, and
//! [`buffers`] then places the data behind the flatbuffer and points each table there. The result is an [`Image`], whose
//! weights are computed only as it is stored.

mod buffers;
mod names;
mod options;
mod sparsity;
mod tensors;

use super::image::Image;
use super::opcodes::{Opcode, op_versions};
use super::{options_slot, union_kind};
use crate::ir::{CUSTOM_OPTIONS, Entry, Graph, INTERMEDIATES, Module, Op, Value};
use crate::kernels::Release;
use crate::schema::{Code, slot};
use crate::tensor::Tensor;
use anyhow::Result;
use buffers::Buffers;
use flatbuffers::{FlatBufferBuilder, ForwardsUOffset, TableFinishedWIPOffset, WIPOffset};
use rustc_hash::FxHashMap;
use tensors::TensorIndices;

type Table = WIPOffset<TableFinishedWIPOffset>;
type List<T> = WIPOffset<flatbuffers::Vector<'static, T>>;

const SCHEMA_VERSION: u32 = 3;
/// With more data than this, a 32-bit offset might not reach it all.
const MOST_INLINE_BYTES: u64 = (1 << 31) - (1 << 28);
/// Metadata that describes one file's layout, or refers to its ops and tensors by number.
const DERIVED_METADATA: [&str; 5] = [
    "min_runtime_version",
    "buffer_location",
    "model_control_dependencies",
    super::ARENA_PLAN,
    "debug_metadata",
];

pub fn write(module: &Module) -> Result<Image> {
    write_with_limit(module, MOST_INLINE_BYTES)
}

pub fn write_with_limit(module: &Module, most_inline_bytes: u64) -> Result<Image> {
    let versions = op_versions(module);
    let mut writer = Writer {
        out: FlatBufferBuilder::with_capacity(1 << 16),
        opcode_indices: versions.keys().cloned().zip(0..).collect(),
        buffers: Buffers::default(),
        arena_offsets: Vec::new(),
        omits_names: module.omits_names,
    };
    let mut lists = ModelLists::default();
    for (graph, entries) in module.graphs.iter().zip(module.entries_by_graph()) {
        writer.subgraph_and_signatures(graph, entries, &mut lists)?;
    }
    let is_large = writer.buffers.bytes_at_most() > most_inline_bytes;
    let min_runtime = Release::oldest_for(module);
    lists.metadata = writer.all_metadata(module, min_runtime, is_large);
    lists.opcodes = versions
        .iter()
        .map(|(opcode, &version)| writer.opcode(opcode, version))
        .collect();
    lists.buffers = writer.buffers.write_tables(&mut writer.out, is_large);
    writer.finish(&lists);

    let mut image = writer
        .buffers
        .lay_out(writer.out.finished_data().to_vec(), min_runtime)?;
    if let Some(archive) = &module.archive {
        buffers::append_archive(&mut image, archive)?;
    }
    Ok(image)
}

fn table<'b>(
    out: &mut FlatBufferBuilder<'b>,
    fields: impl FnOnce(&mut FlatBufferBuilder<'b>),
) -> Table {
    let start = out.start_table();
    fields(out);
    out.end_table(start)
}

/// The tables that the root lists.
#[derive(Default)]
struct ModelLists {
    opcodes: Vec<Table>,
    subgraphs: Vec<Table>,
    buffers: Vec<Table>,
    metadata: Vec<Table>,
    signatures: Vec<Table>,
}

struct Writer {
    out: FlatBufferBuilder<'static>,
    opcode_indices: FxHashMap<Opcode, u32>,
    buffers: Buffers,
    /// For each tensor so far.
    arena_offsets: Vec<i32>,
    omits_names: bool,
}

impl Writer {
    fn finish(&mut self, lists: &ModelLists) {
        let description = self.out.create_string(super::DESCRIPTION);
        let opcodes = self.out.create_vector(&lists.opcodes);
        let subgraphs = self.out.create_vector(&lists.subgraphs);
        let buffers = self.out.create_vector(&lists.buffers);
        let metadata = self.out.create_vector(&lists.metadata);
        let signatures = self.out.create_vector(&lists.signatures);
        let model = table(&mut self.out, |out| {
            out.push_slot_always(slot::model::VERSION, SCHEMA_VERSION);
            out.push_slot_always(slot::model::DESCRIPTION, description);
            out.push_slot_always(slot::model::OPERATOR_CODES, opcodes);
            out.push_slot_always(slot::model::SUBGRAPHS, subgraphs);
            out.push_slot_always(slot::model::BUFFERS, buffers);
            out.push_slot_always(slot::model::METADATA, metadata);
            out.push_slot_always(slot::model::SIGNATURE_DEFS, signatures);
        });
        self.out.finish(model, Some("TFL3"));
    }

    fn subgraph_and_signatures(
        &mut self,
        graph: &Graph,
        entries: Vec<&Entry>,
        lists: &mut ModelLists,
    ) -> Result<()> {
        let (tensors, indices) = self.tensors(graph, entries.first().copied())?;
        lists
            .subgraphs
            .push(self.subgraph(graph, &tensors, &indices));
        for entry in entries {
            if let Some(key) = &entry.key {
                lists
                    .signatures
                    .push(self.signature(key, entry, graph, &indices));
            }
        }
        Ok(())
    }

    fn subgraph(&mut self, graph: &Graph, tensors: &[Table], indices: &TensorIndices) -> Table {
        let operators: Vec<_> = graph.ops().map(|op| self.operator(op, indices)).collect();
        let inputs = self.tensor_list(&graph.inputs, indices);
        let outputs = self.tensor_list(graph.outputs(), indices);
        let name = self.out.create_string(&graph.name);
        let tensors = self.out.create_vector(tensors);
        let operators = self.out.create_vector(&operators);
        table(&mut self.out, |out| {
            out.push_slot_always(slot::sub_graph::TENSORS, tensors);
            out.push_slot_always(slot::sub_graph::INPUTS, inputs);
            out.push_slot_always(slot::sub_graph::OUTPUTS, outputs);
            out.push_slot_always(slot::sub_graph::OPERATORS, operators);
            out.push_slot_always(slot::sub_graph::NAME, name);
        })
    }

    fn tensor_list(&mut self, values: &[Value], indices: &TensorIndices) -> List<i32> {
        self.out
            .create_vector_from_iter(values.iter().map(|&value| indices.of(value)))
    }

    fn operator(&mut self, op: &Op, indices: &TensorIndices) -> Table {
        let opcode = self.opcode_indices[&Opcode::of(op)];
        let result_count = op.outputs.len() - op.attrs.get(INTERMEDIATES) as usize;
        let (results, intermediates) = op.outputs.split_at(result_count);
        let inputs = self.tensor_list(&op.inputs, indices);
        let outputs = self.tensor_list(results, indices);
        let intermediates =
            (!intermediates.is_empty()).then(|| self.tensor_list(intermediates, indices));

        let out = &mut self.out;
        let builtin = op
            .code
            .options()
            .map(|descriptor| (descriptor, options::write(out, descriptor, &op.attrs)));
        let custom =
            (op.code == Code::Custom).then(|| out.create_vector(&op.attrs.get(CUSTOM_OPTIONS)));
        table(out, |out| {
            out.push_slot(slot::operator::OPCODE_INDEX, opcode, 0);
            out.push_slot_always(slot::operator::INPUTS, inputs);
            out.push_slot_always(slot::operator::OUTPUTS, outputs);
            if let Some(intermediates) = intermediates {
                out.push_slot_always(slot::operator::INTERMEDIATES, intermediates);
            }
            if let Some(options) = custom {
                out.push_slot_always(slot::operator::CUSTOM_OPTIONS, options);
            }
            if let Some((descriptor, options)) = builtin {
                let slot = options_slot(descriptor);
                out.push_slot_always(slot, options);
                out.push_slot_always(union_kind(slot), descriptor.id);
            }
        })
    }

    fn opcode(&mut self, opcode: &Opcode, version: u32) -> Table {
        let number = opcode.code as i32;
        let name =
            (opcode.code == Code::Custom).then(|| self.out.create_string(&opcode.custom_name));
        table(&mut self.out, |out| {
            if let Some(name) = name {
                out.push_slot_always(slot::operator_code::CUSTOM_CODE, name);
            }
            out.push_slot(slot::operator_code::VERSION, version, 1);
            out.push_slot(slot::operator_code::BUILTIN_CODE, number, 0);
            // Runtimes from before there were 128 ops read only this byte.
            out.push_slot(
                slot::operator_code::DEPRECATED_BUILTIN_CODE,
                number.min(127) as i8,
                0,
            );
        })
    }

    fn signature(
        &mut self,
        key: &str,
        entry: &Entry,
        graph: &Graph,
        indices: &TensorIndices,
    ) -> Table {
        let key = self.out.create_string(key);
        let inputs = self.ports(&entry.inputs, &graph.inputs, indices);
        let outputs = self.ports(&entry.outputs, graph.outputs(), indices);
        table(&mut self.out, |out| {
            out.push_slot_always(slot::signature_def::INPUTS, inputs);
            out.push_slot_always(slot::signature_def::OUTPUTS, outputs);
            out.push_slot_always(slot::signature_def::SIGNATURE_KEY, key);
            out.push_slot(slot::signature_def::SUBGRAPH_INDEX, entry.graph as u32, 0);
        })
    }

    fn ports(
        &mut self,
        names: &[String],
        values: &[Value],
        indices: &TensorIndices,
    ) -> List<ForwardsUOffset<TableFinishedWIPOffset>> {
        let mut ports = Vec::new();
        for (name, &value) in names.iter().zip(values) {
            let name = self.out.create_string(name);
            ports.push(table(&mut self.out, |out| {
                out.push_slot_always(slot::tensor_map::NAME, name);
                out.push_slot(slot::tensor_map::TENSOR_INDEX, indices.of(value), 0);
            }));
        }
        self.out.create_vector(&ports)
    }

    fn all_metadata(
        &mut self,
        module: &Module,
        min_runtime: Option<Release>,
        is_large: bool,
    ) -> Vec<Table> {
        let oldest = min_runtime.map(Release::in_full);
        let runtime = format!("{:\0<16}", oldest.unwrap_or_default());
        let mut tables = vec![self.metadata("min_runtime_version", runtime.as_bytes())];
        if is_large {
            tables.push(self.metadata("buffer_location", b"outside flatbuffers"));
        }
        if self.arena_offsets.iter().any(|&offset| offset >= 0) {
            let header: [i32; super::ARENA_PLAN_HEADER] = [
                0,
                module.graphs.len() as i32,
                self.arena_offsets.len() as i32,
            ];
            let plan = Tensor::vector([&header[..], &self.arena_offsets].concat());
            tables.push(self.metadata(super::ARENA_PLAN, &plan.bytes()));
        }
        for (name, content) in &module.metadata {
            if !DERIVED_METADATA.contains(&name.as_str()) {
                tables.push(self.metadata(name, content));
            }
        }
        tables
    }

    fn metadata(&mut self, name: &str, content: &[u8]) -> Table {
        let buffer = self.buffers.index_of(Tensor::vector(content.to_vec()));
        let name = self.out.create_string(name);
        table(&mut self.out, |out| {
            out.push_slot_always(slot::metadata::NAME, name);
            out.push_slot_always(slot::metadata::BUFFER, buffer);
        })
    }
}

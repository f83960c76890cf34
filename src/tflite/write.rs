//! Lays a module out as a file. Only the graph goes through `flatbuffers`; the weights follow it, pointed to from within.

mod tensors;

use super::image::{Blob, Image, file_bytes, file_len};
use super::{archive, options};
use crate::error::{error, unsupported};
use crate::ir::{
    CUSTOM_CODE, CUSTOM_OPTIONS, Entry, Graph, INTERMEDIATES, Module, Op, PINNED_VERSION, Value,
};
use crate::ops::{self, Site};
use crate::schema::{Code, slot};
use crate::tensor::Tensor;
use anyhow::{Result, ensure};
use byteorder::{ByteOrder, LittleEndian};
use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

type Table = WIPOffset<TableFinishedWIPOffset>;

/// Smaller buffers are copied into the head and aligned to 16 bytes; the others are streamed and aligned to 64.
const STREAMED_BYTES: usize = 4096;
/// With more data than this, a 32-bit offset might not reach it all.
const MOST_INLINE_BYTES: u64 = (1 << 31) - (1 << 28);
/// Kernels may read a vector's width past the end of a buffer.
const TAIL_BYTES: u64 = 16;
/// Metadata that describes one file's layout, or refers to its ops and tensors by number.
const DERIVED_METADATA: [&str; 5] = [
    "min_runtime_version",
    "buffer_location",
    "model_control_dependencies",
    "OfflineMemoryAllocation",
    "debug_metadata",
];

/// Each op by code and name, with the highest version that any use of it needs.
pub fn op_versions(module: &Module) -> Result<BTreeMap<(Code, String), u32>> {
    let mut versions = FxHashMap::default();
    for graph in &module.graphs {
        for op in graph.ops() {
            let version = versions.entry(opcode_key(op)).or_insert((op, 1));
            let needed = if op.is_pinned() {
                op.attrs.get(PINNED_VERSION) as u32
            } else {
                ops::row(op.code)?.needed_version(&Site::of(graph, op))
            };
            version.1 = needed.max(version.1);
        }
    }
    Ok(versions
        .into_values()
        .map(|(op, version)| ((op.code, op.name()), version))
        .collect())
}

/// Tells ops apart as their names do, without making a string for each.
fn opcode_key(op: &Op) -> (Code, String) {
    (op.code, op.attrs.get(CUSTOM_CODE))
}

/// The oldest runtime that has all these ops, such as `2.3.0`.
pub fn min_runtime(versions: &BTreeMap<(Code, String), u32>) -> Option<String> {
    let [major, minor, patch] = versions
        .iter()
        .filter_map(|((code, _), version)| code.since(*version))
        .max()?;
    Some(format!("{major}.{minor}.{patch}"))
}

pub fn write(module: &Module) -> Result<Image> {
    write_with_limit(module, MOST_INLINE_BYTES)
}

pub fn write_with_limit(module: &Module, most_inline_bytes: u64) -> Result<Image> {
    let versions = op_versions(module)?;
    let opcodes = versions
        .keys()
        .map(|(code, name)| {
            (
                *code,
                if *code == Code::Custom {
                    name.clone()
                } else {
                    String::new()
                },
            )
        })
        .zip(0..)
        .collect();
    let mut writer = Writer {
        out: FlatBufferBuilder::with_capacity(1 << 16),
        opcodes,
        buffers: Vec::new(),
        buffer_ids: FxHashMap::default(),
    };

    let mut signatures = Vec::new();
    let mut subgraphs = Vec::new();
    for (index, graph) in module.graphs.iter().enumerate() {
        let entries: Vec<_> = module
            .entries
            .iter()
            .filter(|entry| entry.graph == index)
            .collect();
        let (subgraph, tensor_ids) = writer.subgraph(graph, entries.first().copied())?;
        signatures.extend(
            entries
                .into_iter()
                .filter_map(|entry| writer.signature(entry, graph, &tensor_ids)),
        );
        subgraphs.push(subgraph);
    }
    let is_large = writer
        .buffers
        .iter()
        .map(|tensor| file_len(tensor) as u64 + 64)
        .sum::<u64>()
        > most_inline_bytes;
    let runtime = format!("{:\0<16}", min_runtime(&versions).unwrap_or_default());
    let mut metadata = vec![writer.metadata("min_runtime_version", runtime.as_bytes())];
    metadata.extend(is_large.then(|| writer.metadata("buffer_location", b"outside flatbuffers")));
    let carried = module
        .metadata
        .iter()
        .filter(|(name, _)| !DERIVED_METADATA.contains(&name.as_str()));
    metadata.extend(carried.map(|(name, content)| writer.metadata(name, content)));
    let opcodes: Vec<_> = versions
        .iter()
        .map(|((code, name), version)| writer.opcode(*code, name, *version))
        .collect();
    let (buffers, places) = writer.buffer_tables(is_large);

    let out = &mut writer.out;
    let description = out.create_string(super::DESCRIPTION);
    let lists = [
        (slot::model::OPERATOR_CODES, opcodes),
        (slot::model::SUBGRAPHS, subgraphs),
        (slot::model::BUFFERS, buffers),
        (slot::model::METADATA, metadata),
        (slot::model::SIGNATURE_DEFS, signatures),
    ]
    .map(|(slot, tables)| (slot, out.create_vector(&tables)));
    let model = table(out, |out| {
        out.push_slot_always(slot::model::VERSION, 3u32);
        out.push_slot_always(slot::model::DESCRIPTION, description);
        lists
            .into_iter()
            .for_each(|(slot, list)| out.push_slot_always(slot, list));
    });
    out.finish(model, Some("TFL3"));
    let mut image = lay_out(
        writer.out.finished_data().to_vec(),
        writer.buffers.into_iter().zip(places).collect(),
    )?;
    if let Some(archive) = &module.archive {
        let Some(moved) = archive::moved(archive, image.len as i64) else {
            unsupported!("its archive would lie past 4 GiB")
        };
        image.blobs.push(Blob {
            offset: image.len,
            tensor: Tensor::vector(moved),
        });
        image.len += archive.len() as u64;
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

/// Where a buffer's table keeps the position of its data, counted back from the end of the flatbuffer.
#[derive(Clone, Copy)]
enum Place {
    /// A 32-bit offset from that field to a vector.
    Relative(usize),
    /// A 64-bit offset from the start of the file to bare bytes.
    Absolute(usize),
}

struct Writer {
    out: FlatBufferBuilder<'static>,
    opcodes: FxHashMap<(Code, String), u32>,
    /// Buffer `n + 1`; buffer 0 means "no data".
    buffers: Vec<Tensor>,
    buffer_ids: FxHashMap<Tensor, u32>,
}

impl Writer {
    fn flat_buffer(&mut self, flat: Tensor) -> u32 {
        *self.buffer_ids.entry(flat).or_insert_with_key(|flat| {
            self.buffers.push(flat.clone());
            self.buffers.len() as u32
        })
    }

    /// Also returns each value's index among the tensors.
    fn subgraph(&mut self, graph: &Graph, entry: Option<&Entry>) -> Result<(Table, Vec<i32>)> {
        let (tensors, ids) = self.tensors(graph, entry)?;
        let operators: Vec<_> = graph.ops().map(|op| self.operator(op, &ids)).collect();
        let (inputs, outputs) = (
            self.tensor_list(&graph.inputs, &ids),
            self.tensor_list(graph.outputs(), &ids),
        );
        let out = &mut self.out;
        let (name, tensors, operators) = (
            out.create_string(&graph.name),
            out.create_vector(&tensors),
            out.create_vector(&operators),
        );
        let subgraph = table(out, |out| {
            out.push_slot_always(slot::sub_graph::TENSORS, tensors);
            out.push_slot_always(slot::sub_graph::INPUTS, inputs);
            out.push_slot_always(slot::sub_graph::OUTPUTS, outputs);
            out.push_slot_always(slot::sub_graph::OPERATORS, operators);
            out.push_slot_always(slot::sub_graph::NAME, name);
        });
        Ok((subgraph, ids))
    }

    fn tensor_list(
        &mut self,
        values: &[Value],
        ids: &[i32],
    ) -> WIPOffset<flatbuffers::Vector<'static, i32>> {
        self.out
            .create_vector_from_iter(values.iter().map(|value| ids[value.index()]))
    }

    fn operator(&mut self, op: &Op, ids: &[i32]) -> Table {
        let opcode = self.opcodes[&opcode_key(op)];
        let (outputs, intermediates) = op
            .outputs
            .split_at(op.outputs.len() - op.attrs.get(INTERMEDIATES) as usize);
        let (inputs, outputs) = (
            self.tensor_list(&op.inputs, ids),
            self.tensor_list(outputs, ids),
        );
        let intermediates =
            (!intermediates.is_empty()).then(|| self.tensor_list(intermediates, ids));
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
            intermediates
                .into_iter()
                .for_each(|list| out.push_slot_always(slot::operator::INTERMEDIATES, list));
            custom
                .into_iter()
                .for_each(|custom| out.push_slot_always(slot::operator::CUSTOM_OPTIONS, custom));
            if let Some((descriptor, options)) = builtin {
                let slot = if descriptor.second_union {
                    slot::operator::BUILTIN_OPTIONS_2
                } else {
                    slot::operator::BUILTIN_OPTIONS
                };
                out.push_slot_always(slot, options);
                out.push_slot_always(slot - 2, descriptor.id);
            }
        })
    }

    fn opcode(&mut self, code: Code, name: &str, version: u32) -> Table {
        let name = (code == Code::Custom).then(|| self.out.create_string(name));
        table(&mut self.out, |out| {
            name.into_iter()
                .for_each(|name| out.push_slot_always(slot::operator_code::CUSTOM_CODE, name));
            out.push_slot(slot::operator_code::VERSION, version, 1);
            out.push_slot(slot::operator_code::BUILTIN_CODE, code as i32, 0);
            // Runtimes from before there were 128 ops read only this byte.
            out.push_slot(
                slot::operator_code::DEPRECATED_BUILTIN_CODE,
                (code as i32).min(127) as i8,
                0,
            );
        })
    }

    fn signature(&mut self, entry: &Entry, graph: &Graph, ids: &[i32]) -> Option<Table> {
        let out = &mut self.out;
        let key = out.create_string(entry.key.as_ref()?);
        let [inputs, outputs] = [
            (&entry.inputs, &graph.inputs[..]),
            (&entry.outputs, graph.outputs()),
        ]
        .map(|(names, values)| {
            let port = |(name, value): (&String, &Value)| {
                let name = out.create_string(name);
                table(out, |out| {
                    out.push_slot_always(slot::tensor_map::NAME, name);
                    out.push_slot(slot::tensor_map::TENSOR_INDEX, ids[value.index()], 0);
                })
            };
            let ports: Vec<_> = names.iter().zip(values).map(port).collect();
            out.create_vector(&ports)
        });
        Some(table(out, |out| {
            out.push_slot_always(slot::signature_def::INPUTS, inputs);
            out.push_slot_always(slot::signature_def::OUTPUTS, outputs);
            out.push_slot_always(slot::signature_def::SIGNATURE_KEY, key);
            out.push_slot(slot::signature_def::SUBGRAPH_INDEX, entry.graph as u32, 0);
        }))
    }

    fn metadata(&mut self, name: &str, content: &[u8]) -> Table {
        let (buffer, name) = (
            self.flat_buffer(Tensor::vector(content.to_vec())),
            self.out.create_string(name),
        );
        table(&mut self.out, |out| {
            out.push_slot_always(slot::metadata::NAME, name);
            out.push_slot_always(slot::metadata::BUFFER, buffer);
        })
    }

    /// The tables hold placeholders, which [`lay_out`] patches.
    fn buffer_tables(&mut self, is_large: bool) -> (Vec<Table>, Vec<Place>) {
        let (mut tables, mut places) = (vec![table(&mut self.out, |_| {})], Vec::new());
        for tensor in &self.buffers {
            tables.push(table(&mut self.out, |out| {
                if is_large && file_len(tensor) >= STREAMED_BYTES {
                    out.push_slot_always(slot::buffer::SIZE, file_len(tensor) as u64);
                    out.push_slot_always(slot::buffer::OFFSET, 0u64);
                    places.push(Place::Absolute(out.unfinished_data().len()));
                } else {
                    out.push_slot_always(slot::buffer::DATA, 0u32);
                    places.push(Place::Relative(out.unfinished_data().len()));
                }
            }));
        }
        (tables, places)
    }
}

/// Gives each buffer its position after the flatbuffer, and points its table there.
fn lay_out(mut head: Vec<u8>, mut buffers: Vec<(Tensor, Place)>) -> Result<Image> {
    buffers.sort_by_key(|(tensor, _)| file_len(tensor) >= STREAMED_BYTES);
    let flatbuffer_len = head.len();
    let copied = buffers
        .iter()
        .map(|(tensor, _)| file_len(tensor))
        .take_while(|&len| len < STREAMED_BYTES);
    head.reserve(copied.map(|len| len + 20).sum());
    let (mut end, mut blobs) = (flatbuffer_len as u64, Vec::new());
    for (tensor, place) in buffers {
        let is_streamed = file_len(&tensor) >= STREAMED_BYTES;
        let offset = (end + 4).next_multiple_of(if is_streamed { 64 } else { 16 });
        end = offset + file_len(&tensor) as u64;
        let length = file_len(&tensor) as u32;
        match place {
            Place::Absolute(from_end) => {
                LittleEndian::write_u64(&mut head[flatbuffer_len - from_end..], offset)
            }
            Place::Relative(from_end) => {
                ensure!(
                    end < 1 << 31,
                    error!(
                        Unsupported,
                        "the graph and its small constants exceed 2 GiB"
                    )
                );
                let field = flatbuffer_len - from_end;
                LittleEndian::write_u32(&mut head[field..], (offset - 4) as u32 - field as u32);
            }
        }
        if is_streamed {
            blobs.extend([
                Blob {
                    offset: offset - 4,
                    tensor: Tensor::scalar(length),
                },
                Blob { offset, tensor },
            ]);
        } else {
            head.resize(offset as usize - 4, 0);
            head.extend(length.to_le_bytes());
            head.extend(file_bytes(&tensor, 0, file_len(&tensor), &mut Vec::new()));
        }
    }
    Ok(Image {
        head,
        blobs,
        len: end + TAIL_BYTES,
    })
}

//! Reads any `.tflite` file as it is: every op is pinned to its version, and every type is the declared one.

mod tensors;

use super::archive;
use super::table::{File, Table};
use crate::error::unsupported;
use crate::ir::{
    Attr, Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, Entry, Fact, Graph, INTERMEDIATES, Module, OpId,
    Origin, PINNED_VERSION, Value,
};
use crate::schema::keys::{IN_DATA_TYPE, NEW_SHAPE, OUT_DATA_TYPE, OUT_TYPE};
use crate::schema::{Code, Field, Scalar, slot};
use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

pub fn is_tflite(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"TFL3")
}

/// Whether the file's description says that tf2lite wrote it.
pub fn is_own_file(bytes: &Bytes) -> bool {
    let file = File::new(bytes.clone());
    let description = file
        .root()
        .and_then(|model| model.text(slot::model::DESCRIPTION));
    description.is_ok_and(|description| description == super::DESCRIPTION)
}

/// What a file holds.
pub struct Contents {
    pub module: Module,
    /// What the module holds in another form than the file.
    pub warnings: Vec<String>,
    /// What the module lacks, because it is newer than tf2lite. A file with any can be looked at, but not converted.
    pub unknown_options: Vec<String>,
}

pub fn read(bytes: Bytes) -> Result<Contents> {
    let file = File::new(bytes);
    let model = file.root()?;
    if !model.tables(slot::model::EXTERNAL_BUFFERS)?.is_empty() {
        unsupported!("its weights are in other files, which tf2lite cannot read");
    }
    let buffers: Vec<_> = model
        .tables(slot::model::BUFFERS)?
        .into_iter()
        .map(|buffer| buffer_data(&file, buffer))
        .collect::<Result<_>>()?;
    let opcodes = model
        .tables(slot::model::OPERATOR_CODES)?
        .into_iter()
        .map(opcode)
        .collect();
    let mut reader = Reader {
        file: &file,
        buffers: &buffers,
        opcodes,
        warnings: Vec::new(),
        unknown_options: Vec::new(),
    };
    let (mut module, mut values) = (
        Module {
            archive: archive::find(&file.bytes),
            ..Module::default()
        },
        Vec::new(),
    );
    for (index, subgraph) in model
        .tables(slot::model::SUBGRAPHS)?
        .into_iter()
        .enumerate()
    {
        let (graph, own) = reader
            .graph(subgraph)
            .with_context(|| format!("subgraph {index}"))?;
        module.graphs.push(graph);
        values.push(own);
    }
    ensure!(!module.graphs.is_empty(), "it has no subgraph");
    check_calls(&module)?;
    for signature in model.tables(slot::model::SIGNATURE_DEFS)? {
        module
            .entries
            .push(signed_entry(signature, &module, &values)?);
    }
    if module.entries.iter().all(|entry| entry.graph != 0) {
        module.entries.insert(
            0,
            entry(None, 0, &module.graphs[0], [Vec::new(), Vec::new()]),
        );
    }
    // The first subgraph is the one that apps without signatures call.
    module.entries.sort_by_key(|entry| entry.graph);
    for item in model.tables(slot::model::METADATA)? {
        module.metadata.push((
            item.text(slot::metadata::NAME)?,
            buffer(&buffers, item.scalar(slot::metadata::BUFFER, 0)?)?,
        ));
    }
    reader.warnings.dedup();
    Ok(Contents {
        module,
        warnings: reader.warnings,
        unknown_options: reader.unknown_options,
    })
}

fn buffer_data(file: &File, buffer: Table) -> Result<Bytes> {
    match buffer.scalar(slot::buffer::OFFSET, 0u64)? {
        0 | 1 => buffer.bytes(slot::buffer::DATA),
        offset => file.slice(
            offset as usize,
            buffer.scalar(slot::buffer::SIZE, 0u64)? as usize,
        ),
    }
}

/// The op, and the options that every use of it has.
fn opcode(table: Table) -> Result<(Code, Attrs)> {
    use slot::operator_code as field;
    let number = table
        .scalar(field::BUILTIN_CODE, 0i32)?
        .max(table.scalar(field::DEPRECATED_BUILTIN_CODE, 0i8)?.into());
    let Some(code) = Code::all()
        .nth(number as usize)
        .filter(|code| !code.is_internal())
    else {
        unsupported!("builtin number {number} is newer than tf2lite");
    };
    let attrs = Attrs::default().with(
        PINNED_VERSION,
        table.scalar(field::VERSION, 1i32)?.max(1).into(),
    );
    Ok((
        code,
        if code == Code::Custom {
            attrs.with(CUSTOM_CODE, table.text(field::CUSTOM_CODE)?)
        } else {
            attrs
        },
    ))
}

/// Every later stage follows calls, so they must lead to graphs of the right form, and never in a circle.
fn check_calls(module: &Module) -> Result<()> {
    let callees = |graph: usize| {
        module.graphs[graph].ops().flat_map(|op| {
            op.callees()
                .map(move |(option, callee)| (op, option, callee))
        })
    };
    let mut callers = vec![0; module.graphs.len()];
    for (op, option, callee) in (0..module.graphs.len()).flat_map(callees) {
        let graph = module
            .graphs
            .get(callee)
            .with_context(|| format!("{} runs a subgraph that does not exist", op.origin))?;
        let (own, counts) = (
            (op.inputs.len(), op.outputs.len()),
            (graph.inputs.len(), graph.outputs().len()),
        );
        let fits = match op.code {
            Code::If => own == (counts.0 + 1, counts.1),
            Code::While => {
                own == (counts.0, counts.0)
                    && counts.1 == if option.starts_with("cond") { 1 } else { own.0 }
            }
            _ => true,
        };
        ensure!(fits, "{} does not match subgraph {callee}", op.origin);
        callers[callee] += 1;
    }
    let mut ready: Vec<_> = (0..callers.len())
        .filter(|&graph| callers[graph] == 0)
        .collect();
    while let Some(graph) = ready.pop() {
        for (.., callee) in callees(graph) {
            callers[callee] -= 1;
            ready.extend((callers[callee] == 0).then_some(callee));
        }
    }
    ensure!(
        callers.iter().all(|&count| count == 0),
        "its subgraphs run each other in a circle"
    );
    Ok(())
}

fn signed_entry(signature: Table, module: &Module, values: &[Vec<Value>]) -> Result<Entry> {
    let (key, graph) = (
        signature.text(slot::signature_def::SIGNATURE_KEY)?,
        signature.scalar(slot::signature_def::SUBGRAPH_INDEX, 0u32)? as usize,
    );
    let missing = || format!("signature '{key}' names a subgraph or a tensor that does not exist");
    let own = values.get(graph).with_context(missing)?;
    let port = |port: Table| {
        Ok((
            *own.get(port.scalar(slot::tensor_map::TENSOR_INDEX, 0u32)? as usize)
                .with_context(missing)?,
            port.text(slot::tensor_map::NAME)?,
        ))
    };
    let ports = |slot| {
        signature
            .tables(slot)?
            .into_iter()
            .map(port)
            .collect::<Result<Vec<_>>>()
    };
    Ok(entry(
        Some(key.clone()),
        graph,
        &module.graphs[graph],
        [
            ports(slot::signature_def::INPUTS)?,
            ports(slot::signature_def::OUTPUTS)?,
        ],
    ))
}

/// A tensor that the signature does not name goes by its own name.
fn entry(
    key: Option<String>,
    index: usize,
    graph: &Graph,
    [mut inputs, mut outputs]: [Vec<(Value, String)>; 2],
) -> Entry {
    let names = |values: &[Value], named: &mut Vec<(Value, String)>| {
        let name = |&value: &Value| match named.iter().position(|port| port.0 == value) {
            Some(position) => named.remove(position).1,
            None => graph.value_name(value).unwrap_or("").into(),
        };
        values.iter().map(name).collect()
    };
    Entry {
        key,
        graph: index,
        inputs: names(&graph.inputs, &mut inputs),
        outputs: names(graph.outputs(), &mut outputs),
    }
}

struct Reader<'a> {
    file: &'a File,
    buffers: &'a [Bytes],
    /// An op that tf2lite does not know matters only where it is used.
    opcodes: Vec<Result<(Code, Attrs)>>,
    warnings: Vec<String>,
    unknown_options: Vec<String>,
}

/// A subgraph's tensors, and the value that each holds at the current op.
struct Tensors<'a> {
    tables: Vec<Table<'a>>,
    values: Vec<Value>,
    buffers: &'a [Bytes],
}

impl Tensors<'_> {
    fn table(&self, index: i64) -> Result<Table<'_>> {
        self.tables
            .get(index as usize)
            .copied()
            .with_context(|| format!("there is no tensor {index}"))
    }

    fn declared(&self, index: i64) -> Result<Fact> {
        tensors::ty(self.table(index)?)
            .map(Fact::from)
            .with_context(|| format!("tensor {index}"))
    }

    fn constant(&self, index: i64) -> Result<Tensor> {
        let table = self.table(index)?;
        let data = buffer(self.buffers, table.scalar(slot::tensor::BUFFER, 0)?)?;
        tensors::constant(table, self.declared(index)?.ty.dtype, data)
    }

    fn bind(&mut self, graph: &mut Graph, index: i64, value: Value) -> Result<Value> {
        let table = self.table(index)?;
        graph.set_value_name(value, table.text(slot::tensor::NAME)?.into());
        if let Some(quantization) =
            tensors::quantization(table, graph.ty(value), |other| self.constant(other))
                .with_context(|| format!("tensor {index}"))?
        {
            graph.set_quantization(value, quantization.into());
        }
        if table.scalar(slot::tensor::IS_VARIABLE, 0u8)? != 0 {
            graph.mark_state(value);
        }
        self.values[index as usize] = value;
        Ok(value)
    }
}

fn buffer(buffers: &[Bytes], index: u32) -> Result<Bytes> {
    if index == 0 {
        Ok(Bytes::new())
    } else {
        buffers
            .get(index as usize)
            .cloned()
            .with_context(|| format!("there is no buffer {index}"))
    }
}

impl Reader<'_> {
    fn graph(&mut self, subgraph: Table) -> Result<(Graph, Vec<Value>)> {
        let (mut graph, tables) = (
            Graph::new(subgraph.text(slot::sub_graph::NAME)?),
            subgraph.tables(slot::sub_graph::TENSORS)?,
        );
        let mut tensors = Tensors {
            values: vec![Value::ABSENT; tables.len()],
            tables,
            buffers: self.buffers,
        };
        for index in subgraph.ints(slot::sub_graph::INPUTS)? {
            let input = graph.add_input(tensors.declared(index)?.ty);
            tensors.bind(&mut graph, index, input)?;
        }
        for (index, operator) in subgraph
            .tables(slot::sub_graph::OPERATORS)?
            .into_iter()
            .enumerate()
        {
            self.operator(&mut graph, &mut tensors, operator)
                .with_context(|| format!("operator {index}"))?;
        }
        let outputs = subgraph
            .ints(slot::sub_graph::OUTPUTS)?
            .into_iter()
            .map(|index| self.value(&mut graph, &mut tensors, index));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        graph.set_outputs(&outputs);
        Ok((graph, tensors.values))
    }

    /// A tensor that is read. If nothing has written it, it is a constant or a kernel's state.
    fn value(&mut self, graph: &mut Graph, tensors: &mut Tensors, index: i64) -> Result<Value> {
        let table = tensors.table(index)?;
        if tensors.values[index as usize] != Value::ABSENT {
            return Ok(tensors.values[index as usize]);
        }
        let (declared, data) = (
            tensors.declared(index)?,
            buffer(self.buffers, table.scalar(slot::tensor::BUFFER, 0)?)?,
        );
        let fact = if !data.is_empty() || declared.ty.count() == Some(0) {
            self.warnings.extend(
                table
                    .has(slot::tensor::SPARSITY)?
                    .then(|| "sparse weights are read as dense ones".into()),
            );
            tensors::constant(table, declared.ty.dtype, data)
                .with_context(|| format!("tensor {index}"))?
                .into()
        } else if table.scalar(slot::tensor::IS_VARIABLE, 0u8)? != 0 {
            declared
        } else {
            bail!("tensor {index} is read before anything writes it");
        };
        let value = graph.add_value(fact);
        tensors.bind(graph, index, value)
    }

    fn operator(
        &mut self,
        graph: &mut Graph,
        tensors: &mut Tensors,
        operator: Table,
    ) -> Result<()> {
        let opcode = self
            .opcodes
            .get(operator.scalar(slot::operator::OPCODE_INDEX, 0u32)? as usize)
            .context("its op code does not exist")?;
        let (code, attrs) = opcode
            .as_ref()
            .map_err(|error| crate::error::error!(Unsupported, "{error}"))?
            .clone();
        let mut attrs = self.options(operator, code, attrs)?;
        let operand = |index| {
            if index == -1 {
                Ok(Value::ABSENT)
            } else {
                self.value(graph, tensors, index)
            }
        };
        let mut inputs = operator
            .ints(slot::operator::INPUTS)?
            .into_iter()
            .map(operand)
            .collect::<Result<Vec<_>>>()?;
        let (mut outputs, intermediates) = (
            operator.ints(slot::operator::OUTPUTS)?,
            operator.ints(slot::operator::INTERMEDIATES)?,
        );
        if !intermediates.is_empty() {
            attrs = attrs.with(INTERMEDIATES, intermediates.len() as i64);
            outputs.extend(intermediates);
        }
        let facts = outputs
            .iter()
            .map(|&index| tensors.declared(index))
            .collect::<Result<Vec<_>>>()?;

        // The IR spells out what a file may leave to the tensors' types or to an older form of the op.
        match (code, &inputs[..], &facts[..]) {
            (Code::Densify, &[dense], [_]) => {
                tensors.values[outputs[0] as usize] = dense;
                return Ok(());
            }
            (Code::Cast, &[from], [to]) => {
                attrs = attrs
                    .with(IN_DATA_TYPE, graph.dtype(from))
                    .with(OUT_DATA_TYPE, to.ty.dtype)
            }
            (Code::Bitcast | Code::Multinomial, _, [to]) | (Code::TopkV2, _, [_, to]) => {
                attrs = attrs.with(OUT_TYPE, to.ty.dtype)
            }
            (Code::Reshape, [_], _) => {
                let sizes = attrs
                    .get(NEW_SHAPE)
                    .into_iter()
                    .map(|size| size as i32)
                    .collect::<Vec<_>>();
                inputs.push(graph.add_value(
                    Tensor::vector(if sizes == [0] { Vec::new() } else { sizes }).into(),
                ));
            }
            _ => {}
        }
        let name = outputs
            .first()
            .map(|&index| tensors.table(index)?.text(slot::tensor::NAME))
            .transpose()?
            .unwrap_or_default();
        let origin = Origin::default().child(
            name.split(';').next().unwrap_or("").into(),
            code.name().into(),
        );
        if has_unknown_option(operator, code, &attrs)? {
            self.unknown_options.push(format!(
                "{code} '{}' has an option that is newer than tf2lite",
                origin.path()
            ));
        }
        let id = graph.insert(OpId::RETURN, code, &inputs, attrs, facts, origin);
        outputs
            .into_iter()
            .zip(graph.op(id).outputs.clone())
            .try_for_each(|(index, value)| tensors.bind(graph, index, value).map(drop))
    }

    /// Options that have their default are left out, so that equal ops have equal options whoever wrote them.
    fn options(&self, operator: Table, code: Code, mut attrs: Attrs) -> Result<Attrs> {
        use slot::operator::*;
        if code == Code::Custom {
            let (offset, size) = (
                operator.scalar(LARGE_CUSTOM_OPTIONS_OFFSET, 0u64)?,
                operator.scalar(LARGE_CUSTOM_OPTIONS_SIZE, 0u64)?,
            );
            let options = if offset > 1 {
                self.file.slice(offset as usize, size as usize)?
            } else {
                operator.bytes(CUSTOM_OPTIONS)?
            };
            return Ok(attrs.with(self::CUSTOM_OPTIONS, options));
        }
        let Some(descriptor) = code.options() else {
            return Ok(attrs);
        };
        let slot = if descriptor.second_union {
            BUILTIN_OPTIONS_2
        } else {
            BUILTIN_OPTIONS
        };
        let table = if operator.scalar(slot - 2, 0u8)? == descriptor.id {
            operator.table(slot)?
        } else {
            None
        };
        for field in descriptor.fields {
            // Without its table a kernel sees zeros, not the schema's defaults.
            let attr = table.map_or(Ok((field.default != 0).then_some(Attr::Int(0))), |table| {
                option(table, field)
            })?;
            let names_graph = field
                .name
                .ends_with("subgraph_index")
                .then_some(Attr::Int(0));
            attr.or(names_graph)
                .into_iter()
                .for_each(|attr| attrs.insert(field.name, attr));
        }
        Ok(attrs)
    }
}

fn option(table: Table, field: &Field) -> Result<Option<Attr>> {
    let attr = match (field.scalar, field.is_vector) {
        _ if !table.has(field.slot)? => return Ok(None),
        (Scalar::String, _) | (Scalar::Ubyte, true) => Attr::Bytes(table.bytes(field.slot)?),
        (Scalar::Float, true) => Attr::Floats(table.vector(field.slot)?),
        (Scalar::Long, true) => Attr::Ints(table.vector(field.slot)?),
        (Scalar::Int | Scalar::Uint, true) => Attr::Ints(table.ints(field.slot)?),
        (_, true) => Attr::Ints(
            table
                .vector::<i8>(field.slot)?
                .into_iter()
                .map(i64::from)
                .collect(),
        ),
        (Scalar::Float, false) => Attr::Float(table.scalar(field.slot, 0.0)?),
        (Scalar::Long, false) => Attr::Int(table.scalar(field.slot, 0)?),
        (Scalar::Int | Scalar::Uint, false) => Attr::Int(table.scalar(field.slot, 0i32)?.into()),
        (_, false) => Attr::Int(table.scalar(field.slot, 0i8)?.into()),
    };
    let is_default = [
        Attr::Int(field.default),
        Attr::Float(0.0),
        Attr::Ints(Vec::new()),
    ]
    .contains(&attr);
    Ok((!is_default).then_some(attr))
}

/// Whether the file says something of an op that `attrs` leave out, or hold with no known meaning.
fn has_unknown_option(operator: Table, code: Code, attrs: &Attrs) -> Result<bool> {
    use slot::operator::*;
    if operator.has_any_after(DEBUG_METADATA_INDEX)? {
        return Ok(true);
    }
    for (slot, second_union) in [(BUILTIN_OPTIONS, false), (BUILTIN_OPTIONS_2, true)] {
        let Some(table) = operator.table(slot)? else {
            continue;
        };
        let id = operator.scalar(slot - 2, 0u8)?;
        // A table that the schema leaves out had no fields when it was written.
        let mut known = Code::all().filter_map(Code::options);
        let descriptor = known.find(|own| own.id == id && own.second_union == second_union);
        let last_known = descriptor.and_then(|own| own.fields.last());
        if table.has_any_after(last_known.map_or(Table::BEFORE_FIRST_SLOT, |field| field.slot))? {
            return Ok(true);
        }
    }

    let has_unknown_value = |field: &Field| match attrs.by_name(field.name) {
        Some(Attr::Int(number)) if !field.value_names.is_empty() => {
            field.value_names.get(*number as usize).is_none()
        }
        _ => false,
    };
    Ok(code.fields().iter().any(has_unknown_value))
}

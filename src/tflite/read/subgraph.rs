//! Reads a subgraph. A file's ops write tensors, perhaps more than once; each write becomes a value of the graph.

use super::{Contents, Shared, options, tensors};
use crate::diagnostic::diagnostic;
use crate::error::error;
use crate::ir::{
    Attrs, CUSTOM_CODE, ETHOS_U, Fact, Graph, INTERMEDIATES, OpId, Origin, Type, Value,
};
use crate::schema::keys::{IN_DATA_TYPE, NEW_SHAPE, OUT_DATA_TYPE, OUT_TYPE};
use crate::schema::{Code, slot};
use crate::tensor::{DType, Tensor};
use crate::tflite::table::Table;
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use rustc_hash::FxHashSet;

/// The index of an operand that is left out.
const NO_TENSOR: i64 = -1;

/// Adds the graph to `contents`. Returns the value that each tensor holds at its end.
pub(super) fn read(
    subgraph: Table,
    shared: &Shared,
    contents: &mut Contents,
) -> Result<Vec<Value>> {
    let graph = Graph::new(subgraph.text(slot::sub_graph::NAME)?);
    let tables = subgraph.tables(slot::sub_graph::TENSORS)?;
    let mut reader = Reader {
        shared,
        contents,
        graph,
        values: vec![Value::ABSENT; tables.len()],
        tables,
        sparse_weights: FxHashSet::default(),
    };

    for index in subgraph.ints(slot::sub_graph::INPUTS)? {
        // The official converter lists an input that a branch does not read as no tensor.
        if index == NO_TENSOR {
            reader.graph.add_input(Type::unranked(DType::F32));
            continue;
        }
        let input = reader.graph.add_input(reader.declared(index)?.ty);
        reader.bind(index, input)?;
    }
    for (index, operator) in subgraph
        .tables(slot::sub_graph::OPERATORS)?
        .into_iter()
        .enumerate()
    {
        reader
            .operator(operator)
            .with_context(|| format!("operator {index}"))?;
    }
    let outputs = subgraph.ints(slot::sub_graph::OUTPUTS)?;
    let outputs = outputs
        .into_iter()
        .map(|index| reader.value(index))
        .collect::<Result<Vec<_>>>()?;
    reader.graph.set_outputs(&outputs);

    reader.contents.module.graphs.push(reader.graph);
    Ok(reader.values)
}

struct Reader<'a> {
    shared: &'a Shared<'a>,
    contents: &'a mut Contents,
    graph: Graph,
    /// The subgraph's tensors.
    tables: Vec<Table<'a>>,
    /// What each of them holds at the current op.
    values: Vec<Value>,
    sparse_weights: FxHashSet<Value>,
}

impl<'a> Reader<'a> {
    fn table(&self, index: i64) -> Result<Table<'a>> {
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

    fn data(&self, tensor: Table) -> Result<Bytes> {
        self.shared.buffer(tensor.scalar(slot::tensor::BUFFER, 0)?)
    }

    fn constant(&self, index: i64) -> Result<Tensor> {
        let table = self.table(index)?;
        tensors::constant(table, self.declared(index)?.ty.dtype, self.data(table)?)
    }

    /// Makes `value` what the tensor holds from now on, and gives it the tensor's name and quantization.
    fn bind(&mut self, index: i64, value: Value) -> Result<()> {
        let table = self.table(index)?;
        self.graph
            .set_value_name(value, table.text(slot::tensor::NAME)?.into());
        let quantization =
            tensors::quantization(table, self.graph.ty(value), |other| self.constant(other));
        if let Some(quantization) = quantization.with_context(|| format!("tensor {index}"))? {
            self.graph.set_quantization(value, quantization.into());
        }
        if is_state(table)? {
            self.graph.mark_state(value);
        }
        self.values[index as usize] = value;
        Ok(())
    }

    /// A tensor that is read.
    fn value(&mut self, index: i64) -> Result<Value> {
        self.table(index)?;
        if self.values[index as usize] == Value::ABSENT {
            let fact = self.unwritten(index)?;
            let value = self.graph.add_value(fact);
            self.bind(index, value)?;
        }
        Ok(self.values[index as usize])
    }

    /// A tensor that nothing has written is a constant or a kernel's state.
    fn unwritten(&mut self, index: i64) -> Result<Fact> {
        let table = self.table(index)?;
        let declared = self.declared(index)?;
        let data = self.data(table)?;
        if !data.is_empty() || declared.ty.count() == Some(0) {
            if table.has(slot::tensor::SPARSITY)? {
                self.contents.warnings.push(diagnostic!(
                    NotKept,
                    "sparse weights are read as dense ones"
                ));
            }
            let tensor = tensors::constant(table, declared.ty.dtype, data)
                .with_context(|| format!("tensor {index}"))?;
            return Ok(tensor.into());
        }
        if !is_state(table)? {
            bail!("tensor {index} is read before anything writes it");
        }
        Ok(declared)
    }

    fn operator(&mut self, operator: Table) -> Result<()> {
        let (code, attrs) = self.opcode(operator)?;
        let mut attrs = options::read(self.shared.file, operator, code, attrs)?;
        if attrs.get(CUSTOM_CODE) == ETHOS_U {
            self.bind_workspaces(operator)?;
        }
        let mut inputs = self.operands(operator)?;

        let mut outputs = operator.ints(slot::operator::OUTPUTS)?;
        let intermediates = operator.ints(slot::operator::INTERMEDIATES)?;
        if !intermediates.is_empty() {
            attrs = attrs.with(INTERMEDIATES, intermediates.len() as i64);
            outputs.extend(intermediates);
        }
        let results = outputs
            .iter()
            .map(|&index| self.declared(index))
            .collect::<Result<Vec<_>>>()?;

        if let Some(weights) = self.sparse_weights_passed_on(code, &inputs, &results) {
            self.sparse_weights.insert(weights);
            self.values[outputs[0] as usize] = weights;
            return Ok(());
        }
        let attrs = self.spell_out(code, &mut inputs, attrs, &results);
        let origin = self.origin(code, &outputs)?;
        if options::has_unknown(operator, code, &attrs)? {
            let name = origin.path();
            let problem = diagnostic!(
                NotKept,
                "{code} '{name}' has an option that is newer than tf2lite"
            );
            self.contents.unread.push(problem.about(name));
        }

        let id = self
            .graph
            .insert(OpId::RETURN, code, &inputs, attrs, results, origin);
        for (index, value) in outputs.into_iter().zip(self.graph.op(id).outputs.clone()) {
            self.bind(index, value)?;
        }
        Ok(())
    }

    /// Sparse weights are dense once they are read, so the ops that only hand them to their layer are left out.
    fn sparse_weights_passed_on(
        &self,
        code: Code,
        inputs: &[Value],
        results: &[Fact],
    ) -> Option<Value> {
        match (code, inputs, results) {
            (Code::Densify, &[weights], [_]) => Some(weights),
            (Code::Reshape, &[weights, _], [result]) if self.sparse_weights.contains(&weights) => {
                (self.graph.ty(weights).dims == result.ty.dims).then_some(weights)
            }
            _ => None,
        }
    }

    fn opcode(&self, operator: Table) -> Result<(Code, Attrs)> {
        let index = operator.scalar(slot::operator::OPCODE_INDEX, 0u32)? as usize;
        match self
            .shared
            .opcodes
            .get(index)
            .context("its op code does not exist")?
        {
            Ok(opcode) => Ok(opcode.clone()),
            Err(error) => Err(error!(Unsupported, "{error}")),
        }
    }

    /// The NPU works in operands that nothing has written. They are held as state, with their places in the arena.
    fn bind_workspaces(&mut self, operator: Table) -> Result<()> {
        for index in operator
            .ints(slot::operator::INPUTS)?
            .into_iter()
            .filter(|&index| index != NO_TENSOR)
        {
            if self.data(self.table(index)?)?.is_empty()
                && self.values[index as usize] == Value::ABSENT
            {
                let value = self.graph.add_value(self.declared(index)?);
                self.graph.mark_state(value);
                self.bind(index, value)?;
            }
        }
        Ok(())
    }

    fn operands(&mut self, operator: Table) -> Result<Vec<Value>> {
        let operand = |index| {
            if index == NO_TENSOR {
                Ok(Value::ABSENT)
            } else {
                self.value(index)
            }
        };
        operator
            .ints(slot::operator::INPUTS)?
            .into_iter()
            .map(operand)
            .collect()
    }

    /// The IR spells out what a file may leave to the tensors' types or to an older form of the op.
    fn spell_out(
        &mut self,
        code: Code,
        inputs: &mut Vec<Value>,
        attrs: Attrs,
        results: &[Fact],
    ) -> Attrs {
        match (code, &inputs[..], results) {
            (Code::Cast, &[from], [to]) => attrs
                .with(IN_DATA_TYPE, self.graph.dtype(from))
                .with(OUT_DATA_TYPE, to.ty.dtype),
            (Code::Bitcast | Code::Multinomial, _, [to]) | (Code::TopkV2, _, [_, to]) => {
                attrs.with(OUT_TYPE, to.ty.dtype)
            }
            (Code::Reshape, [_], _) => {
                let mut sizes: Vec<_> = attrs
                    .get(NEW_SHAPE)
                    .into_iter()
                    .map(|size| size as i32)
                    .collect();
                // That is how old converters wrote the shape of a scalar.
                if sizes == [0] {
                    sizes.clear();
                }
                inputs.push(self.graph.add_value(Tensor::vector(sizes).into()));
                attrs
            }
            _ => attrs,
        }
    }

    /// An op goes by its first result's name. The official converter joins those of fused nodes with semicolons.
    fn origin(&self, code: Code, outputs: &[i64]) -> Result<Origin> {
        let names = match outputs.first() {
            Some(&index) => self.table(index)?.text(slot::tensor::NAME)?,
            None => String::new(),
        };
        let first = names.split(';').next().unwrap_or("");
        Ok(Origin::default().child(first.into(), code.name().into()))
    }
}

fn is_state(tensor: Table) -> Result<bool> {
    Ok(tensor.scalar(slot::tensor::IS_VARIABLE, 0u8)? != 0)
}

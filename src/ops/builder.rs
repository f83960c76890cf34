//! Emits ops into a graph, inferring their types and folding what is known.

use super::{Site, fold, row};
use crate::budget;
use crate::error::unsupported;
use crate::ir::{Attr, Attrs, Dim, Fact, Graph, OpId, Origin, Type, Value};
use crate::schema::{Code, Scalar};
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, ensure};
use std::ops::{Deref, DerefMut};

/// Dereferences to its graph.
pub struct Builder<'g> {
    graph: &'g mut Graph,
    /// New ops run just before this one.
    before: OpId,
    /// The index that the first op created after this builder gets.
    pub(super) first_new_op: usize,
    pub origin: Origin,
}

impl<'g> Builder<'g> {
    /// Appends to the graph.
    pub fn new(graph: &'g mut Graph, origin: Origin) -> Self {
        Builder {
            first_new_op: graph.op_capacity(),
            graph,
            before: OpId::RETURN,
            origin,
        }
    }

    /// Emits what is to replace `op`.
    pub fn before(graph: &'g mut Graph, op: OpId) -> Self {
        Builder {
            origin: graph.op(op).origin.clone(),
            first_new_op: graph.op_capacity(),
            graph,
            before: op,
        }
    }

    pub fn emit(&mut self, code: Code, inputs: &[Value], attrs: Attrs) -> Result<Value> {
        Ok(self.emit_several(code, inputs, attrs)?[0])
    }

    /// Emits an op and infers its results. One that is known before the model runs is given as a constant.
    pub fn emit_several(
        &mut self,
        code: Code,
        inputs: &[Value],
        attrs: Attrs,
    ) -> Result<Vec<Value>> {
        budget::check()?;
        check_ranges(code, &attrs)?;
        let facts = self.result_facts(code, inputs, &attrs)?;
        let mut facts = facts.with_context(|| format!("{code} needs declared types"))?;
        if !facts.is_empty() && facts.iter().all(|fact| fact.constant.is_some()) {
            self.graph.has_widened_weights |=
                code == Code::Cast && widens_weights(self.fact(inputs[0]), facts[0].ty.dtype);
            return Ok(facts.into_iter().map(|fact| self.add_value(fact)).collect());
        }

        // A value is either a constant or an op's result, so a known result of an op that stays is a new value.
        let constants: Vec<_> = facts.iter_mut().map(|fact| fact.constant.take()).collect();
        let mut results = self.place(code, inputs, attrs, facts);
        for (result, constant) in results.iter_mut().zip(constants) {
            if let Some(constant) = constant {
                *result = self.constant(constant);
            }
        }
        Ok(results)
    }

    /// Emits an op as it is, with the given result types and no folding.
    pub fn emit_declared(
        &mut self,
        code: Code,
        inputs: &[Value],
        attrs: Attrs,
        types: Vec<Type>,
    ) -> Result<Vec<Value>> {
        budget::check()?;
        check_ranges(code, &attrs)?;
        fold::check_lengths(&types)?;
        let site = Site::new(self, inputs, &attrs);
        // A quantized op mixes dtypes. The verifier checks it as the op on real numbers that it stands for.
        if site.types().any(Type::is_quantized) {
            row(code)?.check_arity(&site)?;
        } else {
            row(code)?.check_operands(&site)?;
        }
        Ok(self.place(
            code,
            inputs,
            attrs,
            types.into_iter().map(Fact::from).collect(),
        ))
    }

    /// What is known of the results of such an op, or `None` if its types are declared.
    pub fn result_facts(
        &self,
        code: Code,
        inputs: &[Value],
        attrs: &Attrs,
    ) -> Result<Option<Vec<Fact>>> {
        fold::inferred_facts(row(code)?, &Site::new(self, inputs, attrs))
    }

    fn place(
        &mut self,
        code: Code,
        inputs: &[Value],
        attrs: Attrs,
        facts: Vec<Fact>,
    ) -> Vec<Value> {
        let id = self
            .graph
            .insert(self.before, code, inputs, attrs, facts, self.origin.clone());
        self.op(id).outputs.to_vec()
    }

    pub fn constant(&mut self, tensor: Tensor) -> Value {
        self.add_value(tensor.into())
    }

    pub fn scalar(&mut self, dtype: DType, value: f64) -> Value {
        self.constant(Tensor::scalar(value).cast(dtype))
    }

    pub fn scalar_like(&mut self, like: Value, value: f64) -> Value {
        self.scalar(self.dtype(like), value)
    }

    /// An index tensor: int32, or int64 if a value needs it, which `conform` then refuses wherever it would be cut.
    pub fn indices(&mut self, shape: &[usize], values: &[i64]) -> Value {
        let fits = values.iter().all(|&value| i32::try_from(value).is_ok());
        self.constant(Tensor::from_vec(shape, values.to_vec()).cast(if fits {
            DType::I32
        } else {
            DType::I64
        }))
    }

    /// An index tensor as large as some extent of the model, which may be huge. `index_at` gives each element by its number.
    pub fn listed_indices(
        &mut self,
        shape: &[i64],
        index_at: impl Fn(i64) -> i64,
    ) -> Result<Value> {
        let shape: Vec<_> = shape.iter().map(|&size| size as usize).collect();
        let len = checked_len(&shape)?;
        budget::admit_constants(len as u64 * size_of::<i64>() as u64, 0)?;
        let values: Vec<_> = (0..len as i64).map(index_at).collect();
        Ok(self.indices(&shape, &values))
    }

    pub fn ints(&mut self, values: &[i64]) -> Value {
        self.indices(&[values.len()], values)
    }

    pub fn int(&mut self, value: i64) -> Value {
        self.indices(&[], &[value])
    }

    /// The dims of a value whose rank has to be known.
    pub fn dims(&self, value: Value) -> Result<Vec<Dim>> {
        match &self.ty(value).dims {
            Some(dims) => Ok(dims.to_vec()),
            None => unsupported!(
                "the rank of an operand is unknown\ngive the model's inputs a shape with --shape"
            ),
        }
    }

    pub fn rank(&self, value: Value) -> Result<usize> {
        Ok(self.dims(value)?.len())
    }

    /// An extent that has to be known; `what` names it in the refusal.
    pub fn known(&self, dim: Dim, what: &str) -> Result<i64> {
        match dim.value() {
            Some(size) => Ok(size),
            None => {
                unsupported!(
                    "{what} must be known at conversion\ngive the model's inputs fixed sizes with --shape"
                )
            }
        }
    }

    /// The values of an integer operand that has to be constant; `what` names it in the refusal.
    pub fn known_ints(&self, value: Value, what: &str) -> Result<Vec<i64>> {
        match self.fact(value).ints() {
            Some(values) => Ok(values),
            None => unsupported!(
                "{what} must be constant\nif it follows from an input's shape, fix that with --shape"
            ),
        }
    }

    pub fn known_int(&self, value: Value, what: &str) -> Result<i64> {
        let values = self.known_ints(value, what)?;
        ensure!(
            values.len() == 1,
            "{what} must be one number, not {values:?}"
        );
        Ok(values[0])
    }

    /// `value` with what `ty` adds to its type. The promise holds for the result only: other users may run where it fails.
    pub fn assume_type(&mut self, value: Value, ty: &Type) -> Result<Value> {
        let merged = self
            .ty(value)
            .merge(ty)
            .with_context(|| format!("{} is not {ty}", self.ty(value)))?;
        if merged == *self.ty(value) {
            return Ok(value);
        }
        let shape = self.shape(value)?;
        Ok(self.emit_declared(
            Code::Reshape,
            &[value, shape],
            Attrs::default(),
            vec![merged],
        )?[0])
    }

    /// An extent as an int32 scalar, if it is known or some tensor of the graph has it. For a builder that appends.
    pub fn find_extent(&mut self, dim: Dim) -> Result<Option<Value>> {
        if let Some(size) = dim.value() {
            return Ok(Some(self.int(size)));
        }
        let holder = |&value: &Value| {
            Some((
                value,
                self.ty(value)
                    .dims
                    .as_ref()?
                    .iter()
                    .position(|own| *own == dim)?,
            ))
        };
        let found = self
            .inputs
            .iter()
            .chain(self.ops().flat_map(|op| &op.outputs))
            .find_map(holder);
        found
            .map(|(value, axis)| self.dim(value, axis as i64))
            .transpose()
    }

    /// The value of a constant whose elements are all equal.
    pub fn uniform_value(&self, value: Value) -> Option<f64> {
        self.as_constant(value)?.uniform_value()
    }
}

impl Deref for Builder<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl DerefMut for Builder<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        self.graph
    }
}

/// TensorFlow's attributes have 64 bits, and most of TFLite's options 32.
fn check_ranges(code: Code, attrs: &Attrs) -> Result<()> {
    for field in code
        .fields()
        .iter()
        .filter(|field| field.scalar == Scalar::Int)
    {
        let values = match attrs.by_name(field.name) {
            Some(Attr::Int(value)) => std::slice::from_ref(value),
            Some(Attr::Ints(values)) => values,
            _ => continue,
        };
        if let Some(value) = values.iter().find(|&&value| i32::try_from(value).is_err()) {
            anyhow::bail!(
                "{} is {value}, which does not fit the 32 bits that TFLite has for it",
                field.name
            );
        }
    }
    Ok(())
}

fn widens_weights(source: &Fact, dtype: DType) -> bool {
    const LEAST_ELEMENTS: usize = 1024;
    let is_narrow = matches!(source.ty.dtype, DType::I8 | DType::U8 | DType::F16)
        && dtype.size() > source.ty.dtype.size();
    is_narrow
        && source.constant.as_ref().is_some_and(|tensor| {
            tensor.len() >= LEAST_ELEMENTS && tensor.splat_element().is_none()
        })
}

//! Builds a graph from another, op by op or in pieces.

use crate::ir::{Attrs, Dim, Fact, Graph, Op, OpId, Type, Value, attrs};
use crate::schema::Code;
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Micro's CONCATENATION takes no more.
pub const MOST_JOINED: usize = 10;

pub struct Copier<'g> {
    pub old: &'g Graph,
    pub new: Graph,
    values: FxHashMap<Value, Value>,
    /// Micro keeps a record of every tensor, so equal settings share one.
    settings: FxHashMap<Tensor, Value>,
}

impl<'g> Copier<'g> {
    pub fn new(old: &'g Graph) -> Copier<'g> {
        let values = FxHashMap::from_iter([(Value::ABSENT, Value::ABSENT)]);
        let mut copier = Copier {
            old,
            new: Graph::new(old.name.clone()),
            values,
            settings: FxHashMap::default(),
        };
        for &input in &old.inputs {
            let copy = copier.new.add_input(old.ty(input).clone());
            copier.bind(input, copy);
        }
        copier
    }

    pub fn finish(mut self) -> Graph {
        let outputs: Vec<_> = self
            .old
            .outputs()
            .iter()
            .map(|&output| self.value(output))
            .collect();
        self.new.set_outputs(&outputs);
        self.new
    }

    /// Makes `new` stand for `old`.
    pub fn bind(&mut self, old: Value, new: Value) {
        self.values.insert(old, new);
        if let Some(name) = self.old.value_name(old) {
            self.new.set_value_name(new, name.into());
        }
    }

    /// A constant or a state is copied when it is first read.
    pub fn value(&mut self, old: Value) -> Value {
        if let Some(&known) = self.values.get(&old) {
            return known;
        }
        let new = self.new.add_value(self.old.fact(old).clone());
        if self.old.is_state(old) {
            self.new.mark_state(new);
        }
        if let Some(block_len) = self.old.sparse_block_len(old) {
            self.new.mark_sparse(new, block_len);
        }
        self.bind(old, new);
        new
    }

    pub fn operands(&mut self, op: &Op) -> Vec<Value> {
        op.inputs.iter().map(|&input| self.value(input)).collect()
    }

    pub fn copy(&mut self, op: &Op) {
        let inputs = self.operands(op);
        let results = op
            .outputs
            .iter()
            .map(|&output| self.old.fact(output).clone())
            .collect();
        let id = self.new.insert(
            OpId::RETURN,
            op.code,
            &inputs,
            op.attrs.clone(),
            results,
            op.origin.clone(),
        );
        for (&old, new) in op.outputs.iter().zip(self.new.op(id).outputs.clone()) {
            self.bind(old, new);
        }
    }

    /// Adds an op on behalf of `op`.
    pub fn emit(
        &mut self,
        op: &Op,
        code: Code,
        inputs: &[Value],
        attrs: Attrs,
        result: Type,
    ) -> Value {
        let id = self.new.insert(
            OpId::RETURN,
            code,
            inputs,
            attrs,
            vec![Fact::from(result)],
            op.origin.clone(),
        );
        self.new.op(id).output()
    }

    pub fn setting(&mut self, shape: &[usize], numbers: impl IntoIterator<Item = i64>) -> Value {
        let tensor = Tensor::from_vec(
            shape,
            numbers.into_iter().map(|number| number as i32).collect(),
        );
        *self
            .settings
            .entry(tensor)
            .or_insert_with_key(|tensor| self.new.add_value(tensor.clone().into()))
    }

    /// The shape of `ty`, as an operand.
    pub fn shape_setting(&mut self, ty: &Type) -> Value {
        let sizes = ty.sizes().unwrap_or_default();
        self.setting(&[sizes.len()], sizes)
    }

    /// A range of one axis of `x`, which is a value of the new graph.
    pub fn slice(&mut self, op: &Op, x: Value, axis: usize, range: Range<i64>) -> Value {
        let ty = with_extent(self.new.ty(x), axis, range.end - range.start);
        if ty == *self.new.ty(x) {
            return x;
        }
        let rank = ty.rank().unwrap_or(0);
        let begin = self.setting(
            &[rank],
            (0..rank).map(|own| if own == axis { range.start } else { 0 }),
        );
        let size = self.shape_setting(&ty);
        self.emit(op, Code::Slice, &[x, begin, size], attrs![], ty)
    }

    /// Makes the result of `op` from its parts.
    pub fn join(&mut self, op: &Op, mut parts: Vec<Value>, axis: usize) {
        while parts.len() > 1 {
            let per_join = parts.len().div_ceil(parts.len().div_ceil(MOST_JOINED));
            parts = parts
                .chunks(per_join)
                .map(|some| self.concatenate(op, some, axis))
                .collect();
        }
        self.bind(op.output(), parts[0]);
    }

    fn concatenate(&mut self, op: &Op, parts: &[Value], axis: usize) -> Value {
        if let [only] = *parts {
            return only;
        }
        let extent = parts
            .iter()
            .filter_map(|&part| Some(self.new.ty(part).sizes()?[axis]))
            .sum();
        let ty = with_extent(self.new.ty(parts[0]), axis, extent);
        self.emit(
            op,
            Code::Concatenation,
            parts,
            attrs![AXIS = axis as i64],
            ty,
        )
    }
}

pub fn with_extent(ty: &Type, axis: usize, extent: i64) -> Type {
    let mut ty = ty.clone();
    if let Some(dims) = &mut ty.dims {
        dims[axis] = Dim::known(extent);
    }
    ty
}

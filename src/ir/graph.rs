//! One subgraph: an ordered list of ops over an arena of values, with use lists kept current.
//!
//! Ops and values are never renumbered or freed, so their ids stay valid through rewrites. The order of execution is a circular,
//! doubly linked list through [`OpId::RETURN`]. Each value lists its uses, and each operand knows its place in that list,
//! so inserting an op, erasing one or changing an operand does not depend on the graph's size. Ops lie in place, so a
//! rewrite that holds one while it changes the graph takes a copy.

use super::kinds::Kinds;
use super::{Attrs, Fact, Origin, Type};
use crate::budget::GraphCharge;
use crate::schema::Code;
use crate::tensor::{DType, Quantization, Tensor};
use smallvec::SmallVec;
use std::hint::black_box;
use std::num::NonZeroU8;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);

impl Value {
    /// An optional operand that is left out.
    pub const ABSENT: Value = Value(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Ids grow in the order of creation, which need not be the order of execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(u32);

impl OpId {
    /// The op whose operands are the graph's results. It closes the circular list of ops.
    pub const RETURN: OpId = OpId(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The custom op that ends an SSD detector.
pub const DETECTION: &str = "TFLite_Detection_PostProcess";

/// A part of the name of a tensor whose channels the quantizer has scaled or shifted, so that no other model has its like.
pub const RESCALED: &str = "/rescaled:";

/// Stored in place, since following a pointer costs a large graph a cache miss per op and pass.
pub type Values = SmallVec<[Value; 4]>;

#[derive(Clone, Debug)]
pub struct Op {
    pub code: Code,
    pub inputs: Values,
    pub outputs: Values,
    pub attrs: Attrs,
    pub origin: Origin,
}

impl Op {
    pub fn output(&self) -> Value {
        self.outputs[0]
    }

    /// Whether no row describes the op fully.
    pub fn is_opaque(&self) -> bool {
        self.attrs.get(super::OPAQUE)
    }

    /// The operands that are present, then the results.
    pub fn tensors(&self) -> impl Iterator<Item = Value> {
        let operands = self.inputs.iter().filter(|&&input| input != Value::ABSENT);
        operands.chain(&self.outputs).copied()
    }

    /// The builtin's name, or the custom op's.
    pub fn name(&self) -> String {
        if self.code == Code::Custom {
            self.attrs.get(super::CUSTOM_CODE)
        } else {
            self.code.name().into()
        }
    }
}

#[derive(Clone)]
struct ValueEntry {
    fact: Fact,
    producer: Option<OpId>,
    uses: SmallVec<[Use; 2]>,
    name: Option<Arc<str>>,
    is_state: bool,
    sparse_block_len: Option<NonZeroU8>,
}

#[derive(Clone)]
struct OpEntry {
    op: Op,
    /// Where each operand's use list mentions this op, so that removing a use takes constant time.
    use_positions: SmallVec<[u32; 4]>,
    previous: OpId,
    next: OpId,
    erased: bool,
}

#[derive(Clone)]
pub struct Graph {
    pub name: String,
    pub inputs: Vec<Value>,
    /// Whether weights that the source has in few bits have been folded into wider constants.
    pub has_widened_weights: bool,
    /// What the file stores for the shapes of values with open sizes, where sizes of 1 would not do.
    pub starting_shapes: rustc_hash::FxHashMap<Value, Vec<usize>>,
    /// Where TFLite Micro is to put values in its arena. Any change to the ops makes that wrong.
    pub arena_offsets: rustc_hash::FxHashMap<Value, u64>,
    values: Vec<ValueEntry>,
    entries: Vec<OpEntry>,
    kinds: Kinds,
    charge: GraphCharge,
}

/// One operand of one op.
#[derive(Clone, Copy)]
struct Use {
    op: OpId,
    operand: u32,
}

impl Graph {
    pub fn new(name: impl Into<String>) -> Graph {
        let mut graph = Graph {
            name: name.into(),
            inputs: Vec::new(),
            has_widened_weights: false,
            starting_shapes: Default::default(),
            arena_offsets: Default::default(),
            values: Vec::new(),
            entries: Vec::new(),
            kinds: Kinds::default(),
            charge: GraphCharge::new(),
        };

        // These take the ids of `Value::ABSENT` and `OpId::RETURN`.
        graph.add_value(Type::unranked(DType::F32).into());
        graph.insert(
            OpId::RETURN,
            Code::Return,
            &[],
            Attrs::default(),
            Vec::new(),
            Origin::default(),
        );
        graph
    }

    /// A value that no op produces: a constant, or one that is yet to be listed among the inputs.
    pub fn add_value(&mut self, fact: Fact) -> Value {
        if let Some(constant) = &fact.constant {
            constant.charge();
        }
        self.charge.add(1);
        self.values.push(ValueEntry {
            fact,
            producer: None,
            uses: SmallVec::new(),
            name: None,
            is_state: false,
            sparse_block_len: None,
        });
        Value(self.values.len() as u32 - 1)
    }

    pub fn add_input(&mut self, ty: Type) -> Value {
        let input = self.add_value(ty.into());
        self.inputs.push(input);
        input
    }

    /// Adds an op that runs just before `before`.
    pub fn insert(
        &mut self,
        before: OpId,
        code: Code,
        inputs: &[Value],
        attrs: Attrs,
        results: Vec<Fact>,
        origin: Origin,
    ) -> OpId {
        let id = OpId(self.entries.len() as u32);
        let mut outputs = Values::new();
        for fact in results {
            let output = self.add_value(fact);
            self.values[output.index()].producer = Some(id);
            outputs.push(output);
        }

        // RETURN itself enters an empty list, and is its own neighbour.
        let previous = self
            .entries
            .get(before.index())
            .map_or(id, |entry| entry.previous);
        let op = Op {
            code,
            inputs: Values::new(),
            outputs,
            attrs,
            origin,
        };
        self.kinds.add(&op);
        self.charge.add(1);
        self.entries.push(OpEntry {
            op,
            use_positions: SmallVec::new(),
            previous,
            next: before,
            erased: false,
        });

        self.entries[previous.index()].next = id;
        self.entries[before.index()].previous = id;
        self.set_inputs(id, inputs);
        id
    }

    /// Removes an op whose results are unused.
    pub fn erase(&mut self, id: OpId) {
        self.set_inputs(id, &[]);

        let entry = &mut self.entries[id.index()];
        entry.erased = true;
        let OpEntry { previous, next, .. } = *entry;
        self.entries[previous.index()].next = next;
        self.entries[next.index()].previous = previous;
    }

    pub fn set_inputs(&mut self, id: OpId, inputs: &[Value]) {
        for operand in 0..self.op(id).inputs.len() {
            self.unlink(id, operand);
        }

        self.op_mut(id).inputs = inputs.into();
        self.entries[id.index()]
            .use_positions
            .resize(inputs.len(), 0);
        for operand in 0..inputs.len() {
            self.link(id, operand);
        }
    }

    pub fn set_attrs(&mut self, id: OpId, attrs: Attrs) {
        self.op_mut(id).attrs = attrs;
        self.kinds.add(&self.entries[id.index()].op);
    }

    pub fn set_outputs(&mut self, outputs: &[Value]) {
        self.set_inputs(OpId::RETURN, outputs);
    }

    /// Makes every user of `old` read `new`.
    pub fn replace_uses(&mut self, old: Value, new: Value) {
        for Use { op, operand } in std::mem::take(&mut self.values[old.index()].uses) {
            self.op_mut(op).inputs[operand as usize] = new;
            self.link(op, operand as usize);
        }
    }

    fn link(&mut self, id: OpId, operand: usize) {
        let entry = &mut self.entries[id.index()];
        let uses = &mut self.values[entry.op.inputs[operand].index()].uses;
        entry.use_positions[operand] = uses.len() as u32;
        uses.push(Use {
            op: id,
            operand: operand as u32,
        });
    }

    fn unlink(&mut self, id: OpId, operand: usize) {
        let entry = &self.entries[id.index()];
        let position = entry.use_positions[operand];
        let uses = &mut self.values[entry.op.inputs[operand].index()].uses;
        uses.swap_remove(position as usize);

        // The last use has moved into the gap.
        if let Some(moved) = uses.get(position as usize) {
            self.entries[moved.op.index()].use_positions[moved.operand as usize] = position;
        }
    }

    fn op_mut(&mut self, id: OpId) -> &mut Op {
        &mut self.entries[id.index()].op
    }

    pub fn op(&self, id: OpId) -> &Op {
        &self.entries[id.index()].op
    }

    pub fn is_erased(&self, id: OpId) -> bool {
        self.entries[id.index()].erased
    }

    /// The op that runs after `id`. [`OpId::RETURN`] follows the last and precedes the first.
    pub fn next(&self, id: OpId) -> OpId {
        self.entries[id.index()].next
    }

    /// In the order of execution.
    pub fn op_ids(&self) -> impl Iterator<Item = OpId> {
        self.read_ahead();
        std::iter::successors(Some(self.next(OpId::RETURN)), |&id| Some(self.next(id)))
            .take_while(|&id| id != OpId::RETURN)
    }

    /// Brings a small graph into the processor's cache. These reads wait for memory together, where those of a walk would
    /// wait in turn. The processor reads ahead by itself only in a long walk.
    fn read_ahead(&self) {
        const COUNT: usize = 16;
        for entry in self.entries.iter().take(COUNT) {
            black_box((entry.op.code, entry.op.inputs.len(), entry.next));
        }
        for value in self.values.iter().take(COUNT) {
            black_box((
                value.fact.ty.dtype,
                value.fact.constant.is_some(),
                value.uses.len(),
            ));
        }
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.op_ids().map(|id| self.op(id))
    }

    /// `false` is certain, and takes no walk over the ops.
    pub fn may_have(&self, codes: &[Code]) -> bool {
        codes.iter().any(|&code| self.kinds.has(code))
    }

    /// The ops with one of `codes`, in the order of execution.
    pub fn ops_with(&self, codes: &[Code]) -> Vec<OpId> {
        if !self.may_have(codes) {
            return Vec::new();
        }
        self.op_ids()
            .filter(|&id| codes.contains(&self.op(id).code))
            .collect()
    }

    /// The ops that run other graphs, in the order of execution.
    pub fn callers(&self) -> Vec<OpId> {
        if !self.kinds.has_callers() {
            return Vec::new();
        }
        self.op_ids()
            .filter(|&id| self.op(id).is_caller())
            .collect()
    }

    /// One more than the largest op index so far.
    pub fn op_capacity(&self) -> usize {
        self.entries.len()
    }

    /// The ops created since [`Graph::op_capacity`] returned `mark`.
    pub fn ops_since(&self, mark: usize) -> impl DoubleEndedIterator<Item = OpId> + use<> {
        (mark as u32..self.entries.len() as u32).map(OpId)
    }

    /// One more than the largest value index so far.
    pub fn value_capacity(&self) -> usize {
        self.values.len()
    }

    pub fn outputs(&self) -> &[Value] {
        self.op(OpId::RETURN).inputs.as_slice()
    }

    pub fn fact(&self, value: Value) -> &Fact {
        &self.values[value.index()].fact
    }

    pub fn fact_mut(&mut self, value: Value) -> &mut Fact {
        &mut self.values[value.index()].fact
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.fact(value).ty
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    pub fn as_constant(&self, value: Value) -> Option<&Tensor> {
        self.fact(value).constant.as_ref()
    }

    pub fn producer(&self, value: Value) -> Option<OpId> {
        self.values[value.index()].producer
    }

    /// One item per operand that reads `value`.
    pub fn users(&self, value: Value) -> impl ExactSizeIterator<Item = OpId> {
        self.values[value.index()].uses.iter().map(|used| used.op)
    }

    pub fn is_unused(&self, id: OpId) -> bool {
        self.op(id)
            .outputs
            .iter()
            .all(|&output| self.users(output).len() == 0)
    }

    /// Whether a recurrent kernel updates this tensor in place, and keeps it between calls.
    pub fn is_state(&self, value: Value) -> bool {
        self.values[value.index()].is_state
    }

    pub fn mark_state(&mut self, value: Value) {
        self.values[value.index()].is_state = true;
    }

    /// For a constant that is written without its zeros: how many elements in a row are kept or left out together.
    pub fn sparse_block_len(&self, value: Value) -> Option<usize> {
        Some(self.values[value.index()].sparse_block_len?.get().into())
    }

    pub fn mark_sparse(&mut self, value: Value, block_len: usize) {
        self.values[value.index()].sparse_block_len = NonZeroU8::new(block_len as u8);
    }

    pub fn quantization(&self, value: Value) -> Option<&Arc<Quantization>> {
        self.ty(value).quantization.as_ref()
    }

    /// Whether the op reads or writes stored forms of real numbers, float16 weights behind a DEQUANTIZE included.
    pub fn is_quantized(&self, op: &Op) -> bool {
        matches!(op.code, Code::Quantize | Code::Dequantize)
            || op.tensors().any(|value| self.ty(value).is_quantized())
    }

    /// Whether the op is just what its row says, on plain values. Rules and folding skip every other op, unless they opt in.
    pub fn is_ordinary(&self, op: &Op) -> bool {
        !op.is_opaque() && !op.attrs.get(super::KEPT) && !self.is_quantized(op)
    }

    pub fn set_quantization(&mut self, value: Value, quantization: Arc<Quantization>) {
        self.fact_mut(value).ty.quantization = Some(quantization);
    }

    pub fn value_name(&self, value: Value) -> Option<&str> {
        self.values[value.index()].name.as_deref()
    }

    pub fn set_value_name(&mut self, value: Value, name: Arc<str>) {
        self.values[value.index()].name = Some(name);
    }
}

/// The custom op that holds what Vela has compiled for an NPU. Its commands have the addresses of its operands in them.
pub const ETHOS_U: &str = "ethos-u";

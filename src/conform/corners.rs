//! Keeps TensorFlow's infinities and NaNs where the graph could turn them into a finite result.
//!
//! The kernels have corners of their own. Built-in arithmetic clamps an infinity to the largest float, XNNPACK's RSQRT
//! of zero is NaN, MAXIMUM drops a NaN, and FLOOR_DIV by zero fails the run. Most graphs cannot tell, and must not pay
//! for a repair. So two analyses come first: `contents` goes forward and finds what each value may hold, and
//! `attention` goes backward and finds what its readers could notice. An op is repaired only where the two meet.
//! `replace` exchanges it for ops that behave better, and `patch` corrects its result.
//!
//! This runs after quantization, which would round the constants of a repair, and which leaves integers no infinity.

mod attention;
mod contents;
mod huge;
mod patch;
mod replace;

use super::Findings;
use crate::ir::{Graph, Module, Op, OpId, Value};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use attention::Attention;
use contents::{Contents, GraphContents};

pub fn guard_corners(module: &mut Module, findings: &mut Findings) -> Result<()> {
    let mut survey = Survey::of(module);
    let has_replaced = repair(module, &survey, replace::choose, replace::emit)?;
    if has_replaced {
        // The new ops may need patches in turn.
        survey = Survey::of(module);
    }
    let has_patched = repair(module, &survey, patch::choose, patch::emit)?;
    if has_replaced || has_patched {
        super::conform(module, findings)?;
    }
    Ok(())
}

/// The results of both analyses, by graph.
struct Survey {
    contents: Vec<GraphContents>,
    attention: Vec<Vec<Attention>>,
    /// Whether the module rounds any activation to integers.
    is_rounded: bool,
}

impl Survey {
    fn of(module: &Module) -> Survey {
        let contents = contents::analyze(module);
        let attention = attention::analyze(module, &contents);
        Survey {
            contents,
            attention,
            is_rounded: module.graphs.iter().any(rounds),
        }
    }
}

fn rounds(graph: &Graph) -> bool {
    let conversions = graph.ops_with(&[Code::Dequantize]);
    let mut operands = conversions.iter().flat_map(|&id| &graph.op(id).inputs);
    operands.any(|&input| graph.as_constant(input).is_none())
}

/// An op with one float32 result, and what the analyses say of it.
struct Candidate<'a> {
    graph: &'a Graph,
    op: &'a Op,
    contents: &'a GraphContents,
    /// By value.
    attention: &'a [Attention],
    is_rounded: bool,
}

impl Candidate<'_> {
    fn operand(&self, index: usize) -> Contents {
        self.contents.of(self.graph, self.op.inputs[index])
    }

    fn operand_attention(&self, index: usize) -> Attention {
        self.attention[self.op.inputs[index].index()]
    }

    fn result_attention(&self) -> Attention {
        self.attention[self.op.output().index()]
    }

    fn result(&self) -> Contents {
        self.contents.of(self.graph, self.op.output())
    }
}

/// Returns whether any op was repaired.
fn repair<Repair>(
    module: &mut Module,
    survey: &Survey,
    choose: fn(&Candidate) -> Option<Repair>,
    emit: fn(&mut Builder, &Op, Repair) -> Result<Value>,
) -> Result<bool> {
    let mut has_changed = false;
    for (index, graph) in module.graphs.iter_mut().enumerate() {
        // All are chosen first, since the survey knows nothing of new values.
        let repairs: Vec<_> = graph
            .op_ids()
            .filter(|&id| has_one_float_result(graph, graph.op(id)))
            .filter_map(|id| {
                let op = graph.op(id);
                let candidate = Candidate {
                    graph,
                    op,
                    contents: &survey.contents[index],
                    attention: &survey.attention[index],
                    is_rounded: survey.is_rounded,
                };
                Some((id, choose(&candidate)?))
            })
            .collect();

        for (id, repair) in repairs {
            let op = graph.op(id).clone();
            let result = emit(&mut Builder::before(graph, id), &op, repair)?;
            substitute(graph, id, result);
            has_changed = true;
        }
    }
    Ok(has_changed)
}

fn has_one_float_result(graph: &Graph, op: &Op) -> bool {
    op.outputs.len() == 1 && graph.dtype(op.output()) == DType::F32
}

fn substitute(graph: &mut Graph, id: OpId, result: Value) {
    let old = graph.op(id).output();
    if let Some(known) = graph.ty(old).merge(graph.ty(result)) {
        graph.fact_mut(result).ty = known;
    }
    graph.replace_uses(old, result);
    graph.erase(id);
}

fn producer(graph: &Graph, value: Value) -> Option<&Op> {
    let op = graph.op(graph.producer(value)?);
    // An opaque op may even lack operands.
    (!op.is_opaque()).then_some(op)
}

/// The op that reads the first result, if nothing else does.
fn sole_reader<'g>(graph: &'g Graph, op: &Op) -> Option<&'g Op> {
    let mut readers = graph.users(*op.outputs.first()?);
    let reader = graph.op(readers.next()?);
    (readers.next().is_none() && !reader.is_opaque()).then_some(reader)
}

/// A constant, also one that is stored in float16.
fn constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    match producer(graph, value) {
        Some(op) if op.code == Code::Dequantize && graph.dtype(op.inputs[0]) == DType::F16 => {
            graph.as_constant(op.inputs[0])
        }
        _ => graph.as_constant(value),
    }
}

/// The value that all elements of a constant have.
fn number(graph: &Graph, value: Value) -> Option<f64> {
    constant(graph, value)?.uniform_value()
}

/// Whether each result is a weighted sum of many operands.
fn is_layer(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        Conv2d
            | Conv3d
            | Conv3dTranspose
            | DepthwiseConv2d
            | TransposeConv
            | FullyConnected
            | BatchMatmul
    )
}

/// The operands whose elements the op copies into its results, if that is all that it does.
fn copied_operands(graph: &Graph, op: &Op) -> Option<Vec<Value>> {
    let row = ops::row(op.code).ok()?;
    let operands = match op.code {
        Code::Select | Code::SelectV2 => vec![1, 2],
        Code::Pad => vec![0],
        Code::Padv2 => vec![0, 2],
        _ if matches!(row.class, Class::View | Class::Move) => {
            row.data_operands(&Site::of(graph, op))
        }
        _ => return None,
    };
    let values = operands.iter().filter_map(|&index| op.inputs.get(index));
    Some(values.copied().collect())
}

//! Computes a whole module in int32, for the devices that cannot cast to or from int64.
//!
//! The file then declares its int64 inputs as int32, so the app knows that they must fit. What is computed from them has
//! to be proven to. Sums and products may overflow on the way, since their low 32 bits come out right all the same: a
//! value must fit only where its high bits would matter, such as in a comparison, a division or an output.

use super::Loss;
use super::interval::Interval;
use super::ranges::{Ranges, terms_per_result};
use crate::error::printable;
use crate::ir::{AttrType, Graph, Module, Op, OpId, Value};
use crate::kernels::{Platform, Usage};
use crate::ops::{self, Class};
use crate::schema::keys::{
    FUSED_ACTIVATION_FUNCTION, IDX_OUT_TYPE, IN_DATA_TYPE, OUT_DATA_TYPE, OUT_TYPE, OUTPUT_TYPE,
};
use crate::schema::{Activation, Code};
use crate::tensor::DType::{I32, I64};
use rustc_hash::{FxHashMap, FxHashSet};

/// Whether int64 is an obstacle on the platform, and no constant or op shows that all 64 bits are in use.
pub fn is_due(module: &Module, platform: &Platform) -> bool {
    if platform.device.is_none() {
        return false;
    }
    let mut is_lacking = false;
    for graph in &module.graphs {
        for op in graph.ops().filter(|op| is_wide(graph, op)) {
            if needs_all_bits(graph, op) {
                return false;
            }
            is_lacking |= platform.kernel(graph, op).is_err();
        }
    }
    is_lacking
}

/// Tells the user of the change, and names the inputs and outputs that it concerns.
pub fn notice(module: &Module, platform: &Platform) -> String {
    let mut ports = Vec::new();
    for entry in &module.entries {
        let graph = &module.graphs[entry.graph];
        let inputs = entry.inputs.iter().zip(&graph.inputs);
        let outputs = entry.outputs.iter().zip(graph.outputs());
        for (name, &port) in inputs.chain(outputs) {
            if graph.dtype(port) == I64 {
                ports.push(format!("'{}'", printable(name)));
            }
        }
    }
    let interface = if ports.is_empty() {
        String::new()
    } else {
        format!(", also for {}", ports.join(", "))
    };
    format!(
        "{platform} has few int64 kernels, so int64 is computed in int32{interface}; values must fit"
    )
}

/// The nodes whose results may leave int32 where that would show.
pub fn overflows(graph: &Graph, ranges: &Ranges, platform: &Platform) -> Vec<Loss> {
    let is_too_large =
        |value: &Value| graph.dtype(*value) == I64 && !ranges.of(*value).fits_int32();
    // For each value that is too large, the op at which that began.
    let mut sources = FxHashMap::<Value, OpId>::default();
    let mut blamed = Vec::new();
    for id in graph.op_ids().chain([OpId::RETURN]) {
        let op = graph.op(id);
        let operands = op.inputs.iter().copied().filter(is_too_large);
        let inherited: Vec<_> = operands
            .map(|input| *sources.get(&input).unwrap_or(&id))
            .collect();
        let source = inherited.first().copied().unwrap_or(id);
        let results: Vec<_> = op.outputs.iter().copied().filter(is_too_large).collect();
        sources.extend(results.iter().map(|&result| (result, source)));

        let mut operands = op.inputs.iter().enumerate();
        if operands
            .any(|(operand, input)| is_too_large(input) && !ignores_high_bits(graph, op, operand))
        {
            blamed.extend(inherited);
        } else if overflows_inside(graph, op, ranges) {
            blamed.push(id);
        }
    }

    let loss = |id: OpId| Loss {
        origin: graph.op(id).origin.clone(),
        reason: format!(
            "is computed in int32, where it may overflow: {platform} has few int64 kernels"
        ),
    };
    // What an IF or a WHILE gives is blamed inside its graphs.
    blamed.retain(|&id| !graph.op(id).is_caller());
    blamed.into_iter().map(loss).collect()
}

/// Whether the low 32 bits of the results follow from those of this operand.
fn ignores_high_bits(graph: &Graph, op: &Op, operand: usize) -> bool {
    use Code::*;
    let Ok(row) = ops::row(op.code) else {
        return false;
    };
    if !row.data.contains(&operand) || op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None {
        return false;
    }
    match op.code {
        Cast => op
            .outputs
            .iter()
            .all(|&output| graph.dtype(output).is_integer() && graph.dtype(output).size() <= 4),
        Add | AddN | Sub | Mul | Neg | Square | SquaredDifference | BatchMatmul => true,
        Sum | Cumsum | ReduceProd | ScatterNd | UnsortedSegmentSum => true,
        Select | SelectV2 | Pad | Padv2 | Shape | ZerosLike => true,
        _ => matches!(row.class, Class::View | Class::Move),
    }
}

/// Whether even the low 32 bits of a result may be wrong, although the operands fit.
fn overflows_inside(graph: &Graph, op: &Op, ranges: &Ranges) -> bool {
    let (Some(&x), Some(&result)) = (op.inputs.first(), op.outputs.first()) else {
        return false;
    };
    if graph.dtype(result) != I64 {
        return false;
    }
    match op.code {
        Code::Mean => {
            let terms = Interval::new(0, terms_per_result(graph, op));
            !ranges.of(x).times(terms).fits_int32()
        }
        Code::Cast if graph.dtype(x).is_integer() => false,
        _ => {
            let wraps =
                ops::row(op.code).is_ok_and(|row| ignores_high_bits(graph, op, row.data.start));
            !wraps && !ranges.of(result).fits_int32()
        }
    }
}

fn is_wide(graph: &Graph, op: &Op) -> bool {
    let usage = Usage::of(graph, op);
    let is_int64 = |value| graph.dtype(value) == I64;
    // A constant matters too where it is a variable's first value, but not where it is a bias or an axis.
    usage.activations().any(is_int64)
        || (op.code == Code::AssignVariable && usage.operands().any(is_int64))
}

fn needs_all_bits(graph: &Graph, op: &Op) -> bool {
    let overflows = |input| {
        graph
            .fact(input)
            .ints()
            .into_iter()
            .flatten()
            .any(|value| i32::try_from(value).is_err())
    };
    let works_on_bits = matches!(
        op.code,
        Code::Bitcast | Code::Custom | Code::RightShift | Code::BitwiseXor | Code::BitwiseAnd
    );
    let gives_only_int64 = matches!(
        op.code,
        Code::Where | Code::HashtableSize | Code::HashtableFind
    );
    works_on_bits
        || gives_only_int64
        || Usage::of(graph, op)
            .operands()
            .any(|input| graph.dtype(input) == I64 && overflows(input))
}

pub fn narrow_graph(graph: &mut Graph) {
    let wide_ops: Vec<_> = graph
        .op_ids()
        .filter(|&id| is_wide(graph, graph.op(id)))
        .collect();
    let mut values = FxHashSet::<Value>::default();
    for id in wide_ops {
        let mut attrs = graph.op(id).attrs.clone();
        for key in [
            IDX_OUT_TYPE,
            IN_DATA_TYPE,
            OUT_DATA_TYPE,
            OUT_TYPE,
            OUTPUT_TYPE,
        ] {
            let name = key.name;
            if attrs.get(key) == I64 {
                attrs.insert(name, I32.into_attr());
            }
        }
        graph.set_attrs(id, attrs);
        values.extend(Usage::of(graph, graph.op(id)).tensors());
    }
    values.extend(graph.inputs.iter().chain(graph.outputs()));

    for value in values {
        let fact = graph.fact_mut(value);
        if fact.ty.dtype == I64 {
            fact.ty.dtype = I32;
            fact.constant = fact.constant.take().map(|constant| constant.cast(I32));
        }
    }
}

//! Finds the extents that data decides, and that may therefore be zero whatever the shapes of the inputs are.
//!
//! They start at an op such as WHERE, or at a slice whose bounds are data. A symbol that is new in the result of an op
//! counts too if the op reads such an extent, in a shape or as a number. Loops and branches hand them on in both
//! directions, so the graphs are walked until nothing is added.

use crate::conform::deferral::size_operands;
use crate::conform::loops::known_from_shapes;
use crate::ir::{Dim, Graph, Module, Op, Value};
use crate::schema::Code;
use rustc_hash::FxHashSet;

const SIZED_BY_OPERANDS: &[Code] = &[
    Code::Slice,
    Code::StridedSlice,
    Code::Range,
    Code::Fill,
    Code::Tile,
    Code::BroadcastTo,
    Code::TopkV2,
    Code::OneHot,
];

pub fn decided_by_data(module: &Module) -> FxHashSet<Dim> {
    let mut found = FxHashSet::default();
    let may_choose =
        |graph: &Graph| graph.may_have(&[Code::Where]) || graph.may_have(SIZED_BY_OPERANDS);
    if !module.graphs.iter().any(may_choose) {
        return found;
    }
    loop {
        let count = found.len();
        for graph in &module.graphs {
            walk(module, graph, &mut found);
        }
        if found.len() == count {
            return found;
        }
    }
}

fn walk(module: &Module, graph: &Graph, found: &mut FxHashSet<Dim>) {
    let from_shapes = known_from_shapes(graph);
    let mut seen: FxHashSet<_> = open_extents(graph, &graph.inputs).collect();
    // The numbers that are computed from the shape of a tensor with such an extent.
    let mut counts = FxHashSet::<Value>::default();

    for op in graph.ops() {
        let reads_one = has_any(graph, &op.inputs, found)
            || op.inputs.iter().any(|input| counts.contains(input));
        let mut callees = op.callees().map(|(_, callee)| &module.graphs[callee]);
        let gets_one_back = callees.any(|callee| has_any(callee, callee.outputs(), found));

        if reads_one {
            counts.extend(op.outputs.iter().filter(|&x| from_shapes.contains(x)));
        }
        if reads_one || gets_one_back || chooses_extent(graph, op, &from_shapes) {
            let mut exposed: Vec<_> = open_extents(graph, &op.outputs).collect();
            for (_, callee) in op.callees() {
                let callee = &module.graphs[callee];
                exposed.extend(open_extents(callee, &callee.inputs));
            }
            found.extend(exposed.into_iter().filter(|dim| !seen.contains(dim)));
        }
        seen.extend(open_extents(graph, &op.outputs));
    }
}

/// Whether the values of the op's operands, and not only their shapes, can make its result empty.
fn chooses_extent(graph: &Graph, op: &Op, from_shapes: &FxHashSet<Value>) -> bool {
    let is_data = |&value: &Value| {
        let elements = graph.fact(value).elements();
        let are_extents = elements.is_some_and(|all| all.iter().all(Option::is_some));
        !are_extents && !from_shapes.contains(&value)
    };
    match op.code {
        Code::Where => true,
        code if SIZED_BY_OPERANDS.contains(&code) => {
            let sizes = op.inputs.get(size_operands(op.code));
            sizes.is_some_and(|sizes| sizes.iter().any(is_data))
        }
        _ => false,
    }
}

fn has_any(graph: &Graph, values: &[Value], found: &FxHashSet<Dim>) -> bool {
    open_extents(graph, values).any(|dim| found.contains(&dim))
}

fn open_extents(graph: &Graph, values: &[Value]) -> impl Iterator<Item = Dim> {
    values
        .iter()
        .filter_map(|&value| graph.ty(value).dims.as_ref())
        .flatten()
        .copied()
        .filter(|dim| dim.value().is_none())
}

//! Finds run-time extents that are equal, and computes each of them once.
//!
//! Two small integer tensors are equal if every element is the same number or the same symbol. A broadcast gives its result
//! a new symbol, so the broadcasts of the same extents are first given one name.

use super::pattern::is_elementwise;
use crate::ir::{Dim, Graph, Op, Value};
use crate::schema::Code;
use rustc_hash::FxHashMap;

/// Broadcasts of more different extents than this are not followed.
const MOST_MEMBERS: usize = 16;

/// Returns whether any value was replaced or any extent renamed.
pub fn share_extents(graph: &mut Graph) -> bool {
    let mut broadcasts = Broadcasts::default();
    let mut computed = FxHashMap::default();
    let mut changed = false;
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        changed |= broadcasts.learn(graph, &op);
        for &output in &op.outputs {
            broadcasts.rename(graph, output);
            let fact = graph.fact(output);
            let Some(elements) = fact
                .partial
                .clone()
                .filter(|all| all.iter().all(Option::is_some))
            else {
                continue;
            };
            let first = *computed
                .entry((fact.ty.clone(), elements))
                .or_insert(output);
            if first != output && graph.users(output).len() > 0 {
                graph.replace_uses(output, first);
                changed = true;
            }
        }
    }
    changed
}

/// A broadcast extent depends only on the set of extents that went into it, which a symbol alone cannot tell.
#[derive(Default)]
struct Broadcasts {
    numbers: FxHashMap<Dim, usize>,
    /// The numbers of the extents that each one is the broadcast of, sorted.
    members: FxHashMap<Dim, Vec<usize>>,
    first_with_members: FxHashMap<Vec<usize>, Dim>,
    renamed: FxHashMap<Dim, Dim>,
}

impl Broadcasts {
    /// Returns whether an extent of the result turned out to have an earlier name.
    fn learn(&mut self, graph: &Graph, op: &Op) -> bool {
        let own_axes = match op.code {
            _ if !graph.is_ordinary(op) => return false,
            Code::BatchMatmul => 2,
            code if is_elementwise(code) => 0,
            _ => return false,
        };
        let from_end = |value: Value, axis: usize| {
            graph
                .ty(value)
                .dims
                .as_ref()?
                .iter()
                .rev()
                .nth(axis)
                .copied()
        };
        if op
            .inputs
            .iter()
            .any(|&input| graph.ty(input).dims.is_none())
        {
            return false;
        }
        let before = self.renamed.len();
        for axis in own_axes..graph.ty(op.output()).rank().unwrap_or(0) {
            let sources = op
                .inputs
                .iter()
                .filter_map(|&input| from_end(input, axis))
                .filter(|dim| !dim.is(1));
            if let Some(result) = from_end(op.output(), axis).filter(|dim| dim.value().is_none()) {
                self.add(result, sources);
            }
        }
        self.renamed.len() > before
    }

    fn add(&mut self, result: Dim, sources: impl Iterator<Item = Dim>) {
        let mut members: Vec<_> = sources.flat_map(|source| self.members_of(source)).collect();
        members.sort_unstable();
        members.dedup();
        if (2..=MOST_MEMBERS).contains(&members.len()) && !self.members.contains_key(&result) {
            let first = *self
                .first_with_members
                .entry(members.clone())
                .or_insert(result);
            self.members.insert(result, members);
            if first != result {
                self.renamed.insert(result, first);
            }
        }
    }

    fn members_of(&mut self, dim: Dim) -> Vec<usize> {
        let next = self.numbers.len();
        self.members
            .get(&dim)
            .cloned()
            .unwrap_or_else(|| vec![*self.numbers.entry(dim).or_insert(next)])
    }

    fn rename(&self, graph: &mut Graph, value: Value) {
        let fact = graph.fact_mut(value);
        for dim in fact
            .ty
            .dims
            .iter_mut()
            .flatten()
            .chain(fact.partial.iter_mut().flatten().flatten())
        {
            *dim = self.renamed.get(dim).copied().unwrap_or(*dim);
        }
    }
}

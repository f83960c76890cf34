//! The ranges of the lists that loops fill, without reading them.
//!
//! A loop that writes a row in each turn passes the whole list through its graphs, so scanning every tensor would take
//! quadratic time. But a list only holds copies: of what the loop was given, and of the rows. Its range is thus the union of
//! its *sources'* ranges, which a run has met before it.

use super::ranges::{Range, Ranges};
use crate::ir::{Graph, Module, Op, Value};
use crate::quantize::sites::{Located, OpSite, is_float, sites};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Lists(FxHashMap<Located, Sources>);

/// Where a list's elements come from.
#[derive(Default)]
struct Sources {
    computed: Vec<Located>,
    /// The range of all that are constants.
    constants: Option<Range>,
}

/// A tensor that is handed on as it is, or with a row written to it.
struct Handover {
    from: Located,
    to: Located,
}

impl Lists {
    pub fn of(module: &Module) -> Lists {
        let entries: FxHashSet<_> = module.entries.iter().map(|entry| entry.graph).collect();
        let writes: Vec<_> = sites(module)
            .filter(|site| !entries.contains(&site.index) && writes_to_list(site.graph, site.op))
            .collect();
        let mut handovers: Vec<_> = sites(module)
            .flat_map(|site| passed_by(module, site))
            .collect();
        handovers.extend(writes.iter().map(|site| operand_to_result(site, 0)));

        let mut lists = Lists(FxHashMap::default());
        lists.add_connected(&entries, &writes, &handovers);
        for handover in handovers {
            lists.add_source(module, handover);
        }
        for site in &writes {
            for operand in 1..site.op.inputs.len() {
                lists.add_source(module, operand_to_result(site, operand));
            }
        }
        lists
    }

    pub fn contains(&self, value: Located) -> bool {
        self.0.contains_key(&value)
    }

    /// A range that holds all that the list has now, given the `ranges` of its run so far.
    pub fn range(&self, list: Located, ranges: &Ranges) -> Option<Range> {
        let sources = self.0.get(&list)?;
        let computed = sources.computed.iter().filter_map(|&own| ranges.seen(own));
        computed.chain(sources.constants).reduce(Range::union)
    }

    /// Follows the results of `writes` both ways. An entry's own tensors are met only once in a run, and stay out.
    fn add_connected(
        &mut self,
        entries: &FxHashSet<usize>,
        writes: &[OpSite],
        handovers: &[Handover],
    ) {
        let mut onward: FxHashMap<Located, Vec<Located>> = FxHashMap::default();
        let mut back = onward.clone();
        for &Handover { from, to } in handovers {
            onward.entry(from).or_default().push(to);
            back.entry(to).or_default().push(from);
        }

        let result = |site: &OpSite| (site.index, site.op.output());
        let mut pending: Vec<_> = writes.iter().map(result).collect();
        while let Some(value) = pending.pop() {
            let Some(sources) = back.get(&value) else {
                continue;
            };
            if !entries.contains(&value.0) && !self.contains(value) {
                self.0.insert(value, Sources::default());
                pending.extend(sources);
                pending.extend(onward.get(&value).into_iter().flatten());
            }
        }
    }

    fn add_source(&mut self, module: &Module, Handover { from, to }: Handover) {
        let (index, value) = from;
        let graph = &module.graphs[index];
        let Some(sources) = self.0.get_mut(&to).filter(|_| is_float(graph, value)) else {
            return;
        };
        match graph.as_constant(value) {
            Some(constant) => {
                let ranges = sources.constants.into_iter().chain(Range::of(constant));
                sources.constants = ranges.reduce(Range::union);
            }
            None => sources.computed.push(from),
        }
    }
}

/// Whether the op adds rows to a float tensor that its graph was given.
fn writes_to_list(graph: &Graph, op: &Op) -> bool {
    if !writes_rows(op) || !is_float(graph, op.inputs[0]) || !graph.is_ordinary(op) {
        return false;
    }
    match graph.producer(op.inputs[0]).map(|id| graph.op(id)) {
        Some(earlier) => {
            writes_rows(earlier) || matches!(earlier.code, Code::If | Code::While | Code::Reshape)
        }
        None => graph.as_constant(op.inputs[0]).is_none(),
    }
}

fn writes_rows(op: &Op) -> bool {
    matches!(op.code, Code::DynamicUpdateSlice | Code::Concatenation)
        && op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None
}

fn operand_to_result(site: &OpSite, operand: usize) -> Handover {
    Handover {
        from: (site.index, site.op.inputs[operand]),
        to: (site.index, site.op.output()),
    }
}

/// What a loop or a branch hands to its graphs and gets from them, and what a reshape hands on.
fn passed_by(module: &Module, site: OpSite) -> Vec<Handover> {
    let inputs = |index: usize| (index, &module.graphs[index].inputs[..]);
    let outputs = |index: usize| (index, module.graphs[index].outputs());
    let results = (site.index, &site.op.outputs[..]);

    let mut handovers = Vec::new();
    match site.op.code {
        Code::While => {
            let [condition, body] = site.op.loop_parts();
            for from in [(site.index, &site.op.inputs[..]), outputs(body)] {
                for to in [inputs(condition), inputs(body), results] {
                    handovers.extend(in_pairs(from, to));
                }
            }
        }
        Code::If => {
            for (_, branch) in site.op.callees() {
                handovers.extend(in_pairs((site.index, &site.op.inputs[1..]), inputs(branch)));
                handovers.extend(in_pairs(outputs(branch), results));
            }
        }
        Code::Reshape => handovers.push(operand_to_result(&site, 0)),
        _ => {}
    }
    handovers
}

/// Each side is a graph's index and values of it.
fn in_pairs(from: (usize, &[Value]), to: (usize, &[Value])) -> impl Iterator<Item = Handover> {
    let pairs = from.1.iter().zip(to.1);
    pairs.map(move |(&source, &target)| Handover {
        from: (from.0, source),
        to: (to.0, target),
    })
}

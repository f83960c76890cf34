//! The tensors that WHILE and IF pass to the graphs that they run, and get back. Both copy bytes, so such a tensor has the
//! same parameters on either side.

use super::Chooser;
use super::parameters::Parameters;
use crate::ir::{Graph, Module, Op, Value};
use crate::kernels::IntegerRule;
use crate::quantize::observe::Range;
use crate::quantize::sites::{Located, OpSite, Places, integer_rule, is_float, sites};
use crate::schema::Code;
use crate::tensor::DType;
use rustc_hash::FxHashMap;

/// For each input and output of an op or a graph, the parameters that it is stored with, if it is.
#[derive(Clone, Default)]
pub struct Ports {
    pub inputs: Vec<Option<Parameters>>,
    pub outputs: Vec<Option<Parameters>>,
}

/// How often each graph is named by an op or an entry.
pub fn caller_counts(module: &Module) -> Vec<usize> {
    let mut counts = vec![0; module.graphs.len()];
    for (_, callee) in sites(module).flat_map(|site| site.op.callees()) {
        counts[callee] += 1;
    }
    for entry in &module.entries {
        counts[entry.graph] += 1;
    }
    counts
}

impl Chooser<'_> {
    /// `None` if no tensor of the op can be stored.
    pub(super) fn call_ports(&self, site: OpSite) -> Option<Ports> {
        // A graph with several callers would need the same parameters from all.
        if site
            .op
            .callees()
            .any(|(_, callee)| self.caller_counts[callee] > 1)
        {
            return None;
        }
        let ports = match site.op.code {
            Code::While => self.loop_ports(site.op),
            Code::If => self.branch_ports(site),
            _ => return None,
        };
        ports
            .inputs
            .iter()
            .chain(&ports.outputs)
            .any(Option::is_some)
            .then_some(ports)
    }

    /// Whether a call passes on some floats beside its integers.
    pub(super) fn still_passes_floats(&self, site: OpSite) -> bool {
        let Some(ports) = self.call_ports(site) else {
            return false;
        };
        let operands = site.op.inputs.iter().zip(&ports.inputs);
        let results = site.op.outputs.iter().zip(&ports.outputs);
        operands
            .chain(results)
            .any(|(&value, stored)| site.is_float(value) && stored.is_none())
    }

    /// The ports of each graph that one of `integer_ops` runs.
    pub(super) fn callee_ports(&self, integer_ops: &Places) -> FxHashMap<usize, Ports> {
        let mut all = FxHashMap::default();
        for site in sites(self.module).filter(|site| integer_ops.contains(&site.place())) {
            let Some(mut ports) = self.call_ports(site) else {
                continue;
            };
            if site.op.code == Code::While {
                let [condition, body] = site.op.loop_parts();
                all.insert(
                    condition,
                    Ports {
                        inputs: ports.inputs.clone(),
                        outputs: Vec::new(),
                    },
                );
                all.insert(body, ports);
            } else {
                // A branch does not get the predicate.
                ports.inputs.remove(0);
                all.extend(site.op.callees().map(|(_, branch)| (branch, ports.clone())));
            }
        }
        all
    }

    /// One range for all of `values`. `None` if any has none, or must not be rounded.
    fn passed_range(&self, values: impl IntoIterator<Item = Located>) -> Option<Range> {
        let range = |(index, value): Located| {
            let must_stay =
                self.steering.contains(&(index, value)) || self.exact.contains(&(index, value));
            self.range(index, value)
                .filter(|_| is_float(&self.module.graphs[index], value) && !must_stay)
        };
        let ranges: Vec<_> = values.into_iter().map(range).collect::<Option<_>>()?;
        ranges.into_iter().reduce(Range::union)
    }

    /// The condition sees every value that a variable takes.
    fn loop_ports(&self, op: &Op) -> Ports {
        let [condition, body] = op.loop_parts();
        let body_graph = &self.module.graphs[body];
        let variable = |(&seen, &next): (&Value, &Value)| {
            let range = self.passed_range([(condition, seen), (body, next)])?;
            let prescribed = prescribed_parameters(body_graph, next, self.dtype)
                .filter(|own| own.covers(range, self.dtype));
            Some(prescribed.unwrap_or_else(|| Parameters::covering(range, self.dtype)))
        };
        let seen = self.module.graphs[condition].inputs.iter();
        let variables: Vec<_> = seen.zip(body_graph.outputs()).map(variable).collect();
        Ports {
            inputs: variables.clone(),
            outputs: variables,
        }
    }

    /// A tensor is stored only if the samples have taken both branches.
    fn branch_ports(&self, site: OpSite) -> Ports {
        let branches = || {
            site.op
                .callees()
                .map(|(_, branch)| (branch, &self.module.graphs[branch]))
        };
        let covering = |range: Range| Parameters::covering(range, self.dtype);
        let input = |(position, &operand): (usize, &Value)| {
            // The first operand is the predicate.
            let argument = position.checked_sub(1)?;
            let seen = branches().map(|(branch, graph)| (branch, graph.inputs[argument]));
            self.passed_range(seen.chain([(site.index, operand)]))
                .map(covering)
        };
        let output = |position: usize| {
            let given = branches().map(|(branch, graph)| (branch, graph.outputs()[position]));
            self.passed_range(given).map(covering)
        };
        Ports {
            inputs: site.op.inputs.iter().enumerate().map(input).collect(),
            outputs: (0..site.op.outputs.len()).map(output).collect(),
        }
    }
}

/// Those that the kernel of a tensor's op gives it whatever its range.
fn prescribed_parameters(graph: &Graph, value: Value, dtype: DType) -> Option<Parameters> {
    match integer_rule(graph, graph.op(graph.producer(value)?))? {
        IntegerRule::Fixed { scale, zero_point } => {
            Some(Parameters::fixed(scale, zero_point, dtype))
        }
        _ => None,
    }
}

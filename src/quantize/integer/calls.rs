//! The tensors that WHILE and IF pass to the graphs that they run, and get back.

use super::{Plan, Rebuild};
use crate::ir::{Attrs, Graph, Module, Op, OpId, Value};
use crate::quantize::calibrate::Range;
use crate::quantize::kernels::{self, Rule, is_float};
use crate::quantize::parameters::Parameters;
use crate::quantize::{Place, places};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

/// For each input and output of an op or a graph, the parameters that it is stored with, if it is.
#[derive(Clone, Default)]
pub struct Ports {
    pub inputs: Vec<Option<Parameters>>,
    pub outputs: Vec<Option<Parameters>>,
}

/// A decoder that waits for its last token has a limit on its steps as well, and no rounding changes a shape.
fn is_choice(code: Code) -> bool {
    matches!(
        code,
        Code::ArgMax | Code::ArgMin | Code::Multinomial | Code::Shape | Code::Rank
    )
}

/// By graph: the values that decide when a loop ends. Rounded, a small step or a tolerance could make it run for ever.
pub fn steering_values(module: &Module) -> FxHashSet<(usize, Value)> {
    let loops = || places(module).filter(|(.., op)| op.code == Code::While);
    let (mut steering, mut callers) = (FxHashSet::default(), FxHashMap::<_, Vec<_>>::default());
    for (place, _, op) in loops() {
        op.loop_parts()
            .into_iter()
            .for_each(|part| callers.entry(part).or_default().push((place, op)));
    }
    let decision = |op: &Op| {
        (
            op.loop_parts()[0],
            module.graphs[op.loop_parts()[0]].outputs()[0],
        )
    };
    for (root, _, op) in loops() {
        let (mut pending, mut seen) = (vec![decision(op)], FxHashSet::default());
        while let Some((index, value)) = pending.pop() {
            let graph = &module.graphs[index];
            if !seen.insert((index, value)) {
                continue;
            }
            if let Some(variable) = graph.inputs.iter().position(|&input| input == value) {
                for &(place, caller) in callers.get(&index).into_iter().flatten() {
                    let body = caller.loop_parts()[1];
                    pending.push((body, module.graphs[body].outputs()[variable]));
                    // An inner loop starts afresh on every iteration of this one.
                    pending.extend((place != root).then(|| (place.0, caller.inputs[variable])));
                }
            }
            match graph
                .producer(value)
                .map(|id| graph.op(id))
                .filter(|op| !is_choice(op.code))
            {
                Some(inner) if inner.code == Code::While => {
                    let (body, variable) = (
                        inner.loop_parts()[1],
                        inner.outputs.iter().position(|&own| own == value),
                    );
                    pending.extend(variable.map(|own| (body, module.graphs[body].inputs[own])));
                    pending.push(decision(inner));
                }
                Some(source) => {
                    pending.extend(source.inputs.iter().map(|&input| (index, input)));
                    let results = |(_, callee): (_, usize)| {
                        module.graphs[callee]
                            .outputs()
                            .iter()
                            .map(move |&own| (callee, own))
                    };
                    pending.extend(source.callees().flat_map(results));
                }
                None => {}
            }
        }
        steering.extend(seen);
    }
    steering
}

impl Plan<'_> {
    /// `None` if no tensor of the op can be stored.
    pub(super) fn call_ports(&self, index: usize, op: &Op) -> Option<Ports> {
        // A graph with several callers would need the same parameters from all.
        if op.callees().any(|(_, callee)| self.callers[callee] > 1) {
            return None;
        }
        let ports = if op.code == Code::While {
            self.loop_ports(op)
        } else {
            self.branch_ports(index, op)?
        };
        ports
            .inputs
            .iter()
            .chain(&ports.outputs)
            .any(Option::is_some)
            .then_some(ports)
    }

    /// Whether the op passes on a float tensor, even when it is chosen.
    pub fn passes_floats(&self, (index, id): Place) -> bool {
        let (graph, op) = (&self.module.graphs[index], self.module.graphs[index].op(id));
        let is_call = matches!(op.code, Code::While | Code::If);
        is_call
            .then(|| self.call_ports(index, op))
            .flatten()
            .is_some_and(|ports| {
                let mut all = op
                    .inputs
                    .iter()
                    .zip(&ports.inputs)
                    .chain(op.outputs.iter().zip(&ports.outputs));
                all.any(|(&value, stored)| is_float(graph, value) && stored.is_none())
            })
    }

    /// An inner loop does not as a whole: each of its variables is stored or not.
    pub(super) fn steers_a_loop(&self, index: usize, op: &Op) -> bool {
        !is_choice(op.code)
            && op.code != Code::While
            && op
                .outputs
                .iter()
                .any(|&output| self.steering.contains(&(index, output)))
    }

    fn passed_range(&self, index: usize, value: Value) -> Option<Range> {
        let is_free = is_float(&self.module.graphs[index], value)
            && !self.steering.contains(&(index, value))
            && !self.exact.contains(&(index, value));
        is_free.then(|| self.range(index, value)).flatten()
    }

    /// The condition sees every value that a variable takes.
    fn loop_ports(&self, op: &Op) -> Ports {
        let [cond, body] = op.loop_parts();
        let (seen, graph) = (&self.module.graphs[cond].inputs, &self.module.graphs[body]);
        let variable = |(&seen, &next): (&Value, &Value)| {
            let range = self
                .passed_range(cond, seen)?
                .union(self.passed_range(body, next)?);
            let prescribed = prescribed_parameters(graph, next, self.dtype)
                .filter(|own| own.covers(range, self.dtype));
            Some(prescribed.unwrap_or_else(|| Parameters::covering(range, self.dtype)))
        };
        let inputs: Vec<_> = seen.iter().zip(graph.outputs()).map(variable).collect();
        Ports {
            outputs: inputs.clone(),
            inputs,
        }
    }

    /// `None` unless the samples have taken both branches.
    fn branch_ports(&self, index: usize, op: &Op) -> Option<Ports> {
        let covering = |ranges: Option<Vec<Range>>| {
            ranges?
                .into_iter()
                .reduce(Range::union)
                .map(|range| Parameters::covering(range, self.dtype))
        };
        let branches = || {
            op.callees()
                .map(|(_, branch)| (branch, &self.module.graphs[branch]))
        };
        let input = |position: usize| {
            let own = self.passed_range(index, op.inputs[position + 1])?;
            let seen =
                branches().map(|(branch, graph)| self.passed_range(branch, graph.inputs[position]));
            covering(seen.chain([Some(own)]).collect())
        };
        let output = |position: usize| {
            covering(
                branches()
                    .map(|(branch, graph)| self.passed_range(branch, graph.outputs()[position]))
                    .collect(),
            )
        };
        let inputs = [None]
            .into_iter()
            .chain((0..op.inputs.len().checked_sub(1)?).map(input))
            .collect();
        Some(Ports {
            inputs,
            outputs: (0..op.outputs.len()).map(output).collect(),
        })
    }

    /// The ports of each graph that a chosen op runs.
    pub(super) fn callee_ports(&self, chosen: &FxHashSet<Place>) -> FxHashMap<usize, Ports> {
        let mut all = FxHashMap::default();
        for ((index, _), _, op) in places(self.module)
            .filter(|(place, _, op)| op.callees().next().is_some() && chosen.contains(place))
        {
            let Ports { inputs, outputs } = self.call_ports(index, op).unwrap_or_default();
            if op.code == Code::While {
                let [cond, body] = op.loop_parts();
                all.insert(
                    cond,
                    Ports {
                        inputs: inputs.clone(),
                        outputs: Vec::new(),
                    },
                );
                all.insert(body, Ports { inputs, outputs });
            } else {
                let ports = Ports {
                    inputs: inputs.into_iter().skip(1).collect(),
                    outputs,
                };
                all.extend(op.callees().map(|(_, branch)| (branch, ports.clone())));
            }
        }
        all
    }
}

/// Those that the kernel of a tensor's op gives it whatever its range.
fn prescribed_parameters(graph: &Graph, value: Value, dtype: DType) -> Option<Parameters> {
    match kernels::kernel(graph.op(graph.producer(value)?))?.rule {
        Rule::Fixed(scale, zero_point) => Some(Parameters::fixed(scale, zero_point, dtype)),
        _ => None,
    }
}

impl Rebuild<'_> {
    pub(super) fn call(&mut self, op: &Op, attrs: Attrs) -> Result<()> {
        let ports = self.plan.call_ports(self.index, op).unwrap_or_default();
        let inputs = self.passed(&op.inputs, &ports.inputs)?;
        self.emit(op, &inputs, attrs, &ports.outputs);
        Ok(())
    }

    pub(super) fn passed(
        &mut self,
        values: &[Value],
        stored: &[Option<Parameters>],
    ) -> Result<Vec<Value>> {
        let form =
            |(position, &value): (usize, &Value)| match stored.get(position).copied().flatten() {
                Some(parameters) => self.stored_as(value, parameters),
                None => self.plain(value),
            };
        values.iter().enumerate().map(form).collect()
    }

    /// The results of a graph that an op runs. The kernels need apart what `conform` has kept apart, and a trained
    /// range would join it again, as it leaves no op behind.
    pub(super) fn passed_back(&mut self, ports: &Ports) -> Result<Vec<Value>> {
        let (old, mut results) = (
            self.old.outputs(),
            self.passed(self.old.outputs(), &ports.outputs)?,
        );
        for position in 0..results.len() {
            let is_trained = |id: OpId| kernels::is_trained_range(self.old.op(id));
            let is_shared = self.b.inputs.contains(&results[position])
                || results
                    .iter()
                    .filter(|&&other| other == results[position])
                    .count()
                    > 1;
            if let Some(&Some(parameters)) = ports.outputs.get(position)
                && is_shared
                && self.old.producer(old[position]).is_some_and(is_trained)
            {
                results[position] = self.convert(results[position], parameters, self.plan.dtype)?;
            }
        }
        Ok(results)
    }
}

//! Tells whether two signatures compute the same results.
//!
//! Both are walked in step, from their outputs back to their inputs. Two nodes match if they have the same op and
//! attributes and their operands match. Two functions match if their bodies do, whatever they are called. The answer errs
//! towards "no": equal results from different graphs are not recognized.

use super::library::Library;
use super::proto::AttrEntry;
use super::proto::attr_value::Value;
use super::{Function, Node, Port, Signature};
use rustc_hash::{FxHashMap, FxHashSet};

pub fn compute_alike(
    first: &Signature,
    second: &Signature,
    root: &Function,
    library: &Library,
) -> bool {
    if !have_one_interface(first, second) {
        return false;
    }
    let mut comparison = Comparison {
        library,
        pending_functions: Vec::new(),
    };
    let inputs = first.inputs.iter().zip(&second.inputs);
    let outputs = first.outputs.iter().zip(&second.outputs);
    let inputs = inputs
        .map(|(first, second)| (first.port, second.port))
        .collect();
    let outputs = outputs.map(|(first, second)| (first.1, second.1)).collect();
    comparison.graphs_match([root, root], &inputs, outputs) && comparison.functions_match()
}

fn have_one_interface(first: &Signature, second: &Signature) -> bool {
    let inputs = |signature: &Signature| -> Vec<_> {
        let feeds = signature.inputs.iter();
        feeds
            .map(|feed| {
                (
                    feed.name.clone(),
                    feed.dtype,
                    feed.shape.clone().map(|shape| shape.0),
                )
            })
            .collect()
    };
    let outputs = |signature: &Signature| -> Vec<_> {
        signature
            .outputs
            .iter()
            .map(|(name, _)| name.clone())
            .collect()
    };
    inputs(first) == inputs(second) && outputs(first) == outputs(second)
}

struct Comparison<'a> {
    library: &'a Library,
    /// The names of functions that must match for the nodes seen so far to match.
    pending_functions: Vec<[String; 2]>,
}

impl Comparison<'_> {
    /// `inputs` gives, for each input of the first graph, the one that stands for it in the second.
    fn graphs_match(
        &mut self,
        graphs: [&Function; 2],
        inputs: &FxHashMap<Port, Port>,
        mut pending: Vec<(Port, Port)>,
    ) -> bool {
        let second_inputs: FxHashSet<_> = inputs.values().collect();
        // Each node has one partner, since one random draw that is read twice differs from two draws.
        let mut partners = [FxHashMap::default(), FxHashMap::default()];
        while let Some((first, second)) = pending.pop() {
            if inputs.contains_key(&first) || second_inputs.contains(&second) {
                if inputs.get(&first) != Some(&second) {
                    return false;
                }
                continue;
            }
            if first.output != second.output {
                return false;
            }
            match (
                partners[0].insert(first.node, second.node),
                partners[1].insert(second.node, first.node),
            ) {
                (None, None) => {}
                earlier if earlier == (Some(second.node), Some(first.node)) => continue,
                _ => return false,
            }

            let first = &graphs[0].nodes[first.node];
            let second = &graphs[1].nodes[second.node];
            if !self.nodes_match(first, second) {
                return false;
            }
            pending.extend(sources(first).zip(sources(second)));
        }
        true
    }

    fn nodes_match(&mut self, first: &Node, second: &Node) -> bool {
        // A variable or a table with no shared name is known by its node's name.
        let is_resource = first.is_variable() || first.op.contains("HashTable");
        if is_resource && first.resource_name() != second.resource_name() {
            return false;
        }
        first.op == second.op
            && first.inputs.len() == second.inputs.len()
            && first.controls.len() == second.controls.len()
            && self.attrs_match(&first.attrs, &second.attrs)
    }

    fn attrs_match(&mut self, first: &[AttrEntry], second: &[AttrEntry]) -> bool {
        let first = by_name(first);
        let second = by_name(second);
        first.len() == second.len()
            && first.iter().all(|(name, own)| {
                second
                    .get(name)
                    .is_some_and(|other| self.values_match(own, other))
            })
    }

    fn values_match(&mut self, first: &Value, second: &Value) -> bool {
        let (Value::Func(first), Value::Func(second)) = (first, second) else {
            return first == second;
        };
        self.pending_functions
            .push([first.name.clone(), second.name.clone()]);
        first.attr == second.attr
    }

    fn functions_match(&mut self) -> bool {
        let mut seen = FxHashSet::default();
        while let Some(names) = self.pending_functions.pop() {
            if names[0] == names[1] || !seen.insert(names.clone()) {
                continue;
            }
            let [Ok(first), Ok(second)] = names.map(|name| self.library.function(&name)) else {
                return false;
            };
            if !self.bodies_match(&first, &second) {
                return false;
            }
        }
        true
    }

    fn bodies_match(&mut self, first: &Function, second: &Function) -> bool {
        let counts = |function: &Function| {
            [
                function.arity,
                function.results.len(),
                function.effects.len(),
            ]
        };
        if counts(first) != counts(second) || first.annotation() != second.annotation() {
            return false;
        }
        let arguments = (0..first.arity)
            .map(Port::first)
            .map(|port| (port, port))
            .collect();
        let ends = ends(first).zip(ends(second)).collect();
        self.graphs_match([first, second], &arguments, ends)
    }
}

/// A node's operands, then the nodes that must run before it.
fn sources(node: &Node) -> impl Iterator<Item = Port> {
    let controls = node.controls.iter().copied().map(Port::first);
    node.inputs.iter().copied().chain(controls)
}

/// A function's results, then its effects.
fn ends(function: &Function) -> impl Iterator<Item = Port> {
    let effects = function.effects.iter().copied().map(Port::first);
    function.results.iter().copied().chain(effects)
}

/// Attributes that start with an underscore are TensorFlow's own notes on a node.
fn by_name(attrs: &[AttrEntry]) -> FxHashMap<&str, &Value> {
    let meaningful = attrs.iter().filter(|entry| !entry.key.starts_with('_'));
    meaningful
        .filter_map(|entry| Some((entry.key.as_str(), entry.value.as_ref()?.value.as_ref()?)))
        .collect()
}

//! Gives a new model the order and the tensor names of one that apps already use.

use crate::error::{error, listed};
use crate::ir::{Graph, Module, Value};
use anyhow::Result;

pub fn imitate(module: &mut Module, old: &Module) -> Result<()> {
    let is_only = module.entries.len() == 1 && old.entries.len() == 1;
    let mut matched = Vec::new();
    for model in &old.entries {
        let Some(position) = module
            .entries
            .iter()
            .position(|entry| is_only || entry.key == model.key)
        else {
            return Err(error!(
                InvalidOptions,
                "--match: the new model lacks the signature {}",
                listed(&model.key)
            ));
        };
        let mut entry = module.entries.remove(position);
        let (graph, old_graph) = (&mut module.graphs[entry.graph], &old.graphs[model.graph]);
        let (inputs, outputs) = (graph.inputs.clone(), graph.outputs().to_vec());
        let outputs = reorder(
            graph,
            &outputs,
            &mut entry.outputs,
            &model.outputs,
            (old_graph, old_graph.outputs()),
        )?;
        graph.inputs = reorder(
            graph,
            &inputs,
            &mut entry.inputs,
            &model.inputs,
            (old_graph, &old_graph.inputs),
        )?;
        graph.set_outputs(&outputs);
        matched.push(entry);
    }
    module.entries.splice(0..0, matched);
    module.compact();
    Ok(())
}

/// Puts `names` into the order of `wanted`, and returns `values` in that order, named as the old tensors are.
fn reorder(
    graph: &mut Graph,
    values: &[Value],
    names: &mut Vec<String>,
    wanted: &[String],
    old: (&Graph, &[Value]),
) -> Result<Vec<Value>> {
    let position = |name: &String| {
        names
            .iter()
            .position(|own| own == name)
            .or((names.len() == 1).then_some(0))
    };
    let Some(order) = wanted
        .iter()
        .map(position)
        .collect::<Option<Vec<_>>>()
        .filter(|order| order.len() == names.len())
    else {
        return Err(error!(
            InvalidOptions,
            "--match: the old file has {}, and the new model {}",
            listed(wanted),
            listed(&*names)
        ));
    };
    *names = order
        .iter()
        .map(|&position| names[position].clone())
        .collect();
    for (&position, &model) in order.iter().zip(old.1) {
        old.0
            .value_name(model)
            .into_iter()
            .for_each(|name| graph.set_value_name(values[position], name.into()));
    }
    Ok(order.into_iter().map(|position| values[position]).collect())
}

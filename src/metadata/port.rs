//! The inputs and outputs that metadata describes: those of the first subgraph.

use super::request::Given;
use crate::error::{listed, printable, suggestion};
use crate::ir::{Graph, Module, Value};
use crate::tensor::DType;
use anyhow::Result;
use std::fmt;

#[derive(Clone, Copy)]
pub struct Port<'a> {
    pub graph: &'a Graph,
    pub name: &'a str,
    pub value: Value,
}

impl<'a> Port<'a> {
    pub fn inputs(module: &'a Module) -> Vec<Port<'a>> {
        let entry = &module.entries[0];
        let graph = &module.graphs[entry.graph];
        Port::all(graph, &entry.inputs, &graph.inputs)
    }

    pub fn outputs(module: &'a Module) -> Vec<Port<'a>> {
        let entry = &module.entries[0];
        let graph = &module.graphs[entry.graph];
        Port::all(graph, &entry.outputs, graph.outputs())
    }

    fn all(graph: &'a Graph, names: &'a [String], values: &[Value]) -> Vec<Port<'a>> {
        names
            .iter()
            .zip(values)
            .map(|(name, &value)| Port { graph, name, value })
            .collect()
    }

    pub fn dtype(&self) -> DType {
        self.graph.dtype(self.value)
    }

    /// -1 for an open size, and none for an open rank.
    pub fn sizes(&self) -> Vec<i64> {
        self.graph.ty(self.value).sizes().unwrap_or_default()
    }

    /// The size of the last axis, if it is known.
    pub fn depth(&self) -> Option<usize> {
        usize::try_from(*self.sizes().last()?).ok()
    }
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "'{}'", printable(self.name))
    }
}

/// What the request says of each port, which it may call by its name in the signature or by its tensor's.
pub fn by_port<T: Clone + Default>(ports: &[Port], named: &[Given<(String, T)>]) -> Result<Vec<T>> {
    let mut found = vec![None; ports.len()];
    for given in named {
        let (name, settings) = &given.value;
        let position = position_of(ports, name).map_err(|problem| given.error(problem))?;
        if found[position].replace(settings.clone()).is_some() {
            return Err(given.error(format!(
                "it describes {} a second time; keep one",
                ports[position]
            )));
        }
    }
    Ok(found.into_iter().map(Option::unwrap_or_default).collect())
}

fn position_of(ports: &[Port], name: &str) -> Result<usize, String> {
    let by_signature = ports.iter().position(|port| port.name == name);
    let by_tensor = || {
        ports
            .iter()
            .position(|port| port.graph.value_name(port.value) == Some(name))
    };
    by_signature.or_else(by_tensor).ok_or_else(|| {
        let names = ports.iter().map(|port| port.name);
        let nearest = suggestion(name, names.clone());
        format!(
            "the model has no such tensor; it has {}{nearest}",
            listed(names)
        )
    })
}

/// The ports that a key at the top of the JSON could mean.
pub struct Candidates<'a, S> {
    /// What the request says of every port.
    pub settings: &'a mut [S],
    pub positions: Vec<usize>,
    /// "inputs" or "outputs".
    pub section: &'static str,
}

impl<S> Candidates<'_, S> {
    /// Gives a key from the top of the JSON to the only candidate.
    pub fn inherit<T: Clone>(
        &mut self,
        top: &Option<Given<T>>,
        field: fn(&mut S) -> &mut Option<Given<T>>,
    ) -> Result<()> {
        let Some(given) = top else { return Ok(()) };
        let &[only] = &self.positions[..] else {
            let section = self.section;
            return Err(given.error(format!(
                "the model has {} {section} that it could mean\nput it under the one that it is for, as in \
                 {{\"{section}\": {{\"NAME\": {{\"{}\": ...}}}}}}",
                self.positions.len(),
                given.key
            )));
        };
        match field(&mut self.settings[only]).replace(given.clone()) {
            Some(earlier) => Err(earlier.error(format!("'{}' says this too; keep one", given.key))),
            None => Ok(()),
        }
    }
}

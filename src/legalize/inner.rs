//! Finds the nodes inside a SavedModel's functions by the names that messages and tensors give them.

use super::Item;
use crate::error::{error, printable, suggestion};
use crate::ir::Origin;
use crate::tf::split_tensor_name;
use anyhow::{Result, bail};

/// Every node that was lowered, with its results.
#[derive(Default)]
pub(super) struct Nodes(Vec<LoweredNode>);

struct LoweredNode {
    path: String,
    results: Vec<Item>,
}

impl Nodes {
    pub fn add(&mut self, origin: &Origin, results: Vec<Item>) {
        self.0.push(LoweredNode {
            path: origin.path(),
            results,
        });
    }

    /// `name` is a node's path, or its end, and perhaps `:1` for a result other than the first.
    pub fn find(&self, name: &str) -> Result<Item> {
        let (path, output) = split_tensor_name(name);
        let mut found = Vec::new();
        for node in self.matching(path) {
            found.extend(node.results.get(output));
        }
        found.dedup();

        let name = printable(name);
        match found[..] {
            [only] => Ok(only.clone()),
            [] => {
                let hint = suggestion(path, self.0.iter().map(|node| node.path.as_str()));
                let advice = "`tf2lite inspect` lists the model's inputs and outputs";
                bail!(error!(
                    InvalidOptions,
                    "--outputs: there is no tensor '{name}' outside loops and branches{hint}\n{advice}"
                ))
            }
            _ => bail!(error!(
                InvalidOptions,
                "--outputs: several nodes are called '{name}'\ngive more of its path, or name another"
            )),
        }
    }

    /// The nodes with just this path, or else those whose paths end in it.
    fn matching(&self, path: &str) -> Vec<&LoweredNode> {
        let exact: Vec<_> = self.0.iter().filter(|node| node.path == path).collect();
        if !exact.is_empty() {
            return exact;
        }

        let end = format!("/{path}");
        self.0
            .iter()
            .filter(|node| node.path.ends_with(&end))
            .collect()
    }
}

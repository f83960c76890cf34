//! Finds the nodes inside a SavedModel's functions by the names that messages and tensors give them.

use super::Item;
use crate::error::{error, printable, suggestion};
use crate::ir::Origin;
use crate::tf::split_tensor_name;
use anyhow::{Result, bail};

/// Every node that was lowered, with its results.
#[derive(Default)]
pub(super) struct Nodes(Vec<(String, Vec<Item>)>);

impl Nodes {
    pub fn add(&mut self, origin: &Origin, results: Vec<Item>) {
        self.0.push((origin.path(), results));
    }

    /// `name` is a node's path, or its end, and perhaps `:1` for a result other than the first.
    pub fn find(&self, name: &str) -> Result<Item> {
        let (node, output) = split_tensor_name(name);
        let with_path = |fits: &dyn Fn(&str) -> bool| {
            self.0
                .iter()
                .filter(|(path, _)| fits(path))
                .collect::<Vec<_>>()
        };
        let (whole, end) = (
            with_path(&|path| path == node),
            with_path(&|path| path.ends_with(&format!("/{node}"))),
        );
        let mut found: Vec<_> = if whole.is_empty() { end } else { whole }
            .iter()
            .filter_map(|(_, results)| results.get(output))
            .collect();
        found.dedup();
        let name = printable(name);
        match found[..] {
            [only] => Ok(only.clone()),
            [] => {
                let hint = suggestion(node, self.0.iter().map(|(path, _)| path.as_str()));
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
}

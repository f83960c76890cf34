//! The state of a streaming model, which it gives as an output and takes back as an input of its next call.

use super::cut::fits;
use super::names::input_array;
use super::{Columns, fed_type};
use crate::error::{error, listed, printable, suggestion};
use crate::ir::{Entry, Graph, Module, Type};
use crate::tensor::Tensor;
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

/// Which outputs feed which inputs. The two may belong to different signatures.
#[derive(Clone, Default)]
pub struct Feedback(Vec<Link>);

/// The names as the module spells them.
#[derive(Clone)]
struct Link {
    output: String,
    input: String,
}

/// What one model has left for its next calls, by the input's name.
pub struct Carried<'a> {
    feedback: &'a Feedback,
    states: FxHashMap<&'a str, Tensor>,
}

impl Feedback {
    /// `links` has an output's name, then an input's.
    pub fn new(module: &Module, links: &[(String, String)]) -> Result<Feedback> {
        let outputs = module.entries.iter().flat_map(|entry| &entry.outputs);
        let inputs = module.entries.iter().flat_map(|entry| &entry.inputs);
        let mut resolved = Vec::new();
        for (output, input) in links {
            resolved.push(Link {
                output: port_name(output, "outputs", outputs.clone())?,
                input: port_name(input, "inputs", inputs.clone())?,
            });
        }

        let feedback = Feedback(resolved);
        for entry in &module.entries {
            feedback.check_one_source(entry)?;
        }
        Ok(feedback)
    }

    fn check_one_source(&self, entry: &Entry) -> Result<()> {
        let mut sources = FxHashMap::default();
        for link in &self.0 {
            if entry.outputs.contains(&link.output) {
                let source = *sources.entry(&link.input).or_insert(&link.output);
                ensure!(
                    *source == link.output,
                    error!(
                        InvalidOptions,
                        "--feedback: two outputs feed input '{}'",
                        printable(&link.input)
                    )
                );
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn feeds(&self, input: &str) -> bool {
        self.0.iter().any(|link| link.input == input)
    }

    /// A sequence at its start.
    pub fn start(&self) -> Carried<'_> {
        Carried {
            feedback: self,
            states: FxHashMap::default(),
        }
    }

    /// `columns`, with zeros as the first value of each state that they have no array for.
    pub fn completed(&self, columns: &Columns, entry: &Entry, types: &[Type]) -> Result<Columns> {
        let mut arrays = columns.0.clone();
        let (states, others): (Vec<_>, Vec<_>) =
            (0..entry.inputs.len()).partition(|&position| self.feeds(&entry.inputs[position]));

        // A lone array without a name is for the one input that needs data.
        if let ([(name, _)], [only], [_, ..]) = (&mut arrays[..], &others[..], &states[..])
            && matches!(name.as_str(), "" | "arr_0")
        {
            *name = format!("in:{}", entry.inputs[*only]);
        }
        for position in states {
            if input_array(&arrays, entry, position).is_err() {
                let name = &entry.inputs[position];
                let zeros = first_state(name, &types[position])?;
                arrays.push((format!("in:{name}"), zeros.into()));
            }
        }
        Ok(Columns(arrays))
    }
}

/// A graph's tensor may be named without its ":0".
fn port_name<'a>(
    given: &str,
    side: &str,
    ports: impl Iterator<Item = &'a String> + Clone,
) -> Result<String> {
    let is_meant = |port: &&String| port.trim_end_matches(":0") == given.trim_end_matches(":0");
    ports.clone().find(is_meant).cloned().ok_or_else(|| {
        error!(
            InvalidOptions,
            "--feedback OUTPUT=INPUT: '{}' is not among the {side} {}{}",
            printable(given),
            listed(ports.clone()),
            suggestion(given, ports.map(String::as_str))
        )
    })
}

/// Zeros, for a batch of one.
fn first_state(name: &str, ty: &Type) -> Result<Tensor> {
    let sizes = ty.sizes();
    let Some(sizes) = sizes.filter(|sizes| sizes.iter().skip(1).all(|&size| size >= 0)) else {
        return Err(error!(
            InvalidOptions,
            "input '{}' has open sizes, so its first value is unknown\ngive that value as an array in the data",
            printable(name)
        ));
    };
    let shape: Vec<_> = sizes
        .iter()
        .map(|size| size.unsigned_abs() as usize)
        .collect();
    Tensor::checked_zeros(ty.dtype, &shape)
}

impl Carried<'_> {
    /// `inputs`, with the states that earlier calls have left in place of the data's.
    pub fn fed(&self, graph: &Graph, entry: &Entry, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut inputs = inputs.to_vec();
        for (position, name) in entry.inputs.iter().enumerate() {
            let Some(state) = self.states.get(name.as_str()) else {
                continue;
            };
            let ty = fed_type(graph, graph.inputs[position]);
            ensure!(
                state.dtype() == ty.dtype && fits(state.shape(), &ty),
                error!(
                    InvalidOptions,
                    "--feedback: input '{}' takes {ty}, but its output gives {}{:?}",
                    printable(name),
                    state.dtype(),
                    state.shape()
                )
            );
            inputs[position] = state.clone();
        }
        Ok(inputs)
    }

    /// Notes what a call has given for the output called `name`.
    pub fn keep(&mut self, name: &str, tensor: &Tensor) {
        for link in self.feedback.0.iter().filter(|link| link.output == name) {
            self.states.insert(&link.input, tensor.clone());
        }
    }
}

//! One signature of each model, and how the two have agreed so far.

use crate::check::Agreement;
use crate::check::interface::port_pairs;
use crate::check::layers::Layers;
use crate::data;
use crate::error::{error, listed, printable};
use crate::eval::{Figure, Noise, OutputKind, OutputPair, Outputs, output_kinds};
use crate::ir::{Dim, Entry, Graph, Module, Type, Value};
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

pub struct Side<'a> {
    /// The entry's position in its module.
    pub position: usize,
    pub entry: &'a Entry,
    pub graph: &'a Graph,
}

impl<'a> Side<'a> {
    fn new(module: &'a Module, entry: &'a Entry) -> Self {
        let mut entries = module.entries.iter();
        let position = entries.position(|own| std::ptr::eq(own, entry));
        Side {
            position: position.expect("the entry is the module's"),
            entry,
            graph: &module.graphs[entry.graph],
        }
    }
}

/// Whatever is listed by input or by output is in the first model's order.
pub struct Pair<'a> {
    pub first: Side<'a>,
    pub second: Side<'a>,
    /// What both models take: the second fixes the sizes that the first leaves open.
    pub input_types: Vec<Type>,
    /// The positions of the second model's ports.
    pub second_inputs: Vec<usize>,
    pub second_outputs: Vec<Option<usize>>,

    pub has_detections: bool,

    outputs: Outputs,
    /// The second model's outputs against those in the data.
    pub expected: Outputs,
    pub layers: Layers,
    /// Why the second model failed on inputs that the first takes.
    pub failure: Option<String>,
}

impl<'a> Pair<'a> {
    pub fn new(modules: [&'a Module; 2], entries: [&'a Entry; 2]) -> Result<Self> {
        let first = Side::new(modules[0], entries[0]);
        let second = Side::new(modules[1], entries[1]);
        ensure!(
            first.entry.inputs.len() == second.entry.inputs.len(),
            "the models take different numbers of inputs"
        );

        let input_pairs = port_pairs(&first.entry.inputs, &second.entry.inputs);
        let second_inputs: Vec<_> = input_pairs.iter().map(|&(_, other)| other).collect();
        let mut input_types = data::fed_types(first.graph);
        for (ty, &other) in input_types.iter_mut().zip(&second_inputs) {
            let other = second.graph.ty(second.graph.inputs[other]);
            if let Some(merged) = ty.merge(&other.with_dtype(ty.dtype)) {
                *ty = merged;
            }
        }

        let mut second_outputs = vec![None; first.entry.outputs.len()];
        let mut kinds = output_kinds(modules[0], first.entry.graph);
        let second_kinds = output_kinds(modules[1], second.entry.graph);
        for (own, other) in port_pairs(&first.entry.outputs, &second.entry.outputs) {
            second_outputs[own] = Some(other);
            // An unoptimized source may hide what its conversion shows.
            if kinds[own] == OutputKind::Other || second_kinds[other] == OutputKind::Detections {
                kinds[own] = second_kinds[other];
            }
        }

        Ok(Pair {
            first,
            second,
            input_types,
            second_inputs,
            second_outputs,
            has_detections: kinds.contains(&OutputKind::Detections),
            outputs: Outputs::new(kinds.clone()),
            expected: Outputs::new(kinds),
            layers: Layers::default(),
            failure: None,
        })
    }

    /// Pairs the inputs of `first`, which is any edition of the first model's graph, with the second's.
    pub fn input_values(&self, first: &Graph) -> Vec<(Value, Value)> {
        let positions = self.second_inputs.iter();
        let others = positions.map(|&other| self.second.graph.inputs[other]);
        first.inputs.iter().copied().zip(others).collect()
    }

    pub fn in_second_order(&self, inputs: Vec<Tensor>) -> Vec<Tensor> {
        let mut reordered = inputs.clone();
        for (input, &other) in inputs.into_iter().zip(&self.second_inputs) {
            reordered[other] = input;
        }
        reordered
    }

    pub fn in_first_order(&self, outputs: &[Tensor]) -> Vec<Option<Tensor>> {
        let output = |other: &Option<usize>| Some(outputs[(*other)?].clone());
        self.second_outputs.iter().map(output).collect()
    }

    pub fn add_outputs(
        &mut self,
        wanted: &[Tensor],
        found: &[Option<Tensor>],
        labels: Option<&Tensor>,
    ) {
        let pair = |(wanted, found): (&Tensor, &Option<Tensor>)| {
            Some(OutputPair {
                wanted: wanted.clone(),
                found: found.clone()?,
            })
        };
        self.outputs
            .add(wanted.iter().zip(found).map(pair).collect(), labels);
    }

    pub fn has_only_nan_output(&self) -> bool {
        let mut figures = self.outputs.figures().flatten();
        figures.any(|figure| figure.is_all_nan)
    }

    /// Each name starts with `scope`.
    pub fn output_agreements(&self, scope: &str) -> Vec<Agreement> {
        let names = &self.first.entry.outputs;
        let mut agreements = Vec::new();
        let mut add = |name: &str, remark: &str, figure: Figure| {
            agreements.push(Agreement::new(&format!("{scope}{name}{remark}"), figure));
        };

        for (position, figure) in self.outputs.figures().enumerate() {
            if self.second_outputs[position].is_none() {
                add(&names[position], " (missing)", Noise::APART.into());
            } else if self.failure.is_some() {
                let failed = Figure {
                    detail: self.failure.clone(),
                    ..Noise::APART.into()
                };
                add(&names[position], "", failed);
            } else if let Some(figure) = figure {
                add(&names[position], "", figure);
            }
        }
        for (name, figure) in names.iter().zip(self.expected.figures()) {
            if let Some(figure) = figure {
                add(name, " (expected)", figure);
            }
        }
        agreements
    }

    pub fn layer_agreements(&self) -> Vec<Agreement> {
        self.layers.agreements(self.second.graph)
    }
}

/// Narrows the inputs' types to the shapes that the user gives. An empty name means the only input.
pub fn fill_in_shapes(pairs: &mut [Pair], shapes: &[(String, Vec<i64>)]) -> Result<()> {
    for (name, sizes) in shapes {
        let mut is_used = false;
        for pair in pairs.iter_mut() {
            let names = &pair.first.entry.inputs;
            let is_meant = |own: &String| own == name || (name.is_empty() && names.len() == 1);
            if let Some(position) = names.iter().position(is_meant) {
                fill_in(&mut pair.input_types[position], &names[position], sizes)?;
                is_used = true;
            }
        }
        let names = pairs.iter().flat_map(|pair| &pair.first.entry.inputs);
        ensure!(
            is_used,
            error!(
                InvalidOptions,
                "--shape: write NAME=SIZES with one of the inputs {}",
                listed(names)
            )
        );
    }
    Ok(())
}

fn fill_in(ty: &mut Type, name: &str, sizes: &[i64]) -> Result<()> {
    let dims: Vec<_> = sizes.iter().map(|&size| Dim::from_declared(size)).collect();
    *ty = ty.merge(&Type::new(ty.dtype, dims)).ok_or_else(|| {
        error!(
            InvalidOptions,
            "--shape: input '{}' is {ty}, and only its open sizes can be set",
            printable(name)
        )
    })?;
    Ok(())
}

//! Makes the chosen part of a model into a module with one signature.

use super::{Part, ambiguous};
use crate::compose::ports::{InputPort, SIGNATURE_KEY};
use crate::compose::prelude::*;
use crate::compose::state;
use crate::error::error;
use crate::ir::{Entry, Graph, Module, Origin};
use crate::keras::arg::{Arg, FromArg, Masked};
use crate::keras::import::{Importer, LowerTensorFlowOp, Run};
use crate::keras::layer::{Kind, Layer};
use std::collections::{BTreeMap, BTreeSet};

impl Part<'_> {
    /// The inputs as the model declares them.
    pub fn input_ports(&self, lower_tensorflow_op: LowerTensorFlowOp) -> Result<Vec<InputPort>> {
        let mut ports = Vec::new();
        for (name, tensor) in &self.inputs {
            let layer = self.layer_of(*tensor);
            let (dtype, sizes) = match layer.kind {
                Kind::Input => declared_type(layer).with_context(|| format!("input '{name}'"))?,
                _ => self.type_after(layer, lower_tensorflow_op)?,
            };
            ports.push(InputPort {
                name: name.clone(),
                dtype,
                sizes,
            });
        }
        Ok(ports)
    }

    /// Imports what comes before an inner layer, only to learn the type of its result.
    fn type_after(
        &self,
        layer: &Layer,
        lower_tensorflow_op: LowerTensorFlowOp,
    ) -> Result<(DType, Vec<i64>)> {
        let before = self.model.part(&[], std::slice::from_ref(&layer.name))?;
        ensure!(
            before
                .inputs
                .iter()
                .all(|(_, tensor)| matches!(self.layer_of(*tensor).kind, Kind::Input)),
            "one of the model's inputs is no input layer\nsave or download the model again"
        );
        let module = before.import(
            &before.input_ports(lower_tensorflow_op)?,
            lower_tensorflow_op,
        )?;
        let graph = &module.graphs[module.entries[0].graph];
        ensure!(
            graph.outputs().len() == 1,
            error!(
                InvalidOptions,
                "--inputs: layer '{}' has several outputs", layer.name
            )
        );
        let ty = graph.ty(graph.outputs()[0]);
        Ok((ty.dtype, ty.sizes().unwrap_or_default()))
    }

    /// `ports` are from [`Part::input_ports`], with any sizes.
    pub fn import(
        &self,
        ports: &[InputPort],
        lower_tensorflow_op: LowerTensorFlowOp,
    ) -> Result<Module> {
        let watched = self
            .outputs
            .iter()
            .filter_map(|output| Some((std::ptr::from_ref(output.inner_layer?), Vec::new())));
        let importer = Importer {
            version: self.model.version,
            lower_tensorflow_op,
            module: Default::default(),
            tables: Default::default(),
            states: Default::default(),
            watched: watched.collect::<Vec<_>>().into(),
            calls: Default::default(),
        };
        let mut graph = Graph::new("main");
        let mut run = Run::new(&importer, &self.model.root, self.network);
        for ((_, tensor), port) in self.inputs.iter().zip(ports) {
            run.feed(*tensor, graph.add_input(port.ty()?).into());
        }
        let results = run.resolve(
            &mut Builder::new(&mut graph, Origin::default()),
            &self.wanted(),
        )?;
        let (names, values): (Vec<_>, Vec<_>) =
            self.named_results(&results, &importer)?.into_iter().unzip();
        graph.set_outputs(&values);

        let mut module = importer.module.take();
        let entry = Entry {
            key: Some(SIGNATURE_KEY.into()),
            graph: module.add_graph(graph),
            inputs: distinct(ports.iter().map(|port| port.name.clone()).collect()),
            outputs: distinct(names),
        };
        module.entries.push(entry);
        state::run_first(&mut module, initializer(&importer)?);
        module.compact();
        Ok(module)
    }

    fn named_results(&self, results: &Arg, importer: &Importer) -> Result<Vec<(String, Value)>> {
        let watched = importer.watched.borrow();
        let mut watched = watched.iter();
        let mut named = Vec::new();
        for (output, mut result) in self.outputs.iter().zip(results.items()) {
            let name = output
                .name
                .as_ref()
                .unwrap_or(&self.layer_of(output.tensor).name);
            if output.inner_layer.is_some() {
                let Some([only]) = watched.next().map(|(_, results)| &results[..]) else {
                    return Err(ambiguous(name));
                };
                result = only;
            }
            for leaf in result.leaves() {
                named.push((
                    name.clone(),
                    Masked::from_arg(leaf)
                        .with_context(|| format!("output '{name}'"))?
                        .value,
                ));
            }
        }
        ensure!(!named.is_empty(), "the model has no outputs");
        Ok(named)
    }
}

fn declared_type(input: &Layer) -> Result<(DType, Vec<i64>)> {
    if input.flag("sparse", false) || input.flag("ragged", false) {
        unsupported!("it is sparse or ragged\nbuild the model with a dense input");
    }
    let shape = ["batch_shape", "batch_input_shape"]
        .map(|key| input.options.get(key))
        .into_iter()
        .find(|shape| !shape.is_none());
    let shape = shape.context(
        "the file does not give its shape\nstart the model with keras.Input, and save it again",
    )?;
    let size = |size: &Arg| {
        if size.is_none() {
            Ok(-1)
        } else {
            i32::from_arg(size).map(i64::from)
        }
    };
    let dtype = match input.options.get("dtype") {
        Arg::None => DType::F32,
        name => DType::from_arg(name)?,
    };
    Ok((
        dtype,
        shape.items().iter().map(size).collect::<Result<_>>()?,
    ))
}

/// A name that repeats gets `_1`, `_2` and so on, as in Keras.
fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut taken: BTreeSet<_> = names.iter().cloned().collect();
    let mut repeats = BTreeMap::<String, usize>::new();
    for name in &mut names {
        let Some(count) = repeats.get_mut(name) else {
            repeats.insert(name.clone(), 0);
            continue;
        };
        let base = name.clone();
        while !taken.insert(name.clone()) {
            *count += 1;
            *name = format!("{base}_{count}");
        }
    }
    names
}

/// Fills the tables, and clears the states of stateful layers.
fn initializer(importer: &Importer) -> Result<Graph> {
    let mut graph = Graph::new("init");
    let mut b = Builder::new(&mut graph, Origin::default());
    for table in importer.tables.borrow().iter() {
        table.initialize(&mut b)?;
    }
    for state in importer.states.borrow().iter() {
        let zeros = b.constant(Tensor::zeros(
            state.ty.dtype,
            &state.ty.shape().unwrap_or_default(),
        ));
        state.write(&mut b, zeros)?;
    }
    Ok(graph)
}

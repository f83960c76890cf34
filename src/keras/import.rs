//! Calls a model's layers as Keras would, and emits the ops of each.
//!
//! Only the calls that the wanted outputs need are made. They are found depth first, with a stack of their own, since a model
//! may be thousands of layers deep.

use super::arg::{Arg, FromArg, Masked, Reference};
use super::call::Call;
use super::layer::{Kind, Layer, Version};
use super::network::{Arguments, Network, references_in};
use super::registry::Row;
use crate::compose::lookup::Table;
use crate::compose::prelude::*;
use crate::compose::state::Cell as Variable;
use crate::ir::Module;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{Cell, RefCell};

/// Stops models that call each other twice at every level.
const MOST_CALLS: usize = 1_000_000;

/// Emits the ops for one of TensorFlow's nodes, given as JSON. Old files of Keras 2 hold such nodes.
pub type LowerTensorFlowOp = fn(&mut Builder, &serde_json::Value, &[Value]) -> Result<Vec<Value>>;

/// What all the calls of one import share.
pub struct Importer {
    pub version: Version,
    pub lower_tensorflow_op: LowerTensorFlowOp,
    pub module: RefCell<Module>,
    /// Both get their first contents before the first call of the model.
    pub tables: RefCell<Vec<Table>>,
    pub states: RefCell<Vec<Variable>>,
    /// The layers inside models whose results are wanted, and their results so far.
    pub watched: RefCell<Vec<(*const Layer, Vec<Arg>)>>,
    pub calls: Cell<usize>,
}

impl Importer {
    pub fn invoke(&self, b: &mut Builder, layer: &Layer, arguments: Arguments) -> Result<Arg> {
        self.calls.set(self.calls.get() + 1);
        crate::budget::check()?;
        if self.calls.get() > MOST_CALLS {
            unsupported!("the model is past the limit of {MOST_CALLS} calls of layers");
        }

        let inner = b
            .origin
            .child(layer.name.as_str().into(), layer.class.as_str().into());
        let outer = std::mem::replace(&mut b.origin, inner);
        let result = self
            .lower(b, layer, arguments)
            .with_context(|| format!("layer '{}' ({})", layer.name, layer.class));
        b.origin = outer;

        let result = result?;
        for (_, results) in self
            .watched
            .borrow_mut()
            .iter_mut()
            .filter(|(own, _)| std::ptr::eq(*own, layer))
        {
            results.push(result.clone());
        }
        Ok(result)
    }

    fn lower(&self, b: &mut Builder, layer: &Layer, arguments: Arguments) -> Result<Arg> {
        if let Some(problem) = &layer.weights.problem {
            bail!("{problem}\nsave the model again");
        }
        // In Keras 3, the model's own `training` overrides a call's.
        if self.version < Version::Keras3
            && arguments
                .named
                .contains(&("training".into(), Arg::Bool(true)))
        {
            unsupported!(
                "it is called with training=True\nbuild the model without that, or export a SavedModel"
            );
        }
        match &layer.kind {
            Kind::Builtin(row) => self.lower_row(b, layer, row, arguments),
            Kind::Model(network) => self.lower_model(b, layer, network, &arguments),
            Kind::Input => bail!("it is not among the model's inputs"),
            Kind::Code | Kind::Unknown => unsupported!("it is no layer that tf2lite knows"),
        }
    }

    fn lower_row(
        &self,
        b: &mut Builder,
        layer: &Layer,
        row: &'static Row,
        mut arguments: Arguments,
    ) -> Result<Arg> {
        if row.parameters.starts_with('*') {
            arguments.positional = vec![Arg::List(arguments.positional)];
        }
        let call = Call::new(self, layer, row, &arguments)?;
        let mut result = (row.lower)(b, &call)?;
        if let Arg::Tensor(tensor) = &mut result
            && row
                .passes_mask_from
                .is_some_and(|first| self.version >= first)
        {
            tensor.mask = call.mask(b)?;
        }
        call.check_all_read()?;
        Ok(result)
    }

    fn lower_model(
        &self,
        b: &mut Builder,
        model: &Layer,
        network: &Network,
        arguments: &Arguments,
    ) -> Result<Arg> {
        let given = arguments
            .positional
            .first()
            .context("it is called with no input")?;
        let mut run = Run::new(self, model, network);
        let ports = references_in(&network.inputs);
        if let [only] = ports[..]
            && only.output == Reference::WHOLE
            && given.leaves().len() > 1
        {
            run.feed(only, given.clone());
            return run.resolve(b, &network.outputs);
        }

        let tensors = given.leaves();
        ensure!(
            tensors.len() == ports.len(),
            "it takes {} inputs, and is given {}",
            ports.len(),
            tensors.len()
        );
        let masks = arguments
            .named
            .iter()
            .find(|(name, _)| name == "mask")
            .map(|(_, masks)| masks.leaves());
        for (position, (port, tensor)) in ports.into_iter().zip(tensors).enumerate() {
            let mut tensor = Masked::from_arg(tensor)?;
            if let Some(Arg::Tensor(mask)) = masks.as_ref().and_then(|masks| masks.get(position)) {
                tensor.mask = Some(mask.value);
            }
            // A functional model casts what it is given. A Sequential's input is only what it was first called with.
            if port.output != Reference::WHOLE
                && let Ok(dtype) = DType::from_arg(model.children[port.layer].options.get("dtype"))
            {
                tensor.value = b.cast(tensor.value, dtype)?;
            }
            run.feed(port, tensor.into());
        }
        run.resolve(b, &network.outputs)
    }
}

/// One call of a model.
pub struct Run<'a> {
    importer: &'a Importer,
    model: &'a Layer,
    network: &'a Network,
    /// By layer and call.
    results: FxHashMap<(usize, usize), Arg>,
}

impl<'a> Run<'a> {
    pub fn new(importer: &'a Importer, model: &'a Layer, network: &'a Network) -> Run<'a> {
        Run {
            importer,
            model,
            network,
            results: FxHashMap::default(),
        }
    }

    pub fn feed(&mut self, port: Reference, value: Arg) {
        self.results.insert((port.layer, port.call), value);
    }

    /// `wanted`, with tensors for its references.
    pub fn resolve(&mut self, b: &mut Builder, wanted: &Arg) -> Result<Arg> {
        let is_fed = |call| self.results.contains_key(&call);
        for (layer, call) in needed_calls(self.network, wanted, is_fed) {
            let own = &self.model.children[layer];
            let arguments = self.network.calls[layer]
                .get(call)
                .cloned()
                .unwrap_or_default();
            let arguments = arguments
                .map(&mut |part| self.look_up(part))
                .with_context(|| format!("layer '{}'", own.name))?;
            let result = self.importer.invoke(b, own, arguments)?;
            self.results.insert((layer, call), result);
        }
        wanted.map(&mut |part| self.look_up(part))
    }

    fn look_up(&self, part: &Arg) -> Result<Option<Arg>> {
        let Arg::Reference(reference) = part else {
            return Ok(None);
        };
        let name = &self.model.children[reference.layer].name;
        let result = self
            .results
            .get(&(reference.layer, reference.call))
            .context("it depends on its own result")?;
        if reference.output == Reference::WHOLE {
            return Ok(Some(result.clone()));
        }
        let output = result.leaves().get(reference.output).copied().cloned();
        output
            .with_context(|| format!("layer '{name}' has no output {}", reference.output))
            .map(Some)
    }
}

/// The layers and calls that `wanted` needs, each after those that it needs itself.
pub fn needed_calls(
    network: &Network,
    wanted: &Arg,
    is_fed: impl Fn((usize, usize)) -> bool,
) -> Vec<(usize, usize)> {
    let mut order = Vec::new();
    let mut opened = FxHashSet::default();
    let unopened = |references: Vec<Reference>| {
        references
            .into_iter()
            .rev()
            .map(|own| ((own.layer, own.call), false))
    };
    let mut stack: Vec<_> = unopened(references_in(wanted)).collect();
    while let Some((key @ (layer, call), is_ready)) = stack.pop() {
        if is_ready {
            order.push(key);
        } else if !is_fed(key) && opened.insert(key) {
            stack.push((key, true));
            stack.extend(unopened(
                network.calls[layer]
                    .get(call)
                    .into_iter()
                    .flat_map(Arguments::references)
                    .collect(),
            ));
        }
    }
    order
}

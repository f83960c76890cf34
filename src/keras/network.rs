//! How the layers of a model are wired: the arguments of each of their calls.

use super::arg::{Arg, FromArg, Reference};
use super::layer::{Kind, Layer, Version};
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

/// What Keras 2 puts in the place of a layer's name where the first argument is no tensor.
const CONSTANT: &str = "_CONSTANT_VALUE";

#[derive(Clone)]
pub struct Network {
    /// By layer.
    pub calls: Vec<Vec<Arguments>>,
    /// References, in the lists and dicts that the model takes and gives.
    pub inputs: Arg,
    pub outputs: Arg,
}

#[derive(Clone, Default)]
pub struct Arguments {
    pub positional: Vec<Arg>,
    pub named: Vec<(String, Arg)>,
}

impl Arguments {
    pub fn of(first: impl Into<Arg>) -> Arguments {
        Arguments {
            positional: vec![first.into()],
            named: Vec::new(),
        }
    }

    pub fn with(mut self, name: &str, value: Option<impl Into<Arg>>) -> Arguments {
        self.named
            .extend(value.map(|value| (name.into(), value.into())));
        self
    }

    pub fn references(&self) -> impl Iterator<Item = Reference> {
        self.positional
            .iter()
            .chain(self.named.iter().map(|(_, value)| value))
            .flat_map(references_in)
    }

    pub fn map(&self, change: &mut impl FnMut(&Arg) -> Result<Option<Arg>>) -> Result<Arguments> {
        let positional = self
            .positional
            .iter()
            .map(|value| value.map(change))
            .collect::<Result<_>>()?;
        let named = self
            .named
            .iter()
            .map(|(name, value)| Ok((name.clone(), value.map(change)?)));
        Ok(Arguments {
            positional,
            named: named.collect::<Result<_>>()?,
        })
    }
}

pub fn references_in(arg: &Arg) -> Vec<Reference> {
    let reference = |leaf: &Arg| match leaf {
        Arg::Reference(reference) => Some(*reference),
        _ => None,
    };
    arg.leaves().into_iter().filter_map(reference).collect()
}

impl Network {
    /// The first of the layers is the input.
    pub fn in_sequence(layer_count: usize) -> Network {
        let output_of = |layer| {
            Arg::Reference(Reference {
                layer,
                call: 0,
                output: Reference::WHOLE,
            })
        };
        let mut calls = vec![Vec::new()];
        calls.extend((1..layer_count).map(|layer| vec![Arguments::of(output_of(layer - 1))]));
        Network {
            calls,
            inputs: output_of(0),
            outputs: output_of(layer_count - 1),
        }
    }

    pub fn parse(config: &Arg, layers: &[Layer], version: Version) -> Result<Network> {
        let names = Names(
            layers
                .iter()
                .enumerate()
                .map(|(position, layer)| (layer.name.as_str(), position))
                .collect(),
        );
        let mut calls = Vec::new();
        for (spec, layer) in config.get("layers").items().iter().zip(layers) {
            let nodes = spec.get("inbound_nodes").items().iter();
            let parse = |node| {
                if version >= Version::Keras3 {
                    names.keras3_call(node)
                } else {
                    names.keras2_call(node, layer)
                }
            };
            calls.push(
                nodes
                    .map(parse)
                    .collect::<Result<_>>()
                    .with_context(|| format!("the calls of layer '{}'", layer.name))?,
            );
        }
        let ports = |key| {
            config
                .get(key)
                .map(&mut |part| Ok(names.reference(part)))
                .map(unwrapped)
        };
        let mut network = Network {
            calls,
            inputs: ports("input_layers")?,
            outputs: ports("output_layers")?,
        };
        network.count_calls_from_zero(layers, version)?;
        Ok(network)
    }

    /// Building a model may count as its first call, which the file does not list. Keras 3 counts so only in the outputs.
    fn count_calls_from_zero(&mut self, layers: &[Layer], version: Version) -> Result<()> {
        let mut skipped: Vec<_> = layers
            .iter()
            .map(|layer| usize::from(matches!(layer.kind, Kind::Model(_))))
            .collect();
        if version >= Version::Keras3 {
            for (skipped, layer) in skipped.iter_mut().zip(layers) {
                *skipped = usize::from(layer.class == "Functional");
            }
        } else {
            let in_calls = self.calls.iter().flatten().flat_map(Arguments::references);
            for reference in in_calls.chain(references_in(&self.outputs)) {
                skipped[reference.layer] = skipped[reference.layer].min(reference.call);
            }
        }

        let mut renumber = |part: &Arg| {
            let &Arg::Reference(old) = part else {
                return Ok(None);
            };
            Ok(Some(Arg::Reference(Reference {
                call: old.call.saturating_sub(skipped[old.layer]),
                ..old
            })))
        };
        self.outputs = self.outputs.map(&mut renumber)?;
        if version < Version::Keras3 {
            for arguments in self.calls.iter_mut().flatten() {
                *arguments = arguments.map(&mut renumber)?;
            }
        }
        Ok(())
    }
}

/// A list of one tensor stands for the tensor.
fn unwrapped(arg: Arg) -> Arg {
    match arg.items() {
        [only @ Arg::Reference(_)] => only.clone(),
        _ => arg,
    }
}

/// The position of each layer of a model.
struct Names<'a>(FxHashMap<&'a str, usize>);

impl Names<'_> {
    /// Reads a list that starts with a layer's name, a call and an output.
    fn reference(&self, part: &Arg) -> Option<Arg> {
        let [Arg::Text(name), call, output, ..] = part.items() else {
            return None;
        };
        let number = |arg| usize::try_from(i32::from_arg(arg).ok()?).ok();
        Some(Arg::Reference(Reference {
            layer: *self.0.get(name.as_str())?,
            call: number(call)?,
            output: number(output)?,
        }))
    }

    fn keras3_call(&self, node: &Arg) -> Result<Arguments> {
        let node = node.map(&mut |part| {
            let is_tensor = part.get("class_name").text() == Some("__keras_tensor__");
            let reference = || {
                self.reference(part.get("config").get("keras_history"))
                    .context("a tensor comes from no layer")
            };
            is_tensor.then(reference).transpose()
        })?;
        Ok(Arguments {
            positional: node.get("args").items().to_vec(),
            named: entries_of(node.get("kwargs")),
        })
    }

    /// The node is the first argument. Each tensor in it has the other arguments as a fourth item.
    fn keras2_call(&self, node: &Arg, layer: &Layer) -> Result<Arguments> {
        let mut others = Arg::None;
        let first = node.map(&mut |part| {
            let tensor = match part.items() {
                [Arg::Text(name), _, value, ..] if name == CONSTANT => Some(value.clone()),
                _ => self.reference(part),
            };
            if tensor.is_some()
                && let Some(named) = part.items().get(3)
            {
                others = named.clone();
            }
            Ok(tensor)
        })?;
        let first = if layer.class.starts_with("tf.") {
            first
        } else {
            unwrapped(first)
        };
        let others = others.map(&mut |part| Ok(self.reference(part)))?;
        Ok(Arguments {
            positional: vec![first],
            named: entries_of(&others),
        })
    }
}

fn entries_of(dict: &Arg) -> Vec<(String, Arg)> {
    match dict {
        Arg::Dict(entries) => entries.clone(),
        _ => Vec::new(),
    }
}

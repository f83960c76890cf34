//! A model that has been read, and the choice of its inputs and outputs.

mod entry;

use super::arg::{Arg, Reference};
use super::container::{Checksums, File};
use super::import::needed_calls;
use super::layer::{Kind, Layer, Version};
use super::network::{Network, references_in};
use super::{config, weights};
use crate::error::{error, suggestion, unsupported};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

const EXPORT_ADVICE: &str =
    "if you trust the file, export a SavedModel in Python, and convert that folder:
  model = keras.models.load_model(FILE, custom_objects=..., safe_mode=False)
  model.export(\"saved_model\")";

pub struct Model {
    root: Layer,
    version: Version,
    pub checksums: Checksums,
}

/// The part of a model that is meant.
pub struct Part<'a> {
    model: &'a Model,
    network: &'a Network,
    inputs: Vec<(String, Reference)>,
    outputs: Vec<Output<'a>>,
}

struct Output<'a> {
    name: Option<String>,
    /// One of the outermost model's.
    tensor: Reference,
    /// The layer inside that call whose result is wanted instead.
    inner_layer: Option<&'a Layer>,
}

impl Model {
    pub fn load(file: &File) -> Result<Model> {
        let mut contents = file.contents()?;
        let mut root = config::parse(&contents.config, contents.version)?;
        weights::bind(&mut root, &mut contents);
        let checksums = contents
            .members
            .map(|members| members.checksums)
            .unwrap_or_default();
        Ok(Model {
            root,
            version: contents.version,
            checksums,
        })
    }

    /// How often each class occurs.
    pub fn classes(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for layer in self
            .root
            .tree()
            .into_iter()
            .skip(1)
            .filter(|layer| layer.is_in_list)
        {
            *counts.entry(layer.class.clone()).or_default() += 1;
        }
        counts
    }

    /// The lists name ports or layers. An empty one means the model's own.
    pub fn part(&self, inputs: &[String], outputs: &[String]) -> Result<Part<'_>> {
        let Kind::Model(network) = &self.root.kind else {
            unsupported!(
                "the model is of the class {}, whose code is not in the file\n{EXPORT_ADVICE}",
                self.root.class
            );
        };
        let mut part = Part {
            model: self,
            network,
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        for (name, tensor) in part.named_ports(&network.inputs) {
            part.inputs.push((
                name.unwrap_or_else(|| part.layer_of(tensor).name.clone()),
                tensor,
            ));
        }
        let own_outputs = part.named_ports(&network.outputs).into_iter();
        part.outputs = own_outputs
            .map(|(name, tensor)| Output {
                name,
                tensor,
                inner_layer: None,
            })
            .collect();

        if !outputs.is_empty() {
            part.outputs = outputs
                .iter()
                .map(|name| part.output_named(name))
                .collect::<Result<_>>()?;
            let needed = part.needed_calls(|_| false);
            part.inputs
                .retain(|(_, tensor)| needed.contains(&(tensor.layer, tensor.call)));
        }
        if !inputs.is_empty() {
            part.inputs = inputs
                .iter()
                .map(|name| Ok((name.clone(), part.input_named(name)?)))
                .collect::<Result<_>>()?;
        }
        part.check_classes()?;
        Ok(part)
    }
}

impl<'a> Part<'a> {
    fn layers(&self) -> &'a [Layer] {
        &self.model.root.children
    }

    fn layer_of(&self, tensor: Reference) -> &'a Layer {
        &self.layers()[tensor.layer]
    }

    /// A dict's key names a port that stands alone under it.
    fn named_ports(&self, ports: &Arg) -> Vec<(Option<String>, Reference)> {
        let keys = match ports {
            Arg::Dict(entries) => &entries[..],
            _ => &[],
        };
        let mut keys: Vec<_> = keys
            .iter()
            .filter(|(_, port)| matches!(port, Arg::Reference(_)))
            .collect();
        keys.sort_by_key(|(key, _)| key);
        let name = |tensor| {
            let position = keys
                .iter()
                .position(|(_, port)| *port == Arg::Reference(tensor));
            (
                position.map(|position| keys.remove(position).0.clone()),
                tensor,
            )
        };
        references_in(ports).into_iter().map(name).collect()
    }

    fn outermost(&self, name: &str) -> Option<Reference> {
        let layer = self.layers().iter().position(|layer| layer.name == name)?;
        Some(Reference {
            layer,
            call: 0,
            output: Reference::WHOLE,
        })
    }

    fn no_such_layer(&self, flag: &str, name: &str) -> anyhow::Error {
        let names = self
            .model
            .root
            .tree()
            .into_iter()
            .map(|layer| layer.name.as_str());
        error!(
            InvalidOptions,
            "{flag}: the model has no layer '{name}'{}",
            suggestion(name, names)
        )
    }

    fn input_named(&self, name: &str) -> Result<Reference> {
        let own = self
            .inputs
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, tensor)| *tensor);
        own.or_else(|| self.outermost(name))
            .ok_or_else(|| self.no_such_layer("--inputs", name))
    }

    /// A layer inside an inner model goes by its own name, or by `model/layer`.
    fn output_named(&self, name: &str) -> Result<Output<'a>> {
        let own = self
            .outputs
            .iter()
            .find(|own| own.name.as_deref() == Some(name))
            .map(|own| own.tensor);
        let mut found = Vec::new();
        if let Some(tensor) = own.or_else(|| self.outermost(name)) {
            found.push((tensor, None));
        } else {
            for (layer, outer) in self.layers().iter().enumerate() {
                let inner_name = name
                    .strip_prefix(&format!("{}/", outer.name))
                    .unwrap_or(name);
                let tensor = Reference {
                    layer,
                    call: 0,
                    output: Reference::WHOLE,
                };
                found.extend(
                    layers_in(outer)
                        .into_iter()
                        .filter(|inner| inner.name == inner_name)
                        .map(|inner| (tensor, Some(inner))),
                );
            }
        }
        match found[..] {
            [] => Err(self.no_such_layer("--outputs", name)),
            [(tensor, inner_layer)]
                if own.is_some() || self.network.calls[tensor.layer].len() <= 1 =>
            {
                Ok(Output {
                    name: Some(name.into()),
                    tensor,
                    inner_layer,
                })
            }
            _ => Err(ambiguous(name)),
        }
    }

    fn wanted(&self) -> Arg {
        Arg::List(
            self.outputs
                .iter()
                .map(|output| Arg::Reference(output.tensor))
                .collect(),
        )
    }

    fn needed_calls(&self, is_fed: impl Fn((usize, usize)) -> bool) -> BTreeSet<(usize, usize)> {
        needed_calls(self.network, &self.wanted(), is_fed)
            .into_iter()
            .collect()
    }

    /// Names all the layers at once that are needed and have no row.
    fn check_classes(&self) -> Result<()> {
        let fed: BTreeSet<_> = self
            .inputs
            .iter()
            .map(|(_, tensor)| (tensor.layer, tensor.call))
            .collect();
        let needed: BTreeSet<_> = self
            .needed_calls(|call| fed.contains(&call))
            .into_iter()
            .map(|(layer, _)| layer)
            .collect();
        let mut code = Vec::new();
        let mut unknown = Vec::new();
        for layer in needed
            .into_iter()
            .flat_map(|position| self.layers()[position].tree())
        {
            match layer.kind {
                Kind::Code => code.push(format!("  '{}' ({})", layer.name, layer.class)),
                Kind::Unknown => unknown.push(format!("  '{}' ({})", layer.name, layer.class)),
                _ => {}
            }
        }

        let mut lines = Vec::new();
        for (heading, layers) in [
            ("these layers are code, which tf2lite never runs:", code),
            (
                "tf2lite cannot convert these layers from a Keras file:",
                unknown,
            ),
        ] {
            if !layers.is_empty() {
                lines.push(heading.into());
                lines.extend(layers.iter().map(|line| crate::error::printable(line)));
            }
        }
        if !lines.is_empty() {
            unsupported!("{}\n{EXPORT_ADVICE}", lines.join("\n"));
        }
        Ok(())
    }
}

fn ambiguous(name: &str) -> anyhow::Error {
    error!(
        InvalidOptions,
        "--outputs: not just one call of a layer is named '{name}'\nname a layer that is called once, as MODEL/LAYER if it is in an inner model"
    )
}

/// Those of a model and of its inner models, but none that a wrapper calls.
fn layers_in(model: &Layer) -> Vec<&Layer> {
    let children = model
        .children
        .iter()
        .filter(|_| matches!(model.kind, Kind::Model(_)));
    children
        .flat_map(|child| std::iter::once(child).chain(layers_in(child)))
        .collect()
}

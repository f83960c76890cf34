//! Makes a tree of layers of a model's configuration.

mod json;
pub mod keras1;

use super::arg::{Arg, FromArg};
use super::layer::{Kind, Layer, Version, Weights};
use super::network::Network;
use super::registry::{self, Family};
use crate::tensor::DType;
use anyhow::{Context, Result};

const OWN_PACKAGES: [&str; 3] = ["keras", "tf_keras", "tensorflow"];
/// The options that hold a layer.
const LAYER_OPTIONS: [&str; 5] = [
    "layer",
    "backward_layer",
    "cell",
    "activation",
    "recurrent_activation",
];
/// The options of an LSTM or its like that are not its cell's.
const SEQUENCE_OPTIONS: [&str; 8] = [
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "unroll",
    "time_major",
    "zero_output_for_mask",
    "batch_input_shape",
];

pub fn parse(text: &str, version: Version) -> Result<Layer> {
    layer_of(
        &json::parse(text).context("its configuration is damaged")?,
        version,
    )
}

pub fn is_own_module(module: &str) -> bool {
    module
        .split('.')
        .next()
        .is_some_and(|package| OWN_PACKAGES.contains(&package))
}

/// `spec` is an object with a class and a configuration.
fn layer_of(spec: &Arg, version: Version) -> Result<Layer> {
    let class = spec
        .get("class_name")
        .text()
        .context("a layer has no class")?;
    let config = spec.get("config");
    let name = spec
        .get("name")
        .text()
        .or(config.get("name").text())
        .unwrap_or(class);
    let module = spec.get("module").text();
    let mut layer = Layer {
        name: name.into(),
        class: class.into(),
        kind: Kind::Code,
        options: Arg::None,
        compute_dtype: None,
        quantization_mode: None,
        is_trainable: bool::from_arg(config.get("trainable")).unwrap_or(true),
        attribute: "",
        is_in_list: false,
        children: Vec::new(),
        weights: Weights::default(),
    };
    if !module.is_none_or(is_own_module) {
        return Ok(layer);
    }
    let filled = match class {
        "Functional" | "Model" | "Sequential" | "Pipeline" => fill_model(&mut layer, spec, version),
        _ => fill_builtin(&mut layer, config, module, version),
    };
    filled.with_context(|| format!("layer '{name}'"))?;
    Ok(layer)
}

fn fill_model(model: &mut Layer, spec: &Arg, version: Version) -> Result<()> {
    // An old Sequential's configuration is the list itself.
    let config = spec.get("config");
    let specs = if matches!(config, Arg::List(_)) {
        config
    } else {
        config.get("layers")
    }
    .items();
    if specs.is_empty() {
        return Ok(());
    }
    model.children = listed_layers(specs, "layers", version)?;
    let network = if matches!(model.class.as_str(), "Sequential" | "Pipeline") {
        if !matches!(model.children[0].kind, Kind::Input) {
            model
                .children
                .insert(0, implied_input(spec, &specs[0], version)?);
        }
        Network::in_sequence(model.children.len())
    } else {
        Network::parse(config, &model.children, version)?
    };
    model.kind = Kind::Model(network);
    Ok(())
}

fn listed_layers(specs: &[Arg], attribute: &'static str, version: Version) -> Result<Vec<Layer>> {
    let listed = |spec| {
        Ok(Layer {
            attribute,
            is_in_list: true,
            ..layer_of(spec, version)?
        })
    };
    specs.iter().map(listed).collect()
}

/// The input of a Sequential that lists none.
fn implied_input(model: &Arg, first_spec: &Arg, version: Version) -> Result<Layer> {
    let mut first = first_spec.get("config");
    let name = format!("{}_input", first.get("name").text().unwrap_or("layer"));
    while let Some(inner) = first.get("layers").items().first() {
        first = inner.get("config");
    }
    let shapes = [
        first.get("batch_input_shape"),
        first.get("batch_shape"),
        model.get("build_config").get("input_shape"),
        model.get("config").get("build_input_shape"),
    ];
    let shape = shapes.into_iter().find(|shape| !shape.is_none());
    let dtype = [first.get("input_dtype"), first.get("dtype")]
        .into_iter()
        .find(|dtype| DType::from_arg(dtype).is_ok());

    let dict = |entries: Vec<(&str, Arg)>| {
        Arg::Dict(
            entries
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
        )
    };
    let config = dict(vec![
        ("batch_shape", shape.cloned().unwrap_or_default()),
        ("dtype", dtype.cloned().unwrap_or_default()),
    ]);
    layer_of(
        &dict(vec![
            ("class_name", Arg::Text("InputLayer".into())),
            ("name", Arg::Text(name)),
            ("config", config),
        ]),
        version,
    )
}

fn fill_builtin(
    layer: &mut Layer,
    config: &Arg,
    module: Option<&str>,
    version: Version,
) -> Result<()> {
    layer.options = config.clone();
    if version == Version::Keras1 {
        (layer.class, layer.options) = keras1::upgraded(&layer.class, config);
    }
    if layer.class == "InputLayer" {
        layer.kind = Kind::Input;
        return Ok(());
    }

    // Several ops have a layer's name, and an HDF5 file names no modules. Only a layer can be trainable.
    let is_op = match module {
        Some(module) => module.contains(".ops.") || module.ends_with(".activations.activations"),
        None => version >= Version::Keras3 && config.get("trainable").is_none(),
    };
    let row = match config.get("function").text() {
        Some(function) if layer.class.ends_with("OpLambda") => {
            layer.class = format!("tf.{function}");
            registry::find(Family::TensorFlow, function)
        }
        _ if is_op => registry::find(Family::Ops, &layer.class),
        _ => {
            read_policy(layer)?;
            registry::find(Family::Layers, &layer.class)
        }
    };
    layer.kind = match row {
        Some(row) => Kind::Builtin(row),
        None if layer.class != "Lambda" && (module.is_some() || layer.class.starts_with("tf.")) => {
            Kind::Unknown
        }
        None => return Ok(()),
    };
    add_children(layer, version)
}

/// A policy is a name such as `mixed_float16` or `int8_from_float32`, or an object with the same in parts.
fn read_policy(layer: &mut Layer) -> Result<()> {
    let policy = layer.options.get("dtype");
    let config = policy.get("config");
    let names = [
        policy,
        config.get("source_name"),
        config.get("name"),
        config.get("default_policy").get("config").get("name"),
    ];
    let name = names.into_iter().find_map(Arg::text).unwrap_or("float32");
    let (mode, name) = match name.split_once("_from_") {
        Some((mode, name)) => (Some(mode), name),
        None => (config.get("mode").text(), name),
    };
    layer.quantization_mode = mode
        .and_then(|mode| mode.split('/').next())
        .map(String::from);
    layer.compute_dtype = Some(DType::from_arg(&Arg::Text(
        name.trim_start_matches("mixed_").into(),
    ))?);
    Ok(())
}

fn add_children(layer: &mut Layer, version: Version) -> Result<()> {
    let Arg::Dict(entries) = &mut layer.options else {
        return Ok(());
    };
    if let Some(row) = registry::find(Family::Layers, &format!("{}Cell", layer.class)) {
        let of_cell = entries
            .extract_if(.., |(key, _)| !SEQUENCE_OPTIONS.contains(&key.as_str()))
            .collect();
        let class = format!("{}Cell", layer.class);
        let mut cell = Layer {
            name: "cell".into(),
            attribute: "cell",
            class,
            kind: Kind::Builtin(row),
            options: Arg::Dict(of_cell),
            ..layer.clone()
        };
        add_children(&mut cell, version)?;
        layer.children.push(cell);
        return Ok(());
    }

    let mut take = |option: &str| {
        let holds_layers = |value: &Arg| {
            value
                .items()
                .first()
                .is_some_and(|item| matches!(item.get("config"), Arg::Dict(_) | Arg::List(_)))
        };
        let position = entries
            .iter()
            .position(|(key, value)| key == option && holds_layers(value))?;
        Some(entries.remove(position).1)
    };
    for attribute in LAYER_OPTIONS {
        if let Some(spec) = take(attribute) {
            layer.children.push(Layer {
                attribute,
                ..layer_of(&spec, version)?
            });
        }
    }
    if let Some(specs) = take("cells") {
        layer.children = listed_layers(specs.items(), "cells", version)?;
    }
    if layer.class == "Bidirectional" {
        pair_directions(layer)?;
    }
    Ok(())
}

/// Without a backward layer of its own, a Bidirectional has a reversed copy of the forward one.
fn pair_directions(layer: &mut Layer) -> Result<()> {
    let forward = layer.children.first_mut().context("it wraps no layer")?;
    forward.attribute = "forward_layer";
    let mut backward = Layer {
        name: format!("backward_{}", forward.name),
        attribute: "backward_layer",
        ..forward.clone()
    };
    if let Arg::Dict(entries) = &mut backward.options {
        entries.retain(|(key, _)| key != "go_backwards");
        entries.push((
            "go_backwards".into(),
            Arg::Bool(!forward.flag("go_backwards", false)),
        ));
    }
    if layer.children.len() == 1 {
        layer.children.push(backward);
    }
    Ok(())
}

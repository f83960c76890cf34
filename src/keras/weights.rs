//! Gives each layer its weights.
//!
//! A `.keras` file has them by class and position: the third Dense of a model is `layers/dense_2`, whatever its name. An
//! HDF5 file has a list for each of the outermost layers, with all trainable weights inside it before the others.

use super::config::keras1;
use super::container::{Contents, Members, text_of};
use super::hdf5::{Hdf5, joined};
use super::layer::{Kind, Layer, Version, Weights};
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

/// The weights that training does not change by their gradients.
const STATISTICS: [&str; 10] = [
    "moving_mean",
    "moving_variance",
    "moving_stddev",
    "renorm_mean",
    "renorm_stddev",
    "mean",
    "variance",
    "count",
    "vector_u",
    "vocabulary",
];

pub fn bind(model: &mut Layer, contents: &mut Contents) {
    let Some(members) = &mut contents.members else {
        return by_names(model, &contents.stores[0], contents.version);
    };
    ByPosition {
        stores: &contents.stores,
        members,
        earlier: FxHashMap::default(),
    }
    .bind(model, "")
}

struct ByPosition<'a> {
    stores: &'a [Hdf5],
    members: &'a mut Members,
    /// By name and class. A layer that several models share is stored where it first occurs.
    earlier: FxHashMap<(String, String), Vec<Layer>>,
}

impl ByPosition<'_> {
    fn has_group(&self, path: &str) -> bool {
        self.stores.iter().any(|store| store.has_group(path))
    }

    /// Some releases have another name for an attribute.
    fn group_of(&self, path: &str, attribute: &str) -> String {
        let private = format!("_{attribute}");
        let mut names = vec![attribute, &private];
        if attribute == "layers" {
            names.extend(["_layer_checkpoint_dependencies", "_pipeline_layers"]);
        }
        let mut paths = names.into_iter().map(|name| joined(path, name));
        paths
            .find(|path| self.has_group(path) || self.has_group(&joined(path, "vars")))
            .unwrap_or_else(|| joined(path, attribute))
    }

    fn bind(&mut self, layer: &mut Layer, path: &str) {
        let key = (layer.name.clone(), layer.class.clone());
        let is_stored = self.has_group(path);
        let mut namesakes = self.earlier.get(&key).into_iter().flatten().rev();
        if !is_stored && let Some(twin) = namesakes.find(|twin| is_twin(twin, layer)) {
            layer.weights = twin.weights.clone();
            layer.children = twin.children.clone();
            return;
        }

        layer.weights = self
            .own_weights(layer, path)
            .unwrap_or_else(|cause| unreadable(&cause));
        let mut counts = FxHashMap::default();
        for child in &mut layer.children {
            let mut child_path = self.group_of(path, child.attribute);
            if child.is_in_list {
                let class = snake_case(&child.class);
                let count: &mut usize = counts.entry(class.clone()).or_default();
                child_path = joined(
                    &child_path,
                    &if *count == 0 {
                        class
                    } else {
                        format!("{class}_{count}")
                    },
                );
                *count += 1;
            }
            self.bind(child, &child_path);
        }
        if is_stored && !path.is_empty() {
            self.earlier.entry(key).or_default().push(layer.clone());
        }
    }

    fn own_weights(&mut self, layer: &Layer, path: &str) -> Result<Weights> {
        let mut weights = Weights {
            path: path.into(),
            ..Weights::default()
        };
        let mut names = layer.weight_names();
        if names.first() == Some(&"vocabulary") {
            weights
                .named
                .push((names.remove(0), self.vocabulary(path)?));
        }
        for names in names.chunk_by(|a, b| holder_of(a) == holder_of(b)) {
            let holder = holder_of(names[0]);
            let group = if holder.is_empty() {
                path.into()
            } else {
                self.group_of(path, holder)
            };
            let mut tensors = self.variables(&group)?.into_iter();
            ensure!(
                tensors.len() >= names.len(),
                "it needs {} weights in '{group}', and the file has {}",
                names.len(),
                tensors.len()
            );
            weights
                .named
                .extend(names.iter().copied().zip(&mut tensors));
            weights
                .further
                .extend(tensors.map(|tensor| (holder, tensor)));
        }
        Ok(weights)
    }

    fn variables(&self, group: &str) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        while let Some(tensor) = self.tensor(&format!("{group}/vars/{}", tensors.len()))? {
            tensors.push(tensor);
        }
        tensors.extend(self.tensor(&format!("{group}/vars/idf_weights"))?);
        Ok(tensors)
    }

    fn tensor(&self, path: &str) -> Result<Option<Tensor>> {
        self.stores
            .iter()
            .find_map(|store| store.tensor(path).transpose())
            .transpose()
    }

    fn vocabulary(&mut self, path: &str) -> Result<Tensor> {
        let name = format!("assets/{path}/vocabulary.txt");
        let text = text_of(
            &self
                .members
                .read(&name)?
                .with_context(|| format!("the file has no {name}"))?,
        );
        let lines: Vec<_> = text
            .trim_end_matches(['\n', '\r'])
            .lines()
            .map(|line| line.to_string().into())
            .collect();
        Ok(Tensor::from_strings(&[lines.len()], lines))
    }
}

/// The inner layer in a name such as `query_dense/kernel`.
pub fn holder_of(name: &str) -> &str {
    name.split_once('/').map_or("", |(holder, _)| holder)
}

fn unreadable(cause: &anyhow::Error) -> Weights {
    Weights {
        problem: Some(format!("{cause:#}")),
        ..Weights::default()
    }
}

/// Whether the two are configured alike, down to the names of the layers inside them.
fn is_twin(a: &Layer, b: &Layer) -> bool {
    let mut children = a.children.iter().zip(&b.children);
    let is_alike = a.name == b.name && a.class == b.class && a.children.len() == b.children.len();
    is_alike && a.weight_names() == b.weight_names() && children.all(|(a, b)| is_twin(a, b))
}

/// `ConvLSTM2D` is `conv_lstm2d`, and `PReLU` is `p_re_lu`.
fn snake_case(class: &str) -> String {
    let letters: Vec<_> = class.rsplit('>').next().unwrap_or(class).chars().collect();
    let mut name = String::new();
    for (position, letter) in letters.iter().enumerate() {
        let is_lowercase =
            |position: usize| letters.get(position).is_some_and(char::is_ascii_lowercase);
        if position > 0
            && letter.is_ascii_uppercase()
            && (is_lowercase(position - 1) || is_lowercase(position + 1))
        {
            name.push('_');
        }
        name.extend(letter.to_lowercase());
    }
    name
}

fn by_names(model: &mut Layer, store: &Hdf5, version: Version) {
    for layer in &mut model.children {
        let bound =
            listed_weights(store, &layer.name).and_then(|tensors| deal(layer, tensors, version));
        if let Err(cause) = bound {
            layer.weights = unreadable(&cause);
        }
    }
}

fn listed_weights(store: &Hdf5, layer: &str) -> Result<Vec<Tensor>> {
    let group = joined("model_weights", layer);
    let names = store.strings(&group, "weight_names")?.unwrap_or_default();
    let read = |name: &String| {
        store
            .tensor(&joined(&group, name))?
            .with_context(|| format!("the file lacks its weight '{name}'"))
    };
    names.iter().map(read).collect()
}

/// One weight of the layer at a position in [`Layer::tree`].
#[derive(Clone, Copy)]
struct Slot {
    owner: usize,
    name: &'static str,
    is_trainable: bool,
}

/// Hands the weights of an outermost layer to the layers inside it.
fn deal(layer: &mut Layer, mut tensors: Vec<Tensor>, version: Version) -> Result<()> {
    let mut slots = slots_of(layer, &mut 0, version);
    let tree = layer.tree();
    if version == Version::Keras1 {
        tensors = from_keras1(&tree, &slots, tensors)?;
    }
    if version >= Version::Keras3 && layer.is_trainable {
        slots.sort_by_key(|slot| !slot.is_trainable);
    }

    // Too few weights mean that inner models share layers.
    let mut owners: Vec<_> = (0..tree.len()).collect();
    if tensors.len() < slots.len() {
        owners = first_occurrences(&tree);
        slots.retain(|slot| owners[slot.owner] == slot.owner);
    }
    let takes_further =
        tree.len() == 1 && tensors.len() > slots.len() && matches!(layer.kind, Kind::Builtin(_));
    ensure!(
        takes_further || tensors.len() == slots.len(),
        "it needs {} weights, and the file has {}",
        slots.len(),
        tensors.len()
    );

    let named = |position| Weights {
        path: format!("{}/{position}", layer.name),
        ..Weights::default()
    };
    let mut dealt: Vec<_> = (0..tree.len()).map(named).collect();
    let mut tensors = tensors.into_iter();
    for (slot, tensor) in slots.iter().zip(&mut tensors) {
        dealt[slot.owner].named.push((slot.name, tensor));
    }
    dealt[0].further.extend(tensors.map(|tensor| ("", tensor)));
    assign(layer, &mut owners.iter().map(|&owner| dealt[owner].clone()));
    Ok(())
}

fn slots_of(layer: &Layer, next_position: &mut usize, version: Version) -> Vec<Slot> {
    let owner = *next_position;
    *next_position += 1;
    let slot = |name| Slot {
        owner,
        name,
        is_trainable: !STATISTICS.contains(&name)
            && (layer.is_trainable || version < Version::Keras3),
    };
    let mut slots: Vec<_> = layer.weight_names().into_iter().map(slot).collect();
    for child in &layer.children {
        slots.extend(slots_of(child, next_position, version));
    }

    // Keras 2 sorts at each level, before a frozen layer takes the flags away.
    if version < Version::Keras3 {
        slots.sort_by_key(|slot| !slot.is_trainable);
        for slot in &mut slots {
            slot.is_trainable &= layer.is_trainable;
        }
    }
    slots
}

/// For each layer of a tree, the position of the first that is the same. Only layers in lists have names of their own.
fn first_occurrences(tree: &[&Layer]) -> Vec<usize> {
    let mut firsts = FxHashMap::default();
    let mut owners = Vec::new();
    while let Some(&layer) = tree.get(owners.len()) {
        let position = owners.len();
        let first = *firsts
            .entry((&layer.name, &layer.class))
            .or_insert(position);
        if first != position && layer.is_in_list && is_twin(tree[first], layer) {
            owners.extend_from_within(first..first + layer.tree().len());
        } else {
            owners.push(position);
        }
    }
    owners
}

/// Only a layer with one kind of weights inside it can have them in Keras 1's arrangement.
fn from_keras1(tree: &[&Layer], slots: &[Slot], tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let owners: Vec<_> = tree
        .iter()
        .filter(|layer| !layer.weight_names().is_empty())
        .collect();
    if tensors.is_empty()
        || slots.is_empty()
        || owners.iter().any(|owner| owner.class != owners[0].class)
    {
        return Ok(tensors);
    }
    let mut upgraded = Vec::new();
    for own in tensors.chunks(tensors.len().div_ceil(owners.len())) {
        upgraded.extend(keras1::upgraded_weights(
            &owners[0].class,
            own.to_vec(),
            slots.len() / owners.len(),
        )?);
    }
    Ok(upgraded)
}

fn assign(layer: &mut Layer, weights: &mut impl Iterator<Item = Weights>) {
    layer.weights = weights.next().unwrap_or_default();
    for child in &mut layer.children {
        assign(child, weights);
    }
}

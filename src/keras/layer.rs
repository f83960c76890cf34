//! A layer of a model, with the layers inside it. A model is a layer too.

use super::arg::{Arg, FromArg};
use super::network::Network;
use super::registry::Row;
use crate::error::unsupported;
use crate::tensor::{DType, Tensor};
use anyhow::Result;

/// The line of Keras that wrote a file. Some words mean different things in each.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Version {
    Keras1,
    Keras2,
    Keras3,
    /// From this release on, recurrent layers and wrappers use a mask but do not pass it on.
    Keras3_16,
}

impl Version {
    /// The oldest files state none.
    pub fn parse(text: Option<&str>) -> Result<Version> {
        let mut parts = text.into_iter().flat_map(|text| text.split('.'));
        let major = parts.next();
        let minor = parts.next().and_then(|minor| minor.parse::<u32>().ok());
        Ok(match major {
            None | Some("1") => Version::Keras1,
            Some("2") => Version::Keras2,
            Some("3") if minor >= Some(16) => Version::Keras3_16,
            Some("3") => Version::Keras3,
            Some(major) => unsupported!(
                "Keras {major} has written it, and tf2lite knows Keras 1 to 3\nexport a SavedModel, and convert that"
            ),
        })
    }
}

#[derive(Clone)]
pub struct Layer {
    pub name: String,
    pub class: String,
    pub kind: Kind,
    /// A dict.
    pub options: Arg,
    /// What it computes floats in. An op has none.
    pub compute_dtype: Option<DType>,
    /// Such as `int8`, if Keras has quantized it.
    pub quantization_mode: Option<String>,
    pub is_trainable: bool,
    /// The attribute of the outer layer that holds it. Weights are filed under that.
    pub attribute: &'static str,
    pub is_in_list: bool,
    pub children: Vec<Layer>,
    pub weights: Weights,
}

#[derive(Clone)]
pub enum Kind {
    Input,
    Model(Network),
    Builtin(&'static Row),
    /// A Lambda layer or a custom class.
    Code,
    /// One of Keras's own that has no row.
    Unknown,
}

#[derive(Clone, Default)]
pub struct Weights {
    pub named: Vec<(&'static str, Tensor)>,
    /// Those that follow the named ones of a group, such as a quantized kernel's scales.
    pub further: Vec<(&'static str, Tensor)>,
    /// Where they are in the file. Layers that are one in Keras have the same.
    pub path: String,
    /// Why they could not be read. It matters only if the layer is needed.
    pub problem: Option<String>,
}

impl Layer {
    pub fn flag(&self, option: &str, default: bool) -> bool {
        bool::from_arg(self.options.get(option)).unwrap_or(default)
    }

    pub fn child(&self, attribute: &str) -> Option<&Layer> {
        self.children
            .iter()
            .find(|child| child.attribute == attribute)
    }

    /// Itself and all the layers inside it, outer ones first.
    pub fn tree(&self) -> Vec<&Layer> {
        let mut layers = vec![self];
        layers.extend(self.children.iter().flat_map(Layer::tree));
        layers
    }

    /// The names of its own weights, in the order in which Keras makes them.
    pub fn weight_names(&self) -> Vec<&'static str> {
        match self.kind {
            Kind::Builtin(row) => (row.weights)(self),
            _ => Vec::new(),
        }
    }

    /// The names that are paired with `true`.
    pub fn those_present(names: &[(&'static str, bool)]) -> Vec<&'static str> {
        names
            .iter()
            .filter(|(_, is_present)| *is_present)
            .map(|(name, _)| *name)
            .collect()
    }

    /// The weights of most layers.
    pub fn kernel_and_bias(&self) -> Vec<&'static str> {
        Layer::those_present(&[("kernel", true), ("bias", self.flag("use_bias", true))])
    }
}

//! The table of Keras's layers and ops: a row per lowering, gathered from the families.

use super::arg::Arg;
use super::call::Call;
use super::layer::{Layer, Version};
use super::{functions, layers};
use crate::compose::prelude::*;
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// Which of the three sets of names a name is from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Family {
    Layers,
    /// The classes behind `keras.ops`.
    Ops,
    /// The functions that Keras 2's op layers name.
    TensorFlow,
}

type Lower = dyn Fn(&mut Builder, &Call) -> Result<Arg> + Send + Sync;

/// Every list in a row is one string, separated by spaces.
pub struct Row {
    family: Family,
    names: &'static str,
    functions: &'static str,
    pub lower: Box<Lower>,
    /// The names that the lowering has for the positional arguments. One that starts with `*` takes them all.
    pub parameters: &'static str,
    /// Each is `own=other`, for an argument or an option that a file may call `other`.
    pub synonyms: &'static str,
    /// The options that do not change the result, or that only say which weights there are.
    pub ignored: &'static str,
    pub weights: fn(&Layer) -> Vec<&'static str>,
    /// From this version on, the result gets the mask of the first argument.
    pub passes_mask_from: Option<Version>,
}

pub fn layer<T: Into<Arg> + 'static>(
    names: &'static str,
    lower: impl Fn(&mut Builder, &Call) -> Result<T> + Send + Sync + 'static,
) -> Row {
    Row {
        family: Family::Layers,
        names,
        functions: "",
        lower: Box::new(move |b, call| lower(b, call).map(Into::into)),
        parameters: "x",
        synonyms: "",
        ignored: "",
        weights: |_| Vec::new(),
        passes_mask_from: None,
    }
}

/// `names` are classes of `keras.ops`, and `functions` are TensorFlow's, without `tf.`.
pub fn op<T: Into<Arg> + 'static>(
    names: &'static str,
    functions: &'static str,
    lower: impl Fn(&mut Builder, &Call) -> Result<T> + Send + Sync + 'static,
) -> Row {
    Row {
        family: Family::Ops,
        functions,
        ..layer(names, lower)
    }
}

impl Row {
    pub fn taking(self, parameters: &'static str) -> Row {
        Row { parameters, ..self }
    }

    pub fn synonyms(self, synonyms: &'static str) -> Row {
        Row { synonyms, ..self }
    }

    pub fn ignoring(self, ignored: &'static str) -> Row {
        Row { ignored, ..self }
    }

    pub fn weights(self, weights: fn(&Layer) -> Vec<&'static str>) -> Row {
        Row { weights, ..self }
    }

    pub fn passing_mask(self) -> Row {
        self.passing_mask_from(Version::Keras1)
    }

    pub fn passing_mask_from(self, version: Version) -> Row {
        Row {
            passes_mask_from: Some(version),
            ..self
        }
    }

    fn keys(&self) -> impl Iterator<Item = (Family, &'static str)> {
        let own = self
            .names
            .split_whitespace()
            .map(|name| (self.family, name));
        own.chain(
            self.functions
                .split_whitespace()
                .map(|name| (Family::TensorFlow, name)),
        )
    }
}

/// A title for the manual, and the rows.
type Group = (&'static str, fn() -> Vec<Row>);

const GROUPS: &[Group] = &[
    ("Dense layers and embeddings", layers::dense::rows),
    ("Convolutions", layers::convolution::rows),
    ("Pooling", layers::pooling::rows),
    ("Activations", layers::activation::rows),
    ("Normalization", layers::normalization::rows),
    ("Merging", layers::merging::rows),
    ("Reshaping", layers::reshaping::rows),
    ("Attention", layers::attention::rows),
    ("Recurrent layers", layers::recurrent::rows),
    ("Recurrent cells", layers::cells::rows),
    ("Wrappers", layers::wrappers::rows),
    ("Images", layers::image::rows),
    ("Sound", layers::audio::rows),
    ("Categories", layers::categorical::rows),
    ("Dropout, augmentation and masking", layers::training::rows),
    ("Arithmetic and logic", functions::elementwise::rows),
    ("Reductions", functions::reduction::rows),
    ("Shapes", functions::shape::rows),
    ("Indexing and sorting", functions::indexing::rows),
    ("Products", functions::product::rows),
];

static ROWS: LazyLock<Vec<(&str, Vec<Row>)>> = LazyLock::new(|| {
    GROUPS
        .iter()
        .map(|&(title, rows)| (title, rows()))
        .collect()
});

static BY_NAME: LazyLock<FxHashMap<(Family, &str), &Row>> = LazyLock::new(|| {
    let mut by_name = FxHashMap::default();
    for row in ROWS.iter().flat_map(|(_, rows)| rows) {
        for key in row.keys() {
            assert!(by_name.insert(key, row).is_none(), "{} has two rows", key.1);
        }
    }
    by_name
});

pub fn find(family: Family, name: &str) -> Option<&'static Row> {
    let by_name: &FxHashMap<(Family, &str), &'static Row> = &BY_NAME;
    by_name.get(&(family, name)).copied()
}

/// Each group's title, and its names in alphabetical order. Ops have the prefix `ops.`, and TensorFlow's functions `tf.`.
pub fn supported_layers() -> Vec<(&'static str, Vec<String>)> {
    let spelled = |(family, name)| match family {
        Family::Layers => String::from(name),
        Family::Ops => format!("ops.{name}"),
        Family::TensorFlow => format!("tf.{name}"),
    };
    let mut groups = Vec::new();
    for (title, rows) in ROWS.iter() {
        let mut names: Vec<_> = rows.iter().flat_map(Row::keys).map(spelled).collect();
        names.sort_unstable();
        groups.push((*title, names));
    }
    groups
}

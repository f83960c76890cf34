//! The public interface. Everything that it exposes is a promise; the IR stays behind it.

mod model;
mod options;
mod pipeline;
mod report;

pub use model::Model;
pub use options::{Options, Stage};
pub use report::{CustomOpUse, Provider, Report, Signature, TensorInfo};

use crate::error::Error;
use crate::tf::Located;
use std::path::Path;

/// A model to convert: a SavedModel or a frozen graph, binary or text.
pub struct Source {
    located: Located,
}

impl Source {
    /// Opens a SavedModel's folder, the folder above a single versioned export, or a model's file. The form is told by
    /// content. The files are mapped, not read, and must not change while the source or a model made from it is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Source, Error> {
        Ok(Source { located: Located::open(path.as_ref()).map_err(Error::from_internal)? })
    }

    /// Whether `path` is one of the source's own files, which storing a model there would destroy.
    pub fn owns(&self, path: impl AsRef<Path>) -> bool {
        self.located.owns(path.as_ref())
    }

    /// Converts the graph. The weights are not computed until the [`Model`] is stored.
    pub fn convert(&self, options: &Options) -> Result<Model, Error> {
        pipeline::guarded(|| {
            let (module, warnings) = pipeline::run(&self.located, options, Stage::Conform)?;
            Model::new(&module, warnings)
        })
    }

    /// The graph as text after `stage`. It is for people to read, and its form may change.
    pub fn dump(&self, options: &Options, stage: Stage) -> Result<String, Error> {
        pipeline::guarded(|| Ok(crate::text::print(&pipeline::run(&self.located, options, stage)?.0)))
    }
}

/// Related TensorFlow ops that tf2lite converts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpFamily {
    /// A heading, such as "Convolutions".
    pub title: &'static str,
    /// TensorFlow's names for the ops, in alphabetical order.
    pub ops: Vec<&'static str>,
}

/// Every TensorFlow op that tf2lite has a lowering for.
pub fn supported_ops() -> Vec<OpFamily> {
    crate::legalize::supported_ops().into_iter().map(|(title, ops)| OpFamily { title, ops }).collect()
}

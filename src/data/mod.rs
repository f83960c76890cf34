//! Sample inputs for a model: from files, from a caller or invented.
//!
//! A file gives named arrays. `names` finds the one for each input, and `columns` cuts them into the inputs of single runs.

mod columns;
mod cut;
mod feedback;
mod folder;
mod invent;
mod media;
mod names;
mod npy;
mod rows;
mod source;
mod stream;

pub use columns::{Columns, Labels, Runs};
pub use feedback::{Carried, Feedback};
pub use folder::DataFiles;
pub use invent::{Inventor, OpenSizes};
pub use media::Preprocessing;
pub use names::{is_for_input, is_labels, is_marked_as_result, result_arrays};
pub use rows::{Rows, keeps_rows_apart, takes_vectors, try_rows};
pub use source::{Opener, SampleSource};

use crate::files;
use crate::ir::{Entry, Graph, Type, Value};
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use std::path::Path;

/// Named arrays that hold one sample or several: the content of one file.
#[derive(Clone, Default)]
pub struct Batch(pub Vec<(String, Tensor)>);

pub type Batches<'a> = Box<dyn Iterator<Item = Result<Columns>> + 'a>;

impl Batch {
    /// The inputs of one run, which serve only that signature.
    pub fn of_inputs(entry: &Entry, inputs: &[Tensor]) -> Batch {
        let names = entry
            .inputs
            .iter()
            .map(|input| names::most_particular_name(entry, input));
        Batch(names.zip(inputs.iter().cloned()).collect())
    }

    pub fn read(path: &Path) -> Result<Batch> {
        npy::arrays(files::map(path)?).map(Batch)
    }
}

/// What an app feeds to each input.
pub fn fed_types(graph: &Graph) -> Vec<Type> {
    let inputs = graph.inputs.iter();
    inputs.map(|&input| fed_type(graph, input)).collect()
}

/// What an app feeds to an input, before any quantization.
fn fed_type(graph: &Graph, input: Value) -> Type {
    if graph.quantization(input).is_some() {
        graph.ty(input).with_dtype(DType::F32)
    } else {
        graph.ty(input).clone()
    }
}

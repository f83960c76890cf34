//! Sample inputs for a model: from files, from a caller or invented.
//!
//! A file gives named arrays. `names` finds the one for each input, and `columns` cuts them into the inputs of single runs.

mod columns;
mod cut;
mod feedback;
mod invent;
mod names;
mod npy;
mod rows;
mod source;
mod stream;

pub use columns::{Columns, Runs};
pub use feedback::{Carried, Feedback};
pub use invent::{Inventor, OpenSizes};
pub use names::{is_for_input, is_marked_as_result, result_arrays};
pub use rows::{Rows, keeps_rows_apart, takes_vectors, try_rows};
pub use source::{Opener, SampleSource};

use crate::files;
use crate::ir::{Graph, Type, Value};
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};

/// Named arrays that hold one sample or several: the content of one file.
#[derive(Clone, Default)]
pub struct Batch(pub Vec<(String, Tensor)>);

pub type Batches<'a> = Box<dyn Iterator<Item = Result<Columns>> + 'a>;

impl Batch {
    pub fn read(path: &Path) -> Result<Batch> {
        npy::arrays(files::map(path)?).map(Batch)
    }
}

/// `path` itself, or the `.npy` and `.npz` files in that folder, in order.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }

    let children = path
        .read_dir()
        .with_context(|| format!("cannot read {}", path.display()))?;
    let mut files: Vec<_> = children.flatten().map(|child| child.path()).collect();
    files.retain(|file| is_data_file(file));
    files.sort();
    ensure!(
        !files.is_empty(),
        "{} holds no .npy or .npz file",
        path.display()
    );
    Ok(files)
}

fn is_data_file(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default();
    let extension = file.extension().unwrap_or_default();
    let is_hidden = name.as_encoded_bytes().starts_with(b".");
    !is_hidden && (extension.eq_ignore_ascii_case("npy") || extension.eq_ignore_ascii_case("npz"))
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

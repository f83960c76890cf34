//! Sample inputs for a model: from files, from a caller or invented.

mod columns;
mod npy;
mod rows;
mod source;
mod stream;

pub use columns::{Columns, Runs};
pub use rows::{Rows, keeps_rows_apart, takes_vectors, try_rows};

pub use source::{Opener, SampleSource};

use crate::error::{listed, printable, suggestion};
use crate::eval::Random;
use crate::files;
use crate::ir::{Entry, Graph, Type, Value};
use crate::schema::Code;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};

/// Named arrays that hold one sample or several: the content of one file.
#[derive(Clone, Default)]
pub struct Batch(pub Vec<(String, Tensor)>);

pub type Batches<'a> = Box<dyn Iterator<Item = Result<Columns>> + 'a>;

/// `path` itself, or the `.npy` and `.npz` files in that folder, in order.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_data = |file: &PathBuf| {
        let is_hidden = file
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden
            && file.extension().is_some_and(|extension| {
                ["npy", "npz"]
                    .iter()
                    .any(|known| extension.eq_ignore_ascii_case(known))
            })
    };
    let children = path
        .read_dir()
        .with_context(|| format!("cannot read {}", path.display()))?;
    let mut files: Vec<_> = children
        .flatten()
        .map(|child| child.path())
        .filter(is_data)
        .collect();
    files.sort();
    ensure!(
        !files.is_empty(),
        "{} holds no .npy or .npz file",
        path.display()
    );
    Ok(files)
}

/// What an app feeds to an input, before any quantization.
fn fed_type(graph: &Graph, input: Value) -> Type {
    if graph.quantization(input).is_some() {
        graph.ty(input).with_dtype(DType::F32)
    } else {
        graph.ty(input).clone()
    }
}

impl Batch {
    pub fn read(path: &Path) -> Result<Batch> {
        npy::arrays(files::map(path)?).map(Batch)
    }

    /// The array called `name`, with or without the prefix that tells inputs from outputs.
    pub fn find(&self, prefix: &str, name: &str) -> Option<&Tensor> {
        find(&self.0, prefix, name)
    }

    pub fn has_inputs_of(&self, entry: &Entry) -> bool {
        (0..entry.inputs.len()).all(|position| input_array(&self.0, entry, position).is_ok())
    }

    /// The inputs of each run. With `keep_whole`, arrays that fit the inputs as they are make one run.
    pub fn samples(
        &self,
        graph: &Graph,
        entry: &Entry,
        keep_whole: bool,
    ) -> Result<Vec<Vec<Tensor>>> {
        Columns::from(self.clone())
            .runs(graph, entry, keep_whole)?
            .collect()
    }
}

fn find<'a, T>(arrays: &'a [(String, T)], prefix: &str, name: &str) -> Option<&'a T> {
    let names = [
        format!("{prefix}:{name}"),
        name.into(),
        name.trim_end_matches(":0").into(),
    ];
    names
        .iter()
        .find_map(|wanted| arrays.iter().find(|(own, _)| own == wanted))
        .map(|(_, array)| array)
}

/// By the input's name or position. A name may start with a signature's key and a slash, to serve only that one.
fn input_array<'a, T>(arrays: &'a [(String, T)], entry: &Entry, position: usize) -> Result<&'a T> {
    let name = &entry.inputs[position];
    let named = |name: &str| {
        let keyed = entry
            .key
            .as_ref()
            .and_then(|key| find(arrays, "in", &format!("{key}/{name}")));
        keyed.or_else(|| find(arrays, "in", name))
    };
    let unnamed = || {
        named(&format!("arr_{position}")).or_else(|| named("").filter(|_| entry.inputs.len() == 1))
    };
    let names = || arrays.iter().map(|(own, _)| own.as_str());
    named(name).or_else(unnamed).with_context(|| {
        let hint = suggestion(name, names());
        format!(
            "it has no array for input '{}', but has {}{hint}",
            printable(name),
            listed(names())
        )
    })
}

/// Seeded values for an input of two models: floats from -1 to 1, or the whole range that a model quantizes them to, and
/// integers that are safe as indices. The second model fixes what the first leaves open.
pub fn invented(inputs: [(&Graph, Value); 2], random: &mut Random) -> Result<Tensor> {
    /// Large enough to survive the strides of an image network.
    const OPEN_SIZE: usize = 32;
    let [ty, other] = inputs.map(|(graph, input)| fed_type(graph, input));
    let sizes = ty
        .merge(&other.with_dtype(ty.dtype))
        .unwrap_or(ty.clone())
        .sizes()
        .unwrap_or_default();
    let shape: Vec<_> = sizes
        .iter()
        .enumerate()
        .map(|(axis, &size)| {
            size.try_into()
                .unwrap_or(if axis == 0 { 1 } else { OPEN_SIZE })
        })
        .collect();
    let (len, range) = (
        checked_len(&shape)?,
        inputs
            .into_iter()
            .find_map(|(graph, input)| quantized_range(graph, input)),
    );
    let (low, high) = match (range, ty.dtype) {
        (_, DType::String) => return Ok(Tensor::zeros(ty.dtype, &shape)),
        (_, DType::Resource | DType::Variant) => bail!("a {} input cannot be invented", ty.dtype),
        (Some(range), dtype) if dtype.is_float() => range,
        (_, DType::U8) => (0.0, 256.0),
        (_, dtype) if dtype.is_float() || dtype.is_complex() => (-1.0, 1.0),
        _ => (0.0, 2.0),
    };
    let values = Tensor::from_vec(
        &shape,
        (0..len)
            .map(|_| low + (high - low) * random.uniform())
            .collect(),
    );
    Ok(if ty.dtype == DType::Bool {
        values.cast(DType::U8)
    } else {
        values
    }
    .cast(ty.dtype))
}

/// The real values that an input can hold, if it is quantized or is only ever read by QUANTIZE. A range of next to
/// nothing comes from blank calibration data, and would hide that fault.
fn quantized_range(graph: &Graph, input: Value) -> Option<(f32, f32)> {
    let readers = || graph.users(input).map(|user| graph.op(user));
    let quantizer = readers()
        .next()
        .filter(|_| readers().all(|op| op.code == Code::Quantize));
    let value = [input]
        .into_iter()
        .chain(quantizer.and_then(|op| op.outputs.first().copied()))
        .find(|&value| graph.quantization(value).is_some())?;
    let [low, high] = graph.quantization(value)?.bounds(graph.dtype(value));
    (high - low > 1e-5).then_some((low, high))
}

//! Turns named arrays into the inputs of a model's runs, and reads each only when it is asked for.

use super::cut::{Cut, check_castable, fits};
use super::names::{input_array, is_labels};
use super::stream::{self, Stream};
use super::{Batch, fed_type};
use crate::error::printable;
use crate::files;
use crate::ir::{Entry, Graph, Type};
use crate::tensor::{DType, Span, Tensor};
use anyhow::{Context, Result, bail};
use std::iter;
use std::path::Path;

/// An array that holds one sample or several, in memory or still in its file.
#[derive(Clone)]
pub enum Column {
    Held(Tensor),
    Streamed(Stream),
}

/// The arrays of one file, with their names.
pub struct Columns(pub Vec<(String, Column)>);

/// The inputs of each run.
pub struct Runs {
    left: usize,
    inputs: Vec<Samples>,
}

/// The true classes of each run, or nothing.
pub type Labels = std::vec::IntoIter<Tensor>;

/// The values of one input, run by run.
type Samples = Box<dyn Iterator<Item = Result<Tensor>>>;

impl From<Tensor> for Column {
    fn from(tensor: Tensor) -> Column {
        Column::Held(tensor)
    }
}

impl From<Batch> for Columns {
    fn from(Batch(arrays): Batch) -> Columns {
        let held = arrays
            .into_iter()
            .map(|(name, tensor)| (name, tensor.into()));
        Columns(held.collect())
    }
}

impl Column {
    fn dtype(&self) -> DType {
        match self {
            Column::Held(tensor) => tensor.dtype(),
            Column::Streamed(stream) => stream.header.dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Column::Held(tensor) => tensor.shape(),
            Column::Streamed(stream) => &stream.header.shape,
        }
    }

    fn cut(&self, ty: &Type, keep_whole: bool) -> Result<Cut> {
        check_castable(self.dtype(), ty)?;
        if keep_whole {
            return Ok(Cut::whole(self.shape()));
        }
        Cut::into_samples(self.shape(), ty)
    }

    fn samples(&self, cut: Cut) -> Samples {
        match self {
            Column::Streamed(stream) => Box::new(stream.samples(cut)),
            Column::Held(tensor) => samples_of_tensor(tensor.clone(), cut),
        }
    }

    fn whole(&self) -> Result<Tensor> {
        let whole = self.samples(Cut::whole(self.shape())).next();
        whole.context("an array is missing")?
    }

    /// Its samples as an input takes them. An input with one sample, such as a threshold, has it in every run.
    fn samples_for_input(&self, cut: Cut, dtype: DType, label: String) -> Result<Samples> {
        let is_single = cut.count == 1;
        let as_input =
            move |sample: Result<Tensor>| Ok(sample.with_context(|| label.clone())?.cast(dtype));
        let mut samples = self.samples(cut).map(as_input);
        if is_single && let Some(only) = samples.next() {
            let only: Tensor = only?;
            return Ok(Box::new(iter::repeat_with(move || Ok(only.clone()))));
        }
        Ok(Box::new(samples))
    }
}

fn samples_of_tensor(tensor: Tensor, Cut { count, shape }: Cut) -> Samples {
    if tensor.len() == shape.iter().product::<usize>() {
        return Box::new(iter::once(Ok(tensor.reshaped(&shape))));
    }

    let rows_each = if shape.len() == tensor.rank() {
        shape[0]
    } else {
        1
    };
    Box::new((0..count).map(move |index| {
        let rows = tensor.narrowed(0, Span::run(index * rows_each, rows_each));
        Ok(rows.reshaped(&shape))
    }))
}

impl Columns {
    pub fn open(path: &Path) -> Result<Columns> {
        files::note_reading(path)?;
        let Some(streams) = stream::streams(path) else {
            return Batch::read(path).map(Columns::from);
        };
        let streamed = streams
            .into_iter()
            .map(|(name, stream)| (name, Column::Streamed(stream)));
        Ok(Columns(streamed.collect()))
    }

    /// Reads every array whole.
    pub fn into_batch(self) -> Result<Batch> {
        let mut arrays = Vec::new();
        for (name, column) in self.0 {
            arrays.push((name, column.whole()?));
        }
        Ok(Batch(arrays))
    }

    /// An equal part of the array of labels for each of `runs`, if there is such an array and it divides so.
    pub fn labels(&self, entry: &Entry, runs: usize) -> Result<Labels> {
        let Some((_, column)) = self.0.iter().find(|(name, _)| is_labels(name, entry)) else {
            return Ok(Labels::default());
        };
        let whole = column.whole()?;
        if whole.is_empty() || whole.dtype().size() == 0 || !whole.len().is_multiple_of(runs) {
            return Ok(Labels::default());
        }
        let len = whole.len() / runs;
        let part = |run: usize| whole.take(&[len], len, [run * len]);
        Ok((0..runs).map(part).collect::<Vec<_>>().into_iter())
    }

    pub fn has_empty_array(&self) -> bool {
        self.0.iter().any(|(_, column)| column.shape().contains(&0))
    }

    /// `types` are those of the inputs. With `keep_whole`, arrays that fit the inputs as they are make one run.
    pub fn runs(&self, types: &[Type], entry: &Entry, keep_whole: bool) -> Result<Runs> {
        let positions = 0..entry.inputs.len();
        let arrays = positions
            .clone()
            .map(|position| input_array(&self.0, entry, position));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        if let [only] = types
            && let Some(series) = self.series(only, keep_whole)
        {
            return Ok(series);
        }

        let label = |position: usize| format!("input '{}'", printable(&entry.inputs[position]));
        let all_fit = arrays
            .iter()
            .zip(types)
            .all(|(array, ty)| fits(array.shape(), ty));
        let mut cuts = Vec::new();
        for position in positions {
            let cut = arrays[position].cut(&types[position], keep_whole && all_fit);
            cuts.push(cut.with_context(|| label(position))?);
        }

        let count = cuts.iter().map(|cut| cut.count).max().unwrap_or(1);
        if let Some(odd) = cuts
            .iter()
            .position(|cut| cut.count != 1 && cut.count != count)
        {
            bail!(
                "{} has {} samples, and another has {count}",
                label(odd),
                cuts[odd].count
            );
        }

        let mut inputs = Vec::new();
        for (position, cut) in cuts.into_iter().enumerate() {
            inputs.push(arrays[position].samples_for_input(
                cut,
                types[position].dtype,
                label(position),
            )?);
        }
        Ok(Runs {
            left: count,
            inputs,
        })
    }

    /// Whether each array holds samples for the graph's only input.
    pub fn is_series(&self, graph: &Graph) -> bool {
        let &[input] = &graph.inputs[..] else {
            return false;
        };
        self.series(&fed_type(graph, input), false).is_some()
    }

    /// The runs of what `numpy.savez(file, *samples)` writes for one input: `arr_0`, `arr_1` and so on, all alike.
    fn series(&self, ty: &Type, keep_whole: bool) -> Option<Runs> {
        let [(_, first), _, ..] = &self.0[..] else {
            return None;
        };

        let mut parts = Vec::new();
        for (index, (name, column)) in self.0.iter().enumerate() {
            let is_alike =
                column.dtype() == first.dtype() && column.shape().len() == first.shape().len();
            if !is_alike || *name != format!("arr_{index}") {
                return None;
            }
            let cut = column
                .cut(ty, keep_whole && fits(column.shape(), ty))
                .ok()?;
            parts.push((column.clone(), cut));
        }

        let left = parts.iter().map(|(_, cut)| cut.count).sum();
        let dtype = ty.dtype;
        let samples = parts
            .into_iter()
            .flat_map(|(column, cut)| column.samples(cut));
        let inputs: Samples = Box::new(samples.map(move |sample| Ok(sample?.cast(dtype))));
        Some(Runs {
            left,
            inputs: vec![inputs],
        })
    }
}

impl Iterator for Runs {
    type Item = Result<Vec<Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        self.inputs.iter_mut().map(Iterator::next).collect()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Runs {}

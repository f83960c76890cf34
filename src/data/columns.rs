//! Cuts named arrays into the samples that a model's inputs take.

use super::stream::{self, Stream};
use super::{Batch, fed_type, input_array};
use crate::error::printable;
use crate::ir::{Entry, Graph, Type, dims_of};
use crate::tensor::{DType, Span, Tensor};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;

/// An array that holds one sample or several, in memory or still in its file.
#[derive(Clone)]
pub enum Column {
    Held(Tensor),
    Streamed(Stream),
}

/// The arrays of one file, with their names.
pub struct Columns(pub Vec<(String, Column)>);

/// The inputs of each run, read as they are asked for.
pub struct Runs {
    left: usize,
    inputs: Vec<Pieces>,
}

type Pieces = Box<dyn Iterator<Item = Result<Tensor>>>;

impl From<Tensor> for Column {
    fn from(tensor: Tensor) -> Column {
        Column::Held(tensor)
    }
}

impl From<Batch> for Columns {
    fn from(batch: Batch) -> Columns {
        Columns(
            batch
                .0
                .into_iter()
                .map(|(name, tensor)| (name, tensor.into()))
                .collect(),
        )
    }
}

impl Column {
    fn layout(&self) -> (DType, &[usize]) {
        match self {
            Column::Held(tensor) => (tensor.dtype(), tensor.shape()),
            Column::Streamed(stream) => (stream.header.dtype, &stream.header.shape),
        }
    }

    /// Several pieces divide the first axis, and may leave a remainder.
    fn pieces(&self, count: usize, shape: Vec<usize>) -> Pieces {
        match self {
            Column::Streamed(stream) => Box::new(stream.pieces(count, shape)),
            Column::Held(tensor) if tensor.len() == shape.iter().product::<usize>() => {
                Box::new(std::iter::once(Ok(tensor.reshaped(&shape))))
            }
            Column::Held(tensor) => {
                let (tensor, rows) = (
                    tensor.clone(),
                    if shape.len() == tensor.rank() {
                        shape[0]
                    } else {
                        1
                    },
                );
                Box::new((0..count).map(move |index| {
                    Ok(tensor
                        .narrowed(0, Span::run(index * rows, rows))
                        .reshaped(&shape))
                }))
            }
        }
    }

    /// The number and the shape of its samples: batches along its first axis, one per index of an extra axis, or itself.
    fn cut(&self, ty: &Type, keep_whole: bool) -> Result<(usize, Vec<usize>)> {
        let (dtype, shape) = self.layout();
        let is_castable =
            dtype == ty.dtype || (dtype.size().min(ty.dtype.size()) > 0 && !dtype.is_complex());
        ensure!(is_castable, "the data is {dtype}, but the model takes {ty}");
        ensure!(keep_whole || !shape.contains(&0), "there are no samples");
        let batch = ty
            .dims
            .iter()
            .flatten()
            .next()
            .and_then(|dim| dim.value())
            .map_or(1, |size| size.max(1) as usize);
        let batched = |rest: &[usize]| [&[batch], rest].concat();
        Ok(match shape {
            _ if keep_whole => (1, shape.into()),
            [count, rest @ ..] if count % batch == 0 && fits(&batched(rest), ty) => {
                (count / batch, batched(rest))
            }
            [count, rest @ ..] if fits(rest, ty) => (*count, rest.into()),
            _ if fits(shape, ty) => (1, shape.into()),
            _ if fits(&[&[1], shape].concat(), ty) => (1, [&[1], shape].concat()),
            [count, rest @ ..] if *count > batch && fits(&batched(rest), ty) => {
                (count / batch, batched(rest))
            }
            _ => bail!("the data has the shape {shape:?}, but the model takes {ty}"),
        })
    }
}

fn fits(shape: &[usize], ty: &Type) -> bool {
    ty.merge(&Type::new(ty.dtype, dims_of(shape))).is_some()
}

impl Columns {
    pub fn open(path: &Path) -> Result<Columns> {
        let Some(streams) = stream::streams(path) else {
            return Batch::read(path).map(Columns::from);
        };
        Ok(Columns(
            streams
                .into_iter()
                .map(|(name, stream)| (name, Column::Streamed(stream)))
                .collect(),
        ))
    }

    /// What `numpy.savez(file, *samples)` writes for one input: `first` is `arr_0`, and all the others are like it.
    fn series(&self, first: &Column, ty: &Type, keep_whole: bool) -> Option<Runs> {
        let (dtype, rank) = (first.layout().0, first.layout().1.len());
        let part = |(index, (name, column)): (usize, &(String, Column))| {
            let is_alike = *name == format!("arr_{index}")
                && (column.layout().0, column.layout().1.len()) == (dtype, rank);
            Some((
                column.clone(),
                column
                    .cut(ty, keep_whole && fits(column.layout().1, ty))
                    .ok()
                    .filter(|_| is_alike)?,
            ))
        };
        let parts = self
            .0
            .iter()
            .enumerate()
            .map(part)
            .collect::<Option<Vec<_>>>()
            .filter(|parts| parts.len() > 1)?;
        let (left, dtype) = (parts.iter().map(|(_, (count, _))| count).sum(), ty.dtype);
        let pieces = parts
            .into_iter()
            .flat_map(|(column, (count, shape))| column.pieces(count, shape));
        Some(Runs {
            left,
            inputs: vec![Box::new(pieces.map(move |piece| Ok(piece?.cast(dtype))))],
        })
    }

    pub fn is_series(&self, graph: &Graph) -> bool {
        let (Some((_, first)), &[input]) = (self.0.first(), &graph.inputs[..]) else {
            return false;
        };
        self.series(first, &fed_type(graph, input), false).is_some()
    }

    /// Reads every array whole.
    pub fn into_batch(self) -> Result<Batch> {
        let mut arrays = Vec::new();
        for (name, column) in self.0 {
            let whole = column
                .pieces(1, column.layout().1.into())
                .next()
                .context("an array is missing")?;
            arrays.push((name, whole?));
        }
        Ok(Batch(arrays))
    }

    pub fn has_empty_array(&self) -> bool {
        self.0
            .iter()
            .any(|(_, column)| column.layout().1.contains(&0))
    }

    /// With `keep_whole`, arrays that fit the inputs as they are make one run.
    pub fn runs(&self, graph: &Graph, entry: &Entry, keep_whole: bool) -> Result<Runs> {
        let arrays = (0..entry.inputs.len()).map(|position| input_array(&self.0, entry, position));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let types: Vec<_> = graph
            .inputs
            .iter()
            .map(|&input| fed_type(graph, input))
            .collect();
        if let ([only], [ty]) = (&arrays[..], &types[..])
            && let Some(series) = self.series(only, ty, keep_whole)
        {
            return Ok(series);
        }
        let keep_whole = keep_whole
            && arrays
                .iter()
                .zip(&types)
                .all(|(array, ty)| fits(array.layout().1, ty));
        let name = |position: usize| format!("input '{}'", printable(&entry.inputs[position]));
        let cut = |position: usize| {
            arrays[position]
                .cut(&types[position], keep_whole)
                .with_context(|| name(position))
        };
        let cuts = (0..arrays.len()).map(cut).collect::<Result<Vec<_>>>()?;
        let left = cuts.iter().map(|cut| cut.0).max().unwrap_or(1);
        if let Some(odd) = cuts.iter().position(|cut| ![1, left].contains(&cut.0)) {
            bail!(
                "{} has {} samples, and another has {left}",
                name(odd),
                cuts[odd].0
            );
        }
        let input = |(position, (count, shape)): (usize, (usize, Vec<usize>))| -> Result<Pieces> {
            let (name, dtype) = (name(position), types[position].dtype);
            let pieces = arrays[position].pieces(count, shape);
            let mut pieces =
                pieces.map(move |piece| Ok(piece.with_context(|| name.clone())?.cast(dtype)));
            // An input with one sample, such as a threshold, has it in every run.
            Ok(
                match (count == 1).then(|| pieces.next()).flatten().transpose()? {
                    Some(only) => Box::new(std::iter::repeat_with(move || Ok(only.clone()))),
                    None => Box::new(pieces),
                },
            )
        };
        Ok(Runs {
            left,
            inputs: cuts
                .into_iter()
                .enumerate()
                .map(input)
                .collect::<Result<_>>()?,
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

//! Einsum, as one matrix product between as few transposes and reshapes as its labels allow.

use super::equation::{Equation, Label};
use crate::legalize::lower::prelude::*;

/// A tensor with a label per axis.
#[derive(Clone)]
struct Term {
    value: Value,
    labels: Vec<Label>,
}

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    let Equation { inputs, output } =
        Equation::parse(b, &n.attr::<String>("equation")?, n.all_inputs())?;
    let mut terms = Vec::new();
    for (index, &value) in n.all_inputs().iter().enumerate() {
        let others = inputs
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != index)
            .flat_map(|(_, labels)| labels);
        let needed: Vec<_> = others.chain(&output).copied().collect();
        terms.push(
            Term {
                value,
                labels: inputs[index].clone(),
            }
            .diagonals(b)?
            .summed_to(b, &needed)?,
        );
    }
    let distinct = distinct(&output);
    let result = match &terms[..] {
        [only] => only.clone(),
        [x, y] if x.labels.iter().all(|label| output.contains(label)) => {
            outer_product(b, x, y, &distinct)?
        }
        [x, y] if goes_first(b, y, x, &distinct) => contract(b, y, x, &distinct)?,
        [x, y] => contract(b, x, y, &distinct)?,
        _ => bail!("it takes one or two operands"),
    };
    result.arranged(b, &distinct)?.onto_diagonals(b, &output)
}

fn distinct(labels: &[Label]) -> Vec<Label> {
    (0..labels.len())
        .filter(|&axis| !labels[..axis].contains(&labels[axis]))
        .map(|axis| labels[axis])
        .collect()
}

fn those(labels: &[Label], keep: impl Fn(&Label) -> bool) -> Vec<Label> {
    labels.iter().copied().filter(keep).collect()
}

/// The first two axes that share a label.
fn repetition(labels: &[Label]) -> Option<(usize, usize)> {
    (0..labels.len()).find_map(|later| {
        Some((
            labels[..later]
                .iter()
                .position(|&own| own == labels[later])?,
            later,
        ))
    })
}

fn range(b: &mut Builder, end: Value, step: Value) -> Result<Value> {
    let start = b.int(0);
    b.apply(Code::Range, &[start, end, step])
}

impl Term {
    fn has(&self, label: &Label) -> bool {
        self.labels.contains(label)
    }

    fn axis(&self, label: &Label) -> usize {
        self.labels
            .iter()
            .position(|own| own == label)
            .expect("the label is one of the term's")
    }

    fn extents(&self, b: &mut Builder, labels: &[Label]) -> Result<Vec<Value>> {
        labels
            .iter()
            .map(|label| b.dim(self.value, self.axis(label) as i64))
            .collect()
    }

    fn arranged(&self, b: &mut Builder, labels: &[Label]) -> Result<Term> {
        let axes: Vec<_> = labels.iter().map(|label| self.axis(label)).collect();
        Ok(Term {
            value: b.transpose(self.value, &axes)?,
            labels: labels.to_vec(),
        })
    }

    /// The tensor with one axis per group of labels. An empty group gives an axis of size one.
    fn grouped(&self, b: &mut Builder, groups: &[&[Label]]) -> Result<Value> {
        let arranged = self.arranged(b, &groups.concat())?.value;
        if groups.iter().all(|group| group.len() == 1) {
            return Ok(arranged);
        }
        let mut extents = Vec::new();
        for group in groups {
            let factors = self.extents(b, group)?;
            extents.push(
                factors
                    .into_iter()
                    .try_fold(b.int(1), |product, factor| b.mul(product, factor))?,
            );
        }
        b.reshape_by(arranged, &extents)
    }

    /// The tensor in a shape that broadcasts along those of `labels` that it lacks.
    fn aligned(&self, b: &mut Builder, labels: &[Label]) -> Result<Value> {
        let groups = labels.chunks(1).skip_while(|label| !self.has(&label[0]));
        self.grouped(
            b,
            &groups
                .map(|label| if self.has(&label[0]) { label } else { &[] })
                .collect::<Vec<_>>(),
        )
    }

    /// Leaves one axis of each label: the diagonal of those that share it.
    fn diagonals(mut self, b: &mut Builder) -> Result<Term> {
        while let Some((first, second)) = repetition(&self.labels) {
            let others: Vec<_> = (0..self.labels.len())
                .filter(|axis| ![first, second].contains(axis))
                .collect();
            let (side, other_side) = (
                b.dim(self.value, first as i64)?,
                b.dim(self.value, second as i64)?,
            );
            let sides = b.fact(side).int().zip(b.fact(other_side).int());
            ensure!(
                sides.is_none_or(|(a, b)| a == b),
                "axes with one label differ in size in {}",
                b.ty(self.value)
            );
            let (area, step) = (b.mul(side, side)?, b.add(side, 1)?);
            let mut extents: Vec<_> = others
                .iter()
                .map(|&axis| b.dim(self.value, axis as i64))
                .collect::<Result<_>>()?;
            extents.push(area);
            let squares = b.transpose(self.value, &[&others[..], &[first, second]].concat())?;
            let (flat, places) = (b.reshape_by(squares, &extents)?, range(b, area, step)?);
            let labels = others
                .iter()
                .chain([&first])
                .map(|&axis| self.labels[axis])
                .collect();
            self = Term {
                value: b.gather(flat, places, others.len() as i64)?,
                labels,
            };
        }
        Ok(self)
    }

    /// The reverse: where `labels` repeats one, the values lie on the diagonal, among zeros.
    fn onto_diagonals(&self, b: &mut Builder, labels: &[Label]) -> Result<Value> {
        let first_axis = |axis: usize| {
            labels
                .iter()
                .position(|&label| label == labels[axis])
                .unwrap_or(axis)
        };
        let repeats: Vec<_> = (0..labels.len())
            .filter(|&axis| first_axis(axis) != axis)
            .collect();
        let mut value = repeats
            .iter()
            .try_fold(self.value, |value, &axis| b.expand_dims(value, axis as i64))?;
        for axis in repeats {
            let (side, one) = (self.extents(b, &[labels[axis]])?[0], b.int(1));
            let places = range(b, side, one)?;
            let mut along = |axis: usize| {
                b.reshape_to(
                    places,
                    &[vec![-1], vec![1; labels.len() - 1 - axis]].concat(),
                )
            };
            let (rows, columns) = (along(first_axis(axis))?, along(axis)?);
            let on_diagonal = b.equal(rows, columns)?;
            value = b.select(on_diagonal, value, 0)?;
        }
        Ok(value)
    }

    fn summed_to(self, b: &mut Builder, needed: &[Label]) -> Result<Term> {
        let spare = those(&self.labels, |label| !needed.contains(label));
        if spare.is_empty() {
            return Ok(self);
        }
        let axes: Vec<_> = spare.iter().map(|label| self.axis(label) as i64).collect();
        let value = b.reduce(Code::Sum, self.value, &axes, false)?;
        Ok(Term {
            value,
            labels: those(&self.labels, |label| needed.contains(label)),
        })
    }
}

/// For two terms with nothing to sum over.
fn outer_product(b: &mut Builder, x: &Term, y: &Term, output: &[Label]) -> Result<Term> {
    let (x, y) = (x.aligned(b, output)?, y.aligned(b, output)?);
    Ok(Term {
        value: b.mul(x, y)?,
        labels: output.to_vec(),
    })
}

/// Whether `x` is the better left factor. Weights belong on the right, and otherwise the output's last axis does.
fn goes_first(b: &Builder, x: &Term, y: &Term, output: &[Label]) -> bool {
    b.as_constant(x.value).is_none()
        && output
            .last()
            .is_some_and(|last| y.has(last) && !x.has(last))
}

fn contract(b: &mut Builder, x: &Term, y: &Term, output: &[Label]) -> Result<Term> {
    let is_constant = |term: &Term| b.as_constant(term.value).is_some();
    // Rearranging a constant is free, so the other term decides the order of the shared labels.
    let leader = if is_constant(x) { y } else { x };
    let batch = those(&leader.labels, |label| {
        x.has(label) && y.has(label) && output.contains(label)
    });
    let depth = those(&leader.labels, |label| !output.contains(label));
    let own = |term: &Term, other: &Term| {
        let in_place = those(&term.labels, |label| !other.has(label));
        let stays = [
            [&batch[..], &in_place, &depth].concat(),
            [&batch[..], &depth, &in_place].concat(),
        ];
        if stays.contains(&term.labels) && !is_constant(term) {
            in_place
        } else {
            those(output, |label| !other.has(label))
        }
    };
    let (rows, columns) = (own(x, y), own(y, x));
    let flip_x =
        !is_constant(y) && !rows.is_empty() && x.labels == [&batch[..], &depth, &rows].concat();
    let flip_y = !is_constant(y) && !columns.is_empty() && y.labels.last() == depth.last();

    // Against a single matrix, the rows can stay apart as batch axes.
    let rows_apart = batch.is_empty() && !flip_x && (1..=4).contains(&rows.len());
    let row_groups = if rows_apart {
        rows.chunks(1).collect()
    } else {
        vec![&rows[..]]
    };
    let mut factor = |term: &Term, mut groups: Vec<&[Label]>, flip: bool| {
        if flip {
            groups.reverse();
        }
        term.grouped(b, &batch.chunks(1).chain(groups).collect::<Vec<_>>())
    };
    let factors = [
        factor(x, [row_groups, vec![&depth]].concat(), flip_x)?,
        factor(y, vec![&depth, &columns], flip_y)?,
    ];
    let mut value = b.emit(
        Code::BatchMatmul,
        &factors,
        attrs![ADJ_X = flip_x, ADJ_Y = flip_y],
    )?;
    if columns.len() != 1 || !(rows_apart || rows.len() == 1) {
        let leading: Vec<_> = (0..batch.len() as i64)
            .map(|axis| b.dim(value, axis))
            .collect::<Result<_>>()?;
        let extents = [leading, x.extents(b, &rows)?, y.extents(b, &columns)?].concat();
        value = b.reshape_by(value, &extents)?;
    }
    Ok(Term {
        value,
        labels: [batch, rows, columns].concat(),
    })
}

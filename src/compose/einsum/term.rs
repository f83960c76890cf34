//! A tensor of an Einsum, whose axes are rearranged, merged and summed by their labels.

use super::equation::Label;
use crate::compose::prelude::*;

/// A tensor with a label per axis.
#[derive(Clone)]
pub struct Term {
    pub value: Value,
    pub labels: Vec<Label>,
}

pub fn filtered(labels: &[Label], keep: impl Fn(&Label) -> bool) -> Vec<Label> {
    labels.iter().copied().filter(keep).collect()
}

/// Each axis whose label an earlier one has, as a pair of the first such axis and itself.
fn repetitions(labels: &[Label]) -> Vec<[usize; 2]> {
    let mut pairs = Vec::new();
    for (axis, label) in labels.iter().enumerate() {
        if let Some(first) = labels[..axis].iter().position(|earlier| earlier == label) {
            pairs.push([first, axis]);
        }
    }
    pairs
}

impl Term {
    pub fn has(&self, label: &Label) -> bool {
        self.labels.contains(label)
    }

    pub fn is_constant(&self, b: &Builder) -> bool {
        b.as_constant(self.value).is_some()
    }

    fn axis(&self, label: &Label) -> usize {
        self.labels
            .iter()
            .position(|own| own == label)
            .expect("the label is one of the term's")
    }

    fn extent(&self, b: &mut Builder, label: &Label) -> Result<Value> {
        b.dim(self.value, self.axis(label) as i64)
    }

    pub fn extents(&self, b: &mut Builder, labels: &[Label]) -> Result<Vec<Value>> {
        labels.iter().map(|label| self.extent(b, label)).collect()
    }

    pub fn transposed(&self, b: &mut Builder, labels: &[Label]) -> Result<Term> {
        let axes: Vec<_> = labels.iter().map(|label| self.axis(label)).collect();
        Ok(Term {
            value: b.transpose(self.value, &axes)?,
            labels: labels.to_vec(),
        })
    }

    /// The tensor with one axis per group of labels. An empty group gives an axis of size one.
    pub fn grouped(&self, b: &mut Builder, groups: &[&[Label]]) -> Result<Value> {
        let transposed = self.transposed(b, &groups.concat())?.value;
        if groups.iter().all(|group| group.len() == 1) {
            return Ok(transposed);
        }

        let mut extents = Vec::new();
        for group in groups {
            extents.push(self.merged_extent(b, group)?);
        }
        b.reshape_by(transposed, &extents)
    }

    fn merged_extent(&self, b: &mut Builder, group: &[Label]) -> Result<Value> {
        let factors = self.extents(b, group)?;
        let mut product = b.int(1);
        for factor in factors {
            product = b.mul(product, factor)?;
        }
        Ok(product)
    }

    /// The tensor in a shape that broadcasts along those of `labels` that it lacks.
    pub fn broadcastable(&self, b: &mut Builder, labels: &[Label]) -> Result<Value> {
        let mut groups: Vec<&[Label]> = Vec::new();
        // Leading axes broadcast without being there.
        for label in labels.iter().skip_while(|label| !self.has(label)) {
            if self.has(label) {
                groups.push(std::slice::from_ref(label));
            } else {
                groups.push(&[]);
            }
        }
        self.grouped(b, &groups)
    }

    /// Sums over the axes whose labels are not `needed`.
    pub fn summed_to(self, b: &mut Builder, needed: &[Label]) -> Result<Term> {
        let spare = filtered(&self.labels, |label| !needed.contains(label));
        if spare.is_empty() {
            return Ok(self);
        }

        let axes: Vec<_> = spare.iter().map(|label| self.axis(label) as i64).collect();
        Ok(Term {
            value: b.reduce(Code::Sum, self.value, &axes, false)?,
            labels: filtered(&self.labels, |label| needed.contains(label)),
        })
    }

    /// Leaves one axis of each label: the diagonal of those that share it.
    pub fn diagonals(mut self, b: &mut Builder) -> Result<Term> {
        while let Some(&[first, second]) = repetitions(&self.labels).first() {
            self = self.diagonal(b, first, second)?;
        }
        Ok(self)
    }

    /// Moves two axes last and flattens them. Their diagonal is then every element at a multiple of the side plus one.
    fn diagonal(&self, b: &mut Builder, first: usize, second: usize) -> Result<Term> {
        let side = b.dim(self.value, first as i64)?;
        let other_side = b.dim(self.value, second as i64)?;
        let known_sides = b.fact(side).int().zip(b.fact(other_side).int());
        ensure!(
            known_sides.is_none_or(|(side, other_side)| side == other_side),
            "axes with one label differ in size in {}",
            b.ty(self.value)
        );
        let area = b.mul(side, side)?;
        let step = b.add(side, 1)?;

        let others: Vec<_> = (0..self.labels.len())
            .filter(|&axis| axis != first && axis != second)
            .collect();
        let mut extents = Vec::new();
        let mut labels = Vec::new();
        for &axis in &others {
            extents.push(b.dim(self.value, axis as i64)?);
            labels.push(self.labels[axis]);
        }
        extents.push(area);
        labels.push(self.labels[first]);

        let order = [&others[..], &[first, second]].concat();
        let squares = b.transpose(self.value, &order)?;
        let flat = b.reshape_by(squares, &extents)?;

        let start = b.int(0);
        let places = b.apply(Code::Range, &[start, area, step])?;
        let value = b.gather(flat, places, others.len() as i64)?;
        Ok(Term { value, labels })
    }

    /// The reverse of `diagonals`: where `labels` repeats one, the values lie on the diagonal, among zeros.
    pub fn onto_diagonals(&self, b: &mut Builder, labels: &[Label]) -> Result<Value> {
        let repetitions = repetitions(labels);
        let mut value = self.value;
        for &[_, repeat] in &repetitions {
            value = b.expand_dims(value, repeat as i64)?;
        }

        for [first, repeat] in repetitions {
            let side = self.extent(b, &labels[repeat])?;
            let numbers = b.iota(side)?;
            let rows = along_axis(b, numbers, first, labels.len())?;
            let columns = along_axis(b, numbers, repeat, labels.len())?;
            let is_on_diagonal = b.equal(rows, columns)?;
            value = b.select(is_on_diagonal, value, 0)?;
        }
        Ok(value)
    }
}

/// Shapes a vector so that it runs along `axis` of a tensor of `rank` axes, and broadcasts along the others.
fn along_axis(b: &mut Builder, vector: Value, axis: usize, rank: usize) -> Result<Value> {
    let mut shape = vec![1; rank - axis];
    shape[0] = -1;
    b.reshape_to(vector, &shape)
}

//! Changes a tensor of any rank through views that have few axes.
//!
//! A view keeps the axes that are to change, and merges each run of the others into one. To pad axes 1 and 5 of six
//! with a kernel that takes four, say, the tensor is viewed as `[0, 1, 2·3·4·5]` and then as `[0·1·2·3·4, 5]`.

use super::extents_along;
use crate::ir::Value;
use crate::ops::Builder;
use anyhow::Result;

/// A tensor's elements in their order, and the extents that it is meant to have, whatever its shape is for now.
pub struct Unshaped {
    pub elements: Value,
    pub extents: Vec<Value>,
}

/// For each axis of a view: the original axis that is to change, or `None` for merged ones that stay.
pub type Layout = [Option<usize>];

impl Unshaped {
    pub fn of(b: &mut Builder, x: Value) -> Result<Unshaped> {
        Ok(Unshaped {
            elements: x,
            extents: b.dim_values(x)?,
        })
    }

    pub fn shaped(self, b: &mut Builder) -> Result<Value> {
        b.reshape_by(self.elements, &self.extents)
    }

    /// Merges each group of neighbouring axes into one.
    pub fn view(&self, b: &mut Builder, groups: &[Vec<usize>]) -> Result<Value> {
        let mut merged = Vec::new();
        for group in groups {
            merged.push(b.product(&extents_along(&self.extents, group))?);
        }
        b.reshape_by(self.elements, &merged)
    }

    /// Applies `change`, which keeps the rank, to views of at most `most` axes, until it has seen all of `axes`.
    pub fn change(
        &mut self,
        b: &mut Builder,
        mut axes: &[usize],
        most: usize,
        mut change: impl FnMut(&mut Builder, Value, &Layout) -> Result<Value>,
    ) -> Result<()> {
        while !axes.is_empty() {
            let fits = |&count: &usize| self.groups(&axes[..count]).len() <= most;
            let count = (1..=axes.len()).rfind(fits).unwrap_or(1);
            let (now, later) = axes.split_at(count);

            let groups = self.groups(now);
            let changing_axis = |group: &Vec<usize>| now.contains(&group[0]).then_some(group[0]);
            let layout: Vec<_> = groups.iter().map(changing_axis).collect();
            let view = self.view(b, &groups)?;
            self.elements = change(b, view, &layout)?;

            for (place, axis) in layout.into_iter().enumerate() {
                if let Some(axis) = axis {
                    self.extents[axis] = b.dim(self.elements, place as i64)?;
                }
            }
            axes = later;
        }
        Ok(())
    }

    /// Each of `separate` by itself, and the runs of axes between them.
    fn groups(&self, separate: &[usize]) -> Vec<Vec<usize>> {
        let all: Vec<_> = (0..self.extents.len()).collect();
        all.chunk_by(|axis, next| !separate.contains(axis) && !separate.contains(next))
            .map(<[usize]>::to_vec)
            .collect()
    }
}

//! Variables on integers: one range for all that is ever assigned to each.

use super::{Plan, Rebuild};
use crate::ir::{Attrs, Graph, Op};
use crate::quantize::calibrate::Range;
use crate::quantize::kernels::is_float;
use crate::quantize::parameters::Parameters;
use crate::quantize::places;
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME};
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

/// A container, and a name in it.
pub type Name = (String, String);

/// `None` for a handle that was passed in from another graph.
fn name(graph: &Graph, op: &Op) -> Option<Name> {
    let handle = graph.op(graph.producer(*op.inputs.first()?)?);
    (handle.code == Code::VarHandle)
        .then(|| (handle.attrs.get(CONTAINER), handle.attrs.get(SHARED_NAME)))
}

impl Plan<'_> {
    /// Errors that build up from call to call escape the measurement, so variables are stored only where float is
    /// forbidden. That also rules out repair, which could leave the uses of one variable with different types.
    pub(super) fn stored_variables(&self) -> FxHashMap<Name, Parameters> {
        let mut ranges = FxHashMap::<Name, Option<Range>>::default();
        let is_use = |op: &Op| matches!(op.code, Code::ReadVariable | Code::AssignVariable);
        for ((index, _), graph, op) in
            places(self.module).filter(|(.., op)| self.settings.integer_only && is_use(op))
        {
            let Some(name) = name(graph, op) else {
                return FxHashMap::default();
            };
            let content = op
                .outputs
                .first()
                .or(op.inputs.get(1))
                .filter(|&&value| is_float(graph, value));
            let own = content
                .filter(|&&value| !op.is_pinned() && !self.exact.contains(&(index, value)))
                .and_then(|&value| self.range(index, value));
            let all = ranges.entry(name).or_insert(own);
            *all = all.zip(own).map(|(all, own)| all.union(own));
        }
        ranges
            .into_iter()
            .filter_map(|(name, range)| Some((name, Parameters::covering(range?, self.dtype))))
            .collect()
    }

    pub(super) fn variable_parameters(&self, index: usize, op: &Op) -> Option<Parameters> {
        self.variables
            .get(&name(&self.module.graphs[index], op)?)
            .copied()
    }
}

impl Rebuild<'_> {
    pub(super) fn variable(&mut self, op: &Op, attrs: Attrs) -> Result<()> {
        let parameters = self
            .plan
            .variable_parameters(self.index, op)
            .context("the variable has no range")?;
        let inputs = self.passed(&op.inputs, &[None, Some(parameters)])?;
        self.emit(op, &inputs, attrs, &[Some(parameters)]);
        Ok(())
    }
}

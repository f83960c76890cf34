//! Variables on integers: one range for all that is ever assigned to each.

use super::Chooser;
use super::parameters::Parameters;
use crate::quantize::observe::Range;
use crate::quantize::sites::{OpSite, sites};
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME};
use rustc_hash::FxHashMap;

#[derive(PartialEq, Eq, Hash)]
pub struct Name {
    container: String,
    shared_name: String,
}

/// The variable that an op reads or assigns. `None` for a handle that was passed in from another graph.
fn name(site: OpSite) -> Option<Name> {
    let handle = site
        .graph
        .op(site.graph.producer(*site.op.inputs.first()?)?);
    (handle.code == Code::VarHandle).then(|| Name {
        container: handle.attrs.get(CONTAINER),
        shared_name: handle.attrs.get(SHARED_NAME),
    })
}

impl Chooser<'_> {
    /// Errors build up in a variable from call to call, so they are stored only where float is forbidden. That also rules
    /// out repair, which could leave the uses of one variable with different types.
    pub(super) fn stored_variables(&self) -> FxHashMap<Name, Parameters> {
        if !self.settings.integer_only {
            return FxHashMap::default();
        }
        // `None` once any use has no range.
        let mut ranges = FxHashMap::<Name, Option<Range>>::default();
        for site in sites(self.module)
            .filter(|site| matches!(site.op.code, Code::ReadVariable | Code::AssignVariable))
        {
            let Some(name) = name(site) else {
                return FxHashMap::default();
            };
            let own = self.content_range(site);
            let all = ranges.entry(name).or_insert(own);
            *all = all.zip(own).map(|(all, own)| all.union(own));
        }
        let covered = |(name, range): (Name, Option<Range>)| {
            Some((name, Parameters::covering(range?, self.dtype)))
        };
        ranges.into_iter().filter_map(covered).collect()
    }

    /// The range of what an op reads from or assigns to a variable, if that may be rounded.
    fn content_range(&self, site: OpSite) -> Option<Range> {
        let &content = site.op.outputs.first().or(site.op.inputs.get(1))?;
        let may_round = site.is_float(content)
            && site.graph.is_ordinary(site.op)
            && !self.exact.contains(&(site.index, content));
        self.range(site.index, content).filter(|_| may_round)
    }

    pub(super) fn variable_parameters(&self, site: OpSite) -> Option<Parameters> {
        self.variables.get(&name(site)?).copied()
    }
}

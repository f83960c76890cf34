//! Collects the ops that could not be lowered, to report them together.

use super::attr::Attr;
use super::program::{Location, Op, Program};
use super::registry;
use crate::error::{Error, ErrorKind, kind_of, printable};
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::fmt;

/// Problems beyond these are counted, not spelled out.
const SHOWN: usize = 3;

/// The error of an op that only lacks the result of another, which has been noted.
#[derive(Debug)]
pub struct Inherited;

impl fmt::Display for Inherited {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value is used where it is not defined")
    }
}

impl std::error::Error for Inherited {}

#[derive(Default)]
pub struct Failures<'p> {
    errors: Vec<(String, anyhow::Error)>,
    /// Where each op that has no lowering occurs.
    unknown: BTreeMap<&'p str, Vec<Location>>,
    /// The ops that have been noted or searched, by address.
    met: FxHashSet<*const Op>,
}

impl<'p> Failures<'p> {
    /// What the op would have run is searched for ops without a lowering.
    pub fn note(
        &mut self,
        program: &'p Program,
        op: &'p Op,
        location: Location,
        error: anyhow::Error,
    ) {
        let is_new = !self.met.contains(&std::ptr::from_ref(op));
        if is_new && !error.is::<Inherited>() && registry::find(op.title()).is_some() {
            self.errors
                .push((printable(op.title()) + &whereabouts(&location), error));
        }
        let mut pending = vec![(op, location)];
        while let Some((op, location)) = pending.pop() {
            if !self.met.insert(op) {
                continue;
            }
            if &*op.name != "func" && registry::find(op.title()).is_none() {
                self.unknown
                    .entry(op.title())
                    .or_default()
                    .push(location.clone());
            }
            let mut inner: Vec<_> = op
                .regions
                .iter()
                .flat_map(|region| program.ops_in(region))
                .collect();
            if let Some(Attr::Text(callee)) = op.attrs.get("callee") {
                inner.extend(program.function(callee));
            }
            pending.extend(
                inner
                    .into_iter()
                    .map(|op| (op, op.location.within(&location))),
            );
        }
    }

    /// One error that lists every failure, if there is any.
    pub fn report(mut self) -> Result<()> {
        self.errors.dedup_by_key(|(_, error)| error.to_string());
        let mut lines = Vec::new();
        for (title, error) in self.errors.iter().take(SHOWN) {
            lines.push(format!("{title}: {error:#}"));
        }
        if self.errors.len() > SHOWN {
            lines.push(format!("and {} more problems", self.errors.len() - SHOWN));
        }
        if !self.unknown.is_empty() {
            lines.push(
                "the model has StableHLO ops that tf2lite cannot turn into TFLite builtins:".into(),
            );
            for (title, places) in &self.unknown {
                lines.push(format!(
                    "  {} x{}{}",
                    printable(title),
                    places.len(),
                    whereabouts(&places[0])
                ));
            }
            lines.push("compute them outside the exported function".into());
        }
        if lines.is_empty() {
            return Ok(());
        }
        let kind = self
            .errors
            .first()
            .map_or(ErrorKind::Unsupported, |(_, error)| kind_of(error));
        Err(Error::new(kind, lines.join("\n")).into())
    }
}

fn whereabouts(location: &Location) -> String {
    let name = location.name.as_ref().map(|name| format!(" in '{name}'"));
    let line = location.line.map(|line| format!("line {line}"));
    let place = location
        .place
        .as_deref()
        .or(line.as_deref())
        .map(|place| format!(" at {place}"));
    printable(&(name.unwrap_or_default() + &place.unwrap_or_default()))
}

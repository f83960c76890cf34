//! Collects the ops that could not be lowered, to report them together.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use rustc_hash::FxHashSet;

use super::attr::Attr;
use super::program::{Op, Program};
use super::registry;
use crate::error::{Error, ErrorKind, kind_of, printable};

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
    errors: Vec<(&'p Op, anyhow::Error)>,
    /// By title.
    unknown: BTreeMap<&'p str, Vec<&'p Op>>,
    /// The ops that have been noted or searched, by address.
    met: FxHashSet<*const Op>,
}

impl<'p> Failures<'p> {
    /// What the op would have run is searched for ops without a lowering.
    pub fn note(&mut self, program: &'p Program, op: &'p Op, error: anyhow::Error) {
        let is_new = !self.met.contains(&std::ptr::from_ref(op));
        if is_new && !error.is::<Inherited>() && registry::find(op.title()).is_some() {
            self.errors.push((op, error));
        }
        let mut pending = vec![op];
        while let Some(op) = pending.pop() {
            if !self.met.insert(op) {
                continue;
            }
            if &*op.name != "func" && registry::find(op.title()).is_none() {
                self.unknown.entry(op.title()).or_default().push(op);
            }
            pending.extend(op.regions.iter().flat_map(|region| program.ops_in(region)));
            if let Some(Attr::Text(callee)) = op.attrs.get("callee") {
                pending.extend(program.function(callee));
            }
        }
    }

    /// One error that lists every failure, if there is any.
    pub fn report(mut self) -> Result<()> {
        self.errors.dedup_by_key(|(_, error)| error.to_string());
        let mut lines = Vec::new();
        for (op, error) in self.errors.iter().take(SHOWN) {
            lines.push(format!(
                "{}{}: {error:#}",
                printable(op.title()),
                whereabouts(op)
            ));
        }
        if self.errors.len() > SHOWN {
            lines.push(format!("and {} more problems", self.errors.len() - SHOWN));
        }
        if !self.unknown.is_empty() {
            lines.push(
                "the model has StableHLO ops that tf2lite cannot turn into TFLite builtins:".into(),
            );
            for (title, ops) in &self.unknown {
                lines.push(format!(
                    "  {} x{}{}",
                    printable(title),
                    ops.len(),
                    whereabouts(ops[0])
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

fn whereabouts(op: &Op) -> String {
    let name = op
        .location
        .name
        .as_ref()
        .map(|name| format!(" in '{name}'"));
    let place = op
        .location
        .place
        .as_ref()
        .map(|place| format!(" at {place}"));
    printable(&(name.unwrap_or_default() + &place.unwrap_or_default()))
}

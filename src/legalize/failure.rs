//! Collects the nodes that could not be lowered, and reports together those that the model needs.

use crate::error::{Error, ErrorKind, kind_of, printable};
use crate::ir::Origin;
use anyhow::Result;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Problems beyond these are counted, not spelled out.
const SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FailureId(usize);

pub enum Problem {
    /// The op has no lowering at all.
    UnknownOp {
        op: Arc<str>,
        flex_has_it: bool,
    },
    Error(anyhow::Error),
    /// The node may be fine, but an input of it failed.
    Inherited,
}

struct Failure {
    origin: Origin,
    problem: Problem,
    causes: Vec<FailureId>,
}

#[derive(Default)]
pub struct Failures {
    all: Vec<Failure>,
    needed: Vec<FailureId>,
}

impl Failures {
    pub fn add(&mut self, origin: Origin, problem: Problem, causes: Vec<FailureId>) -> FailureId {
        self.all.push(Failure {
            origin,
            problem,
            causes,
        });
        FailureId(self.all.len() - 1)
    }

    pub fn mark_needed(&mut self, failure: FailureId) {
        self.needed.push(failure);
    }

    pub fn needed_count(&self) -> usize {
        self.needed.len()
    }

    /// Takes back the marks made since [`Failures::needed_count`] returned `count`.
    pub fn take_needed_since(&mut self, count: usize) -> Vec<FailureId> {
        self.needed.split_off(count)
    }

    /// The marked failures and their causes, in the order in which they happened.
    fn needed(&self) -> impl Iterator<Item = &Failure> {
        let (mut is_needed, mut pending) = (vec![false; self.all.len()], self.needed.clone());
        while let Some(FailureId(index)) = pending.pop() {
            if !std::mem::replace(&mut is_needed[index], true) {
                pending.extend(&self.all[index].causes);
            }
        }
        self.all
            .iter()
            .zip(is_needed)
            .filter_map(|(failure, is_needed)| is_needed.then_some(failure))
    }

    /// One error that lists every needed failure, if there is any.
    pub fn report(&self) -> Result<()> {
        let mut unknown_ops = BTreeMap::<_, Vec<_>>::new();
        let (mut errors, mut flex_helps) = (Vec::<(ErrorKind, String, &Origin)>::new(), true);
        for failure in self.needed() {
            match &failure.problem {
                Problem::UnknownOp { op, flex_has_it } => {
                    unknown_ops.entry(op).or_default().push(&failure.origin);
                    flex_helps &= flex_has_it;
                }
                Problem::Error(error) => {
                    errors.push((kind_of(error), format!("{error:#}"), &failure.origin))
                }
                Problem::Inherited => {}
            }
        }
        errors.dedup_by(|a, b| a.1 == b.1);
        let mut lines: Vec<_> = errors
            .iter()
            .take(SHOWN)
            .map(|(_, message, origin)| format!("{origin}: {message}"))
            .collect();
        if errors.len() > SHOWN {
            lines.push(format!("and {} more problems", errors.len() - SHOWN));
        }
        if !unknown_ops.is_empty() {
            lines.push("the model has ops that tf2lite cannot turn into TFLite builtins:".into());
            for (op, origins) in &unknown_ops {
                lines.push(printable(&format!(
                    "  {op} x{}, first at '{}'",
                    origins.len(),
                    origins[0].path()
                )));
            }
            let flex = if flex_helps {
                "--allow-flex if the app has the Flex delegate, or "
            } else {
                ""
            };
            let custom = "--allow-custom-ops if the app has kernels for them";
            lines.push(format!(
                "cut them off with --inputs and --outputs, or pass {flex}{custom}"
            ));
        }
        let kind = errors
            .first()
            .map_or(ErrorKind::Unsupported, |error| error.0);
        anyhow::ensure!(lines.is_empty(), Error::new(kind, lines.join("\n")));
        Ok(())
    }
}

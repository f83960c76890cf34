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
        way_out: WayOut,
    },
    Error(anyhow::Error),
    /// The node may be fine, but an input of it failed.
    Inherited,
}

/// How a node without a lowering could still get into a file. Each also allows the ones before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WayOut {
    /// It deals in variables, tables or lists, or nothing tells what it returns.
    None,
    CustomOp,
    Flex,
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
        let mut is_needed = vec![false; self.all.len()];
        let mut pending = self.needed.clone();
        while let Some(FailureId(index)) = pending.pop() {
            if !is_needed[index] {
                is_needed[index] = true;
                pending.extend(&self.all[index].causes);
            }
        }

        let marked = self.all.iter().zip(is_needed);
        marked.filter_map(|(failure, is_needed)| is_needed.then_some(failure))
    }

    /// One error that lists every needed failure, if there is any.
    pub fn report(&self) -> Result<()> {
        let mut errors = Vec::new();
        let mut unknown_ops = BTreeMap::<&str, Vec<&Origin>>::new();
        let mut common_way_out = WayOut::Flex;
        for Failure {
            origin, problem, ..
        } in self.needed()
        {
            match problem {
                Problem::UnknownOp { op, way_out } => {
                    unknown_ops.entry(op).or_default().push(origin);
                    common_way_out = common_way_out.min(*way_out);
                }
                Problem::Error(error) => errors.push(NodeError {
                    origin,
                    kind: kind_of(error),
                    message: format!("{error:#}"),
                }),
                Problem::Inherited => {}
            }
        }
        errors.dedup_by(|a, b| a.message == b.message);

        let mut lines = error_lines(&errors);
        if !unknown_ops.is_empty() {
            lines.extend(unknown_op_lines(&unknown_ops, common_way_out));
        }
        if lines.is_empty() {
            return Ok(());
        }

        let kind = errors
            .first()
            .map_or(ErrorKind::Unsupported, |error| error.kind);
        Err(Error::new(kind, lines.join("\n")).into())
    }
}

struct NodeError<'a> {
    origin: &'a Origin,
    kind: ErrorKind,
    message: String,
}

fn error_lines(errors: &[NodeError]) -> Vec<String> {
    let mut lines = Vec::new();
    for error in errors.iter().take(SHOWN) {
        lines.push(format!("{}: {}", error.origin, error.message));
    }
    if errors.len() > SHOWN {
        lines.push(format!("and {} more problems", errors.len() - SHOWN));
    }
    lines
}

fn unknown_op_lines(ops: &BTreeMap<&str, Vec<&Origin>>, way_out: WayOut) -> Vec<String> {
    let mut lines = vec!["the model has ops that tf2lite cannot turn into TFLite builtins:".into()];
    for (op, origins) in ops {
        let count = origins.len();
        let first = origins[0].path();
        lines.push(printable(&format!("  {op} x{count}, first at '{first}'")));
    }

    let flags = match way_out {
        WayOut::None => "",
        WayOut::CustomOp => ", or pass --allow-custom-ops if the app has kernels for them",
        WayOut::Flex => {
            ", or pass --allow-flex if the app has the Flex delegate, or --allow-custom-ops if the app has kernels for them"
        }
    };
    lines.push(format!("cut them off with --inputs and --outputs{flags}"));
    lines
}

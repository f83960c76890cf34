//! Bounds on a whole job, beside the limits on each tensor.
//!
//! A file of a few kilobytes can stay under every single limit many times over. So a job counts the bytes of the constants
//! that it holds, the parts of its graphs, and the steps that it evaluates. Each run of a model counts its live tensors and its
//! steps likewise. All bounds grow with the size of the source.
//!
//! A job has threads of its own, and they carry its [`Budget`], so that code deep in a rewrite can spend from it. Rewrites
//! and trials drop errors, so a refusal also sticks to the budget: every later check fails, and so does the job. Outside a
//! job nothing is counted.

use crate::diagnostic::diagnostic;
use crate::error::{Error, ErrorKind};
use crate::progress::Cancellation;
use anyhow::Result;
use std::cell::OnceCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

const CONSTANT_BYTES: u64 = 512 << 20;
const RUN_BYTES: u64 = 4 << 30;
/// int4 weights are eight times as large in float32, and the quantizer keeps several versions.
const BYTES_PER_SOURCE_BYTE: u64 = 32;
/// Ops and values, of some hundred bytes each. The quantizer holds several versions of a graph.
const GRAPH_PARTS: u64 = 1_000_000;
const GRAPH_PARTS_PER_SOURCE_BYTE: u64 = 1;
const STEPS: u64 = 20_000_000;
/// It lets a decoder read all of its weights some thousand times.
const STEPS_PER_SOURCE_BYTE: u64 = 1;

thread_local! {
    static CURRENT: OnceCell<Arc<Budget>> = const { OnceCell::new() };
}

#[derive(Debug)]
pub struct Budget {
    /// What the user has multiplied the bounds by.
    factor: f64,
    most_constant_bytes: u64,
    most_run_bytes: u64,
    most_graph_parts: u64,
    most_steps: u64,
    cancellation: Cancellation,

    constant_bytes: AtomicU64,
    graph_parts: AtomicU64,
    folding_steps: AtomicU64,
    is_refused: AtomicBool,
    refusal: Mutex<Option<Error>>,
}

impl Budget {
    pub fn new(source_bytes: u64, factor: f64, cancellation: Cancellation) -> Budget {
        let bound = |base: u64, per_source_byte: u64| {
            let usual = base.saturating_add(source_bytes.saturating_mul(per_source_byte));
            (usual as f64 * factor) as u64
        };
        Budget {
            factor,
            most_constant_bytes: bound(CONSTANT_BYTES, BYTES_PER_SOURCE_BYTE),
            most_run_bytes: bound(RUN_BYTES, BYTES_PER_SOURCE_BYTE),
            most_graph_parts: bound(GRAPH_PARTS, GRAPH_PARTS_PER_SOURCE_BYTE),
            most_steps: bound(STEPS, STEPS_PER_SOURCE_BYTE),
            cancellation,
            constant_bytes: AtomicU64::new(0),
            graph_parts: AtomicU64::new(0),
            folding_steps: AtomicU64::new(0),
            is_refused: AtomicBool::new(false),
            refusal: Mutex::new(None),
        }
    }

    /// Makes the calling thread one of this job's, for good.
    pub fn bind_to_thread(self: Arc<Budget>) {
        CURRENT.with(|current| drop(current.set(self)));
    }

    /// The first refusal since the last call.
    pub fn take_refusal(&self) -> Option<Error> {
        self.is_refused.store(false, Relaxed);
        self.refusal
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }

    fn check(&self) -> Result<()> {
        if self.is_refused.load(Relaxed) || self.cancellation.is_cancelled() {
            return Err(self.refuse(Cancellation::error()));
        }
        Ok(())
    }

    /// Returns the first reason that the job has had to stop.
    fn refuse(&self, reason: Error) -> anyhow::Error {
        let mut first = self.refusal.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_refused.store(true, Relaxed);
        first.get_or_insert(reason).clone().into()
    }

    fn limit(&self, used: u64, most: u64, subject: &str, unit: &str) -> Result<()> {
        if used <= most {
            return self.check();
        }
        let enough = (self.factor * (used as f64 / most.max(1) as f64).max(4.0)).ceil();
        let problem = diagnostic!(OverBudget, "{subject} past the budget of {most} {unit}");
        let problem = problem.remedy(format!(
            "if the model is meant to need that much, raise the budget, as with --budget {enough}"
        ));
        Err(self.refuse(problem.error(ErrorKind::Unsupported)))
    }

    fn limit_constants(&self, bytes: u64) -> Result<()> {
        self.limit(
            bytes,
            self.most_constant_bytes,
            "the model's constants grow",
            "bytes",
        )
    }
}

fn with_current(check: impl FnOnce(&Arc<Budget>) -> Result<()>) -> Result<()> {
    CURRENT.with(|current| current.get().map_or(Ok(()), check))
}

/// Fails if the job has been refused or cancelled.
pub fn check() -> Result<()> {
    with_current(|budget| budget.check())
}

/// The bytes of a constant, which count until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Charge {
    /// Past the bound, the job's next check fails.
    pub fn new(bytes: u64) -> Option<Charge> {
        let budget = CURRENT.with(|current| current.get().cloned())?;
        let held = budget.constant_bytes.fetch_add(bytes, Relaxed) + bytes;
        let _ = budget.limit_constants(held);
        Some(Charge { budget, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.constant_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The ops and values of one graph, erased ones too. They count until this is dropped, and again for each copy.
pub struct GraphCharge {
    budget: Option<Arc<Budget>>,
    parts: u64,
}

impl GraphCharge {
    pub fn new() -> GraphCharge {
        GraphCharge {
            budget: CURRENT.with(|current| current.get().cloned()),
            parts: 0,
        }
    }

    /// Past the bound, the job's next check fails.
    pub fn add(&mut self, parts: u64) {
        self.parts += parts;
        if let Some(budget) = &self.budget {
            let held = budget.graph_parts.fetch_add(parts, Relaxed) + parts;
            if held > budget.most_graph_parts {
                let _ = budget.limit(
                    held,
                    budget.most_graph_parts,
                    "the model's graph grows",
                    "ops and tensors",
                );
            }
        }
    }
}

impl Clone for GraphCharge {
    fn clone(&self) -> GraphCharge {
        let mut copy = GraphCharge::new();
        copy.add(self.parts);
        copy
    }
}

impl Drop for GraphCharge {
    fn drop(&mut self) {
        if let Some(budget) = &self.budget {
            budget.graph_parts.fetch_sub(self.parts, Relaxed);
        }
    }
}

/// Comes before `steps` are spent on `bytes` of new constants.
pub fn admit_constants(bytes: u64, steps: u64) -> Result<()> {
    with_current(|budget| {
        budget.limit_constants(budget.constant_bytes.load(Relaxed).saturating_add(bytes))?;
        let earlier = budget.folding_steps.fetch_add(steps, Relaxed);
        budget.limit(
            earlier.saturating_add(steps),
            budget.most_steps,
            "computing the model's constants goes",
            "steps",
        )
    })?;
    admit_allocation(bytes)
}

/// Constants that are never in memory together still fill a disk.
pub fn admit_file(bytes: u64) -> Result<()> {
    with_current(|budget| budget.limit_constants(bytes))
}

/// For a run of a model that has taken `steps` so far.
pub fn admit_run_steps(steps: u64) -> Result<()> {
    with_current(|budget| {
        budget.limit(
            steps,
            budget.most_steps,
            "one run of the model goes",
            "steps",
        )
    })
}

/// For a run of a model that holds `held` bytes of tensors, and is about to make `new` ones.
pub fn admit_run_bytes(held: u64, new: u64) -> Result<()> {
    with_current(|budget| {
        budget.limit(
            held.saturating_add(new),
            budget.most_run_bytes,
            "the tensors of one run of the model grow",
            "bytes",
        )
    })?;
    admit_allocation(new)
}

fn admit_allocation(bytes: u64) -> Result<()> {
    /// An evaluator may copy its operands and results.
    const COPIES: u64 = 3;
    admit_scratch(bytes.saturating_mul(COPIES))
}

/// Comes before up to `bytes` are taken for a moment. An allocation that fails aborts the process, whose own limit may be
/// below the budget, so a large one is tried first.
pub fn admit_scratch(bytes: u64) -> Result<()> {
    const LEAST_TRIED_BYTES: u64 = 96 << 20;

    let tried = usize::try_from(bytes).unwrap_or(usize::MAX);
    if bytes < LEAST_TRIED_BYTES
        || std::hint::black_box(&mut Vec::<u8>::new())
            .try_reserve_exact(tried)
            .is_ok()
    {
        return Ok(());
    }
    let problem = diagnostic!(
        OverBudget,
        "there is no memory for a computation that may take {bytes} bytes"
    );
    let problem =
        problem.remedy("give the process more memory, or the model smaller inputs with --shape");
    with_current(|budget| Err(budget.refuse(problem.error(ErrorKind::Unsupported))))
}

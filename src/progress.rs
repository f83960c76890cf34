//! How a caller follows a conversion, and stops it.

use crate::error::{Error, ErrorKind};
use anyhow::{Result, ensure};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A part of a conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Rewriting the graph. It counts passes.
    Converting,
    /// Running the float model to learn its ranges. It counts samples.
    Calibrating,
    /// Fitting ranges and rounding to the samples. It counts layers, and starts again for each plan that is tried.
    Fitting,
    /// Searching for the ops that need more bits. It counts trials.
    Repairing,
    /// Running two models against each other. It has no count.
    Verifying,
    /// Computing the weights into the file. It has no count.
    Writing,
}

impl Phase {
    /// The word for it in a line of progress, such as `calibrating`.
    pub fn name(self) -> &'static str {
        match self {
            Phase::Converting => "converting",
            Phase::Calibrating => "calibrating",
            Phase::Fitting => "fitting",
            Phase::Repairing => "searching",
            Phase::Verifying => "verifying",
            Phase::Writing => "writing",
        }
    }

    /// What it counts, such as `samples`, if the count tells how long it will take.
    pub fn unit(self) -> Option<&'static str> {
        match self {
            Phase::Calibrating => Some("samples"),
            Phase::Fitting => Some("layers"),
            Phase::Repairing => Some("trials"),
            Phase::Converting | Phase::Verifying | Phase::Writing => None,
        }
    }
}

type Report = dyn Fn(Phase, usize, Option<usize>) + Send + Sync;

/// Is told how a conversion is getting on.
#[derive(Clone)]
pub struct Progress(Arc<Report>);

impl Progress {
    /// `report` gets the phase, the number of its steps that are done, and the number in all, if that is known. For
    /// samples from a folder, or from an iterator that knows its length, the total is an estimate from the part read so far.
    pub fn new(report: impl Fn(Phase, usize, Option<usize>) + Send + Sync + 'static) -> Progress {
        Progress(Arc::new(report))
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Progress")
    }
}

/// Stops a conversion or a check from another thread. Its clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// The conversion or check fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled) after the op at hand.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn error() -> Error {
        Error::new(ErrorKind::Cancelled, "the conversion was cancelled")
    }
}

/// The conversion's side of both.
#[derive(Clone, Default)]
pub struct Monitor {
    pub progress: Option<Progress>,
    pub cancellation: Cancellation,
}

impl Monitor {
    /// Fails if the caller has cancelled.
    pub fn report(&self, phase: Phase, done: usize, total: Option<usize>) -> Result<()> {
        if let Some(Progress(report)) = &self.progress {
            report(phase, done, total);
        }
        ensure!(!self.cancellation.is_cancelled(), Cancellation::error());
        Ok(())
    }
}

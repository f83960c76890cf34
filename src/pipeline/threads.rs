//! The threads of one job, which carry its budget. A job never uses rayon's global pool, which belongs to the program around it.

use super::Options;
use crate::budget::Budget;
use crate::error::{Error, ErrorKind, error};
use crate::files::{Readings, Stamps};
use anyhow::Result;
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

/// Inlining recurses once per level of calls, up to its limit. Only the part in use takes memory.
const DEEP_STACK_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Threads {
    pool: Arc<ThreadPool>,
    budget: Arc<Budget>,
    /// The files that the job reads its models from.
    pub inputs: Stamps,
    /// All that it opens.
    readings: Readings,
}

impl Threads {
    /// `source_bytes` is the size of the models that the job reads.
    pub fn new(options: &Options, source_bytes: u64, inputs: Stamps) -> Result<Threads, Error> {
        let factor = options.budget.unwrap_or(1.0);
        if factor.is_nan() || factor <= 0.0 {
            return Err(Error::new(
                ErrorKind::InvalidOptions,
                "--budget must be above 0",
            ));
        }
        let budget = Arc::new(Budget::new(
            source_bytes,
            factor,
            options.cancellation.clone(),
        ));

        let readings = Readings::default();

        let shared_budget = budget.clone();
        let shared_readings = readings.clone();
        let join_job = move |_| {
            shared_budget.clone().bind_to_thread();
            shared_readings.clone().bind_to_thread();
        };
        let builder = ThreadPoolBuilder::new()
            .num_threads(options.threads.unwrap_or(0))
            .start_handler(join_job)
            .spawn_handler(spawn);
        match builder.build() {
            Ok(pool) => Ok(Threads {
                pool: pool.into(),
                budget,
                inputs,
                readings,
            }),
            Err(cause) => Err(Error::new(
                ErrorKind::Io,
                format!("cannot start a thread: {cause}"),
            )),
        }
    }

    /// Runs `work` on the thread with the deep stack, and all that it does in parallel on these threads. A panic becomes an
    /// error.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T, Error> {
        let work = Mutex::new(Some(work));
        let on_first_thread = |thread: rayon::BroadcastContext| {
            if thread.index() != 0 {
                return None;
            }
            let work = work.lock().ok()?.take()?;
            Some(
                catch_unwind(AssertUnwindSafe(work))
                    .unwrap_or_else(|panic| Err(panic_error(&*panic))),
            )
        };
        // A file that has changed is the cause of whatever else went wrong.
        let outcomes = self.inputs.guard(|| self.pool.broadcast(on_first_thread));
        self.readings.finish()?;
        let mut outcomes = outcomes?;
        let outcome = outcomes
            .swap_remove(0)
            .expect("the first thread has run the work");
        match (
            self.budget.take_refusal(),
            outcome.map_err(Error::from_internal),
        ) {
            // The work's own error also names the node.
            (Some(refusal), Err(own)) if own.diagnostic().code == refusal.diagnostic().code => {
                Err(own)
            }
            (Some(refusal), _) => Err(refusal),
            (None, outcome) => outcome,
        }
    }
}

fn spawn(thread: ThreadBuilder) -> std::io::Result<()> {
    let mut builder = std::thread::Builder::new();
    if thread.index() == 0 {
        builder = builder.stack_size(DEEP_STACK_BYTES);
    }
    builder.spawn(|| thread.run()).map(drop)
}

fn panic_error(panic: &(dyn Any + Send)) -> anyhow::Error {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied());
    error!(Internal, "internal error: {}", message.unwrap_or("unknown"))
}

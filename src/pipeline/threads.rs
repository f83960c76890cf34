//! The threads of one job. A job never uses rayon's global pool, which belongs to the program around it.

use crate::error::{Error, ErrorKind, error};
use anyhow::Result;
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

/// Inlining recurses once per level of calls, up to its limit. Only the part in use takes memory.
const DEEP_STACK_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Threads(Arc<ThreadPool>);

impl Threads {
    /// By default there is one for each core.
    pub fn new(count: Option<usize>) -> Result<Threads, Error> {
        let builder = ThreadPoolBuilder::new().num_threads(count.unwrap_or(0));
        match builder.spawn_handler(spawn).build() {
            Ok(pool) => Ok(Threads(pool.into())),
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
        let mut outcomes = self.0.broadcast(|thread| {
            if thread.index() != 0 {
                return None;
            }
            let work = work.lock().ok()?.take()?;
            Some(
                catch_unwind(AssertUnwindSafe(work))
                    .unwrap_or_else(|panic| Err(panic_error(&*panic))),
            )
        });
        let outcome = outcomes
            .swap_remove(0)
            .expect("the first thread has run the work");
        outcome.map_err(Error::from_internal)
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

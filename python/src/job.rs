//! Runs a conversion on a thread of its own, while the calling thread does what only it can do.
//!
//! Python handles Ctrl-C only on its main thread, and a generator may hold things that belong to the thread that made it.

use crate::raise;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};
use tf2lite::{Array, Calibration, Cancellation, DType, Error, Options, Phase, Progress};

/// How often the calling thread looks for a signal.
const POLLING: Duration = Duration::from_millis(50);

/// How often it shows the progress. A job that ends sooner shows none.
const SHOWING: Duration = Duration::from_millis(500);

/// The job's last report of progress.
type Status = Arc<Mutex<String>>;

type Sample = Vec<(String, Array)>;

enum Event {
    /// The answer is `None` after the last sample.
    WantsSample(Sender<Option<Sample>>),
    Ended,
}

pub struct Job {
    sender: Sender<Event>,
    events: Receiver<Event>,
    cancellation: Cancellation,
    status: Status,
}

impl Job {
    /// The job follows and stops whatever runs with `options`.
    pub fn new(options: &mut Options) -> Job {
        let status = Status::default();
        let shared = status.clone();
        options.progress = Some(Progress::new(move |phase, done, total| {
            *shared.lock().unwrap_or_else(PoisonError::into_inner) = describe(phase, done, total);
        }));

        let (sender, events) = mpsc::channel();
        Job {
            sender,
            events,
            cancellation: options.cancellation.clone(),
            status,
        }
    }

    /// It asks the calling thread for each sample.
    pub fn calibration(&self) -> Calibration {
        let sender = self.sender.clone();
        Calibration::from_fn(move || {
            let sender = sender.clone();
            std::iter::from_fn(move || ask_for_sample(&sender).transpose())
        })
    }

    /// What a signal's handler or `samples` raises stops the work, and is raised again as it is.
    pub fn run<T: Send>(
        self,
        py: Python,
        samples: Option<Bound<PyIterator>>,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let Job {
            sender,
            events,
            cancellation,
            status,
        } = self;
        let line = py.import("tf2lite._progress")?.call_method0("Line")?;
        thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, move || {
                let outcome = work();
                let _ = sender.send(Event::Ended);
                outcome
            })?;
            let show = || {
                let text = status
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .clone();
                line.call_method1("show", (text,)).map(drop)
            };
            let served = serve(py, events, samples, show, || worker.is_finished());
            if served.is_err() {
                cancellation.cancel();
            }
            let outcome = py.detach(|| worker.join());
            line.call_method0("clear")?;
            served?;
            outcome
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .map_err(raise)
        })
    }
}

fn describe(phase: Phase, done: usize, total: Option<usize>) -> String {
    match (phase.unit(), total) {
        (Some(unit), Some(total)) => format!("{}: {done}/{total} {unit}", phase.name()),
        (Some(unit), None) => format!("{}: {done} {unit}", phase.name()),
        (None, _) => phase.name().into(),
    }
}

fn ask_for_sample(sender: &Sender<Event>) -> Result<Option<Sample>, String> {
    const STOPPED: &str = "the caller has stopped";
    let (reply, answer) = mpsc::channel();
    sender
        .send(Event::WantsSample(reply))
        .map_err(|_| STOPPED)?;
    Ok(answer.recv().map_err(|_| STOPPED)?)
}

/// Holds the GIL only while it pulls a sample, looks for a signal or shows the progress.
fn serve(
    py: Python,
    mut events: Receiver<Event>,
    mut samples: Option<Bound<PyIterator>>,
    show: impl Fn() -> PyResult<()>,
    has_ended: impl Fn() -> bool,
) -> PyResult<()> {
    let mut last_shown = Instant::now();
    while !has_ended() {
        let waiting = &mut events;
        match py.detach(move || waiting.recv_timeout(POLLING)) {
            Ok(Event::WantsSample(reply)) => {
                let next = samples.as_mut().and_then(Iterator::next);
                let _ = reply.send(next.map(|sample| arrays_of(sample?)).transpose()?);
            }
            Ok(Event::Ended) => break,
            Err(_) => {}
        }
        py.check_signals()?;
        if last_shown.elapsed() >= SHOWING {
            show()?;
            last_shown = Instant::now();
        }
    }
    Ok(())
}

fn arrays_of(sample: Bound<PyAny>) -> PyResult<Sample> {
    let inputs = sample.extract::<Vec<Input>>()?;
    inputs.into_iter().map(named_array).collect()
}

/// An input's name, and its array's dtype, shape and bytes.
#[derive(FromPyObject)]
struct Input<'py>(String, String, Vec<usize>, Bound<'py, PyBytes>);

fn named_array(Input(name, dtype, shape, bytes): Input) -> PyResult<(String, Array)> {
    let Some(dtype) = DType::from_name(&dtype) else {
        return Err(PyValueError::new_err(format!(
            "input '{name}' cannot be {dtype}"
        )));
    };
    let array = Array::new(dtype, &shape, bytes.as_bytes().into()).map_err(raise)?;
    Ok((name, array))
}

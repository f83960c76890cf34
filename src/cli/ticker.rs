//! Shows on a terminal that a long step is still running.

use super::complain_in_place;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A step that ends sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(500);

/// Runs `work`, and meanwhile keeps a line current with the step, its time and the number of samples calibrated.
/// Without a `step` it shows nothing.
pub fn during<T>(step: Option<&str>, samples: &AtomicUsize, work: impl FnOnce() -> T) -> T {
    let Some(step) = step else { return work() };
    let (start, (done, waiting)) = (Instant::now(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while waiting.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let calibrated = match samples.load(Ordering::Relaxed) {
                    0 => String::new(),
                    count => format!(", {count} samples calibrated"),
                };
                complain_in_place(&format!("{step}: {:.1} s{calibrated}", start.elapsed().as_secs_f64()));
            }
            if start.elapsed() >= INTERVAL {
                complain_in_place("");
            }
        });
        let _stops_the_ticker = done;
        work()
    })
}

//! Shows on a terminal that a long step is still running.

use super::complain_in_place;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A step that ends sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(500);
const BAR_WIDTH: usize = 16;

/// How many samples are calibrated, and how many there are in all, or zero while that is unknown.
#[derive(Default)]
pub struct Count([AtomicUsize; 2]);

impl Count {
    pub fn set(&self, done: usize, total: Option<usize>) {
        self.0
            .iter()
            .zip([done, total.unwrap_or(0)])
            .for_each(|(slot, number)| slot.store(number, Ordering::Relaxed));
    }
}

fn calibrated(done: usize, total: usize) -> String {
    if done == 0 {
        return String::new();
    }
    if done >= total {
        return format!(", {done} samples calibrated");
    }
    format!(
        " [{:BAR_WIDTH$}] {done}/{total} samples",
        "#".repeat(BAR_WIDTH * done / total)
    )
}

/// Runs `work`, and meanwhile keeps a line current with the step, its time and the number of samples calibrated.
/// Without a `step` it shows nothing.
pub fn during<T>(step: Option<&str>, samples: &Count, work: impl FnOnce() -> T) -> T {
    let Some(step) = step else { return work() };
    let (start, (done, waiting)) = (Instant::now(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while waiting.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let [done, total] = samples
                    .0
                    .each_ref()
                    .map(|number| number.load(Ordering::Relaxed));
                let calibrated = calibrated(done, total);
                complain_in_place(&format!(
                    "{step}: {:.1} s{calibrated}",
                    start.elapsed().as_secs_f64()
                ));
            }
            if start.elapsed() >= INTERVAL {
                complain_in_place("");
            }
        });
        let _stops_the_ticker = done;
        work()
    })
}

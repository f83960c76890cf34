//! Shows on a terminal that a long conversion is still running.

use crate::{Phase, Progress};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// A conversion that ends sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(500);

/// Runs `work`, and meanwhile keeps a line current with what it reports.
pub fn shown<T>(work: impl FnOnce(Progress) -> T) -> T {
    let bar = ProgressBar::hidden();
    let progress = Progress::new({
        let bar = bar.clone();
        move |phase, done, total| update(&bar, phase, done, total)
    });
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if bar.is_hidden() {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                bar.tick();
            }
            bar.finish_and_clear();
        });
        let result = work(progress);
        drop(running);
        result
    })
}

fn update(bar: &ProgressBar, phase: Phase, done: usize, total: Option<usize>) {
    let count = match (phase.unit(), total) {
        (Some(unit), Some(_)) => format!(" [{{bar:16}}] {{pos}}/{{len}} {unit}"),
        (Some(unit), None) => format!(", {{pos}} {unit}"),
        (None, _) => String::new(),
    };
    let template = format!("{}: {{elapsed}}{count}", phase.name());
    let style = ProgressStyle::with_template(&template).expect("the templates are valid");
    bar.set_style(style.progress_chars("# "));
    bar.set_length(total.unwrap_or(0) as u64);
    bar.set_position(done as u64);
}

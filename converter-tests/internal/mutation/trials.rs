//! Runs a reader on mutated seeds, each on a thread of its own, so that a panic or a hang is seen and survived.

use super::{Random, pick};
use crate::error::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

const PATIENCE: Duration = Duration::from_secs(20);

enum Outcome {
    Accepted,
    Refused,
    Fault(String),
    Hang,
}

/// Runs `rounds` fixed trials, or new ones for `TF2LITE_FUZZ_SECONDS`. Keeps one input for each distinct fault.
pub fn fuzz(
    name: &str,
    rounds: usize,
    seeds: &[Vec<u8>],
    mutate: impl Fn(&[u8], &mut Random) -> Vec<u8>,
    read: impl Fn(Vec<u8>) -> Result<(), Error> + Send + Sync + 'static,
) {
    let duration = requested_duration();
    let mut random = match duration {
        Some(_) => Random::new(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64),
        None => Random::new(1),
    };
    let folder = Path::new("target/mutation");
    fs::create_dir_all(folder).unwrap();
    let last_input = folder.join(format!("{name}-last"));

    let read = Arc::new(read);
    let start = Instant::now();
    let mut faults = BTreeMap::new();
    let mut trials = 0;
    let mut accepted = 0;
    while duration.map_or(trials < rounds, |duration| start.elapsed() < duration) {
        trials += 1;
        let input = mutate(pick(seeds, &mut random).as_slice(), &mut random);
        // Running out of memory or stack ends the process, so the input is stored first.
        fs::write(&last_input, &input).unwrap();

        let read = read.clone();
        let outcome = run_trial(move || read(input));
        let fault = match &outcome {
            Outcome::Accepted => {
                accepted += 1;
                continue;
            }
            Outcome::Refused => continue,
            Outcome::Fault(message) => message,
            Outcome::Hang => "a hang",
        };

        // Messages that differ only in their numbers are one fault.
        faults
            .entry(fault.replace(char::is_numeric, ""))
            .or_insert_with(|| {
                let kept = folder.join(format!("{name}-{trials}"));
                fs::rename(&last_input, &kept).unwrap();
                format!("{}: {fault}", kept.display())
            });
        if matches!(outcome, Outcome::Hang) {
            break;
        }
    }

    println!(
        "{name}: {trials} trials in {:.0?}, of which {accepted} were accepted",
        start.elapsed()
    );
    let faults: Vec<_> = faults.into_values().collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(
        0 < accepted && accepted < trials,
        "the mutations are too harsh or too mild to test anything"
    );
}

fn requested_duration() -> Option<Duration> {
    let seconds = env::var("TF2LITE_FUZZ_SECONDS").ok()?;
    Some(Duration::from_secs(
        seconds.parse().expect("a number of seconds"),
    ))
}

fn run_trial(trial: impl FnOnce() -> Result<(), Error> + Send + 'static) -> Outcome {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::spawn(move || sender.send(trial()));
    let answer = receiver.recv_timeout(PATIENCE);
    // glibc can crash when a thread is detached just as it ends.
    if !matches!(answer, Err(RecvTimeoutError::Timeout)) {
        let _ = thread.join();
    }

    match answer {
        Ok(Ok(())) => Outcome::Accepted,
        Ok(Err(error)) if error.kind() == ErrorKind::Internal => Outcome::Fault(error.to_string()),
        Ok(Err(_)) => Outcome::Refused,
        Err(RecvTimeoutError::Disconnected) => Outcome::Fault("a panic".into()),
        Err(RecvTimeoutError::Timeout) => Outcome::Hang,
    }
}

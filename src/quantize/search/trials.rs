//! Finds what each op loses, by running the model with only some ops quantized.
//!
//! A small model affords a trial for each. For a large one, a trial takes a whole group, and the group with the most at
//! stake is halved until the trials are used up. The ops of a group that stays whole share its loss.

use super::steps::Step;
use crate::progress::{Monitor, Phase};
use crate::quantize::Context;
use crate::quantize::measure::Meter;
use anyhow::Result;

/// The work of all trials, and the bounds on their number.
const ALL_TRIALS_WORK: usize = 200_000_000_000;
const LEAST_TRIALS: usize = 64;
const MOST_TRIALS: usize = 600;

/// An op at a precision.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub step: Step,
    /// Only candidates of one level can share a trial.
    pub level: usize,
    /// What it may cost to raise the op needlessly.
    pub stake: f64,
    /// Layers cost far more than the ops between them, and so are not grouped with those.
    pub is_layer: bool,
}

struct Group<'a> {
    members: &'a [Candidate],
    loss: f64,
}

impl Group<'_> {
    fn worth_of_halving(&self) -> f64 {
        if self.members.len() == 1 {
            return 0.0;
        }
        self.loss * self.members.iter().map(|own| own.stake).sum::<f64>()
    }
}

pub fn most_trials(meter: &Meter, cx: &Context) -> usize {
    let affordable = ALL_TRIALS_WORK / meter.trial_work().max(1);
    cx.settings
        .effort
        .scaled(affordable.clamp(LEAST_TRIALS, MOST_TRIALS))
}

/// `trial` gives the loss with just its candidates quantized.
pub fn losses(
    mut candidates: Vec<Candidate>,
    most_trials: usize,
    monitor: &Monitor,
    trial: &dyn Fn(&[Candidate]) -> Result<f64>,
) -> Result<Vec<(Step, f64)>> {
    let kind = |candidate: &Candidate| (candidate.level, candidate.is_layer);
    candidates.sort_by_key(kind);
    let is_affordable = candidates.len() <= most_trials;
    let total = most_trials.min(candidates.len());

    let mut done = 0;
    let mut tried = |members| -> Result<Group> {
        monitor.report(Phase::Repairing, done.min(total), Some(total))?;
        done += 1;
        let loss = trial(members)?;
        Ok(Group { members, loss })
    };
    let first_groups = candidates.chunk_by(|a, b| !is_affordable && kind(a) == kind(b));
    let mut groups = first_groups.map(&mut tried).collect::<Result<Vec<_>>>()?;

    for _ in 0..total.saturating_sub(groups.len()) / 2 {
        groups.sort_by(|a, b| a.worth_of_halving().total_cmp(&b.worth_of_halving()));
        let Some(group) = groups.pop_if(|group| group.worth_of_halving() > 0.0) else {
            break;
        };
        let (first, second) = group.members.split_at(group.members.len() / 2);
        groups.extend([tried(first)?, tried(second)?]);
    }

    let shares = groups.iter().flat_map(|group| {
        let share = group.loss / group.members.len() as f64;
        group.members.iter().map(move |own| (own.step, share))
    });
    Ok(shares.collect())
}

//! Searches for the precisions with which a model meets its goal.
//!
//! `ladders` measures once what each op loses at each precision that it could have. `steps` orders the ways up by the loss
//! that they avoid for their cost. A model for the first so many steps is then made and measured, a bounded number of times:
//! first where the losses predict success, and then by bisection.

mod ladders;
mod steps;
mod trials;

use super::goal::{self, REPAIRED};
use super::measure::Meter;
use super::precisions::Precisions;
use super::recipe::Word;
use super::sites::{label, sites};
use super::workshop::{Attempt, Workshop};
use super::{Quantize, Settings};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{ErrorKind, first_few};
use crate::eval::Standard;
use anyhow::Result;
use ladders::Ladders;
use steps::{Allowance, Step};

/// The work of all models that one search makes, and the bounds on their number.
const SEARCH_WORK: usize = 200_000_000_000;
const LEAST_ROUNDS: usize = 2;
const MOST_ROUNDS: usize = 40;
/// Making and measuring a model takes about this many runs of each sample, up to `MOST_COUNTED_SAMPLES` of them.
const RUNS_PER_SAMPLE: usize = 4;
const MOST_COUNTED_SAMPLES: usize = 64;
/// A repair is not worth a bisection with fewer rounds, nor another round for less than this share of its loss.
const LEAST_REFINING_ROUNDS: usize = 4;
const LEAST_GAIN: f64 = 0.25;
/// Rounds that seldom gain much get one in so many.
const ROUNDS_PER_SPARE_ONE: usize = 32;
/// A prediction aims this far within the goal.
const MARGIN: f64 = 0.7;

/// Each op with more bits than the mode has, and the name of its precision.
pub type Raised = Vec<(String, &'static str)>;

/// Fails if no plan reaches the floor, or fits the size.
pub fn reach_goal(
    workshop: &Workshop,
    meter: &Meter,
    asked: Precisions,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(Attempt, Raised)> {
    let settings = workshop.cx.settings;
    let search = Search {
        workshop,
        meter,
        settings,
    };
    let start = match settings.max_size {
        Some(most_bytes) => search.precisions_that_fit(&asked, most_bytes)?,
        None => asked.clone(),
    };
    let first = workshop.attempt(&start, meter)?;
    goal::check_measurable(&first.outputs, settings)?;

    let first_outputs = first.outputs.clone();
    let target = settings.stated_floor().unwrap_or(settings.healthy());
    let best = match settings.max_size {
        Some(most_bytes) => search.fill(first, most_bytes)?,
        None if first.outputs.meet(target) => first,
        None => search.raise(first)?,
    };
    goal::check_floor(&best.outputs, settings)?;

    let raised = search.raised(&asked, &best);
    let reason = match settings.max_size {
        Some(_) => Some("--max-size leaves room".into()),
        None => first_outputs.worst(target).map(|(name, figure)| {
            format!("fully quantized, output '{name}' had {}", figure.summary())
        }),
    };
    diagnostics.extend(reason.and_then(|reason| warning(&reason, &raised)));
    Ok((best, raised))
}

fn warning(reason: &str, raised: &Raised) -> Option<Diagnostic> {
    let words = Quantize::ALL.iter().map(|mode| mode.name());
    let of_precision = |word: &str| {
        let ops = raised.iter().filter(|(_, own)| *own == word);
        let ops: Vec<_> = ops.map(|(op, _)| op.clone()).collect();
        let change = match word {
            "float" => "stay in float".into(),
            word => format!("are {word}"),
        };
        (!ops.is_empty()).then(|| format!("these ops {change}: {}", first_few(&ops)))
    };
    let changes: Vec<_> = words.chain(["float"]).filter_map(of_precision).collect();
    changes.first()?;
    Some(diagnostic!(
        KeptFloat,
        "{reason}, so {}",
        changes.join("; and ")
    ))
}

struct Search<'a> {
    workshop: &'a Workshop<'a>,
    meter: &'a Meter<'a>,
    settings: &'a Settings,
}

impl Search<'_> {
    /// Those of the finest mode whose file is small enough.
    fn precisions_that_fit(&self, asked: &Precisions, most_bytes: u64) -> Result<Precisions> {
        let Workshop { module, cx, .. } = self.workshop;
        let mut least_bytes = u64::MAX;
        // With `--sparse`, eight bits may take less room than four.
        let with_eight_bits = ladders::mode_with_eight_bits(cx);
        for mode in with_eight_bits
            .into_iter()
            .chain(ladders::modes_downwards(cx))
        {
            let precisions = asked.all_at(module, Some(mode));
            let product = self
                .workshop
                .make_plain(&precisions, Some(&self.meter.samples.held))?;
            least_bytes = least_bytes.min(cx.sequel.file_size(&product.quantized.module)?);
            if least_bytes <= most_bytes {
                return Ok(precisions);
            }
        }
        let problem = diagnostic!(
            TooLarge,
            "the model does not fit --max-size {most_bytes}: its smallest file has {least_bytes} bytes"
        );
        Err(problem
            .remedy("raise --max-size")
            .error(ErrorKind::Unsupported)
            .into())
    }

    fn file_size(&self, attempt: &Attempt) -> Result<u64> {
        let module = &attempt.product.quantized.module;
        self.workshop.cx.sequel.file_size(module)
    }

    /// The most accurate model within the size. That of `first` fits, but for what tuning has added.
    fn fill(&self, first: Attempt, most_bytes: u64) -> Result<Attempt> {
        /// A step's size is an estimate, so a file may turn out too large.
        const TRIES: usize = 4;
        let first_bytes = self.file_size(&first)?;
        if first_bytes > most_bytes {
            let precisions = first
                .product
                .draft
                .original_precisions(self.workshop.module);
            return self.workshop.attempt_plain(&precisions, self.meter);
        }
        let ladders = Ladders::measure(self.workshop, self.meter, &first.product)?;

        let mut room = most_bytes - first_bytes;
        for _ in 0..TRIES {
            let steps = steps::ordered(&ladders, Allowance::of_size(&ladders, room));
            if steps.is_empty() {
                break;
            }
            let attempt = self.attempt(&ladders, &steps)?;
            let excess = self.file_size(&attempt)?.saturating_sub(most_bytes);
            if excess == 0 {
                return self.best_of_fewer(
                    more_accurate(first, attempt),
                    &ladders,
                    &steps,
                    most_bytes,
                );
            }
            room = ladders
                .added_bytes(&steps)
                .min(room)
                .saturating_sub(excess + excess / 4);
        }
        Ok(first)
    }

    /// A step may lose more than its trial showed. So where rounds are cheap, it also tries to stop short of `steps`.
    fn best_of_fewer(
        &self,
        mut best: Attempt,
        ladders: &Ladders,
        steps: &[Step],
        most_bytes: u64,
    ) -> Result<Attempt> {
        let spare_rounds = (self.affordable_rounds() / ROUNDS_PER_SPARE_ONE).min(self.rounds());
        for count in (1..steps.len()).rev().take(spare_rounds) {
            let attempt = self.attempt(ladders, &steps[..count])?;
            if self.file_size(&attempt)? <= most_bytes {
                best = more_accurate(best, attempt);
            }
        }
        Ok(best)
    }

    /// The smallest model that reaches the stated floor. With none, a repair that stays near the mode, unless the model
    /// then still collapses.
    fn raise(&self, first: Attempt) -> Result<Attempt> {
        let ladders = Ladders::measure(self.workshop, self.meter, &first.product)?;
        let all_steps = steps::ordered(&ladders, Allowance::ANY);
        if let Some(floor) = self.settings.stated_floor() {
            return self.climb(first, &ladders, &all_steps, floor);
        }

        let modest_steps = steps::ordered(&ladders, Allowance::of_repair(&ladders));
        let repaired = self.climb(first, &ladders, &modest_steps, REPAIRED)?;
        if repaired.outputs.meet(self.settings.floor()) {
            return Ok(repaired);
        }
        let target = if self.settings.has_four_bits() {
            self.settings.healthy()
        } else {
            REPAIRED
        };
        self.climb(repaired, &ladders, &all_steps, target)
    }

    /// The model with the fewest of `steps` that meets `target`, or else the most accurate one. `start` misses it.
    fn climb(
        &self,
        start: Attempt,
        ladders: &Ladders,
        steps: &[Step],
        target: Standard,
    ) -> Result<Attempt> {
        // Only a floor is worth every round that it may take.
        let is_optional = self.settings.stated_floor().is_none();
        let mut rounds = self.rounds();
        let mut best = start;
        let mut failing = 0;
        let mut count = 0;
        while !best.outputs.meet(target) {
            if count == steps.len()
                || (is_optional
                    && best.outputs.meet(self.settings.floor())
                    && is_near_end(ladders, steps, count, &best))
            {
                return Ok(best);
            }
            failing = count;
            count = match rounds {
                0 | 1 => steps.len(),
                _ => predicted_count(ladders, steps, failing, &best, target),
            };
            rounds = rounds.saturating_sub(1);
            let attempt = self.attempt(ladders, &steps[..count])?;
            best = if attempt.outputs.meet(target) {
                attempt
            } else {
                more_accurate(best, attempt)
            };
        }

        if is_optional && rounds < LEAST_REFINING_ROUNDS {
            return Ok(best);
        }
        let mut try_steps = |steps: &[Step]| -> Result<Option<bool>> {
            let Some(left) = rounds.checked_sub(1) else {
                return Ok(None);
            };
            rounds = left;
            let attempt = self.attempt(ladders, steps)?;
            let meets = attempt.outputs.meet(target);
            if meets {
                best = attempt;
            }
            Ok(Some(meets))
        };
        let needed = bisect(steps, failing, count, &mut try_steps)?;
        prune(ladders, steps[..needed].to_vec(), &mut try_steps)?;
        Ok(best)
    }

    fn rounds(&self) -> usize {
        let rounds = self.affordable_rounds().clamp(LEAST_ROUNDS, MOST_ROUNDS);
        self.settings.effort.scaled(rounds).max(LEAST_ROUNDS)
    }

    fn affordable_rounds(&self) -> usize {
        let samples = self.meter.samples;
        let runs = match samples.sequence {
            Some(_) => samples.count,
            None => samples.count.min(MOST_COUNTED_SAMPLES),
        };
        let work: usize = samples.held.iter().map(|held| held.work).sum();
        SEARCH_WORK / (work * runs * RUNS_PER_SAMPLE).max(1)
    }

    fn attempt(&self, ladders: &Ladders, steps: &[Step]) -> Result<Attempt> {
        self.workshop
            .attempt(&ladders.precisions(steps), self.meter)
    }

    fn raised(&self, asked: &Precisions, attempt: &Attempt) -> Raised {
        let precisions = &attempt.product.draft.precisions;
        let lower_modes = ladders::modes_downwards(self.workshop.cx);
        let is_raised = |place| {
            let mode = precisions.of(place);
            mode != asked.of(place) && mode.is_none_or(|mode| !lower_modes.contains(&mode))
        };
        let raised = sites(self.workshop.module).filter(|site| is_raised(site.place()));
        raised
            .map(|site| (label(site.op), Word(precisions.of(site.place())).into()))
            .collect()
    }
}

/// Whether the model for some steps meets the target. `None` once no more may be made.
type TrySteps<'a> = &'a mut dyn FnMut(&[Step]) -> Result<Option<bool>>;

/// The least number of first steps that is enough, between one that is not and one that is.
fn bisect(
    steps: &[Step],
    mut failing: usize,
    mut enough: usize,
    try_steps: TrySteps,
) -> Result<usize> {
    while enough > failing + 1 {
        let middle = failing.midpoint(enough);
        match try_steps(&steps[..middle])? {
            Some(true) => enough = middle,
            Some(false) => failing = middle,
            None => break,
        }
    }
    Ok(enough)
}

/// The last step may have made earlier ones needless, so it tries to do without each, the dearest first.
fn prune(ladders: &Ladders, mut steps: Vec<Step>, try_steps: TrySteps) -> Result<()> {
    let mut doubtful = steps.clone();
    doubtful.pop();
    doubtful.sort_by(|a, b| ladders.cost(*b).total_cmp(&ladders.cost(*a)));
    for step in doubtful {
        let mut fewer = steps.clone();
        fewer.retain(|&own| own != step);
        match try_steps(&fewer)? {
            Some(true) => steps = fewer,
            Some(false) => {}
            None => break,
        }
    }
    Ok(())
}

/// How many steps are likely to meet `target`, where `latest` has missed it with `taken`.
fn predicted_count(
    ladders: &Ladders,
    steps: &[Step],
    taken: usize,
    latest: &Attempt,
    target: Standard,
) -> usize {
    let remaining = ladders.remaining_losses(steps);
    // The losses of a collapsed model add up to more than is measured, and those that the trials miss to less.
    let loss = remaining[taken].min(latest.outputs.loss());
    let allowed = MARGIN * loss / latest.outputs.excess(target);
    let least = (taken + 1).max(taken + taken / 4).min(steps.len());
    let mut counts = least..steps.len();
    counts
        .find(|&count| remaining[count] <= allowed)
        .unwrap_or(steps.len())
}

/// Whether the steps after the `taken` ones are likely to gain little over `best`.
fn is_near_end(ladders: &Ladders, steps: &[Step], taken: usize, best: &Attempt) -> bool {
    let remaining = ladders.remaining_losses(steps);
    taken > 0 && remaining[taken] - remaining[steps.len()] < LEAST_GAIN * best.outputs.loss()
}

fn more_accurate(first: Attempt, second: Attempt) -> Attempt {
    if second.outputs.loss() < first.outputs.loss() {
        second
    } else {
        first
    }
}

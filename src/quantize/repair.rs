//! Brings a plan up to the accuracy that it must have, by leaving ops in float.
//!
//! The ops that cause a loss are found wherever it shows, by quantizing ever smaller groups of them: a group that reaches
//! the goal is accepted whole, and one that does not is halved.

use super::choose::{Chooser, Interface};
use super::measure::{Accuracy, Extent, Meter};
use super::plan::Plan;
use super::sites::{OpSite, Place, Places, is_trained_range, label, sites};
use super::{Context, Quantize, Settings};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::ErrorKind;
use crate::eval::Figure;
use crate::progress::{Monitor, Phase};
use anyhow::Result;

/// Below this a model has collapsed. A healthy MobileNet reaches about 20 dB.
const COLLAPSE_DB: f64 = 16.0;
/// What a collapsed model is brought back to.
const REPAIRED_DB: f64 = 28.0;
/// Each trial runs the model on some samples. When they are used up, the ops still in doubt stay in float.
const MOST_TRIALS: usize = 400;
/// An op that by itself comes this close to the goal leaves no room for the others.
const MARGIN_DB: f64 = 3.0;

/// Measures `plan`, and replaces it if it is too coarse. Fails if no plan is good enough.
pub fn reach_goal(
    plan: &mut Plan,
    chooser: &Chooser,
    meter: &Meter,
    cx: &Context,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Accuracy> {
    let floor = cx.settings.min_snr_db.unwrap_or(COLLAPSE_DB);
    let mut accuracy = meter.measure(plan)?;
    check_for_numbers(&accuracy)?;

    let first_db = accuracy.worst_db();
    if first_db < floor && !cx.settings.integer_only {
        let mut repaired = repair(chooser, meter, cx, Extent::Few)?;
        // What is enough for a few samples may not be for all.
        if repaired.accuracy.worst_db() < floor && meter.has_more_than_few() {
            repaired = repair(chooser, meter, cx, Extent::All)?;
        }
        if !repaired.float_ops.is_empty() {
            let ops = chooser.labels(&repaired.float_ops);
            diagnostics.push(diagnostic!(KeptFloat, "fully quantized, the worst output had {first_db:.1} dB, so these ops stay in float: {ops}"));
        }
        *plan = repaired.plan;
        accuracy = repaired.accuracy;
    }

    match accuracy.worst() {
        Some((name, figure)) if figure.snr_db < floor => Err(too_coarse(name, figure, cx.settings)
            .error(ErrorKind::Unsupported)
            .into()),
        _ => Ok(accuracy),
    }
}

/// A ratio of NaN to NaN would say that the model is exact.
fn check_for_numbers(accuracy: &Accuracy) -> Result<()> {
    let mut outputs = accuracy.outputs.iter();
    let Some((name, _)) = outputs.find(|(_, figure)| figure.is_all_nan) else {
        return Ok(());
    };
    let problem = diagnostic!(
        NeedsSamples,
        "the float model gives only NaN for output '{name}' on the calibration samples"
    );
    let remedy = "check its weights, and that the samples are preprocessed as in the app";
    let problem = problem.about(name).remedy(remedy);
    Err(problem.error(ErrorKind::InvalidModel).into())
}

struct Repaired {
    plan: Plan,
    float_ops: Vec<Place>,
    accuracy: Accuracy,
}

/// Searches on the samples of `extent`, and measures the result on all.
fn repair(chooser: &Chooser, meter: &Meter, cx: &Context, extent: Extent) -> Result<Repaired> {
    let goal = cx.settings.min_snr_db.unwrap_or(REPAIRED_DB);
    let float_ops = Search::new(chooser, meter, extent, cx.monitor).float_ops(goal)?;
    let integer_ops = &chooser.integer_ops - &float_ops.iter().copied().collect();
    let plan = chooser.plan(&integer_ops)?;

    let mut accuracy = meter.measure(&plan)?;
    accuracy.kept_float = float_ops
        .iter()
        .map(|&place| label(OpSite::at(chooser.module, place).op))
        .collect();
    Ok(Repaired {
        plan,
        float_ops,
        accuracy,
    })
}

fn too_coarse(name: &str, figure: &Figure, settings: &Settings) -> Diagnostic {
    let worst_db = figure.snr_db;
    let verdict = match settings.min_snr_db {
        Some(floor) => format!("the model does not reach --min-snr {floor}"),
        None => "quantized, the model collapses".into(),
    };

    let mut remedies = Vec::new();
    if settings.integer_only {
        remedies.push(
            "allow float ops, which --integer-only and --target edgetpu rule out".to_string(),
        );
    }
    if [settings.input_type, settings.output_type]
        .iter()
        .flatten()
        .any(|dtype| dtype.is_integer())
    {
        remedies.push("leave the inputs and outputs float".into());
    }
    if settings.mode == Some(Quantize::Int8) {
        remedies.push("use --quantize int16x8".into());
    }
    remedies.push(format!(
        "accept the loss with --min-snr {}",
        worst_db.floor()
    ));

    let detail = figure.detail.as_ref();
    let detail = detail.map_or(String::new(), |detail| format!(" ({detail})"));
    let problem = diagnostic!(
        AccuracyTooLow,
        "{verdict}: output '{name}' has {worst_db:.1} dB against the float model{detail}"
    );
    problem.about(name).remedy(remedies.join(", or "))
}

struct Search<'a> {
    chooser: &'a Chooser<'a>,
    meter: &'a Meter<'a>,
    extent: Extent,
    monitor: &'a Monitor,
    /// The ops that may stay in float, in the order of execution.
    candidates: Vec<Place>,
    /// The ops that are settled to run on integers.
    accepted: Places,
    trials: usize,
}

impl<'a> Search<'a> {
    fn new(
        chooser: &'a Chooser,
        meter: &'a Meter<'a>,
        extent: Extent,
        monitor: &'a Monitor,
    ) -> Self {
        let integer_sites =
            sites(chooser.module).filter(|site| chooser.integer_ops.contains(&site.place()));
        // A trained range is part of what the model computes.
        let (trained, others): (Vec<_>, Vec<_>) =
            integer_sites.partition(|site| is_trained_range(site.op));
        Search {
            chooser,
            meter,
            extent,
            monitor,
            candidates: others.iter().map(OpSite::place).collect(),
            accepted: trained.iter().map(OpSite::place).collect(),
            trials: 0,
        }
    }

    fn float_ops(mut self, goal: f64) -> Result<Vec<Place>> {
        let mut candidates = std::mem::take(&mut self.candidates);
        // First the ops that do harm on their own are set aside, so that they cannot use up the error that is allowed.
        let culprits = halve_until_accepted(&candidates, &mut |group| {
            self.reaches(group, goal + MARGIN_DB)
        })?;
        let others: Vec<_> = candidates
            .iter()
            .copied()
            .filter(|place| !culprits.contains(place))
            .collect();
        for group in [others, culprits] {
            halve_until_accepted(&group, &mut |group| self.try_to_accept(group, goal))?;
        }
        candidates.retain(|place| !self.accepted.contains(place));
        Ok(candidates)
    }

    fn try_to_accept(&mut self, group: &[Place], goal: f64) -> Result<bool> {
        let reaches = self.reaches(group, goal)?;
        if reaches {
            self.accepted.extend(group);
        }
        Ok(reaches)
    }

    /// Whether the model has `least_db` with `group` on integers beside the accepted ops.
    fn reaches(&mut self, group: &[Place], least_db: f64) -> Result<bool> {
        if self.trials == MOST_TRIALS {
            return Ok(false);
        }
        self.monitor.report(Phase::Repairing, self.trials, None)?;
        self.trials += 1;

        let integer_ops = self.accepted.iter().chain(group).copied().collect();
        // No choice of ops changes the rounding of the inputs and outputs, so that is left out.
        let plan = self.chooser.plan_with(&integer_ops, Interface::Float)?;
        Ok(self.meter.worst_db(&plan, self.extent)? >= least_db)
    }
}

/// Offers `group` to `accept`, and the halves of each group that it refuses. Returns the single ops that it refuses.
fn halve_until_accepted(
    group: &[Place],
    accept: &mut dyn FnMut(&[Place]) -> Result<bool>,
) -> Result<Vec<Place>> {
    if group.is_empty() || accept(group)? {
        return Ok(Vec::new());
    }
    if let [only] = group {
        return Ok(vec![*only]);
    }
    let (first, second) = group.split_at(group.len() / 2);
    let mut refused = halve_until_accepted(first, accept)?;
    refused.extend(halve_until_accepted(second, accept)?);
    Ok(refused)
}

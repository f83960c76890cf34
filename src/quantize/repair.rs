//! Finds the ops that cause a loss of accuracy, wherever it shows, by quantizing ever smaller groups of them.

use super::Place;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// Each trial runs the model on the judged samples. When they are used up, the ops still in doubt stay in float.
const MOST_TRIALS: usize = 400;
/// An op that by itself comes this close to the goal leaves no room for the others.
const MARGIN_DB: f64 = 3.0;

type Chosen = FxHashSet<Place>;

/// `movable` are those of `all` that may stay in float, in the order of execution. `worst_db` measures a choice.
pub fn ops_to_keep_float(
    movable: &[Place],
    all: &Chosen,
    goal: f64,
    worst_db: impl Fn(&Chosen) -> Result<f64>,
) -> Result<Vec<Place>> {
    let mut base = all - &movable.iter().copied().collect();
    let mut trials = 0;
    let mut reaches = |base: &Chosen, group: &[Place], least: f64| {
        trials += 1;
        Ok(trials <= MOST_TRIALS
            && worst_db(&base.iter().chain(group).copied().collect())? >= least)
    };
    // First the ops that do harm on their own are set aside, so that they cannot use up the error that is allowed.
    let culprits = rejected(movable, &mut |group| {
        reaches(&base, group, goal + MARGIN_DB)
    })?;
    let others: Vec<_> = movable
        .iter()
        .copied()
        .filter(|place| !culprits.contains(place))
        .collect();
    let mut accept = |group: &[Place]| {
        reaches(&base, group, goal).inspect(|&fits| base.extend(group.iter().filter(|_| fits)))
    };
    let floats = [
        rejected(&others, &mut accept)?,
        rejected(&culprits, &mut accept)?,
    ]
    .concat();
    Ok(movable
        .iter()
        .copied()
        .filter(|place| floats.contains(place))
        .collect())
}

/// The single ops that `accept` refuses, found by halving every group that it refuses.
fn rejected(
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
    Ok([rejected(first, accept)?, rejected(second, accept)?].concat())
}

//! Orders the ways to raise an op's precision, greedily, by the loss that each avoids for its cost.

use super::ladders::Ladders;
use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// Unless a floor needs more, the mode's own kernels keep all but this share of the multiply-adds.
const MOST_WIDE_SHARE: f64 = 0.095;
/// A repair may add this share to the file.
const REPAIR_SHARE: f64 = 0.03;
/// These many are allowed however small the model is.
const LEAST_WIDE_WORK: u64 = 1 << 18;
const LEAST_REPAIR_BYTES: u64 = 16 << 10;
/// The last steps are dropped while together they avoid less than this share of the loss that is left.
const NEGLIGIBLE: f64 = 0.03;

/// Moves an op to a rung of its ladder.
#[derive(Clone, Copy, PartialEq)]
pub struct Step {
    pub ladder: usize,
    pub rung: usize,
}

/// What all steps together may add.
#[derive(Clone, Copy, PartialEq)]
pub struct Allowance {
    bytes: u64,
    wide_work: u64,
}

impl Allowance {
    pub const ANY: Allowance = Allowance {
        bytes: u64::MAX,
        wide_work: u64::MAX,
    };

    pub fn of_size(ladders: &Ladders, bytes: u64) -> Allowance {
        let wide_work = (MOST_WIDE_SHARE * ladders.work as f64) as u64;
        Allowance {
            bytes,
            wide_work: wide_work.max(LEAST_WIDE_WORK),
        }
    }

    pub fn of_repair(ladders: &Ladders) -> Allowance {
        let bytes = (REPAIR_SHARE * ladders.bytes as f64) as u64;
        Allowance::of_size(ladders, bytes.max(LEAST_REPAIR_BYTES))
    }

    /// What is left after a step from the rung `from`, if it is enough.
    fn after(self, ladders: &Ladders, from: usize, step: Step) -> Option<Allowance> {
        let rungs = &ladders.all[step.ladder].rungs;
        let old = &rungs[from];
        let new = &rungs[step.rung];
        Some(Allowance {
            bytes: self
                .bytes
                .saturating_add(old.bytes)
                .checked_sub(new.bytes)?,
            wide_work: self
                .wide_work
                .saturating_add(old.wide_work)
                .checked_sub(new.wide_work)?,
        })
    }
}

struct Offer {
    from: usize,
    step: Step,
    /// The loss that it avoids for each unit of cost.
    worth: f64,
}

/// The steps that fit `allowance`, the best first. With no limit they lead every op to its top.
pub fn ordered(ladders: &Ladders, allowance: Allowance) -> Vec<Step> {
    let ladder_numbers = 0..ladders.all.len();
    let mut offers: BinaryHeap<_> = ladder_numbers
        .flat_map(|own| offers_from(ladders, own, 0))
        .collect();
    let mut rungs = vec![0; ladders.all.len()];
    let mut left = allowance;

    let mut steps = Vec::new();
    while let Some(Offer { from, step, .. }) = offers.pop() {
        if rungs[step.ladder] == from
            && let Some(after) = left.after(ladders, from, step)
        {
            left = after;
            rungs[step.ladder] = step.rung;
            steps.push(step);
            offers.extend(offers_from(ladders, step.ladder, step.rung));
        }
    }
    if allowance != Allowance::ANY {
        steps.truncate(useful_count(ladders, &steps));
    }
    steps
}

fn offers_from(ladders: &Ladders, ladder: usize, from: usize) -> impl Iterator<Item = Offer> {
    let rungs = &ladders.all[ladder].rungs;
    let paid = ladders.cost(Step { ladder, rung: from });
    (from + 1..rungs.len()).map(move |rung| {
        let step = Step { ladder, rung };
        let cost = (ladders.cost(step) - paid).max(f64::EPSILON);
        Offer {
            from,
            step,
            worth: (rungs[from].loss - rungs[rung].loss) / cost,
        }
    })
}

fn useful_count(ladders: &Ladders, steps: &[Step]) -> usize {
    let remaining = ladders.remaining_losses(steps);
    let least = remaining.iter().copied().fold(f64::INFINITY, f64::min);
    let is_near_least = |&loss: &f64| loss <= (1.0 + NEGLIGIBLE) * least;
    remaining.iter().position(is_near_least).unwrap_or(0)
}

/// Of equal offers, that for the earlier op and the lower rung comes first.
impl Ord for Offer {
    fn cmp(&self, other: &Offer) -> Ordering {
        let place = |offer: &Offer| (offer.step.ladder, offer.step.rung);
        self.worth
            .total_cmp(&other.worth)
            .then(place(other).cmp(&place(self)))
    }
}

impl PartialOrd for Offer {
    fn partial_cmp(&self, other: &Offer) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Offer {
    fn eq(&self, other: &Offer) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Offer {}

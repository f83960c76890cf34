//! Picks among the offers to run neighbouring ops in pieces.
//!
//! Pieces lower the peak, but each costs records that last, and stripes repeat work. For one limit on the peak, a walk
//! along the ops finds the ways to stay below it that no other beats in both costs. That is done for a range of limits.

use super::copier::Copier;
use super::schedule::Schedule;
use super::{groups, stripes};
use crate::ir::Graph;
use crate::ops::multiply_adds;
use rayon::prelude::*;
use std::ops::Range;

/// Of the model's multiply-adds.
const MOST_EXTRA_WORK: f64 = 0.25;
/// Each limit on the peak is this share of the one before.
const LIMIT_STEP: f64 = 0.98;
/// Of the ways that are kept at one op.
const MOST_WAYS: usize = 12;

#[derive(Clone, Copy)]
pub enum Cut {
    Stripes(stripes::Cut),
    /// This many groups of channels.
    Groups(usize),
}

/// One way to run some ops in pieces.
#[derive(Clone)]
pub struct Offer {
    pub ops: Range<usize>,
    pub cut: Cut,
    /// The most bytes of tensors that are alive meanwhile.
    pub peak: u64,
    pub extra_records: u64,
    pub extra_work: u64,
}

#[derive(Clone)]
pub struct Choice<'s> {
    schedule: &'s Schedule<'s>,
    offers: Vec<Offer>,
    pub peak: u64,
    pub extra_records: u64,
    pub extra_work: u64,
    /// The arena, but for the records that the plain model has too.
    pub forecast: u64,
}

impl<'s> Choice<'s> {
    pub fn whole(schedule: &'s Schedule) -> Choice<'s> {
        Choice::of(schedule, Vec::new())
    }

    fn of(schedule: &'s Schedule, offers: Vec<Offer>) -> Choice<'s> {
        let mut peaks = schedule.during.clone();
        offers
            .iter()
            .for_each(|offer| peaks[offer.ops.clone()].fill(offer.peak));
        let peak = peaks.into_iter().max().unwrap_or(0);
        let extra_records = offers.iter().map(|offer| offer.extra_records).sum();
        let extra_work = offers.iter().map(|offer| offer.extra_work).sum();
        Choice {
            schedule,
            offers,
            peak,
            extra_records,
            extra_work,
            forecast: peak + extra_records,
        }
    }

    pub fn build(&self) -> Graph {
        let mut copier = Copier::new(self.schedule.graph);
        let mut done = 0;
        // A result that has grown towards the middle of the arena must shrink away from it, so runs take turns in direction.
        let mut is_upwards = false;
        for offer in &self.offers {
            self.schedule.ops[done..offer.ops.start]
                .iter()
                .for_each(|op| copier.copy(op));
            match offer.cut {
                Cut::Groups(count) => {
                    groups::emit(&mut copier, &self.schedule.ops[offer.ops.clone()], count)
                }
                Cut::Stripes(cut) => {
                    stripes::emit(
                        &mut copier,
                        self.schedule,
                        offer.ops.clone(),
                        cut,
                        is_upwards,
                    );
                    is_upwards = !is_upwards;
                }
            }
            done = offer.ops.end;
        }
        self.schedule.ops[done..]
            .iter()
            .for_each(|op| copier.copy(op));
        copier.finish()
    }
}

/// The choices that are worth trying, that of no pieces among them.
pub fn all<'s>(schedule: &'s Schedule) -> Vec<Choice<'s>> {
    let work: u64 = schedule
        .ops
        .iter()
        .filter_map(|op| multiply_adds(schedule.graph, op))
        .fold(0, u64::saturating_add);
    let most_work = (work as f64 * MOST_EXTRA_WORK) as u64;
    let striped = stripes::Offers::new(schedule);
    let offers_from = |start| {
        let mut offers = [striped.from(start), groups::offers_from(schedule, start)].concat();
        offers.retain(|offer| {
            offer.extra_work <= most_work && offer.peak + offer.extra_records < schedule.peak()
        });
        offers
    };
    let offers: Vec<_> = (0..schedule.ops.len())
        .into_par_iter()
        .map(offers_from)
        .collect();

    let mut choices = vec![Choice::whole(schedule)];
    let mut limit = schedule.peak();
    while limit > 0 {
        let ways = ways_below(schedule, &offers, limit - 1, most_work);
        let Some(highest) = ways.iter().map(|way| way.peak).max() else {
            break;
        };
        limit = highest.min((limit as f64 * LIMIT_STEP) as u64);
        choices.extend(ways);
    }
    choices
}

/// A way to get to some op: its costs, and the offers that it has taken.
#[derive(Clone, Default)]
struct Way<'o> {
    records: u64,
    work: u64,
    offers: Vec<&'o Offer>,
}

/// `offers` are by their first op.
fn ways_below<'s>(
    schedule: &'s Schedule,
    offers: &[Vec<Offer>],
    limit: u64,
    most_work: u64,
) -> Vec<Choice<'s>> {
    let mut ways: Vec<Vec<Way>> = vec![Vec::new(); offers.len() + 1];
    ways[0].push(Way::default());
    for (position, offers) in offers.iter().enumerate() {
        let here = std::mem::take(&mut ways[position]);
        for offer in offers.iter().filter(|offer| offer.peak <= limit) {
            for way in &here {
                let [records, work] = [
                    way.records + offer.extra_records,
                    way.work + offer.extra_work,
                ];
                if work <= most_work && !is_beaten(&ways[offer.ops.end], records, work) {
                    admit(
                        &mut ways[offer.ops.end],
                        Way {
                            records,
                            work,
                            offers: [&way.offers[..], &[offer]].concat(),
                        },
                    );
                }
            }
        }
        for way in here
            .into_iter()
            .filter(|_| schedule.during[position] <= limit)
        {
            if !is_beaten(&ways[position + 1], way.records, way.work) {
                admit(&mut ways[position + 1], way);
            }
        }
    }
    ways[offers.len()]
        .iter()
        .map(|way| Choice::of(schedule, way.offers.iter().copied().cloned().collect()))
        .collect()
}

fn is_beaten(ways: &[Way], records: u64, work: u64) -> bool {
    ways.iter()
        .any(|way| way.records <= records && way.work <= work)
}

/// Of too many ways, one in the middle goes: the two ends are the cheapest in either cost.
fn admit<'o>(ways: &mut Vec<Way<'o>>, new: Way<'o>) {
    ways.retain(|way| way.records < new.records || way.work < new.work);
    ways.insert(ways.partition_point(|way| way.records < new.records), new);
    if ways.len() > MOST_WAYS {
        let crowded =
            (1..MOST_WAYS).min_by_key(|&index| ways[index - 1].work - ways[index + 1].work);
        ways.remove(crowded.unwrap_or(1));
    }
}

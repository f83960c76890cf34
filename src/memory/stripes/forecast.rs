//! What each way to cut a run into stripes gains and costs.

use super::rows::RowRule;
use super::{Cut, Lane, Run, Stripe};
use crate::ir::{Op, Value};
use crate::memory::choice::{self, Offer};
use crate::memory::copier::MOST_JOINED;
use crate::memory::schedule::{Schedule, bytes_of};
use crate::memory::{aligned, estimate, kernels, sharing};
use crate::ops::multiply_adds;
use crate::schema::Code;

const MOST_OPS: usize = 24;
const COUNTS: [i64; 14] = [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32];
/// No run starts or ends at an op that needs less than this share of the peak. Pieces seldom gain as much.
const COLD_SHARE: u64 = 12;

/// Finds the runs of a schedule, and forecasts what each way to cut them gains and costs.
pub struct Offers<'a> {
    schedule: &'a Schedule<'a>,
    rules: Vec<Option<RowRule>>,
    /// By position.
    costs: Vec<Cost>,
    /// An op that needs no more than this is no reason for a run.
    cold_bytes: u64,
}

/// Of a whole op.
struct Cost {
    records: u64,
    work: u64,
    scratch: u64,
    /// Its operands that the result can replace.
    replaceable: Vec<Value>,
}

impl<'a> Offers<'a> {
    pub fn new(schedule: &'a Schedule) -> Offers<'a> {
        let graph = schedule.graph;
        let rules: Vec<_> = schedule
            .ops
            .iter()
            .map(|op| RowRule::of(graph, op))
            .collect();
        let cost = |op: &Op| Cost {
            records: estimate::op_bytes(graph, op),
            work: multiply_adds(graph, op).unwrap_or(0),
            scratch: if op.code == Code::TransposeConv {
                kernels::scratch(graph, op).into_iter().sum()
            } else {
                0
            },
            replaceable: sharing::replaceable_operands(graph, op).collect(),
        };
        let costs = schedule.ops.iter().map(|op| cost(op)).collect();
        Offers {
            schedule,
            rules,
            costs,
            cold_bytes: schedule.peak() / COLD_SHARE,
        }
    }

    pub fn from(&self, start: usize) -> Vec<Offer> {
        let is_warm = |position: usize| self.schedule.during[position] > self.cold_bytes;
        let lasts = (start..self.rules.len().min(start + MOST_OPS))
            .take_while(|&last| self.rules[last].is_some() && is_warm(start));
        let mut offers = Vec::new();
        for last in lasts.filter(|&last| is_warm(last)) {
            let Some(run) = Run::new(self.schedule, start..last + 1, &self.rules[start..]) else {
                continue;
            };
            let may_pad = run.ops.iter().any(|(_, rule)| rule.may_pad());
            for pads in [false, true].into_iter().filter(|&pads| may_pad || !pads) {
                let mut peak = self.schedule.during[start..=last]
                    .iter()
                    .copied()
                    .max()
                    .unwrap_or(0);
                for offer in COUNTS
                    .iter()
                    .filter_map(|&count| self.offer(&run, start, Cut { count, pads }))
                {
                    if offer.peak < peak {
                        peak = offer.peak;
                        offers.push(offer);
                    }
                }
            }
        }
        offers
    }

    fn offer(&self, run: &Run, start: usize, cut: Cut) -> Option<Offer> {
        let stripes = run.stripes(cut)?;
        let costs = &self.costs[start..start + run.ops.len()];
        let freed = run.lanes[run.ops.len()..]
            .iter()
            .filter(|lane| !lane.outlives);
        let untouched = self.schedule.before[start]
            - bytes_of(self.schedule.graph, freed.map(|lane| lane.value));

        let mut tally = Tally::default();
        for (number, stripe) in stripes.iter().enumerate() {
            tally.add_stripe(run, costs, stripe, stripes.get(number + 1));
        }
        let result_count = stripes[0].parts.iter().flatten().count() as u64;
        let joins = result_count * (cut.count as u64).div_ceil(MOST_JOINED as u64 - 1);
        Some(Offer {
            ops: start..start + run.ops.len(),
            cut: choice::Cut::Stripes(cut),
            peak: untouched + tally.peak,
            extra_records: tally.records + joins * estimate::JOIN_BYTES
                - costs.iter().map(|cost| cost.records).sum::<u64>(),
            extra_work: tally
                .work
                .saturating_sub(costs.iter().map(|cost| cost.work).sum()),
        })
    }
}

/// What the stripes so far have taken.
#[derive(Default)]
struct Tally {
    /// Of the parts of results that are done.
    finished: u64,
    peak: u64,
    records: u64,
    work: u64,
}

impl Tally {
    fn add_stripe(&mut self, run: &Run, costs: &[Cost], stripe: &Stripe, next: Option<&Stripe>) {
        let op_count = run.ops.len();
        // What a lane holds while this stripe needs it, and what it holds afterwards.
        let holding = |index: usize| {
            let Lane { rows, outlives, .. } = &run.lanes[index];
            match index < op_count {
                true if stripe.parts[index].as_ref() == Some(&stripe.held[index]) => {
                    [rows.bytes(&stripe.held[index]); 2]
                }
                true => [rows.bytes(&stripe.held[index]), 0],
                false if *outlives => [0, 0],
                false => [Some(stripe), next].map(|own| {
                    own.map_or(0, |own| rows.bytes(&(own.held[index].start..rows.count)))
                }),
            }
        };
        let mut alive: u64 = (op_count..run.lanes.len())
            .map(|index| holding(index)[0])
            .sum();
        self.records += (run.lanes.len() - op_count) as u64 * estimate::SLICE_BYTES;

        for (index, (piece, cost)) in stripe.pieces.iter().zip(costs).enumerate() {
            let (op, rule) = run.ops[index];
            let result = &run.lanes[index];
            let mut copies = 0;
            let mut spent = 0;
            let mut takes_over = false;
            for (number, &source) in run.sources[index].iter().enumerate() {
                let lane = &run.lanes[source];
                if piece.reads != stripe.held[source] {
                    self.records += estimate::SLICE_BYTES;
                    copies += if lane
                        .rows
                        .is_aligned(piece.reads.start - stripe.held[source].start)
                    {
                        0
                    } else {
                        lane.rows.bytes(&piece.reads)
                    };
                }
                if lane.last_op == index && !run.sources[index][..number].contains(&source) {
                    let [now, later] = holding(source);
                    spent += now - later;
                    takes_over |= later == 0
                        && now > 0
                        && (sharing::is_reshape(op) || cost.replaceable.contains(&lane.value));
                }
            }

            let written = result.rows.bytes(&piece.makes);
            let share = |whole: u64| {
                (u128::from(whole) * (piece.makes.end - piece.makes.start) as u128
                    / result.rows.count as u128) as u64
            };
            let needed = if takes_over { 0 } else { written } + aligned(share(cost.scratch));
            let highest = match rule.padded_bytes(piece, &run.lanes[run.sources[index][0]].rows) {
                Some(padded) => {
                    self.records += estimate::PAD_BYTES;
                    alive + padded + copies.max(needed.saturating_sub(spent))
                }
                None => alive + copies + needed,
            };
            self.peak = self.peak.max(self.finished + highest);
            self.records += cost.records;
            self.work += share(cost.work);
            alive = alive + written - spent;

            if let Some(part) = stripe.parts[index]
                .as_ref()
                .filter(|&part| *part != piece.makes)
            {
                self.records += estimate::SLICE_BYTES;
                alive += result.rows.bytes(part);
                self.peak = self.peak.max(self.finished + alive);
                alive -= if result.last_op == index { written } else { 0 };
            }
        }
        self.finished += run
            .lanes
            .iter()
            .zip(&stripe.parts)
            .filter_map(|(lane, part)| Some(lane.rows.bytes(part.as_ref()?)))
            .sum::<u64>();
    }
}

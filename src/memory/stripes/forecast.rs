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
        let costs = schedule.ops.iter().map(cost).collect();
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

        let mut usage = Usage::default();
        for (number, stripe) in stripes.iter().enumerate() {
            let next = stripes.get(number + 1);
            usage.add_stripe(&Passage { run, stripe, next }, costs);
        }
        let result_count = stripes[0].parts.iter().flatten().count() as u64;
        let joins = result_count * (cut.count as u64).div_ceil(MOST_JOINED as u64 - 1);
        Some(Offer {
            ops: start..start + run.ops.len(),
            cut: choice::Cut::Stripes(cut),
            peak: untouched + usage.peak,
            extra_records: usage.records + joins * estimate::JOIN_BYTES
                - costs.iter().map(|cost| cost.records).sum::<u64>(),
            extra_work: usage
                .work
                .saturating_sub(costs.iter().map(|cost| cost.work).sum()),
        })
    }
}

/// What the stripes so far have taken.
#[derive(Default)]
struct Usage {
    /// The bytes of the parts of results that are done.
    finished: u64,
    peak: u64,
    records: u64,
    work: u64,
}

/// One stripe on its way through the ops of a run.
struct Passage<'a> {
    run: &'a Run<'a>,
    stripe: &'a Stripe,
    next: Option<&'a Stripe>,
}

/// The bytes that a lane holds while a stripe needs it, and afterwards.
struct Holding {
    now: u64,
    later: u64,
}

/// What it takes for an op to read its part of its operands.
#[derive(Default)]
struct Reading {
    slices: u64,
    copied_bytes: u64,
    freed_bytes: u64,
    /// Whether the result can take an operand's place.
    is_in_place: bool,
}

impl Passage<'_> {
    fn holding(&self, index: usize) -> Holding {
        let Lane { rows, outlives, .. } = &self.run.lanes[index];
        let held = &self.stripe.held[index];
        if index < self.run.ops.len() {
            let now = rows.bytes(held);
            let is_kept = self.stripe.parts[index].as_ref() == Some(held);
            return Holding {
                now,
                later: if is_kept { now } else { 0 },
            };
        }
        if *outlives {
            return Holding { now: 0, later: 0 };
        }
        let rest_from = |stripe: &Stripe| rows.bytes(&(stripe.held[index].start..rows.count));
        Holding {
            now: rest_from(self.stripe),
            later: self.next.map_or(0, rest_from),
        }
    }

    fn reading(&self, index: usize, cost: &Cost) -> Reading {
        let (op, _) = self.run.ops[index];
        let reads = &self.stripe.pieces[index].reads;
        let sources = &self.run.sources[index];

        let mut reading = Reading::default();
        for (number, &source) in sources.iter().enumerate() {
            let lane = &self.run.lanes[source];
            let held = &self.stripe.held[source];
            if reads != held {
                reading.slices += 1;
                if !lane.rows.is_aligned(reads.start - held.start) {
                    reading.copied_bytes += lane.rows.bytes(reads);
                }
            }
            if lane.last_op == index && !sources[..number].contains(&source) {
                let Holding { now, later } = self.holding(source);
                reading.freed_bytes += now - later;
                let can_replace = sharing::is_reshape(op) || cost.replaceable.contains(&lane.value);
                reading.is_in_place |= can_replace && now > 0 && later == 0;
            }
        }
        reading
    }
}

impl Usage {
    fn add_stripe(&mut self, passage: &Passage, costs: &[Cost]) {
        let lanes = &passage.run.lanes;
        let inputs = passage.run.ops.len()..lanes.len();
        self.records += inputs.len() as u64 * estimate::SLICE_BYTES;

        let mut alive = inputs.map(|index| passage.holding(index).now).sum();
        for (index, cost) in costs.iter().enumerate() {
            alive = self.add_op(passage, index, cost, alive);
            alive = self.add_part(passage, index, alive);
        }
        for (lane, part) in lanes.iter().zip(&passage.stripe.parts) {
            self.finished += part.as_ref().map_or(0, |part| lane.rows.bytes(part));
        }
    }

    /// `alive` are the stripe's bytes before the op. Returns those after it.
    fn add_op(&mut self, passage: &Passage, index: usize, cost: &Cost, alive: u64) -> u64 {
        let run = passage.run;
        let piece = &passage.stripe.pieces[index];
        let rows = &run.lanes[index].rows;
        let row_count = (piece.makes.end - piece.makes.start) as u128;
        let share = |whole: u64| (u128::from(whole) * row_count / rows.count as u128) as u64;

        let reading = passage.reading(index, cost);
        let written = rows.bytes(&piece.makes);
        let mut needed = aligned(share(cost.scratch));
        if !reading.is_in_place {
            needed += written;
        }

        let (_, rule) = run.ops[index];
        let operand_rows = &run.lanes[run.sources[index][0]].rows;
        let added = match rule.padded_bytes(piece, operand_rows) {
            Some(padded) => {
                self.records += estimate::PAD_BYTES;
                let net_needed = needed.saturating_sub(reading.freed_bytes);
                padded + reading.copied_bytes.max(net_needed)
            }
            None => reading.copied_bytes + needed,
        };
        self.peak = self.peak.max(self.finished + alive + added);
        self.records += cost.records + reading.slices * estimate::SLICE_BYTES;
        self.work += share(cost.work);
        alive + written - reading.freed_bytes
    }

    /// Counts the slice that cuts the stripe's own rows out of an op's result, if there is one.
    fn add_part(&mut self, passage: &Passage, index: usize, alive: u64) -> u64 {
        let made = &passage.stripe.pieces[index].makes;
        let Some(part) = passage.stripe.parts[index]
            .as_ref()
            .filter(|&part| part != made)
        else {
            return alive;
        };
        let result = &passage.run.lanes[index];
        let with_part = alive + result.rows.bytes(part);
        self.records += estimate::SLICE_BYTES;
        self.peak = self.peak.max(self.finished + with_part);
        if result.last_op == index {
            with_part - result.rows.bytes(made)
        } else {
            with_part
        }
    }
}

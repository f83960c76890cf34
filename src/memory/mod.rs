//! Shrinks the arena that TFLite Micro needs, with stock ops and without changing a bit of the results.
//!
//! `order` finds an order of the ops with a low peak. `stripes` and `groups` each offer ways to run a few neighbouring ops
//! in pieces, and `choice` picks among those offers. `plan` then gives every tensor its address. `estimate` repeats what
//! Micro does with the outcome, and has the last word on which of the attempts is best.

mod block;
mod choice;
mod copier;
mod estimate;
mod groups;
mod kernels;
mod order;
mod plan;
mod profile;
mod schedule;
mod sharing;
mod stripes;
mod timeline;

use crate::diagnostic::diagnostic;
use crate::error::{ErrorKind, first_few, printable};
use crate::ir::{Graph, Module, Value};
use crate::tensor::DType;
use anyhow::Result;
use choice::Choice;
pub use estimate::{arena_bytes, variables};
pub use profile::{ArenaStep, ArenaTensor, Memory};
use rayon::prelude::*;
use schedule::Schedule;

/// Micro keeps sizes and offsets in an `int`.
pub const MOST_BYTES: u64 = 1 << 31;
/// Of every buffer's address and size.
const ALIGNMENT: u64 = 16;
/// How many choices are built and planned in one round. Their forecasts know nothing of gaps between tensors.
const ATTEMPTS: usize = 6;
const ROUNDS_TO_FIT: usize = 4;

#[derive(Clone, Copy)]
pub enum Goal {
    /// As small as it gets, and an error past these bytes.
    SmallestWithin(u64),
    /// Just small enough.
    AtMost(u64),
}

/// Guards and checks a module whose ops have changed, as the passes before this one have done.
pub type Finish<'a> = &'a (dyn Fn(&mut Module) -> Result<()> + Sync);

pub fn shrink(module: &mut Module, goal: Goal, finish: Finish) -> Result<()> {
    let plain = Attempt::of(module.clone())?;
    let attempt = match goal {
        Goal::AtMost(most) if plain.bytes <= most => plain,
        Goal::AtMost(most) => Search::new(&plain, finish).within(most)?,
        Goal::SmallestWithin(_) => Search::new(&plain, finish).smallest()?,
    };
    let (Goal::AtMost(most) | Goal::SmallestWithin(most)) = goal;
    if attempt.bytes > most {
        return Err(too_large(&attempt, most)?);
    }
    *module = attempt.module;
    Ok(())
}

#[derive(Clone)]
struct Attempt {
    module: Module,
    bytes: u64,
}

impl Attempt {
    fn of(module: Module) -> Result<Attempt> {
        Ok(Attempt {
            bytes: arena_bytes(&module)?,
            module,
        })
    }
}

struct Search<'a> {
    plain: &'a Attempt,
    finish: Finish<'a>,
    /// The ops as they are, and in a better order if there is one. Either may be the better one to cut into pieces.
    schedules: Vec<Schedule<'a>>,
}

impl<'a> Search<'a> {
    fn new(plain: &'a Attempt, finish: Finish<'a>) -> Search<'a> {
        let given = Schedule::of(&plain.module.graphs[0]);
        let better = order::improved(&plain.module, &given);
        Search {
            plain,
            finish,
            schedules: [given].into_iter().chain(better).collect(),
        }
    }

    fn choices(&self) -> Vec<Choice<'_>> {
        self.schedules.iter().flat_map(choice::all).collect()
    }

    fn smallest(&self) -> Result<Attempt> {
        self.smallest_of(self.choices())
    }

    fn smallest_of<'s>(&'s self, mut choices: Vec<Choice<'s>>) -> Result<Attempt> {
        choices.sort_by_key(|choice| (choice.forecast, choice.extra_work));
        // Choices with one peak are much alike, and would all meet the same gaps.
        let mut peaks = rustc_hash::FxHashSet::default();
        choices.retain(|choice| peaks.insert(choice.peak));
        choices.truncate(2 * ATTEMPTS);
        choices.extend(self.schedules.iter().map(Choice::whole));
        let attempts = self.build_all(&choices)?;
        Ok([self.plain.clone()]
            .into_iter()
            .chain(attempts)
            .min_by_key(|attempt| attempt.bytes)
            .expect("there is the plain one"))
    }

    /// Takes the least work that fits. Where the forecasts prove too low, it aims lower.
    fn within(&self, most: u64) -> Result<Attempt> {
        let mut choices = self.choices();
        choices.sort_by_key(|choice| (choice.extra_work, choice.extra_records, choice.forecast));
        let mut aim = most.saturating_sub(estimate::lasting_bytes(&self.plain.module)?);
        for _ in 0..ROUNDS_TO_FIT {
            let round: Vec<_> = choices
                .iter()
                .filter(|choice| choice.forecast <= aim)
                .take(ATTEMPTS)
                .cloned()
                .collect();
            let attempts = self.build_all(&round)?;
            let excess = attempts
                .iter()
                .map(|attempt| attempt.bytes.saturating_sub(most))
                .min();
            if let Some(fitting) = attempts.into_iter().find(|attempt| attempt.bytes <= most) {
                return Ok(fitting);
            }
            let lowest = round
                .iter()
                .map(|choice| choice.forecast)
                .min()
                .unwrap_or(0);
            aim = lowest.saturating_sub(excess.unwrap_or(0).max(1));
        }
        self.smallest_of(choices)
    }

    /// In the order of `choices`, without any whose pieces the platform's kernels do not take.
    fn build_all(&self, choices: &[Choice]) -> Result<Vec<Attempt>> {
        let build = |choice: &Choice| {
            crate::budget::check()?;
            let mut module = self.plain.module.clone();
            module.graphs[0] = choice.build();
            if (self.finish)(&mut module).is_err() {
                return Ok(None);
            }
            plan::assign_addresses(&mut module)?;
            Attempt::of(module).map(Some)
        };
        choices
            .par_iter()
            .map(build)
            .filter_map(Result::transpose)
            .collect()
    }
}

fn too_large(smallest: &Attempt, most: u64) -> Result<anyhow::Error> {
    let memory = Memory::of(&smallest.module, 0)?;
    let tensors: Vec<_> = memory
        .peak
        .iter()
        .map(|tensor| format!("'{}' ({} bytes)", printable(&tensor.name), tensor.bytes))
        .collect();
    let problem = diagnostic!(
        TooLarge,
        "the model does not fit --max-arena {most}: the smallest arena reached is {} bytes, with {} for Micro's own records\nat its peak it holds {}",
        smallest.bytes,
        memory.lasting_bytes,
        first_few(&tensors)
    );
    let remedy = "raise --max-arena, quantize with int8 inputs and outputs, or give the model a smaller input";
    Ok(problem.remedy(remedy).error(ErrorKind::Unsupported).into())
}

/// How many elements a tensor has in the file, where an open size is 1.
fn count(graph: &Graph, value: Value) -> u64 {
    let dims = graph.ty(value).dims.iter().flatten();
    dims.fold(1, |count, dim| {
        dim.value()
            .unwrap_or(1)
            .unsigned_abs()
            .saturating_mul(count)
            .min(MOST_BYTES)
    })
}

fn stored_bytes(graph: &Graph, value: Value) -> u64 {
    let element_bytes = match graph.dtype(value) {
        // Its handle is an `int`.
        DType::Resource => 4,
        dtype => dtype.size() as u64,
    };
    count(graph, value) * element_bytes
}

fn aligned(bytes: u64) -> u64 {
    bytes.min(MOST_BYTES).next_multiple_of(ALIGNMENT)
}

/// Whether the tensor takes its turn in the arena. A constant is in flash, and a kernel's state has room of its own.
fn is_activation(graph: &Graph, value: Value) -> bool {
    value != Value::ABSENT && graph.as_constant(value).is_none() && !has_own_room(graph, value)
}

/// An NPU's workspace is held as state too, but has a place among the activations.
fn has_own_room(graph: &Graph, value: Value) -> bool {
    graph.is_state(value) && !graph.arena_offsets.contains_key(&value)
}

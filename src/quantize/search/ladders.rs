//! For each op, the precisions that it could have, with what each loses and costs.

use super::steps::Step;
use super::trials::{self, Candidate};
use crate::ops::Roles;
use crate::quantize::apply::apply;
use crate::quantize::choose::{Chooser, tied_layer};
use crate::quantize::draft::Draft;
use crate::quantize::measure::Meter;
use crate::quantize::observe::Notes;
use crate::quantize::plan::{Form, OpPlan, Plan, Precision, Storage};
use crate::quantize::precisions::{OpMode, Precisions};
use crate::quantize::sites::{OpSite, Place, Places, float_constant, sites};
use crate::quantize::workshop::{Product, Workshop};
use crate::quantize::{Context, Quantize, Settings, sums};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

/// Costs are shares of the file's size. Running all of the work on wider kernels counts as this much,
const WIDE_COST: f64 = 0.4;
/// and raising every op by a rung as this much, which keeps needless changes out.
const RUNG_COST: f64 = 0.02;
/// What a scale and its zero point take in a file, and a scale of a block.
const SCALE_BYTES: usize = 12;
const BLOCK_SCALE_BYTES: usize = 2;

/// One op at one precision.
#[derive(Clone, Copy)]
pub struct Rung {
    mode: OpMode,
    kind: Kind,
    /// What the outputs lose if only this op is quantized.
    pub loss: f64,
    /// Those of its constants.
    pub bytes: u64,
    /// Its multiply-adds, if they run on wider kernels than the model's mode has.
    pub wide_work: u64,
}

/// What tells an op's precisions apart: how it computes, and how its weights are stored.
type Kind = (Precision, Option<DType>);

pub struct Ladder {
    place: Place,
    /// From the precision that the search starts with.
    pub rungs: Vec<Rung>,
}

pub struct Ladders {
    start: Precisions,
    pub all: Vec<Ladder>,
    /// Those of the model that the search starts with.
    pub bytes: u64,
    pub work: u64,
}

/// The mode, and then those with fewer bits that a size may call for.
pub fn modes_downwards(cx: &Context) -> Vec<Quantize> {
    let lower: &[Quantize] = match cx.settings.mode {
        Some(Quantize::Float16) => &[Quantize::Dynamic, Quantize::Int4],
        Some(Quantize::Dynamic) => &[Quantize::Int4],
        Some(Quantize::Int8) => &[Quantize::Int8x4],
        _ => &[],
    };
    let lower = lower
        .iter()
        .copied()
        .filter(|mode| mode.runs_on(cx.platform));
    cx.settings.mode.into_iter().chain(lower).collect()
}

/// For a mode with int4 weights, the same with int8 ones.
pub fn mode_with_eight_bits(cx: &Context) -> Option<Quantize> {
    let mode = cx
        .settings
        .mode
        .filter(|mode| mode.weights() == DType::I4)?;
    mode_above(mode, cx)
}

/// The next mode on the way to float.
fn mode_above(mode: Quantize, cx: &Context) -> Option<Quantize> {
    // Where they exist, hybrid kernels are far faster than those for int16.
    let has_hybrids = Quantize::Dynamic.runs_on(cx.platform) && !cx.settings.integer_only;
    let above = match mode {
        Quantize::Int4 => Quantize::Dynamic,
        Quantize::Int8x4 => Quantize::Int8,
        Quantize::Int8 if has_hybrids => Quantize::Dynamic,
        Quantize::Int8 => Quantize::Int16x8,
        Quantize::Dynamic if cx.settings.mode == Some(Quantize::Float16) => Quantize::Float16,
        _ => return None,
    };
    above.runs_on(cx.platform).then_some(above)
}

impl Ladders {
    /// All ops of `first` that the user has left open have the same mode.
    pub fn measure(workshop: &Workshop, meter: &Meter, first: &Product) -> Result<Ladders> {
        let Workshop { module, cx, .. } = workshop;
        let start = &first.draft.precisions;
        let is_open = |site: &OpSite| !start.is_stated(site.place());
        let first_mode = sites(module)
            .find(is_open)
            .and_then(|site| start.of(site.place()));
        let modes: Vec<_> = std::iter::successors(first_mode, |&own| mode_above(own, cx)).collect();

        let mut higher_drafts = Vec::new();
        for &mode in modes.iter().skip(1) {
            let precisions = start.all_at(module, Some(mode));
            higher_drafts.push(workshop.draft(&precisions, &meter.samples.held)?);
        }
        let drafts: Vec<_> = [&first.draft].into_iter().chain(&higher_drafts).collect();
        // A trial leaves most ops in float.
        let lenient = Settings {
            integer_only: false,
            ..cx.settings.clone()
        };
        let mut levels = Vec::new();
        for (&mode, draft) in modes.iter().zip(drafts) {
            levels.push(Level::new(mode, draft, &lenient, cx)?);
        }

        // A tied table follows its layer.
        let movable =
            sites(module).filter(|site| is_open(site) && tied_layer(*site, &lenient).is_none());
        let all = movable.filter_map(|site| Ladder::of(site, &levels, workshop));
        let mut ladders = Ladders {
            start: first.draft.original_precisions(module),
            all: all.collect(),
            bytes: cx.sequel.file_size(&first.quantized.module)?,
            work: sites(module).map(|site| work(site, workshop.notes)).sum(),
        };
        ladders.measure_losses(&levels, meter, cx)?;
        ladders.allow_for_fitting(first);
        Ok(ladders)
    }

    fn measure_losses(&mut self, levels: &[Level], meter: &Meter, cx: &Context) -> Result<()> {
        let mut candidates = Vec::new();
        for (position, ladder) in self.all.iter().enumerate() {
            for (rung, own) in ladder.rungs.iter().enumerate() {
                let Some(level) = levels.iter().position(|level| Some(level.mode) == own.mode)
                else {
                    continue;
                };
                let step = Step {
                    ladder: position,
                    rung,
                };
                let top = Step {
                    rung: ladder.rungs.len() - 1,
                    ..step
                };
                candidates.push(Candidate {
                    step,
                    level,
                    stake: self.cost(top),
                    is_layer: ladder.rungs[top.rung].wide_work > 0 || own.kind.1.is_some(),
                });
            }
        }

        let trial = |group: &[Candidate]| {
            let places = group.iter().map(|own| self.all[own.step.ladder].place);
            levels[group[0].level].loss_of(places, meter)
        };
        let losses = trials::losses(
            candidates,
            trials::most_trials(meter, cx),
            cx.monitor,
            &trial,
        )?;
        for (step, loss) in losses {
            self.all[step.ladder].rungs[step.rung].loss = loss;
        }
        Ok(())
    }

    /// A trial rounds weights to the nearest step. Four bits lose far less once they are fitted.
    fn allow_for_fitting(&mut self, first: &Product) {
        for ladder in &mut self.all {
            let rung = &mut ladder.rungs[0];
            if rung.kind.1 == Some(DType::I4) {
                rung.loss *= first.error_shares.get(&ladder.place).unwrap_or(&1.0);
            }
        }
    }

    /// What it costs to have an op at a rung instead of its first.
    pub fn cost(&self, step: Step) -> f64 {
        let rungs = &self.all[step.ladder].rungs;
        let own = &rungs[step.rung];
        let bytes = own.bytes.saturating_sub(rungs[0].bytes) as f64 / self.bytes as f64;
        let work =
            own.wide_work.saturating_sub(rungs[0].wide_work) as f64 / self.work.max(1) as f64;
        bytes + WIDE_COST * work + RUNG_COST * step.rung as f64 / self.all.len() as f64
    }

    /// Each op's rung after `steps`.
    fn rungs_after(&self, steps: &[Step]) -> Vec<&Rung> {
        let mut rungs: Vec<_> = self.all.iter().map(|ladder| &ladder.rungs[0]).collect();
        for step in steps {
            rungs[step.ladder] = &self.all[step.ladder].rungs[step.rung];
        }
        rungs
    }

    pub fn precisions(&self, steps: &[Step]) -> Precisions {
        let mut precisions = self.start.clone();
        for (ladder, rung) in self.all.iter().zip(self.rungs_after(steps)) {
            precisions.set(ladder.place, rung.mode);
        }
        precisions
    }

    pub fn added_bytes(&self, steps: &[Step]) -> u64 {
        let bytes = |steps| {
            self.rungs_after(steps)
                .iter()
                .map(|rung| rung.bytes)
                .sum::<u64>()
        };
        bytes(steps).saturating_sub(bytes(&[]))
    }

    /// The sum of all ops' losses after none of `steps`, after one, and so on.
    pub fn remaining_losses(&self, steps: &[Step]) -> Vec<f64> {
        let mut losses: Vec<_> = self.all.iter().map(|ladder| ladder.rungs[0].loss).collect();
        let mut total: f64 = losses.iter().sum();
        let mut totals = vec![total];
        for step in steps {
            let loss = self.all[step.ladder].rungs[step.rung].loss;
            total += loss - std::mem::replace(&mut losses[step.ladder], loss);
            totals.push(total.max(0.0));
        }
        totals
    }
}

impl Ladder {
    /// `None` for an op that is not quantized, or has no finer form.
    fn of(site: OpSite, levels: &[Level], workshop: &Workshop) -> Option<Ladder> {
        let settings = workshop.cx.settings;
        let work = work(site, workshop.notes);
        let rung = |mode: OpMode, plan: Option<&OpPlan>| {
            let kind = kind_of(site, plan);
            Rung {
                mode,
                kind,
                loss: 0.0,
                bytes: constant_bytes(site, plan),
                wide_work: if is_wide(kind.0, settings) { work } else { 0 },
            }
        };

        let (first, higher) = levels.split_first()?;
        let mut rungs = vec![rung(Some(first.mode), Some(first.plan_of(site)?))];
        for level in higher {
            if let Some(plan) = level.plan_of(site)
                && rungs
                    .iter()
                    .all(|own| own.kind != kind_of(site, Some(plan)))
                && (!settings.integer_only || matches!(plan.precision, Precision::Integer(_)))
            {
                rungs.push(rung(Some(level.mode), Some(plan)));
            }
        }
        if !settings.integer_only {
            rungs.push(rung(None, None));
        }
        (rungs.len() > 1).then_some(Ladder {
            place: site.place(),
            rungs,
        })
    }
}

/// The model with every open op in one mode.
struct Level<'a> {
    mode: Quantize,
    draft: &'a Draft,
    chooser: Chooser<'a>,
    plan: Plan,
}

impl<'a> Level<'a> {
    fn new(
        mode: Quantize,
        draft: &'a Draft,
        settings: &'a Settings,
        cx: &'a Context,
    ) -> Result<Self> {
        let chooser = Chooser::new(draft, settings, cx.platform)?;
        Ok(Level {
            mode,
            draft,
            plan: chooser.plan()?,
            chooser,
        })
    }

    /// `None` unless all that stands for the op is quantized, and could be left in float.
    fn plan_of(&self, original: OpSite) -> Option<&OpPlan> {
        let ops = self.draft.ops_for(original.place()).into_iter();
        let plans: Vec<_> = ops
            .map(|place| self.plan.op(place))
            .collect::<Option<_>>()?;
        let plan = *plans.last()?;
        (!matches!(plan.form, Form::TrainedRange | Form::Absorbed)).then_some(plan)
    }

    /// With only these ops of the original quantized.
    fn loss_of(&self, originals: impl Iterator<Item = Place>, meter: &Meter) -> Result<f64> {
        let ops: Places = originals
            .flat_map(|place| self.draft.ops_for(place))
            .collect();
        let float = &self.draft.module;
        meter.trial_loss(&apply(float, &self.chooser.plan_only(&ops)?)?, float)
    }
}

fn kind_of(site: OpSite, plan: Option<&OpPlan>) -> Kind {
    let Some(plan) = plan else {
        return (Precision::Float, None);
    };
    let mut positions = Roles::of(site.op).weights.clone();
    let weights = positions.find_map(|position| {
        float_constant(site.graph, *site.op.inputs.get(position)?)?;
        plan.stored_as(position)
    });
    (plan.precision, weights.map(|storage| storage.dtype))
}

fn is_wide(precision: Precision, settings: &Settings) -> bool {
    match (settings.activations(), precision) {
        _ if settings.mode == Some(Quantize::Float16) => false,
        (Some(usual), Precision::Integer(own)) => own.size() > usual.size(),
        (None, Precision::Hybrid(_)) => false,
        _ => true,
    }
}

fn constant_bytes(site: OpSite, plan: Option<&OpPlan>) -> u64 {
    let of_operand = |(position, &value)| {
        let len = float_constant(site.graph, value)?.len();
        let storage = plan.and_then(|plan| plan.stored_as(position));
        Some(storage.map_or(len * size_of::<f32>(), |storage| stored_bytes(len, storage)))
    };
    let operands = site.op.inputs.iter().enumerate();
    operands.filter_map(of_operand).sum::<usize>() as u64
}

fn stored_bytes(len: usize, storage: &Storage) -> usize {
    let data = if storage.dtype.is_packed() {
        len.div_ceil(2)
    } else {
        len * storage.dtype.size()
    };
    let scales = storage
        .quantization
        .as_ref()
        .map_or(0, |own| own.scales.len());
    data + scales
        * if storage.is_in_blocks() {
            BLOCK_SCALE_BYTES
        } else {
            SCALE_BYTES
        }
}

/// The multiply-adds of a layer or a matrix product.
fn work(
    OpSite {
        index, graph, op, ..
    }: OpSite,
    notes: &Notes,
) -> u64 {
    let roles = Roles::of(op);
    let terms = match (roles.axes, roles.weights_of(op)) {
        (Some(axes), Some(weights)) => graph
            .ty(weights)
            .shape()
            .map(|shape| shape.iter().product::<usize>() / shape[axes.channel].max(1)),
        _ if op.code == Code::BatchMatmul => sums::terms(graph, op).map(|terms| terms as usize),
        _ => None,
    };
    terms.map_or(0, |terms| {
        (terms * notes.size(index, graph, op.output())) as u64
    })
}

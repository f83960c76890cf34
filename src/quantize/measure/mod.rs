//! Runs a quantized module beside the float one, and compares their results.
//!
//! The samples that nothing is fitted to run first. A small model runs all the others too, so that no odd one escapes. A
//! fitted sample flatters the weights. So where they cause most of the error, each output gets the worse of its two figures.

mod layers;
mod probes;
mod sums;

pub use layers::Layer;

use super::apply::Quantized;
use super::observe::{
    Held, Player, Sample, Samples, Sequence, TestSamples, play_apart, samples_together,
};
use super::workshop::Product;
use super::{Context, Effort, Quantize};
use crate::eval::{Evaluator, Figure, Runtime, Standard};
use crate::ir::Module;
use anyhow::Result;
use probes::{Probe, Probed, Readings};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use sums::Sums;

/// For each signature: the work that its measured samples may take, and how many there are at least.
const MEASURED_WORK: usize = 5_000_000_000;
const LEAST_MEASURED: usize = 16;
/// A floor on agreement needs this many times as many, since it counts whole samples.
const FOR_AGREEMENT: usize = 8;
/// The same for those on which a tuned model is compared with the plain one.
const COMPARED_WORK: usize = 1_000_000_000;
const LEAST_COMPARED: usize = 8;
/// The same for one trial of the search. An output of few elements needs twice the samples.
const TRIAL_WORK: usize = 600_000_000;
const LEAST_IN_TRIAL: usize = 2;
const MOST_IN_TRIAL: usize = 64;
const FEW_ELEMENTS: usize = 256;
/// The float module's results are kept up to this size.
const MOST_KEPT_BYTES: usize = 256 << 20;

/// How a calibrated model compares with the float one.
pub struct Accuracy {
    pub outputs: Vec<(String, Figure)>,
    /// Every op's result, on the first sample.
    pub layers: Vec<Layer>,
    /// The ops that the search has given more bits than the mode has, with the name of their precision.
    pub raised: Vec<(String, &'static str)>,
    /// How many samples were calibrated on.
    pub samples: usize,
    /// How many of them the outputs were measured on.
    pub measured_samples: usize,
}

/// Each probe's name and figure.
#[derive(Clone, Default)]
pub struct Figures(pub Vec<(String, Figure)>);

impl Figures {
    /// The output that is farthest from `standard`.
    pub fn worst(&self, standard: Standard) -> Option<&(String, Figure)> {
        let by_excess = |a: &Figure, b: &Figure| a.excess(standard).total_cmp(&b.excess(standard));
        self.0.iter().max_by(|a, b| by_excess(&a.1, &b.1))
    }

    pub fn excess(&self, standard: Standard) -> f64 {
        let worst = self.worst(standard);
        worst.map_or(0.0, |(_, figure)| figure.excess(standard))
    }

    pub fn meet(&self, standard: Standard) -> bool {
        self.excess(standard) <= 1.0
    }

    pub fn loss(&self) -> f64 {
        /// Unrelated outputs have an infinite one, which no arithmetic can use.
        const MOST: f64 = 1e6;
        let losses = self.0.iter().map(|(_, figure)| figure.loss().min(MOST));
        losses.sum()
    }

    fn lower_to(&mut self, others: &Figures) {
        for (name, figure) in &mut self.0 {
            if let Some((_, other)) = others.0.iter().find(|(own, _)| own == name) {
                figure.lower_to_that_of(other);
            }
        }
    }
}

pub struct Measured {
    pub outputs: Figures,
    /// As [`Meter::checked_loss`] gives it.
    pub checked_loss: f64,
}

/// An entry, and a position among its held samples.
type Pick = (usize, usize);

pub struct Meter<'a> {
    cx: &'a Context<'a>,
    pub samples: &'a TestSamples<'a>,
    float: Probed,
    /// By entry.
    probes: Vec<Vec<Probe>>,
    references: RefCell<FxHashMap<Pick, Readings>>,
}

impl<'a> Meter<'a> {
    pub fn new(float: &Module, samples: &'a TestSamples<'a>, cx: &'a Context<'a>) -> Self {
        let entries = float.entries.iter();
        Meter {
            cx,
            samples,
            float: Probed::of_float(float),
            probes: entries.map(|entry| probes::probes(float, entry)).collect(),
            references: RefCell::default(),
        }
    }

    /// `is_fitted` says whether some of the samples have shaped the product.
    pub fn measure(&self, product: &Product, is_fitted: bool) -> Result<Measured> {
        let subject = self.subject(&product.quantized, &product.draft.module);
        if let Some(sequence) = &self.samples.sequence {
            let outputs = self.run_whole(&subject, sequence)?;
            return Ok(Measured {
                checked_loss: outputs.loss(),
                outputs,
            });
        }

        let checked_count = |held: &Held| held.checked().len().min(self.measured_count(held));
        let stages = [
            self.picks(|held| 0..compared_count(held)),
            self.picks(|held| compared_count(held)..checked_count(held)),
            self.picks(|held| checked_count(held)..self.measured_count(held)),
        ];
        let [compared, checked, mut outputs] = self.run_apart(&subject, stages)?;
        let settings = self.cx.settings;
        if is_fitted && (settings.has_four_bits() || settings.mode == Some(Quantize::Int16x8)) {
            outputs.lower_to(&checked);
        }
        Ok(Measured {
            outputs,
            checked_loss: compared.loss(),
        })
    }

    /// On some samples that nothing is fitted to.
    pub fn checked_loss(&self, product: &Product) -> Result<f64> {
        let subject = self.subject(&product.quantized, &product.draft.module);
        if let Some(sequence) = &self.samples.sequence {
            return Ok(self.run_whole(&subject, sequence)?.loss());
        }
        let [figures] = self.run_apart(&subject, [self.picks(|held| 0..compared_count(held))])?;
        Ok(figures.loss())
    }

    /// On the few samples of a trial. `float` is the module that `quantized` was made from.
    pub fn trial_loss(&self, quantized: &Quantized, float: &Module) -> Result<f64> {
        let subject = self.subject(quantized, float);
        let [figures] = match &self.samples.sequence {
            Some(sequence) => {
                let opening = sequence.opening.iter().cloned().map(Ok);
                [self.run_in_order(&subject, sequence, opening)?]
            }
            None => self.run_apart(&subject, [self.trial_picks()])?,
        };
        Ok(figures.loss())
    }

    /// The work of one trial's runs.
    pub fn trial_work(&self) -> usize {
        let work = |entry: usize| self.samples.held[entry].work;
        match &self.samples.sequence {
            Some(sequence) => sequence.opening.iter().map(|own| 2 * work(own.entry)).sum(),
            None => self.trial_picks().iter().map(|pick| work(pick.0)).sum(),
        }
    }

    pub fn accuracy(
        &self,
        product: &Product,
        outputs: Figures,
        raised: Vec<(String, &'static str)>,
    ) -> Result<Accuracy> {
        let held = &self.samples.held;
        let first = held.iter().find_map(|own| own.samples.first());

        let layers = first.map(|first| layers::compare(product, first, self.cx));
        Ok(Accuracy {
            outputs: outputs.0,
            layers: layers.transpose()?.unwrap_or_default(),
            raised,
            samples: self.samples.count,
            measured_samples: match self.samples.sequence {
                Some(_) => self.samples.count,
                None => held.iter().map(|own| self.measured_count(own)).sum(),
            },
        })
    }

    fn runtime(&self) -> Runtime {
        Runtime::of(self.cx.platform)
    }

    fn subject(&self, quantized: &Quantized, float: &Module) -> Probed {
        let mut probed = Probed::of_quantized(quantized, float);
        self.cx.sequel.restrict(&mut probed.module);
        probed
    }

    fn measured_count(&self, held: &Held) -> usize {
        let settings = self.cx.settings;
        let factor = match settings.min_agreement {
            Some(floor) if floor > 0.0 => FOR_AGREEMENT,
            _ => 1,
        };
        let least = settings.effort.scaled(factor * LEAST_MEASURED);
        let effort = match settings.effort {
            Effort::Fast => Effort::Default,
            effort => effort,
        };
        held.count_within(effort.scaled(factor * MEASURED_WORK), least)
    }

    fn picks(&self, positions: impl Fn(&Held) -> std::ops::Range<usize>) -> Vec<Pick> {
        let entries = self.samples.held.iter().enumerate();
        let of_entry = |(entry, held)| positions(held).map(move |position| (entry, position));
        entries.flat_map(of_entry).collect()
    }

    fn trial_picks(&self) -> Vec<Pick> {
        let module = &self.float.module;
        let is_large = |entry: &crate::ir::Entry| {
            let graph = &module.graphs[entry.graph];
            let mut counts = graph
                .outputs()
                .iter()
                .map(|&output| graph.ty(output).count());
            counts.any(|count| count.is_some_and(|count| count > FEW_ELEMENTS))
        };
        let least = LEAST_IN_TRIAL
            * if module.entries.iter().all(is_large) {
                1
            } else {
                2
            };
        self.picks(|held| 0..held.count_within(TRIAL_WORK, least).min(MOST_IN_TRIAL))
    }

    /// The figures of all samples up to the end of each stage.
    fn run_apart<const N: usize>(
        &self,
        subject: &Probed,
        stages: [Vec<Pick>; N],
    ) -> Result<[Figures; N]> {
        let float = Evaluator::new(&self.float.module);
        let evaluator = Evaluator::following(&subject.module, self.runtime());
        let mut sums = Sums::new(&self.probes);
        let mut figures = std::array::from_fn(|_| Figures::default());
        for (stage, figures) in stages.iter().zip(&mut figures) {
            for group in stage.chunks(samples_together()) {
                let wanted = self.references(&float, group)?;
                let found = self.read(subject, &evaluator, group)?;
                for ((&pick, wanted), found) in group.iter().zip(&wanted).zip(&found) {
                    sums.add(self.sample(pick), wanted, found);
                }
            }
            *figures = sums.figures();
        }
        Ok(figures)
    }

    fn sample(&self, (entry, position): Pick) -> &Sample {
        &self.samples.held[entry].samples[position]
    }

    fn read(
        &self,
        probed: &Probed,
        evaluator: &Evaluator,
        picks: &[Pick],
    ) -> Result<Vec<Readings>> {
        let samples: Vec<_> = picks.iter().map(|&pick| self.sample(pick)).collect();
        let results = play_apart(evaluator, &samples, &mut vec![(); picks.len()])?;
        let readings = |(pick, results): (&Pick, &Vec<_>)| probed.readings(pick.0, results);
        Ok(picks.iter().zip(&results).map(readings).collect())
    }

    fn references(&self, float: &Evaluator, picks: &[Pick]) -> Result<Vec<Readings>> {
        let mut kept = self.references.borrow_mut();
        let known: Option<_> = picks.iter().map(|pick| kept.get(pick).cloned()).collect();
        if let Some(known) = known {
            return Ok(known);
        }

        let readings = self.read(&self.float, float, picks)?;
        let tensors = readings[0].iter().flatten();
        let bytes_each: usize = tensors.map(|tensor| tensor.byte_len()).sum();
        if (kept.len() + picks.len()) * bytes_each <= MOST_KEPT_BYTES {
            kept.extend(picks.iter().copied().zip(readings.clone()));
        }
        Ok(readings)
    }

    /// Errors build up in a model's state, so every sample is read again.
    fn run_whole(&self, subject: &Probed, sequence: &Sequence) -> Result<Figures> {
        let dealer = Evaluator::new(&self.float.module);
        let samples = Samples::new(&dealer, sequence.source.read(), &sequence.feedback);
        self.run_in_order(subject, sequence, samples)
    }

    fn run_in_order(
        &self,
        subject: &Probed,
        sequence: &Sequence,
        samples: impl Iterator<Item = Result<Sample>>,
    ) -> Result<Figures> {
        let float = Evaluator::new(&self.float.module);
        let evaluator = Evaluator::following(&subject.module, self.runtime());
        let mut float_player = Player::new(&float, &sequence.feedback);
        let mut player = Player::new(&evaluator, &sequence.feedback);

        let mut sums = Sums::new(&self.probes);
        for sample in samples {
            let sample = sample?;
            if !sample.is_part {
                let wanted = self
                    .float
                    .readings(sample.entry, &float_player.run(&sample, &mut ())?);
                let found = subject.readings(sample.entry, &player.run(&sample, &mut ())?);
                sums.add(&sample, &wanted, &found);
            }
        }
        Ok(sums.figures())
    }
}

fn compared_count(held: &Held) -> usize {
    let count = held.count_within(COMPARED_WORK, LEAST_COMPARED);
    count.min(held.checked().len())
}

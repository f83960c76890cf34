//! Adds up how the probes agree, sample by sample.

use super::Figures;
use super::probes::{Probe, Readings};
use crate::eval::{OutputKind, OutputPair, Outputs};
use crate::quantize::observe::Sample;

/// Both fields are by entry.
pub struct Sums<'a> {
    probes: &'a [Vec<Probe>],
    outputs: Vec<Outputs>,
}

impl<'a> Sums<'a> {
    pub fn new(probes: &'a [Vec<Probe>]) -> Self {
        let of_entry =
            |probes: &Vec<Probe>| Outputs::new(probes.iter().map(|probe| probe.kind).collect());
        Sums {
            probes,
            outputs: probes.iter().map(of_entry).collect(),
        }
    }

    pub fn add(&mut self, sample: &Sample, wanted: &Readings, found: &Readings) {
        let pair = |(position, probe): (usize, &Probe)| {
            let wanted = wanted[position].clone()?;
            let found = found.get(position)?.clone()?;
            // A size that depends on the data may differ, and then only detections have counterparts.
            let is_comparable =
                probe.kind == OutputKind::Detections || wanted.shape() == found.shape();
            is_comparable.then_some(OutputPair { wanted, found })
        };
        let pairs = self.probes[sample.entry].iter().enumerate().map(pair);
        self.outputs[sample.entry].add(pairs.collect(), sample.labels.as_ref());
    }

    pub fn figures(&self) -> Figures {
        let figures = self.outputs.iter().flat_map(Outputs::figures);
        let pairs = self.probes.iter().flatten().zip(figures);
        let named = pairs.filter_map(|(probe, figure)| Some((probe.name.clone(), figure?)));
        Figures(named.collect())
    }
}

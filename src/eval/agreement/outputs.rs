//! The one way in which outputs are compared, for the quantizer, `verify` and `diff`.
//!
//! An output's figure is the worst of three: the ratio over all of its elements, that of its small `columns`, and the share
//! of its `detections` that have no partner. One that reads as `classes` or as `embeddings` has their figures too.

use super::classes::ClassSums;
use super::columns::{Columns, Group};
use super::embeddings::CosineSums;
use super::{Figure, Misses, Noise, OutputKind, detections, holds_numbers};
use crate::error::first_few;
use crate::tensor::Tensor;

/// What two models gave for one output in one run.
#[derive(Clone)]
pub struct OutputPair {
    pub wanted: Tensor,
    pub found: Tensor,
}

/// How the outputs of one signature have agreed over all runs so far.
pub struct Outputs {
    /// `None` until a run has given both tensors.
    sums: Vec<Option<Sums>>,
    kinds: Vec<OutputKind>,
    /// The positions of the outputs that depend on a suppression.
    detections: Vec<usize>,
}

impl Outputs {
    pub fn new(kinds: Vec<OutputKind>) -> Outputs {
        let positions = 0..kinds.len();
        let is_detection = |&position: &usize| kinds[position] == OutputKind::Detections;
        Outputs {
            sums: positions.clone().map(|_| None).collect(),
            detections: positions.filter(is_detection).collect(),
            kinds,
        }
    }

    /// Adds one run. An output that is `None` is not compared. `labels` are the true classes, if they are known.
    pub fn add(&mut self, mut outputs: Vec<Option<OutputPair>>, labels: Option<&Tensor>) {
        for list in detections::lists(&outputs, &self.detections) {
            let matched = list.matched(&outputs);
            for (&position, pair) in list.members.iter().zip(&matched.pairs) {
                outputs[position] = None;
                let sums = self.sums[position].get_or_insert_default();
                sums.add(pair);
                sums.detections = Some(sums.detections.unwrap_or_default().plus(matched.misses));
            }
        }

        for (position, pair) in outputs.iter().enumerate() {
            let Some(pair) = pair else { continue };
            let sums = self.sums[position].get_or_insert_default();
            match miscounted(pair).filter(|_| self.detections.contains(&position)) {
                Some(misses) => sums.add_counts(pair, misses),
                None => sums.add(pair),
            }
            if self.kinds[position] != OutputKind::Detections {
                sums.add_for_task(pair, self.kinds[position], labels);
            }
        }
    }

    /// For each output; `None` for one that no run has given.
    pub fn figures(&self) -> impl Iterator<Item = Option<Figure>> {
        self.sums.iter().map(|sums| sums.as_ref().map(Sums::figure))
    }
}

/// By how many detections two counts differ. `None` unless the tensors hold a count for each image.
fn miscounted(OutputPair { wanted, found }: &OutputPair) -> Option<Misses> {
    let are_numbers = holds_numbers(wanted) && holds_numbers(found);
    if !are_numbers || wanted.rank() > 1 || wanted.shape() != found.shape() {
        return None;
    }
    let mut misses = Misses::default();
    for (&wanted, &found) in wanted.values::<f64>().iter().zip(&*found.values::<f64>()) {
        if wanted < 0.0 || wanted.fract() != 0.0 || !found.is_finite() {
            return None;
        }
        misses.missed += (wanted - found).abs();
        misses.total += wanted + found.abs();
    }
    Some(misses)
}

#[derive(Default)]
struct Sums {
    noise: Noise,
    /// Along the last axis.
    columns: Columns,
    /// Along the second axis, where a detector with its channels first has its quantities.
    channels: Columns,
    /// For a list of detections, or their count.
    detections: Option<Misses>,
    classes: ClassSums,
    cosines: CosineSums,
    has_nan: bool,
    has_number: bool,
}

impl Sums {
    fn add(&mut self, OutputPair { wanted, found }: &OutputPair) {
        self.noise = self.noise.plus(Noise::between(wanted, found));
        if !wanted.dtype().is_float() || wanted.is_empty() {
            return;
        }
        let values = wanted.values::<f32>();
        self.has_nan = self.has_nan || values.iter().any(|value| value.is_nan());
        self.has_number = self.has_number || values.iter().any(|value| !value.is_nan());
        if wanted.shape() != found.shape() || !holds_numbers(found) {
            return;
        }

        let found = found.values::<f32>();
        if let Some(&extent) = wanted.shape().last() {
            self.columns.add(&values, &found, extent, 1);
        }
        if let &[_, channels, rows] = wanted.shape()
            && channels < rows
        {
            self.channels.add(&values, &found, channels, rows);
        }
    }

    fn add_for_task(&mut self, pair: &OutputPair, kind: OutputKind, labels: Option<&Tensor>) {
        let OutputPair { wanted, found } = pair;
        let are_real = wanted.dtype().is_float() && holds_numbers(found);
        if are_real && !wanted.is_empty() && wanted.shape() == found.shape() {
            self.classes.add([wanted, found], kind, labels);
            self.cosines.add([wanted, found]);
        }
    }

    fn add_counts(&mut self, pair: &OutputPair, misses: Misses) {
        let error = Noise::between(&pair.wanted, &pair.found).max_error;
        self.noise.max_error = self.noise.max_error.max(error);
        self.detections = Some(self.detections.unwrap_or_default().plus(misses));
    }

    fn figure(&self) -> Figure {
        let mut figure = Figure::from(self.noise);
        if self.has_nan && !self.has_number {
            figure.snr_db = f64::NEG_INFINITY;
            figure.detail = Some("every result of the reference is NaN".into());
            figure.is_all_nan = true;
            return figure;
        }

        figure.classes = self.classes.figures();
        figure.cosine = self.cosines.cosine().filter(|_| figure.classes.is_none());
        for (noun, columns) in [("column", &self.columns), ("channel", &self.channels)] {
            for group in columns.hidden_groups() {
                figure.lower_to(group.snr_db, group_name(noun, group));
            }
        }
        if let Some(misses) = self.detections {
            let percent = 100.0 * misses.missed / misses.total.max(1.0);
            figure.lower_to(
                misses.snr_db(),
                format!("{percent:.1}% of the detections have no match"),
            );
            if misses.total == 0.0 {
                figure.detail = Some("nothing was detected".into());
            }
        }
        figure
    }
}

impl Figure {
    fn lower_to(&mut self, snr_db: f64, detail: String) {
        if snr_db < self.snr_db {
            self.snr_db = snr_db;
            self.detail = Some(detail);
        }
    }
}

/// Such as "column 4".
fn group_name(noun: &str, Group { mut positions, .. }: Group) -> String {
    positions.sort_unstable();
    let numbers: Vec<_> = positions.iter().map(usize::to_string).collect();
    let ending = if numbers.len() == 1 { "" } else { "s" };
    format!("{noun}{ending} {}", first_few(&numbers))
}

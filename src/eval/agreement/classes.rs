//! Compares two outputs as distributions over classes, which run along the last axis.
//!
//! A ratio in decibels says little about a classifier: most of its logits' energy may be an offset that changes no
//! decision. So each row counts by whether the top classes agree, and by the Kullback-Leibler divergence.

use super::{Noise, OutputKind};
use crate::tensor::Tensor;
use rayon::prelude::*;

/// An int8 softmax cannot tell less than this from zero.
const LEAST_PROBABILITY: f32 = 1.0 / 512.0;
/// Rounded probabilities add up to 1 only roughly.
const PROBABILITY_SUMS: std::ops::Range<f32> = 0.6..1.1;
/// Larger values are pixels or coordinates, unless there are as many of them as in a vocabulary.
const MOST_LOGIT: f32 = 60.0;
const LEAST_VOCABULARY: usize = 1000;
/// Wider rows from a layer are an embedding, unless they clearly pick classes.
const MOST_UNCLEAR_CLASSES: usize = 31;
/// A clear classifier's top class is at least this likely, on average, and differs from row to row.
const LEAST_CONFIDENCE: f64 = 0.25;
const LEAST_CLEAR_ROWS: usize = 8;

/// How a classifier agrees with its reference.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Classes {
    pub count: usize,
    /// The share of the rows with the same top class.
    pub agreement: f64,
    /// The mean divergence of a row, in nats.
    pub divergence: f64,
    /// For the reference and for the model: the share of the labels that are its top class.
    pub accuracy: Option<[f64; 2]>,
    /// Whether the reference picks several classes with confidence, so that these figures judge the output.
    pub is_clear: bool,
    /// The signal-to-noise ratio of the logits, once each row has lost its mean.
    pub centered_db: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Probabilities,
    Logits,
    /// The probability of the second of two classes.
    Binary,
}

/// The sums over all rows so far.
#[derive(Default)]
pub struct ClassSums {
    form: Option<Form>,
    /// Whether some run was not of that form.
    is_unfit: bool,
    is_image: bool,
    /// How often each class was the reference's top one.
    tops: Vec<usize>,
    rows: usize,
    agreeing: usize,
    divergence: f64,
    confidence: f64,
    centered: Noise,
    labelled: usize,
    /// Whether some label is no class of this output, so that they are meant for another or count from 1.
    has_foreign_label: bool,

    right: [usize; 2],
}

struct Row {
    /// The reference's, then the model's.
    tops: [usize; 2],
    divergence: f64,
    confidence: f64,
    centered: Noise,
}

impl ClassSums {
    /// The tensors have one shape. `labels` may hold a class, or a one-hot row, for each of their rows.
    pub fn add(&mut self, pair: [&Tensor; 2], kind: OutputKind, labels: Option<&Tensor>) {
        if self.is_unfit {
            return;
        }
        let [wanted, found] = pair.map(Tensor::values::<f32>);
        let width = pair[0].shape().last().copied().unwrap_or(1);
        let labels = labels.and_then(|labels| label_classes(labels, wanted.len() / width, width));
        let form = form_of(&wanted, width, kind, labels.is_some());
        let count = width.max(2);
        let has_changed = self.form.is_some() && (self.form != form || self.tops.len() != count);
        let Some(form) = form.filter(|_| !has_changed) else {
            self.is_unfit = true;
            return;
        };
        self.form = Some(form);
        self.is_image = pair[0].rank() > 3;
        self.tops.resize(count, 0);

        let pairs = wanted.par_chunks(width).zip(found.par_chunks(width));
        let rows: Vec<_> = pairs.map(|(own, other)| form.compare(own, other)).collect();
        for (position, row) in rows.iter().enumerate() {
            self.add_row(row, labels.as_ref().and_then(|labels| labels[position]));
        }
    }

    fn add_row(&mut self, row: &Row, label: Option<usize>) {
        self.rows += 1;
        self.tops[row.tops[0]] += 1;
        self.agreeing += usize::from(row.tops[0] == row.tops[1]);
        self.divergence += row.divergence;
        self.confidence += row.confidence;
        self.centered = self.centered.plus(row.centered);
        if let Some(label) = label {
            self.labelled += 1;
            self.has_foreign_label |= label >= self.tops.len();
            for (right, top) in self.right.iter_mut().zip(row.tops) {
                *right += usize::from(top == label);
            }
        }
    }

    /// `None` if the output does not read as classes.
    pub fn figures(&self) -> Option<Classes> {
        let form = self.form.filter(|_| !self.is_unfit)?;
        let is_clear = self.is_clear();
        let is_plausible = self.tops.len() <= MOST_UNCLEAR_CLASSES && !self.is_image;
        let is_labelled = self.labelled > 0 && !self.has_foreign_label;
        if form == Form::Logits && !is_clear && !is_plausible && !is_labelled {
            return None;
        }

        let share_of_labels = |right: usize| right as f64 / self.labelled as f64;
        Some(Classes {
            count: self.tops.len(),
            agreement: self.agreeing as f64 / self.rows as f64,
            divergence: self.divergence / self.rows as f64,
            accuracy: is_labelled.then(|| self.right.map(share_of_labels)),
            is_clear,
            centered_db: self.centered.snr_db(),
        })
    }

    fn is_clear(&self) -> bool {
        let by_chance = 1.0 / self.tops.len() as f64;
        let confidence = self.confidence / self.rows as f64;
        let most_often = self.tops.iter().copied().max().unwrap_or(0);
        self.rows >= LEAST_CLEAR_ROWS
            && confidence >= by_chance + LEAST_CONFIDENCE
            && 8 * most_often <= 7 * self.rows
    }
}

fn form_of(wanted: &[f32], width: usize, kind: OutputKind, has_labels: bool) -> Option<Form> {
    if width == 1 {
        return (kind == OutputKind::Sigmoid).then_some(Form::Binary);
    }
    let are_probabilities = |row: &[f32]| {
        row.iter().all(|value| (0.0..=1.0).contains(value))
            && PROBABILITY_SUMS.contains(&row.iter().sum())
    };
    if kind != OutputKind::Linear && wanted.chunks(width).all(are_probabilities) {
        return Some(Form::Probabilities);
    }
    let most = if width >= LEAST_VOCABULARY || has_labels {
        f32::MAX
    } else {
        MOST_LOGIT
    };
    let may_be_logits = kind == OutputKind::Linear || has_labels;
    (may_be_logits && wanted.iter().all(|value| value.abs() <= most)).then_some(Form::Logits)
}

/// `None` unless there is a label for each row. A negative one, such as that of padding, leaves its row out.
fn label_classes(labels: &Tensor, rows: usize, width: usize) -> Option<Vec<Option<usize>>> {
    if !super::holds_numbers(labels) {
        return None;
    }
    let values = labels.values::<f32>();
    if values.len() == rows {
        let class = |&label: &f32| (label >= 0.0).then_some(label as usize);
        let are_classes = values.iter().all(|label| label.fract() == 0.0);
        return are_classes.then(|| values.iter().map(class).collect());
    }
    let one_hot = values.chunks(width).map(|row| Some(top_class(row)));
    (values.len() == rows * width).then(|| one_hot.collect())
}

impl Form {
    fn compare(self, wanted: &[f32], found: &[f32]) -> Row {
        let [wanted, found] = [wanted, found].map(|row| self.logits(row));
        let tops = [top_class(&wanted), top_class(&found)];
        let [own_peak, other_peak] = [wanted[tops[0]], found[tops[1]]];

        let mut own_total = 0.0;
        let mut other_total = 0.0;
        let mut weighted_gap = 0.0;
        for (own, other) in wanted.iter().zip(&found) {
            let own = own - own_peak;
            let other = other - other_peak;
            let weight = f64::from(libm::expf(own));
            own_total += weight;
            other_total += f64::from(libm::expf(other));
            weighted_gap += weight * f64::from(own - other);
        }

        let divergence = weighted_gap / own_total + libm::log(other_total / own_total);
        Row {
            tops,
            divergence: if divergence.is_nan() {
                f64::INFINITY
            } else {
                divergence.max(0.0)
            },
            confidence: own_total.recip(),
            centered: Noise::between_finite(&centered(wanted), &centered(found))
                .unwrap_or(Noise::APART),
        }
    }

    fn logits(self, row: &[f32]) -> Vec<f32> {
        let logarithm = |probability: f32| libm::logf(probability.max(LEAST_PROBABILITY));
        match self {
            Form::Logits => row.into(),
            Form::Probabilities => row.iter().copied().map(logarithm).collect(),
            Form::Binary => vec![logarithm(1.0 - row[0]), logarithm(row[0])],
        }
    }
}

fn centered(mut row: Vec<f32>) -> Vec<f32> {
    let mean = row.iter().sum::<f32>() / row.len() as f32;
    row.iter_mut().for_each(|value| *value -= mean);
    row
}

/// The first of the largest, as an app would take it.
fn top_class(row: &[f32]) -> usize {
    let mut top = 0;
    for (class, &value) in row.iter().enumerate() {
        if value > row[top] {
            top = class;
        }
    }
    top
}

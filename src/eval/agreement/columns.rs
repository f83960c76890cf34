//! Measures the small columns of an output apart from its large ones, which would hide their loss.
//!
//! A detector's rows may hold boxes in pixels beside scores below 1. One ratio for all of it says nothing about the
//! scores. Yet a ratio for each column would condemn every classifier, since some class is always unlikely. So the columns
//! are sorted by size and parted only at a wide gap, which marks another kind of quantity. Each group then gets a ratio.
//!
//! A column of whole numbers beside larger real ones holds labels, such as classes. It is measured against a step of 1.

use super::{Misses, Noise};

/// A longer axis is a vocabulary or a signal, not a record of several quantities.
const MOST_COLUMNS: usize = 1024;
/// With fewer values than this, a column may be small, or whole, by chance.
const LEAST_VALUES: usize = 8;
/// A group of its own is this many times smaller than the largest column.
const LEAST_CONTRAST: f64 = 16.0;
/// It is also this many times smaller than the next larger column.
const LEAST_GAP: f64 = 4.0;
/// Below this share of the largest column lies what float32 rounding leaves of a zero.
const RESIDUE: f64 = 1e-5;

/// The sums for each position along one axis.
#[derive(Default)]
pub struct Columns {
    columns: Vec<Column>,
    /// Whether the axis is too long, or has changed its length.
    is_unfit: bool,
}

/// Some columns that are measured together.
pub struct Group {
    pub snr_db: f64,
    pub positions: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Column {
    position: usize,
    noise: Noise,
    /// Its errors, if it holds labels.
    misses: Misses,
    /// The remaining fields describe the finite values that are wanted.
    low: f64,
    high: f64,
    nonzero: usize,
    is_whole: bool,
}

impl Column {
    fn new(position: usize) -> Column {
        Column {
            position,
            noise: Noise::default(),
            misses: Misses::default(),
            low: f64::INFINITY,
            high: f64::NEG_INFINITY,
            nonzero: 0,
            is_whole: true,
        }
    }

    fn add(&mut self, wanted: f64, found: f64) {
        self.noise = self.noise.plus(Noise::of_element(wanted, found));
        if !wanted.is_finite() {
            return;
        }
        self.misses.missed += (wanted - found).abs().min(1.0);
        self.misses.total += 1.0;
        self.low = self.low.min(wanted);
        self.high = self.high.max(wanted);
        self.nonzero += usize::from(wanted != 0.0);
        self.is_whole &= wanted.fract() == 0.0;
    }

    fn size(&self) -> f64 {
        self.high.max(-self.low).max(0.0)
    }

    fn spread(&self) -> f64 {
        self.high - self.low
    }
}

impl Columns {
    /// The axis has `extent` positions, which lie `stride` elements apart.
    pub fn add(&mut self, wanted: &[f32], found: &[f32], extent: usize, stride: usize) {
        let has_changed = !self.columns.is_empty() && self.columns.len() != extent;
        self.is_unfit |= has_changed || !(2..=MOST_COLUMNS).contains(&extent);
        if self.is_unfit {
            self.columns.clear();
            return;
        }
        if self.columns.is_empty() {
            self.columns.extend((0..extent).map(Column::new));
        }
        for (index, (&wanted, &found)) in wanted.iter().zip(found).enumerate() {
            self.columns[index / stride % extent].add(wanted.into(), found.into());
        }
    }

    /// The groups that the largest columns could hide.
    pub fn hidden_groups(&self) -> Vec<Group> {
        if self.are_probabilities() {
            return Vec::new();
        }
        let mut columns = self.columns.clone();
        columns.retain(|column| column.nonzero >= LEAST_VALUES);
        columns.sort_by(|a, b| b.size().total_cmp(&a.size()));
        let Some(&largest) = columns.first() else {
            return Vec::new();
        };

        let mut groups = label_groups(&columns);
        // A unit that seldom fires is small without being of another kind.
        columns.retain(|column| 2 * column.nonzero >= largest.nonzero);
        columns.retain(|column| column.size() > RESIDUE * largest.size());
        groups.extend(small_groups(&columns));
        groups
    }

    /// Probabilities and their logarithms are all of one kind, however unlikely a class is.
    fn are_probabilities(&self) -> bool {
        let all_within = |low: f64, high: f64| {
            let is_within = |column: &Column| column.low >= low && column.high <= high;
            self.columns.iter().all(is_within)
        };
        all_within(0.0, 1.0) || all_within(f64::NEG_INFINITY, 0.0)
    }
}

/// `columns` has the largest first.
fn label_groups(columns: &[Column]) -> Vec<Group> {
    let after_real = columns.iter().skip_while(|column| column.is_whole);
    let labels = after_real.filter(|column| column.is_whole && column.spread() > 0.0);
    let group = |column: &Column| Group {
        snr_db: column.misses.snr_db(),
        positions: vec![column.position],
    };
    labels.map(group).collect()
}

/// `columns` has the largest first.
fn small_groups(columns: &[Column]) -> Vec<Group> {
    let mut groups = Vec::new();
    let mut larger_count = 0;
    for group in columns.chunk_by(|a, b| a.size() < LEAST_GAP * b.size()) {
        let larger = &columns[..larger_count];
        larger_count += group.len();
        if is_another_kind(group, larger) {
            let noises = group.iter().map(|column| column.noise);
            groups.push(Group {
                snr_db: noises.fold(Noise::default(), Noise::plus).snr_db(),
                positions: group.iter().map(|column| column.position).collect(),
            });
        }
    }
    groups
}

fn is_another_kind(group: &[Column], larger: &[Column]) -> bool {
    let widest = |columns: &[Column]| columns.iter().map(Column::spread).fold(0.0, f64::max);
    let is_small = |largest: &Column| LEAST_CONTRAST * group[0].size() <= largest.size();
    // One of many logits may happen to stay near zero, but it then varies as much as the others.
    let is_chance = group.len() < larger.len() && LEAST_GAP * widest(group) >= widest(larger);
    // Labels have their own measure.
    let are_labels = |column: &Column| column.is_whole && column.spread() > 0.0;
    larger.first().is_some_and(is_small) && !is_chance && !group.iter().all(are_labels)
}

//! Pairs the detections of two runs by class and overlap. Their order means little: the smallest error swaps two whose
//! scores are close.
//!
//! The graph tells which outputs follow from a suppression, and their shapes tell how those form lists: one holds the
//! boxes, and those with the same leading axes hold a row for each box. No names are needed, so this works for any
//! converter's file. Within a row, whole numbers are taken for classes.

use super::{Misses, OutputPair, holds_numbers};
use crate::ir::{DETECTION, Module, Op};
use crate::schema::Code;
use crate::tensor::Tensor;
use rustc_hash::FxHashSet;
use std::cmp::Reverse;

const COORDINATES: usize = 4;
/// The usual intersection over union at which two boxes show the same object.
const LEAST_OVERLAP: f32 = 0.5;
/// Boxes without area are the same if their coordinates differ by less than this share.
const NEARNESS: f32 = 0.02;
/// A class that has been quantized lies this close to a whole number.
const CLASS_ERROR: f32 = 0.1;

/// For each output of the graph at `index`, whether it depends on a non-maximum suppression.
pub fn detection_outputs(module: &Module, index: usize) -> Vec<bool> {
    let graph = &module.graphs[index];
    let suppressing = suppressing_graphs(module);
    let mut reached = FxHashSet::default();
    for op in graph.ops() {
        if suppresses(op, &suppressing) || op.inputs.iter().any(|input| reached.contains(input)) {
            reached.extend(op.outputs.iter().copied());
        }
    }
    let outputs = graph.outputs().iter();
    outputs.map(|output| reached.contains(output)).collect()
}

/// The graphs that hold a suppression, or call one that does.
fn suppressing_graphs(module: &Module) -> FxHashSet<usize> {
    let mut found = FxHashSet::default();
    loop {
        let known = found.len();
        for (index, graph) in module.graphs.iter().enumerate().rev() {
            if graph.ops().any(|op| suppresses(op, &found)) {
                found.insert(index);
            }
        }
        if found.len() == known {
            return found;
        }
    }
}

fn suppresses(op: &Op, suppressing_graphs: &FxHashSet<usize>) -> bool {
    match op.code {
        Code::NonMaxSuppressionV4 | Code::NonMaxSuppressionV5 => true,
        Code::Custom => op.name() == DETECTION,
        // The soft and the padded kind are loops of plain ops, which only their names give away.
        Code::While if is_named_suppression(op) => true,
        _ => op
            .callees()
            .any(|(_, callee)| suppressing_graphs.contains(&callee)),
    }
}

fn is_named_suppression(op: &Op) -> bool {
    let name = op.origin.to_string();
    name.contains("NonMaxSuppression") || name.contains("non_max_suppression")
}

/// Outputs that have a row for each detection.
pub struct List {
    /// The positions of its outputs. The first has the boxes, if any has.
    pub members: Vec<usize>,
    has_boxes: bool,
    /// How many leading axes count the rows: one, or two where the first counts images.
    depth: usize,
}

/// The rows of a list that correspond.
pub struct Matched {
    /// For each member, those rows of both runs.
    pub pairs: Vec<OutputPair>,
    /// Of the detections in both runs, those without a partner.
    pub misses: Misses,
}

/// Sorts the outputs at the `candidates` into lists. Any that fit none, such as counts, are left out.
pub fn lists(outputs: &[Option<OutputPair>], candidates: &[usize]) -> Vec<List> {
    let mut free: Vec<_> = candidates
        .iter()
        .filter_map(|&position| Some((position, outputs[position].as_ref()?)))
        .filter(|(_, pair)| holds_numbers(&pair.wanted) && holds_numbers(&pair.found))
        .collect();
    free.sort_by_key(|(_, pair)| {
        let shape = pair.wanted.shape();
        let is_just_boxes = shape.last() == Some(&COORDINATES);
        Reverse((may_hold_boxes(pair), shape.len(), is_just_boxes))
    });

    let mut lists = Vec::new();
    while let Some(&(position, leader)) = free.first() {
        free.remove(0);
        let has_boxes = may_hold_boxes(leader);
        let depth = leader.wanted.rank() - usize::from(has_boxes);
        // A model without boxes gives their indices. Beside boxes, lone integers are counts.
        let holds_indices = lists.is_empty() && leader.wanted.dtype().is_integer();
        if !(has_boxes || holds_indices) || !has_rows(leader, depth) {
            continue;
        }
        let followers = free.extract_if(.., |(_, pair)| follows(pair, leader, depth));
        let mut members = vec![position];
        members.extend(followers.map(|(position, _)| position));
        lists.push(List {
            members,
            has_boxes,
            depth,
        });
    }
    lists
}

fn may_hold_boxes(pair: &OutputPair) -> bool {
    let is_wide =
        matches!(pair.wanted.shape(), [_, width] | [_, _, width] if *width >= COORDINATES);
    is_wide && pair.wanted.dtype().is_float()
}

/// Whether the two tensors differ at most in their number of rows.
fn has_rows(pair: &OutputPair, depth: usize) -> bool {
    let wanted = pair.wanted.shape();
    let found = pair.found.shape();
    (1..=2).contains(&depth)
        && wanted.len() == found.len()
        && wanted.len() >= depth
        && wanted[..depth - 1] == found[..depth - 1]
        && wanted[depth..] == found[depth..]
}

fn follows(pair: &OutputPair, leader: &OutputPair, depth: usize) -> bool {
    let starts_like = |own: &Tensor, other: &Tensor| own.shape()[..depth] == other.shape()[..depth];
    has_rows(pair, depth)
        && starts_like(&pair.wanted, &leader.wanted)
        && starts_like(&pair.found, &leader.found)
}

impl List {
    pub fn matched(&self, outputs: &[Option<OutputPair>]) -> Matched {
        let members: Vec<_> = self.members.iter().flat_map(|&at| &outputs[at]).collect();
        let wanted = self.rows(members.iter().map(|pair| &pair.wanted));
        let found = self.rows(members.iter().map(|pair| &pair.found));
        let layout = Layout::of(
            &wanted,
            self.has_boxes.then(|| self.width(&members[0].wanted)),
        );

        let images: usize = members[0].wanted.shape()[..self.depth - 1].iter().product();
        let mut partners = Vec::new();
        let mut misses = Misses::default();
        for image in 0..images {
            let own = layout.detections(&wanted, image, images);
            let others = layout.detections(&found, image, images);
            let paired = layout.pair_up(&own, &others);
            let total = own.len() + others.len();
            misses.total += total as f64;
            misses.missed += (total - 2 * paired.len()) as f64;
            partners.extend(paired);
        }

        let in_order = |pair: &&OutputPair| OutputPair {
            wanted: self.taken(&pair.wanted, partners.iter().map(|rows| rows.0)),
            found: self.taken(&pair.found, partners.iter().map(|rows| rows.1)),
        };
        Matched {
            pairs: members.iter().map(in_order).collect(),
            misses,
        }
    }

    fn width(&self, member: &Tensor) -> usize {
        member.shape()[self.depth..].iter().product()
    }

    /// For each row, the numbers that identify it: all of the first member's, and those of members with one each.
    fn rows<'a>(&self, members: impl Iterator<Item = &'a Tensor>) -> Vec<Vec<f32>> {
        let mut rows = Vec::new();
        for (position, member) in members.enumerate() {
            let width = self.width(member);
            if position == 0 {
                let values = member.values::<f32>();
                rows.extend(values.chunks(width).map(<[f32]>::to_vec));
            } else if width == 1 {
                for (row, &value) in rows.iter_mut().zip(member.values::<f32>().iter()) {
                    row.push(value);
                }
            }
        }
        rows
    }

    fn taken(&self, member: &Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Tensor {
        let width = self.width(member);
        member.take(&[rows.len(), width], width, rows.map(|row| row * width))
    }
}

#[derive(Clone, Copy)]
struct Detection<'a> {
    /// Among the rows of all images.
    row: usize,
    numbers: &'a [f32],
}

/// What the numbers of a row mean.
struct Layout {
    /// Where the box starts.
    corners: Option<usize>,
    classes: Vec<usize>,
}

impl Layout {
    /// The box lies within the first `box_width` numbers.
    fn of(rows: &[Vec<f32>], box_width: Option<usize>) -> Layout {
        let is_class = |at: usize| {
            let is_whole = |row: &Vec<f32>| (row[at] - row[at].round()).abs() < CLASS_ERROR;
            rows.iter().all(is_whole)
        };
        let likeness_to_boxes = |start: usize| {
            let is_ordered =
                |row: &&Vec<f32>| row[start] <= row[start + 2] && row[start + 1] <= row[start + 3];
            let real_columns = (start..start + COORDINATES).filter(|&at| !is_class(at));
            (rows.iter().filter(is_ordered).count(), real_columns.count())
        };
        let corners = box_width.and_then(|width| {
            (0..=width - COORDINATES).min_by_key(|&start| Reverse(likeness_to_boxes(start)))
        });

        let box_columns = corners.map_or(0..0, |start| start..start + COORDINATES);
        let columns = 0..rows.first().map_or(0, Vec::len);
        let classes = columns.filter(|at| !box_columns.contains(at) && is_class(*at));
        Layout {
            corners,
            classes: classes.collect(),
        }
    }

    /// The rows of one image, without the padding that fills a list of boxes: rows of zeros, or one row repeated.
    fn detections<'a>(
        &self,
        rows: &'a [Vec<f32>],
        image: usize,
        images: usize,
    ) -> Vec<Detection<'a>> {
        let count = rows.len() / images;
        let mut seen = FxHashSet::default();
        let mut detections = Vec::new();
        for (row, numbers) in rows.iter().enumerate().skip(image * count).take(count) {
            let is_zero = numbers.iter().all(|&number| number == 0.0);
            let is_new = seen.insert(bytemuck::cast_slice::<f32, u32>(numbers));
            if self.corners.is_none() || (is_new && !is_zero) {
                detections.push(Detection { row, numbers });
            }
        }
        detections
    }

    /// Gives each wanted detection, in order, the free one that overlaps it most. Returns the rows of each pair.
    fn pair_up(&self, wanted: &[Detection], found: &[Detection]) -> Vec<(usize, usize)> {
        let mut free = found.to_vec();
        let mut pairs = Vec::new();
        for own in wanted {
            let mut best = None;
            let mut best_overlap = LEAST_OVERLAP.next_down();
            for (position, other) in free.iter().enumerate() {
                let overlap = self.overlap(own.numbers, other.numbers);
                if overlap > best_overlap {
                    best = Some(position);
                    best_overlap = overlap;
                }
                if overlap >= 1.0 {
                    break;
                }
            }
            if let Some(position) = best {
                pairs.push((own.row, free.remove(position).row));
            }
        }
        pairs
    }

    /// From 0 to 1, and 0 for different classes.
    fn overlap(&self, wanted: &[f32], found: &[f32]) -> f32 {
        let is_same_class = |&at: &usize| wanted[at].round() == found[at].round();
        if !self.classes.iter().all(is_same_class) {
            return 0.0;
        }
        match self.corners {
            Some(start) => box_overlap(
                &wanted[start..start + COORDINATES],
                &found[start..start + COORDINATES],
            ),
            None => 1.0,
        }
    }
}

/// The intersection over union of two boxes, each given by two opposite corners.
fn box_overlap(a: &[f32], b: &[f32]) -> f32 {
    if a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits()) {
        return 1.0;
    }
    let low = |corners: &[f32], axis: usize| corners[axis].min(corners[axis + 2]);
    let high = |corners: &[f32], axis: usize| corners[axis].max(corners[axis + 2]);
    let area = |corners: &[f32]| ((corners[2] - corners[0]) * (corners[3] - corners[1])).abs();
    let shared_side =
        |axis| (high(a, axis).min(high(b, axis)) - low(a, axis).max(low(b, axis))).max(0.0);
    let shared = shared_side(0) * shared_side(1);
    let overlap = shared / (area(a) + area(b) - shared);

    let size = a.iter().fold(0f32, |size, corner| size.max(corner.abs()));
    let is_near = a
        .iter()
        .zip(b)
        .all(|(a, b)| (a - b).abs() <= NEARNESS * size);
    if is_near {
        overlap.max(LEAST_OVERLAP)
    } else {
        overlap
    }
}

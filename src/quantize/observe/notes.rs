//! What calibration notes down about each tensor.

use super::channels::Channels;
use super::held;
use super::lists::Lists;
use super::player::Watcher;
use super::ranges::{Range, Ranges};
use crate::ir::{Graph, Module, Value};
use crate::ops::Roles;
use crate::quantize::sites::{Located, floats, sites};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

/// A longer last axis is a vocabulary or a signal.
const MOST_CHANNELS: i64 = 1 << 14;
/// Beyond so many channels in a module, no more tensors have theirs noted.
const MOST_CHANNELS_IN_ALL: usize = 1 << 21;

/// Of one run, or of all so far.
pub struct Notes {
    pub ranges: Ranges,
    pub channels: FxHashMap<Located, Channels>,
    /// By graph and value: the most elements that it has had.
    pub sizes: Vec<Vec<usize>>,
}

impl Notes {
    pub fn empty(module: &Module) -> Notes {
        let sizes = |graph: &Graph| vec![0; graph.value_capacity()];
        Notes {
            ranges: Ranges::empty(module),
            channels: FxHashMap::default(),
            sizes: module.graphs.iter().map(sizes).collect(),
        }
    }

    pub fn merge(&mut self, other: Notes) {
        self.ranges.widen_all(other.ranges);
        for (value, channels) in other.channels {
            self.add_channels(value, channels);
        }
        let sizes = self.sizes.iter_mut().flatten();
        for (size, other) in sizes.zip(other.sizes.into_iter().flatten()) {
            *size = other.max(*size);
        }
    }

    fn add_channels(&mut self, value: Located, channels: Channels) {
        match self.channels.get_mut(&value) {
            Some(known) => known.merge(channels),
            None => drop(self.channels.insert(value, channels)),
        }
    }

    /// How many elements a tensor has. One that a rewrite has added is as large as its op's first operand.
    pub fn size(&self, index: usize, graph: &Graph, value: Value) -> usize {
        match (self.sizes[index].get(value.index()), graph.producer(value)) {
            (Some(&size), _) => size,
            (None, Some(id)) => self.size(index, graph, graph.op(id).inputs[0]),
            (None, None) => 0,
        }
    }
}

/// What is noted of which tensor.
pub struct Focus {
    lists: Lists,
    with_channels: FxHashSet<Located>,
}

impl Focus {
    pub fn on_ranges(module: &Module) -> Focus {
        Focus {
            lists: Lists::of(module),
            with_channels: FxHashSet::default(),
        }
    }

    pub fn on_channels_too(module: &Module) -> Focus {
        Focus {
            with_channels: with_channels(module),
            ..Focus::on_ranges(module)
        }
    }
}

/// The tensors whose channels could be balanced: those with a known number of them, in a module that has layers.
fn with_channels(module: &Module) -> FxHashSet<Located> {
    let mut tracked = FxHashSet::default();
    if !sites(module).any(|site| Roles::of(site.op).as_layer().is_some()) {
        return tracked;
    }
    let mut total = 0;
    for site in sites(module) {
        for value in floats(site.graph, &site.op.tensors().collect::<Vec<_>>()) {
            let sizes = site.graph.ty(value).sizes().unwrap_or_default();
            if let [_, .., count @ 2..=MOST_CHANNELS] = sizes[..]
                && site.graph.as_constant(value).is_none()
                && total < MOST_CHANNELS_IN_ALL
                && tracked.insert((site.index, value))
            {
                total += count as usize;
            }
        }
    }
    tracked
}

/// Takes the notes of one run.
pub struct Notetaker<'a> {
    module: &'a Module,
    focus: &'a Focus,
    /// The number of the run.
    turn: usize,
    pub notes: Notes,
    pub work: u64,
}

impl<'a> Notetaker<'a> {
    pub fn new(module: &'a Module, focus: &'a Focus, turn: usize) -> Self {
        Notetaker {
            module,
            focus,
            turn,
            notes: Notes::empty(module),
            work: 0,
        }
    }

    fn channels(&self, (index, value): Located, tensor: &Tensor) -> Option<Channels> {
        if !self.focus.with_channels.contains(&(index, value)) {
            return None;
        }
        let graph = &self.module.graphs[index];
        // Only a dense layer rounds its input row by row.
        let mut readers = graph.users(value);
        let keeps_rows = readers.any(|id| graph.op(id).code == Code::FullyConnected);
        let count = *tensor.shape().last()?;
        Some(Channels::of(&tensor.values(), count, self.turn, keeps_rows))
    }
}

impl Watcher for Notetaker<'_> {
    fn see(&mut self, index: usize, value: Value, tensor: &Tensor) {
        let size = &mut self.notes.sizes[index][value.index()];
        *size = tensor.len().max(*size);
        if self.focus.lists.contains((index, value)) {
            if let Some(range) = self.focus.lists.range((index, value), &self.notes.ranges) {
                self.notes.ranges.widen((index, value), range);
            }
            return;
        }

        self.work += held::work(&self.module.graphs[index], value, tensor);
        if tensor.dtype() != DType::F32 || tensor.is_empty() {
            return;
        }

        let channels = self.channels((index, value), tensor);
        let range = channels.as_ref().map(Channels::range);
        if let Some(range) = range.or_else(|| Range::of(tensor)) {
            self.notes.ranges.widen((index, value), range);
        }
        if let Some(channels) = channels {
            self.notes.add_channels((index, value), channels);
        }
    }

    fn see_cell(&mut self, cell: Located, peak: f32) {
        self.notes.ranges.widen(cell, Range::between([-peak, peak]));
    }
}

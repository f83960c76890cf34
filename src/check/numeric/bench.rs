//! Runs a sequence of calls on both models, as an app would after loading them.
//!
//! A conversion reasons about open sizes, and a reference that shared that reasoning would share its mistakes. So the source
//! is legalized again for the sizes of the calls at hand. Only one such edition exists at a time. A model's variables
//! cannot move from one edition to the next, so with those an edition leaves open the sizes that change within the sequence.

use super::pair::Pair;
use crate::check::layers::Trace;
use crate::data::{Carried, Feedback};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{ErrorKind, kind_of};
use crate::eval::{self, Evaluator, Runtime, Session};
use crate::ir::{Module, Value};
use crate::tensor::Tensor;
use anyhow::{Error, Result};

/// By entry and input: its sizes, with -1 for an open one, or `None` to leave it as it is declared.
pub type InputSizes = [Vec<Option<Vec<i64>>>];
type AtSizes<'a> = &'a dyn Fn(&InputSizes) -> Result<Module>;

/// The first of the two models.
pub struct Reference<'a> {
    pub module: &'a Module,
    /// Builds it anew for inputs of certain sizes, with the same entries.
    pub at_sizes: Option<AtSizes<'a>>,
}

impl<'a> Reference<'a> {
    /// A file, which is what it is at any size.
    pub fn fixed(module: &'a Module) -> Self {
        Reference {
            module,
            at_sizes: None,
        }
    }
}

#[derive(Clone)]
pub struct Call {
    /// The position of the signature's pair.
    pub pair: usize,
    /// In the first model's order. The value for a state counts only until an output has fed it.
    pub inputs: Vec<Tensor>,
    /// Whether the user has given the inputs, so that the source is known to take their sizes.
    pub is_given: bool,
    /// The true classes, if the data has them.
    pub labels: Option<Tensor>,
}

impl Call {
    pub fn shapes(&self) -> Vec<Vec<usize>> {
        let inputs = self.inputs.iter();
        inputs.map(|input| input.shape().to_vec()).collect()
    }
}

/// How a call, or a sequence of them, has ended.
pub enum Ending {
    Compared,
    /// The first model does not take the inputs.
    Rejected(Error),
    /// Only the second model fails on them, which the pair has noted.
    Failed,
}

/// Hears the second model's outputs after each call, in the first model's order.
pub type Listener<'a> = &'a mut dyn FnMut(Vec<Option<Tensor>>);

pub struct Bench<'a> {
    reference: &'a Reference<'a>,
    runtime: Runtime,
    evaluators: [Evaluator<'a>; 2],
    pub pairs: Vec<Pair<'a>>,
    pub feedback: &'a Feedback,
    /// Whether either model keeps state inside.
    pub has_variables: bool,
    pub ranks_layers: bool,
    /// How many editions of the reference have been built.
    editions: usize,
    /// How many elements the second model has computed so far.
    pub elements: usize,
    pub warnings: Vec<Diagnostic>,
}

/// Both models, loaded.
struct Loaded<'a> {
    first: &'a Module,
    /// Zero for the reference as it is declared.
    edition: usize,
    sessions: [Session<'a>; 2],
    ranks_layers: bool,
}

impl<'a> Bench<'a> {
    pub fn new(
        reference: &'a Reference,
        second: &'a Module,
        pairs: Vec<Pair<'a>>,
        feedback: &'a Feedback,
        runtime: Runtime,
    ) -> Self {
        let evaluators =
            [reference.module, second].map(|module| Evaluator::following(module, runtime));
        Bench {
            reference,
            has_variables: evaluators.iter().any(Evaluator::has_state),
            runtime,
            evaluators,
            pairs,
            feedback,
            ranks_layers: false,
            editions: 0,
            elements: 0,
            warnings: Vec::new(),
        }
    }

    /// Whether a call can depend on those before it.
    pub fn has_state(&self) -> bool {
        self.has_variables || !self.feedback.is_empty()
    }

    /// Runs `calls` on freshly loaded models, up to the first that does not end in a comparison.
    pub fn run(&mut self, mut calls: &[Call], listener: Listener) -> Result<Ending> {
        let mut carried = [self.feedback.start(), self.feedback.start()];
        while let Some(next) = calls.first() {
            let sizes = self.sizes_for(calls, &carried[0])?;
            let edition = match self.edition_at(&sizes) {
                Ok(edition) => edition,
                // A branch that is not taken need not fit the sizes.
                Err(cause) if next.is_given => {
                    self.warnings.push(left_open(&cause));
                    None
                }
                Err(cause) => return Ok(Ending::Rejected(cause)),
            };

            let evaluator = edition
                .as_ref()
                .map(|module| Evaluator::following(module, self.runtime));
            let first = evaluator.as_ref().unwrap_or(&self.evaluators[0]);
            let mut loaded = Loaded {
                first: first.module(),
                edition: edition.as_ref().map_or(0, |_| self.editions),
                sessions: [first.session(), self.evaluators[1].session()],
                ranks_layers: self.ranks_layers,
            };
            while let [call, rest @ ..] = calls
                && (self.has_variables || self.sizes_for(calls, &carried[0])? == sizes)
            {
                let pair = &mut self.pairs[call.pair];
                match loaded.call(pair, call, &mut carried, listener, &mut self.elements)? {
                    Ending::Compared => calls = rest,
                    ending => return Ok(ending),
                }
            }
        }
        Ok(Ending::Compared)
    }

    /// The sizes of the edition that runs the first of `calls`.
    fn sizes_for(&self, calls: &[Call], carried: &Carried) -> Result<Vec<Vec<Option<Vec<i64>>>>> {
        let mut sizes = vec![Vec::new(); self.reference.module.entries.len()];
        let served = if self.has_variables {
            calls
        } else {
            &calls[..1]
        };
        for call in served {
            let first = &self.pairs[call.pair].first;
            let inputs = carried.fed(first.graph, first.entry, &call.inputs)?;
            let of_input = |(position, input): (usize, &Tensor)| {
                let is_open = first
                    .graph
                    .ty(first.graph.inputs[position])
                    .shape()
                    .is_none();
                let may_change =
                    self.has_variables && self.feedback.feeds(&first.entry.inputs[position]);
                let sizes = input.shape().iter().map(|&size| size as i64);
                (is_open && !may_change).then(|| sizes.collect())
            };
            let own = inputs.iter().enumerate().map(of_input).collect();
            keep_common(&mut sizes[first.position], own);
        }
        Ok(sizes)
    }

    /// `None` where the reference as it is declared will do.
    fn edition_at(&mut self, sizes: &InputSizes) -> Result<Option<Module>> {
        let fixes_any = sizes.iter().flatten().any(Option::is_some);
        let Some(at_sizes) = self.reference.at_sizes.filter(|_| fixes_any) else {
            return Ok(None);
        };
        self.editions += 1;
        at_sizes(sizes).map(Some)
    }
}

/// Opens the sizes of an entry's inputs in which `other` differs. `known` is empty before the entry's first call.
fn keep_common(known: &mut Vec<Option<Vec<i64>>>, other: Vec<Option<Vec<i64>>>) {
    if known.is_empty() {
        *known = other;
        return;
    }
    let common = |(&own, &other): (&i64, &i64)| if own == other { own } else { -1 };
    for (known, other) in known.iter_mut().zip(other) {
        let both = known.take().zip(other);
        let of_one_rank = both.filter(|(own, other)| own.len() == other.len());
        *known = of_one_rank.map(|(own, other)| own.iter().zip(&other).map(common).collect());
    }
}

fn left_open(cause: &Error) -> Diagnostic {
    diagnostic!(
        SizesChanged,
        "the source does not convert at the data's sizes, so it runs with open ones, and a mistake about those may go unseen: {}",
        first_line(cause)
    )
}

fn first_line(cause: &Error) -> String {
    let message = format!("{cause:#}");
    message.lines().next().unwrap_or_default().into()
}

impl Loaded<'_> {
    fn call(
        &mut self,
        pair: &mut Pair,
        call: &Call,
        carried: &mut [Carried; 2],
        listener: Listener,
        elements: &mut usize,
    ) -> Result<Ending> {
        let entry = pair.first.entry;
        let index = self.first.entries[pair.first.position].graph;
        let graph = &self.first.graphs[index];
        let mut traces = Trace::pair([graph, pair.second.graph]);

        let is_ranked = self.ranks_layers && !pair.layers.has_effects();
        let sessions_before = is_ranked.then(|| self.sessions.clone());

        let first_inputs = carried[0].fed(pair.first.graph, entry, &call.inputs)?;
        let wanted = match run_traced(
            &mut self.sessions[0],
            index,
            first_inputs.clone(),
            &mut traces[0],
        ) {
            Ok(outputs) => outputs,
            Err(cause) if is_our_limit(&cause) => return Err(cause.context("the first model")),
            Err(cause) => return Ok(Ending::Rejected(cause.context("the first model fails"))),
        };

        let inputs = carried[1].fed(pair.first.graph, entry, &call.inputs)?;
        let inputs = pair.in_second_order(inputs);
        let second_index = pair.second.entry.graph;
        let found = match run_traced(
            &mut self.sessions[1],
            second_index,
            inputs.clone(),
            &mut traces[1],
        ) {
            Ok(outputs) => pair.in_first_order(&outputs),
            Err(cause) if is_our_limit(&cause) => return Err(cause.context("the second model")),
            Err(cause) => {
                pair.failure.get_or_insert(format!(
                    "the second model fails on inputs of the shapes {:?}: {}",
                    call.shapes(),
                    first_line(&cause)
                ));
                return Ok(Ending::Failed);
            }
        };

        for (position, name) in entry.outputs.iter().enumerate() {
            carried[0].keep(name, &wanted[position]);
            if let Some(found) = &found[position] {
                carried[1].keep(name, found);
            }
        }
        pair.add_outputs(&wanted, &found, call.labels.as_ref());
        let input_values = pair.input_values(graph);
        pair.layers.add_run(&traces, &input_values, self.edition);
        if let Some([first, mut second]) = sessions_before {
            let stand_ins = pair.layers.stand_ins(&mut second, second_index, inputs)?;
            // Another model's tensors may make the first fail, which only leaves the effects unknown.
            let effects = eval::effects(&first, index, &first_inputs, &stand_ins);
            pair.layers.set_effects(effects.unwrap_or_default());
        }
        *elements += traces[1].elements();
        listener(found);
        Ok(Ending::Compared)
    }
}

/// Whether a run has failed for what the evaluator lacks, and not for a fault of the model.
fn is_our_limit(cause: &Error) -> bool {
    kind_of(cause) != ErrorKind::InvalidModel
}

fn run_traced(
    session: &mut Session,
    index: usize,
    inputs: Vec<Tensor>,
    trace: &mut Trace,
) -> Result<Vec<Tensor>> {
    let mut keep = |graph: usize, value: Value, tensor: &Tensor| {
        if graph == index {
            trace.add(value, tensor);
        }
    };
    session.run(index, inputs, &mut keep)
}

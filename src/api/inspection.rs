//! Describing a model.

use super::destinations::Destinations;
use super::source::Form;
use super::{Model, Report, Source};
use crate::check::{self, OpCost};
use crate::error::{Error, ErrorKind, error};
use crate::files::Delivery;
use crate::ir::Module;
use crate::kernels::{Blocked, Obstacle, Platform, Release, Target};
use crate::memory::Memory;
use crate::pipeline::{self, Options, Original, Outcome, Threads, Until};
use crate::tf::Outline;
use crate::{conform, tflite};
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::path::Path;

/// A form that models are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// TensorFlow's folder, with signatures and variables.
    SavedModel,
    /// A frozen graph, binary or text.
    GraphDef,
    /// A `.tflite` file.
    Tflite,
    /// A `.keras` or `.h5` file.
    Keras,
    /// A module of StableHLO, as bytecode or as text.
    StableHlo,
}

impl Format {
    /// The word for it in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Format::SavedModel => "SavedModel",
            Format::GraphDef => "GraphDef",
            Format::Tflite => "TFLite",
            Format::Keras => "Keras",
            Format::StableHlo => "StableHLO",
        }
    }
}

/// What a model holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The form that the source is stored in.
    pub format: Format,
    /// The `.tflite` file that the source is or converts to, or else what blocks its conversion.
    pub model: Result<Report, Error>,
    /// That file's ops, the costliest first.
    pub costs: Vec<OpCost>,
    /// How often each of the source's own ops or layers occurs.
    pub tensorflow_ops: BTreeMap<String, usize>,
    /// All the signatures of a SavedModel.
    pub signature_keys: Vec<String>,
    /// The placeholders of a graph without signatures.
    pub likely_inputs: Vec<String>,
    /// Its nodes that nothing reads.
    pub likely_outputs: Vec<String>,
    /// What keeps that file from running on the options' target and oldest runtime: nothing, if it runs. `None` if
    /// neither is set, or if the conversion fails for another reason.
    pub obstacles: Option<Vec<Obstacle>>,
    /// With the target Micro: what the model takes there.
    pub memory: Option<Memory>,
}

impl Inspection {
    fn new(format: Format, model: Result<Report, Error>, outline: Outline) -> Inspection {
        Inspection {
            format,
            model,
            costs: Vec::new(),
            tensorflow_ops: outline.ops,
            signature_keys: outline.signature_keys,
            likely_inputs: outline.likely_inputs,
            likely_outputs: outline.likely_outputs,
            obstacles: None,
            memory: None,
        }
    }
}

impl Source {
    /// Describes the model. For a TensorFlow one, that includes whether it converts with `options`.
    pub fn inspect(&self, options: &Options) -> Result<Inspection, Error> {
        let platform = pipeline::platform_of(options).map_err(Error::from_internal)?;
        let threads = self.threads(options)?;
        let mut inspection = match &self.form {
            Form::Tflite(bytes) => threads.run(|| self.inspect_file(bytes, &platform, options))?,
            Form::Original(original) => self.inspect_graph(original, options, &threads)?,
        };
        if !platform.is_restricted() {
            inspection.obstacles = None;
        }
        Ok(inspection)
    }

    fn inspect_file(
        &self,
        bytes: &Bytes,
        platform: &Platform,
        options: &Options,
    ) -> Result<Inspection> {
        ensure!(
            !options.selects(),
            error!(
                InvalidOptions,
                "a .tflite file is inspected as it is\n`tf2lite convert` applies --signature and --shape to it"
            )
        );
        let file = self.read(bytes)?;
        let module = &file.contents.module;
        let mut report = Report::new(module, file.contents.all_warnings());
        report.add_file(file.bytes, Release::oldest_for(module));
        let mut inspection = Inspection {
            costs: check::op_costs(module),
            ..Inspection::new(Format::Tflite, Ok(report), Outline::default())
        };

        let stored = conform::at_stored_sizes(module, platform);
        let module = stored.as_ref().unwrap_or(module);
        let mut obstacles = platform.obstacles(module, |_| true);
        if obstacles.is_empty() {
            inspection.memory = memory_of(module, options, || Ok(file.bytes));
        } else {
            let trial = self.run(options, Until::END);
            note_fixes(&mut obstacles, &trial, platform);
            let converted = trial.ok().and_then(|Outcome { module, .. }| {
                memory_of(&module, options, || Ok(tflite::write(&module)?.len()))
            });
            inspection.memory = converted.map(|memory| Memory {
                needs_converting: true,
                ..memory
            });
        }
        inspection.obstacles = Some(obstacles);
        Ok(inspection)
    }

    /// Writes the page of the model's memory on TFLite Micro, which must be the options' target.
    pub fn save_memory_page(&self, inspection: &Inspection, path: &Path) -> Result<(), Error> {
        let mut destinations = Destinations::default();
        destinations.sources.push(self);
        destinations.writes("--html", Some(path));
        destinations.check()?;
        let missing = || {
            Error::new(
                ErrorKind::InvalidOptions,
                "--html shows the memory of a model that runs on TFLite Micro\npass --target micro",
            )
        };
        let page = inspection
            .memory
            .as_ref()
            .ok_or_else(missing)?
            .to_html(&self.name.display().to_string());
        let mut delivery = Delivery::default();
        delivery.add_text(path, &page)?;
        delivery.commit()
    }

    fn inspect_graph(
        &self,
        original: &Original,
        options: &Options,
        threads: &Threads,
    ) -> Result<Inspection, Error> {
        let mut costs = Vec::new();
        let mut obstacles = None;
        let mut memory = None;
        let model = threads.run(|| {
            let outcome = self.run(options, Until::END);
            obstacles = obstacles_of(&outcome);
            let outcome = outcome?;
            costs = check::op_costs(&outcome.module);
            memory = memory_of(&outcome.module, options, || {
                Ok(tflite::write(&outcome.module)?.len())
            });
            Ok(Model::new(outcome, threads.clone())?.report().clone())
        });

        let outline = threads.run(|| original.outline(&options.tags))?;
        let format = match original {
            Original::TensorFlow(located) if located.is_saved_model => Format::SavedModel,
            Original::TensorFlow(_) => Format::GraphDef,
            Original::Keras(_) => Format::Keras,
            Original::StableHlo(_) => Format::StableHlo,
        };
        Ok(Inspection {
            costs,
            obstacles,
            memory,
            ..Inspection::new(format, model, outline)
        })
    }
}

/// What stood in the way of a conversion. `None` if it failed for another reason.
fn obstacles_of<T>(outcome: &Result<T>) -> Option<Vec<Obstacle>> {
    match outcome {
        Ok(_) => Some(Vec::new()),
        Err(error) => error
            .downcast_ref::<Blocked>()
            .map(|blocked| blocked.0.clone()),
    }
}

/// A trial conversion tells which of a file's obstacles tf2lite can remove.
fn note_fixes(obstacles: &mut [Obstacle], trial: &Result<Outcome>, platform: &Platform) {
    let Some(left) = obstacles_of(trial) else {
        return;
    };
    for obstacle in obstacles {
        if !left.iter().any(|own| own.op == obstacle.op) {
            obstacle.fix = format!("`tf2lite convert {}` rewrites it", platform.flags());
        }
    }
}

fn memory_of(
    module: &Module,
    options: &Options,
    file_bytes: impl FnOnce() -> Result<u64>,
) -> Option<Memory> {
    options.target.filter(|&target| target == Target::Micro)?;
    Memory::of(module, file_bytes().ok()?).ok()
}

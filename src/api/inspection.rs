//! Describing a model.

use super::source::Form;
use super::{Model, Report, Source};
use crate::check::{self, OpCost};
use crate::conform;
use crate::error::{Error, error};
use crate::ir::Module;
use crate::kernels::{Blocked, Obstacle, Platform};
use crate::pipeline::Original;
use crate::pipeline::{self, Options, Threads, Until};
use crate::tf::Outline;
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::collections::BTreeMap;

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
        }
    }
}

impl Source {
    /// Describes the model. For a TensorFlow one, that includes whether it converts with `options`.
    pub fn inspect(&self, options: &Options) -> Result<Inspection, Error> {
        let platform = pipeline::platform_of(options).map_err(Error::from_internal)?;
        let threads = Threads::new(options, self.bytes())?;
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
        let report = Report::new(module, file.bytes, file.contents.all_warnings());
        Ok(Inspection {
            costs: check::op_costs(module),
            obstacles: Some(self.obstacles_in(module, platform, options)),
            ..Inspection::new(Format::Tflite, Ok(report), Outline::default())
        })
    }

    /// Those of the file as it is. A trial conversion tells which of them tf2lite can remove.
    fn obstacles_in(
        &self,
        module: &Module,
        platform: &Platform,
        options: &Options,
    ) -> Vec<Obstacle> {
        let stored = conform::at_stored_sizes(module, platform);
        let mut obstacles = platform.obstacles(stored.as_ref().unwrap_or(module), |_| true);
        if obstacles.is_empty() {
            return obstacles;
        }
        let Some(left) = obstacles_of(&self.run(options, Until::END)) else {
            return obstacles;
        };
        for obstacle in &mut obstacles {
            if !left.iter().any(|own| own.op == obstacle.op) {
                obstacle.fix = format!("`tf2lite convert {}` rewrites it", platform.flags());
            }
        }
        obstacles
    }

    fn inspect_graph(
        &self,
        original: &Original,
        options: &Options,
        threads: &Threads,
    ) -> Result<Inspection, Error> {
        let mut costs = Vec::new();
        let mut obstacles = None;
        let model = threads.run(|| {
            let outcome = self.run(options, Until::END);
            obstacles = obstacles_of(&outcome);
            let outcome = outcome?;
            costs = check::op_costs(&outcome.module);
            Ok(Model::new(outcome, threads.clone(), self.stamps.clone())?
                .report()
                .clone())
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

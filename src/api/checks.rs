//! Comparing and describing models.

use super::source::Form;
use super::{Options, Report, Source, Stage, pipeline};
use crate::check::{self, Comparison, Data, OpCost};
use crate::conform::{self, Findings};
use crate::data::{self, Batch};
use crate::error::{Error, ErrorKind, error, kind_of, printable};
use crate::ir::Module;
use crate::target::{Blocked, Obstacle, Platform};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// How to compare two models. Start from [`CheckOptions::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Makes [`diff`] run both models too. [`verify`] always does.
    pub numeric: bool,
    /// An `.npz` or `.npy` file, or a folder of them, with the inputs to run on. By default they are seeded.
    pub data: Option<PathBuf>,
    /// How a TensorFlow model is to be read.
    pub source: Options,
}

impl CheckOptions {
    fn batches(&self) -> Result<Vec<Batch>> {
        let files = self
            .data
            .as_deref()
            .map(data::files_at)
            .transpose()?
            .unwrap_or_default();
        files
            .iter()
            .map(|file| Batch::read(file).with_context(|| file.display().to_string()))
            .collect()
    }
}

fn named(sources: [&Source; 2]) -> Comparison {
    Comparison {
        models: sources.map(|source| printable(&source.name.to_string_lossy())),
        ..Comparison::default()
    }
}

/// How `second` differs from `first`. Both may come from any converter; a TensorFlow model is converted first.
pub fn diff(first: &Source, second: &Source, options: &CheckOptions) -> Result<Comparison, Error> {
    pipeline::guarded(|| {
        let (before, after) = (
            first.as_file(&options.source)?,
            second.as_file(&options.source)?,
        );
        let changes = check::changes(&before.module, &after.module)?;
        let mut comparison = Comparison {
            changes,
            bytes: Some([before.bytes, after.bytes]),
            ..named([first, second])
        };
        for (name, file) in comparison.models.iter().zip([&before, &after]) {
            comparison.warnings.extend(
                file.warnings
                    .iter()
                    .map(|warning| format!("{name}: {}", printable(warning))),
            );
        }
        if options.numeric || options.data.is_some() {
            let data = Data {
                batches: &options.batches()?,
                uses_expected_outputs: false,
            };
            check::compare_results([&before.module, &after.module], &data, &mut comparison)?;
        }
        Ok(comparison)
    })
}

/// Runs `source`, without any optimization, against the converted `model`. Where the data also has arrays named as
/// outputs, the model's results are compared with those too.
pub fn verify(
    source: &Source,
    model: &Source,
    options: &CheckOptions,
) -> Result<Comparison, Error> {
    pipeline::guarded(|| {
        let (mut reference, file) = (
            pipeline::run(source, &options.source, Stage::Legalize)?,
            model.as_file(&options.source)?,
        );
        let data = Data {
            batches: &options.batches()?,
            uses_expected_outputs: true,
        };
        let compare = |reference: &Module| {
            let mut comparison = named([source, model]);
            check::compare_results([reference, &file.module], &data, &mut comparison)
                .map(|()| comparison)
        };
        match compare(&reference.module) {
            // Like the runtime, the evaluator lacks some ops in rare types, which conforming rewrites.
            Err(error) if kind_of(&error) == ErrorKind::Unsupported => {
                let mut findings = Findings::default();
                conform::conform(&mut reference.module, &mut findings).map_err(|_| error)?;
                compare(&reference.module)
            }
            outcome => outcome,
        }
    })
}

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
}

impl Format {
    /// The word for it in JSON.
    pub fn name(self) -> &'static str {
        ["SavedModel", "GraphDef", "TFLite"][self as usize]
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
    /// How often each TensorFlow op occurs.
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

impl Source {
    /// Describes the model. For a TensorFlow one, that includes whether it converts with `options`.
    pub fn inspect(&self, options: &Options) -> Result<Inspection, Error> {
        let platform = pipeline::platform_of(options).map_err(Error::from_internal)?;
        let (mut costs, mut obstacles) = (Vec::new(), None);
        let model = pipeline::guarded(|| match &self.form {
            Form::Tflite(_) if options.selects() => {
                let advice = "`tf2lite convert` applies --signature and --shape to it";
                Err(error!(
                    InvalidOptions,
                    "a .tflite file is inspected as it is\n{advice}"
                ))
            }
            Form::Tflite(bytes) => {
                let file = self.read(bytes)?;
                costs = check::op_costs(&file.module);
                obstacles = Some(self.obstacles_in(&file.module, &platform, options));
                Report::new(&file.module, file.bytes, file.warnings)
            }
            Form::TensorFlow(_) => {
                let outcome = pipeline::run(self, options, Stage::Conform);
                obstacles = outcome.as_ref().map_or_else(blocking, |_| Some(Vec::new()));
                let outcome = outcome?;
                costs = check::op_costs(&outcome.module);
                Ok(super::Model::new(outcome)?.report().clone())
            }
        });
        let (format, outline) = match &self.form {
            Form::Tflite(_) => (Format::Tflite, model.clone().map(|_| Default::default())?),
            Form::TensorFlow(located) => (
                if located.is_saved_model {
                    Format::SavedModel
                } else {
                    Format::GraphDef
                },
                pipeline::guarded(|| crate::tf::outline(located, &options.tags))?,
            ),
        };
        let crate::tf::Outline {
            ops,
            signature_keys,
            likely_inputs,
            likely_outputs,
        } = outline;
        let obstacles = obstacles.filter(|_| platform.is_restricted());
        Ok(Inspection {
            format,
            model,
            costs,
            tensorflow_ops: ops,
            signature_keys,
            likely_inputs,
            likely_outputs,
            obstacles,
        })
    }

    /// Those of the file as it is. A trial conversion tells which of them tf2lite can remove.
    fn obstacles_in(
        &self,
        module: &Module,
        platform: &Platform,
        options: &Options,
    ) -> Vec<Obstacle> {
        let mut obstacles = platform.obstacles(module, |_| true);
        if obstacles.is_empty() {
            return obstacles;
        }
        let trial = pipeline::run(self, options, Stage::Conform);
        let Some(left) = trial.as_ref().map_or_else(blocking, |_| Some(Vec::new())) else {
            return obstacles;
        };
        for obstacle in obstacles
            .iter_mut()
            .filter(|obstacle| !left.iter().any(|own| own.op == obstacle.op))
        {
            obstacle.fix = format!("`tf2lite convert {}` rewrites it", platform.flags());
        }
        obstacles
    }
}

fn blocking(error: &anyhow::Error) -> Option<Vec<Obstacle>> {
    error
        .downcast_ref::<Blocked>()
        .map(|blocked| blocked.0.clone())
}

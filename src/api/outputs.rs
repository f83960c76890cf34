//! A whole conversion, as the command makes it: from a source to checked files.

use super::checks::Samples;
use super::destinations::Destinations;
use super::source::Form;
use super::{CheckOptions, Model, Source};
use crate::check::{Agreement, Comparison};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{Error, ErrorKind};
use crate::files::Delivery;
use crate::firmware::CArray;
use crate::metadata::Metadata;
use crate::pipeline::{Calibration, Extras, Options, Recipe};
use crate::progress::Phase;
use crate::tflite;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// What [`Source::convert_to`] writes and checks. Start from [`Outputs::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outputs {
    /// The `.tflite` file.
    pub model: Option<PathBuf>,
    /// The model as C++, such as `model.cc`, with a header beside it.
    pub c_array: Option<PathBuf>,
    /// A page that ranks the layers by the effect of their error on the outputs. It needs calibration.
    pub html: Option<PathBuf>,
    /// The precisions that the ops have got, as a [`Recipe`](crate::Recipe).
    pub recipe: Option<PathBuf>,
    /// Runs the model against its unoptimized source first, and writes it only if they agree.
    pub verify: bool,
    /// The inputs, and perhaps the expected outputs, to verify on. By default it runs on seeded inputs, and then on any calibration samples.
    pub data: Option<PathBuf>,
}

/// What [`Source::convert_to`] has made.
#[derive(Debug)]
#[non_exhaustive]
pub struct Written {
    /// The converted model.
    pub model: Model,
    /// The C++ files, if they were asked for.
    pub c_array: Option<CArray>,
    /// How each output agrees with the source's, if that was verified.
    pub verified: Vec<Agreement>,
    /// How long it took to write the files.
    pub writing_time: Duration,
    verification_warnings: Vec<Diagnostic>,
}

impl Written {
    /// The model's warnings, then the array's, then those of verification.
    pub fn warnings(&self) -> impl Iterator<Item = &Diagnostic> {
        let of_array = self.c_array.iter().flat_map(|array| &array.warnings);
        let of_model = self.model.report().warnings.iter();
        of_model.chain(of_array).chain(&self.verification_warnings)
    }
}

impl Source {
    /// Converts the model and writes `outputs`. No file that is read is replaced, and the files appear together or not
    /// at all.
    pub fn convert_to(&self, options: &Options, outputs: &Outputs) -> Result<Written, Error> {
        self.check_destinations(options, outputs)?;
        let extras = Extras {
            recipe: outputs.recipe.is_some(),
            layer_effects: outputs.html.is_some(),
            samples: outputs.verify && outputs.data.is_none(),
        };
        let mut model = self.convert(&Options {
            extras,
            ..options.clone()
        })?;
        check_has_extras(&model, outputs)?;
        let c_array = outputs
            .c_array
            .as_ref()
            .map(|path| model.to_c_array(path))
            .transpose()?;
        if let Some(array) = &c_array {
            array.check_header_path()?;
        }

        let begin = |phase| {
            options
                .monitor()
                .report(phase, 0, None)
                .map_err(Error::from_internal)
        };
        let mut verified = Comparison::default();
        if outputs.verify {
            begin(Phase::Verifying)?;
            let outcome = self.verify_model(&mut model, options, outputs);
            // The page tells why verification fails.
            if let (Err(_), Some(page), Some(accuracy)) =
                (&outcome, &outputs.html, &model.report().accuracy)
            {
                model.threads.inputs.check_unchanged()?;
                accuracy.save_html(page)?;
            }
            verified = outcome?;
        }

        begin(Phase::Writing)?;
        let start = Instant::now();
        save_together(&model, c_array.as_ref(), outputs)?;
        Ok(Written {
            model,
            c_array,
            verified: verified.outputs,
            verification_warnings: verified.warnings,
            writing_time: start.elapsed(),
        })
    }

    /// The source's name with `.tflite`, in the current folder. Since nobody has named that file, this fails if one is
    /// there that tf2lite did not write.
    pub fn default_output(&self) -> Result<PathBuf, Error> {
        let source = self
            .name
            .canonicalize()
            .unwrap_or_else(|_| self.name.clone());
        let name = if source.is_dir() {
            source.file_name()
        } else {
            source.file_stem()
        };
        let name = name.map_or("model".into(), |name| name.to_string_lossy());
        let out = PathBuf::from(format!("{name}.tflite"));

        let is_ours = || matches!(Source::open(&out), Ok(Source { form: Form::Tflite(bytes), .. }) if tflite::is_own_file(&bytes));
        if !out.is_file() || self.owns(&out) || is_ours() {
            return Ok(out);
        }
        let out = out.display();
        let problem = diagnostic!(
            WouldReplaceFile,
            "{out} exists, and tf2lite did not write it"
        )
        .about(&out);
        Err(problem
            .remedy(format!(
                "name another file with -o, or replace it with -o {out}"
            ))
            .error(ErrorKind::InvalidOptions))
    }

    fn check_destinations(&self, options: &Options, outputs: &Outputs) -> Result<(), Error> {
        let extension = outputs.model.as_deref().and_then(Path::extension);
        if extension
            .is_some_and(|extension| ["c", "cc", "cpp", "h"].iter().any(|own| extension == *own))
        {
            return Err(Error::new(
                ErrorKind::InvalidOptions,
                "-o names the .tflite file\nfor C++ source, use --c-array FILE.cc",
            ));
        }
        let header = outputs
            .c_array
            .as_ref()
            .map(|path| path.with_extension("h"));

        let mut destinations = Destinations::default();
        destinations.sources.push(self);
        destinations.reads(
            "--calibration",
            options.calibration.as_ref().and_then(Calibration::path),
        );
        destinations.reads("--data", outputs.data.as_deref());
        destinations.reads("--match", options.match_interface.as_deref());
        destinations.reads(
            "--metadata",
            options.metadata.as_ref().and_then(Metadata::path),
        );
        destinations.reads("--recipe", options.recipe.as_ref().and_then(Recipe::path));
        destinations.writes("--save-recipe", outputs.recipe.as_deref());
        destinations.writes("-o", outputs.model.as_deref());
        destinations.writes("--html", outputs.html.as_deref());
        destinations.writes("--c-array", outputs.c_array.as_deref());
        if header != outputs.c_array {
            destinations.writes("--c-array", header.as_deref());
        }
        destinations.check()
    }

    fn verify_model(
        &self,
        model: &mut Model,
        options: &Options,
        outputs: &Outputs,
    ) -> Result<Comparison, Error> {
        let source = Options {
            progress: None,
            ..options.clone()
        };
        let mut check = CheckOptions {
            source,
            data: outputs.data.clone(),
            ..CheckOptions::default()
        };
        let file = Source::from_bytes(model.in_memory()?)?;
        let comparison = super::verify(self, &file, &check)?;
        if model.samples.is_empty() {
            return passed(comparison);
        }

        // Seeded inputs try other sizes, so the model must run on them. But they may rightly overflow calibrated ranges,
        // unless the user has said what the inputs span.
        let has_calibrated_ranges =
            options.input_ranges.is_empty() && model.has_integer_activations;
        let has_broken_output = comparison.worst_snr_db() == f64::NEG_INFINITY;
        if has_broken_output || !has_calibrated_ranges {
            passed(comparison)?;
        }
        check.samples = Samples(std::mem::take(&mut model.samples));
        passed(super::verify(self, &file, &check)?)
    }
}

fn passed(comparison: Comparison) -> Result<Comparison, Error> {
    let Some(failure) = comparison.failures.first() else {
        return Ok(comparison);
    };
    let mut problem = diagnostic!(FailsVerification, "the model fails --verify: {failure}");
    if let Some(layer) = &comparison.first_divergence {
        problem.message += &format!("\nit parts from its source at {layer}");
        problem = problem.about(layer);
    }
    Err(problem.error(ErrorKind::Unsupported))
}

/// Only some conversions make a recipe or a page.
fn check_has_extras(model: &Model, outputs: &Outputs) -> Result<(), Error> {
    let problem = if outputs.recipe.is_some() && model.recipe.is_none() {
        "--save-recipe needs --quantize"
    } else if outputs.html.is_some() && model.report().accuracy.is_none() {
        "--html needs --calibration\n`tf2lite verify --html` measures the other modes"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidOptions, problem))
}

fn save_together(model: &Model, c_array: Option<&CArray>, outputs: &Outputs) -> Result<(), Error> {
    let mut delivery = Delivery::default();
    if let Some(array) = c_array {
        array.add_to(&mut delivery)?;
    }
    if let (Some(path), Some(recipe)) = (&outputs.recipe, &model.recipe) {
        delivery.add_text(path, recipe)?;
    }
    if let (Some(path), Some(accuracy)) = (&outputs.html, &model.report().accuracy) {
        delivery.add_text(path, &accuracy.to_html())?;
    }
    // The model comes last, since what has gone into a pipe cannot be taken back.
    match &outputs.model {
        Some(path) => model.save_with(path, delivery),
        None => model
            .threads
            .inputs
            .check_unchanged()
            .and_then(|()| delivery.commit()),
    }
}

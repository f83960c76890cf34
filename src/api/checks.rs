//! Comparing models.

use super::Source;
use super::destinations::Destinations;
use super::source::Form;
use crate::budget;
use crate::check::{self, ChangeKind, Comparison, Data, InputSizes, Reference};
use crate::conform::{self, Findings};
use crate::data::{Batch, DataFiles};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{Error, ErrorKind, kind_of, printable};
use crate::eval::Runtime;
use crate::ir::Module;
use crate::pipeline::{self, Options, Stage, Threads, Until, platform_of};
use crate::progress::Phase;
use anyhow::Result;
use std::fmt;
use std::path::PathBuf;

/// How to compare two models. Start from [`CheckOptions::default`] and set fields.
///
/// With no gate, [`diff`] fails for any change. With any, only the gates decide.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Makes [`diff`] run both models too. [`verify`] always does.
    pub numeric: bool,
    /// An `.npz` or `.npy` file with the inputs to run on, or a folder of them or of images or sound. By default they are seeded.
    pub data: Option<PathBuf>,
    /// How a TensorFlow model is to be read, and which outputs feed which inputs.
    pub source: Options,
    /// A gate: the signal-to-noise ratio that every output must reach. For [`verify`], the default suits the model's types.
    pub min_snr_db: Option<f64>,
    /// A gate from 0 to 1: the share of top classes that must agree, or the cosine that embeddings must have.
    pub min_agreement: Option<f64>,
    /// A gate: the most Kullback-Leibler divergence that a classifier may have, in nats.
    pub max_divergence: Option<f64>,
    /// A gate: by how many percentage points the second model may be less accurate on the data's labels.
    pub max_accuracy_drop: Option<f64>,
    /// A gate for [`diff`]: the kinds of change that must not occur.
    pub only: Vec<ChangeKind>,
    /// A gate for [`diff`]: by how many percent the second file may be larger.
    pub max_growth: Option<f64>,
    /// Also writes the comparison to this file, as a page.
    pub html: Option<PathBuf>,
    pub(crate) samples: Samples,
}

/// Inputs that a conversion has already read. They serve where there is no `data`.
#[derive(Clone, Default)]
pub(crate) struct Samples(pub Vec<Batch>);

impl fmt::Debug for Samples {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} batches", self.0.len())
    }
}

impl CheckOptions {
    /// `module` is the first model, whose input media files are made for.
    fn batches(&self, module: &Module, comparison: &mut Comparison) -> Result<Vec<Batch>> {
        let Some(path) = &self.data else {
            return Ok(self.samples.0.clone());
        };
        let preprocessing = pipeline::preprocessing(&self.source, module)?;
        DataFiles::at(path, module, &preprocessing, &mut comparison.warnings)?.read_all()
    }

    /// Runs `compare` on an empty comparison of the two sources, with all that comes before and after any check.
    fn run(
        &self,
        sources: [&Source; 2],
        compare: impl FnOnce(&mut Comparison, &Threads) -> Result<()> + Send,
    ) -> Result<Comparison, Error> {
        let mut destinations = Destinations::default();
        destinations.sources.extend(sources);
        destinations.reads("--data", self.data.as_deref());
        destinations.writes("--html", self.html.as_deref());
        destinations.check()?;

        let [first, second] = sources;
        let stamps = first.stamps.joined(&second.stamps);
        let threads = Threads::new(&self.source, first.bytes() + second.bytes(), stamps)?;
        let comparison = threads.run(|| {
            self.check_gates()?;
            let models = sources.map(|source| printable(&source.name.to_string_lossy()));
            let mut comparison = Comparison {
                models,
                ..Comparison::default()
            };
            self.source.monitor().report(Phase::Verifying, 0, None)?;
            compare(&mut comparison, &threads)?;
            budget::check()?;
            Ok(comparison)
        })?;
        if let Some(page) = &self.html {
            comparison.save_html(page)?;
        }
        Ok(comparison)
    }
}

/// How `second` differs from `first`. Both may come from any converter; a TensorFlow model is converted first.
pub fn diff(first: &Source, second: &Source, options: &CheckOptions) -> Result<Comparison, Error> {
    options.run([first, second], |comparison, threads| {
        let before = first.as_file(&options.source, threads)?;
        let after = second.as_file(&options.source, threads)?;
        comparison.bytes = Some([before.bytes, after.bytes]);
        for (name, file) in comparison.models.iter().zip([&before, &after]) {
            let named = |warning: Diagnostic| {
                Diagnostic {
                    message: format!("{name}: {}", warning.message),
                    ..warning
                }
                .printable()
            };
            comparison
                .warnings
                .extend(file.contents.all_warnings().into_iter().map(named));
        }

        let modules = [&before.contents.module, &after.contents.module];
        comparison.changes = check::changes(modules[0], modules[1]);
        // A TensorFlow model has taken the shapes on as it was converted.
        let shapes = match (&first.form, &second.form) {
            (Form::Tflite(_), Form::Tflite(_)) => &options.source.shapes[..],
            _ => &[],
        };
        if options.numeric || options.data.is_some() || options.gates_results() {
            let data = Data {
                batches: &options.batches(modules[0], comparison)?,
                uses_expected_outputs: false,
                ranks_layers: options.html.is_some(),
                shapes,
                feedback: &options.source.feedback,
                runtime: Runtime::of(&platform_of(&options.source)?),
            };
            check::compare_results(&Reference::fixed(modules[0]), modules[1], &data, comparison)?;
        } else if !shapes.is_empty() || !options.source.feedback.is_empty() {
            let idle = diagnostic!(
                NoEffect,
                "--shape and --feedback apply to files only when they are run"
            );
            comparison.warnings.push(idle.remedy("add --numeric"));
        }
        comparison.failures = options.diff_failures(comparison)?;
        Ok(())
    })
}

/// Runs `source`, without any optimization, against the converted `model`. Where the data also has arrays named as
/// outputs, the model's results are compared with those too. The source is read afresh at each size of its open axes.
///
/// ```
/// use tf2lite::{CheckOptions, Options, Quantize, Source};
///
/// let source = Source::open("models/digits")?;
/// let mut options = Options::default();
/// options.quantize = Some(Quantize::Dynamic);
/// let file = Source::from_bytes(source.convert(&options)?.to_bytes())?;
///
/// let mut check = CheckOptions::default();
/// check.data = Some("models/digits-calibration.npz".into());
/// check.min_snr_db = Some(30.0);
/// let comparison = tf2lite::verify(&source, &file, &check)?;
/// assert!(comparison.passed(), "{:?}", comparison.failures);
/// # Ok::<(), tf2lite::Error>(())
/// ```
pub fn verify(
    source: &Source,
    model: &Source,
    options: &CheckOptions,
) -> Result<Comparison, Error> {
    options.run([source, model], |comparison, threads| {
        let file = model.as_file(&options.source, threads)?;
        compare_with_source(source, &file.contents.module, options, comparison)?;

        comparison.failures = options.verify_failures(comparison)?;
        Ok(())
    })
}

fn compare_with_source(
    source: &Source,
    model: &Module,
    options: &CheckOptions,
    comparison: &mut Comparison,
) -> Result<()> {
    let mut legalized = source
        .run(&options.source, Until::EndOf(Stage::Legalize))?
        .module;
    let data = Data {
        batches: &options.batches(&legalized, comparison)?,
        uses_expected_outputs: options.data.is_some(),
        ranks_layers: options.html.is_some(),
        shapes: &[],
        feedback: &options.source.feedback,
        runtime: Runtime::of(&platform_of(&options.source)?),
    };
    let conform = |module: &mut Module| conform::conform(module, &mut Findings::default());

    let mut compare = |module: &Module, is_conformed: bool| {
        let Form::Original(original) = &source.form else {
            return check::compare_results(&Reference::fixed(module), model, &data, comparison);
        };
        let at_sizes = |sizes: &InputSizes| {
            let mut module = pipeline::legalize_at(original, &options.source, sizes)?;
            if is_conformed {
                conform(&mut module)?;
            }
            Ok(module)
        };
        let reference = Reference {
            module,
            at_sizes: Some(&at_sizes),
        };
        check::compare_results(&reference, model, &data, comparison)
    };
    match compare(&legalized, false) {
        // Like the runtime, the evaluator lacks some ops in rare types, which conforming rewrites.
        Err(error) if kind_of(&error) == ErrorKind::Unsupported => {
            conform(&mut legalized).map_err(|_| error)?;
            compare(&legalized, true)
        }
        outcome => outcome,
    }
}

//! Turns the keyword options of the Python functions into the library's. `_options.py` has made their values plain.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::path::{Path, PathBuf};
use tf2lite::{
    Calibration, ChangeKind, CheckOptions, DType, Effort, Metadata, Normalization, Options,
    Outputs, Quantize, Recipe, Target,
};

const PORT_TYPES: &[DType] = &[DType::F32, DType::I8, DType::U8, DType::I16];
/// Options that mean nothing without one of some others.
const NEEDS: [(&str, &[&str]); 7] = [
    ("per_tensor", MODE),
    ("per_tensor_dense", MODE),
    ("block_size", MODE),
    ("keep_float", MODE),
    ("html", MODE),
    ("save_recipe", MODE),
    ("data", &["verify"]),
];
const MODE: &[&str] = &["quantize", "recipe"];
const CONFLICTS: [(&str, &str); 2] = [
    ("no_optimize", "max_rewrites"),
    ("integer_only", "keep_float"),
];

/// The options that have not been taken yet.
pub struct Keywords<'py>(pub Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    pub fn for_convert(self, out: Option<PathBuf>) -> PyResult<(Options, Outputs)> {
        self.check_combinations()?;
        let mut options = self.source()?;
        self.quantization(&mut options)?;
        options.match_interface = self.take("match")?;
        options.max_rewrites = if self.take("no_optimize")? {
            Some(0)
        } else {
            self.take("max_rewrites")?
        };
        options.metadata = self.take::<Option<PathBuf>>("metadata")?.map(metadata);

        let mut outputs = Outputs::default();
        outputs.model = out;
        outputs.c_array = self.take("c_array")?;
        outputs.html = self.take("html")?;
        outputs.recipe = self.take("save_recipe")?;
        outputs.verify = self.take("verify")?;
        outputs.data = self.take("data")?;
        self.finish((options, outputs))
    }

    /// The options, and where to write the page.
    pub fn for_inspect(self) -> PyResult<(Options, Option<PathBuf>)> {
        self.finish((self.source()?, self.take("html")?))
    }

    pub fn for_verify(self) -> PyResult<CheckOptions> {
        self.finish(self.check()?)
    }

    pub fn for_diff(self) -> PyResult<CheckOptions> {
        let mut options = self.check()?;
        options.numeric = self.take("numeric")?;
        options.max_growth = self.take("max_growth")?;
        for kind in self.take::<Vec<String>>("only")? {
            options
                .only
                .push(choice("only", &kind, ChangeKind::ALL, ChangeKind::name)?);
        }
        self.finish(options)
    }

    fn source(&self) -> PyResult<Options> {
        let mut options = Options::default();
        options.inputs = self.take("inputs")?;
        options.outputs = self.take("outputs")?;
        options.shapes = self.take("shape")?;
        options.signatures = self.take("signature")?;
        options.tags = self.take("tags")?;
        options.feedback = self.take("feedback")?;
        options.allow_custom_ops = self.take("allow_custom_ops")?;
        options.allow_flex = self.take("allow_flex")?;
        options.flex_ops = self.take("flex_ops")?;
        options.allow_narrowing = self.take("allow_narrowing")?;
        options.no_composites = self.take("no_composites")?;
        options.target = self.take_choice("target", Target::ALL, Target::name)?;
        options.min_runtime = self.take("min_runtime")?;
        let normalization = self.take::<Option<(Vec<f32>, Vec<f32>)>>("normalize")?;
        options.normalization = normalization.map(|(mean, std)| Normalization { mean, std });
        options.threads = self.take("threads")?;
        options.budget = self.take("budget")?;
        Ok(options)
    }

    fn quantization(&self, options: &mut Options) -> PyResult<()> {
        options.quantize = self.take_choice("quantize", Quantize::ALL, Quantize::name)?;
        options.calibration = self
            .take::<Option<PathBuf>>("calibration")?
            .map(Calibration::from_path);
        options.input_type = self.take_choice("input_type", PORT_TYPES, DType::name)?;
        options.output_type = self.take_choice("output_type", PORT_TYPES, DType::name)?;
        options.per_tensor = self.take("per_tensor")?;
        options.per_tensor_dense = self.take("per_tensor_dense")?;
        options.block_size = self.take("block_size")?;
        options.input_ranges = self.take("input_range")?;
        options.default_range = self.take("default_range")?;
        options.min_snr_db = self.take("min_snr")?;
        options.min_agreement = self.take("min_agreement")?;
        options.max_size = self.take("max_size")?;
        options.minimize_arena = self.take("minimize_arena")?;
        options.max_arena = self.take("max_arena")?;
        options.strip_names = self.take("strip_names")?;
        options.effort = self
            .take_choice("effort", Effort::ALL, Effort::name)?
            .unwrap_or_default();
        options.recipe = self.take::<Option<PathBuf>>("recipe")?.map(recipe);
        options.sparse = self.take("sparse")?;
        options.keep_float = self.take("keep_float")?;
        options.integer_only = self.take("integer_only")?;
        Ok(())
    }

    fn check(&self) -> PyResult<CheckOptions> {
        let mut options = CheckOptions::default();
        options.source = self.source()?;
        options.data = self.take("data")?;
        options.min_snr_db = self.take("min_snr")?;
        options.min_agreement = self.take("min_agreement")?;
        options.max_divergence = self.take("max_divergence")?;
        options.max_accuracy_drop = self.take("max_accuracy_drop")?;
        options.html = self.take("html")?;
        Ok(options)
    }

    fn check_combinations(&self) -> PyResult<()> {
        for (name, needed) in NEEDS {
            let has = |name: &&str| self.0.contains(name).unwrap_or(false);
            if has(&name) && !needed.iter().any(has) {
                return Err(PyValueError::new_err(format!("{name} needs {}", needed[0])));
            }
        }
        for (name, other) in CONFLICTS {
            if self.0.contains(name)? && self.0.contains(other)? {
                return Err(PyValueError::new_err(format!(
                    "{name} cannot go with {other}"
                )));
            }
        }
        Ok(())
    }

    /// The option's value, or the default if it is not given.
    fn take<T: FromPyObjectOwned<'py> + Default>(&self, name: &str) -> PyResult<T> {
        let Some(value) = self.0.get_item(name)? else {
            return Ok(T::default());
        };
        self.0.del_item(name)?;
        value
            .extract()
            .map_err(|_| PyValueError::new_err(format!("{name} cannot be {value:?}")))
    }

    fn take_choice<T: Copy>(
        &self,
        name: &str,
        all: &[T],
        word_for: fn(T) -> &'static str,
    ) -> PyResult<Option<T>> {
        let word: Option<String> = self.take(name)?;
        word.map(|word| choice(name, &word, all, word_for))
            .transpose()
    }

    /// Fails if an option is left that nothing has taken.
    fn finish<T>(&self, options: T) -> PyResult<T> {
        match self.0.keys().iter().next() {
            Some(name) => Err(PyValueError::new_err(format!(
                "this function has no option {name:?}"
            ))),
            None => Ok(options),
        }
    }
}

fn choice<T: Copy>(
    name: &str,
    word: &str,
    all: &[T],
    word_for: fn(T) -> &'static str,
) -> PyResult<T> {
    let chosen = all.iter().copied().find(|&item| word_for(item) == word);
    chosen.ok_or_else(|| {
        let words: Vec<_> = all.iter().copied().map(word_for).collect();
        PyValueError::new_err(format!(
            "{name} cannot be {word:?}; it is one of {}",
            words.join(", ")
        ))
    })
}

/// `given` as text, if it is the JSON itself and not a file's name.
fn inline_json(given: &Path) -> Option<&str> {
    let text = given.to_str()?;
    (text.trim_start().starts_with('{') && !given.exists()).then_some(text)
}

fn metadata(given: PathBuf) -> Metadata {
    inline_json(&given).map_or_else(|| Metadata::from_file(&given), Metadata::from_json)
}

fn recipe(given: PathBuf) -> Recipe {
    inline_json(&given).map_or_else(|| Recipe::from_file(&given), Recipe::from_json)
}

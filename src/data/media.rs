//! Turns image and sound files into a model's input.

mod images;
mod sound;

use super::folder::has_extension;
use super::{Batch, Feedback, fed_types};
use crate::diagnostic::Diagnostic;
use crate::error::{error, listed, printable};
use crate::ir::{Module, Type};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use images::ImageInput;
use sound::SoundInput;
use std::path::{Path, PathBuf};

const IMAGE_EXTENSIONS: &[&str] = &["jpg", "jpeg", "png"];
const SOUND_EXTENSIONS: &[&str] = &["wav"];

/// What the user has said about the way from a file to the model.
#[derive(Clone, Default)]
pub struct Preprocessing {
    pub mean_and_std: Option<[Vec<f32>; 2]>,
    pub sample_rate: Option<u32>,
    /// Of sound.
    pub channels: Option<u32>,
    /// The inputs that it feeds take no file.
    pub feedback: Feedback,
}

pub struct MediaReader {
    input_name: String,
    input: Input,
}

enum Input {
    Image(ImageInput),
    Sound(SoundInput),
}

pub fn is_media(file: &Path) -> bool {
    has_extension(file, IMAGE_EXTENSIONS) || has_extension(file, SOUND_EXTENSIONS)
}

impl MediaReader {
    /// Keeps those of `files` that are of the kind that the model takes. `None` if there are no media among them.
    pub fn new(
        files: &mut Vec<PathBuf>,
        module: &Module,
        preprocessing: &Preprocessing,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Option<MediaReader>> {
        let has = |extensions| files.iter().any(|file| has_extension(file, extensions));
        if !has(IMAGE_EXTENSIONS) && !has(SOUND_EXTENSIONS) {
            return Ok(None);
        }
        let (name, ty) = only_input(module, &preprocessing.feedback)?;
        let takes_images = has(IMAGE_EXTENSIONS) && (images::suits(&ty) || !has(SOUND_EXTENSIONS));
        let extensions = if takes_images {
            IMAGE_EXTENSIONS
        } else {
            SOUND_EXTENSIONS
        };
        files.retain(|file| has_extension(file, extensions));

        let port = Port {
            name: &name,
            ty: &ty,
        };
        let input = if takes_images {
            Input::Image(ImageInput::new(port, preprocessing)?)
        } else {
            Input::Sound(SoundInput::new(
                port,
                preprocessing,
                &files[0],
                diagnostics,
            )?)
        };
        Ok(Some(MediaReader {
            input_name: name,
            input,
        }))
    }

    pub fn read(&self, file: &Path) -> Result<Batch> {
        let bytes = crate::files::map(file)?;
        let samples = match &self.input {
            Input::Image(input) => input.read(&bytes),
            Input::Sound(input) => input.read(&bytes),
        };
        let samples = samples.map_err(|cause| error!(InvalidOptions, "{cause:#}"))?;
        Ok(Batch(vec![(format!("in:{}", self.input_name), samples)]))
    }
}

fn only_input(module: &Module, feedback: &Feedback) -> Result<(String, Type)> {
    let mut inputs = Vec::new();
    if let Some(entry) = module.entries.first() {
        inputs.extend(
            entry
                .inputs
                .iter()
                .cloned()
                .zip(fed_types(&module.graphs[entry.graph])),
        );
    }
    inputs.retain(|(name, _)| !feedback.feeds(name));
    let names = listed(inputs.iter().map(|(name, _)| name));
    let only = inputs.pop().filter(|_| inputs.is_empty());
    only.ok_or_else(|| {
        error!(
            InvalidOptions,
            "images and sound serve a model with one input, and this one has {names}\ngive an .npz file with an array for each"
        )
    })
}

#[derive(Clone, Copy)]
struct Port<'a> {
    name: &'a str,
    ty: &'a Type,
}

impl Port<'_> {
    /// `what` is the kind of file.
    fn misfit(self, what: &str) -> anyhow::Error {
        error!(
            InvalidOptions,
            "input '{}' is {}, which is no shape for {what}\ngive an .npz file with what the app feeds it",
            printable(self.name),
            self.ty
        )
    }
}

/// `(value - mean) / std`, channel by channel.
struct Scaling {
    means: Vec<f32>,
    stds: Vec<f32>,
    dtype: DType,
}

impl Scaling {
    fn new([means, stds]: [Vec<f32>; 2], channels: usize, dtype: DType) -> Result<Scaling> {
        ensure!(
            [&means, &stds]
                .iter()
                .all(|own| [1, channels].contains(&own.len())),
            error!(
                InvalidOptions,
                "--normalize: give one mean and one std, or one for each of the {channels} channels"
            )
        );
        ensure!(
            means.iter().all(|mean| mean.is_finite()) && stds.iter().all(|std| std.is_normal()),
            error!(
                InvalidOptions,
                "--normalize: the numbers must be finite, and no std zero"
            )
        );
        Ok(Scaling { means, stds, dtype })
    }

    /// `values` has the channels last.
    fn apply(&self, shape: &[usize], values: impl Iterator<Item = f32>) -> Tensor {
        let numbers = self.means.iter().cycle().zip(self.stds.iter().cycle());
        let scaled = values
            .zip(numbers)
            .map(|(value, (mean, std))| (value - mean) / std);
        let scaled = scaled.map(|value| {
            if self.dtype.is_float() {
                value
            } else {
                value.round()
            }
        });
        Tensor::from_vec(shape, scaled.collect()).cast(self.dtype)
    }
}

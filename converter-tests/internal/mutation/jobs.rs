//! What is done with a damaged model. It follows from the model's bytes, so that a kept input shows its fault again.

use super::Random;
use crate::error::{Error, ErrorKind};
use crate::tensor::{Tensor, checked_len};
use crate::{
    Array, Calibration, CheckOptions, Model, Options, Quantize, Source, Stage, Target, TensorInfo,
};

const LARGEST_STORED_MODEL: u64 = 16 << 20;
const LARGEST_SAMPLE: usize = 1 << 12;
const SAMPLES: u64 = 3;
/// An unoptimized build would take minutes to spend the whole budget on an endless loop.
const SMALL_BUDGET: f64 = 0.002;
/// The search for precisions may rightly make and run a model hundreds of times.
const CALIBRATION_BUDGET: f64 = SMALL_BUDGET / 8.0;
const MOST_CALIBRATED_OPS: usize = 200;

/// One of the things that users do with a model.
pub struct Job(u32);

impl Job {
    pub fn for_input(bytes: &[u8]) -> Job {
        Job(crc32fast::hash(bytes) % 20)
    }

    pub fn run(self, source: &Source, mut options: Options) -> Result<(), Error> {
        match self.0 {
            0 => options.quantize = Some(Quantize::Float16),
            1 => options.quantize = Some(Quantize::Dynamic),
            2 => options.quantize = Some(Quantize::Int4),
            3 => return calibrate(source, options, Quantize::Int8),
            4 => return calibrate(source, options, Quantize::Int16x8),
            5 => options.target = Some(Target::Gpu),
            6 => options.min_runtime = Some("2.5".into()),
            7 | 8 => return make_c_array(source, options),
            9 => return source.inspect(&options).map(drop),
            10 => return source.graph_text(&options).map(drop),
            11..=13 => return crate::diff(source, source, &running(options)).map(drop),
            14 => return verify(source, options),
            _ => {}
        }
        stored(&source.convert(&options)?).map(drop)
    }
}

/// The file, read back. A model may rightly be huge, and computing its weights would then pass for a hang.
fn stored(model: &Model) -> Result<Source, Error> {
    if model.report().bytes > LARGEST_STORED_MODEL {
        return Err(Error::new(ErrorKind::Unsupported, "it is too large to try"));
    }

    let stored = Source::from_bytes(model.to_bytes())?;
    if let Err(error) = stored.dump(&Options::default(), Stage::Legalize) {
        // Under a cap on memory, the threads of earlier trials may leave no room for new ones.
        if error.kind() == ErrorKind::Io {
            return Err(error);
        }
        let message = format!("the result does not read back: {error}");
        return Err(Error::new(ErrorKind::Internal, message));
    }
    Ok(stored)
}

fn make_c_array(source: &Source, mut options: Options) -> Result<(), Error> {
    options.target = Some(Target::Micro);
    options.minimize_arena = true;
    let model = source.convert(&options)?;
    stored(&model)?;
    model.to_c_array("model.cc").map(drop)
}

fn running(mut options: Options) -> CheckOptions {
    options.budget = Some(SMALL_BUDGET);
    CheckOptions {
        numeric: true,
        source: options,
        ..CheckOptions::default()
    }
}

fn verify(source: &Source, options: Options) -> Result<(), Error> {
    let file = stored(&source.convert(&options)?)?;
    crate::verify(source, &file, &running(options)).map(drop)
}

fn calibrate(source: &Source, mut options: Options, mode: Quantize) -> Result<(), Error> {
    let float = source.convert(&options)?.report().clone();
    if float.ops.values().sum::<usize>() > MOST_CALIBRATED_OPS {
        return Ok(());
    }
    let inputs: Vec<_> = float
        .signatures
        .into_iter()
        .flat_map(|own| own.inputs)
        .collect();
    let samples: Vec<_> = (0..SAMPLES).map(|seed| sample(&inputs, seed)).collect();

    options.calibration = Some(Calibration::from_fn(move || samples.clone().into_iter()));
    options.quantize = Some(mode);
    options.budget = Some(CALIBRATION_BUDGET);
    stored(&source.convert(&options)?).map(drop)
}

fn sample(inputs: &[TensorInfo], seed: u64) -> Result<Vec<(String, Array)>, String> {
    let mut random = Random::new(seed);
    let mut arrays = Vec::new();
    for input in inputs {
        let array =
            random_array(input, &mut random).ok_or("the input is too large, or no number")?;
        arrays.push((input.name.clone(), array));
    }
    Ok(arrays)
}

/// Open sizes become 2, and the numbers lie between -1 and 2.
fn random_array(input: &TensorInfo, random: &mut Random) -> Option<Array> {
    let sizes = input.shape.iter().flatten();
    let shape: Vec<_> = sizes.map(|&size| size.try_into().unwrap_or(2)).collect();
    let len = checked_len(&shape).ok()?;
    if len > LARGEST_SAMPLE || input.dtype.size() == 0 {
        return None;
    }

    let values = (0..len).map(|_| random.below(300) as f32 / 100.0 - 0.99);
    let tensor = Tensor::from_vec(&shape, values.collect()).cast(input.dtype);
    Array::new(input.dtype, &shape, tensor.bytes().into()).ok()
}

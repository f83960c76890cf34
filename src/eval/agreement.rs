//! How closely one tensor follows another, and one model's outputs another's.

mod classes;
mod columns;
mod detections;
mod embeddings;
mod figure;
mod kinds;
mod outputs;

pub use figure::{COLLAPSE_DB, Figure, Standard, ratio_text};
pub use kinds::{OutputKind, output_kinds};
pub use outputs::{OutputPair, Outputs};

use crate::tensor::{DType, Tensor};

/// Sums that add up over samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    signal: f64,
    noise: f64,
    pub max_error: f64,
}

impl Noise {
    pub const APART: Noise = Noise {
        signal: 0.0,
        noise: f64::INFINITY,
        max_error: f64::INFINITY,
    };

    /// NaN agrees with NaN, and an infinity with itself. Tensors of different shapes are infinitely far apart.
    pub fn between(wanted: &Tensor, found: &Tensor) -> Noise {
        if wanted.shape() != found.shape() || wanted.dtype().size().min(found.dtype().size()) == 0 {
            return if wanted == found {
                Noise::default()
            } else {
                Noise::APART
            };
        }
        if [wanted, found]
            .iter()
            .all(|tensor| tensor.dtype() == DType::F32)
            && let Some(noise) = Noise::between_finite(&wanted.values(), &found.values())
        {
            return noise;
        }
        let parts = |tensor: &Tensor| match tensor.dtype() {
            dtype if dtype.is_complex() => tensor
                .cast(DType::C128)
                .bytes()
                .as_chunks()
                .0
                .iter()
                .map(|&part| f64::from_le_bytes(part))
                .collect(),
            _ => tensor.values::<f64>().into_owned(),
        };
        parts(wanted)
            .into_iter()
            .zip(parts(found))
            .map(|(wanted, found)| Noise::of_element(wanted, found))
            .fold(Noise::default(), Noise::plus)
    }

    fn of_element(wanted: f64, found: f64) -> Noise {
        match (wanted - found).abs() {
            error if error.is_finite() => Noise {
                signal: wanted * wanted,
                noise: error * error,
                max_error: error,
            },
            _ if wanted == found || (wanted.is_nan() && found.is_nan()) => Noise::default(),
            _ => Noise::APART,
        }
    }

    /// The usual case, in lanes that vectorize. `None` if any value is infinite or NaN.
    fn between_finite(wanted: &[f32], found: &[f32]) -> Option<Noise> {
        const LANES: usize = 8;
        let [mut signal, mut noise, mut most] = [[0.0; LANES]; 3];
        let ((wanted, wanted_rest), (found, found_rest)) =
            (wanted.as_chunks::<LANES>(), found.as_chunks::<LANES>());
        let rest = [wanted_rest, found_rest]
            .map(|rest| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0)));
        for (wanted, found) in wanted.iter().zip(found).chain([(&rest[0], &rest[1])]) {
            for lane in 0..LANES {
                let value = f64::from(wanted[lane]);
                let error = (value - f64::from(found[lane])).abs();
                signal[lane] += value * value;
                noise[lane] += error * error;
                most[lane] = if error > most[lane] {
                    error
                } else {
                    most[lane]
                };
            }
        }
        let lanes = (0..LANES).map(|lane| Noise {
            signal: signal[lane],
            noise: noise[lane],
            max_error: most[lane],
        });
        lanes
            .reduce(Noise::plus)
            .filter(|sum| sum.noise.is_finite())
    }

    pub fn plus(self, other: Noise) -> Noise {
        Noise {
            signal: self.signal + other.signal,
            noise: self.noise + other.noise,
            max_error: self.max_error.max(other.max_error),
        }
    }

    /// The signal-to-noise ratio in decibels: infinite for equal tensors.
    pub fn snr_db(self) -> f64 {
        if self.noise == 0.0 {
            f64::INFINITY
        } else {
            10.0 * (self.signal / self.noise).log10()
        }
    }
}

/// How many of some things are wrong, where nearly right is no better than wrong: detections, or class numbers.
#[derive(Clone, Copy, Debug, Default)]
struct Misses {
    missed: f64,
    total: f64,
}

impl Misses {
    fn plus(self, other: Misses) -> Misses {
        Misses {
            missed: self.missed + other.missed,
            total: self.total + other.total,
        }
    }

    /// The share that is missed counts as a relative error: one in ten is 20 dB, and one in a hundred 40.
    fn snr_db(self) -> f64 {
        if self.missed == 0.0 {
            f64::INFINITY
        } else {
            20.0 * (self.total / self.missed).max(1.0).log10()
        }
    }
}

/// Whether the elements are real numbers, which `Tensor::values` gives without loss.
fn holds_numbers(tensor: &Tensor) -> bool {
    tensor.dtype().size() > 0 && !tensor.dtype().is_complex()
}

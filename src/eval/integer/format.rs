//! Going between stored integers and steps.

use crate::schema::Activation;
use crate::tensor::{DType, Element, Quantization, Tensor, map_vectorized};
use anyhow::{Result, ensure};

/// How an activation is stored.
#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    pub dtype: DType,
    pub scale: f32,
    pub zero_point: i32,
}

impl Format {
    /// `None` unless it has one scale and is of a dtype that kernels compute with.
    pub fn new(dtype: DType, quantization: &Quantization) -> Option<Format> {
        let (&[scale], &[zero_point]) = (&quantization.scales[..], &quantization.zero_points[..])
        else {
            return None;
        };
        let (lowest, highest) = dtype.limits();
        let is_usable = matches!(dtype, DType::I8 | DType::U8 | DType::I16)
            && scale > 0.0
            && scale.is_finite()
            && (lowest..=highest).contains(&zero_point);
        is_usable.then_some(Format {
            dtype,
            scale,
            zero_point: zero_point as i32,
        })
    }

    pub fn lowest(self) -> i32 {
        self.dtype.limits().0 as i32
    }

    pub fn highest(self) -> i32 {
        self.dtype.limits().1 as i32
    }

    pub fn bits(self) -> u32 {
        8 * self.dtype.size() as u32
    }

    /// The real number that a stored integer stands for.
    pub fn real(self, stored: i32) -> f32 {
        self.scale * (stored - self.zero_point) as f32
    }
}

pub struct Stored {
    pub tensor: Tensor,
    pub format: Format,
}

impl Stored {
    pub fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    pub fn steps(&self) -> Vec<i32> {
        let zero_point = self.format.zero_point;
        map_integers(&self.tensor, move |stored| stored - zero_point)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Stored {
        Stored {
            tensor: self.tensor.broadcast(shape),
            format: self.format,
        }
    }
}

/// Applies `f` to each element of a tensor whose integers fit 32 bits.
pub fn map_integers<T: Clone + Default>(tensor: &Tensor, f: impl Fn(i32) -> T) -> Vec<T> {
    fn each<E: Element + Into<i32>, T: Clone + Default>(
        tensor: &Tensor,
        f: impl Fn(i32) -> T,
    ) -> Vec<T> {
        map_vectorized(&tensor.values::<E>(), move |stored| f(stored.into()))
    }
    match tensor.dtype() {
        DType::I8 | DType::I4 => each::<i8, T>(tensor, f),
        DType::U8 => each::<u8, T>(tensor, f),
        DType::I16 => each::<i16, T>(tensor, f),
        _ => each::<i32, T>(tensor, f),
    }
}

/// A result's format, and the stored integers that it is clamped to.
#[derive(Clone, Copy)]
pub struct Output {
    pub format: Format,
    lowest: i32,
    highest: i32,
}

impl Output {
    pub fn whole(format: Format) -> Output {
        Output {
            format,
            lowest: format.lowest(),
            highest: format.highest(),
        }
    }

    pub fn activated(format: Format, activation: Activation) -> Result<Output> {
        match activation {
            Activation::Relu => Output::between(format, 0.0, None),
            Activation::Relu6 => Output::between(format, 0.0, Some(6.0)),
            Activation::ReluN1To1 => Output::between(format, -1.0, Some(1.0)),
            _ => Ok(Output::whole(format)),
        }
    }

    pub fn between(format: Format, low: f32, high: Option<f32>) -> Result<Output> {
        let stored = |real: f32| {
            let steps = (real / format.scale).round();
            ensure!(
                steps.abs() <= i32::MAX as f32,
                "the kernel fails, since the bound {real} of its activation is more steps than int32 holds"
            );
            let stored = (steps as i32).saturating_add(format.zero_point);
            Ok(stored.clamp(format.lowest(), format.highest()))
        };
        Ok(Output {
            format,
            lowest: stored(low)?,
            highest: high.map_or(Ok(format.highest()), stored)?,
        })
    }

    #[inline(always)]
    pub fn stored(self, steps: i32) -> i32 {
        steps
            .wrapping_add(self.format.zero_point)
            .max(self.lowest)
            .min(self.highest)
    }

    /// The result from its steps.
    pub fn store(self, shape: &[usize], steps: impl IntoIterator<Item = i32>) -> Tensor {
        let stored = steps.into_iter().map(|steps| self.stored(steps));
        match self.format.dtype {
            DType::I8 => Tensor::from_vec(shape, stored.map(|value| value as i8).collect()),
            DType::U8 => Tensor::from_vec(shape, stored.map(|value| value as u8).collect()),
            _ => Tensor::from_vec(shape, stored.map(|value| value as i16).collect()),
        }
    }

    /// The result of an elementwise function from steps to steps.
    pub fn map(self, input: &Stored, f: impl Fn(i32) -> i32) -> Tensor {
        let Format { zero_point, .. } = input.format;
        let lowest = input.format.lowest();
        let possible = lowest..input.format.highest() + 1;
        if input.tensor.len() < possible.len() {
            return self.store(input.shape(), input.steps().into_iter().map(f));
        }

        let table: Vec<_> = possible.map(|stored| f(stored - zero_point)).collect();
        let results = map_integers(&input.tensor, |stored| table[(stored - lowest) as usize]);
        self.store(input.shape(), results)
    }
}

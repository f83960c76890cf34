//! Seeded inputs, for comparing two models when the user gives no data.

use crate::eval::Random;
use crate::ir::{Graph, Type, Value};
use crate::schema::Code;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Result, bail};

/// A range below this comes from blank calibration data. Drawing from it would hide that fault.
const LEAST_RANGE: f32 = 1e-5;

/// Sizes for the open axes of all inputs. They go by the axis, since inputs often have to agree in their batch or length.
#[derive(Clone, Copy)]
pub struct OpenSizes {
    first: usize,
    second: usize,
    /// How much larger each further axis is than the one before.
    step: usize,
}

impl OpenSizes {
    /// Odd and even, equal and unequal. The first two survive the strides of an image network.
    pub const USUAL: &[OpenSizes] = &[
        OpenSizes::new(1, 32, 0),
        OpenSizes::new(3, 33, 2),
        OpenSizes::new(2, 6, 4),
        OpenSizes::new(5, 5, 0),
        OpenSizes::new(12, 12, 0),
        OpenSizes::new(7, 1, 0),
    ];
    /// For a model that takes few of those, because it needs large sizes or multiples.
    pub const LARGE: &[OpenSizes] = &[
        OpenSizes::new(1, 64, 32),
        OpenSizes::new(1, 224, 0),
        OpenSizes::new(32, 32, 0),
        OpenSizes::new(210, 4, 0),
        OpenSizes::new(480, 4, 0),
    ];

    const fn new(first: usize, second: usize, step: usize) -> OpenSizes {
        OpenSizes {
            first,
            second,
            step,
        }
    }

    pub fn shape_for(self, ty: &Type) -> Vec<usize> {
        let size_of_axis = |(axis, size): (usize, i64)| match usize::try_from(size) {
            Ok(known) => known,
            Err(_) if axis == 0 => self.first,
            Err(_) => self.second + self.step * (axis - 1),
        };
        let sizes = ty.sizes().unwrap_or_default();
        sizes.into_iter().enumerate().map(size_of_axis).collect()
    }
}

pub struct Inventor {
    random: Random,
    /// Whether to draw no negative floats, of which a logarithm or a root makes NaN.
    pub avoids_negatives: bool,
}

impl Inventor {
    pub fn seeded() -> Inventor {
        Inventor {
            random: Random::new(1),
            avoids_negatives: false,
        }
    }

    /// Values for an input of two models: floats from -1 to 1, or the whole range that a model quantizes them to, and
    /// integers that are safe as indices.
    pub fn input(
        &mut self,
        inputs: [(&Graph, Value); 2],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        let len = checked_len(shape)?;
        crate::budget::admit_run_bytes(0, (len * dtype.size().max(size_of::<f32>())) as u64)?;
        let quantized = inputs
            .into_iter()
            .find_map(|(graph, input)| quantized_range(graph, input));
        let [mut low, high] = match dtype {
            DType::String => return Tensor::checked_zeros(dtype, shape),
            DType::Resource | DType::Variant => bail!("a {dtype} input cannot be invented"),
            DType::U8 => [0.0, 256.0],
            _ if dtype.is_float() => quantized.unwrap_or([-1.0, 1.0]),
            _ if dtype.is_complex() => [-1.0, 1.0],
            _ => [0.0, 2.0],
        };
        if self.avoids_negatives {
            low = low.max(0.0);
        }

        let draws = (0..len).map(|_| low + (high - low) * self.random.uniform());
        let mut values = Tensor::from_vec(shape, draws.collect());
        if dtype == DType::Bool {
            // Only a whole zero is false.
            values = values.cast(DType::U8);
        }
        Ok(values.cast(dtype))
    }
}

/// The real values that an input can hold, if it is quantized or is only ever read by QUANTIZE.
fn quantized_range(graph: &Graph, input: Value) -> Option<[f32; 2]> {
    let stored = stored_form(graph, input)?;
    let [low, high] = graph.quantization(stored)?.bounds(graph.dtype(stored));
    (high - low > LEAST_RANGE).then_some([low, high])
}

fn stored_form(graph: &Graph, input: Value) -> Option<Value> {
    if graph.quantization(input).is_some() {
        return Some(input);
    }
    let readers: Vec<_> = graph.users(input).map(|user| graph.op(user)).collect();
    if readers.iter().any(|op| op.code != Code::Quantize) {
        return None;
    }
    readers.first()?.outputs.first().copied()
}

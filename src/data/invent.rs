//! Seeded inputs, for comparing two models when the user gives no data.

use super::fed_type;
use crate::eval::Random;
use crate::ir::{Graph, Type, Value};
use crate::schema::Code;
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Result, bail};

/// Large enough to survive the strides of an image network.
const OPEN_SIZE: usize = 32;
/// A range below this comes from blank calibration data. Drawing from it would hide that fault.
const LEAST_RANGE: f32 = 1e-5;

/// Values for an input of two models: floats from -1 to 1, or the whole range that a model quantizes them to, and
/// integers that are safe as indices. The second model fixes the sizes that the first leaves open.
pub fn invented(inputs: [(&Graph, Value); 2], random: &mut Random) -> Result<Tensor> {
    let [first, second] = inputs.map(|(graph, input)| fed_type(graph, input));
    let dtype = first.dtype;
    let shape = shape_for(&first.merge(&second.with_dtype(dtype)).unwrap_or(first));
    let len = checked_len(&shape)?;

    let quantized = inputs
        .into_iter()
        .find_map(|(graph, input)| quantized_range(graph, input));
    let [low, high] = match dtype {
        DType::String => return Ok(Tensor::zeros(dtype, &shape)),
        DType::Resource | DType::Variant => bail!("a {dtype} input cannot be invented"),
        DType::U8 => [0.0, 256.0],
        _ if dtype.is_float() => quantized.unwrap_or([-1.0, 1.0]),
        _ if dtype.is_complex() => [-1.0, 1.0],
        _ => [0.0, 2.0],
    };

    let draws = (0..len).map(|_| low + (high - low) * random.uniform());
    let mut values = Tensor::from_vec(&shape, draws.collect());
    if dtype == DType::Bool {
        // Only a whole zero is false.
        values = values.cast(DType::U8);
    }
    Ok(values.cast(dtype))
}

fn shape_for(ty: &Type) -> Vec<usize> {
    let size_of_axis = |(axis, size): (usize, i64)| match usize::try_from(size) {
        Ok(known) => known,
        Err(_) if axis == 0 => 1,
        Err(_) => OPEN_SIZE,
    };
    let sizes = ty.sizes().unwrap_or_default();
    sizes.into_iter().enumerate().map(size_of_axis).collect()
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

//! What the newest runtime takes on a CPU, and the op version that each kernel has.

use super::{Usage, hybrid, integer};
use crate::ir::{Graph, Op, STATED_VERSION};
use crate::ops::{self, Limit, RealOp, Row, Site};
use crate::schema::Code;
use crate::tensor::DType;

const XNNPACK_MAX_RANK: usize = 6;
/// The version from which the int8 MUL takes a multiplier of 1 or more.
const MUL_THAT_SCALES_UP: u32 = 3;

/// Why the newest runtime cannot run an op. A file's word is taken for an op whose version it states.
pub fn runtime_limit(graph: &Graph, op: &Op) -> Option<Limit> {
    if stated_version(op).is_some() {
        return None;
    }
    let Some(row) = ops::known_row(op.code) else {
        return Some(Limit::Absent);
    };
    if !graph.is_quantized(op) {
        return float_limit(row, &Site::of(graph, op));
    }
    let real = RealOp::of(graph, op);
    float_limit(row, &real.site()).or_else(|| quantized_version(row, &Usage::of(graph, op)).err())
}

fn float_limit(row: &Row, site: &Site) -> Option<Limit> {
    row.exceeded_limit(site)
        .or_else(|| xnnpack_limit(row, site))
}

/// XNNPACK leaves most ops with too many axes to the built-in kernels. These it takes, and then fails to load the model.
fn xnnpack_limit(row: &Row, site: &Site) -> Option<Limit> {
    use Code::*;
    let is_constant = |operand| site.input(operand).constant.is_some();
    let is_taken = match row.code {
        Concatenation | FullyConnected | Softmax => true,
        Sum | Mean | ReduceMax | ReduceMin => is_constant(1),
        Split => is_constant(0),
        _ => false,
    };
    if !is_taken {
        return None;
    }
    let data = site.ty(row.data.start);
    let is_too_deep = data.dtype == DType::F32 && data.rank() > Some(XNNPACK_MAX_RANK);
    is_too_deep.then_some(Limit::Rank(XNNPACK_MAX_RANK))
}

/// The lowest op version whose kernel runs the op.
pub fn version(graph: &Graph, op: &Op) -> u32 {
    if let Some(version) = stated_version(op) {
        return version;
    }
    match ops::known_row(op.code) {
        Some(row) if graph.is_quantized(op) => {
            quantized_version(row, &Usage::of(graph, op)).unwrap_or(1)
        }
        Some(row) => row.needed_version(&Site::of(graph, op)),
        None => 1,
    }
}

fn stated_version(op: &Op) -> Option<u32> {
    Some(op.attrs.get(STATED_VERSION) as u32).filter(|&version| version > 0)
}

fn quantized_version(row: &Row, usage: &Usage) -> Result<u32, Limit> {
    let by_options = row.needed_version(&RealOp::of(usage.graph, usage.op).site());
    let by_types = match usage.op.code {
        Code::Quantize if usage.result_dtype() == Some(DType::I16) => 2,
        Code::Quantize | Code::Custom => 1,
        Code::Dequantize => dequantize_version(usage),
        _ if usage.is_hybrid() => hybrid::version(usage).ok_or(Limit::Hybrid)?,
        _ => integer_version(row, usage)?,
    };
    Ok(by_types.max(by_options))
}

fn dequantize_version(usage: &Usage) -> u32 {
    match usage.dtype(0) {
        Some(dtype) if dtype.is_packed() => 6,
        _ if usage
            .quantization(0)
            .is_some_and(|stored| stored.is_per_channel()) =>
        {
            5
        }
        Some(DType::U8) => 1,
        Some(DType::I8) => 2,
        _ => 3,
    }
}

fn integer_version(row: &Row, usage: &Usage) -> Result<u32, Limit> {
    // A layer's weights may be narrower than its input, which is what picks the kernel.
    let input = row.roles.input.and_then(|operand| usage.operand(operand));
    let data = input.or_else(|| {
        usage
            .tensors()
            .find(|&value| usage.graph.ty(value).is_quantized())
    });
    let dtype = data.map_or(DType::F32, |data| usage.graph.dtype(data));
    if usage.op.code == Code::Mul && dtype == DType::I8 && product_scale(usage) >= Some(1.0) {
        return Ok(MUL_THAT_SCALES_UP);
    }
    if row.roles.as_layer().is_some() && usage.dtype(row.roles.weights.start) == Some(DType::I4) {
        return integer::version_with_int4(usage, dtype).ok_or(Limit::Quantized(DType::I4));
    }
    if let Some(version) = integer::version(usage.op.code, dtype) {
        return Ok(version);
    }

    // A kernel that only copies takes quantized elements wherever it takes plain ones of their dtype.
    let site = Site::of(usage.graph, usage.op);
    if ops::only_moves(usage.op.code) && row.exceeded_limit(&site).is_none() {
        return Ok(row.needed_version(&site));
    }
    Err(Limit::Quantized(dtype))
}

/// What a MUL multiplies the product of its stored operands by.
fn product_scale(usage: &Usage) -> Option<f32> {
    let scale = |value| usage.graph.quantization(value)?.scales.first().copied();
    Some(scale(usage.operand(0)?)? * scale(usage.operand(1)?)? / scale(usage.result()?)?)
}

//! Replaces ops that have no integer kernel, or no safe one, by equal ones that have.

use super::{long_rows, mean_square, planes};
use crate::ir::{Graph, Op, OpId, Value, attrs};
use crate::kernels::{Platform, Quirk, runtime_limit};
use crate::ops::{self, Builder, Class};
use crate::quantize::sites::is_float;
use crate::quantize::sums;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::Result;

/// `may_round` tells the ops with one result that are to be quantized.
pub fn substitute(
    graph: &mut Graph,
    dtype: DType,
    platform: &Platform,
    may_round: impl Fn(&Op) -> bool,
) -> Result<()> {
    for id in graph.op_ids().collect::<Vec<_>>() {
        if graph.op(id).outputs.len() == 1 && may_round(graph.op(id)) {
            substitute_op(graph, id, dtype, platform)?;
        }
    }
    // Not every device or old runtime multiplies int16 matrices.
    if dtype == DType::I16 && !platform.is_restricted() {
        for id in graph.op_ids().collect::<Vec<_>>() {
            if !graph.is_erased(id) && graph.op(id).code == Code::Mean && may_round(graph.op(id)) {
                mean_square::sum_in_product(graph, id, &may_round)?;
            }
        }
    }

    Ok(())
}

/// Returns whether it has replaced the op.
pub fn substitute_op(
    graph: &mut Graph,
    id: OpId,
    dtype: DType,
    platform: &Platform,
) -> Result<bool> {
    let op = graph.op(id);
    if !graph.is_ordinary(op) || !matches!(op.outputs[..], [only] if is_float(graph, only)) {
        return Ok(false);
    }
    if platform.has_quirk(Quirk::LookupTableDropsAxes) {
        match_ranks(&mut Builder::before(graph, id), id)?;
    }
    let op = graph.op(id).clone();
    Builder::try_replace(graph, id, |b| runnable_form(b, &op, dtype, platform))
}

fn runnable_form(
    b: &mut Builder,
    op: &Op,
    dtype: DType,
    platform: &Platform,
) -> Result<Option<Vec<Value>>> {
    let Some(result) = equal_form(b, op, dtype, platform)? else {
        return Ok(None);
    };
    let all_run = b
        .new_ops()
        .into_iter()
        .all(|id| runtime_limit(b, b.op(id)).is_none());
    if !b.is_new(result) || !all_run {
        return Ok(None);
    }
    if let Some(name) = b.value_name(op.output()).map(Into::into) {
        b.set_value_name(result, name);
    }
    Ok(Some(vec![result]))
}

/// Gives the computed operand of an elementwise op the axes that its other operand, a single number, would add.
fn match_ranks(b: &mut Builder, id: OpId) -> Result<()> {
    let op = b.op(id).clone();
    if op.inputs.len() != 2 || ops::row(op.code)?.class != Class::Elementwise {
        return Ok(());
    }
    let missing_axes = |operand: usize| {
        let number = b
            .as_constant(op.inputs[1 - operand])
            .filter(|constant| constant.len() == 1)?;
        let missing = number
            .rank()
            .checked_sub(b.ty(op.inputs[operand]).rank()?)?;
        Some((operand, missing))
    };
    let Some((operand, missing)) = (0..2).find_map(missing_axes) else {
        return Ok(());
    };

    let mut inputs = op.inputs.clone();
    for _ in 0..missing {
        inputs[operand] = b.expand_dims(inputs[operand], 0)?;
    }
    b.set_inputs(id, &inputs);
    Ok(())
}

fn equal_form(
    b: &mut Builder,
    op: &Op,
    dtype: DType,
    platform: &Platform,
) -> Result<Option<Value>> {
    let is_int16 = dtype == DType::I16;
    let form = match (op.code, &op.inputs[..]) {
        (Code::Square, &[x]) => b.mul(x, x)?,
        (Code::Neg, &[x]) => b.mul(x, -1.0)?,
        (Code::AddN, &[first, ref others @ ..]) => others
            .iter()
            .try_fold(first, |sum, &term| b.add(sum, term))?,
        (Code::ZerosLike, &[x]) => {
            let operands = [b.shape(x)?, b.scalar_like(x, 0.0)];
            b.apply(Code::Fill, &operands)?
        }
        (Code::Cast, &[mask]) if b.dtype(mask) == DType::Bool => {
            let one = b.scalar(DType::F32, 1.0);
            let zero = b.scalar(DType::F32, 0.0);
            b.select(mask, one, zero)?
        }
        (Code::Div, &[x, divisor])
            if let Some(factors) = b.as_constant(divisor).and_then(reciprocals) =>
        {
            let operands = [x, b.constant(factors)];
            b.emit(
                Code::Mul,
                &operands,
                attrs![FUSED_ACTIVATION_FUNCTION = op.attrs.get(FUSED_ACTIVATION_FUNCTION)],
            )?
        }
        // The kernel sums in 64 bits only if it has a bias, which is then of that type.
        (Code::FullyConnected, &[x, weights] | &[x, weights, Value::ABSENT])
            if is_int16
                && let Some(&[units, depth]) = b.ty(weights).shape().as_deref()
                && sums::needs_wide_sums(depth) =>
        {
            let bias = b.constant(Tensor::zeros(DType::F32, &[units]));
            b.emit(op.code, &[x, weights, bias], op.attrs.clone())?
        }
        (Code::SquaredDifference, &[x, y]) if is_int16 => {
            let difference = b.sub(x, y)?;
            b.mul(difference, difference)?
        }
        (Code::HardSwish, &[x]) if is_int16 => {
            let operands = [x, b.scalar_like(x, 3.0)];
            let gate = b.emit(
                Code::Add,
                &operands,
                attrs![FUSED_ACTIVATION_FUNCTION = Activation::Relu6],
            )?;
            let gated = b.mul(x, gate)?;
            b.mul(gated, 1.0 / 6.0)?
        }
        (Code::Sum | Code::Mean, _)
            if !is_int16 && platform.has_quirk(Quirk::LongRowSumsOverflow) =>
        {
            return long_rows::with_last_axis(b, op);
        }
        (Code::Conv3d, _) => return planes::flat_convolution(b, op),
        (Code::ReluN1To1, &[x]) if is_int16 => b.clamp(x, -1.0, 1.0)?,
        (Code::Relu0To1, &[x]) if is_int16 => b.clamp(x, 0.0, 1.0)?,
        _ => return Ok(None),
    };
    Ok(Some(form))
}

fn reciprocals(divisor: &Tensor) -> Option<Tensor> {
    let factors: Vec<_> = divisor
        .values::<f32>()
        .iter()
        .map(|value| value.recip())
        .collect();
    factors
        .iter()
        .all(|factor| factor.is_normal())
        .then(|| Tensor::from_vec(divisor.shape(), factors))
}

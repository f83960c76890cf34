//! Replaces ops that have no integer kernel by equal ones that have.

use super::Settings;
use super::kernels::is_float;
use super::weight_only::replace;

use crate::ir::{Graph, Op, OpId, Value, attrs};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::Result;

pub fn substitute(
    graph: &mut Graph,
    dtype: DType,
    settings: &Settings,
    is_exact: impl Fn(Value) -> bool,
) -> Result<()> {
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id);
        let &[old] = &op.outputs[..] else { continue };
        if op.is_pinned() || settings.keeps_float(op) || !is_float(graph, old) || is_exact(old) {
            continue;
        }
        match_ranks(&mut Builder::before(graph, id), id)?;
        let (op, mark) = (graph.op(id).clone(), graph.op_capacity());
        let Some(new) = equal_form(&mut Builder::before(graph, id), &op, dtype)? else {
            continue;
        };
        let runs = |id| {
            let op = graph.op(id);
            ops::row(op.code).is_ok_and(|row| row.exceeded_limit(&Site::of(graph, op)).is_none())
        };
        if graph
            .producer(new)
            .is_some_and(|producer| producer.index() >= mark)
            && graph.ops_since(mark).all(runs)
        {
            graph.fact_mut(new).ty = graph.ty(old).clone();
            replace(graph, id, new);
        } else {
            graph.ops_since(mark).rev().for_each(|id| graph.erase(id));
        }
    }
    Ok(())
}

/// XNNPACK may make a lookup table of an int8 op with one constant number, and then forgets the axes that it adds.
fn match_ranks(b: &mut Builder, id: OpId) -> Result<()> {
    let op = b.op(id).clone();
    if op.inputs.len() != 2 || ops::row(op.code)?.class != Class::Elementwise {
        return Ok(());
    }
    let number_rank = |value| {
        b.as_constant(value)
            .filter(|constant| constant.len() == 1)
            .map(Tensor::rank)
    };
    let missing = |own: usize| {
        Some((
            own,
            number_rank(op.inputs[1 - own])?.checked_sub(b.ty(op.inputs[own]).rank()?)?,
        ))
    };
    if let Some((own, missing)) = (0..2).find_map(missing) {
        let mut inputs = op.inputs.clone();
        inputs[own] = (0..missing).try_fold(inputs[own], |x, _| b.expand_dims(x, 0))?;
        b.set_inputs(id, &inputs);
    }
    Ok(())
}

fn equal_form(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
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
            let [one, zero] = [1.0, 0.0].map(|number| b.scalar(DType::F32, number));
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

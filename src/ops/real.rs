//! A quantized op as the op on real numbers that it stands for. Rows describe only that one: the two have the same
//! shapes and the same limits on ranks and options.

use super::Site;
use crate::ir::{Fact, Graph, INTERMEDIATES, Op, Type, Value};
use crate::tensor::{DType, Tensor};

pub struct RealOp<'a> {
    op: &'a Op,
    operands: Vec<Option<Fact>>,
    pub results: Vec<Type>,
}

impl<'a> RealOp<'a> {
    pub fn of(graph: &Graph, op: &'a Op) -> RealOp<'a> {
        let operand =
            |&input: &Value| (input != Value::ABSENT).then(|| real_fact(graph.fact(input)));
        let result_count = op
            .outputs
            .len()
            .saturating_sub(op.attrs.get(INTERMEDIATES) as usize);
        let results = op.outputs[..result_count]
            .iter()
            .map(|&output| real_type(graph.ty(output)));
        RealOp {
            op,
            operands: op.inputs.iter().map(operand).collect(),
            results: results.collect(),
        }
    }

    pub fn site(&self) -> Site<'_> {
        Site {
            attrs: &self.op.attrs,
            inputs: self.operands.iter().map(Option::as_ref).collect(),
            outputs: self.results.iter().collect(),
        }
    }
}

fn real_type(ty: &Type) -> Type {
    if ty.is_quantized() {
        ty.with_dtype(DType::F32)
    } else {
        ty.clone()
    }
}

/// Stored weights stay constant, but their values are not restored: no shape and no limit depends on them.
fn real_fact(fact: &Fact) -> Fact {
    match &fact.constant {
        _ if !fact.ty.is_quantized() => fact.clone(),
        Some(stored) => Tensor::zeros(DType::F32, stored.shape()).into(),
        None => real_type(&fact.ty).into(),
    }
}

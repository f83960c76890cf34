//! A value whose broadcast is put off.
//!
//! StableHLO broadcasts every operand of an elementwise op to the whole shape, where TFLite's kernels do so themselves.
//! So a broadcast is written only once some other op needs it. A bias then stays a vector, and open sizes need no proof
//! that they are equal.

use crate::compose::prelude::*;

#[derive(Clone, Copy)]
pub struct Array {
    pub source: Value,
    /// The int32 vector that `source` is yet to be broadcast to.
    pub shape: Option<Value>,
}

impl From<Value> for Array {
    fn from(source: Value) -> Array {
        Array {
            source,
            shape: None,
        }
    }
}

impl Array {
    /// A constant of equal elements is a broadcast of one.
    pub fn new(b: &mut Builder, value: Value) -> Array {
        let splat = b
            .as_constant(value)
            .filter(|tensor| tensor.len() > 1)
            .and_then(Tensor::splat_element);
        match (splat, b.ty(value).sizes()) {
            (Some(element), Some(sizes)) => Array {
                source: b.constant(element),
                shape: Some(b.ints(&sizes)),
            },
            _ => value.into(),
        }
    }

    pub fn broadcast(b: &Builder, source: Value, shape: Value) -> Array {
        let own = b
            .ty(source)
            .dims
            .as_ref()
            .map(|dims| dims.iter().copied().map(Some).collect());
        let is_whole = own.is_some() && b.fact(shape).elements() == own;
        Array {
            source,
            shape: (!is_whole).then_some(shape),
        }
    }

    /// The result of an elementwise op of `rank` axes. Operands of a lower rank are scalars, as a clamp's bounds may be.
    pub fn elementwise(b: &Builder, result: Value, operands: &[Array], rank: usize) -> Array {
        let is_whole =
            |operand: &Array| operand.shape.is_none() && b.ty(operand.source).rank() >= Some(rank);
        match operands.iter().find_map(|operand| operand.shape) {
            Some(shape) if !operands.iter().any(is_whole) => Array::broadcast(b, result, shape),
            _ => result.into(),
        }
    }

    pub fn value(self, b: &mut Builder) -> Result<Value> {
        self.shape
            .map_or(Ok(self.source), |shape| b.broadcast_to(self.source, shape))
    }

    pub fn values(b: &mut Builder, arrays: &[Array]) -> Result<Vec<Value>> {
        arrays.iter().map(|array| array.value(b)).collect()
    }

    pub fn all(values: impl IntoIterator<Item = Value>) -> Vec<Array> {
        values.into_iter().map(Array::from).collect()
    }
}

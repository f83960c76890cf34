//! Conversions between dtypes.

use crate::legalize::lower::prelude::*;

pub fn cast(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let from = b.dtype(x);
    let to: DType = n.attr("DstT")?;
    if n.flag("Truncate")? && may_round(from, to) {
        unsupported!("TFLite rounds when it casts {from} to {to}, and cannot truncate");
    }
    b.cast(x, to)
}

/// Whether a cast may drop bits of a mantissa, which is all that `Truncate` affects.
fn may_round(from: DType, to: DType) -> bool {
    let has_mantissa = |dtype: DType| dtype.is_float() || dtype.is_complex();
    has_mantissa(from) && has_mantissa(to) && from != to && to.size() <= from.size()
}

/// A scalar is true unless it is zero or the empty string; any other tensor, unless it has no
/// elements.
pub fn to_bool(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    if b.rank(x)? > 0 {
        let shape = b.shape(x)?;
        let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
        return b.cast(count, DType::Bool);
    }
    if b.dtype(x) == DType::String {
        let empty = b.zero_like(x);
        return b.not_equal(x, empty);
    }
    b.cast(x, DType::Bool)
}

//! Ops that find or order elements.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("ArgMax", |b, n| extreme(b, n, Code::ArgMax)),
        one("ArgMin", |b, n| extreme(b, n, Code::ArgMin)),
        several("TopKV2", top_k).ignoring(&["sorted"]),
        direct("Where", Code::Where),
    ]
}

fn extreme(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let dtype = n.attr_or("output_type", DType::I64)?;
    let found = if dtype == DType::I64 { dtype } else { DType::I32 };
    let places = b.emit(code, n.all_inputs(), attrs![OUTPUT_TYPE = found])?;
    b.cast(places, dtype)
}

fn top_k(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let top = b.emit_several(Code::TopkV2, n.all_inputs(), attrs![])?;
    Ok(vec![top[0], b.cast(top[1], n.attr_or("index_type", DType::I32)?)?])
}

//! Random numbers.

use super::prelude::*;
use crate::ir::Attrs;
use crate::schema::keys::OUT_TYPE;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("RandomUniform", uniform),
        one("RandomStandardNormal", |b, n| {
            let samples = b.emit(Code::RandomStandardNormal, &[n.input()?], seeds(n)?)?;
            b.cast(samples, n.attr("dtype")?)
        }),
        one("Multinomial", |b, n| {
            let attrs = seeds(n)?.with(OUT_TYPE, n.attr_or("output_dtype", DType::I64)?);
            b.emit(Code::Multinomial, n.all_inputs(), attrs)
        }),
    ]
}

fn seeds(n: &Node) -> Result<Attrs> {
    Ok(attrs![SEED = n.attr_or("seed", 0)?, SEED2 = n.attr_or("seed2", 0)?])
}

fn uniform(b: &mut Builder, n: &Node) -> Result<Value> {
    let (samples, dtype) = (b.emit(Code::RandomUniform, &[n.input()?], seeds(n)?)?, n.attr("dtype")?);
    // A plain cast to a short float could round up to 1, which the range excludes.
    let steps = match dtype {
        DType::F16 => 1024.0,
        DType::BF16 => 128.0,
        _ => return b.cast(samples, dtype),
    };
    let scaled = b.mul(samples, steps)?;
    let step = b.floor(scaled)?;
    let samples = b.div(step, steps)?;
    b.cast(samples, dtype)
}

//! The spectrum of a real signal, for a platform that has neither RFFT2D nor complex numbers.
//!
//! What reads the spectrum takes its magnitude or one of its parts, and matrix products can give those as real tensors.

use crate::compose::fourier;
use crate::ir::{Graph, Op, Value};
use crate::kernels::Platform;
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use rustc_hash::FxHashMap;

/// Leaves the transforms themselves unused.
pub fn compute_by_products(graph: &mut Graph, platform: &Platform) {
    // By spectrum: its real and its imaginary part.
    let mut parts = FxHashMap::default();
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if !matches!(op.code, Code::ComplexAbs | Code::Real | Code::Imag) || !graph.is_ordinary(&op)
        {
            continue;
        }
        let Some(transform) = transform_behind(graph, op.inputs[0])
            .filter(|transform| platform.kernel(graph, transform).is_err())
        else {
            continue;
        };
        let mut computed = parts.get(&transform.output()).copied();
        let is_replaced = Builder::try_replace(graph, id, |b| {
            computed = if computed.is_some() {
                computed
            } else {
                spectrum(b, &transform)?
            };
            computed
                .map(|parts| Ok(vec![read(b, &op, parts)?]))
                .transpose()
        });
        if is_replaced.unwrap_or(false) {
            parts.extend(computed.map(|computed| (transform.output(), computed)));
        }
    }
}

fn transform_behind(graph: &Graph, mut value: Value) -> Option<Op> {
    loop {
        let op = graph.op(graph.producer(value)?);
        match op.code {
            Code::Rfft2d => return graph.is_ordinary(op).then(|| op.clone()),
            Code::Reshape | Code::Squeeze | Code::ExpandDims => value = op.inputs[0],
            _ => return None,
        }
    }
}

/// With a row for each signal. `None` unless the transform is along one axis.
fn spectrum(b: &mut Builder, transform: &Op) -> Result<Option<[Value; 2]>> {
    let signals = transform.inputs[0];
    let (Some(&[1, len]), &[.., 1, given]) = (
        b.fact(transform.inputs[1]).ints().as_deref(),
        &super::sizes(b, signals)?[..],
    ) else {
        return Ok(None);
    };
    let rows = b.reshape_to(signals, &[-1, given])?;
    let rows = if given < len {
        b.pad(rows, &[[0, 0], [0, len - given]])?
    } else {
        super::part(b, rows, 1, 0, len)?
    };
    fourier::half_spectrum_by_products(b, rows, len as usize).map(Some)
}

fn read(b: &mut Builder, op: &Op, [real, imaginary]: [Value; 2]) -> Result<Value> {
    let result = match op.code {
        Code::Real => real,
        Code::Imag => imaginary,
        _ => {
            let [real, imaginary] = [b.mul(real, real)?, b.mul(imaginary, imaginary)?];
            let power = b.add(real, imaginary)?;
            b.sqrt(power)?
        }
    };
    super::shaped_as(b, result, op.output())
}

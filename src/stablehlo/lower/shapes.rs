//! Constants, and the ops that rearrange or repeat elements.

use crate::stablehlo::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        one("constant chlo.constant", |b, call| {
            Ok(b.constant(call.attrs.tensor("value")?))
        }),
        lazy("iota dynamic_iota", iota),
        lazy(
            "broadcast_in_dim dynamic_broadcast_in_dim",
            broadcast_in_dim,
        ),
        lazy("broadcast", |b, call| {
            Ok(Array {
                source: call.source()?,
                shape: Some(call.declared_shape(b)?),
            })
        }),
        one("reshape dynamic_reshape", |b, call| {
            let x = call
                .operands
                .first()
                .context("it has no operands")?
                .value(b)?;
            let shape = result_shape(b, call, 1)?;
            b.reshape(x, shape)
        }),
        one("transpose", |b, call| {
            let x = call.input(b)?;
            let rank = b.rank(x)?;
            let order = call.attrs.axes("permutation", rank)?;
            ensure!(order.len() == rank, "it needs an order for all {rank} axes");
            b.transpose(x, &order)
        }),
        one("reverse", |b, call| {
            let operands = [call.input(b)?, call.ints_value(b, "dimensions")?];
            b.apply(Code::ReverseV2, &operands)
        }),
        one("concatenate", |b, call| {
            let parts = call.all_inputs(b)?;
            b.concat(&parts, call.attrs.int("dimension")?)
        }),
        one("get_dimension_size", extent),
    ]
}

/// The dynamic form of an op has the shape as one more operand.
fn result_shape(b: &mut Builder, call: &Call, operand: usize) -> Result<Value> {
    let Some(shape) = call.operands.get(operand) else {
        return call.declared_shape(b);
    };
    let shape = shape.value(b)?;
    ensure!(
        b.ty(shape).shape() == Some(vec![call.sizes()?.len()]),
        "its shape does not have the rank of its result"
    );
    b.narrow_indices(shape)
}

fn extent(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x] = call.arrays()?;
    let axis = call.attrs.int("dimension")?;
    match x.shape {
        Some(shape) => b.element(shape, axis),
        None => b.dim(x.source, axis),
    }
}

fn iota(b: &mut Builder, call: &Call) -> Result<Array> {
    let shape = result_shape(b, call, 0)?;
    let rank = call.sizes()?.len();
    let axis = call.axis("iota_dimension", rank)?;
    let len = b.element(shape, axis as i64)?;
    let numbers = b.iota(len)?;
    let numbers = b.cast(numbers, call.dtype()?)?;
    let aligned = aligned(b, numbers, &[axis], rank)?;
    Ok(Array::broadcast(b, aligned, shape))
}

fn broadcast_in_dim(b: &mut Builder, call: &Call) -> Result<Array> {
    let x = call.operands.first().context("it has no operands")?.source;
    let shape = result_shape(b, call, 1)?;
    let rank = call.sizes()?.len();
    let places = call.attrs.axes("broadcast_dimensions", rank)?;

    // An operand that is itself yet to be broadcast may lack its first axes.
    let lacking = places
        .len()
        .checked_sub(b.rank(x)?)
        .context("it needs a place for each axis")?;
    let aligned = aligned(b, x, &places[lacking..], rank)?;
    let pairs = b
        .dims(aligned)?
        .into_iter()
        .rev()
        .zip(call.sizes()?.iter().rev());
    let fits = |(dim, &size): (crate::ir::Dim, &i64)| {
        size < 0 || dim.value().is_none_or(|own| own == 1 || own == size)
    };
    ensure!(
        pairs.into_iter().all(fits),
        "{} does not broadcast to its result",
        b.ty(x)
    );
    Ok(Array::broadcast(b, aligned, shape))
}

/// Arranges `x` to broadcast against a tensor of `rank` axes, with its own axes at `places`.
fn aligned(b: &mut Builder, x: Value, places: &[usize], rank: usize) -> Result<Value> {
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by_key(|&axis| places[axis]);
    let mut x = b.transpose(x, &order)?;
    let first = places.iter().min().copied().unwrap_or(rank);
    for place in (first..rank).filter(|place| !places.contains(place)) {
        x = b.expand_dims(x, (place - first) as i64)?;
    }
    Ok(x)
}

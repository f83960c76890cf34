//! Layers that call another layer.

use super::cells::values_in;
use super::recurrent::reversed;
use crate::keras::arg::FromArg;
use crate::keras::network::Arguments;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        layer("Bidirectional", bidirectional).taking("x initial_state mask"),
        layer("TimeDistributed", time_distributed).taking("x training mask"),
        layer("SpectralNormalization", spectral_norm)
            .weights(|_| vec!["vector_u"])
            .ignoring("power_iterations"),
    ]
}

/// Only training rescales the inner layer's kernel, of which the file may have a second copy.
fn spectral_norm(b: &mut Builder, call: &Call) -> Result<Arg> {
    call.further_weights("vector_u");
    let inner = call.layer.child("layer").context("it wraps no layer")?;
    call.importer
        .invoke(b, inner, Arguments::of(call.arg("x").clone()))
}

fn bidirectional(b: &mut Builder, call: &Call) -> Result<Arg> {
    let mut inputs = values_in(call.arg("x"))?;
    inputs.extend(values_in(call.arg("initial_state"))?);
    let (&x, states) = inputs.split_first().context("it has no input")?;
    let mask = call.mask(b)?;

    let (forward_states, backward_states) = states.split_at(states.len() / 2);
    let forward = one_direction(
        b,
        call,
        "forward_layer",
        Masked { value: x, mask },
        forward_states,
    )?;
    let mut backward = one_direction(
        b,
        call,
        "backward_layer",
        Masked { value: x, mask },
        backward_states,
    )?;
    let inner = &call.layer.children[0];
    let keeps_every_step = inner.flag("return_sequences", false);
    if keeps_every_step {
        backward[0] = reversed(b, backward[0], i64::from(!inner.flag("time_major", false)))?;
    }

    let merged = match call.optional::<String>("merge_mode")?.as_deref() {
        None => vec![forward[0], backward[0]],
        Some("concat") => vec![b.concat(&[forward[0], backward[0]], -1)?],
        Some("sum") => vec![b.add(forward[0], backward[0])?],
        Some("mul") => vec![b.mul(forward[0], backward[0])?],
        Some("ave") => {
            let sum = b.add(forward[0], backward[0])?;
            vec![b.div(sum, 2.0)?]
        }
        Some(other) => bail!("'{other}' is no 'merge_mode'"),
    };
    let mask = mask.filter(|_| keeps_every_step && call.version() < Version::Keras3_16);
    let mut results: Vec<Arg> = merged
        .into_iter()
        .map(|value| Masked { value, mask }.into())
        .collect();
    results.extend(
        forward[1..]
            .iter()
            .chain(&backward[1..])
            .map(|&state| state.into()),
    );
    Ok(if results.len() == 1 {
        results.remove(0)
    } else {
        Arg::List(results)
    })
}

/// The output, and then any states.
fn one_direction(
    b: &mut Builder,
    call: &Call,
    attribute: &str,
    x: Masked,
    states: &[Value],
) -> Result<Vec<Value>> {
    let inner = call
        .layer
        .child(attribute)
        .context("it lacks a direction")?;
    // The two directions can only be merged if both are zero at a masked step. Not every file says so.
    let mut arguments = Arguments::of(x).with(
        "initial_state",
        (!states.is_empty()).then(|| states.to_vec()),
    );
    arguments.named.push((
        "zero_output_for_mask".into(),
        Arg::Bool(inner.flag("return_sequences", false)),
    ));
    values_in(&call.importer.invoke(b, inner, arguments)?)
}

/// The inner layer gets every step as an item of its batch.
fn time_distributed(b: &mut Builder, call: &Call) -> Result<Arg> {
    let inner = call.layer.child("layer").context("it wraps no layer")?;
    let first = *values_in(call.arg("x"))?
        .first()
        .context("it has no input")?;
    let outer = [b.dim(first, 0)?, b.dim(first, 1)?];
    let mask = call.mask(b)?;
    let takes_mask = call.version() < Version::Keras3 || b.rank(first)? > 3;
    let inner_mask = mask.filter(|&mask| takes_mask && b.ty(mask).rank() > Some(2));

    let merged = call.arg("x").map(&mut |part| {
        let Ok(tensor) = Masked::from_arg(part) else {
            return Ok(None);
        };
        let mask = inner_mask
            .map(|mask| steps_into_batch(b, mask))
            .transpose()?;
        Ok(Some(
            Masked {
                value: steps_into_batch(b, tensor.value)?,
                mask,
            }
            .into(),
        ))
    })?;
    call.importer
        .invoke(b, inner, Arguments::of(merged))?
        .map(&mut |part| {
            let Ok(result) = Masked::from_arg(part) else {
                return Ok(None);
            };
            let value = steps_out_of_batch(b, result.value, outer)?;
            let mask = match (result.mask, mask) {
                _ if call.version() >= Version::Keras3_16 => None,
                _ if call.version() >= Version::Keras3 => None,
                (Some(own), _) => Some(steps_out_of_batch(b, own, outer)?),
                (None, Some(given)) => {
                    let inner_axes: Vec<_> = (2..b.rank(given)? as i64).collect();
                    Some(if inner_axes.is_empty() {
                        given
                    } else {
                        b.reduce(Code::ReduceAny, given, &inner_axes, false)?
                    })
                }
                (None, None) => None,
            };
            Ok(Some(Masked { value, mask }.into()))
        })
}

fn steps_into_batch(b: &mut Builder, x: Value) -> Result<Value> {
    let mut extents = b.dim_values(x)?;
    ensure!(extents.len() >= 2, "its input has no steps");
    let steps = extents.remove(1);
    extents[0] = b.mul(extents[0], steps)?;
    b.reshape_by(x, &extents)
}

fn steps_out_of_batch(b: &mut Builder, x: Value, outer: [Value; 2]) -> Result<Value> {
    let inner = b.dim_values(x)?;
    b.reshape_by(x, &[&outer, inner.get(1..).unwrap_or_default()].concat())
}

//! How much each layer's own error moves a model's outputs.
//!
//! A layer's ratio against its counterpart includes all the error that came before it, and does not say whether later
//! layers care. So the reference runs with the other model's tensors in place of its own, up to some layer, and then goes on
//! alone. The change in the outputs when that point moves one layer on is that layer's effect.

use super::{Noise, Operands, Run, Session, ignore};
use crate::ir::{Op, Value};
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// So many runs go in step, and share the weights.
const RUNS_TOGETHER: usize = 8;
/// With more layers than this, one run stands for several in a row.
const MOST_RUNS: usize = 256;

/// Above this ratio lies what the order of float arithmetic changes.
const EXACT_DB: f64 = 100.0;

pub struct Effect {
    pub value: Value,
    /// The outputs against the change, in decibels. The lower it is, the more the layer matters.
    pub snr_db: f64,
}

/// `stand_ins` has the other model's tensor for some values of the graph `index`, on the same `inputs`.
pub fn effects(
    session: &Session,
    index: usize,
    inputs: &[Tensor],
    stand_ins: &FxHashMap<Value, Tensor>,
) -> Result<Vec<Effect>> {
    let ops: Vec<_> = session.evaluator.module.graphs[index].ops().collect();
    let positions = erring_positions(session, index, inputs, stand_ins)?;
    let groups = positions.chunks(positions.len().div_ceil(MOST_RUNS).max(1));
    let handovers: Vec<_> = groups.map(|group| group[group.len() - 1]).collect();

    let mut previous = session.clone().run(index, inputs.to_vec(), &mut ignore)?;
    let mut leader = Run::start(session.clone(), index, inputs, &mut ignore)?;
    let mut next_op = 0;
    let mut effects = Vec::new();
    for group in handovers.chunks(RUNS_TOGETHER) {
        let mut runs = Vec::new();
        for (position, op) in ops.iter().enumerate().skip(next_op) {
            let constants = session.evaluator.constants_of(index, op);
            runs.par_iter_mut()
                .try_for_each(|run: &mut Run| run.step(op, &constants, &mut ignore))?;
            if runs.len() < group.len() {
                step_with(&mut leader, op, &constants, stand_ins)?;
                next_op = position + 1;
            }
            if group.contains(&position) {
                runs.push(leader.clone());
            }
        }

        for (mut run, &position) in runs.into_iter().zip(group) {
            let outputs = run.outputs()?;
            effects.push(Effect {
                value: ops[position].output(),
                snr_db: worst_db(&previous, &outputs),
            });
            previous = outputs;
        }
    }
    Ok(effects)
}

/// The positions of the ops whose stand-ins are not just what the reference makes of their operands' stand-ins.
fn erring_positions(
    session: &Session,
    index: usize,
    inputs: &[Tensor],
    stand_ins: &FxHashMap<Value, Tensor>,
) -> Result<Vec<usize>> {
    let mut run = Run::start(session.clone(), index, inputs, &mut ignore)?;
    let mut positions = Vec::new();
    for (position, op) in session.evaluator.module.graphs[index].ops().enumerate() {
        let constants = session.evaluator.constants_of(index, op);
        if step_with(&mut run, op, &constants, stand_ins)?.snr_db() < EXACT_DB {
            positions.push(position);
        }
    }
    Ok(positions)
}

/// Returns how the stand-ins differ from the op's own results.
fn step_with(
    run: &mut Run,
    op: &Op,
    constants: &Operands,
    stand_ins: &FxHashMap<Value, Tensor>,
) -> Result<Noise> {
    let operands = run.operands(op, constants)?;
    let mut results = run.evaluate(op, operands, &mut ignore)?;
    let mut noise = Noise::default();
    for (result, value) in results.iter_mut().zip(&op.outputs) {
        if let Some(stand_in) = stand_ins.get(value)
            && stand_in.shape() == result.shape()
            && stand_in.dtype() == result.dtype()
            && result.dtype().is_float()
        {
            noise = noise.plus(Noise::between(result, stand_in));
            *result = stand_in.clone();
        }
    }
    run.store(op, results, &mut ignore)?;
    Ok(noise)
}

fn worst_db(before: &[Tensor], after: &[Tensor]) -> f64 {
    let pairs = before.iter().zip(after);
    let ratios = pairs.map(|(before, after)| Noise::between(before, after).snr_db());
    ratios.fold(f64::INFINITY, f64::min)
}

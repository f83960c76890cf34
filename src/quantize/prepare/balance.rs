//! Evens out the weights of a layer that reads a model's raw inputs.
//!
//! A first layer whose weights for one feature are thousands of times smaller than for the others most likely gets that
//! feature thousands of times larger. A normalization that an earlier conversion has folded in leaves just this. Rounded
//! to one scale, the small weights and the small features would both be lost. So the sizes move out of the weights into a
//! product in front of the layer, which is exact.

use crate::ir::{Graph, Module, Op, OpId, Value};
use crate::ops::{self, Builder};
use crate::quantize::sites::is_float;
use crate::quantize::{Settings, scales};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::Result;

/// The weights of different features differ by less than this when the features are alike.
const MOST_FEATURE_SPREAD: f32 = 16.0;
/// With fewer weights for each feature, some are all small by chance.
const LEAST_WEIGHTS_PER_FEATURE: usize = 8;
/// How many moves and shifts an input is looked for behind.
const MOST_STEPS: usize = 32;

pub fn balance_raw_inputs(module: &mut Module, settings: &Settings) -> Result<()> {
    // Trained weights must stay on their grid.
    if module.is_quantization_aware {
        return Ok(());
    }
    for entry in &module.entries {
        let graph = &mut module.graphs[entry.graph];
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            if graph.is_ordinary(&op)
                && !settings.keeps_float(&op)
                && let Some(sizes) = uneven_feature_sizes(graph, &op)
            {
                move_out(&mut Builder::before(graph, id), id, &op, sizes)?;
            }
        }
    }
    Ok(())
}

/// For each input channel of a first layer, the size of its weights as a share of the largest.
fn uneven_feature_sizes(graph: &Graph, op: &Op) -> Option<Vec<f32>> {
    if !matches!(op.code, Code::FullyConnected | Code::Conv2d) || !is_raw(graph, op.inputs[0]) {
        return None;
    }
    let weights = graph
        .as_constant(op.inputs[1])
        .filter(|_| is_float(graph, op.inputs[1]))?;
    let features = *weights.shape().last()?;
    let has_one_group = graph
        .ty(op.inputs[0])
        .dims
        .as_ref()?
        .last()?
        .is(features as i64);
    if !has_one_group || weights.len() < LEAST_WEIGHTS_PER_FEATURE * features.max(1) {
        return None;
    }

    let sizes = scales::magnitudes(weights, Some(weights.rank() - 1))?;
    let largest = sizes.iter().copied().fold(0.0, f32::max);
    let share = |size: f32| {
        Some(size / largest)
            .filter(|share| share.is_normal())
            .unwrap_or(1.0)
    };
    let shares: Vec<_> = sizes.into_iter().map(share).collect();
    shares
        .iter()
        .any(|share| share * MOST_FEATURE_SPREAD < 1.0)
        .then_some(shares)
}

/// Whether `value` has elements of the model's inputs that nothing has scaled.
fn is_raw(graph: &Graph, value: Value) -> bool {
    let mut pending = vec![value];
    for _ in 0..MOST_STEPS {
        let Some(value) = pending.pop() else { break };
        let Some(id) = graph.producer(value) else {
            if graph.inputs.contains(&value) {
                return true;
            }
            continue;
        };
        let op = graph.op(id);
        let is_computed =
            |input: &Value| is_float(graph, *input) && graph.as_constant(*input).is_none();
        let computed: Vec<_> = op.inputs.iter().copied().filter(is_computed).collect();
        if ops::only_moves(op.code) || (op.code == Code::Add && computed.len() == 1) {
            pending.extend(computed);
        }
    }
    false
}

fn move_out(b: &mut Builder, id: OpId, op: &Op, sizes: Vec<f32>) -> Result<()> {
    let Some(weights) = b.as_constant(op.inputs[1]) else {
        return Ok(());
    };
    let even_weights = weights.scaled(
        weights.rank() - 1,
        sizes.iter().map(|size| size.recip()).collect(),
    );
    let sizes = b.constant(Tensor::vector(sizes));

    let mut inputs = op.inputs.clone();
    inputs[0] = b.mul(inputs[0], sizes)?;
    inputs[1] = b.constant(even_weights);
    b.set_inputs(id, &inputs);
    Ok(())
}

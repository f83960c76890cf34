//! Compares every op's result with its float counterpart, on one sample.

use crate::eval::{self, Evaluator, Noise, Runtime};
use crate::ir::Value;
use crate::quantize::Context;
use crate::quantize::observe::Sample;
use crate::quantize::sites::label;
use crate::quantize::workshop::Product;
use crate::tensor::Tensor;
use anyhow::Result;
use rustc_hash::FxHashMap;

pub struct Layer {
    pub name: String,
    pub noise: Noise,
    /// How far its own error moves the outputs, as a ratio in decibels.
    pub effect_db: Option<f64>,
}

/// Both models are freshly loaded. The effects take many more runs, and are measured only on request.
pub fn compare(product: &Product, sample: &Sample, cx: &Context) -> Result<Vec<Layer>> {
    let Product {
        draft, quantized, ..
    } = product;
    let with_effects = cx.settings.ranks_layers;
    let mut module = quantized.module.clone();
    cx.sequel.restrict(&mut module);
    let entry_graph = draft.module.entries[sample.entry].graph;
    let float = Evaluator::new(&draft.module);
    let mut references = FxHashMap::default();
    let mut keep = |index: usize, value: Value, tensor: &Tensor| {
        references
            .entry((index, value))
            .or_insert_with(|| tensor.clone());
    };
    let inputs = || sample.inputs.clone();
    float.session().run(entry_graph, inputs(), &mut keep)?;

    let mut layers = Vec::new();
    let mut positions = FxHashMap::default();
    let mut stand_ins = FxHashMap::default();
    let mut compare = |index: usize, value: Value, tensor: &Tensor| {
        let graph = &quantized.module.graphs[index];
        if let Some(&source) = quantized.sources[index].get(&value)
            && let Some(reference) = references.remove(&(index, source))
            && let Some(id) = graph.producer(value)
            && reference.dtype().is_float()
        {
            if with_effects && index == entry_graph {
                positions.insert(source, layers.len());
                stand_ins.insert(source, tensor.clone());
            }
            layers.push(Layer {
                name: label(graph.op(id)),
                noise: Noise::between(&reference, tensor),
                effect_db: None,
            });
        }
    };
    let evaluator = Evaluator::following(&module, Runtime::of(cx.platform));
    evaluator
        .session()
        .run(entry_graph, inputs(), &mut compare)?;

    if with_effects {
        for effect in eval::effects(&float.session(), entry_graph, &sample.inputs, &stand_ins)? {
            if let Some(&position) = positions.get(&effect.value) {
                layers[position].effect_db = Some(effect.snr_db);
            }
        }
    }
    Ok(layers)
}

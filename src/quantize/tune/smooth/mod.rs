//! Evens out the channels that pass between float arithmetic and quantized layers: a layer's `input`, or its `result`.

mod input;
mod result;

use super::View;
use crate::quantize::draft::Draft;
use crate::quantize::sites::{Located, OpSite, sites};
use anyhow::Result;
use input::{SmoothInput, for_inputs};
use rayon::prelude::*;
use result::{SmoothResult, for_result};
use rustc_hash::FxHashSet;

pub enum Smoothing {
    Input(SmoothInput),
    Result(SmoothResult),
}

impl Smoothing {
    pub fn apply(self, draft: &mut Draft) -> Result<()> {
        match self {
            Smoothing::Input(input) => input.apply(draft),
            Smoothing::Result(result) => result.apply(draft),
        }
    }
}

/// `balanced` has the tensors that are equalized already.
pub fn choose(view: &View, balanced: &FxHashSet<Located>) -> Vec<Smoothing> {
    let layers: Vec<_> = sites(&view.draft.module)
        .filter(|site| site.layer_weights().is_some())
        .collect();
    let mut seen = balanced.clone();
    let is_first_reader = |site: &&OpSite| {
        site.layer_input()
            .is_some_and(|input| seen.insert((site.index, input)))
    };
    let first_readers: Vec<_> = layers.iter().filter(is_first_reader).collect();
    let inputs = first_readers
        .par_iter()
        .filter_map(|&&site| for_inputs(view, site))
        .flatten_iter()
        .map(Smoothing::Input);

    let unbalanced = layers
        .par_iter()
        .filter(|site| !seen.contains(&(site.index, site.op.output())));
    let results =
        unbalanced.filter_map(|&site| for_result(view, site, balanced).map(Smoothing::Result));
    inputs.chain(results).collect()
}

fn is_float(view: &View, site: OpSite) -> bool {
    view.draft.precisions.activations(site.place()).is_none()
}

//! Scales the result of an int8 layer by channel, and restores it in float. That op has to earn its time.

use super::is_float;
use crate::ir::OpId;
use crate::quantize::draft::Draft;
use crate::quantize::observe::Range;
use crate::quantize::sites::{Located, OpSite};
use crate::quantize::tune::View;
use crate::quantize::tune::factors::Choice;
use crate::quantize::tune::noise::{Grid, NoiseModel, Rounded};
use crate::schema::Activation;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// An op behind a layer lowers only the noise of its result, and must leave no more than this share of that.
const WORTH_AN_OP_BEHIND: f32 = 0.67;

pub struct SmoothResult {
    index: usize,
    layer: OpId,
    factors: Vec<f32>,
    range: Range,
}

/// For an int8 layer whose result goes on in float. All its channels are taken to matter alike.
pub(super) fn for_result(
    view: &View,
    site: OpSite,
    balanced: &FxHashSet<Located>,
) -> Option<SmoothResult> {
    let result = site.op.output();
    let goes_on_in_float = |reader: OpSite| {
        let is_gate = reader
            .op
            .outputs
            .iter()
            .any(|&own| balanced.contains(&(site.index, own)));
        reader.id != OpId::RETURN && is_float(view, reader) && !is_gate
    };
    let activation = site.op.attrs.get(FUSED_ACTIVATION_FUNCTION);
    if view.draft.precisions.activations(site.place()) != Some(DType::I8)
        || !matches!(activation, Activation::None | Activation::Relu)
        || !site.readers(result).all(goes_on_in_float)
        || !view.exclusive.has(site)
        || view.cx.settings.is_per_tensor(site.op)
    {
        return None;
    }

    let channels = view.channels((site.index, result))?;
    let ones = vec![1.0; channels.count()];
    let mut model = NoiseModel::default();
    model.weight_powers = ones.clone();
    model.shares = ones.clone();
    model.tensors.push(Rounded {
        channels: channels.clone(),
        grid: Grid::of(DType::I8),
        harm: ones,
    });
    let Choice { factors, noise } = model.best_factors(|own| own)?;
    (noise < WORTH_AN_OP_BEHIND * model.plain_noise()).then(|| SmoothResult {
        index: site.index,
        layer: site.id,
        range: channels.range_over(&factors),
        factors,
    })
}

impl SmoothResult {
    pub fn apply(self, draft: &mut Draft) -> Result<()> {
        let place = (self.index, self.layer);
        let result = draft.module.graphs[self.index].op(self.layer).output();
        draft.divide_results(place, &self.factors);
        draft.multiply_after(place, self.factors)?;
        draft.set_rescaled((self.index, result), self.range);
        Ok(())
    }
}

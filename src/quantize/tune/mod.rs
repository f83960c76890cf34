//! Makes a draft easier to round, from what the samples show.
//!
//! One scale serves all channels of an activation, and all inputs of a row of weights. So a channel that is far larger than
//! the others leaves them few steps. Dividing it by a factor, and multiplying its weights by the same, changes no result.
//! `equalize` does that between layers (Nagel et al. 2019, "Data-Free Quantization"), and `smooth` between a layer and float
//! arithmetic (Xiao et al. 2022, "SmoothQuant"). Both pick the factors by the model of rounding noise in `noise`.
//!
//! Then `limits` and `clip` give up the ends of ranges where that loses less than it gains, and `headroom` widens
//! those that can afford it.

mod clip;
mod edit;
mod equalize;
mod factors;
mod groups;
pub mod headroom;
mod limits;
mod noise;
mod smooth;

use super::Context;
use super::draft::Draft;
use super::observe::{Channels, Held, Notes};
use super::sites::{ExclusiveWeights, Located};
use anyhow::Result;
use rustc_hash::FxHashSet;

/// What the choice of factors looks at. All are chosen before any is applied.
struct View<'a> {
    draft: &'a Draft,
    notes: &'a Notes,
    exclusive: ExclusiveWeights,
    cx: &'a Context<'a>,
}

impl View<'_> {
    /// What a tensor's channels hold, as far as its readers can tell. `None` if that is not known, or not finite.
    fn channels(&self, (index, value): Located) -> Option<Channels> {
        let channels = self.notes.channels.get(&(index, value))?;
        self.draft
            .ranges
            .get(index, &self.draft.module.graphs[index], value)?;
        let is_finite = channels.range().magnitude() < f32::MAX.sqrt();
        is_finite.then(|| channels.within(limits::told_apart(self.draft, (index, value))))
    }
}

pub fn balance_channels(draft: &mut Draft, notes: &Notes, cx: &Context) -> Result<()> {
    let view = View {
        draft,
        notes,
        exclusive: ExclusiveWeights::of(&draft.module),
        cx,
    };
    let equalizations = equalize::choose(&view);
    let balanced: FxHashSet<_> = equalizations.iter().flat_map(|own| own.tensors()).collect();
    let smoothings = smooth::choose(&view, &balanced);

    for smoothing in smoothings {
        smoothing.apply(draft)?;
    }
    for equalization in equalizations {
        equalization.apply(draft)?;
    }
    Ok(())
}

pub fn adjust_ranges(draft: &mut Draft, held: &[Held], cx: &Context) -> Result<()> {
    limits::narrow(draft);

    clip::narrow(draft, held, cx)
}

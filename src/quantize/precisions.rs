//! The precision that each op is meant to have. The chooser gives it that, or the nearest that has a kernel.

use super::sites::{OpSite, Place, Places, label, sites};
use super::{Context, Quantize, choose, recipe};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::first_few;
use crate::ir::{Module, OpId};
use crate::ops::Roles;
use crate::schema::Code;
use crate::tensor::DType;
use rustc_hash::FxHashMap;

/// An output layer with this many rows belongs to a language model.
const LEAST_VOCABULARY: usize = 4096;

/// A mode for one op. `None` keeps it in float32.
pub type OpMode = Option<Quantize>;

#[derive(Clone)]
pub struct Precisions {
    usual: OpMode,
    exceptions: FxHashMap<Place, OpMode>,
    /// The ops whose mode the user has set, so that no search changes it.
    stated: Places,
}

impl Precisions {
    /// What the mode, the recipe and `--keep-float` ask for.
    pub fn asked(module: &Module, cx: &Context, diagnostics: &mut Vec<Diagnostic>) -> Precisions {
        let mut precisions = Precisions {
            usual: cx.settings.mode,
            exceptions: FxHashMap::default(),
            stated: Places::default(),
        };
        let mut stated = recipe::modes_by_rules(module, &cx.settings.rules, diagnostics);
        let kept = sites(module).filter(|site| cx.settings.keeps_float(site.op));
        stated.extend(kept.map(|site| (site.place(), None)));
        for (place, mode) in stated {
            precisions.set(place, mode);
            precisions.stated.insert(place);
        }

        if cx.settings.mode == Some(Quantize::Int4) && cx.samples.is_none() {
            diagnostics.extend(precisions.spare_fragile_layers(module));
        }
        precisions
    }

    pub fn of(&self, place: Place) -> OpMode {
        self.exceptions.get(&place).copied().unwrap_or(self.usual)
    }

    /// The dtype of an op's activations, if they are meant to be integers.
    pub fn activations(&self, place: Place) -> Option<DType> {
        self.of(place)?.activations()
    }

    pub fn set(&mut self, place: Place, mode: OpMode) {
        if mode == self.usual {
            self.exceptions.remove(&place);
        } else {
            self.exceptions.insert(place, mode);
        }
    }

    /// Gives the usual mode to every op that fails `test`.
    pub fn retain(&mut self, test: impl Fn(Place) -> bool) {
        self.exceptions.retain(|&place, _| test(place));
    }

    pub fn is_stated(&self, place: Place) -> bool {
        self.stated.contains(&place)
    }

    /// The same with `mode` for every op of `module` whose mode is not stated.
    pub fn all_at(&self, module: &Module, mode: OpMode) -> Precisions {
        let mut precisions = self.clone();
        for site in sites(module).filter(|site| !self.is_stated(site.place())) {
            precisions.set(site.place(), mode);
        }
        precisions
    }

    /// With no samples, nothing makes up for the rounding or sees what it costs.
    fn spare_fragile_layers(&mut self, module: &Module) -> Option<Diagnostic> {
        let mut spared = Vec::new();
        for site in sites(module) {
            if !self.is_stated(site.place())
                && is_fragile(site)
                && choose::rounds_to_four_bits(module, site)
            {
                self.set(site.place(), Some(Quantize::Dynamic));
                spared.push(label(site.op));
            }
        }

        spared.first()?;
        let ops = first_few(&spared);
        let warning = diagnostic!(
            NeedsSamples,
            "without samples, four bits cannot safely hold these weights, so they are int8: {ops}"
        );
        Some(warning.remedy("with --calibration they can be int4 too"))
    }
}

/// Convolutions, and a language model's output layer.
fn is_fragile(site: OpSite) -> bool {
    match site.op.code {
        Code::Conv2d => true,
        Code::FullyConnected => {
            let shape = site.graph.ty(site.op.inputs[1]).shape();
            matches!(shape.as_deref(), Some(&[rows, _]) if rows >= LEAST_VOCABULARY)
                && is_last_layer(site)
        }
        _ => false,
    }
}

/// Whether no other layer follows on the way to some output.
fn is_last_layer(site: OpSite) -> bool {
    /// How many ops may lie between the two.
    const MOST_OPS: usize = 32;
    let mut pending = vec![site.id];
    for _ in 0..MOST_OPS {
        let Some(id) = pending.pop() else { break };
        if id == OpId::RETURN {
            return true;
        }
        let results = site.graph.op(id).outputs.iter();
        let readers = results.flat_map(|&result| site.graph.users(result));
        pending.extend(readers.filter(|&id| Roles::of(site.graph.op(id)).input.is_none()));
    }
    false
}

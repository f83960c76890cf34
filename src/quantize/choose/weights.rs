//! Shrinks the constants of the ops that compute in float.
//!
//! An op's weights get the smallest form that its kernel takes on the platform: int4, then int8. Where it takes none, a
//! constant may still be stored small and restored by a DEQUANTIZE as the model runs.

use super::{Chooser, proposal, tables};
use crate::ir::{Attrs, Fact, Module, OpId, Type, Value};
use crate::kernels::{Platform, Proposal, Quirk};
use crate::ops::Roles;
use crate::quantize::plan::{Form, OpPlan, Operand, Plan, Precision, Storage};
use crate::quantize::scales::{self, ZeroPoint};
use crate::quantize::sites::{OpSite, Place, float_constant, sites};
use crate::quantize::{Quantize, Settings, routes, sums, whole_numbers};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Quantization, Tensor};
use rustc_hash::FxHashMap;

/// Smaller weights gain too little to be worth their error.
pub const LEAST_INTEGER_ELEMENTS: usize = 1024;
const LEAST_HALF_ELEMENTS: usize = 32;
/// A constant this large is taken for weights, whatever reads it.
const LEAST_TABLE_ELEMENTS: usize = 16 * LEAST_INTEGER_ELEMENTS;
/// A row's scale and zero point take as many bytes as three floats.
const LEAST_ROW_ELEMENTS: usize = 8;

pub struct Weights<'a> {
    chooser: &'a Chooser<'a>,
    settings: &'a Settings,
    platform: &'a Platform,
    /// The constants of the current graph that an earlier op has restored already.
    restored: FxHashMap<Value, Storage>,
}

impl Chooser<'_> {
    /// The ops whose weights the newest runtime would take in a smaller or a faster form than `plan` gives them.
    pub(super) fn coarser_on_newest_runtime(&self, plan: &Plan) -> Vec<Place> {
        if !self.platform.is_restricted() {
            return Vec::new();
        }
        let newest = Platform::default();
        let kind = |plan: &OpPlan| {
            (
                plan.precision,
                plan.operands
                    .iter()
                    .any(|operand| matches!(operand, Operand::Restored(_))),
            )
        };
        let differs = |site: &OpSite| {
            let planned = plan.op(site.place());
            if let Some(own) = planned.filter(|own| matches!(own.precision, Precision::Integer(_)))
            {
                let mut stored = own.operands.iter().filter_map(Operand::storage);
                return self.precisions.of(site.place()) == Some(Quantize::Int8x4)
                    && matches!(site.op.code, Code::FullyConnected | Code::Conv2d)
                    && rounds_to_four_bits(self.module, *site)
                    && stored.all(|storage| storage.dtype != DType::I4);
            }
            let best = Weights {
                platform: &newest,
                ..Weights::new(self)
            }
            .plan_op(*site);
            best.is_some_and(|best| planned.map(kind) != Some(kind(&best)))
        };
        sites(self.module)
            .filter(differs)
            .map(|site| site.place())
            .collect()
    }
}

impl<'a> Weights<'a> {
    pub fn new(chooser: &'a Chooser) -> Self {
        Weights {
            chooser,
            settings: chooser.settings,
            platform: chooser.platform,
            restored: FxHashMap::default(),
        }
    }

    /// `None` for an op that stays as it is.
    pub fn plan_op(&mut self, site: OpSite) -> Option<OpPlan> {
        // A table that is also a layer's weights gets the same form as those, so that the file holds it once.
        let layer = tables::tied_layer(site, self.settings);
        let mode = self.chooser.mode_of(layer.unwrap_or(site));
        let is_kept_float =
            self.settings.mode.is_some() && self.chooser.mode_of(site).and(mode).is_none();
        if is_kept_float || !site.graph.is_ordinary(site.op) {
            return None;
        }
        if self.carries_whole_numbers(site) {
            return self.whole_weights(site);
        }

        let Some(mode) = mode.filter(|&mode| mode != Quantize::Float16) else {
            return self.restored_constants(site);
        };
        let shrinks_table = mode != Quantize::Int16x8 || tables::is_large(site);
        if shrinks_table && tables::one_scale_erases_rows(site.graph, site.op) {
            return self.table_by_rows(site, mode);
        }
        let tied = layer.and_then(|_| self.table_by_rows(site, mode));
        tied.or_else(|| self.hybrid(site, mode))
            .or_else(|| self.restored_constants(site))
    }

    fn carries_whole_numbers(&self, site: OpSite) -> bool {
        let is_exact = |&value: &Value| self.chooser.exact.contains(&(site.index, value));
        site.op.inputs.iter().any(is_exact) && site.op.outputs.iter().any(is_exact)
    }

    /// Weights that the source stores as int8 can be restored to the last bit, so even an exact op may have them.
    fn whole_weights(&self, site: OpSite) -> Option<OpPlan> {
        let position = Roles::of(site.op)
            .weights
            .clone()
            .next()
            .filter(|_| site.graph.has_widened_weights)?;
        let value = *site.op.inputs.get(position)?;
        let real = float_constant(site.graph, value)
            .filter(|real| real.len() >= LEAST_INTEGER_ELEMENTS)?;
        let is_int8 = |&weight: &f32| f32::from(weight as i8) == weight;
        let storage = Storage::new(DType::I8, Quantization::per_tensor(1.0, 0));
        if !real.values::<f32>().iter().all(is_int8)
            || !self.can_restore(&storage, site.graph.fact(value))
        {
            return None;
        }
        let mut plan = unchanged(site);
        plan.operands[position] = Operand::Restored(storage);
        Some(plan)
    }

    fn hybrid(&self, site: OpSite, mode: Quantize) -> Option<OpPlan> {
        if !sums::layer_sums_fit(site.graph, site.op) {
            return None;
        }
        let eight_bits = || self.uneven_table(site).or_else(|| self.eight_bits(site));
        match mode {
            Quantize::Int4 => self.four_bits(site).or_else(eight_bits),
            Quantize::Dynamic => eight_bits(),
            // An LSTM has no int16 kernel.
            Quantize::Int16x8 if site.op.code == Code::UnidirectionalSequenceLstm => eight_bits(),
            Quantize::Int16x8 if tables::is_large(site) => eight_bits(),
            _ if tables::is_lookup(site.graph, site.op) && mode == Quantize::Int8x4 => {
                self.four_bits(site)
            }
            _ => None,
        }
    }

    /// A scale for each row, or else none at all.
    fn table_by_rows(&self, site: OpSite, mode: Quantize) -> Option<OpPlan> {
        if mode.weights() == DType::I4
            && !self.settings.per_tensor
            && let Some(plan) = self.four_bits(site)
        {
            return Some(plan);
        }
        let rows = self.row_scales(site)?;
        self.if_taken(site, Form::Lookup, DType::I8, vec![rows])
    }

    fn uneven_table(&self, site: OpSite) -> Option<OpPlan> {
        let rows = self.row_scales(site)?;
        let width = large_weights(site)?.len() / rows.scales.len();
        if !tables::rows_are_worth_scales(&rows.scales, width) {
            return None;
        }
        self.if_taken(site, Form::Lookup, DType::I8, vec![rows])
    }

    /// For a table in int8.
    fn row_scales(&self, site: OpSite) -> Option<Quantization> {
        if self.settings.per_tensor || !tables::is_lookup(site.graph, site.op) {
            return None;
        }
        let table = large_weights(site)?;
        if table.len() < LEAST_ROW_ELEMENTS * table.shape()[0] {
            return None;
        }
        scales::symmetric(table, Some(0), DType::I8)
    }

    fn four_bits(&self, site: OpSite) -> Option<OpPlan> {
        let real = four_bit_weights(site)?;
        let form = if tables::is_lookup(site.graph, site.op) {
            Form::Lookup
        } else {
            Form::Same
        };
        let in_blocks = || {
            let blocks = scales::four_bits::in_blocks(real, self.settings.block_size?)?;
            let form = if self.blocks_skip_activation(site) {
                Form::SeparateActivation
            } else {
                form
            };
            self.if_taken(site, form, DType::I4, vec![blocks])
        };
        let axis = Some(0).filter(|_| !self.settings.is_per_tensor(site.op));
        let is_trained = is_trained_in_four_bits(self.chooser.module, site);
        let by_rows = || {
            let rows = scales::for_kernel(real, axis, DType::I4, is_trained)?;
            self.if_taken(site, form, DType::I4, vec![rows])
        };
        // Blocks would round trained weights anew.
        if is_trained {
            by_rows()
        } else {
            in_blocks().or_else(by_rows)
        }
    }

    fn blocks_skip_activation(&self, site: OpSite) -> bool {
        self.platform.has_quirk(Quirk::BlocksSkipActivation)
            && site.op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None
    }

    fn eight_bits(&self, site: OpSite) -> Option<OpPlan> {
        let roles = Roles::of(site.op);
        let axis = roles
            .axes
            .map(|axes| axes.channel)
            .filter(|_| !self.settings.is_per_tensor(site.op));
        let scales_of = |&value: &Value| {
            let real = float_constant(site.graph, value)
                .filter(|real| real.len() >= LEAST_INTEGER_ELEMENTS)?;
            scales::for_kernel(
                real,
                axis,
                DType::I8,
                self.chooser.module.is_quantization_aware,
            )
        };
        let weights = site
            .op
            .inputs
            .get(roles.weights.clone())
            .filter(|weights| !weights.is_empty())?;
        let scales = weights.iter().map(scales_of).collect::<Option<_>>()?;
        let form = if site.op.code == Code::Gather {
            Form::PickThenRestore
        } else {
            Form::Same
        };
        self.if_taken(site, form, DType::I8, scales)
    }

    /// The plan that gives the op's weights these scales, if the platform has a kernel for it.
    fn if_taken(
        &self,
        site: OpSite,
        form: Form,
        dtype: DType,
        scales: Vec<Quantization>,
    ) -> Option<OpPlan> {
        let mut plan = OpPlan {
            precision: Precision::Hybrid(dtype),
            form,
            ..unchanged(site)
        };
        let first = Roles::of(site.op).weights.start;
        for (operand, scales) in plan.operands[first..].iter_mut().zip(scales) {
            *operand = Operand::Own(Storage::new(dtype, scales));
        }
        if form == Form::PickThenRestore {
            plan.results[0] = plan.operands[first].storage().cloned();
        }

        let mut proposal = proposal(site, &plan);
        if form == Form::Lookup {
            proposal = lookup_proposal(proposal.operands[first].take()?)?;
        }
        proposal.kernel(self.platform).is_ok().then_some(plan)
    }

    /// For the operands that the kernel takes only in float32.
    fn restored_constants(&mut self, site: OpSite) -> Option<OpPlan> {
        let mut plan = unchanged(site);
        for (position, &input) in site.op.inputs.iter().enumerate() {
            if !self.restored.contains_key(&input)
                && let Some(storage) = self.smaller_form(site, position)
            {
                self.restored.insert(input, storage);
            }
            if let Some(storage) = self.restored.get(&input) {
                plan.operands[position] = Operand::Restored(storage.clone());
            }
        }
        plan.operands
            .iter()
            .any(|operand| *operand != Operand::Plain)
            .then_some(plan)
    }

    fn smaller_form(&self, site: OpSite, position: usize) -> Option<Storage> {
        let value = site.op.inputs[position];
        let real = float_constant(site.graph, value).filter(|real| !real.is_empty())?;
        let roles = Roles::of(site.op);
        let is_weights = roles.weights.contains(&position);
        let axis = roles.axes.filter(|_| is_weights).map(|axes| axes.channel);
        let if_restored = |storage: Storage| {
            self.can_restore(&storage, site.graph.fact(value))
                .then_some(storage)
        };

        let on_grid = |dtype| {
            let grid = scales::trained_grid(real, axis, dtype, ZeroPoint::Any)?;
            Some(Storage::new(dtype, grid))
        };
        if self.chooser.module.is_quantization_aware
            && axis.is_some()
            && let Some(in_bytes) = on_grid(DType::I8)
        {
            let is_large = real.len() >= LEAST_INTEGER_ELEMENTS;
            let packed = on_grid(DType::I4)
                .filter(|_| is_large)
                .and_then(if_restored);
            return packed.or_else(|| if_restored(in_bytes));
        }
        let is_large = real.len() >= LEAST_INTEGER_ELEMENTS && roles.states.is_empty();
        let mode = self.chooser.mode_of(site);
        if site.graph.has_widened_weights
            && is_large
            && is_weights
            && let Some(storage) = lossless_forms(real, axis.unwrap_or(0)).find_map(if_restored)
            && (storage != Storage::HALF || mode.is_none())
        {
            return Some(storage);
        }

        let is_passed_on = || {
            real.rank() > 1
                && routes::leads_to_weights(self.chooser.module, site.index, site.op, position)
        };
        let is_large_weights = is_large && (is_weights || is_passed_on());
        let has_no_integer_kernel = matches!(site.op.code, Code::Conv3d | Code::Conv3dTranspose);
        match mode? {
            Quantize::Float16
                if real.len() >= LEAST_HALF_ELEMENTS && fits_half(site, real, is_weights) =>
            {
                if_restored(Storage::HALF)
            }
            Quantize::Float16 => None,
            mode if is_large_weights
                && (matches!(mode, Quantize::Dynamic | Quantize::Int4)
                    || has_no_integer_kernel) =>
            {
                // A matrix that is passed on has its output channels last.
                let axis = if is_weights {
                    axis
                } else {
                    Some(real.rank() - 1)
                };
                let scales =
                    scales::symmetric(real, axis.filter(|_| !self.settings.per_tensor), DType::I8)?;
                if_restored(Storage::new(DType::I8, scales))
            }
            _ => None,
        }
    }

    fn can_restore(&self, storage: &Storage, real: &Fact) -> bool {
        let dequantize = Proposal {
            code: Code::Dequantize,
            attrs: Attrs::default(),
            operands: vec![Some(storage.fact_of(real))],
            results: vec![real.ty.clone()],
        };
        dequantize.kernel(self.platform).is_ok()
    }
}

/// The forms that hold the weights as they are, the smallest first. `axis` may have a scale for each index.
fn lossless_forms(real: &Tensor, axis: usize) -> impl Iterator<Item = Storage> {
    let on_grid = move |dtype| {
        Some(Storage::new(
            dtype,
            scales::trained_grid(real, Some(axis), dtype, ZeroPoint::Any)?,
        ))
    };
    let is_half = |_: &Storage| {
        real.cast(DType::F16).cast(DType::F32).values::<f32>() == real.values::<f32>()
    };
    [DType::I4, DType::I8]
        .into_iter()
        .filter_map(on_grid)
        .chain([Storage::HALF].into_iter().filter(is_half))
}

fn unchanged(site: OpSite) -> OpPlan {
    OpPlan {
        precision: Precision::Float,
        form: Form::Same,
        operands: vec![Operand::Plain; site.op.inputs.len()],
        results: vec![None; site.op.outputs.len()],
        fitted: Vec::new(),
    }
}

/// An op's one tensor of weights, if it is worth quantizing.
fn large_weights(site: OpSite<'_>) -> Option<&Tensor> {
    let weights = Roles::of(site.op).weights_of(site.op)?;
    float_constant(site.graph, weights).filter(|real| real.len() >= LEAST_INTEGER_ELEMENTS)
}

/// The op's weights, if four bits could hold them and would save room.
fn four_bit_weights(site: OpSite<'_>) -> Option<&Tensor> {
    /// One scale serves a whole table in int8. A scale for each row takes as much as four bits save on so many elements.
    const LEAST_TABLE_WIDTH: usize = 25;
    let real = large_weights(site).filter(|real| real.rank() > 1)?;
    let is_wide = real.len() >= LEAST_TABLE_WIDTH * real.shape()[0];
    let is_layer = matches!(site.op.code, Code::FullyConnected | Code::Conv2d);
    (is_layer || (is_wide && tables::is_lookup(site.graph, site.op))).then_some(real)
}

/// Whether a mode with four bits would change the op's weights.
pub fn rounds_to_four_bits(module: &Module, site: OpSite) -> bool {
    let has_whole_bytes = |real: &Tensor| real.shape()[real.rank() - 1].is_multiple_of(2);
    four_bit_weights(site).is_some_and(has_whole_bytes) && !is_trained_in_four_bits(module, site)
}

pub fn is_trained_in_four_bits(module: &Module, site: OpSite) -> bool {
    let axis = Roles::of(site.op).axes.map_or(0, |axes| axes.channel);
    let grid = |real| scales::trained_grid(real, Some(axis), DType::I4, ZeroPoint::Zero);
    module.is_quantization_aware && large_weights(site).and_then(grid).is_some()
}

/// An EMBEDDING_LOOKUP of one row of `table`.
fn lookup_proposal(table: Fact) -> Option<Proposal> {
    let indices = Type::new(DType::I32, [1usize.into()]);
    let mut row = table.ty.dims.clone()?;
    row[0] = 1usize.into();
    Some(Proposal {
        code: Code::EmbeddingLookup,
        attrs: Attrs::default(),
        operands: vec![Some(indices.into()), Some(table)],
        results: vec![Type::new(DType::F32, row)],
    })
}

/// Weights may lose their smallest values beside larger ones. Any other constant may be an epsilon or a mask, so each of
/// its elements must keep its size. Whole numbers may be ids, and must stay as they are.
fn fits_half(site: OpSite, real: &Tensor, is_weights: bool) -> bool {
    const HALF_NORMALS: std::ops::RangeInclusive<f32> = 6.2e-5..=65504.0;
    const MOST_EXACT_WHOLE: f32 = 2048.0;
    let magnitudes = if is_weights {
        scales::magnitudes(real, vital_axis(site, real))
    } else if real.len() >= LEAST_TABLE_ELEMENTS {
        scales::magnitudes(real, None)
    } else {
        Some(real.values::<f32>().iter().map(|x| x.abs()).collect())
    };
    let Some(magnitudes) = magnitudes else {
        return false;
    };

    let keeps_sizes = magnitudes
        .iter()
        .all(|magnitude| *magnitude == 0.0 || HALF_NORMALS.contains(magnitude));
    let changes_ids = || {
        magnitudes
            .iter()
            .any(|&magnitude| magnitude > MOST_EXACT_WHOLE)
            && whole_numbers::is_whole(real)
            && real.cast(DType::F16).cast(DType::F32).values::<f32>() != real.values::<f32>()
    };
    keeps_sizes && !changes_ids()
}

/// The axis of an op's weights along which each slice matters however small it is: a table's rows, and the channels of
/// a layer that gives a result, which may each have a unit of their own.
fn vital_axis(site: OpSite, weights: &Tensor) -> Option<usize> {
    /// A slice with fewer elements may be small by chance.
    const LEAST_SLICE_ELEMENTS: usize = 4;
    let gives_result = site
        .graph
        .users(site.op.output())
        .any(|user| user == OpId::RETURN);
    let axis = match Roles::of(site.op).axes {
        Some(axes) if gives_result => axes.channel,
        None if tables::is_lookup(site.graph, site.op) => 0,
        _ => return None,
    };
    (weights.len() >= LEAST_SLICE_ELEMENTS * weights.shape()[axis]).then_some(axis)
}

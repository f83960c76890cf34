//! Tells the user where a plan gives less than the mode asks for.

use super::Chooser;
use super::tables::is_lookup;
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{ErrorKind, first_few};
use crate::kernels::DENSE_WITH_BLOCKS;
use crate::ops::Roles;
use crate::quantize::Quantize;
use crate::quantize::plan::{OpPlan, Plan, Precision};
use crate::quantize::sites::{OpSite, Place, label, sites};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use std::collections::BTreeMap;

impl Chooser<'_> {
    pub(super) fn check_integer_only(&self) -> Result<()> {
        if !self.settings.integer_only || self.without_kernel.is_empty() {
            return Ok(());
        }
        let ops = self.labels(&self.without_kernel);
        let problem = diagnostic!(
            NoQuantizedKernel,
            "these ops have no {} kernel for their operands, or no range: {ops}",
            self.dtype
        );
        Err(problem
            .remedy("drop --integer-only to run them in float")
            .error(ErrorKind::Unsupported)
            .into())
    }

    pub fn fallback_warnings(&self, plan: &Plan) -> Vec<Diagnostic> {
        let all = [
            self.float_ops(),
            self.ops_the_platform_lacks(),
            self.weights_the_platform_lacks(plan),
            self.slow_convolutions(plan),
            self.weights_without_blocks(plan),
            self.nothing_to_quantize(plan),
        ];
        all.into_iter().flatten().collect()
    }

    pub fn labels(&self, places: &[Place]) -> String {
        let labels: Vec<_> = places
            .iter()
            .map(|&place| label(OpSite::at(self.module, place).op))
            .collect();
        first_few(&labels)
    }

    /// The ops whose plan passes `test`.
    fn planned(&self, plan: &Plan, test: impl Fn(OpSite, &OpPlan) -> bool) -> Vec<Place> {
        let passes = |site: &OpSite| plan.op(site.place()).is_some_and(|own| test(*site, own));
        sites(self.module)
            .filter(passes)
            .map(|site| site.place())
            .collect()
    }

    /// Such as "EXP (2), LOG (1)".
    fn counts(&self, places: &[Place]) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        for &place in places {
            *counts
                .entry(OpSite::at(self.module, place).op.name())
                .or_default() += 1;
        }
        let counts: Vec<_> = counts
            .iter()
            .map(|(name, count)| format!("{name} ({count})"))
            .collect();
        counts.join(", ")
    }

    fn float_ops(&self) -> Option<Diagnostic> {
        self.without_kernel.first()?;
        let ops = self.labels(&self.without_kernel);
        Some(diagnostic!(
            NoQuantizedKernel,
            "these ops stay in float, having no {} kernel for their operands, or no range: {ops}",
            self.dtype
        ))
    }

    fn ops_the_platform_lacks(&self) -> Option<Diagnostic> {
        self.refused_by_platform.first()?;
        let ops = self.counts(&self.refused_by_platform);
        Some(diagnostic!(
            NoQuantizedKernel,
            "{} lacks their quantized form, so these are in float: {ops}",
            self.platform
        ))
    }

    fn weights_the_platform_lacks(&self, plan: &Plan) -> Option<Diagnostic> {
        let places = self.coarser_on_newest_runtime(plan);
        places.first()?;
        let ops = self.counts(&places);
        Some(diagnostic!(
            NoQuantizedKernel,
            "{} lacks their quantized form, so these compute in float or keep more bits: {ops}",
            self.platform
        ))
    }

    fn slow_convolutions(&self, plan: &Plan) -> Option<Diagnostic> {
        let is_slow = |site: OpSite, own: &OpPlan| {
            let weights = own.operands.get(1).and_then(|weights| weights.storage());
            site.op.code == Code::Conv2d && weights.is_some_and(|own| own.dtype == DType::I4)
        };
        self.planned(plan, is_slow)
            .first()
            .filter(|_| self.platform.device.is_none())?;
        Some(diagnostic!(
            SlowKernel,
            "XNNPACK leaves int4 convolutions to the slower built-in kernel"
        ))
    }

    fn weights_without_blocks(&self, plan: &Plan) -> Option<Diagnostic> {
        let size = self.settings.block_size?;
        let places = self.planned(plan, |site, own| {
            let could_have_blocks =
                site.op.code == Code::FullyConnected || is_lookup(site.graph, site.op);
            let weights = own
                .operands
                .get(Roles::of(site.op).weights.start)
                .and_then(|operand| operand.storage());
            let is_asked = self.mode_of(site) == Some(Quantize::Int4);
            is_asked && could_have_blocks && weights.is_some_and(|weights| !weights.is_in_blocks())
        });
        places.first()?;
        let ops = self.labels(&places);
        let reason = if self
            .platform
            .has_version(Code::FullyConnected, DENSE_WITH_BLOCKS)
        {
            format!("blocks of {size} do not fit their weights")
        } else {
            format!("{} has no kernel for blocks", self.platform)
        };
        Some(diagnostic!(
            NoEffect,
            "these ops have no scale per block, since {reason}: {ops}"
        ))
    }

    fn nothing_to_quantize(&self, plan: &Plan) -> Option<Diagnostic> {
        let shrinks = |_: OpSite, own: &OpPlan| !matches!(own.precision, Precision::Integer(_));
        let is_idle = matches!(
            self.settings.mode?,
            Quantize::Float16 | Quantize::Dynamic | Quantize::Int4
        ) && self.planned(plan, shrinks).is_empty()
            && self.coarser_on_newest_runtime(plan).is_empty();
        is_idle.then(|| {
            diagnostic!(
                NoEffect,
                "the model has no float weights that are large enough to quantize"
            )
        })
    }
}

//! Makes the quantized module for one choice of precisions.

use super::apply::{Quantized, apply};
use super::choose::Chooser;
use super::draft::Draft;
use super::fit::{self, ErrorShares};
use super::measure::{Figures, Meter};
use super::observe::{Held, Notes};
use super::precisions::Precisions;
use super::{Context, Quantize, tune};
use crate::diagnostic::Diagnostic;
use crate::ir::Module;
use anyhow::Result;

/// The few samples that check a tuned model are noisy. It is given up if the plain one has less than this share of its loss.
const CLEARLY_BETTER: f64 = 0.8;

/// Headroom may raise the loss on the samples by this factor, and by as much as is lost at 45 dB.
const HEADROOM_COST: f64 = 1.1;
const SLIGHT_LOSS: f64 = 3e-5;

#[derive(Clone, Copy)]
pub struct Workshop<'a> {
    pub module: &'a Module,
    pub notes: &'a Notes,
    pub cx: &'a Context<'a>,
    /// Whether int16 ranges are widened.
    pub has_headroom: bool,
}

pub struct Product {
    pub draft: Draft,
    pub quantized: Quantized,
    pub error_shares: ErrorShares,
    /// Where it has less than its precisions ask for.
    pub warnings: Vec<Diagnostic>,
}

/// A product that has been measured.
pub struct Attempt {
    pub product: Product,
    pub outputs: Figures,
}

impl Workshop<'_> {
    /// The best model for `precisions`. In `int16x8` it has headroom, unless that costs accuracy.
    pub fn attempt(&self, precisions: &Precisions, meter: &Meter) -> Result<Attempt> {
        let tight = self.tuned_or_plain(precisions, meter)?;
        if self.cx.settings.mode != Some(Quantize::Int16x8) || !self.tunes(&meter.samples.held) {
            return Ok(tight);
        }
        let roomy = Workshop {
            has_headroom: true,
            ..*self
        };
        let roomy = roomy.tuned_or_plain(precisions, meter)?;
        let is_affordable =
            roomy.outputs.loss() <= HEADROOM_COST * tight.outputs.loss() + SLIGHT_LOSS;
        let keeps_floor = roomy.outputs.meet(self.cx.settings.floor());
        Ok(if is_affordable && keeps_floor {
            roomy
        } else {
            tight
        })
    }

    /// The tuned model, unless the plain one does better on samples that nothing was fitted to.
    fn tuned_or_plain(&self, precisions: &Precisions, meter: &Meter) -> Result<Attempt> {
        let held = &meter.samples.held;
        if self.tunes(held) {
            let tuned = self.make_tuned(precisions, held)?;
            let measured = meter.measure(&tuned, true)?;
            let plain_loss = meter.checked_loss(&self.make_plain(precisions, Some(held))?)?;
            if CLEARLY_BETTER * measured.checked_loss <= plain_loss {
                return Ok(Attempt {
                    product: tuned,
                    outputs: measured.outputs,
                });
            }
        }
        self.attempt_plain(precisions, meter)
    }

    pub fn attempt_plain(&self, precisions: &Precisions, meter: &Meter) -> Result<Attempt> {
        let product = self.make_plain(precisions, Some(&meter.samples.held))?;
        Ok(Attempt {
            outputs: meter.measure(&product, false)?.outputs,
            product,
        })
    }

    fn tunes(&self, held: &[Held]) -> bool {
        self.cx.settings.tunes(self.module) && held.iter().all(Held::can_be_fitted)
    }

    /// Each range is that of the samples, and each weight is rounded to the nearest step.
    pub fn make_plain(&self, precisions: &Precisions, held: Option<&[Held]>) -> Result<Product> {
        let draft = self.plain_draft(precisions, held.unwrap_or_default())?;
        self.finish(draft, None)
    }

    fn make_tuned(&self, precisions: &Precisions, held: &[Held]) -> Result<Product> {
        self.finish(self.draft(precisions, held)?, Some(held))
    }

    fn plain_draft(&self, precisions: &Precisions, held: &[Held]) -> Result<Draft> {
        let mut draft = Draft::new(self.module, &self.notes.ranges, precisions);
        draft.substitute(held, self.cx)?;
        Ok(draft)
    }

    /// It is tuned, if the settings and the samples allow that.
    pub fn draft(&self, precisions: &Precisions, held: &[Held]) -> Result<Draft> {
        if !self.tunes(held) {
            return self.plain_draft(precisions, held);
        }
        let mut draft = Draft::new(self.module, &self.notes.ranges, precisions);
        tune::balance_channels(&mut draft, self.notes, self.cx)?;
        draft.substitute(held, self.cx)?;
        tune::adjust_ranges(&mut draft, held, self.cx)?;
        Ok(draft)
    }

    /// With `fit_to`, the weights are fitted to those samples.
    fn finish(&self, mut draft: Draft, fit_to: Option<&[Held]>) -> Result<Product> {
        if self.has_headroom {
            tune::headroom::widen(&mut draft);
        }
        let chooser = Chooser::new(&draft, self.cx.settings, self.cx.platform)?;
        let mut plan = chooser.plan()?;
        let warnings = chooser.fallback_warnings(&plan);

        let mut error_shares = ErrorShares::default();
        if let Some(held) = fit_to {
            error_shares = fit::fit(&draft.module, &mut plan, held, self.notes, self.cx)?;
        }
        Ok(Product {
            quantized: apply(&draft.module, &plan)?,
            draft,
            error_shares,
            warnings,
        })
    }
}

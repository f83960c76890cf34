//! What a quantized model must reach, and the refusals if it does not.

use super::measure::Figures;
use super::{Quantize, Settings};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::ErrorKind;
use crate::eval::{COLLAPSE_DB, Figure, Standard};
use anyhow::Result;

/// What a damaged model is brought back to.
pub const REPAIRED: Standard = Standard::Usual {
    divergence: 0.01,
    embedding_db: 28.0,
    other_db: 28.0,
};

impl Settings {
    /// `None` unless the user has stated a floor.
    pub(super) fn stated_floor(&self) -> Option<Standard> {
        let is_stated = self.min_snr_db.is_some() || self.min_agreement.is_some();
        is_stated.then_some(Standard::Stated {
            snr_db: self.min_snr_db,
            agreement: self.min_agreement,
        })
    }

    /// A model below this is refused.
    pub(super) fn floor(&self) -> Standard {
        let usable = Standard::usable(COLLAPSE_DB, self.has_four_bits());
        self.stated_floor().unwrap_or(usable)
    }

    /// With no floor stated, a model below this is damaged, and worth a few more bits.
    pub(super) fn healthy(&self) -> Standard {
        Standard::healthy(COLLAPSE_DB, self.has_four_bits())
    }
}

/// Fails for figures that cannot show whether the floor is met.
pub fn check_measurable(outputs: &Figures, settings: &Settings) -> Result<()> {
    // A ratio of NaN to NaN would say that the model is exact.
    if let Some((name, _)) = outputs.0.iter().find(|(_, figure)| figure.is_all_nan) {
        let problem = diagnostic!(
            NeedsSamples,
            "the float model gives only NaN for output '{name}' on the calibration samples"
        );
        let remedy = "check its weights, and that the samples are preprocessed as in the app";
        let problem = problem.about(name).remedy(remedy);
        return Err(problem.error(ErrorKind::InvalidOptions).into());
    }
    Figure::check_agreement_applies(outputs.0.iter().map(|(_, own)| own), settings.min_agreement)
}

pub fn check_floor(outputs: &Figures, settings: &Settings) -> Result<()> {
    match outputs.worst(settings.floor()) {
        Some((name, figure)) if !outputs.meet(settings.floor()) => {
            let problem = too_coarse(name, figure, settings);
            Err(problem.error(ErrorKind::Unsupported).into())
        }
        _ => Ok(()),
    }
}

fn too_coarse(name: &str, figure: &Figure, settings: &Settings) -> Diagnostic {
    let misses_ratio = settings
        .min_snr_db
        .is_some_and(|floor| figure.snr_db < floor);
    let verdict = match (settings.min_snr_db, settings.min_agreement) {
        (Some(floor), _) if misses_ratio => format!("the model does not reach --min-snr {floor}"),
        (_, Some(floor)) => {
            let percent = 100.0 * floor as f32;
            format!("the model does not reach --min-agreement {percent}%")
        }
        _ => "quantized, the model collapses".into(),
    };

    let mut remedies = Vec::new();
    if settings.max_size.is_some() {
        remedies.push("raise --max-size".to_string());
    }
    if settings.integer_only {
        remedies.push("allow float ops, which --integer-only and --target edgetpu rule out".into());
    }
    let mut ports = [settings.input_type, settings.output_type]
        .into_iter()
        .flatten();
    if ports.any(|dtype| dtype.is_integer()) {
        remedies.push("leave the inputs and outputs float".into());
    }
    if settings.mode == Some(Quantize::Int8) {
        remedies.push("use --quantize int16x8".into());
    }
    let lower_floor = match (settings.min_agreement, figure.agreement()) {
        (Some(_), Some(agreement)) if !misses_ratio => {
            format!("--min-agreement {}%", (100.0 * agreement).floor().max(0.0))
        }
        _ => format!("--min-snr {}", figure.snr_db.floor()),
    };
    remedies.push(format!("accept the loss with {lower_floor}"));

    let problem = diagnostic!(
        AccuracyTooLow,
        "{verdict}: at best, output '{name}' has {} against the float model",
        figure.summary()
    );
    problem.about(name).remedy(remedies.join(", or "))
}

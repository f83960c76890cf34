//! A comparison as JSON. `docs/checks.md` documents the shape.

use super::{Agreement, Change, Comparison};
use crate::diagnostic::Diagnostic;
use serde::Serialize;

/// JSON has no infinity, so ratios stop at 999 dB either way.
pub fn finite_db(ratio: f64) -> f64 {
    ratio.clamp(-999.0, 999.0)
}

#[derive(Serialize)]
struct ComparisonJson<'a> {
    format: u32,
    models: &'a [String; 2],
    bytes: Option<[u64; 2]>,
    changes: &'a [Change],
    outputs: Vec<AgreementJson<'a>>,
    layers: Vec<AgreementJson<'a>>,
    first_divergence: Option<&'a str>,
    warnings: &'a [Diagnostic],
    passed: bool,
    failures: &'a [String],
}

#[derive(Serialize)]
pub struct AgreementJson<'a> {
    name: &'a str,
    snr_db: f64,
    max_error: f64,
    detail: Option<&'a str>,
    top1_agreement: Option<f64>,
    kl_divergence: Option<f64>,
    cosine: Option<f64>,
    accuracy: Option<[f64; 2]>,
    effect_db: Option<f64>,
}

impl<'a> AgreementJson<'a> {
    pub fn of(agreement: &'a Agreement) -> Self {
        AgreementJson {
            name: &agreement.name,
            snr_db: finite_db(agreement.snr_db),
            max_error: agreement.max_error.min(f64::MAX),
            detail: agreement.detail.as_deref(),
            top1_agreement: agreement.top1_agreement,
            kl_divergence: agreement.kl_divergence.map(|own| own.min(f64::MAX)),
            cosine: agreement.cosine,
            accuracy: agreement.accuracy,
            effect_db: agreement.effect_db.map(finite_db),
        }
    }
}

impl Comparison {
    /// The comparison as a JSON object. Later versions of its format only add fields.
    pub fn to_json(&self) -> String {
        let document = ComparisonJson {
            format: 1,
            models: &self.models,
            bytes: self.bytes,
            changes: &self.changes,
            outputs: self.outputs.iter().map(AgreementJson::of).collect(),
            layers: self.layers.iter().map(AgreementJson::of).collect(),
            first_divergence: self.first_divergence.as_deref(),
            warnings: &self.warnings,
            passed: self.passed(),
            failures: &self.failures,
        };
        serde_json::to_string_pretty(&document).expect("every key is a string")
    }
}

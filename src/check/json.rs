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
struct AgreementJson<'a> {
    name: &'a str,
    snr_db: f64,
    max_error: f64,
    detail: Option<&'a str>,
}

impl<'a> AgreementJson<'a> {
    fn of(agreement: &'a Agreement) -> Self {
        AgreementJson {
            name: &agreement.name,
            snr_db: finite_db(agreement.snr_db),
            max_error: agreement.max_error.min(f64::MAX),
            detail: agreement.detail.as_deref(),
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

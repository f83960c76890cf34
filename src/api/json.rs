//! Results as JSON. `docs/converting.md` and `docs/checks.md` describe the shapes. Later versions only add fields.

use super::{CustomOpUse, Inspection, Report, Signature, Written};
use crate::check::{AgreementJson, OpCost, finite_db};
use crate::diagnostic::Diagnostic;
use crate::error::Error;
use crate::firmware::CArray;
use crate::kernels::Obstacle;
use serde::Serialize;
use serde_json::{Map, Value};
use std::collections::BTreeMap;

/// The version of every shape here.
const FORMAT: u32 = 1;

#[derive(Serialize)]
struct ReportJson<'a> {
    bytes: u64,
    signatures: &'a [Signature],
    ops: &'a BTreeMap<String, usize>,
    custom_ops: &'a [CustomOpUse],
    min_runtime: Option<&'a str>,
    snr_db: Option<Map<String, Value>>,
    accuracy: Vec<AgreementJson<'a>>,
    calibration_samples: usize,
    measured_samples: usize,
    kept_float: &'a [String],
    metadata: Option<&'a Value>,
    warnings: Vec<&'a Diagnostic>,
}

impl<'a> ReportJson<'a> {
    fn of(report: &'a Report) -> Self {
        let ratios = report.accuracy.as_ref().map(|accuracy| {
            accuracy
                .outputs
                .iter()
                .map(|output| (output.name.clone(), finite_db(output.snr_db).into()))
                .collect()
        });
        let outputs = report
            .accuracy
            .iter()
            .flat_map(|accuracy| &accuracy.outputs);
        ReportJson {
            bytes: report.bytes,
            signatures: &report.signatures,
            ops: &report.ops,
            custom_ops: &report.custom_ops,
            min_runtime: report.min_runtime.as_deref(),
            snr_db: ratios,
            accuracy: outputs.map(AgreementJson::of).collect(),
            calibration_samples: report.calibration_samples,
            measured_samples: report.measured_samples,
            kept_float: &report.kept_float,
            metadata: report.metadata.as_ref().map(|metadata| metadata.json()),
            warnings: report.warnings.iter().collect(),
        }
    }
}

#[derive(Serialize)]
struct CArrayJson<'a> {
    source: String,
    header: String,
    prefix: &'a str,
    arena_bytes: u64,
}

impl<'a> CArrayJson<'a> {
    fn of(array: &'a CArray) -> Self {
        CArrayJson {
            source: array.source_path.display().to_string(),
            header: array.header_path.display().to_string(),
            prefix: array.prefix(),
            arena_bytes: array.arena_bytes,
        }
    }
}

#[derive(Serialize)]
struct WrittenJson<'a> {
    #[serde(flatten)]
    report: ReportJson<'a>,
    c_array: Option<CArrayJson<'a>>,
    format: u32,
}

impl Written {
    /// What `tf2lite convert --json` prints, but for the file's name and the time.
    pub fn to_json(&self) -> String {
        let report = ReportJson {
            warnings: self.warnings().collect(),
            ..ReportJson::of(self.model.report())
        };
        text(&WrittenJson {
            report,
            c_array: self.c_array.as_ref().map(CArrayJson::of),
            format: FORMAT,
        })
    }
}

#[derive(Serialize)]
struct InspectionJson<'a> {
    format: u32,
    model_format: &'static str,
    signature_keys: &'a [String],
    likely_inputs: &'a [String],
    likely_outputs: &'a [String],
    tensorflow_ops: &'a BTreeMap<String, usize>,
    blocked_by: Option<String>,
    model: Option<ReportJson<'a>>,
    runs_on_target: Option<bool>,
    obstacles: &'a [Obstacle],
    costs: &'a [OpCost],
    memory: Option<&'a crate::memory::Memory>,
}

impl Inspection {
    /// What `tf2lite inspect --json` prints.
    pub fn to_json(&self) -> String {
        text(&InspectionJson {
            format: FORMAT,
            model_format: self.format.name(),
            signature_keys: &self.signature_keys,
            likely_inputs: &self.likely_inputs,
            likely_outputs: &self.likely_outputs,
            tensorflow_ops: &self.tensorflow_ops,
            blocked_by: self.model.as_ref().err().map(ToString::to_string),
            model: self.model.as_ref().ok().map(ReportJson::of),
            runs_on_target: self.obstacles.as_ref().map(Vec::is_empty),
            obstacles: self.obstacles.as_deref().unwrap_or_default(),
            costs: &self.costs,
            memory: self.memory.as_ref(),
        })
    }
}

#[derive(Serialize)]
struct FailureJson<'a> {
    error: ErrorJson<'a>,
}

#[derive(Serialize)]
struct ErrorJson<'a> {
    kind: &'static str,
    message: String,
    code: &'static str,
    subject: Option<&'a str>,
}

impl Error {
    /// What the command prints for a failure, with `--json`.
    pub fn to_json(&self) -> String {
        let diagnostic = self.diagnostic();
        let error = ErrorJson {
            kind: self.kind().name(),
            message: self.to_string(),
            code: diagnostic.code.name(),
            subject: diagnostic.subject.as_deref(),
        };
        text(&FailureJson { error })
    }
}

/// Through a `Value`, which widens a float32 exactly: a reader then gets the very scale that the file has.
fn text(document: &impl Serialize) -> String {
    format!(
        "{:#}",
        serde_json::to_value(document).expect("every key is a string")
    )
}

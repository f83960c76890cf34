//! A comparison as JSON. `docs/checks.md` documents the shape.

use super::{Agreement, Change, Comparison};
use serde_json::{Value, json};

impl Comparison {
    /// The comparison as a JSON object. Later versions of its format only add fields.
    pub fn to_json(&self) -> String {
        let change = |change: &Change| json!({ "kind": change.kind.name(), "subject": change.subject, "detail": change.detail });
        let agreements = |all: &[Agreement]| all.iter().map(Agreement::json).collect::<Value>();
        let document = json!({
            "format": 1,
            "models": self.models,
            "bytes": self.bytes,
            "changes": self.changes.iter().map(change).collect::<Value>(),
            "outputs": agreements(&self.outputs),
            "layers": agreements(&self.layers),
            "first_divergence": self.first_divergence,
            "warnings": self.warnings,
        });
        format!("{document:#}")
    }
}

impl Agreement {
    /// JSON has no infinity, so ratios stop at 999 dB either way.
    fn json(&self) -> Value {
        json!({ "name": self.name, "snr_db": self.snr_db.clamp(-999.0, 999.0), "max_error": self.max_error.min(f64::MAX) })
    }
}

//! The gates that a comparison must pass. Each gives a sentence if it fails.

use super::CheckOptions;
use crate::check::{Agreement, Comparison};
use crate::error::error;
use crate::eval::{Figure, Standard};
use anyhow::{Result, ensure};

/// A bound on each output's figures.
struct Gate {
    /// What is said of an output that fails it.
    fault: String,
    fails: Box<dyn Fn(&Agreement) -> bool>,
}

impl Gate {
    fn new(fault: String, fails: impl Fn(&Agreement) -> bool + 'static) -> Gate {
        Gate {
            fault,
            fails: Box::new(fails),
        }
    }
}

impl CheckOptions {
    pub(super) fn check_gates(&self) -> Result<()> {
        let gates = [
            ("--min-snr", self.min_snr_db),
            ("--max-growth", self.max_growth),
            ("--max-divergence", self.max_divergence),
            ("--max-accuracy-drop", self.max_accuracy_drop),
        ];
        // A gate at NaN would let everything pass.
        for (flag, gate) in gates {
            ensure!(
                gate.is_none_or(f64::is_finite),
                error!(InvalidOptions, "{flag} must be a finite number")
            );
        }
        ensure!(
            self.min_agreement
                .is_none_or(|least| (0.0..=1.0).contains(&least)),
            error!(InvalidOptions, "--min-agreement must be from 0 to 100%")
        );
        Ok(())
    }

    /// Whether any gate needs the models to run.
    pub(super) fn gates_results(&self) -> bool {
        let gates = [
            self.min_snr_db,
            self.min_agreement,
            self.max_divergence,
            self.max_accuracy_drop,
        ];
        gates.iter().any(Option::is_some)
    }

    pub(super) fn diff_failures(&self, comparison: &mut Comparison) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        let has_gates = !self.only.is_empty() || self.gates_results() || self.max_growth.is_some();
        let changes = comparison.changes.iter();
        match changes
            .filter(|change| !has_gates || self.only.contains(&change.kind))
            .count()
        {
            0 => {}
            1 => failures.push("1 change".into()),
            count => failures.push(format!("{count} changes")),
        }
        failures.extend(self.result_failures(comparison)?);
        if let Some(most) = self.max_growth
            && comparison.growth().is_some_and(|growth| growth > most)
        {
            failures.push(format!("the file grew by more than {most}%"));
        }
        Ok(failures)
    }

    /// An output that no gate covers must be as close as the models' types let it be.
    pub(super) fn verify_failures(&self, comparison: &mut Comparison) -> Result<Vec<String>> {
        let mut failures = self.result_failures(comparison)?;
        let failed = worst(comparison, |output| {
            output.passes_gates.is_none() && !comparison.agrees(output)
        });
        failures.extend(failed.map(|output| {
            let least_db = comparison.expected_snr_db;
            if output.snr_db < least_db {
                self.failure(output, &format!("is below {least_db} dB"))
            } else {
                self.failure(output, "has collapsed")
            }
        }));
        Ok(failures)
    }

    fn covers(&self, output: &Agreement) -> bool {
        let has_numbers = output.snr_db > f64::NEG_INFINITY;
        self.min_snr_db.is_some()
            || has_numbers && self.min_agreement.and(output.figure.agreement()).is_some()
            || has_numbers && self.max_divergence.and(output.kl_divergence).is_some()
            || has_numbers && self.max_accuracy_drop.and(output.accuracy).is_some()
    }

    /// Also notes in each output how it has fared.
    fn result_failures(&self, comparison: &mut Comparison) -> Result<Vec<String>> {
        self.check_gates_apply(&comparison.outputs)?;
        let gates = self.result_gates();
        for output in &mut comparison.outputs {
            let fails = gates.iter().any(|gate| (gate.fails)(output));
            if fails || self.covers(output) {
                output.passes_gates = Some(!fails);
            }
        }

        let failure = |gate: &Gate| {
            let output = worst(comparison, &gate.fails)?;
            Some(self.failure(output, &gate.fault))
        };
        Ok(gates.iter().filter_map(failure).collect())
    }

    fn result_gates(&self) -> Vec<Gate> {
        // An output that could not be compared has none of the figures.
        let is_unrelated = |output: &Agreement| output.snr_db == f64::NEG_INFINITY;

        let mut gates = Vec::new();
        if let Some(least) = self.min_snr_db {
            let fault = format!("is below {least} dB");
            gates.push(Gate::new(fault, move |output| output.snr_db < least));
        }
        if let Some(least) = self.min_agreement {
            let floor = Standard::Stated {
                snr_db: Some(f64::MIN),
                agreement: Some(least),
            };
            let fault = format!("agrees less than {}%", 100.0 * least as f32);
            gates.push(Gate::new(fault, move |output| {
                output.figure.excess(floor) > 1.0
            }));
        }
        if let Some(most) = self.max_divergence {
            let fault = format!("diverges by more than {most}");
            gates.push(Gate::new(fault, move |output| {
                is_unrelated(output) || output.kl_divergence.is_some_and(|own| own > most)
            }));
        }
        if let Some(most) = self.max_accuracy_drop {
            let drops = move |[before, after]: [f64; 2]| 100.0 * (before - after) > most + 1e-9;
            let fault = format!("has lost more than {most} points of accuracy");
            gates.push(Gate::new(fault, move |output| {
                is_unrelated(output) || output.accuracy.is_some_and(drops)
            }));
        }
        gates
    }

    /// A gate that no output has a figure for would let everything pass.
    fn check_gates_apply(&self, outputs: &[Agreement]) -> Result<()> {
        if outputs
            .iter()
            .any(|output| output.snr_db == f64::NEG_INFINITY)
        {
            return Ok(());
        }
        Figure::check_agreement_applies(outputs.iter().map(|own| &own.figure), self.min_agreement)?;
        ensure!(
            self.max_divergence.is_none() || outputs.iter().any(|own| own.kl_divergence.is_some()),
            error!(
                InvalidOptions,
                "--max-divergence: no output reads as classes\nstate the gate with --min-snr"
            )
        );
        ensure!(
            self.max_accuracy_drop.is_none() || outputs.iter().any(|own| own.accuracy.is_some()),
            error!(
                InvalidOptions,
                "--max-accuracy-drop: no output has labels that fit it\ngive --data an .npz file with the inputs and an array 'label', with one class for each sample, counted from 0"
            )
        );
        Ok(())
    }

    fn failure(&self, output: &Agreement, fault: &str) -> String {
        let hint =
            if self.data.is_none() && self.samples.0.is_empty() && output.max_error.is_finite() {
                " on seeded inputs; --data gives real ones"
            } else {
                ""
            };
        format!("output {} {fault}: {}{hint}", output.name, output.summary())
    }
}

/// Of the outputs that fail, that with the lowest ratio.
fn worst(comparison: &Comparison, fails: impl Fn(&Agreement) -> bool) -> Option<&Agreement> {
    let failing = comparison.outputs.iter().filter(|output| fails(output));
    failing.min_by(|a, b| a.snr_db.total_cmp(&b.snr_db))
}

//! Decides where a wide number may be computed in a narrower type.

use super::{Findings, int64};
use crate::error::unsupported;
use crate::ir::{Module, Origin};
use crate::target::Platform;
use anyhow::Result;

/// What becomes of a node whose result may change in a narrower type.
#[derive(Clone, Copy, PartialEq)]
pub enum Narrowing {
    Refuse,
    /// Refuses too, but marks the node so that the next attempt makes it a Flex op.
    LeaveToFlex,
    Allow,
}

/// A node that is computed in a narrower type, in which its result may differ.
pub(super) struct Loss {
    pub origin: Origin,
    /// Completes a sentence that starts with the node.
    pub reason: String,
}

/// Returns whether the module has changed.
pub fn narrow(module: &mut Module, platform: &Platform, findings: &mut Findings) -> bool {
    findings.losses.clear();
    int64::narrow_int64(module, platform, &mut findings.warnings)
}

/// Turns the losses into warnings if they are allowed, and into a refusal if not.
pub fn settle_narrowing(findings: &mut Findings, narrowing: Narrowing) -> Result<()> {
    let losses = std::mem::take(&mut findings.losses);
    let lines = losses
        .iter()
        .map(|loss| format!("{} {}", loss.origin, loss.reason));
    if losses.is_empty() || narrowing == Narrowing::Allow {
        findings.warnings.extend(lines);
        return Ok(());
    }
    unsupported!(
        "{}\npass --allow-narrowing to accept that",
        lines.collect::<Vec<_>>().join("\n")
    )
}

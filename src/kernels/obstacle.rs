//! The verdict on a whole model: which ops do not run on a platform, why, and what to do.

use super::usage::usages;
use super::{Platform, Quirk, Release, Target, Usage};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{ErrorKind, printable};
use crate::ir::{Module, Op, Type};
use crate::ops::Limit;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use std::fmt;

/// Ops of one name that a target, or an old runtime, does not run for one reason.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Obstacle {
    /// The builtin's or the custom op's name, or else `input` or `output`.
    pub op: String,
    /// How many such ops there are.
    pub count: usize,
    /// The node, layer or tensor that the first comes from.
    pub example: String,
    /// Why they do not run, for people to read.
    pub reason: String,
    /// What to do about it, likewise.
    pub fix: String,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Obstacle {
            op,
            count,
            example,
            reason,
            fix,
        } = self;
        let place = if *count == 1 {
            "at".into()
        } else {
            format!("{count} times, first at")
        };
        write!(f, "{op} ({place} '{example}'): {reason}; {fix}")
    }
}

/// The cause of a refusal, kept whole for `inspect`.
#[derive(Debug)]
pub struct Blocked(pub Vec<Obstacle>);

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let count: usize = self.0.iter().map(|obstacle| obstacle.count).sum();
        let ops_are = if count == 1 { "op is" } else { "ops are" };
        write!(f, "{count} {ops_are} in the way")?;
        for obstacle in &self.0 {
            write!(f, "\n{obstacle}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Blocked {}

impl Platform {
    /// In the order in which they first occur. `is_settled` picks the ops to judge.
    pub fn obstacles(&self, module: &Module, is_settled: impl Fn(&Op) -> bool) -> Vec<Obstacle> {
        if !self.is_restricted() {
            return Vec::new();
        }
        let mut obstacles = Vec::from_iter(self.string_port(module));
        for Usage { graph, op, .. } in usages(module).filter(|usage| is_settled(usage.op)) {
            let Some(limit) = self.limit_in_place(graph, op) else {
                continue;
            };
            let name = printable(&op.name());
            let reason = reason(op.code, limit);
            match obstacles
                .iter_mut()
                .find(|known| known.op == name && known.reason == reason)
            {
                Some(known) => known.count += 1,
                None => {
                    let example = printable(&op.origin.path());
                    obstacles.push(Obstacle {
                        op: name,
                        count: 1,
                        example,
                        reason,
                        fix: self.fix(op.code, limit),
                    });
                }
            }
        }
        obstacles
    }

    /// Refuses a module that has obstacles.
    pub fn check(&self, module: &Module, is_settled: impl Fn(&Op) -> bool) -> Result<()> {
        let obstacles = self.obstacles(module, is_settled);
        if obstacles.is_empty() {
            return Ok(());
        }
        let verdict = diagnostic!(CannotRunThere, "{self} cannot run the model")
            .error(ErrorKind::Unsupported);
        Err(anyhow::Error::new(Blocked(obstacles)).context(verdict))
    }

    /// What the user should know, although the module has no obstacle.
    pub fn caveats(&self, module: &Module) -> Vec<Diagnostic> {
        let mut caveats = Vec::new();
        for usage in usages(module).filter(|usage| usage.op.code == Code::Custom) {
            let name = usage.op.name();
            if self
                .device
                .is_some_and(|device| !device.custom_ops.contains(&name.as_str()))
            {
                caveats.push(
                    diagnostic!(
                        ForeignOp,
                        "{self} does not have {name}, so the app must register it"
                    )
                    .about(name),
                );
            }
        }
        if self.must_decline_xnnpack(module) {
            let slow = diagnostic!(
                SlowKernel,
                "{self} will run the model without XNNPACK, with which it may fail to resize the inputs of one that has \
                 loops, branches or float16 tensors"
            );
            caveats.push(slow.remedy("for more speed, fix their sizes with --shape"));
        }
        caveats
    }

    /// Whether the module would meet [`Quirk::ResizeBreaksXnnpack`].
    pub fn must_decline_xnnpack(&self, module: &Module) -> bool {
        let is_fragile = |usage: Usage| match usage.op.code {
            Code::While | Code::If => true,
            Code::Dequantize => false,
            _ => usage
                .operands()
                .any(|input| usage.graph.dtype(input) == DType::F16),
        };
        let is_resizable = || {
            ports(module)
                .iter()
                .any(|port| port.side == "input" && port.ty.shape().is_none())
        };
        self.has_quirk(Quirk::ResizeBreaksXnnpack)
            && is_resizable()
            && usages(module).any(is_fragile)
    }

    /// A string that no op touches would escape a device's table.
    fn string_port(&self, module: &Module) -> Option<Obstacle> {
        self.device?;
        let mut strings = ports(module);
        strings.retain(|port| port.ty.dtype == DType::String);
        let first = strings.first()?;
        Some(Obstacle {
            op: first.side.into(),
            count: strings
                .iter()
                .filter(|port| port.side == first.side)
                .count(),
            example: printable(first.name),
            reason: "it is a string".into(),
            fix: self.fix(Code::Return, Limit::DType(DType::String)),
        })
    }

    fn fix(&self, code: Code, limit: Limit) -> String {
        if let Limit::TooNew(version) = limit
            && let Some(since) = Release::first_with(code, version)
        {
            return format!("replace it in the model, or use --min-runtime {since}");
        }
        let fix = match limit {
            Limit::Unregistered => {
                "register it in the app and pass --allow-custom-ops, or try --no-composites"
            }
            Limit::OpenShape => {
                "fix the inputs' sizes with --shape, or cut off what depends on data with --outputs"
            }
            Limit::DType(DType::F32) | Limit::Hybrid if !self.has_floats() => {
                "convert the float model with --quantize int8 and --calibration"
            }
            Limit::Hybrid | Limit::Quantized(_) => {
                "convert the float model, and without --integer-only"
            }
            Limit::DType(DType::I32) => "compute it in float32 in the model, or in the app",
            Limit::DType(DType::F32) => "compute it in the app",
            Limit::DType(_) if self.is_for(Target::Gpu) => "use float32 in the model",
            Limit::DType(_) => "use float32 or int32 in the model",
            Limit::Computed(_) => "make it a constant in the model",
            _ => {
                "replace it in the model, or cut the model before it with --outputs and do the rest in the app"
            }
        };
        fix.into()
    }
}

/// An input or an output of a module.
struct Port<'a> {
    /// "input" or "output".
    side: &'static str,
    name: &'a str,
    ty: &'a Type,
}

fn ports(module: &Module) -> Vec<Port<'_>> {
    let mut ports = Vec::new();
    for entry in &module.entries {
        let graph = &module.graphs[entry.graph];
        for (name, &input) in entry.inputs.iter().zip(&graph.inputs) {
            ports.push(Port {
                side: "input",
                name,
                ty: graph.ty(input),
            });
        }
        for (name, &output) in entry.outputs.iter().zip(graph.outputs()) {
            ports.push(Port {
                side: "output",
                name,
                ty: graph.ty(output),
            });
        }
    }
    ports
}

/// A limit of the op `code`, in words.
pub fn reason(code: Code, limit: Limit) -> String {
    match limit {
        Limit::Internal | Limit::Absent => "there is no such kernel".into(),
        Limit::Unregistered => "it is a custom op".into(),
        Limit::OpenShape => "a size is not known before the model runs".into(),
        Limit::DType(dtype) => format!("the kernel does not take {dtype}"),
        Limit::Quantized(dtype) => format!("the kernel does not take quantized {dtype}"),
        Limit::Hybrid => "the kernel does not take such quantized weights beside floats".into(),
        Limit::Rank(most) => format!("the kernel takes at most {most} axes here"),
        Limit::LeastRank(1) => "the kernel takes no scalar".into(),
        Limit::LeastRank(least) => format!("the kernel needs at least {least} axes"),
        Limit::IndexType(operand) => format!("the kernel needs operand {operand} in int32"),
        Limit::Computed(operand) => format!("the kernel needs operand {operand} to be constant"),
        Limit::Rescaling => "the kernel keeps its operand's scale and zero point".into(),
        Limit::SkippingWindow => {
            "XNNPACK misplaces SAME padding where the stride is longer than the filter".into()
        }
        Limit::TooNew(version) => match Release::first_with(code, version) {
            Some(since) => format!("version {version} came with runtime {since}"),
            None => format!("no release is known to have version {version}"),
        },
        Limit::Version(most) => format!("the kernel takes op versions up to {most}"),
        Limit::Other(limit) => format!("the kernel {limit}"),
    }
}

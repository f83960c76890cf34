//! The verdict on a whole model: which ops do not run on a platform, why, and what to do.

use super::usage::Form;
use super::usage::usages;
use super::{Lack, Platform, Release, Usage};
use crate::error::{Error, ErrorKind, printable};
use crate::ir::{Module, Op, Type};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use std::fmt;

/// Ops of one name that a target, or an old runtime, does not run for one reason.
#[derive(Clone, Debug, PartialEq)]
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
        write!(
            f,
            "{count} {} in the way",
            if count == 1 { "op is" } else { "ops are" }
        )?;
        self.0
            .iter()
            .try_for_each(|obstacle| write!(f, "\n{obstacle}"))
    }
}

impl std::error::Error for Blocked {}

impl Platform {
    /// In the order in which they first occur. `is_settled` picks the ops to judge.
    pub fn obstacles(&self, module: &Module, is_settled: impl Fn(&Op) -> bool) -> Vec<Obstacle> {
        let mut obstacles = Vec::from_iter(self.string_port(module));
        for Usage { graph, op, .. } in
            usages(module).filter(|usage| self.is_restricted() && is_settled(usage.op))
        {
            let Some(lack) = self.lack_in_place(graph, op) else {
                continue;
            };
            let (name, reason) = (printable(&op.name()), reason(lack));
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
                        fix: self.fix(lack),
                    });
                }
            }
        }
        obstacles
    }

    /// Refuses a module that has obstacles.
    pub fn admit(&self, module: &Module, is_settled: impl Fn(&Op) -> bool) -> Result<()> {
        let obstacles = self.obstacles(module, is_settled);
        if obstacles.is_empty() {
            return Ok(());
        }
        let verdict = Error::new(
            ErrorKind::Unsupported,
            format!("{self} cannot run the model"),
        );
        Err(anyhow::Error::new(Blocked(obstacles)).context(verdict))
    }

    /// What the user should know, although the module has no obstacle.
    pub fn caveats(&self, module: &Module) -> Vec<String> {
        let is_foreign = |op: &Op| {
            op.code == Code::Custom
                && self
                    .device
                    .is_some_and(|device| !device.custom_ops.contains(&op.name().as_str()))
        };
        let register = |usage: Usage| {
            format!(
                "{self} does not have {}, so the app must register it",
                usage.op.name()
            )
        };
        let mut caveats: Vec<_> = usages(module)
            .filter(|usage| is_foreign(usage.op))
            .map(register)
            .collect();

        if self.must_decline_xnnpack(module) {
            caveats.push(format!(
                "{self} will run the model without XNNPACK, with which it may fail to resize the inputs of one that has loops, branches or float16 tensors; for more speed, fix their sizes with --shape"
            ));
        }
        caveats
    }

    /// Resizing an input takes XNNPACK's changes back, and an old runtime does that wrongly around some ops.
    pub fn must_decline_xnnpack(&self, module: &Module) -> bool {
        let is_fragile = |usage: Usage| match usage.op.code {
            Code::While | Code::If => true,
            Code::Dequantize => false,
            _ => usage
                .operands()
                .any(|input| usage.graph.dtype(input) == DType::F16),
        };
        let is_resizable =
            ports(module).any(|(role, _, ty)| role == "input" && ty.shape().is_none());
        self.release.is_some_and(Release::is_old) && is_resizable && usages(module).any(is_fragile)
    }

    /// A string that no op touches would escape the tables.
    fn string_port(&self, module: &Module) -> Option<Obstacle> {
        let mut strings =
            ports(module).filter(|(_, _, ty)| self.device.is_some() && ty.dtype == DType::String);
        let ((role, name, _), fix) = (
            strings.next()?,
            self.fix(Lack::Data(Form::Plain(DType::String))),
        );
        let (count, reason) = (
            1 + strings.filter(|(own, ..)| *own == role).count(),
            "it is a string".into(),
        );
        Some(Obstacle {
            op: role.into(),
            count,
            example: printable(name),
            reason,
            fix,
        })
    }

    fn fix(&self, lack: Lack) -> String {
        match lack {
            Lack::TooNew(_, Some(since)) => return format!("replace it in the model, or use --min-runtime {since}"),
            Lack::Unregistered => "register it in the app and pass --allow-custom-ops, or try --no-composites",
            Lack::OpenShape => "fix the inputs' sizes with --shape, or cut off what depends on data with --outputs",
            Lack::Data(Form::Plain(DType::F32)) | Lack::Hybrid if !self.has_floats() => {
                "convert the float model with --quantize int8 and --calibration"
            }
            Lack::Hybrid | Lack::Data(Form::Quantized(_)) => "convert the float model, and without --integer-only",
            Lack::Data(Form::Plain(_)) => "use float32 or int32 in the model",
            Lack::Computed(_) => "make it a constant in the model",
            _ => "replace it in the model, or cut the model before it with --outputs and do the rest in the app",
        }
        .into()
    }
}

/// The role, name and type of every input and output.
fn ports(module: &Module) -> impl Iterator<Item = (&'static str, &String, &Type)> {
    module.entries.iter().flat_map(|entry| {
        let graph = &module.graphs[entry.graph];
        let sides = [
            ("input", &entry.inputs, &graph.inputs[..]),
            ("output", &entry.outputs, graph.outputs()),
        ];
        sides.into_iter().flat_map(move |(role, names, values)| {
            names
                .iter()
                .zip(values)
                .map(move |(name, &value)| (role, name, graph.ty(value)))
        })
    })
}

fn reason(lack: Lack) -> String {
    match lack {
        Lack::Absent => "there is no such kernel".into(),
        Lack::Unregistered => "it is a custom op".into(),
        Lack::OpenShape => "a size is not known before the model runs".into(),
        Lack::Data(Form::Plain(dtype)) => format!("the kernel does not take {dtype}"),
        Lack::Data(Form::Quantized(dtype)) => format!("the kernel does not take quantized {dtype}"),
        Lack::Hybrid => "the kernel does not take such quantized weights beside floats".into(),
        Lack::Rank(most) => format!("the kernel takes at most {most} axes here"),
        Lack::LeastRank(1) => "the kernel takes no scalar".into(),
        Lack::LeastRank(least) => format!("the kernel needs at least {least} axes"),
        Lack::IndexType(operand) => format!("the kernel needs operand {operand} in int32"),
        Lack::Computed(operand) => format!("the kernel needs operand {operand} to be constant"),
        Lack::Rescaling => "the kernel keeps its operand's scale and zero point".into(),
        Lack::SkippingWindow => {
            "XNNPACK misplaces SAME padding where the stride is longer than the filter".into()
        }
        Lack::TooNew(version, Some(since)) => {
            format!("version {version} came with runtime {since}")
        }
        Lack::TooNew(version, None) => format!("no release is known to have version {version}"),
        Lack::Version(most) => format!("the kernel takes op versions up to {most}"),
        Lack::Other(lack) => format!("the kernel {lack}"),
    }
}

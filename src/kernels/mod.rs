//! The one answer to "does this op run there?": [`Platform::kernel`].
//!
//! An op must first fit the newest runtime on a CPU: its row's limits, and for a quantized op the tables in `integer` and
//! `hybrid`. A device's table and an old release's then narrow that. Faults of a runtime that no limit on one op can
//! express are [`Quirk`]s.

mod edge_tpu;
mod gpu;
mod hybrid;
mod integer;
mod micro;
mod obstacle;
mod proposal;
mod quirks;
mod release;
mod runtime;
mod table;
mod usage;

pub use hybrid::DENSE_WITH_BLOCKS;
pub use integer::{IntegerRule, has_integer_kernel, integer_rule};
pub use obstacle::{Blocked, Obstacle, reason};
pub use proposal::Proposal;
pub use quirks::Quirk;
pub use release::Release;
pub use runtime::{runtime_limit, version};
pub use usage::Usage;

use crate::ir::{Graph, Op};
use crate::ops::Limit;
use crate::schema::Code;
use crate::tensor::DType;
use std::fmt;
use table::Table;

/// A kind of device that runs fewer ops than the runtime does on a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// TensorFlow Lite for Microcontrollers.
    Micro,
    /// Coral's Edge TPU compiler.
    EdgeTpu,
    /// The runtime's GPU delegate.
    Gpu,
}

impl Target {
    /// Every target.
    pub const ALL: &[Target] = &[Target::Micro, Target::EdgeTpu, Target::Gpu];

    /// The word for it on the command line.
    pub fn name(self) -> &'static str {
        self.device().flag
    }
    pub(crate) fn device(self) -> &'static Device {
        match self {
            Target::Micro => &micro::DEVICE,
            Target::EdgeTpu => &edge_tpu::DEVICE,
            Target::Gpu => &gpu::DEVICE,
        }
    }
}

/// All that is known of a target. Each needs every shape before it runs.
pub struct Device {
    /// The value of `--target`.
    pub flag: &'static str,
    title: &'static str,
    kernels: Table,
    /// The custom ops that need no registering.
    pub custom_ops: &'static [&'static str],
    /// A limit of their kernels.
    custom_limit: fn(&Usage) -> Option<Limit>,
    /// A limit that holds for every builtin.
    limit: fn(&Usage) -> Option<Limit>,
    pub has_floats: bool,
    pub has_int16: bool,
    /// Whether it takes weights in fewer bits beside float activations.
    pub has_compressed_weights: bool,
    pub has_loops: bool,
    pub has_signatures: bool,
    /// Whether it runs a file with open sizes, at the sizes that are stored for them.
    pub reads_stored_sizes: bool,
}

/// Where a model must run. By default that is the newest runtime on a CPU.
#[derive(Clone, Copy, Default)]
pub struct Platform {
    pub device: Option<&'static Device>,
    pub release: Option<Release>,
    /// The app registers kernels of its own.
    pub has_custom_ops: bool,
    /// Float ops are yet to be quantized, so a device without floats judges them as int8 ones.
    pub awaits_integers: bool,
}

/// The kernel that runs an op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel {
    /// The op version that a file must state to get it.
    pub version: u32,
}

impl Platform {
    /// The kernel for an op as it stands, whatever its neighbours are, or else why there is none. To ask about other types
    /// than the op has, make a [`Proposal`].
    pub fn kernel(&self, graph: &Graph, op: &Op) -> Result<Kernel, Limit> {
        let usage = self.usage(graph, op);
        let limit = runtime_limit(graph, op)
            .or_else(|| self.device_limit(&usage))
            .or_else(|| self.release?.limit(&usage));
        match limit {
            Some(limit) => Err(limit),
            None => Ok(Kernel {
                version: version(graph, op),
            }),
        }
    }

    /// Whether this is anything but the newest runtime on a CPU.
    pub fn is_restricted(&self) -> bool {
        self.device.is_some() || self.release.is_some()
    }

    pub fn is_for(&self, target: Target) -> bool {
        self.device
            .is_some_and(|device| device.flag == target.name())
    }

    pub fn has_floats(&self) -> bool {
        self.device.is_none_or(|device| device.has_floats)
    }

    pub fn has_loops(&self) -> bool {
        self.device.is_none_or(|device| device.has_loops) && self.has_version(Code::While, 1)
    }

    pub fn has_version(&self, code: Code, version: u32) -> bool {
        self.release
            .is_none_or(|release| release.has(code, version))
    }

    /// As the command line names it.
    pub fn flags(&self) -> String {
        let target = self
            .device
            .map(|device| format!("--target {}", device.flag));
        let release = self
            .release
            .map(|release| format!("--min-runtime {release}"));
        let flags: Vec<_> = target.into_iter().chain(release).collect();
        flags.join(" ")
    }

    /// An op's own limit, or else one that follows from the ops around it.
    fn limit_in_place(&self, graph: &Graph, op: &Op) -> Option<Limit> {
        let by_neighbours = || {
            self.device?
                .kernels
                .limit_of_neighbours(&self.usage(graph, op))
        };
        self.kernel(graph, op).err().or_else(by_neighbours)
    }

    fn usage<'a>(&self, graph: &'a Graph, op: &'a Op) -> Usage<'a> {
        let floats_become = (self.awaits_integers && !self.has_floats()).then_some(DType::I8);
        Usage {
            graph,
            op,
            floats_become,
        }
    }

    fn device_limit(&self, usage: &Usage) -> Option<Limit> {
        let device = self.device?;
        if usage.op.code == Code::Custom {
            return self.custom_op_limit(device, usage);
        }
        if !usage.is_static() {
            return Some(Limit::OpenShape);
        }
        device
            .kernels
            .limit(usage)
            .or_else(|| (device.limit)(usage))
    }

    fn custom_op_limit(&self, device: &Device, usage: &Usage) -> Option<Limit> {
        let name = usage.op.name();
        if name.starts_with("Flex") {
            return Some(Limit::Absent);
        }
        let limit = if device.custom_ops.contains(&name.as_str()) {
            (device.custom_limit)(usage)?
        } else {
            Limit::Unregistered
        };
        let is_left_to_app = limit == Limit::Unregistered && self.has_custom_ops;
        (!is_left_to_app).then_some(limit)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.device, self.release) {
            (Some(device), Some(release)) => write!(f, "{} with runtime {release}", device.title),
            (Some(device), None) => f.write_str(device.title),
            (None, Some(release)) => write!(f, "runtime {release}"),
            (None, None) => f.write_str("the runtime"),
        }
    }
}

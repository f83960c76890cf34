//! What each kind of device and each release of the runtime can run.

mod edge_tpu;
mod gpu;
mod kernel;
mod micro;
mod obstacle;
mod release;
mod usage;

pub use kernel::Lack;
pub use obstacle::{Blocked, Obstacle};
pub use release::Release;
pub use usage::Usage;

use crate::ir::{Graph, Op};
use crate::schema::Code;
use crate::tensor::DType;
use kernel::Table;
use std::fmt;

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

/// All that is known of a target. Each needs every shape before it runs.
pub struct Device {
    /// The value of `--target`.
    pub flag: &'static str,
    title: &'static str,
    kernels: Table,
    /// The custom ops that need no registering.
    custom_ops: &'static [&'static str],
    /// A limit that holds for every op.
    limit: fn(&Usage) -> Option<Lack>,
    pub has_floats: bool,
    pub has_int16: bool,
    /// Whether it takes weights in fewer bits beside float activations.
    pub has_compressed_weights: bool,
    pub has_loops: bool,
    pub has_signatures: bool,
}

impl Target {
    pub(crate) fn device(self) -> &'static Device {
        match self {
            Target::Micro => &micro::DEVICE,
            Target::EdgeTpu => &edge_tpu::DEVICE,
            Target::Gpu => &gpu::DEVICE,
        }
    }
}

/// Where a model must run. By default that is the newest runtime on a CPU, whose limits are those of `ops`.
#[derive(Clone, Copy, Default)]
pub struct Platform {
    pub device: Option<&'static Device>,
    pub release: Option<Release>,
    /// The app registers kernels of its own.
    pub has_custom_ops: bool,
    /// Float ops are yet to be quantized, so a device without floats judges them as int8 ones.
    pub awaits_integers: bool,
}

impl Platform {
    pub fn is_restricted(&self) -> bool {
        self.device.is_some() || self.release.is_some()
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

    /// Why an op that the newest runtime takes does not run here, whatever its neighbours are.
    pub fn lack(&self, graph: &Graph, op: &Op) -> Option<Lack> {
        let usage = self.usage(graph, op);
        let by_device = self.device.and_then(|device| match op.code {
            Code::Custom => self.custom_op_lack(device, &usage),
            _ if !usage.is_static() => Some(Lack::OpenShape),
            _ => device
                .kernels
                .lack(&usage)
                .or_else(|| (device.limit)(&usage)),
        });
        by_device.or_else(|| self.release?.lack(&usage))
    }

    /// The same, and also what follows from the ops around it.
    fn lack_in_place(&self, graph: &Graph, op: &Op) -> Option<Lack> {
        self.lack(graph, op).or_else(|| {
            self.device?
                .kernels
                .lack_of_neighbours(&self.usage(graph, op))
        })
    }

    fn usage<'a>(&self, graph: &'a Graph, op: &'a Op) -> Usage<'a> {
        Usage {
            graph,
            op,
            floats_become: (self.awaits_integers && !self.has_floats()).then_some(DType::I8),
        }
    }

    fn custom_op_lack(&self, device: &Device, usage: &Usage) -> Option<Lack> {
        let name = usage.op.name();
        if name.starts_with("Flex") {
            return Some(Lack::Absent);
        }
        (!self.has_custom_ops && !device.custom_ops.contains(&name.as_str()))
            .then_some(Lack::Unregistered)
    }

    /// As the command line names it.
    pub fn flags(&self) -> String {
        let target = self
            .device
            .map(|device| format!("--target {}", device.flag));
        let release = self
            .release
            .map(|release| format!("--min-runtime {release}"));
        target
            .into_iter()
            .chain(release)
            .collect::<Vec<_>>()
            .join(" ")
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

//! What each kind of device and each release of the runtime can run.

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

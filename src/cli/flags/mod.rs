//! The flags that become [`Options`].

mod quantization;
mod source;
pub mod values;

pub use source::SourceFlags;

use crate::{Metadata, Options};
use quantization::QuantizationFlags;
use std::path::{Path, PathBuf};

/// All that decide what a conversion produces.
#[derive(clap::Args)]
pub struct ConversionFlags {
    /// Order and name the inputs and outputs as this file does, for apps that read them by index
    #[arg(long = "match", value_name = "OLD.tflite")]
    interface: Option<PathBuf>,
    /// Leave the graph as legalization gives it
    #[arg(long, conflicts_with = "max_rewrites")]
    no_optimize: bool,
    /// Stop optimizing after N rewrites and name the last, to find a bad one by bisection
    #[arg(long, value_name = "N")]
    max_rewrites: Option<usize>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
    /// Add what MediaPipe Tasks needs, such as labels and normalization: a file, or the JSON itself; '{}' gives defaults
    #[arg(long, value_name = "FILE.json", help_heading = "Shipping")]
    metadata: Option<PathBuf>,
    /// With --target micro: make the arena as small as possible, for up to 25% more work and the same results
    #[arg(long, help_heading = "Shipping")]
    minimize_arena: bool,
    /// With --target micro: do as little of that as makes the arena fit, as in 256KiB
    #[arg(long, value_name = "BYTES", value_parser = values::parse_size, help_heading = "Shipping")]
    max_arena: Option<u64>,
    /// Name only the inputs and outputs, to save flash
    #[arg(long, help_heading = "Shipping")]
    strip_names: bool,
}

impl ConversionFlags {
    pub fn options(&self, threads: Option<usize>) -> Options {
        let mut options = self.source.options(threads);
        self.quantization.apply(&mut options);
        options.metadata = self.metadata.as_deref().map(metadata);
        options.max_rewrites = if self.no_optimize {
            Some(0)
        } else {
            self.max_rewrites
        };
        options.minimize_arena = self.minimize_arena;
        options.max_arena = self.max_arena;
        options.strip_names = self.strip_names;
        options.match_interface = self.interface.clone();
        options
    }
}

fn metadata(given: &Path) -> Metadata {
    match given.to_str() {
        Some(json) if json.trim_start().starts_with('{') && !given.exists() => {
            Metadata::from_json(json)
        }
        _ => Metadata::from_file(given),
    }
}

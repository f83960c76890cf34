//! The flags that decide what a conversion produces.

use super::metadata::MetadataFlags;
use super::quantization::QuantizationFlags;
use super::source::SourceFlags;
use std::path::PathBuf;
use tf2lite::Options;

#[derive(clap::Args)]
pub struct ConversionFlags {
    /// Order and name the inputs and outputs as this file does, for apps that read them by index
    #[arg(long = "match", value_name = "OLD.tflite")]
    pub interface: Option<PathBuf>,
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
    #[command(flatten)]
    pub metadata: MetadataFlags,
}

impl ConversionFlags {
    pub fn options(&self) -> Options {
        let mut options = self.source.options();
        self.quantization.apply(&mut options);
        self.metadata.apply(&mut options);
        options.max_rewrites = self.no_optimize.then_some(0).or(self.max_rewrites);
        options.match_interface = self.interface.clone();
        options
    }
}

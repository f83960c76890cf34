//! The flags that describe a model to apps.

use std::path::PathBuf;
use tf2lite::{Metadata, Options};

#[derive(clap::Args)]
#[command(next_help_heading = "Shipping")]
pub struct MetadataFlags {
    /// Add what MediaPipe Tasks needs, such as labels and normalization: a file, or the JSON itself; '{}' gives defaults
    #[arg(long, value_name = "FILE.json")]
    pub metadata: Option<PathBuf>,
}

impl MetadataFlags {
    pub fn apply(&self, options: &mut Options) {
        options.metadata = self.metadata.as_ref().map(|given| match given.to_str() {
            Some(json) if json.trim_start().starts_with('{') && !given.exists() => {
                Metadata::from_json(json)
            }
            _ => Metadata::from_file(given),
        });
    }
}

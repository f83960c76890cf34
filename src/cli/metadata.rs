//! The flags that describe a model to apps.

use tf2lite::Options;

#[derive(clap::Args)]
pub struct MetadataFlags {}

impl MetadataFlags {
    pub fn apply(&self, _options: &mut Options) {}
}

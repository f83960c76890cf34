//! The flags that say which part of a model is meant, and where it must run.

use tf2lite::{Options, Target};

#[derive(clap::Args)]
#[command(next_help_heading = "What to convert")]
pub struct SourceFlags {
    /// Tensors that become the inputs [default: the signature's, or the placeholders]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    inputs: Vec<String>,
    /// Tensors that become the outputs [default: the signature's, or the only result]
    #[arg(long, value_name = "C,D", value_delimiter = ',')]
    outputs: Vec<String>,
    /// The shape of an input; -1 leaves a size open, and the only input needs no name. Repeatable
    #[arg(long, value_name = "NAME=1,224,224,3", value_parser = parse_shape, allow_hyphen_values = true)]
    shape: Vec<(String, Vec<i64>)>,
    /// A signature to convert. Repeatable [default: all]
    #[arg(long, value_name = "KEY")]
    signature: Vec<String>,
    /// The tags of the graph in a SavedModel [default: serve]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    tags: Vec<String>,
    /// Write ops that have no builtin form as custom ops, for the app to register
    #[arg(long)]
    allow_custom_ops: bool,
    /// Write ops that have no builtin form as Flex ops, which need the Flex delegate
    #[arg(long)]
    allow_flex: bool,
    /// Compute float64 in float32, and int64 in int32, even where that may change results
    #[arg(long)]
    allow_narrowing: bool,
    /// Convert annotated functions through their bodies, so that the app registers nothing
    #[arg(long)]
    no_composites: bool,
    /// Use only what this kind of device runs, with fixed sizes
    #[arg(long, value_name = "DEVICE", help_heading = "Where it must run")]
    target: Option<Device>,
    /// Use only what this release of the runtime has, such as 2.14
    #[arg(long, value_name = "X.Y", help_heading = "Where it must run")]
    min_runtime: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    /// TensorFlow Lite for Microcontrollers
    Micro,
    /// Coral's Edge TPU; needs --quantize int8
    Edgetpu,
    /// The GPU delegate
    Gpu,
}

impl SourceFlags {
    pub fn options(&self) -> Options {
        let trimmed = |names: &[String]| {
            names
                .iter()
                .map(|name| name.trim().to_string())
                .filter(|name| !name.is_empty())
                .collect()
        };
        let mut options = Options::default();
        options.inputs = trimmed(&self.inputs);
        options.outputs = trimmed(&self.outputs);
        options.shapes = self.shape.clone();
        options.signatures = self.signature.clone();
        options.tags = trimmed(&self.tags);
        options.allow_custom_ops = self.allow_custom_ops;
        options.allow_flex = self.allow_flex;
        options.allow_narrowing = self.allow_narrowing;
        options.no_composites = self.no_composites;
        options.target = self
            .target
            .map(|device| [Target::Micro, Target::EdgeTpu, Target::Gpu][device as usize]);
        options.min_runtime = self.min_runtime.clone();
        options
    }
}

fn parse_shape(text: &str) -> Result<(String, Vec<i64>), String> {
    let (name, sizes) = text.rsplit_once('=').unwrap_or(("", text));
    let size = |size: &str| match size.trim() {
        "?" | "None" => Ok(-1),
        size => size
            .parse()
            .ok()
            .filter(|size| (-1..=i32::MAX.into()).contains(size))
            .ok_or(format!(
                "'{size}' is not a size or -1; write it as NAME=1,224,224,3"
            )),
    };
    let sizes = sizes
        .trim_matches(['[', ']', '(', ')'])
        .split_terminator(',');
    Ok((name.into(), sizes.map(size).collect::<Result<_, _>>()?))
}

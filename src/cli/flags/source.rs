//! The flags that say which part of a model is meant, and where it must run.

use crate::{Options, Target};

#[derive(clap::Args)]
#[command(next_help_heading = "What to convert")]
pub struct SourceFlags {
    /// Tensors that become the inputs [default: the signature's, or the placeholders]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    inputs: Vec<String>,
    /// Tensors that become the outputs [default: the signature's, or the only result]
    #[arg(long, value_name = "C,D", value_delimiter = ',')]
    outputs: Vec<String>,
    /// The shape of an input, such as image=1,224,224,3; -1 leaves a size open, and the only input needs no name. Repeatable
    #[arg(long, value_name = "[NAME=]SIZES", value_parser = parse_shape, allow_hyphen_values = true)]
    shape: Vec<(String, Vec<i64>)>,
    /// A signature to convert. Repeatable [default: all]
    #[arg(long, value_name = "KEY")]
    signature: Vec<String>,
    /// The tags of the graph in a SavedModel [default: serve]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    tags: Vec<String>,
    /// For a streaming model: an output that feeds an input of the next call, in calibration and checks. Repeatable
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = parse_feedback)]
    feedback: Vec<(String, String)>,
    /// Write ops that have no builtin form as custom ops, for the app to register
    #[arg(long)]
    allow_custom_ops: bool,
    /// Write ops that have no builtin form as Flex ops, which need the Flex delegate
    #[arg(long)]
    allow_flex: bool,
    /// Write these ops as Flex ops, if the app builds them into its delegate, as it must TensorFlow Text's
    #[arg(long, value_name = "OP,OP", value_delimiter = ',')]
    flex_ops: Vec<String>,
    /// Compute float64 in float32, and int64 in int32, even where that may change results
    #[arg(long)]
    allow_narrowing: bool,
    /// Convert annotated functions through their bodies, so that the app registers nothing
    #[arg(long)]
    no_composites: bool,
    /// Multiply the bounds on the job's memory and steps, for a model that is refused for them
    #[arg(long, value_name = "FACTOR")]
    budget: Option<f64>,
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

impl From<Device> for Target {
    fn from(device: Device) -> Target {
        match device {
            Device::Micro => Target::Micro,
            Device::Edgetpu => Target::EdgeTpu,
            Device::Gpu => Target::Gpu,
        }
    }
}

impl SourceFlags {
    pub fn options(&self, threads: Option<usize>) -> Options {
        Options {
            inputs: trimmed(&self.inputs),
            outputs: trimmed(&self.outputs),
            shapes: self.shape.clone(),
            signatures: self.signature.clone(),
            tags: trimmed(&self.tags),
            feedback: self.feedback.clone(),
            allow_custom_ops: self.allow_custom_ops,
            allow_flex: self.allow_flex,
            flex_ops: self.flex_ops.clone(),
            allow_narrowing: self.allow_narrowing,
            no_composites: self.no_composites,
            target: self.target.map(Target::from),
            min_runtime: self.min_runtime.clone(),
            threads,
            budget: self.budget,
            ..Options::default()
        }
    }
}

fn trimmed(names: &[String]) -> Vec<String> {
    names
        .iter()
        .map(|name| name.trim().to_string())
        .filter(|name| !name.is_empty())
        .collect()
}

fn parse_feedback(text: &str) -> Result<(String, String), &'static str> {
    let (output, input) = text.split_once('=').ok_or("write it as OUTPUT=INPUT")?;
    Ok((output.trim().into(), input.trim().into()))
}

fn parse_shape(text: &str) -> Result<(String, Vec<i64>), String> {
    let (name, list) = text.rsplit_once('=').unwrap_or(("", text));
    let sizes = list
        .trim_matches(['[', ']', '(', ')'])
        .split_terminator(',');
    let shape = sizes.map(parse_size).collect::<Result<_, _>>()?;
    Ok((name.into(), shape))
}

fn parse_size(text: &str) -> Result<i64, String> {
    let text = text.trim();
    if text == "?" || text == "None" {
        return Ok(-1);
    }
    match text.parse::<i32>() {
        Ok(size) if size >= -1 => Ok(size.into()),
        _ => Err(format!(
            "'{text}' is not a size or -1; write it as NAME=1,224,224,3"
        )),
    }
}

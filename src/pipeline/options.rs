//! What a caller can choose.

use crate::conform::Narrowing;
use crate::memory::Goal;
use crate::progress::Monitor;

/// How to convert. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The tensors that become the inputs, in order. By default, those of the signature or the graph's placeholders.
    pub inputs: Vec<String>,
    /// The tensors that become the outputs, in order. By default, those of the signature or the graph's only result.
    pub outputs: Vec<String>,
    /// Shapes that replace those of the named inputs. A size of -1 stays open, and an empty name means the only input.
    pub shapes: Vec<(String, Vec<i64>)>,
    /// The keys of the signatures to convert. By default, all.
    pub signatures: Vec<String>,
    /// The tags of the graph to take from a SavedModel. By default, its only graph or the one tagged `serve`.
    pub tags: Vec<String>,
    /// Writes an op that has no builtin form as a custom op, for which the app must register a kernel.
    pub allow_custom_ops: bool,
    /// Writes an op that has no builtin form as a Flex op, where the Flex delegate has it.
    pub allow_flex: bool,
    /// Writes these ops as Flex ops: those that the app builds into its delegate, such as TensorFlow Text's.
    pub flex_ops: Vec<String>,
    /// Computes float64 in float32, and int64 in int32, where the kernels lack the wide type and results may change.
    pub allow_narrowing: bool,
    /// Converts annotated functions through their bodies, instead of fusing each into one op.
    pub no_composites: bool,
    /// The caller's own custom ops.
    pub custom_op_rules: Vec<crate::CustomOpRule>,
    /// A `.tflite` file whose order and tensor names the inputs and outputs take on.
    pub match_interface: Option<std::path::PathBuf>,
    /// The kind of device that must run the model.
    pub target: Option<crate::Target>,
    /// The oldest release of the runtime that must run the model, such as `2.14`.
    pub min_runtime: Option<String>,
    /// For TFLite Micro: makes the arena as small as it can, for up to a quarter more multiply-adds. No result changes.
    pub minimize_arena: bool,
    /// For TFLite Micro: the most bytes that the arena may have. No more work is added than it takes to fit.
    pub max_arena: Option<u64>,
    /// Names only the inputs and outputs, which makes the file smaller.
    pub strip_names: bool,
    /// Describes the inputs and outputs inside the file, for MediaPipe Tasks.
    pub metadata: Option<crate::Metadata>,
    /// Stops optimizing after this many rewrites, and warns which was the last. Zero turns the optimizer off.
    pub max_rewrites: Option<usize>,
    /// Stores numbers in fewer bits.
    pub quantize: Option<crate::Quantize>,
    /// Samples of real input. The integer modes need them, and every mode is fitted to them and measured on them.
    pub calibration: Option<crate::Calibration>,
    /// How the values in image and sound files become a model's inputs. By default, as the metadata says.
    pub normalization: Option<crate::Normalization>,
    /// For a streaming model: an output's name, and that of the input which it feeds in the next call. Calibration and the
    /// checks then run their samples as one sequence. A state starts from its array in the data, or else from zeros.
    pub feedback: Vec<(String, String)>,
    /// The type in which an app gives float inputs to an integer model: int8, uint8 or int16. With
    /// [`input_ranges`](Self::input_ranges), any model can take int8 or uint8.
    pub input_type: Option<crate::DType>,
    /// The type in which it gets float outputs.
    pub output_type: Option<crate::DType>,
    /// Gives each weight tensor one scale, not one per channel.
    pub per_tensor: bool,
    /// Does that for dense layers only.
    pub per_tensor_dense: bool,
    /// Gives int4 weights one scale for each run of this many inputs, not one per channel.
    pub block_size: Option<usize>,
    /// The lowest and highest real value of the named inputs. It overrides calibration, and fixes an integer input's scale.
    pub input_ranges: Vec<(String, [f32; 2])>,
    /// The range of every tensor that neither calibration nor training gives one.
    pub default_range: Option<[f32; 2]>,
    /// A floor: the signal-to-noise ratio that every output must reach. The smallest file that does is made, with more bits
    /// for some ops, and the conversion fails if there is none. With no floor, a collapse is repaired or refused.
    pub min_snr_db: Option<f64>,
    /// A floor from 0 to 1: the share of top classes that must agree with the float model's, or the cosine of embeddings.
    pub min_agreement: Option<f64>,
    /// The most bytes that the file may have. With calibration data, the most accurate file within them is made.
    pub max_size: Option<u64>,
    /// How much time the quantizer spends on accuracy.
    pub effort: crate::Effort,
    /// The precisions of single ops, and a mode for the model if [`quantize`](Self::quantize) gives none.
    pub recipe: Option<crate::Recipe>,
    /// Stores pruned weights without their zeros.
    pub sparse: bool,
    /// Ops that stay in float: by op name, or by part of a node's name, in which `*` stands for anything.
    pub keep_float: Vec<String>,
    /// Fails where an op has no integer kernel, and never falls back to float.
    pub integer_only: bool,
    /// Hears how the conversion is getting on.
    pub progress: Option<crate::Progress>,
    /// Keep a clone of this to stop the conversion from another thread.
    pub cancellation: crate::Cancellation,
    /// How many threads to use. By default, one for each core.
    pub threads: Option<usize>,
    /// Multiplies the bounds on a job's memory and steps, which `docs/limits.md` states. By default, 1.
    pub budget: Option<f64>,
    pub(crate) extras: Extras,
}

/// What the quantizer gives only to a caller who will use it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extras {
    pub recipe: bool,
    pub layer_effects: bool,
    /// Some calibration samples, to verify on.
    pub samples: bool,
}

impl Options {
    /// What becomes of a node whose result may change in a narrower type.
    pub(super) fn narrowing(&self) -> Narrowing {
        if self.allow_narrowing {
            Narrowing::Allow
        } else if self.allow_flex && self.target.is_none() {
            Narrowing::LeaveToFlex
        } else {
            Narrowing::Refuse
        }
    }

    pub(super) fn arena_goal(&self) -> Option<Goal> {
        match self.max_arena {
            Some(most) if self.minimize_arena => Some(Goal::SmallestWithin(most)),
            Some(most) => Some(Goal::AtMost(most)),
            None => self
                .minimize_arena
                .then_some(Goal::SmallestWithin(u64::MAX)),
        }
    }

    pub(crate) fn monitor(&self) -> Monitor {
        Monitor {
            progress: self.progress.clone(),
            cancellation: self.cancellation.clone(),
        }
    }

    /// Whether only a part of the model is meant, or other shapes.
    pub(crate) fn selects(&self) -> bool {
        !self.shapes.is_empty()
            || [&self.inputs, &self.outputs, &self.signatures, &self.tags]
                .iter()
                .any(|names| !names.is_empty())
    }
}

/// A step of the conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// TensorFlow's ops have become TFLite's, of any rank and dtype.
    Legalize,
    /// The graph is simplified.
    Optimize,
    /// Every op is one that the runtime's kernels take, and is quantized if the options say so.
    Conform,
}

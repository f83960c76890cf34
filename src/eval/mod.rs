//! Runs a module, for calibration and for comparing models.
//!
//! Float ops share their evaluators with constant folding. Quantized tensors pass from op to op as they are stored, and
//! `integer` computes with them bit for bit as the reference kernels do. Callers give and get only real numbers.

mod agreement;
mod constants;
mod custom;
mod effects;
mod frame;
mod hybrid;
mod in_place;
mod integer;
mod meter;
mod random;
mod resources;
mod run;
mod session;
mod steppers;

pub use agreement::{
    COLLAPSE_DB, Figure, Noise, OutputKind, OutputPair, Outputs, Standard, output_kinds, ratio_text,
};
pub use effects::{Effect, effects};
pub use hybrid::InputRounding;
pub use random::Random;
pub use run::{Operands, Run};
pub use session::{Memory, Session};

use crate::ir::{Graph, Module, Op, Value};
use crate::kernels::{Platform, Target};
use crate::ops::Roles;
use crate::schema::Code;
use crate::tensor::Tensor;
use constants::Constants;

/// Sees each input and each result: the graph's index, the value and its real numbers.
pub type Observer<'a> = &'a mut dyn FnMut(usize, Value, &Tensor);

/// The observer that looks at nothing.
pub fn ignore(_: usize, _: Value, _: &Tensor) {}

/// Whose integer kernels to follow. A few of them round differently.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Runtime {
    #[default]
    LiteRt,
    Micro,
}

impl Runtime {
    pub fn of(platform: &Platform) -> Runtime {
        if platform.is_for(Target::Micro) {
            Runtime::Micro
        } else {
            Runtime::LiteRt
        }
    }
}

/// What all runs of one module share, on any number of threads.
pub struct Evaluator<'m> {
    module: &'m Module,
    runtime: Runtime,
    constants: Constants,
}

impl<'m> Evaluator<'m> {
    pub fn new(module: &'m Module) -> Self {
        Evaluator::following(module, Runtime::default())
    }

    pub fn following(module: &'m Module, runtime: Runtime) -> Self {
        Evaluator {
            module,
            runtime,
            constants: Constants::new(module),
        }
    }

    pub fn module(&self) -> &'m Module {
        self.module
    }

    /// Whether a run can depend on the runs before it.
    pub fn has_state(&self) -> bool {
        self.module.graphs.iter().any(has_state)
    }

    /// Whether the weights are too many to keep, so that runs had better go in step and share them.
    pub fn streams_weights(&self) -> bool {
        self.constants.are_streamed
    }

    /// The operands that are constants, ready to compute with.
    pub fn constants_of(&self, index: usize, op: &Op) -> Operands {
        // A lookup reads only a few rows of its table.
        let is_lookup = matches!(op.code, Code::Gather | Code::EmbeddingLookup);
        let ready = |&value: &Value| {
            let constant = self.module.graphs[index].as_constant(value)?;
            Some(if is_lookup {
                constant.clone()
            } else {
                let is_filter =
                    op.code == Code::Conv2d && Roles::of(op).weights_of(op) == Some(value);
                self.constants.ready(index, value, constant, is_filter)
            })
        };
        op.inputs.iter().map(ready).collect()
    }

    /// A model freshly loaded. Its variables last from one run to the next.
    pub fn session(&self) -> Session<'_> {
        Session::new(self)
    }
}

fn has_state(graph: &Graph) -> bool {
    graph.ops().any(|op| {
        op.code == Code::AssignVariable || op.inputs.iter().any(|&input| lasts(graph, input))
    })
}

/// Whether `value` is a recurrent state that no op sets, so that it lasts from one run to the next.
fn lasts(graph: &Graph, value: Value) -> bool {
    graph.is_state(value) && graph.producer(value).is_none()
}

//! Runs a module, for calibration and for comparing models.
//!
//! Float ops share their evaluators with constant folding. Quantized tensors pass from op to op as they are stored, and
//! `integer` computes with them bit for bit as the reference kernels do. Callers give and get only real numbers.

mod agreement;
mod constants;
mod custom;
mod frame;
mod hybrid;
mod integer;
mod random;
mod resources;
mod session;

pub use agreement::{Figure, Noise, OutputPair, Outputs, detection_outputs};
pub use random::Random;
pub use session::Session;

use crate::ir::{Graph, Module, Value};
use crate::kernels::{Platform, Target};
use crate::schema::Code;
use crate::tensor::Tensor;
use constants::Constants;

/// Sees each input and each result: the graph's index, the value and its real numbers.
pub type Observer<'a> = &'a mut dyn FnMut(usize, Value, &Tensor);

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

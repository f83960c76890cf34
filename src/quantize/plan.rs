//! What the quantizer has decided: how each op runs, and how each tensor is stored.

use super::sites::Place;
use crate::ir::{Fact, OpId, Type};
use crate::tensor::{DType, Quantization, Tensor};
use rustc_hash::FxHashMap;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Plan {
    /// One for each graph of the module.
    pub graphs: Vec<GraphPlan>,
}

#[derive(Clone, Default)]
pub struct GraphPlan {
    /// `None` for an input that stays as it is.
    pub inputs: Vec<Option<Port>>,
    /// An op that is not here stays as it is, on plain tensors.
    pub ops: FxHashMap<OpId, OpPlan>,
    pub outputs: Vec<Option<Port>>,
}

/// An input or an output of a graph that holds integers.
#[derive(Clone)]
pub struct Port {
    pub stored: Storage,
    /// The form in which the app passes it, if that is not the one that the kernels take.
    pub outside: Option<Storage>,
}

/// A form in which a float tensor is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    pub dtype: DType,
    /// `None` for float16.
    pub quantization: Option<Arc<Quantization>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// It computes in float32. Its constants may be stored smaller, and restored in front of it.
    Float,
    /// Its kernel takes integer weights of this dtype beside floats.
    Hybrid(DType),
    /// Its activations are integers of this dtype.
    Integer(DType),
}

#[derive(Clone)]
pub struct OpPlan {
    pub precision: Precision,
    pub form: Form,
    /// One for each operand of the float op.
    pub operands: Vec<Operand>,
    /// One for each result; `None` where it stays as it is.
    pub results: Vec<Option<Storage>>,
    /// By operand: real numbers that have been fitted to samples, and are stored in place of that constant's own.
    pub fitted: Vec<(usize, Tensor)>,
}

/// What an op reads in place of one operand.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// The tensor as the float model has it.
    Plain,
    /// The tensor in this form, which all ops that want the same share.
    Stored(Storage),
    /// The same, and then clamped to a bound beyond which the op's kernel fails the run.
    Bounded(Storage, Bound),
    /// A constant in a form that is made for this op alone: its weights or its bias.
    Own(Storage),
    /// A constant that is stored in this form, and restored to float32 as the model runs.
    Restored(Storage),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    AtLeast(f32),
    AtMost(f32),
}

/// Which ops take the float op's place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// The same op, on other types.
    Same,
    /// The op without its fused activation, and then that activation.
    SeparateActivation,
    /// A GATHER of stored rows, and a DEQUANTIZE of only those.
    PickThenRestore,
    /// An EMBEDDING_LOOKUP, which takes a scale for each row.
    Lookup,
    /// The integer LSTM, and the ops that set its states.
    Lstm,
    /// None: a trained range becomes the parameters of its tensor. Only a narrow one leaves a MAXIMUM.
    TrainedRange,
    /// None: the op sets an LSTM's state, which that LSTM's plan covers.
    Absorbed,
}

impl Plan {
    pub fn op(&self, (index, id): Place) -> Option<&OpPlan> {
        self.graphs[index].ops.get(&id)
    }

    /// A line for each op.
    #[cfg(test)]
    pub fn text(&self, module: &crate::ir::Module) -> String {
        use super::sites::{label, sites};

        let mut text = String::new();
        for site in sites(module).filter(|site| site.op.code != crate::schema::Code::Return) {
            text += &match self.op(site.place()) {
                Some(plan) => format!("{}: {plan}\n", label(site.op)),
                None => format!("{}: stays as it is\n", label(site.op)),
            };
        }
        text
    }
}

impl Storage {
    pub const HALF: Storage = Storage {
        dtype: DType::F16,
        quantization: None,
    };

    pub fn new(dtype: DType, quantization: Quantization) -> Storage {
        Storage {
            dtype,
            quantization: Some(quantization.into()),
        }
    }

    /// The type of a tensor of type `real`, once it is stored so.
    pub fn type_of(&self, real: &Type) -> Type {
        Type {
            quantization: self.quantization.clone(),
            ..real.with_dtype(self.dtype)
        }
    }

    /// The same for all that is known of it. A constant is not rounded until it is read.
    pub fn fact_of(&self, real: &Fact) -> Fact {
        let stored = real.constant.as_ref().map(|real| match &self.quantization {
            Some(quantization) => real.quantized(quantization, self.dtype),
            None => real.cast(self.dtype),
        });
        Fact {
            constant: stored,
            ..self.type_of(&real.ty).into()
        }
    }

    /// The real numbers that a constant stands for, once it is stored so.
    pub fn rounded(&self, real: &Tensor) -> Tensor {
        match &self.quantization {
            Some(scales) => real.quantized(scales, self.dtype).dequantized(scales),
            None => real.cast(self.dtype).cast(DType::F32),
        }
    }

    pub fn is_in_blocks(&self) -> bool {
        self.quantization
            .as_ref()
            .is_some_and(|own| own.block_size.is_some())
    }
}

impl OpPlan {
    /// The start of an integer op's plan, with no operands or results yet.
    pub fn integer(dtype: DType, form: Form) -> OpPlan {
        OpPlan {
            precision: Precision::Integer(dtype),
            form,
            operands: Vec::new(),
            results: Vec::new(),
            fitted: Vec::new(),
        }
    }

    /// The form in which the file holds the operand at `position`, unless that is the plain one.
    pub fn stored_as(&self, position: usize) -> Option<&Storage> {
        match self.operands.get(position)? {
            Operand::Restored(storage) => Some(storage),
            operand => operand.storage(),
        }
    }

    pub fn fitted_for(&self, position: usize) -> Option<&Tensor> {
        let (_, fitted) = self.fitted.iter().find(|(own, _)| *own == position)?;
        Some(fitted)
    }
}

impl Operand {
    /// The form in which the op's kernel gets the operand, unless that is the plain one.
    pub fn storage(&self) -> Option<&Storage> {
        match self {
            Operand::Stored(storage) | Operand::Bounded(storage, _) | Operand::Own(storage) => {
                Some(storage)
            }
            Operand::Plain | Operand::Restored(_) => None,
        }
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.quantization {
            Some(quantization) => write!(f, "{} <{quantization}>", self.dtype),
            None => write!(f, "{}", self.dtype),
        }
    }
}

impl fmt::Display for OpPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}, {:?}", self.precision, self.form)?;
        for (position, operand) in self.operands.iter().enumerate() {
            match operand {
                Operand::Plain => {}
                Operand::Stored(storage) | Operand::Own(storage) => {
                    write!(f, "; operand {position} is {storage}")?
                }
                Operand::Bounded(storage, bound) => {
                    write!(f, "; operand {position} is {storage}, {bound:?}")?
                }
                Operand::Restored(storage) => {
                    write!(f, "; operand {position} is restored from {storage}")?
                }
            }
        }
        for storage in self.results.iter().flatten() {
            write!(f, "; gives {storage}")?;
        }
        Ok(())
    }
}

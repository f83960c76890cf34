//! Custom ops that a user of the library defines.

use super::{attrs, emit};
use crate::ir::{Type, Value};
use crate::ops::Builder;
use crate::tensor::DType;
use crate::tf::proto::AttrEntry;
use crate::tf::{FromAttr, Shape, require_attr};
use std::fmt;
use std::sync::Arc;

type Handler = dyn Fn(&OpCall) -> Result<CustomOp, String> + Send + Sync;

/// Turns an annotated function, or a TensorFlow op, into a custom op. It comes before tf2lite's own treatment.
#[derive(Clone)]
pub struct CustomOpRule {
    name: String,
    is_composite: bool,
    handler: Arc<Handler>,
}

impl CustomOpRule {
    /// For calls of a function whose `experimental_implements` has this name. If `handler` fails, its message becomes
    /// a warning and the function's body is converted.
    pub fn for_composite(
        name: impl Into<String>,
        handler: impl Fn(&OpCall) -> Result<CustomOp, String> + Send + Sync + 'static,
    ) -> Self {
        CustomOpRule {
            name: name.into(),
            is_composite: true,
            handler: Arc::new(handler),
        }
    }

    /// For nodes of this op. If `handler` fails, so does the conversion.
    pub fn for_op(
        name: impl Into<String>,
        handler: impl Fn(&OpCall) -> Result<CustomOp, String> + Send + Sync + 'static,
    ) -> Self {
        CustomOpRule {
            is_composite: false,
            ..CustomOpRule::for_composite(name, handler)
        }
    }

    /// Whether the rule is for functions with an annotation of this name.
    pub(super) fn matches_composite(&self, name: &str) -> bool {
        self.is_composite && self.name == name
    }

    /// Whether the rule is for nodes of the op with this name.
    pub(in crate::legalize) fn matches_op(&self, name: &str) -> bool {
        !self.is_composite && self.name == name
    }

    /// Emits the op that the handler asks for. `outputs` are the types that the model expects, if it tells.
    pub(super) fn apply(
        &self,
        b: &mut Builder,
        inputs: &[Value],
        attrs: &[AttrEntry],
        outputs: Option<&[Type]>,
    ) -> anyhow::Result<Vec<Value>> {
        let call = OpCall {
            inputs: inputs
                .iter()
                .map(|&input| TensorType::of(b.ty(input)))
                .collect(),
            outputs: outputs.map(|types| types.iter().map(TensorType::of).collect()),
            attrs,
        };
        let op = (self.handler)(&call).map_err(anyhow::Error::msg)?;

        let types = op
            .outputs
            .into_iter()
            .map(|output| Shape(output.shape).with_dtype(output.dtype))
            .collect();
        emit(b, &op.name, inputs, op.options, types)
    }
}

impl fmt::Debug for CustomOpRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("CustomOpRule")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// The dtype and shape of a tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of its elements.
    pub dtype: DType,
    /// -1 for an open size; `None` if even the rank is open.
    pub shape: Option<Vec<i64>>,
}

impl TensorType {
    /// A type from its two parts.
    pub fn new(dtype: DType, shape: Option<Vec<i64>>) -> TensorType {
        TensorType { dtype, shape }
    }

    fn of(ty: &Type) -> TensorType {
        TensorType::new(ty.dtype, ty.sizes())
    }
}

/// What a [`CustomOpRule`] is asked about. Reading an attribute fails if it is missing or of another kind.
#[derive(Debug)]
pub struct OpCall<'a> {
    inputs: Vec<TensorType>,
    outputs: Option<Vec<TensorType>>,
    attrs: &'a [AttrEntry],
}

impl OpCall<'_> {
    /// The operands, which the custom op gets in the same order.
    pub fn inputs(&self) -> &[TensorType] {
        &self.inputs
    }

    /// The results according to the function's body or the model's declarations, if either tells.
    pub fn outputs(&self) -> Option<&[TensorType]> {
        self.outputs.as_deref()
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Result<i64, String> {
        self.attr(name)
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>, String> {
        self.attr(name)
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Result<f32, String> {
        self.attr(name)
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>, String> {
        self.attr(name)
    }

    /// A boolean attribute.
    pub fn flag(&self, name: &str) -> Result<bool, String> {
        self.attr(name)
    }

    /// A string attribute.
    pub fn text(&self, name: &str) -> Result<String, String> {
        self.attr(name)
    }

    /// The attributes as a flexbuffer map, which is how most kernels take their options.
    pub fn flexbuffer(&self) -> Vec<u8> {
        attrs::to_flex(self.attrs).map.encode()
    }

    fn attr<T: FromAttr>(&self, name: &str) -> Result<T, String> {
        require_attr(self.attrs, name).map_err(|error| format!("{error:#}"))
    }
}

/// The op that a [`CustomOpRule`] puts into the file.
#[derive(Clone, Debug)]
pub struct CustomOp {
    name: String,
    outputs: Vec<TensorType>,
    options: Vec<u8>,
}

impl CustomOp {
    /// `name` is the one that the app registers its kernel under, and `options` the bytes that the kernel is given.
    pub fn new(name: impl Into<String>, outputs: Vec<TensorType>, options: Vec<u8>) -> CustomOp {
        CustomOp {
            name: name.into(),
            outputs,
            options,
        }
    }
}

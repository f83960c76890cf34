//! Typed reading of a node's attributes.

use super::proto::attr_value::Value;
use super::proto::{self, AttrEntry};
use super::tensor;
use crate::ir::Type;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail};
use bytes::Bytes;

/// A function attribute: the function's name, and attributes of its own.
pub type FunctionRef = proto::NameAttrList;

/// A declared shape: `None` for an unknown rank, and -1 for an unknown extent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape(pub Option<Vec<i64>>);

impl Shape {
    /// A type with a new symbol for each unknown extent.
    pub fn with_dtype(&self, dtype: DType) -> Type {
        Type::declared(dtype, self.0.as_deref())
    }
}

impl From<&proto::Shape> for Shape {
    fn from(shape: &proto::Shape) -> Shape {
        Shape((!shape.unknown_rank).then(|| shape.dim.iter().map(|dim| dim.size).collect()))
    }
}

pub trait FromAttr: Sized {
    fn from_attr(value: &Value) -> Result<Self>;
}

/// Each line gives a Rust type, its place in a single value and in a list, its name for errors, and the conversion.
macro_rules! from_attr {
    ($($rust:ty: $variant:ident, $list:ident, $kind:literal, $convert:expr;)*) => {$(
        impl FromAttr for $rust {
            fn from_attr(value: &Value) -> Result<Self> {
                let Value::$variant(value) = value else { bail!("it must be {}", $kind) };
                $convert(value)
            }
        }

        impl FromAttr for Vec<$rust> {
            fn from_attr(value: &Value) -> Result<Self> {
                let Value::List(list) = value else { bail!("it must be a list") };
                anyhow::ensure!(!list.$list.is_empty() || **list == Default::default(), "each item must be {}", $kind);
                list.$list.iter().map($convert).collect()
            }
        }
    )*};
}

fn copied<T: Clone>(value: &T) -> Result<T> {
    Ok(value.clone())
}

from_attr! {
    i64: I, i, "an integer", copied;
    f32: F, f, "a float", copied;
    bool: B, b, "a boolean", copied;
    Bytes: S, s, "a string", copied;
    String: S, s, "a string", |bytes: &Bytes| Ok(String::from_utf8_lossy(bytes).into_owned());
    DType: Type, r#type, "a type", |number: &i32| tensor::dtype(*number);
    Shape: Shape, shape, "a shape", |shape: &proto::Shape| Ok(shape.into());
    Tensor: Tensor, tensor, "a tensor", tensor::constant;
    FunctionRef: Func, func, "a function", copied;
}

impl AttrEntry {
    pub fn new(key: &str, value: Value) -> AttrEntry {
        AttrEntry {
            key: key.into(),
            value: Some(proto::AttrValue { value: Some(value) }),
        }
    }

    pub fn raw(&self) -> Option<&Value> {
        self.value.as_ref()?.value.as_ref()
    }

    pub fn parse<T: FromAttr>(&self) -> Result<T> {
        let parsed = match self.raw() {
            Some(value) => T::from_attr(value),
            // Some writers leave an empty list out altogether.
            None => T::from_attr(&Value::List(Default::default())),
        };
        parsed.with_context(|| format!("attribute '{}'", self.key))
    }
}

/// Reads the attribute called `name`, if there is one.
pub fn find<T: FromAttr>(attrs: &[AttrEntry], name: &str) -> Result<Option<T>> {
    attrs
        .iter()
        .rfind(|entry| entry.key == name)
        .map(AttrEntry::parse)
        .transpose()
}

pub fn require<T: FromAttr>(attrs: &[AttrEntry], name: &str) -> Result<T> {
    find(attrs, name)?.with_context(|| format!("attribute '{name}' is missing"))
}

impl FunctionRef {
    pub fn attr<T: FromAttr>(&self, name: &str) -> Result<T> {
        require(&self.attr, name)
    }
}

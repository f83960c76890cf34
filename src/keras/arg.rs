//! Python's values, as they occur in a layer's options and in the arguments of its calls.

use crate::compose::prelude::*;
use crate::tensor::checked_len;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Arg {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Arg>),
    Dict(Vec<(String, Arg)>),
    /// Start, stop and step.
    Slice(Box<[Arg; 3]>),
    Ellipsis,
    Array(Tensor),
    /// A tensor as a file names it. It is resolved before any row sees it.
    Reference(Reference),
    Tensor(Masked),
}

/// An output of a call of a layer, each by its position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reference {
    pub layer: usize,
    pub call: usize,
    pub output: usize,
}

impl Reference {
    /// In place of one output: all that the call gives, as it gives it.
    pub const WHOLE: usize = usize::MAX;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Masked {
    pub value: Value,
    /// False for the steps that are padding.
    pub mask: Option<Value>,
}

impl From<Value> for Arg {
    fn from(value: Value) -> Arg {
        Arg::Tensor(Masked { value, mask: None })
    }
}

impl From<Masked> for Arg {
    fn from(tensor: Masked) -> Arg {
        Arg::Tensor(tensor)
    }
}

impl<T: Into<Arg>> From<Vec<T>> for Arg {
    fn from(items: Vec<T>) -> Arg {
        Arg::List(items.into_iter().map(Into::into).collect())
    }
}

impl Arg {
    /// The entry of a dict.
    pub fn get(&self, key: &str) -> &Arg {
        let Arg::Dict(entries) = self else {
            return &Arg::None;
        };
        entries
            .iter()
            .find(|(own, _)| own == key)
            .map_or(&Arg::None, |(_, value)| value)
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Arg::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Arg::None)
    }

    /// Those of a list. Anything else is a list of itself, and `None` an empty one.
    pub fn items(&self) -> &[Arg] {
        match self {
            Arg::List(items) => items,
            Arg::None => &[],
            other => std::slice::from_ref(other),
        }
    }

    /// What nested lists and dicts hold, in Keras's order, which sorts a dict by its keys.
    pub fn leaves(&self) -> Vec<&Arg> {
        match self {
            Arg::List(items) => items.iter().flat_map(Arg::leaves).collect(),
            Arg::Slice(bounds) => bounds.iter().flat_map(Arg::leaves).collect(),
            Arg::Dict(entries) => {
                let mut entries: Vec<_> = entries.iter().collect();
                entries.sort_by_key(|(key, _)| key);
                entries
                    .into_iter()
                    .flat_map(|(_, value)| value.leaves())
                    .collect()
            }
            leaf => vec![leaf],
        }
    }

    /// Replaces each part for which `change` has an answer, from the outside in.
    pub fn map(&self, change: &mut impl FnMut(&Arg) -> Result<Option<Arg>>) -> Result<Arg> {
        if let Some(changed) = change(self)? {
            return Ok(changed);
        }
        Ok(match self {
            Arg::List(items) => Arg::List(
                items
                    .iter()
                    .map(|item| item.map(change))
                    .collect::<Result<_>>()?,
            ),
            Arg::Slice(bounds) => Arg::Slice(Box::new([
                bounds[0].map(change)?,
                bounds[1].map(change)?,
                bounds[2].map(change)?,
            ])),
            Arg::Dict(entries) => {
                let entry = |(key, value): &(String, Arg)| Ok((key.clone(), value.map(change)?));
                Arg::Dict(entries.iter().map(entry).collect::<Result<_>>()?)
            }
            leaf => leaf.clone(),
        })
    }

    /// Whether it is made of Python's own numbers, which take on the dtype of the tensor that they meet.
    pub fn is_literal(&self) -> bool {
        self.leaves()
            .iter()
            .all(|leaf| matches!(leaf, Arg::Bool(_) | Arg::Int(_) | Arg::Float(_)))
    }

    /// The dtype that it has on its own.
    pub fn dtype(&self, b: &Builder) -> Result<DType> {
        let mut literal = DType::Bool;
        for leaf in self.leaves() {
            match leaf {
                Arg::Tensor(tensor) => return Ok(b.dtype(tensor.value)),
                Arg::Array(array) => return Ok(array.dtype()),
                Arg::Text(_) => return Ok(DType::String),
                Arg::Float(_) => literal = DType::F32,
                Arg::Int(number) if i32::try_from(*number).is_err() && literal != DType::F32 => {
                    literal = DType::I64
                }
                Arg::Int(_) if literal == DType::Bool => literal = DType::I32,
                Arg::Int(_) | Arg::Bool(_) => {}
                _ => bail!("it must be a tensor"),
            }
        }
        Ok(literal)
    }

    /// A list with tensors in it is stacked.
    pub fn to_value(&self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let is_tensor = |leaf: &&Arg| matches!(leaf, Arg::Tensor(_) | Arg::Array(_));
        let value = match self {
            Arg::Tensor(tensor) => tensor.value,
            Arg::Array(array) => b.constant(array.clone()),
            Arg::List(items) if self.leaves().iter().any(is_tensor) => {
                let parts: Vec<_> = items
                    .iter()
                    .map(|item| item.to_value(b, dtype))
                    .collect::<Result<_>>()?;
                b.pack(&parts, 0)?
            }
            literal => b.constant(literal.to_tensor(dtype)?),
        };
        b.cast(value, dtype)
    }

    /// Of a number, a string or nested lists of them.
    pub fn to_tensor(&self, dtype: DType) -> Result<Tensor> {
        if let Arg::Array(array) = self {
            ensure!(
                array.dtype() == dtype || array.dtype().size().min(dtype.size()) > 0,
                "it must be of {dtype}"
            );
            return Ok(array.cast(dtype));
        }
        let nesting = std::iter::successors(Some(self), |outer| match outer {
            Arg::List(items) => items.first(),
            _ => None,
        });
        let shape: Vec<_> = nesting
            .filter(|part| matches!(part, Arg::List(_)))
            .map(|list| list.items().len())
            .collect();
        let leaves = self.leaves().into_iter();
        ensure!(
            leaves.len() == checked_len(&shape)?,
            "its rows differ in length"
        );
        Ok(match dtype {
            DType::String => Tensor::from_strings(
                &shape,
                leaves
                    .map(|leaf| Ok(String::from_arg(leaf)?.into()))
                    .collect::<Result<_>>()?,
            ),
            _ if dtype.size() == 0 => bail!("a constant cannot be of {dtype}"),
            _ if dtype.is_integer() && leaves.clone().all(|leaf| matches!(leaf, Arg::Int(_))) => {
                Tensor::from_vec(&shape, leaves.map(i64::from_arg).collect::<Result<_>>()?)
                    .cast(dtype)
            }
            _ => Tensor::from_vec(&shape, leaves.map(f64::from_arg).collect::<Result<_>>()?)
                .cast(dtype),
        })
    }
}

pub trait FromArg: Sized {
    fn from_arg(arg: &Arg) -> Result<Self>;
}

impl FromArg for i64 {
    fn from_arg(arg: &Arg) -> Result<i64> {
        match arg {
            Arg::Int(number) => Ok(*number),
            Arg::Array(array) if array.len() == 1 && array.dtype().is_integer() => {
                Ok(array.values()[0])
            }
            _ => bail!("it must be an integer"),
        }
    }
}

/// Sizes, axes and steps. No sum or product of two overflows an `i64`.
impl FromArg for i32 {
    fn from_arg(arg: &Arg) -> Result<i32> {
        i64::from_arg(arg)?
            .try_into()
            .ok()
            .context("it must fit 32 bits")
    }
}

impl FromArg for f64 {
    fn from_arg(arg: &Arg) -> Result<f64> {
        match arg {
            Arg::Bool(flag) => Ok(f64::from(*flag)),
            Arg::Int(number) => Ok(*number as f64),
            Arg::Float(number) => Ok(*number),
            Arg::Array(array) if array.len() == 1 => {
                array.uniform_value().context("it must be a number")
            }
            _ => bail!("it must be a number"),
        }
    }
}

impl FromArg for bool {
    fn from_arg(arg: &Arg) -> Result<bool> {
        Ok(f64::from_arg(arg)
            .ok()
            .context("it must be true or false")?
            != 0.0)
    }
}

impl FromArg for String {
    fn from_arg(arg: &Arg) -> Result<String> {
        arg.text().map(String::from).context("it must be a string")
    }
}

impl FromArg for DType {
    fn from_arg(arg: &Arg) -> Result<DType> {
        let name = String::from_arg(arg)?;
        match DType::from_name(&name)
            .filter(|dtype| !dtype.is_packed() && (dtype.size() > 0 || *dtype == DType::String))
        {
            Some(dtype) => Ok(dtype),
            None => unsupported!("TFLite's kernels have no dtype {name}"),
        }
    }
}

impl FromArg for Masked {
    fn from_arg(arg: &Arg) -> Result<Masked> {
        match arg {
            Arg::Tensor(tensor) => Ok(*tensor),
            _ => bail!("it must be a tensor"),
        }
    }
}

/// A single item stands for a list of it.
impl<T: FromArg> FromArg for Vec<T> {
    fn from_arg(arg: &Arg) -> Result<Vec<T>> {
        match arg {
            Arg::Array(array) if array.dtype().is_integer() => array
                .values()
                .iter()
                .map(|&number| T::from_arg(&Arg::Int(number)))
                .collect(),
            _ => arg.items().iter().map(T::from_arg).collect(),
        }
    }
}

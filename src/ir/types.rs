//! What is known about a value before the model runs.

use super::{Dim, Dims};
use crate::tensor::{DType, Quantization, Tensor};
use smallvec::SmallVec;
use std::fmt;
use std::sync::Arc;

/// Integer tensors up to this size are followed element by element, which covers shapes and paddings.
pub const MAX_TRACKED_ELEMENTS: usize = 32;
/// A longer run of one integer takes a few bytes in a file, but might not fit in memory as a list.
const MAX_LISTED_SPLAT: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    /// `None` if even the rank is unknown.
    pub dims: Option<Dims>,
    /// How the integers stand for real numbers. Whoever emits an op declares this for its results; it is never inferred.
    pub quantization: Option<Arc<Quantization>>,
}

pub fn dims_of(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&extent| extent.into()).collect()
}

impl Type {
    pub fn new(dtype: DType, dims: impl AsRef<[Dim]>) -> Type {
        Type {
            dims: Some(Dims::new(dims.as_ref())),
            ..Type::unranked(dtype)
        }
    }

    /// `None` leaves the rank unknown.
    pub fn with_dims(dtype: DType, dims: Option<Vec<Dim>>) -> Type {
        dims.map_or_else(|| Type::unranked(dtype), |dims| Type::new(dtype, dims))
    }

    /// From sizes as files declare them. Each -1 gets a new symbol.
    pub fn declared(dtype: DType, sizes: Option<&[i64]>) -> Type {
        let dims = sizes.map(|sizes| sizes.iter().map(|&size| Dim::from_declared(size)).collect());
        Type::with_dims(dtype, dims)
    }

    pub fn scalar(dtype: DType) -> Type {
        Type::new(dtype, [])
    }

    pub fn unranked(dtype: DType) -> Type {
        Type {
            dtype,
            dims: None,
            quantization: None,
        }
    }

    /// Every extent is unknown, and so may be the rank.
    pub fn of_rank(dtype: DType, rank: Option<usize>) -> Type {
        let fresh_dims = |rank| (0..rank).map(|_| Dim::fresh()).collect();
        Type::with_dims(dtype, rank.map(fresh_dims))
    }

    /// The same shape, with plain elements of another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Type {
        Type {
            dims: self.dims.clone(),
            ..Type::unranked(dtype)
        }
    }

    /// The same shape, with elements that stand for real numbers.
    pub fn quantized(&self, dtype: DType, quantization: Arc<Quantization>) -> Type {
        Type {
            quantization: Some(quantization),
            ..self.with_dtype(dtype)
        }
    }

    /// A packed dtype is only ever used for weights, with or without scales.
    pub fn is_quantized(&self) -> bool {
        self.quantization.is_some() || self.dtype.is_packed()
    }

    pub fn rank(&self) -> Option<usize> {
        self.dims.as_deref().map(<[Dim]>::len)
    }

    /// The extents, if all are known.
    pub fn shape(&self) -> Option<Vec<usize>> {
        let size = |dim: &Dim| usize::try_from(dim.value()?).ok();
        self.dims.as_ref()?.iter().map(size).collect()
    }

    /// The extents as files declare them, with -1 for an unknown one.
    pub fn sizes(&self) -> Option<Vec<i64>> {
        let dims = self.dims.as_ref()?;
        Some(dims.iter().map(|dim| dim.value().unwrap_or(-1)).collect())
    }

    /// The number of elements, if it is known.
    pub fn count(&self) -> Option<usize> {
        let product = Dim::product(self.dims.as_ref()?);
        usize::try_from(product.value()?).ok()
    }

    /// Whether the two are certain to have one shape at run time.
    pub fn same_shape(&self, other: &Type) -> bool {
        self.dims.is_some() && self.dims == other.dims
    }

    /// Combines two descriptions of one tensor, keeping the symbols and the quantization of `self`. `None` if their dtypes
    /// or shapes conflict.
    pub fn merge(&self, other: &Type) -> Option<Type> {
        if self.dtype != other.dtype {
            return None;
        }
        let dims = match (&self.dims, &other.dims) {
            (Some(own), Some(other)) if own.len() != other.len() => return None,
            (Some(own), Some(other)) => {
                let merged = own.iter().zip(other).map(|(own, other)| own.merge(*other));
                Some(Dims::new(&merged.collect::<Option<Vec<_>>>()?))
            }
            (own, other) => own.as_ref().or(other.as_ref()).cloned(),
        };
        Some(Type {
            dtype: self.dtype,
            dims,
            quantization: self.quantization.clone(),
        })
    }

    /// A type that covers both: what they agree on. `None` if their dtypes differ.
    pub fn join(&self, other: &Type) -> Option<Type> {
        if self.dtype != other.dtype {
            return None;
        }
        let common = |(own, other): (&Dim, &Dim)| if own == other { *own } else { Dim::fresh() };
        let dims = match (&self.dims, &other.dims) {
            (Some(own), Some(other)) if own.len() == other.len() => {
                let joined: Vec<_> = own.iter().zip(other).map(common).collect();
                Some(Dims::new(&joined))
            }
            _ => None,
        };
        Some(Type {
            dtype: self.dtype,
            dims,
            quantization: self.quantization.clone(),
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.dims {
            Some(dims) => write!(f, "{}{dims:?}", self.dtype),
            None => write!(f, "{}[*]", self.dtype),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Fact {
    pub ty: Type,
    pub constant: Option<Tensor>,
    /// For a small integer tensor that is computed at run time: those of its elements that are known or are extents.
    pub partial: Option<Vec<Option<Dim>>>,
}

impl Fact {
    /// What is known of each element of a small integer tensor with a known shape.
    pub fn elements(&self) -> Option<Vec<Option<Dim>>> {
        let count = self
            .ty
            .count()
            .filter(|&count| count <= MAX_TRACKED_ELEMENTS && self.ty.dtype.is_integer())?;
        Some(match self.ints() {
            Some(values) => values
                .into_iter()
                .map(|value| Some(Dim::known(value)))
                .collect(),
            None => self.partial.clone().unwrap_or_else(|| vec![None; count]),
        })
    }

    /// The values of an integer constant.
    pub fn ints(&self) -> Option<Vec<i64>> {
        let is_listable =
            |tensor: &&Tensor| tensor.len() <= MAX_LISTED_SPLAT || tensor.splat_element().is_none();
        self.constant
            .as_ref()
            .filter(|tensor| tensor.dtype().is_integer())
            .filter(is_listable)
            .map(|tensor| tensor.values().into_owned())
    }

    /// The value of an integer constant with one element.
    pub fn int(&self) -> Option<i64> {
        self.ty
            .count()
            .filter(|&count| count == 1)
            .and_then(|_| self.ints()?.pop())
    }
}

impl From<Type> for Fact {
    fn from(ty: Type) -> Fact {
        Fact {
            ty,
            constant: None,
            partial: None,
        }
    }
}

impl From<Tensor> for Fact {
    fn from(tensor: Tensor) -> Fact {
        let dims: SmallVec<[Dim; 4]> = tensor.shape().iter().map(|&extent| extent.into()).collect();
        Fact {
            ty: Type::new(tensor.dtype(), dims),
            constant: Some(tensor),
            partial: None,
        }
    }
}

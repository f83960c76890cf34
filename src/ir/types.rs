//! What is known about a value before the model runs.

use super::Dim;
use crate::tensor::{DType, Tensor};
use std::fmt;

/// Integer tensors up to this size are followed element by element, which covers shapes and paddings.
pub const MAX_TRACKED_ELEMENTS: usize = 32;
/// A longer run of one integer takes a few bytes in a file, but might not fit in memory as a list.
const MAX_LISTED_SPLAT: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    /// `None` if even the rank is unknown.
    pub dims: Option<Vec<Dim>>,
}

pub fn dims_of(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&extent| extent.into()).collect()
}

impl Type {
    pub fn new(dtype: DType, dims: impl Into<Vec<Dim>>) -> Type {
        Type {
            dtype,
            dims: Some(dims.into()),
        }
    }

    pub fn scalar(dtype: DType) -> Type {
        Type::new(dtype, [])
    }

    pub fn unranked(dtype: DType) -> Type {
        Type { dtype, dims: None }
    }

    /// Every extent is unknown, and so may be the rank.
    pub fn of_rank(dtype: DType, rank: Option<usize>) -> Type {
        Type {
            dtype,
            dims: rank.map(|rank| (0..rank).map(|_| Dim::fresh()).collect()),
        }
    }

    pub fn with_dtype(&self, dtype: DType) -> Type {
        Type {
            dtype,
            dims: self.dims.clone(),
        }
    }

    pub fn rank(&self) -> Option<usize> {
        self.dims.as_ref().map(Vec::len)
    }

    /// The extents, if all are known.
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.dims
            .as_ref()?
            .iter()
            .map(|dim| usize::try_from(dim.value()?).ok())
            .collect()
    }

    /// The extents as files declare them, with -1 for an unknown one.
    pub fn sizes(&self) -> Option<Vec<i64>> {
        Some(
            self.dims
                .as_ref()?
                .iter()
                .map(|dim| dim.value().unwrap_or(-1))
                .collect(),
        )
    }

    /// The number of elements, if it is known.
    pub fn count(&self) -> Option<usize> {
        usize::try_from(Dim::product(self.dims.as_ref()?).value()?).ok()
    }

    /// Whether the two are certain to have one shape at run time.
    pub fn same_shape(&self, other: &Type) -> bool {
        self.dims.is_some() && self.dims == other.dims
    }

    /// Combines two descriptions of one tensor, keeping the symbols of `self`. `None` if they conflict.
    pub fn merge(&self, other: &Type) -> Option<Type> {
        let dims = match (&self.dims, &other.dims) {
            (Some(a), Some(b)) if a.len() != b.len() => return None,
            (Some(a), Some(b)) => Some(
                a.iter()
                    .zip(b)
                    .map(|(a, b)| a.merge(*b))
                    .collect::<Option<_>>()?,
            ),
            (a, b) => a.clone().or_else(|| b.clone()),
        };
        (self.dtype == other.dtype).then(|| Type {
            dims,
            ..self.clone()
        })
    }

    /// A type that covers both: what they agree on. `None` if their dtypes differ.
    pub fn join(&self, other: &Type) -> Option<Type> {
        let pairs = self
            .dims
            .as_ref()
            .zip(other.dims.as_ref())
            .filter(|(a, b)| a.len() == b.len());
        let dims = pairs.map(|(a, b)| {
            a.iter()
                .zip(b)
                .map(|(a, b)| if a == b { *a } else { Dim::fresh() })
                .collect()
        });
        (self.dtype == other.dtype).then(|| Type {
            dims,
            ..self.clone()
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
        Fact {
            ty: Type::new(tensor.dtype(), dims_of(tensor.shape())),
            constant: Some(tensor),
            partial: None,
        }
    }
}

//! One use of an op, as a row's functions see it.

use super::shapes::axis_index;
use crate::error::error;
use crate::ir::{AttrType, Attrs, Dim, Fact, Graph, Op, Type, Value};
use crate::schema::Key;
use crate::tensor::{DType, Tensor, check_rank};
use anyhow::{Result, ensure};

pub struct Site<'a> {
    pub attrs: &'a Attrs,
    pub(super) inputs: Vec<Option<&'a Fact>>,
    /// Empty while the types are being inferred.
    pub outputs: Vec<&'a Type>,
}

impl<'a> Site<'a> {
    pub fn new(graph: &'a Graph, inputs: &[Value], attrs: &'a Attrs) -> Site<'a> {
        let inputs = inputs
            .iter()
            .map(|&input| (input != Value::ABSENT).then(|| graph.fact(input)));
        Site {
            attrs,
            inputs: inputs.collect(),
            outputs: Vec::new(),
        }
    }

    pub fn of(graph: &'a Graph, op: &'a Op) -> Site<'a> {
        Site {
            outputs: op.outputs.iter().map(|&output| graph.ty(output)).collect(),
            ..Site::new(graph, &op.inputs, &op.attrs)
        }
    }

    pub fn attr<T: AttrType>(&self, key: Key<T>) -> T {
        self.attrs.get(key)
    }

    pub fn arity(&self) -> usize {
        self.inputs.len()
    }

    pub fn has(&self, index: usize) -> bool {
        matches!(self.inputs.get(index), Some(Some(_)))
    }

    pub fn input(&self, index: usize) -> &'a Fact {
        self.inputs[index].expect("required operands are checked first")
    }

    pub fn ty(&self, index: usize) -> &'a Type {
        &self.input(index).ty
    }

    pub fn types(&self) -> impl Iterator<Item = &'a Type> {
        self.inputs.iter().flatten().map(|fact| &fact.ty)
    }

    pub fn dtype(&self, index: usize) -> DType {
        self.ty(index).dtype
    }

    pub fn dims(&self, index: usize) -> Option<&'a [Dim]> {
        self.ty(index).dims.as_deref()
    }

    pub fn rank(&self, index: usize) -> Option<usize> {
        self.ty(index).rank()
    }

    /// The dims of an operand that must have rank `N`.
    pub fn dims_of_rank<const N: usize>(&self, index: usize) -> Result<[Dim; N]> {
        let Some(dims) = self.dims(index) else {
            return Ok([(); N].map(|()| Dim::fresh()));
        };
        dims.try_into().map_err(|_| {
            anyhow::anyhow!(
                "operand {index} must have rank {N}, but is {}",
                self.ty(index)
            )
        })
    }

    /// For an op whose dtype a file gives only on its result tensor. Until that exists, `OUT_TYPE` stands in.
    pub fn result_dtype(&self) -> DType {
        self.outputs
            .first()
            .map_or_else(|| self.attr(crate::schema::keys::OUT_TYPE), |ty| ty.dtype)
    }

    /// Whether the operands may differ in shape.
    pub fn broadcasts(&self) -> bool {
        self.types().skip(1).any(|ty| !ty.same_shape(self.ty(0)))
    }

    /// An operand that holds indices, axes or sizes.
    pub fn integer_input(&self, index: usize) -> Result<&'a Fact> {
        ensure!(
            self.dtype(index).is_integer(),
            "operand {index} must hold integers, but is {}",
            self.ty(index)
        );
        Ok(self.input(index))
    }

    /// The values of such an operand, if it is constant.
    pub fn ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.integer_input(index)?.ints())
    }

    /// The axis in `0..rank` that an operand names, if it is constant.
    pub fn axis(&self, index: usize, rank: usize) -> Result<Option<usize>> {
        ensure!(
            self.ty(index).count().is_none_or(|count| count == 1),
            "the axis must be one number, but is {}",
            self.ty(index)
        );
        self.integer_input(index)?
            .int()
            .map(|axis| axis_index(axis, rank))
            .transpose()
    }

    /// What is known of an operand with an entry or two for each axis, even if it is too long to be followed.
    pub fn axis_entries(&self, index: usize) -> Result<Option<Vec<Option<Dim>>>> {
        check_rank(self.ty(index).count().unwrap_or(0))?;
        let fact = self.integer_input(index)?;
        let Some(values) = fact.ints() else {
            let unknown = || Some(vec![None; fact.ty.count()?]);
            return Ok(fact.elements().or_else(unknown));
        };
        Ok(Some(
            values
                .into_iter()
                .map(|value| Some(Dim::known(value)))
                .collect(),
        ))
    }

    /// The dims that a shape operand spells, or `None` if not even their number is known.
    pub fn extents(&self, index: usize) -> Result<Option<Vec<Dim>>> {
        let Some(elements) = self.axis_entries(index)? else {
            return Ok(None);
        };
        let dims: Vec<_> = elements
            .into_iter()
            .map(|element| element.unwrap_or_else(Dim::fresh))
            .collect();
        ensure!(
            dims.iter()
                .all(|dim| dim.value().is_none_or(|size| size >= 0)),
            "the sizes {dims:?} must not be negative"
        );
        Ok(Some(dims))
    }

    /// An operand's value during evaluation.
    pub fn tensor(&self, index: usize) -> &'a Tensor {
        self.input(index)
            .constant
            .as_ref()
            .expect("only ops with constant operands are evaluated")
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        (0..self.arity())
            .map(|index| self.tensor(index).clone())
            .collect()
    }

    /// The first result's shape during evaluation, for an op whose `infer` can tell it from constant operands.
    /// It cannot if an operand lists more sizes or axes than are followed.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        self.outputs[0].shape().ok_or_else(|| {
            error!(
                Unsupported,
                "tf2lite cannot work out the shape of its result"
            )
        })
    }
}

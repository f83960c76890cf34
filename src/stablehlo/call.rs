//! An op as its lowering sees it.

use super::array::Array;
use super::attr::{Attrs, held_as};
use super::program::{Op, Program, Region};
use crate::compose::prelude::*;

pub struct Call<'a> {
    pub program: &'a Program,
    pub op: &'a Op,
    pub attrs: Attrs,
    pub operands: Vec<Array>,
}

impl<'a> Call<'a> {
    pub fn arrays<const N: usize>(&self) -> Result<[Array; N]> {
        self.operands[..]
            .try_into()
            .ok()
            .with_context(|| format!("it needs {N} operands, but has {}", self.operands.len()))
    }

    /// For an elementwise op: the operands, not broadcast.
    pub fn sources<const N: usize>(&self) -> Result<[Value; N]> {
        Ok(self.arrays()?.map(|array| array.source))
    }

    pub fn source(&self) -> Result<Value> {
        self.sources().map(|[x]| x)
    }

    pub fn inputs<const N: usize>(&self, b: &mut Builder) -> Result<[Value; N]> {
        let values = Array::values(b, &self.arrays::<N>()?)?;
        Ok(std::array::from_fn(|index| values[index]))
    }

    pub fn input(&self, b: &mut Builder) -> Result<Value> {
        self.inputs(b).map(|[x]| x)
    }

    pub fn all_inputs(&self, b: &mut Builder) -> Result<Vec<Value>> {
        Array::values(b, &self.operands)
    }

    pub fn regions<const N: usize>(&self) -> Result<&'a [Region; N]> {
        self.op.regions[..]
            .try_into()
            .ok()
            .with_context(|| format!("it needs {N} regions"))
    }

    fn declared(&self) -> Result<(DType, &'a [i64])> {
        self.program
            .ty(*self.op.results.first().context("it has no result")?)
            .as_tensor()
    }

    /// Of the first result.
    pub fn dtype(&self) -> Result<DType> {
        Ok(held_as(self.declared()?.0))
    }

    /// Of the first result, with -1 for an open one.
    pub fn sizes(&self) -> Result<&'a [i64]> {
        Ok(self.declared()?.1)
    }

    /// The first result's shape, for an op that has no operand to give it.
    pub fn declared_shape(&self, b: &mut Builder) -> Result<Value> {
        let sizes = self.sizes()?;
        ensure!(
            sizes.iter().all(|&size| size >= 0),
            "its result must have fixed sizes"
        );
        Ok(b.ints(sizes))
    }

    pub fn axis(&self, name: &str, rank: usize) -> Result<usize> {
        axis_index(self.attrs.int(name)?, rank)
    }

    pub fn ints_value(&self, b: &mut Builder, name: &str) -> Result<Value> {
        Ok(b.ints(&self.attrs.ints(name)?))
    }
}

//! Reductions.
//!
//! The body says how two elements combine. Sums, products, extremes and JAX's argmax have builtins. Any other body is
//! applied to the two halves of the elements, then to the halves of that result, and so on: the order is free.

use super::body::{Combiner, formula};
use crate::stablehlo::prelude::*;
use crate::stablehlo::program::Region;

pub fn rows() -> Vec<Row> {
    vec![structural("reduce", reduce)]
}

fn reduce<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [body] = call.regions()?;
    let operands = call.all_inputs(b)?;
    let (reduction, inputs) = Reduction::new(b, call, body, &operands)?;
    let axes = call.attrs.axes("dimensions", b.rank(inputs[0])?)?;
    if let [axis] = axes[..]
        && let Some(results) = extreme_and_place(b, call, &inputs, axis)?
    {
        return Ok(Array::all(results));
    }
    reduction.along(importer, b, &inputs, &axes).map(Array::all)
}

pub(super) struct Reduction<'p> {
    body: &'p Region,
    pub initial_values: Vec<Value>,
    /// If each result has one.
    pub combiners: Option<Vec<Combiner>>,
}

impl<'p> Reduction<'p> {
    /// `operands` are the inputs, and then a first value for each. Also gives the inputs, in the body's dtypes.
    pub fn new(
        b: &mut Builder,
        call: &Call<'p>,
        body: &'p Region,
        operands: &[Value],
    ) -> Result<(Reduction<'p>, Vec<Value>)> {
        let count = body.results.len();
        ensure!(
            count > 0 && operands.len() == 2 * count && body.arguments.len() == 2 * count,
            "its body does not match its operands"
        );
        let mut inputs = Vec::new();
        for (&operand, &argument) in operands.iter().zip(&body.arguments) {
            inputs.push(b.cast(operand, call.program.ty(argument).as_tensor()?.0)?);
        }
        let initial_values = inputs.split_off(count);
        ensure!(
            inputs
                .iter()
                .all(|&x| b.ty(x).rank() == b.ty(inputs[0]).rank()),
            "its inputs differ in rank"
        );
        let combiners = (0..count)
            .map(|result| Combiner::of(call.program, body, result))
            .collect();
        Ok((
            Reduction {
                body,
                initial_values,
                combiners,
            },
            inputs,
        ))
    }

    pub fn along(
        &self,
        importer: &mut Importer<'p, '_>,
        b: &mut Builder,
        inputs: &[Value],
        axes: &[usize],
    ) -> Result<Vec<Value>> {
        let Some(combiners) = &self.combiners else {
            return self.by_halves(importer, b, inputs, axes);
        };
        let axes: Vec<_> = axes.iter().map(|&axis| axis as i64).collect();
        let mut results = Vec::new();
        for ((&x, &initial), combiner) in inputs.iter().zip(&self.initial_values).zip(combiners) {
            let dtype = b.dtype(x);
            let reduced = if axes.is_empty() {
                x
            } else {
                b.reduce(combiner.reduction(dtype), x, &axes, false)?
            };
            results.push(if combiner.is_neutral(b, initial) {
                reduced
            } else {
                b.apply(combiner.pairwise(dtype), &[reduced, initial])?
            });
        }
        Ok(results)
    }

    fn by_halves(
        &self,
        importer: &mut Importer<'p, '_>,
        b: &mut Builder,
        inputs: &[Value],
        axes: &[usize],
    ) -> Result<Vec<Value>> {
        let mut rows = Vec::new();
        for (&x, &initial) in inputs.iter().zip(&self.initial_values) {
            rows.push(as_rows(b, x, initial, axes)?);
        }
        let mut len = b.known(
            b.dims(rows[0])?[0],
            "with a body of its own, the number of elements that it reduces",
        )?;
        while len > 1 {
            let half = len / 2;
            let mut halves = Vec::new();
            for start in [0, half] {
                for &x in &rows {
                    halves.push(b.narrow(x, 0, start, half)?);
                }
            }
            let combined = importer.run_on_elements(b, self.body, &halves, &self.body.results)?;
            for (x, combined) in rows.iter_mut().zip(combined) {
                let odd_one = b.narrow(*x, 0, 2 * half, len % 2)?;
                *x = b.concat(&[combined, odd_one], 0)?;
            }
            len -= half;
        }
        rows.into_iter().map(|x| b.squeeze(x, &[0])).collect()
    }
}

/// `x` with the reduced axes as one in front, whose first entry is `initial`.
fn as_rows(b: &mut Builder, x: Value, initial: Value, axes: &[usize]) -> Result<Value> {
    let kept = (0..b.rank(x)?).filter(|axis| !axes.contains(axis));
    let order: Vec<_> = axes.iter().copied().chain(kept).collect();
    let x = b.transpose(x, &order)?;
    let extents = b.dim_values(x)?;
    let (reduced, kept) = extents.split_at(axes.len());
    let len = b.product(reduced)?;
    let rows = b.reshape_by(x, &[&[len], kept].concat())?;
    let one = b.int(1);
    let first_shape = b.vector(&[&[one], kept].concat())?;
    let first = b.apply(Code::Fill, &[first_shape, initial])?;
    b.concat(&[first, rows], 0)
}

/// Matches JAX's argmax and argmin, which reduce the values together with their places.
fn extreme_and_place(
    b: &mut Builder,
    call: &Call,
    inputs: &[Value],
    axis: usize,
) -> Result<Option<[Value; 2]>> {
    let (&[x, places], [body]) = (inputs, call.regions()?) else {
        return Ok(None);
    };
    let counts_along_axis = call
        .program
        .producer(call.op.operands[1])
        .is_some_and(|op| {
            matches!(&*op.name, "iota" | "dynamic_iota")
                && op.attrs.int("iota_dimension").ok() == Some(axis as i64)
        });
    let name = |position: usize| Some(["x", "i", "y", "j"][position].into());
    let formulas = [0, 1]
        .map(|result| formula(call.program, body, body.results[result], &name).unwrap_or_default());

    for (direction, combiner, code) in [
        ("GT", Combiner::Maximum, Code::ArgMax),
        ("LT", Combiner::Minimum, Code::ArgMin),
    ] {
        let wins = format!("or({direction}(x,y),NE(x,x))");
        let expected = [
            format!("select({wins},x,y)"),
            format!("select(or({wins},and(EQ(x,y),LT(i,j))),i,j)"),
        ];
        let starts_at_zero = b.uniform_value(call.operands[3].source) == Some(0.0);
        if formulas == expected
            && counts_along_axis
            && starts_at_zero
            && combiner.is_neutral(b, call.operands[2].source)
        {
            let extreme = b.reduce(combiner.reduction(b.dtype(x)), x, &[axis as i64], false)?;
            let axis = b.int(axis as i64);
            let place = b.emit(code, &[x, axis], attrs![OUTPUT_TYPE = DType::I32])?;
            return Ok(Some([extreme, b.cast(place, b.dtype(places))?]));
        }
    }
    Ok(None)
}

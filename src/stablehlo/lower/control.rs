//! Loops and branches. Their regions become subgraphs, which get the values that they read from outside as inputs.

use crate::compose::branches::Choice;
use crate::compose::loops::Loop;
use crate::stablehlo::prelude::*;
use crate::stablehlo::program::{Id, Region};

pub fn rows() -> Vec<Row> {
    vec![
        structural("while", while_loop),
        structural("case", case),
        structural("if", if_else),
    ]
}

fn arrays(b: &mut Builder, values: &[Value]) -> Vec<Array> {
    values.iter().map(|&value| Array::new(b, value)).collect()
}

/// JAX passes weights around the loop as variables that never change. As fixed values they stay constants in the body.
fn while_loop<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [cond, body] = call.regions()?;
    let mut variables = call.all_inputs(b)?;
    let counts = [
        cond.arguments.len(),
        body.arguments.len(),
        body.results.len(),
    ];
    ensure!(
        counts == [variables.len(); 3] && cond.results.len() == 1,
        "its regions do not match its variables"
    );
    let (changed, unchanged): (Vec<_>, Vec<_>) =
        (0..variables.len()).partition(|&index| body.results[index] != body.arguments[index]);

    let captured = call.program.captured(&call.op.regions);
    let mut fixed = Array::values(b, &importer.arrays(&captured)?)?;
    fixed.extend(unchanged.iter().map(|&index| variables[index]));
    let state: Vec<_> = changed.iter().map(|&index| variables[index]).collect();
    let looping = Loop::new(b, &fixed, &state);

    let mut part = |name, region: &'p Region, wanted: &[usize]| {
        looping.part(b, name, |mut b, fixed, state| {
            let fixed = arrays(&mut b, fixed);
            let (outer, passed_on) = fixed.split_at(captured.len());
            let mut arguments: Vec<_> = changed
                .iter()
                .zip(Array::all(state.iter().copied()))
                .chain(unchanged.iter().zip(passed_on.iter().copied()))
                .collect();
            arguments.sort_by_key(|&(index, _)| index);
            let arguments: Vec<_> = arguments.into_iter().map(|(_, array)| array).collect();
            let results = importer.run_apart(
                &mut b,
                region,
                captured.iter().copied().zip(outer.iter().copied()),
                &arguments,
            )?;
            wanted
                .iter()
                .map(|&index| results[index].value(&mut b))
                .collect()
        })
    };
    let cond = part("cond", cond, &[0])?;
    let body = part("body", body, &changed)?;

    let last_state = looping.emit(b, importer.host.module(), cond, body)?;
    for (index, value) in changed.into_iter().zip(last_state) {
        variables[index] = value;
    }
    Ok(Array::all(variables))
}

fn if_else<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let predicate = call.input(b)?;
    let index = b.select(predicate, 0.0, 1.0)?;
    let index = b.cast(index, DType::I32)?;
    branch_on(importer, b, call, index)
}

fn case<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let index = call.input(b)?;
    branch_on(importer, b, call, index)
}

/// An index out of range takes the last branch. The others of a known index are not lowered: they may be for a GPU.
fn branch_on<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
    index: Value,
) -> Result<Vec<Array>> {
    let branches = &call.op.regions[..];
    let last = branches.last().context("it has no branches")?;
    if let Some(known) = b.fact(index).int() {
        return importer.run(b, branches.get(known as usize).unwrap_or(last), &[]);
    }
    let ids = call.program.captured(branches);
    let mut values = Array::values(b, &importer.arrays(&ids)?)?;

    // With two branches, only zero takes the first.
    let index = if branches.len() <= 2 {
        index
    } else {
        let is_negative = b.less(index, 0)?;
        b.select(is_negative, branches.len() as i64, index)?
    };
    values.push(index);
    let search = Search {
        captured: &ids,
        branches,
        first: 0,
    };
    search.lower(importer, b, &values).map(Array::all)
}

/// A binary search among some of the branches.
#[derive(Clone, Copy)]
struct Search<'a, 'p> {
    captured: &'a [Id],
    branches: &'p [Region],
    /// The index that takes the first of them.
    first: usize,
}

impl<'p> Search<'_, 'p> {
    /// `values` are the captured ones, and then the index.
    fn lower(
        self,
        importer: &mut Importer<'p, '_>,
        b: &mut Builder,
        values: &[Value],
    ) -> Result<Vec<Value>> {
        if let [only] = self.branches {
            let captured = self.captured.iter().copied().zip(arrays(b, values));
            let results = importer.run_apart(b, only, captured, &[])?;
            return Array::values(b, &results);
        }
        let index = values[self.captured.len()];
        let (lower, upper) = self.branches.split_at(self.branches.len() / 2);
        let middle = self.first + lower.len();
        let is_lower = if lower.len() == 1 {
            b.equal(index, self.first as i64)?
        } else {
            b.less(index, middle as i64)?
        };

        let choice = Choice::new(b, values);
        let then_graph = choice.side(b, "then", |mut b, values| {
            Search {
                branches: lower,
                ..self
            }
            .lower(importer, &mut b, values)
        })?;
        let else_graph = choice.side(b, "else", |mut b, values| {
            Search {
                branches: upper,
                first: middle,
                ..self
            }
            .lower(importer, &mut b, values)
        })?;
        choice.emit(
            b,
            importer.host.module(),
            is_lower,
            [then_graph, else_graph],
        )
    }
}

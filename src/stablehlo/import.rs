//! Runs a program's functions and regions op by op, emitting ideal ops.
//!
//! An op that fails gives no results, and neither do those that read them, so one conversion can report every problem.
//! Every result is checked against the type that the program declares for it.

use super::array::Array;
use super::attr::held_as;
use super::call::Call;
use super::failures::{Failures, Inherited};
use super::program::{Id, Location, Op, Program, Region, Type};
use super::registry::{self, Lower};
use crate::compose::prelude::*;
use crate::error::printable;
use crate::ir::{self, Module};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Of calls and regions together.
const MOST_DEPTH: usize = 500;
/// Stops a call tree that doubles at every level.
const MOST_OPS: usize = 4_000_000;
/// The ops that only move elements, and so are right for 4-bit integers that are held in bytes.
const MOVES: &str = "constant reshape transpose broadcast_in_dim slice dynamic_slice gather concatenate call while case";
/// With the elementwise ones, the ops that do to whole tensors what they do to a scalar.
const SHAPELESS: &str = "constant call composite";

/// What a program is converted within.
pub trait Host {
    /// It gets the subgraphs of loops and branches.
    fn module(&mut self) -> &mut Module;

    /// Lowers a call of the TensorFlow function with this number.
    fn call_function(
        &mut self,
        b: &mut Builder,
        number: usize,
        operands: &[Value],
    ) -> Result<Vec<Value>>;
}

impl Host for Module {
    fn module(&mut self) -> &mut Module {
        self
    }

    fn call_function(&mut self, _: &mut Builder, _: usize, _: &[Value]) -> Result<Vec<Value>> {
        unsupported!(
            "the TensorFlow function that it calls is not in the file\nexport a SavedModel with jax2tf"
        )
    }
}

/// Lowers a call of `main`. Neither `inputs` nor the results have its tokens.
pub fn inline(
    program: &Program,
    b: &mut Builder,
    host: &mut dyn Host,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let main = &program.function("main")?.regions[0];
    let is_token = |id: &Id| *program.ty(*id) == Type::Token;
    let wanted = main.arguments.iter().filter(|id| !is_token(id)).count();
    ensure!(
        inputs.len() == wanted,
        "its function takes {wanted} tensors, not {}",
        inputs.len()
    );

    let mut inputs = inputs.iter();
    let mut arguments = Vec::new();
    for id in &main.arguments {
        let input = if is_token(id) {
            None
        } else {
            inputs.next().copied()
        };
        let argument = input.unwrap_or_else(|| token(b)).into();
        arguments.push(
            as_declared(b, argument, program.ty(*id))
                .context("an input is not as its function declares it")?,
        );
    }

    let mut importer = Importer {
        program,
        host,
        values: FxHashMap::default(),
        failures: Failures::default(),
        location: Location::default(),
        is_vectorized: false,
        depth: 0,
        op_count: 0,
    };
    let results = importer.run(b, main, &arguments);
    crate::budget::check()?;
    importer.failures.report()?;
    let results = results?
        .into_iter()
        .zip(&main.results)
        .filter(|(_, id)| !is_token(id));
    results.map(|(array, _)| array.value(b)).collect()
}

/// Ops run in the order in which they are written, so a token need only be something.
pub(super) fn token(b: &mut Builder) -> Value {
    b.scalar(DType::Bool, 0.0)
}

pub struct Importer<'p, 'h> {
    program: &'p Program,
    pub host: &'h mut dyn Host,
    /// Those of the function or the subgraph that is being lowered.
    values: FxHashMap<Id, Array>,
    failures: Failures<'p>,
    /// Of the op that is being lowered.
    location: Location,
    /// Whether a region that is declared on scalars runs on whole tensors.
    is_vectorized: bool,
    depth: usize,
    op_count: usize,
}

impl<'p> Importer<'p, '_> {
    /// The region can read the values around it.
    pub(super) fn run(
        &mut self,
        b: &mut Builder,
        region: &'p Region,
        arguments: &[Array],
    ) -> Result<Vec<Array>> {
        ensure!(
            arguments.len() == region.arguments.len(),
            "its body takes {} values, not {}",
            region.arguments.len(),
            arguments.len()
        );
        if self.depth == MOST_DEPTH {
            unsupported!("calls nest past the limit of {MOST_DEPTH} levels");
        }
        self.values.extend(
            region
                .arguments
                .iter()
                .copied()
                .zip(arguments.iter().copied()),
        );
        self.depth += 1;
        let outcome = self
            .program
            .ops_in(region)
            .try_for_each(|op| self.visit(b, op));
        self.depth -= 1;
        outcome?;
        self.arrays(&region.results)
    }

    /// The region can read only `captured`.
    pub(super) fn run_apart(
        &mut self,
        b: &mut Builder,
        region: &'p Region,
        captured: impl IntoIterator<Item = (Id, Array)>,
        arguments: &[Array],
    ) -> Result<Vec<Array>> {
        let outer = std::mem::replace(&mut self.values, captured.into_iter().collect());
        let results = self.run(b, region, arguments);
        self.values = outer;
        results
    }

    pub(super) fn call(
        &mut self,
        b: &mut Builder,
        function: &str,
        arguments: &[Array],
    ) -> Result<Vec<Array>> {
        self.run_apart(
            b,
            &self.program.function(function)?.regions[0],
            [],
            arguments,
        )
    }

    /// Runs a region on every element of tensors of one shape, and gives the values `wanted` in that shape.
    pub(super) fn run_on_elements(
        &mut self,
        b: &mut Builder,
        region: &'p Region,
        tensors: &[Value],
        wanted: &[Id],
    ) -> Result<Vec<Value>> {
        let like = *tensors.first().context("it has no operands")?;
        let was_vectorized = std::mem::replace(&mut self.is_vectorized, true);
        let outcome = self.run(b, region, &Array::all(tensors.iter().copied()));
        self.is_vectorized = was_vectorized;
        outcome?;
        let shape = b.shape(like)?;
        self.arrays(wanted)?
            .into_iter()
            .map(|result| Array::broadcast(b, result.source, shape).value(b))
            .collect()
    }

    pub(super) fn arrays(&self, ids: &[Id]) -> Result<Vec<Array>> {
        ids.iter()
            .map(|id| self.values.get(id).copied().ok_or_else(|| Inherited.into()))
            .collect()
    }

    /// Only a limit is an error here.
    fn visit(&mut self, b: &mut Builder, op: &'p Op) -> Result<()> {
        self.op_count += 1;
        if self.op_count > MOST_OPS {
            unsupported!("with its calls inlined, the model is past the limit of {MOST_OPS} ops");
        }
        crate::budget::check()?;

        let caller = b.origin.clone();
        b.origin = caller.child(name_of(op), op.name.clone());
        let location = op.location.within(&self.location);
        let outer_location = std::mem::replace(&mut self.location, location);
        match self.lower(b, op) {
            Ok(results) => self.values.extend(op.results.iter().copied().zip(results)),
            Err(error) => self
                .failures
                .note(self.program, op, self.location.clone(), error),
        }
        b.origin = caller;
        self.location = outer_location;
        Ok(())
    }

    fn lower(&mut self, b: &mut Builder, op: &'p Op) -> Result<Vec<Array>> {
        let lower = registry::find(op.title()).ok_or(Inherited)?;
        let call = Call {
            program: self.program,
            op,
            attrs: op.attrs.clone(),
            operands: self.arrays(&op.operands)?,
        };
        let results = self.apply(b, lower, &call)?;
        ensure!(
            results.len() == op.results.len(),
            "it gives {} results, not {}",
            results.len(),
            op.results.len()
        );

        let mut checked = Vec::new();
        for (result, &id) in results.into_iter().zip(&op.results) {
            let declared = self.program.ty(id);
            if matches!(declared, Type::Tensor(DType::I4 | DType::U4, _))
                && !is_among(MOVES, &op.name)
            {
                unsupported!("TFLite cannot compute in 4 bits\nconvert its operands to int8 first");
            }
            checked.push(if self.is_vectorized {
                result
            } else {
                as_declared(b, result, declared)?
            });
        }
        Ok(checked)
    }

    pub(super) fn apply(
        &mut self,
        b: &mut Builder,
        lower: Lower,
        call: &Call<'p>,
    ) -> Result<Vec<Array>> {
        let result = match lower {
            Lower::Direct(code) => b.apply(
                code,
                &call
                    .operands
                    .iter()
                    .map(|operand| operand.source)
                    .collect::<Vec<_>>(),
            )?,
            Lower::Elementwise(lower) => lower(b, call)?,
            _ if self.is_vectorized && !is_among(SHAPELESS, &call.op.name) => {
                return on_scalars(call);
            }
            Lower::One(lower) => {
                let result = lower(b, call)?;
                return Ok(vec![Array::new(b, result)]);
            }
            Lower::Lazy(lower) => return Ok(vec![lower(b, call)?]),
            Lower::Structural(lower) => return lower(self, b, call),
        };
        Ok(vec![Array::elementwise(
            b,
            result,
            &call.operands,
            call.sizes()?.len(),
        )])
    }
}

/// For an op that is not elementwise, in a region that runs on every element.
fn on_scalars(call: &Call) -> Result<Vec<Array>> {
    if !matches!(&*call.op.name, "broadcast_in_dim" | "reshape") || !call.sizes()?.is_empty() {
        unsupported!("the body of a reduction, a scatter or a sort may hold only elementwise ops");
    }
    Ok(call.operands.clone())
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|own| own == name)
}

/// The op's place among the model's modules, without the `jit(f)` that JAX puts in front.
fn name_of(op: &Op) -> Arc<str> {
    let parts = op.location.name.iter().flat_map(|name| name.split('/'));
    let path: Vec<_> = parts.filter(|part| !part.starts_with("jit(")).collect();
    if path.is_empty() {
        op.name.clone()
    } else {
        path.join("/").into()
    }
}

/// Checks a value against its declared type, which may also know more sizes.
fn as_declared(b: &mut Builder, array: Array, declared: &Type) -> Result<Array> {
    if matches!(declared, Type::Token | Type::Foreign) {
        return Ok(array);
    }
    let (dtype, sizes) = declared.as_tensor()?;
    let declared = ir::Type::declared(held_as(dtype), Some(sizes));
    if array.shape.is_some() {
        ensure!(
            b.dtype(array.source) == declared.dtype,
            "{} is not {}",
            b.dtype(array.source),
            printable(declared.dtype.name())
        );
        return Ok(array);
    }
    b.assume_type(array.source, &declared).map(Array::from)
}

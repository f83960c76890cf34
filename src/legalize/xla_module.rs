//! XlaCallModule, the one op that holds a whole JAX program. `stablehlo` lowers it.

use super::node::Node;
use super::registry::{Lowering, structural};
use super::{Context, Item, Scope};
use crate::error::unsupported;
use crate::ir::{Module, Value};
use crate::ops::Builder;
use crate::stablehlo::{self, Host, Program};
use crate::tensor::DType;
use crate::tf::FunctionRef;
use anyhow::{Context as _, Result};
use bytes::Bytes;

/// Those of the calling convention that TensorFlow itself takes.
const VERSIONS: std::ops::RangeInclusive<i64> = 4..=10;

pub(super) fn rows() -> Vec<Lowering> {
    vec![structural("XlaCallModule", call_module).ignoring(&[
        "Sout",
        "disabled_checks",
        "has_token_input_output",
        "use_shardy_partitioner",
    ])]
}

fn call_module(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let version: i64 = n.attr("version")?;
    if !VERSIONS.contains(&version) {
        unsupported!(
            "it has version {version}, and tf2lite knows {} to {}",
            VERSIONS.start(),
            VERSIONS.end()
        );
    }
    let program = Program::read(&n.attr::<Bytes>("module")?)?;

    let mut inputs = Vec::new();
    let platforms: Vec<String> = n.attr_or("platforms", Vec::new())?;
    if platforms.len() > 1 {
        let index = platforms.iter().position(|name| name == "CPU").unwrap_or(0);
        inputs.push(s.b.scalar(program.first_dtype().unwrap_or(DType::I32), index as f64));
    }
    for item in n.all_items() {
        inputs.push(s.tensor(item)?);
    }

    let mut host = TensorFlow {
        cx: s.cx,
        functions: n.attr_or("function_list", Vec::new())?,
    };
    let results = stablehlo::inline(&program, &mut s.b, &mut host, &inputs)?;
    Ok(results.into_iter().map(Item::Tensor).collect())
}

struct TensorFlow<'s, 'p> {
    cx: &'s mut Context<'p>,
    functions: Vec<FunctionRef>,
}

impl Host for TensorFlow<'_, '_> {
    fn module(&mut self) -> &mut Module {
        &mut self.cx.module
    }

    fn call_function(
        &mut self,
        b: &mut Builder,
        number: usize,
        operands: &[Value],
    ) -> Result<Vec<Value>> {
        let reference = self
            .functions
            .get(number)
            .context("the function that it calls is missing")?;
        let function = self.cx.program.library.function(&reference.name)?;
        let origin = b.origin.clone();
        let mut scope = Scope {
            cx: self.cx,
            b: Builder::new(b, origin),
        };
        let arguments: Vec<_> = operands.iter().copied().map(Item::Tensor).collect();
        scope
            .inline(&function, &arguments)?
            .iter()
            .map(|item| scope.tensor(item))
            .collect()
    }
}

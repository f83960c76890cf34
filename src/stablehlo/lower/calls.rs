//! Calls, and the ops that mean nothing at inference.

use crate::error::{error, printable};
use crate::stablehlo::import::token;
use crate::stablehlo::prelude::*;
use crate::stablehlo::program::Type;
use crate::stablehlo::registry;

pub fn rows() -> Vec<Row> {
    vec![
        structural("call", |importer, b, call| {
            importer.call(b, call.attrs.text("callee")?, &call.operands)
        }),
        structural("composite", composite),
        structural("tf.call_tf_function", call_tensorflow),
        structural("shape_assertion", assert_shapes),
        structural(
            "optimization_barrier unrealized_conversion_cast sdy.sharding_constraint Sharding LayoutConstraint annotate_device_placement",
            |_, _, call| Ok(call.operands.clone()),
        ),
        one("create_token after_all", |b, _| Ok(token(b))),
    ]
}

/// A composite stands for a call of its decomposition. Those that name an op of CHLO are that op.
fn composite<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let name = call.attrs.text("name")?;
    match registry::find(name).filter(|_| name.starts_with("chlo.")) {
        Some(lower) => {
            let named = Call {
                attrs: call.attrs.dict("composite_attributes"),
                operands: call.operands.clone(),
                ..*call
            };
            importer.apply(b, lower, &named)
        }
        None => importer.call(b, call.attrs.text("decomposition")?, &call.operands),
    }
}

/// With a token, that comes first among the operands and among the results.
fn call_tensorflow(importer: &mut Importer, b: &mut Builder, call: &Call) -> Result<Vec<Array>> {
    let number = call.attrs.dict("tf.backend_config").int("called_index")?;
    let token_count = call
        .op
        .operands
        .iter()
        .take_while(|&&id| *call.program.ty(id) == Type::Token)
        .count();
    let operands = call.all_inputs(b)?;
    let (tokens, tensors) = operands.split_at(token_count);
    let results = importer.host.call_function(b, number as usize, tensors)?;
    Ok(Array::all([tokens, &results].concat()))
}

/// One that cannot be decided is left out, as TensorFlow's assertions are.
fn assert_shapes(_: &mut Importer, b: &mut Builder, call: &Call) -> Result<Vec<Array>> {
    let (holds, shown) = call.operands.split_first().context("it has no predicate")?;
    if b.uniform_value(holds.source) != Some(0.0) {
        return Ok(Vec::new());
    }
    let mut message = call.attrs.text("error_message")?.to_string();
    for (position, operand) in shown.iter().enumerate() {
        let number = b
            .fact(operand.source)
            .int()
            .map_or("?".into(), |number| number.to_string());
        message = message.replace(&format!("{{{position}}}"), &number);
    }
    Err(error!(
        InvalidOptions,
        "{}\ngive --shape sizes that the model was exported for",
        printable(&message)
    ))
}

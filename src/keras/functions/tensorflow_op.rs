//! The layer in which TensorFlow 2.0 to 2.3 stored a whole node. Its operands are the layer's inputs and its constants.

use crate::keras::arg::FromArg;
use crate::keras::prelude::*;
use serde_json::Value as Json;

pub fn lower(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let node = call.arg("node_def");
    let constants = call.arg("constants");
    let mut inputs = call.arg("x").leaves().into_iter();

    let mut operands = Vec::new();
    for position in 0..node.get("input").items().len() {
        let operand = match constants.get(&position.to_string()) {
            Arg::None => Masked::from_arg(inputs.next().context("it has too few inputs")?)?.value,
            constant => constant.to_value(b, constant.dtype(b)?)?,
        };
        operands.push(operand);
    }
    (call.importer.lower_tensorflow_op)(b, &as_json(node), &operands)
}

fn as_json(arg: &Arg) -> Json {
    match arg {
        Arg::Bool(flag) => (*flag).into(),
        Arg::Int(number) => (*number).into(),
        Arg::Float(number) => (*number).into(),
        Arg::Text(text) => text.as_str().into(),
        Arg::List(items) => items.iter().map(as_json).collect(),
        Arg::Dict(entries) => entries
            .iter()
            .map(|(key, value)| (key.clone(), as_json(value)))
            .collect(),
        _ => Json::Null,
    }
}

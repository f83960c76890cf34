//! Constants, placeholders, calls, and the ops that mean nothing at inference.

use super::prelude::*;
use crate::error::error;
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};
use crate::tf::{FunctionRef, Shape};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Const HostConst", |b, n| Ok(b.constant(n.attr("value")?))),
        structural("Placeholder PlaceholderV2", placeholder).ignoring(&["shape"]),
        structural("Identity RefIdentity", identity),
        structural("IdentityN", |_, n| Ok(n.all_items().to_vec())).taking_failures(),
        one("StopGradient PreventGradient Snapshot DeepCopy GuaranteeConst CheckNumerics CheckNumericsV2", pass_through)
        .ignoring(&["message"]),
        one("PlaceholderWithDefault", pass_through).ignoring(&["shape"]),
        one("XlaSharding", pass_through).ignoring(&["sharding", "unspecified_dims"]),
        one("EnsureShape", ensure_shape),
        structural("NoOp ControlTrigger Assert PrintV2", |_, _| Ok(Vec::new()))
            .ignoring(&["summarize", "output_stream", "end"])
            .taking_failures(),
        structural("Print", first_input)
            .ignoring(&["message", "first_n", "summarize"])
            .taking_failures(),
        structural("PartitionedCall StatefulPartitionedCall", call)
            .ignoring(&["config", "config_proto", "executor_type"])
            .taking_failures(),
    ]
}

fn placeholder(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    ensure!(
        s.cx.feeds_placeholders,
        error!(
            InvalidOptions,
            "the outputs need it, but it is not an input\nadd it to --inputs"
        )
    );

    let shape = n.attr_or("shape", Shape(None))?;
    let ty = shape.with_dtype(n.attr("dtype")?);
    Ok(vec![Item::Tensor(s.b.add_input(ty))])
}

/// A handle passes through. A reference variable is read, since an Identity is how TF1 takes its value.
fn identity(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [item] = n.items()?;
    let reads_variable = matches!(item, Item::Variable(_))
        && n.op() == "Identity"
        && n.attr_or("T", DType::Resource)? != DType::Resource;
    if reads_variable {
        return Ok(vec![Item::Tensor(s.tensor(item)?)]);
    }
    Ok(vec![item.clone()])
}

fn pass_through(_: &mut Builder, n: &Node) -> Result<Value> {
    n.input()
}

/// The other inputs of a Print are only what it prints.
fn first_input(_: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    Ok(n.all_items().iter().take(1).cloned().collect())
}

fn ensure_shape(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let shape: Shape = n.attr("shape")?;
    b.assume_type(x, &shape.with_dtype(b.dtype(x)))
}

/// The function's name is the node's op, or else its attribute `f`.
fn call(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let library = &s.cx.program.library;
    let name = if library.has_function(n.op()) {
        n.op().into()
    } else {
        n.attr::<FunctionRef>("f")?.name
    };
    let function = library.function(&name)?;
    s.call(&function, n.definition, n.all_items())
}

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
        one("StopGradient PreventGradient Snapshot DeepCopy GuaranteeConst CheckNumerics CheckNumericsV2", |_, n| {
            n.input()
        })
        .ignoring(&["message"]),
        one("PlaceholderWithDefault", |_, n| n.input()).ignoring(&["shape"]),
        one("XlaSharding", |_, n| n.input()).ignoring(&["sharding", "unspecified_dims"]),
        one("EnsureShape", ensure_shape),
        structural("NoOp ControlTrigger Assert PrintV2", |_, _| Ok(Vec::new()))
            .ignoring(&["summarize", "output_stream", "end"])
            .taking_failures(),
        structural("Print", |_, n| Ok(n.all_items().iter().take(1).cloned().collect()))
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
    let ty = n
        .attr_or("shape", Shape(None))?
        .with_dtype(n.attr("dtype")?);
    Ok(vec![Item::Tensor(s.b.add_input(ty))])
}

/// A handle passes through. A reference variable is read, since an Identity is how TF1 takes its value.
fn identity(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [item] = n.items()?;
    let reads = matches!(item, Item::Variable(_))
        && n.op() == "Identity"
        && n.attr_or("T", DType::Resource)? != DType::Resource;
    Ok(vec![if reads {
        Item::Tensor(s.tensor(item)?)
    } else {
        item.clone()
    }])
}

fn ensure_shape(b: &mut Builder, n: &Node) -> Result<Value> {
    let (x, shape) = (n.input()?, n.attr::<Shape>("shape")?);
    b.assume_type(x, &shape.with_dtype(b.dtype(x)))
}

fn call(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let library = &s.cx.program.library;
    let name = if library.has_function(n.op()) {
        n.op().into()
    } else {
        n.attr::<FunctionRef>("f")?.name
    };
    s.call(&*library.function(&name)?, n.definition, n.all_items())
}

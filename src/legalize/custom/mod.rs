//! Ops that leave the converter as custom ops: annotated functions, ops with well-known kernels, and foreign ones.

mod composite;
mod contracts;
mod detection;
mod foreign;
mod kernels;
mod rule;

pub(super) use kernels::rows;
pub use rule::{CustomOp, CustomOpRule, OpCall, TensorType};

use crate::flexbuffer::Flex;
use crate::ir::{Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, Type, Value};
use crate::ops::Builder;
use crate::schema::{Code, Numbered};
use crate::tensor::DType;
use crate::tf::proto::AttrEntry;
use crate::tf::proto::attr_value::Value as Attr;
use anyhow::{Result, ensure};

fn emit(
    b: &mut Builder,
    name: &str,
    inputs: &[Value],
    options: Vec<u8>,
    types: Vec<Type>,
) -> Result<Vec<Value>> {
    let attrs = Attrs::default()
        .with(CUSTOM_CODE, name.into())
        .with(CUSTOM_OPTIONS, options.into());
    b.emit_declared(Code::Custom, inputs, attrs, types)
}

/// The dims of an operand that a kernel takes only as float32 of rank `N`.
fn float_dims<const N: usize>(
    b: &Builder,
    value: Value,
    what: &str,
) -> Result<[crate::ir::Dim; N]> {
    let merged = b
        .ty(value)
        .merge(&Type::of_rank(DType::F32, Some(N)))
        .and_then(|ty| ty.dims?.try_into().ok());
    ensure!(
        merged.is_some(),
        "{what} must be float32 with {N} axes, but is {}",
        b.ty(value)
    );
    Ok(merged.expect("just checked"))
}

/// Attributes as a flexbuffer map, and the names of those that have no form in one.
fn attrs_as_map(attrs: &[AttrEntry]) -> (Flex, Vec<&str>) {
    let (mut entries, mut left_out) = (Vec::new(), Vec::new());
    for entry in attrs.iter().filter(|entry| !entry.key.starts_with('_')) {
        match attr_as_flex(entry) {
            Some(value) => entries.push((&entry.key, value)),
            None => left_out.push(entry.key.as_str()),
        }
    }
    (Flex::map(entries), left_out)
}

fn attr_as_flex(entry: &AttrEntry) -> Option<Flex> {
    Some(match entry.raw()? {
        Attr::S(text) => Flex::String(text.to_vec()),
        Attr::I(value) => Flex::Int(*value),
        Attr::F(value) => Flex::Float((*value).into()),
        Attr::B(flag) => Flex::Bool(*flag),
        Attr::Type(_) => Flex::Int(entry.parse::<DType>().ok()?.number()),
        Attr::List(list) if !list.f.is_empty() => {
            Flex::Floats(list.f.iter().map(|&value| value.into()).collect())
        }
        Attr::List(list) if !list.s.is_empty() => Flex::Vector(
            list.s
                .iter()
                .map(|text| Flex::String(text.to_vec()))
                .collect(),
        ),
        Attr::List(list) if !list.b.is_empty() => {
            Flex::Vector(list.b.iter().map(|&flag| Flex::Bool(flag)).collect())
        }
        Attr::List(list) if !list.r#type.is_empty() => Flex::Ints(
            entry
                .parse::<Vec<DType>>()
                .ok()?
                .into_iter()
                .map(Numbered::number)
                .collect(),
        ),
        Attr::List(_) => Flex::Ints(entry.parse().ok()?),
        _ => return None,
    })
}

//! Lowers one node that stands outside any graph, given in the JSON form of its protocol buffer.

use super::node::Node;
use super::registry::{self, Lower};
use crate::compose::prelude::*;
use crate::tf;
use crate::tf::proto::attr_value::Value as Attr;
use crate::tf::proto::{AttrEntry, AttrList, DataType};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

pub fn lower_lone_node(b: &mut Builder, json: &Json, operands: &[Value]) -> Result<Vec<Value>> {
    let op = json["op"].as_str().context("its node has no op")?;
    let mut definition = tf::Node {
        op: op.into(),
        ..tf::Node::default()
    };
    for (name, value) in json["attr"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !name.starts_with('_'))
    {
        let value = attr_of(value)
            .with_context(|| format!("tf2lite cannot read the attribute '{name}' of its {op}"))?;
        definition.attrs.push(AttrEntry::new(name, value));
    }

    let node = Node::new(&definition, &[], operands.into());
    let Some(lowering) = registry::find(op) else {
        unsupported!("tf2lite cannot convert the op {op}");
    };
    let results = match lowering.lower {
        Lower::Direct(code) => vec![b.apply(code, operands)?],
        Lower::One(lower) => vec![lower(b, &node)?],
        Lower::Several(lower) => lower(b, &node)?,
        Lower::Structural(_) if op == "Identity" => operands.into(),
        Lower::Structural(_) => unsupported!("tf2lite cannot convert the op {op} outside a graph"),
    };
    if let Some(name) = node.unread_attr(lowering.ignored_attrs) {
        unsupported!("tf2lite does not implement the attribute '{name}' of its {op}");
    }
    Ok(results)
}

fn attr_of(json: &Json) -> Option<Attr> {
    // 64-bit integers are strings.
    let integer = |value: &Json| value.as_i64().or_else(|| value.as_str()?.parse().ok());
    let (kind, value) = json.as_object()?.iter().next()?;
    Some(match kind.as_str() {
        "i" => Attr::I(integer(value)?),
        "f" => Attr::F(value.as_f64()? as f32),
        "b" => Attr::B(value.as_bool()?),
        "s" => Attr::S(BASE64_STANDARD.decode(value.as_str()?).ok()?.into()),
        "type" => Attr::Type(DataType::from_str_name(value.as_str()?)? as i32),
        "list" if value.as_object()?.keys().all(|key| key == "i") => {
            let i = value["i"]
                .as_array()
                .into_iter()
                .flatten()
                .map(integer)
                .collect::<Option<_>>()?;
            Attr::List(Box::new(AttrList {
                i,
                ..AttrList::default()
            }))
        }
        _ => return None,
    })
}

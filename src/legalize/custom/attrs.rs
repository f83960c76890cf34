//! TensorFlow's attributes as a flexbuffer map, which is how most custom kernels take their options.

use crate::flexbuffer::Flex;
use crate::schema::Numbered;
use crate::tensor::DType;
use crate::tf::proto::AttrEntry;
use crate::tf::proto::attr_value::Value as Attr;

/// What becomes of a node's or an annotation's attributes.
pub struct FlexAttrs<'a> {
    /// The attributes by name.
    pub map: Flex,
    /// The names of those that have no form in a flexbuffer, such as tensors.
    pub left_out: Vec<&'a str>,
}

/// Converts all attributes but TensorFlow's internal ones.
pub fn to_flex(attrs: &[AttrEntry]) -> FlexAttrs<'_> {
    let mut entries = Vec::new();
    let mut left_out = Vec::new();
    for entry in attrs.iter().filter(|entry| !is_internal(entry)) {
        match value_to_flex(entry) {
            Some(value) => entries.push((&entry.key, value)),
            None => left_out.push(entry.key.as_str()),
        }
    }
    FlexAttrs {
        map: Flex::map(entries),
        left_out,
    }
}

/// Whether the attribute is a note of TensorFlow's own, such as `_output_shapes`, and no part of the op.
pub fn is_internal(entry: &AttrEntry) -> bool {
    entry.key.starts_with('_')
}

fn value_to_flex(entry: &AttrEntry) -> Option<Flex> {
    let value = match entry.raw()? {
        Attr::S(text) => Flex::String(text.to_vec()),
        Attr::I(value) => Flex::Int(*value),
        Attr::F(value) => Flex::Float((*value).into()),
        Attr::B(flag) => Flex::Bool(*flag),
        Attr::Type(_) => Flex::Int(entry.parse::<DType>().ok()?.number()),
        Attr::List(list) if !list.f.is_empty() => {
            Flex::Floats(list.f.iter().map(|&value| value.into()).collect())
        }
        Attr::List(list) if !list.s.is_empty() => {
            let texts = list.s.iter().map(|text| Flex::String(text.to_vec()));
            Flex::Vector(texts.collect())
        }
        Attr::List(list) if !list.b.is_empty() => {
            Flex::Vector(list.b.iter().map(|&flag| Flex::Bool(flag)).collect())
        }
        Attr::List(list) if !list.r#type.is_empty() => {
            let dtypes: Vec<DType> = entry.parse().ok()?;
            Flex::Ints(dtypes.into_iter().map(Numbered::number).collect())
        }
        Attr::List(_) => Flex::Ints(entry.parse().ok()?),
        _ => return None,
    };
    Some(value)
}

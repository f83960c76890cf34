//! Reads any op's options, by their descriptor.

use super::lies_outside;
use crate::ir::{Attr, Attrs, CUSTOM_OPTIONS};
use crate::schema::slot::operator as slot;
use crate::schema::{Code, Field, Scalar};
use crate::tflite::table::{File, Table};
use crate::tflite::{options_slot, union_kind};
use anyhow::Result;
use bytes::Bytes;

/// Adds the options to `attrs`. Those that have their default are left out, so that equal ops have equal options whoever
/// wrote them.
pub fn read(file: &File, operator: Table, code: Code, mut attrs: Attrs) -> Result<Attrs> {
    if code == Code::Custom {
        return Ok(attrs.with(CUSTOM_OPTIONS, custom_options(file, operator)?));
    }
    let Some(descriptor) = code.options() else {
        return Ok(attrs);
    };
    let slot = options_slot(descriptor);
    let has_table = operator.scalar(union_kind(slot), 0u8)? == descriptor.id;
    let table = if has_table {
        operator.table(slot)?
    } else {
        None
    };

    for field in descriptor.fields {
        let attr = match table {
            Some(table) => unless_default(table, field)?,
            // Without its table a kernel sees zeros, not the schema's defaults.
            None => (field.default != 0).then_some(Attr::Int(0)),
        };
        match attr {
            Some(attr) => attrs.insert(field.name, attr),
            // Calls are found by their options, so a call of subgraph 0 needs one too.
            None if field.name.ends_with("subgraph_index") => {
                attrs.insert(field.name, Attr::Int(0))
            }
            None => {}
        }
    }
    Ok(attrs)
}

fn custom_options(file: &File, operator: Table) -> Result<Bytes> {
    let offset = operator.scalar(slot::LARGE_CUSTOM_OPTIONS_OFFSET, 0u64)?;
    let size = operator.scalar(slot::LARGE_CUSTOM_OPTIONS_SIZE, 0u64)?;
    if lies_outside(offset) {
        file.slice(offset as usize, size as usize)
    } else {
        operator.bytes(slot::CUSTOM_OPTIONS)
    }
}

fn unless_default(table: Table, field: &Field) -> Result<Option<Attr>> {
    if !table.has(field.slot)? {
        return Ok(None);
    }
    let attr = if field.is_vector {
        vector(table, field)?
    } else {
        scalar(table, field)?
    };
    let defaults = [
        Attr::Int(field.default),
        Attr::Float(0.0),
        Attr::Ints(Vec::new()),
    ];
    Ok((!defaults.contains(&attr)).then_some(attr))
}

fn scalar(table: Table, field: &Field) -> Result<Attr> {
    Ok(match field.scalar {
        Scalar::String => Attr::Bytes(table.bytes(field.slot)?),
        Scalar::Float => Attr::Float(table.scalar(field.slot, 0.0)?),
        Scalar::Long => Attr::Int(table.scalar(field.slot, 0)?),
        Scalar::Int | Scalar::Uint => Attr::Int(table.scalar(field.slot, 0i32)?.into()),
        _ => Attr::Int(table.scalar(field.slot, 0i8)?.into()),
    })
}

fn vector(table: Table, field: &Field) -> Result<Attr> {
    Ok(match field.scalar {
        Scalar::String | Scalar::Ubyte => Attr::Bytes(table.bytes(field.slot)?),
        Scalar::Float => Attr::Floats(table.vector(field.slot)?),
        Scalar::Long => Attr::Ints(table.vector(field.slot)?),
        Scalar::Int | Scalar::Uint => Attr::Ints(table.ints(field.slot)?),
        _ => Attr::Ints(
            table
                .vector::<i8>(field.slot)?
                .into_iter()
                .map(i64::from)
                .collect(),
        ),
    })
}

/// Whether the file says something of an op that `attrs` leave out, or hold with no known meaning.
pub fn has_unknown(operator: Table, code: Code, attrs: &Attrs) -> Result<bool> {
    let has_unknown_value = |field: &Field| match attrs.by_name(field.name) {
        Some(Attr::Int(number)) if !field.value_names.is_empty() => {
            field.value_names.get(*number as usize).is_none()
        }
        _ => false,
    };
    Ok(operator.has_any_after(slot::DEBUG_METADATA_INDEX)?
        || has_unknown_field(operator, slot::BUILTIN_OPTIONS)?
        || has_unknown_field(operator, slot::BUILTIN_OPTIONS_2)?
        || code.fields().iter().any(has_unknown_value))
}

fn has_unknown_field(operator: Table, slot: u16) -> Result<bool> {
    let Some(table) = operator.table(slot)? else {
        return Ok(false);
    };
    let id = operator.scalar(union_kind(slot), 0u8)?;
    // A table that the schema leaves out had no fields when it was written.
    let descriptor = Code::all()
        .filter_map(Code::options)
        .find(|known| known.id == id && options_slot(known) == slot);
    let last_known = descriptor.and_then(|descriptor| descriptor.fields.last());
    table.has_any_after(last_known.map_or(Table::BEFORE_FIRST_SLOT, |field| field.slot))
}

//! Writes any options table from its descriptor.

use crate::ir::{Attr, Attrs};
use crate::schema::{Field, Scalar, Table};
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};

type Offset = WIPOffset<UnionWIPOffset>;

pub fn write(out: &mut FlatBufferBuilder, table: &Table, attrs: &Attrs) -> Offset {
    // Vectors must be complete before the table that holds them is begun.
    let mut given = Vec::new();
    for field in table.fields {
        if let Some(attr) = attrs.by_name(field.name) {
            given.push((field, attr, write_vector(out, field, attr)));
        }
    }

    let start = out.start_table();
    for (field, attr, vector) in given {
        match vector {
            Some(vector) => out.push_slot_always(field.slot, vector),
            None => push_scalar(out, field, attr),
        }
    }
    out.end_table(start).as_union_value()
}

/// A value that equals its default is left out. No float option has another default than zero.
fn push_scalar(out: &mut FlatBufferBuilder, field: &Field, attr: &Attr) {
    match (attr, field.scalar) {
        (&Attr::Float(value), _) => out.push_slot(field.slot, value, 0.0),
        (&Attr::Int(value), Scalar::Long) => out.push_slot(field.slot, value, field.default),
        (&Attr::Int(value), Scalar::Int | Scalar::Uint) => {
            out.push_slot(field.slot, value as i32, field.default as i32)
        }
        // A flag or an enum, which takes one byte.
        (&Attr::Int(value), _) => out.push_slot(field.slot, value as i8, field.default as i8),
        // These are vectors, which the caller has written.
        (Attr::Bytes(_) | Attr::Ints(_) | Attr::Floats(_), _) => {}
    }
}

/// `None` for a scalar.
fn write_vector(out: &mut FlatBufferBuilder, field: &Field, attr: &Attr) -> Option<Offset> {
    Some(match (attr, field.scalar) {
        (Attr::Int(_) | Attr::Float(_), _) => return None,
        (Attr::Bytes(bytes), _) => out.create_byte_string(bytes).as_union_value(),
        (Attr::Floats(values), _) => out.create_vector(values).as_union_value(),
        (Attr::Ints(values), Scalar::Long) => out.create_vector(values).as_union_value(),
        (Attr::Ints(values), Scalar::Int | Scalar::Uint) => out
            .create_vector_from_iter(values.iter().map(|&x| x as i32))
            .as_union_value(),
        // Flags or enums.
        (Attr::Ints(values), _) => out
            .create_vector_from_iter(values.iter().map(|&x| x as u8))
            .as_union_value(),
    })
}

//! Variables and hash tables in the runtime.

use super::row::{Purity, Row};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::VarHandle, 0..=0, |_| {
            Ok(Type::scalar(DType::Resource))
        }),
        Row::declared(Code::ReadVariable, 1..=1)
            .purity(Purity::Reads)
            .limit(|s| {
                (s.outputs[0].dtype.size() == 0)
                    .then_some(super::Limit::Other("reads only dtypes of a fixed size"))
            }),
        Row::declared(Code::AssignVariable, 2..=2).purity(Purity::Writes),
        Row::new(Code::Hashtable, 0..=0, |_| {
            Ok(Type::new(DType::Resource, [Dim::ONE]))
        }),
        Row::declared(Code::HashtableImport, 3..=3).purity(Purity::Writes),
        Row::new(Code::HashtableFind, 3..=3, |s| {
            Ok(s.ty(1).with_dtype(s.dtype(2)))
        })
        .purity(Purity::Reads),
        Row::declared(Code::HashtableSize, 1..=1).purity(Purity::Reads),
    ]
}

//! Variables and hash tables in the runtime.

use super::Site;
use super::row::{Limit, Purity, Row};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

// The operands of HASHTABLE_FIND, after the table.
const KEYS: usize = 1;
const DEFAULT_VALUE: usize = 2;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::VarHandle, 0..=0, |_| {
            Ok(Type::scalar(DType::Resource))
        }),
        Row::declared(Code::ReadVariable, 1..=1)
            .purity(Purity::Reads)
            .limit(read_limit),
        Row::declared(Code::AssignVariable, 2..=2).purity(Purity::Writes),
        Row::new(Code::Hashtable, 0..=0, |_| {
            Ok(Type::new(DType::Resource, [Dim::ONE]))
        }),
        Row::declared(Code::HashtableImport, 3..=3).purity(Purity::Writes),
        Row::new(Code::HashtableFind, 3..=3, infer_find).purity(Purity::Reads),
        Row::declared(Code::HashtableSize, 1..=1).purity(Purity::Reads),
    ]
}

fn read_limit(s: &Site) -> Option<Limit> {
    let size_varies = s.outputs[0].dtype.size() == 0;
    size_varies.then_some(Limit::Other("reads only dtypes of a fixed size"))
}

fn infer_find(s: &Site) -> Result<Type> {
    Ok(s.ty(KEYS).with_dtype(s.dtype(DEFAULT_VALUE)))
}

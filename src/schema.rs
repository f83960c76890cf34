//! The vocabulary of TFLite: op codes, option fields and enums, generated from `schema/`.

use crate::tensor::DType;
use std::fmt;
use std::marker::PhantomData;

pub use generated::*;

pub struct CodeInfo {
    code: Code,
    name: &'static str,
    options: Option<&'static Table>,
    /// The first runtime of each version of the op, separated by spaces. A word without a dot names none.
    since: &'static str,
}

/// Describes one options table, so that one writer, reader and printer serve all of them.
pub struct Table {
    /// Whether it is stored in `builtin_options_2`.
    pub second_union: bool,
    pub id: u8,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub slot: u16,
    pub scalar: Scalar,
    pub is_vector: bool,
    pub default: i64,
    /// Indexed by value; empty unless the field is an enum.
    pub value_names: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scalar {
    Bool,
    Byte,
    Ubyte,
    Int,
    Uint,
    Long,
    Float,
    String,
}

/// Names an option and carries its Rust type and its default.
#[derive(Clone, Copy)]
pub struct Key<T> {
    pub name: &'static str,
    pub default: i64,
    value: PhantomData<T>,
}

impl<T> Key<T> {
    pub const fn new(name: &'static str, default: i64) -> Self {
        Key {
            name,
            default,
            value: PhantomData,
        }
    }
}

/// An enum that a file stores as a number.
pub trait Numbered: Copy {
    fn number(self) -> i64;
    fn from_number(number: i64) -> Option<Self>;
}

macro_rules! schema_enum {
    ($name:ident { $($variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),* }

        impl Numbered for $name {
            fn number(self) -> i64 {
                self as i64
            }

            fn from_number(number: i64) -> Option<Self> {
                [$(Self::$variant),*].get(usize::try_from(number).ok()?).copied()
            }
        }
    };
}

#[allow(
    unused,
    clippy::enum_variant_names,
    reason = "the whole schema is generated, whichever parts are in use"
)]
mod generated {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/schema.rs"));
}

pub type Activation = ActivationFunctionType;

impl Code {
    pub fn all() -> impl Iterator<Item = Code> {
        CODES.iter().map(|info| info.code)
    }

    pub fn name(self) -> &'static str {
        CODES[self as usize].name
    }

    pub fn options(self) -> Option<&'static Table> {
        CODES[self as usize].options
    }

    pub fn fields(self) -> &'static [Field] {
        self.options().map_or(&[], |table| table.fields)
    }

    /// Internal ops have no number in a file.
    pub fn is_internal(self) -> bool {
        self as usize >= BUILTIN_COUNT
    }

    /// The first runtime that has `version` of this op, as major, minor and patch.
    pub fn since(self, version: u32) -> Option<[u32; 3]> {
        let listed = CODES[self as usize].since.split(' ').take(version as usize);
        let release = listed.filter(|word| word.contains('.')).last()?;

        let mut numbers = [0; 3];
        for (number, part) in numbers.iter_mut().zip(release.split('.')) {
            *number = part.parse().unwrap_or(0);
        }
        Some(numbers)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

const TENSOR_TYPES: [(DType, TensorType); 20] = [
    (DType::U4, TensorType::Uint4),
    (DType::I4, TensorType::Int4),
    (DType::F32, TensorType::Float32),
    (DType::F16, TensorType::Float16),
    (DType::BF16, TensorType::Bfloat16),
    (DType::F64, TensorType::Float64),
    (DType::I8, TensorType::Int8),
    (DType::I16, TensorType::Int16),
    (DType::I32, TensorType::Int32),
    (DType::I64, TensorType::Int64),
    (DType::U8, TensorType::Uint8),
    (DType::U16, TensorType::Uint16),
    (DType::U32, TensorType::Uint32),
    (DType::U64, TensorType::Uint64),
    (DType::Bool, TensorType::Bool),
    (DType::String, TensorType::String),
    (DType::C64, TensorType::Complex64),
    (DType::C128, TensorType::Complex128),
    (DType::Resource, TensorType::Resource),
    (DType::Variant, TensorType::Variant),
];

impl Numbered for DType {
    fn number(self) -> i64 {
        let row = TENSOR_TYPES.iter().find(|(dtype, _)| *dtype == self);
        let (_, stored) = row.expect("every dtype is listed");
        stored.number()
    }

    fn from_number(number: i64) -> Option<Self> {
        let (dtype, _) = TENSOR_TYPES
            .iter()
            .find(|(_, stored)| stored.number() == number)?;
        Some(*dtype)
    }
}

//! Element types.

use std::fmt;

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal $about:literal,)*) => {
        /// The element type of a tensor.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $about] $variant,)*
        }

        impl DType {
            pub(crate) const ALL: &[DType] = &[$(DType::$variant),*];

            /// The name that NumPy and TensorFlow use, such as `float32`.
            pub fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)* }
            }

            /// Bytes per element in memory, where int4 is not packed; zero for the types without a fixed size.
            pub(crate) fn size(self) -> usize {
                match self { $(DType::$variant => $size,)* }
            }
        }
    };
}

dtypes! {
    F32 "float32" 4 "IEEE single precision.",
    F16 "float16" 2 "IEEE half precision.",
    BF16 "bfloat16" 2 "The upper half of a single-precision float.",
    F64 "float64" 8 "IEEE double precision.",
    I4 "int4" 1 "Signed 4-bit integer, for weights.",
    I8 "int8" 1 "Signed 8-bit integer.",
    I16 "int16" 2 "Signed 16-bit integer.",
    I32 "int32" 4 "Signed 32-bit integer.",
    I64 "int64" 8 "Signed 64-bit integer.",
    U4 "uint4" 1 "Unsigned 4-bit integer, for weights.",
    U8 "uint8" 1 "Unsigned 8-bit integer.",
    U16 "uint16" 2 "Unsigned 16-bit integer.",
    U32 "uint32" 4 "Unsigned 32-bit integer.",
    U64 "uint64" 8 "Unsigned 64-bit integer.",
    Bool "bool" 1 "One byte, zero or one.",
    String "string" 0 "A sequence of bytes.",
    C64 "complex64" 8 "Two single-precision floats.",
    C128 "complex128" 16 "Two double-precision floats.",
    Resource "resource" 0 "A handle to a variable or a table.",
    Variant "variant" 0 "An opaque value that passes between Flex ops.",
}

impl DType {
    /// The reverse of [`DType::name`].
    pub fn from_name(name: &str) -> Option<DType> {
        DType::ALL
            .iter()
            .copied()
            .find(|dtype| dtype.name() == name)
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, DType::F32 | DType::F16 | DType::BF16 | DType::F64)
    }

    pub(crate) fn is_complex(self) -> bool {
        matches!(self, DType::C64 | DType::C128)
    }

    pub(crate) fn is_signed_integer(self) -> bool {
        matches!(
            self,
            DType::I4 | DType::I8 | DType::I16 | DType::I32 | DType::I64
        )
    }

    pub(crate) fn is_unsigned(self) -> bool {
        matches!(
            self,
            DType::U4 | DType::U8 | DType::U16 | DType::U32 | DType::U64
        )
    }

    /// A file packs two elements into each byte.
    pub(crate) fn is_packed(self) -> bool {
        matches!(self, DType::I4 | DType::U4)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.is_signed_integer() || self.is_unsigned()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// In JSON, a dtype is its name.
impl serde::Serialize for DType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

//! An op's options, stored by the field names of the schema and accessed through typed keys.

use crate::schema::{Key, Numbered};
use bytes::Bytes;
use std::hash::{Hash, Hasher};

/// The name of a custom op.
pub const CUSTOM_CODE: Key<String> = Key::new("custom_code", 0);
/// The bytes that a custom op's kernel reads.
pub const CUSTOM_OPTIONS: Key<Bytes> = Key::new("custom_options", 0);

/// The graph that computes a composite.
pub const DECOMPOSITION_SUBGRAPH_INDEX: Key<i64> = Key::new("decomposition_subgraph_index", 0);

/// Marks an op from a file that no row describes fully. It is written back as it is, and no pass may rely on its form.
pub const OPAQUE: Key<bool> = Key::new("opaque", 0);
/// The op version that a file gives an opaque or a quantized op. That of any other op follows from its types.
pub const STATED_VERSION: Key<i64> = Key::new("stated_version", 0);
/// Marks an op that is there for its effect on the runtime, not for its result. It is never folded or erased.
pub const KEPT: Key<bool> = Key::new("kept", 0);
/// How many of the op's last results are only scratch tensors that carry quantization parameters.
pub const INTERMEDIATES: Key<i64> = Key::new("intermediates", 0);

/// Booleans and enums are stored as integers.
#[derive(Clone, Debug, PartialEq)]
pub enum Attr {
    Int(i64),
    Float(f32),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Bytes(Bytes),
}

pub trait AttrType: Sized {
    fn into_attr(self) -> Attr;
    /// `attr` is `Attr::Int(default)` for an option that is not set.
    fn from_attr(attr: &Attr) -> Option<Self>;
}

/// Each row has a Rust type, the variant that stores it, and the conversions to and from that variant.
macro_rules! attr_types {
    ($($rust:ty: $variant:ident, $wrap:expr, $unwrap:expr;)*) => {$(
        impl AttrType for $rust {
            fn into_attr(self) -> Attr {
                Attr::$variant($wrap(self))
            }

            fn from_attr(attr: &Attr) -> Option<Self> {
                match attr {
                    Attr::$variant(value) => Some($unwrap(value)),
                    _ => Some(Self::default()),
                }
            }
        }
    )*};
}

attr_types! {
    i64: Int, Into::into, Clone::clone;
    bool: Int, Into::into, |value: &i64| *value != 0;
    f32: Float, Into::into, Clone::clone;
    Vec<i64>: Ints, Into::into, Clone::clone;
    Vec<f32>: Floats, Into::into, Clone::clone;
    Bytes: Bytes, Into::into, Clone::clone;
    String: Bytes, Into::into, |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
}

impl<T: Numbered> AttrType for T {
    fn into_attr(self) -> Attr {
        Attr::Int(self.number())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        match attr {
            Attr::Int(number) => T::from_number(*number),
            _ => None,
        }
    }
}

/// Sorted by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attrs(Vec<(&'static str, Attr)>);

impl Attrs {
    /// The option's value, or its default in the schema.
    pub fn get<T: AttrType>(&self, key: Key<T>) -> T {
        if let Some(value) = self.by_name(key.name).and_then(T::from_attr) {
            return value;
        }
        T::from_attr(&Attr::Int(key.default)).expect("the schema's defaults are valid")
    }

    pub fn with<T: AttrType>(mut self, key: Key<T>, value: T) -> Attrs {
        self.insert(key.name, value.into_attr());
        self
    }

    pub fn without<T>(mut self, key: Key<T>) -> Attrs {
        self.0.retain(|(name, _)| *name != key.name);
        self
    }

    pub fn by_name(&self, name: &str) -> Option<&Attr> {
        let (_, attr) = self.0.iter().find(|(own, _)| *own == name)?;
        Some(attr)
    }

    pub fn insert(&mut self, name: &'static str, attr: Attr) {
        match self.0.binary_search_by_key(&name, |(own, _)| own) {
            Ok(index) => self.0[index].1 = attr,
            Err(index) => self.0.insert(index, (name, attr)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Attr)> {
        self.0.iter().map(|(name, attr)| (*name, attr))
    }
}

// An option that is NaN equals nothing, which only keeps its op from being merged with another.
impl Eq for Attrs {}

impl Hash for Attrs {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for (_, attr) in &self.0 {
            match attr {
                Attr::Int(value) => value.hash(state),
                Attr::Ints(values) => values.hash(state),
                Attr::Bytes(bytes) => bytes.hash(state),
                Attr::Float(_) | Attr::Floats(_) => {}
            }
        }
    }
}

/// `attrs![AXIS = 1, KEEP_DIMS = true]`, with the keys of [`crate::schema::keys`].
macro_rules! attrs {
    ($($key:ident = $value:expr),* $(,)?) => {
        $crate::ir::Attrs::default()$(.with($crate::schema::keys::$key, $value))*
    };
}
pub(crate) use attrs;

//! The graph that every stage reads and changes. It knows nothing of TensorFlow, of files or of what an op means.

mod attrs;
mod dim;
mod dims;
mod graph;
mod kinds;
mod module;
mod origin;
mod types;

pub(crate) use attrs::attrs;
pub use attrs::{
    Attr, AttrType, Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, DECOMPOSITION_SUBGRAPH_INDEX,
    INTERMEDIATES, KEPT, OPAQUE, STATED_VERSION,
};
pub use dim::Dim;
pub use dims::Dims;
pub use graph::{DETECTION, ETHOS_U, Graph, Op, OpId, RESCALED, Value};
pub use module::{Entry, Module};
pub use origin::Origin;
pub use types::{Fact, MAX_TRACKED_ELEMENTS, Type, dims_of};

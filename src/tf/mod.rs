//! Reads TensorFlow's files into functions whose edges are resolved and whose variables are bound to their data.

mod attr;
mod checkpoint;
mod effects;
mod equivalence;
mod function;
mod index;
mod library;
mod locate;
mod meta_graph;
mod names;
mod op_defs;
mod outline;
mod pieces;
mod program;
mod raise;
mod resolver;
mod restore;
mod shapes;
mod signature;
mod sorted_table;
mod tensor;
mod text;

pub use attr::{FromAttr, FunctionRef, Shape, find as find_attr, require as require_attr};
pub use checkpoint::Checksums;
pub use function::{Function, Node, Port, split_tensor_name};
pub use locate::Located;
pub use outline::{Outline, outline};
pub use program::{Program, Selection};
pub use signature::{Feed, Signature};

pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}

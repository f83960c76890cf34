//! The `.tflite` file format.

mod archive;
mod image;
mod opcodes;
mod read;
mod sparse;
pub mod table;
mod write;

pub use image::Image;
pub use opcodes::{Opcode, op_versions};
pub use read::{Contents, is_own_file, is_tflite, read};
pub use sparse::mark_sparse;
pub use write::write;
#[cfg(test)]
pub use write::write_with_limit;

/// How `QuantizationDetails` says that scales belong to blocks.
const BLOCKWISE: u8 = 2;

/// What a file says of its writer.
const DESCRIPTION: &str = "tf2lite";

/// The slot that says which kind of table the union in `slot` holds.
const fn union_kind(slot: u16) -> u16 {
    slot - 2
}

/// The slot of an operator that holds this kind of options.
fn options_slot(descriptor: &crate::schema::Table) -> u16 {
    use crate::schema::slot::operator::{BUILTIN_OPTIONS, BUILTIN_OPTIONS_2};
    if descriptor.second_union {
        BUILTIN_OPTIONS_2
    } else {
        BUILTIN_OPTIONS
    }
}

/// The metadata that holds TFLite Micro's offline plan: three words of which the last counts the tensors of all subgraphs,
/// and then a word for each with its offset in the arena, or -1.
const ARENA_PLAN: &str = "OfflineMemoryAllocation";
const ARENA_PLAN_HEADER: usize = 3;

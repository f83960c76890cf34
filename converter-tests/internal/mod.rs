//! Tests that need the private IR. They are compiled into the library's own test binary.

mod dims;
mod files;
mod formats;
mod mutation;
mod random;
mod rewrites;
mod tensors;

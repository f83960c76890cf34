//! The IR as text, for dumps and for file tests. `docs/architecture.md` describes the form.

#[cfg(test)]
mod parse;
mod print;
#[cfg(test)]
mod scanner;

#[cfg(test)]
pub use parse::parse;
pub use print::{option_value, print};

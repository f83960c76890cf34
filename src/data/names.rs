//! Finds the array that is meant for an input or an output, by its name.

use crate::error::{listed, printable, suggestion};
use crate::ir::Entry;
use anyhow::{Result, bail};

/// The array called `name`, with or without the prefix that tells inputs from outputs.
pub fn find<'a, T>(arrays: &'a [(String, T)], prefix: &str, name: &str) -> Option<&'a T> {
    let called = |wanted: &str| {
        let (_, array) = arrays.iter().find(|(own, _)| own == wanted)?;
        Some(array)
    };
    called(&format!("{prefix}:{name}"))
        .or_else(|| called(name))
        .or_else(|| called(name.trim_end_matches(":0")))
}

/// By the input's name, or else by its position.
pub fn input_array<'a, T>(
    arrays: &'a [(String, T)],
    entry: &Entry,
    position: usize,
) -> Result<&'a T> {
    let name = &entry.inputs[position];
    let mut candidates = vec![name.clone(), format!("arr_{position}")];
    if entry.inputs.len() == 1 {
        // The array of an .npy file has no name.
        candidates.push(String::new());
    }
    if let Some(array) = candidates
        .iter()
        .find_map(|name| find_input(arrays, entry, name))
    {
        return Ok(array);
    }

    let names = || arrays.iter().map(|(own, _)| own.as_str());
    bail!(
        "it has no array for input '{}', but has {}{}",
        printable(name),
        listed(names()),
        suggestion(name, names())
    )
}

/// A name may start with a signature's key and a slash, to serve only that signature.
fn find_input<'a, T>(arrays: &'a [(String, T)], entry: &Entry, name: &str) -> Option<&'a T> {
    let for_signature = entry
        .key
        .as_ref()
        .and_then(|key| find(arrays, "in", &format!("{key}/{name}")));
    for_signature.or_else(|| find(arrays, "in", name))
}

//! Finds the array that is meant for an input or an output, by its name.

use crate::error::{listed, printable, suggestion};
use crate::ir::Entry;
use anyhow::{Result, bail};

const INPUT_PREFIX: &str = "in:";
const RESULT_PREFIX: &str = "out:";

/// The names under which an array serves the port `name`, the most particular first. A name may start with a signature's
/// key and a slash, to serve only that signature, and may have the `prefix` that tells inputs from outputs.
fn spellings(entry: &Entry, prefix: &str, name: &str) -> Vec<String> {
    let names = [name, name.trim_end_matches(":0")];
    let mut spellings = Vec::new();
    if let Some(key) = &entry.key {
        for name in names {
            spellings.push(format!("{prefix}{key}/{name}"));
            spellings.push(format!("{key}/{prefix}{name}"));
            spellings.push(format!("{key}/{name}"));
        }
    }
    for name in names {
        spellings.push(format!("{prefix}{name}"));
        spellings.push(name.into());
    }
    spellings
}

pub fn most_particular_name(entry: &Entry, input: &str) -> String {
    spellings(entry, INPUT_PREFIX, input).swap_remove(0)
}

/// The positions of the arrays that have one of these names, in the names' order.
fn called<T>(arrays: &[(String, T)], names: Vec<String>) -> impl Iterator<Item = usize> {
    let position = |name: String| arrays.iter().position(|(own, _)| *own == name);
    names.into_iter().filter_map(position)
}

/// The positions of the arrays with results for the output `name`, the most particular first. An array with an input's
/// bare name is that input, even if an output has the name too.
pub fn result_arrays<T>(arrays: &[(String, T)], entry: &Entry, name: &str) -> Vec<usize> {
    let mut names = spellings(entry, RESULT_PREFIX, name);
    if entry.inputs.iter().any(|input| input == name) {
        names.retain(|name| is_marked_as_result(name));
    }
    called(arrays, names).collect()
}

/// Whether an array holds the true classes. An input or an output of that name comes first.
pub fn is_labels(array: &str, entry: &Entry) -> bool {
    let mut ports = entry.inputs.iter().chain(&entry.outputs);
    matches!(array, "label" | "labels") && !ports.any(|port| port.trim_end_matches(":0") == array)
}

pub fn is_marked_as_result(array: &str) -> bool {
    array.starts_with(RESULT_PREFIX) || array.contains(&format!("/{RESULT_PREFIX}"))
}

/// Whether an array's name marks it as an input, or is that of one of these, for whichever signature.
pub fn is_for_input(array: &str, entry: &Entry) -> bool {
    let unscoped = array.split_once('/').map_or(array, |(_, name)| name);
    let is_named = |input: &String| {
        let names = [input, input.trim_end_matches(":0")];
        names.contains(&array) || names.contains(&unscoped)
    };
    let is_marked = array.starts_with(INPUT_PREFIX) || unscoped.starts_with(INPUT_PREFIX);
    let is_by_position = array.is_empty() || unscoped.starts_with("arr_");
    !is_marked_as_result(array)
        && (is_marked || is_by_position || entry.inputs.iter().any(is_named))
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
    let found = match arrays {
        [(own, _)] if own.is_empty() => "one without a name".into(),
        _ => listed(names()) + &suggestion(name, names()),
    };
    let keywords: Vec<_> = entry
        .inputs
        .iter()
        .map(|input| format!("{}=...", printable(input)))
        .collect();
    bail!(
        "it has no array for input '{}', but has {found}\nsave an array for each input in one file, as with numpy.savez(FILE, {})",
        printable(name),
        keywords.join(", ")
    )
}

fn find_input<'a, T>(arrays: &'a [(String, T)], entry: &Entry, name: &str) -> Option<&'a T> {
    let position = called(arrays, spellings(entry, INPUT_PREFIX, name)).next()?;
    Some(&arrays[position].1)
}

/// Gives the only input its array, whatever that is called, if no other array could be meant.
pub fn name_lone_array<T>(arrays: &mut [(String, T)], entry: &Entry) {
    let [input] = &entry.inputs[..] else {
        return;
    };
    if input_array(arrays, entry, 0).is_ok() {
        return;
    }
    let results: Vec<_> = entry
        .outputs
        .iter()
        .flat_map(|output| result_arrays(arrays, entry, output))
        .collect();
    let could_be_input = |&position: &usize| {
        let name = &arrays[position].0;
        !results.contains(&position) && !is_labels(name, entry) && !is_marked_as_result(name)
    };
    let candidates: Vec<_> = (0..arrays.len()).filter(could_be_input).collect();
    if let [only] = candidates[..] {
        arrays[only].0 = format!("{INPUT_PREFIX}{input}");
    }
}

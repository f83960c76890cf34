//! Parses `tflite_convert`'s flags as that program does.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

/// Flags that are translated, and need a value.
const WITH_VALUE: [&str; 16] = [
    "saved_model_dir",
    "graph_def_file",
    "keras_model_file",
    "output_file",
    "input_arrays",
    "output_arrays",
    "saved_model_tag_set",
    "input_shapes",
    "inference_type",
    "inference_input_type",
    "mean_values",
    "std_dev_values",
    "default_ranges_min",
    "default_ranges_max",
    "target_ops",
    "saved_model_signature_key",
];
/// Flags that are translated, and may stand without a value.
const SWITCHES: [&str; 5] = [
    "allow_custom_ops",
    "allow_narrowing",
    "post_training_quantize",
    "quantize_weights",
    "quantize_to_float16",
];
/// Flags that need no warning with this value, because tf2lite always behaves so.
const ALWAYS_SO: [(&str, &str); 5] = [
    ("enable_v1_converter", "true"),
    ("output_format", "TFLITE"),
    ("change_concat_input_ranges", "false"),
    ("experimental_new_converter", "true"),
    ("experimental_new_quantizer", "true"),
];

#[derive(Default)]
pub struct Flags {
    values: BTreeMap<&'static str, String>,
    /// Those that tf2lite has no translation for, as they were spelt.
    ignored: Vec<String>,
    /// Those that the translation has asked for.
    read: RefCell<BTreeSet<&'static str>>,
}

impl Flags {
    /// The first of `arguments` is the program's name.
    pub fn parse(arguments: &[OsString]) -> Result<Flags, String> {
        let mut flags = Flags::default();
        let mut words = arguments[1..]
            .iter()
            .map(|word| word.to_string_lossy().into_owned())
            .peekable();
        while let Some(word) = words.next() {
            let flag = word
                .strip_prefix("--")
                .ok_or(format!("'{word}' belongs to no flag"))?;
            match flag.split_once('=') {
                Some((given, value)) => flags.add(given, Some(value.into()))?,
                None => flags.add(flag, words.next_if(|next| !next.starts_with("--")))?,
            }
        }
        Ok(flags)
    }

    fn add(&mut self, given: &str, value: Option<String>) -> Result<(), String> {
        let Some(name) = full_name(given)? else {
            self.ignored.push(given.into());
            return Ok(());
        };
        if value.is_none() && WITH_VALUE.contains(&name) {
            return Err(format!("--{name} needs a value"));
        }
        let value = value.unwrap_or("true".into());
        match ALWAYS_SO.iter().find(|(always, _)| *always == name) {
            Some((_, own)) if own.eq_ignore_ascii_case(&value) => {}
            Some(_) => self.ignored.push(given.into()),
            None => drop(self.values.insert(name, value)),
        }
        Ok(())
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.read.borrow_mut().insert(name);
        self.values.get(name).map(String::as_str)
    }

    pub fn is_on(&self, name: &'static str) -> bool {
        self.get(name)
            .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn list(&self, name: &'static str, separator: char) -> Vec<&str> {
        let Some(value) = self.get(name) else {
            return Vec::new();
        };
        value.split(separator).map(str::trim).collect()
    }

    /// For a flag that has an item for each of `--input_arrays`: the inputs, each with its item.
    pub fn per_input(
        &self,
        name: &'static str,
        separator: char,
    ) -> Result<Vec<(&str, &str)>, String> {
        let mut inputs = self.list("input_arrays", ',');
        let items = self.list(name, separator);
        if inputs.is_empty() && items.len() == 1 {
            // An empty name means the only input.
            inputs.push("");
        }
        if !items.is_empty() && items.len() != inputs.len() {
            return Err(format!(
                "--{name} needs one item for each of --input_arrays"
            ));
        }
        Ok(inputs.into_iter().zip(items).collect())
    }

    /// A warning for each flag that has changed nothing so far.
    pub fn without_effect(&self) -> Vec<String> {
        let read = self.read.borrow();
        let ignored = self
            .ignored
            .iter()
            .map(|name| format!("--{name} has no effect"));
        let unread = self.values.keys().filter(|name| !read.contains(*name));
        ignored
            .chain(unread.map(|name| format!("--{name} has no effect with these flags")))
            .collect()
    }
}

/// Like the original, this takes any prefix that fits only one flag.
fn full_name(given: &str) -> Result<Option<&'static str>, String> {
    // A refusal spells it this way.
    if given == "allow-narrowing" {
        return Ok(Some("allow_narrowing"));
    }
    // To tflite_convert, which has no --allow_narrowing, these prefixes fit only one flag.
    if !given.is_empty() && "allow_".starts_with(given) {
        return Ok(Some("allow_custom_ops"));
    }
    if given.contains('-') || given == "target" {
        return Err(format!(
            "--{given} cannot go with tflite_convert's flags\nuse `tf2lite convert`"
        ));
    }
    let known = WITH_VALUE
        .into_iter()
        .chain(SWITCHES)
        .chain(ALWAYS_SO.map(|(name, _)| name));
    let candidates: Vec<_> = known.filter(|name| name.starts_with(given)).collect();
    match candidates[..] {
        [] => Ok(None),
        [name] => Ok(Some(name)),
        _ => Err(format!(
            "--{given} could be --{}",
            candidates.join(" or --")
        )),
    }
}

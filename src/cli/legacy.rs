//! Translates `tflite_convert`'s flags, as old recipes write them, into a `convert` command.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

const SOURCES: [&str; 3] = ["saved_model_dir", "graph_def_file", "keras_model_file"];
/// Flags that only change their name.
const RENAMED: [(&str, &str); 4] = [
    ("output_file", "out"),
    ("input_arrays", "inputs"),
    ("output_arrays", "outputs"),
    ("saved_model_tag_set", "tags"),
];
const TRANSLATED: [&str; 14] = [
    "input_shapes",
    "inference_type",
    "inference_input_type",
    "mean_values",
    "std_dev_values",
    "default_ranges_min",
    "default_ranges_max",
    "allow_custom_ops",
    "allow_narrowing",
    "post_training_quantize",
    "quantize_weights",
    "quantize_to_float16",
    "target_ops",
    "saved_model_signature_key",
];
/// Flags that need no warning with this value, because tf2lite always behaves so.
const ALWAYS_SO: [(&str, &str); 5] = [
    ("enable_v1_converter", "true"),
    ("output_format", "TFLITE"),
    ("change_concat_input_ranges", "false"),
    ("experimental_new_converter", "true"),
    ("experimental_new_quantizer", "true"),
];

/// Flags that may stand without a value.
const SWITCHES: [&str; 5] = [
    "allow_custom_ops",
    "allow_narrowing",
    "post_training_quantize",
    "quantize_weights",
    "quantize_to_float16",
];

/// Whether the arguments start with one of those flags instead of a command. Only they have underscores.
pub fn is_legacy(arguments: &[OsString], is_command: impl Fn(&OsString) -> bool) -> bool {
    let first = arguments
        .get(1)
        .and_then(|first| first.to_str()?.strip_prefix("--"));
    let has_old_flag = arguments.iter().any(|word| {
        word.to_string_lossy()
            .split('=')
            .next()
            .is_some_and(|flag| flag.contains('_') && flag.starts_with("--"))
    });
    first.is_some_and(|flag| {
        !["help", "version", "threads"]
            .iter()
            .any(|own| flag.starts_with(own))
    }) && (has_old_flag || !arguments.iter().any(is_command))
}

/// The new arguments, and warnings.
pub fn translate(arguments: &[OsString]) -> Result<(Vec<OsString>, Vec<String>), String> {
    if arguments
        .iter()
        .any(|word| word == "--help" || word == "-h")
    {
        return Ok((
            ["tf2lite", "convert", "--help"].map(OsString::from).into(),
            Vec::new(),
        ));
    }
    let (flags, mut warnings) = Flags::parse(arguments)?;
    let [source] = SOURCES
        .iter()
        .filter_map(|name| flags.get(name))
        .collect::<Vec<_>>()[..]
    else {
        return Err(
            "give exactly one of --saved_model_dir, --graph_def_file and --keras_model_file".into(),
        );
    };
    flags
        .get("output_file")
        .ok_or("--output_file is required")?;
    let mut new = vec!["tf2lite".to_string(), "convert".into()];
    new.extend(
        RENAMED
            .iter()
            .filter_map(|(old, name)| Some(format!("--{name}={}", flags.get(old)?))),
    );
    new.extend(
        flags
            .list("saved_model_signature_key", ',')
            .iter()
            .map(|key| format!("--signature={key}")),
    );
    new.extend(
        flags
            .per_input("input_shapes", ':')?
            .iter()
            .map(|(input, sizes)| format!("--shape={input}={sizes}")),
    );
    new.extend(
        flags
            .is_on("allow_custom_ops")
            .then(|| "--allow-custom-ops".into()),
    );
    new.extend(
        flags
            .list("target_ops", ',')
            .contains(&"SELECT_TF_OPS")
            .then(|| "--allow-flex".into()),
    );
    if flags.is_on("allow_narrowing") {
        new.push("--allow-narrowing".into());
    }
    new.extend(flags.quantization()?);
    new.extend(["--".into(), source.into()]);
    let other_ops = flags
        .list("target_ops", ',')
        .into_iter()
        .filter(|ops| !["TFLITE_BUILTINS", "SELECT_TF_OPS"].contains(ops));
    warnings.extend(other_ops.map(|ops| format!("--target_ops={ops} has no effect")));
    warnings.extend(
        flags
            .unread
            .borrow()
            .iter()
            .map(|name| format!("--{name} has no effect with these flags")),
    );
    Ok((new.into_iter().map(OsString::from).collect(), warnings))
}

struct Flags {
    values: BTreeMap<&'static str, String>,
    /// Those that the translation has not asked for.
    unread: RefCell<BTreeSet<&'static str>>,
}

impl Flags {
    fn parse(arguments: &[OsString]) -> Result<(Flags, Vec<String>), String> {
        let known = || {
            SOURCES
                .into_iter()
                .chain(RENAMED.into_iter().chain(ALWAYS_SO).map(|flag| flag.0))
                .chain(TRANSLATED)
        };
        let (mut flags, mut warnings) = (BTreeMap::new(), Vec::new());
        let mut words = arguments[1..]
            .iter()
            .map(|word| word.to_string_lossy().into_owned())
            .peekable();
        while let Some(word) = words.next() {
            let flag = word
                .strip_prefix("--")
                .ok_or(format!("'{word}' belongs to no flag"))?;
            let (given, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value.into())),
                None => (flag, words.next_if(|next| !next.starts_with("--"))),
            };
            let given = match given {
                // A refusal spells it this way.
                "allow-narrowing" => "allow_narrowing",
                // To tflite_convert, which has no --allow_narrowing, these prefixes fit only one flag.
                _ if !given.is_empty() && "allow_".starts_with(given) => "allow_custom_ops",
                _ => given,
            };
            if given.contains('-') || given == "target" {
                return Err(format!(
                    "--{given} cannot go with tflite_convert's flags\nuse `tf2lite convert`"
                ));
            }
            // Like the original, it takes any prefix that fits only one flag.
            let candidates: Vec<_> = known().filter(|name| name.starts_with(given)).collect();
            if let ([name], None) = (&candidates[..], &value)
                && !SWITCHES.contains(name)
                && ALWAYS_SO.iter().all(|always| always.0 != *name)
            {
                return Err(format!("--{name} needs a value"));
            }
            let value = value.unwrap_or("true".into());
            match candidates[..] {
                [name] if ALWAYS_SO.iter().all(|always| always.0 != name) => {
                    drop(flags.insert(name, value))
                }
                [name]
                    if ALWAYS_SO.iter().any(|always| {
                        always.0 == name && always.1.eq_ignore_ascii_case(&value)
                    }) => {}
                [] | [_] => warnings.push(format!("--{given} has no effect")),
                _ => {
                    return Err(format!(
                        "--{given} could be --{}",
                        candidates.join(" or --")
                    ));
                }
            }
        }
        Ok((
            Flags {
                unread: RefCell::new(flags.keys().copied().collect()),
                values: flags,
            },
            warnings,
        ))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.unread.borrow_mut().remove(name);
        self.values.get(name).map(String::as_str)
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| !["false", "0"].contains(&value.to_lowercase().as_str()))
    }

    fn list(&self, name: &str, separator: char) -> Vec<&str> {
        self.get(name)
            .iter()
            .flat_map(|value| value.split(separator))
            .map(str::trim)
            .collect()
    }

    /// The items of a flag that has one for each of `--input_arrays`.
    fn per_input(&self, name: &str, separator: char) -> Result<Vec<(&str, &str)>, String> {
        let (inputs, items) = (self.list("input_arrays", ','), self.list(name, separator));
        if !items.is_empty() && items.len() != inputs.len() {
            return Err(format!(
                "--{name} needs one item for each of --input_arrays"
            ));
        }
        Ok(inputs.into_iter().zip(items).collect())
    }

    fn integer_type(&self, name: &str) -> Result<Option<&'static str>, String> {
        match self.get(name).map(str::to_uppercase).as_deref() {
            None | Some("FLOAT") => Ok(None),
            Some("UINT8" | "QUANTIZED_UINT8") => Ok(Some("uint8")),
            Some("INT8") => Ok(Some("int8")),
            Some(other) => Err(format!(
                "--{name} must be FLOAT, INT8 or UINT8, not {other}"
            )),
        }
    }

    fn quantization(&self) -> Result<Vec<String>, String> {
        let shrinks_weights = self.is_on("post_training_quantize") | self.is_on("quantize_weights");
        let output = if shrinks_weights {
            None
        } else {
            self.integer_type("inference_type")?
        };
        let mode = match output {
            Some(_) => Some("int8"),
            None => shrinks_weights.then(|| {
                if self.is_on("quantize_to_float16") {
                    "float16"
                } else {
                    "dynamic"
                }
            }),
        };
        let mut new: Vec<_> = mode
            .iter()
            .map(|mode| format!("--quantize={mode}"))
            .collect();
        let input = if self.get("inference_input_type").is_some() {
            self.integer_type("inference_input_type")?
        } else {
            output
        };
        if output.or(input).is_none() {
            return Ok(new);
        }
        new.extend(
            [("input", input), ("output", output)]
                .iter()
                .filter_map(|(side, ty)| Some(format!("--{side}-type={}", (*ty)?))),
        );
        let (means, deviations) = (
            self.per_input("mean_values", ',')?,
            self.per_input("std_dev_values", ',')?,
        );
        if means.len() != deviations.len() || (means.is_empty() && input.is_some()) {
            return Err(
                "an integer input needs --input_arrays, --mean_values and --std_dev_values".into(),
            );
        }
        let number = |text: &str| {
            text.parse::<f64>()
                .map_err(|_| format!("'{text}' is not a number"))
        };
        for ((name, mean), (_, deviation)) in means.into_iter().zip(deviations) {
            let (lowest, deviation) = (
                if input == Some("int8") { -128.0 } else { 0.0 } - number(mean)?,
                number(deviation)?,
            );
            new.push(format!(
                "--input-range={name}={},{}",
                lowest / deviation,
                (lowest + 255.0) / deviation
            ));
        }
        if output.is_none() {
            return Ok(new);
        }
        match (
            self.get("default_ranges_min"),
            self.get("default_ranges_max"),
        ) {
            (Some(low), Some(high)) => new.push(format!("--default-range={low},{high}")),
            (None, None) => {}
            _ => return Err("--default_ranges_min and --default_ranges_max go together".into()),
        }
        Ok(new)
    }
}

//! The interface of `tflite_convert`, TensorFlow's own command: its flags are translated into a `convert` command.

mod flags;

use flags::Flags;
use std::ffi::OsString;

const SOURCES: [&str; 3] = ["saved_model_dir", "graph_def_file", "keras_model_file"];
/// Flags that only change their name.
const RENAMED: [(&str, &str); 4] = [
    ("output_file", "out"),
    ("input_arrays", "inputs"),
    ("output_arrays", "outputs"),
    ("saved_model_tag_set", "tags"),
];

pub struct Translation {
    pub arguments: Vec<OsString>,
    pub warnings: Vec<String>,
}

/// Whether the arguments start with one of `tflite_convert`'s flags instead of a command. Only they have underscores.
pub fn is_meant(arguments: &[OsString], is_command: impl Fn(&OsString) -> bool) -> bool {
    let Some(first) = arguments
        .get(1)
        .and_then(|first| first.to_str()?.strip_prefix("--"))
    else {
        return false;
    };
    if ["help", "version", "threads"]
        .iter()
        .any(|own| first.starts_with(own))
    {
        return false;
    }
    let has_underscore = |word: &OsString| {
        let word = word.to_string_lossy();
        let flag = word.split('=').next().unwrap_or_default();
        flag.starts_with("--") && flag.contains('_')
    };
    arguments.iter().any(has_underscore) || !arguments.iter().any(is_command)
}

pub fn translate(arguments: &[OsString]) -> Result<Translation, String> {
    let mut words = vec!["tf2lite".to_string(), "convert".to_string()];
    let mut warnings = Vec::new();
    if arguments
        .iter()
        .any(|word| word == "--help" || word == "-h")
    {
        words.push("--help".into());
    } else {
        let flags = Flags::parse(arguments)?;
        let source = source(&flags)?;
        words.extend(selection(&flags)?);
        words.extend(allowances(&flags, &mut warnings));
        words.extend(quantization(&flags)?);
        words.extend(["--".into(), source.into()]);
        warnings.extend(flags.without_effect());
    }
    Ok(Translation {
        arguments: words.into_iter().map(OsString::from).collect(),
        warnings,
    })
}

fn source(flags: &Flags) -> Result<&str, String> {
    let given: Vec<_> = SOURCES.iter().filter_map(|name| flags.get(name)).collect();
    match given[..] {
        [source] => Ok(source),
        _ => Err(
            "give exactly one of --saved_model_dir, --graph_def_file and --keras_model_file".into(),
        ),
    }
}

/// What to convert, and where to write it.
fn selection(flags: &Flags) -> Result<Vec<String>, String> {
    flags
        .get("output_file")
        .ok_or("--output_file is required")?;
    let mut words = Vec::new();
    for (theirs, ours) in RENAMED {
        words.extend(flags.get(theirs).map(|value| format!("--{ours}={value}")));
    }
    for key in flags.list("saved_model_signature_key", ',') {
        words.push(format!("--signature={key}"));
    }
    for (input, sizes) in flags.per_input("input_shapes", ':')? {
        words.push(format!("--shape={input}={sizes}"));
    }
    Ok(words)
}

fn allowances(flags: &Flags, warnings: &mut Vec<String>) -> Vec<String> {
    let mut words = Vec::new();
    if flags.is_on("allow_custom_ops") {
        words.push("--allow-custom-ops".into());
    }
    if flags.is_on("allow_narrowing") {
        words.push("--allow-narrowing".into());
    }
    let op_sets = flags.list("target_ops", ',');
    if op_sets.contains(&"SELECT_TF_OPS") {
        words.push("--allow-flex".into());
    }
    let others = op_sets
        .iter()
        .filter(|ops| !["TFLITE_BUILTINS", "SELECT_TF_OPS"].contains(ops));
    warnings.extend(others.map(|ops| format!("--target_ops={ops} has no effect")));
    words
}

fn quantization(flags: &Flags) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut output_type = None;
    // Both are read, so that neither is reported as having no effect.
    if flags.is_on("post_training_quantize") | flags.is_on("quantize_weights") {
        let mode = if flags.is_on("quantize_to_float16") {
            "float16"
        } else {
            "dynamic"
        };
        words.push(format!("--quantize={mode}"));
    } else {
        output_type = integer_type(flags, "inference_type")?;
    }
    let input_type = match flags.get("inference_input_type") {
        Some(_) => integer_type(flags, "inference_input_type")?,
        None => output_type,
    };

    if let Some(dtype) = input_type {
        words.push(format!("--input-type={dtype}"));
    }
    if input_type.or(output_type).is_some() {
        words.extend(input_ranges(flags, input_type)?);
    }
    if let Some(dtype) = output_type {
        words.extend(["--quantize=int8".into(), format!("--output-type={dtype}")]);
        words.extend(default_range(flags)?);
    }
    Ok(words)
}

/// `None` for float.
fn integer_type(flags: &Flags, name: &'static str) -> Result<Option<&'static str>, String> {
    match flags.get(name).map(str::to_uppercase).as_deref() {
        None | Some("FLOAT") => Ok(None),
        Some("UINT8" | "QUANTIZED_UINT8") => Ok(Some("uint8")),
        Some("INT8") => Ok(Some("int8")),
        Some(other) => Err(format!(
            "--{name} must be FLOAT, INT8 or UINT8, not {other}"
        )),
    }
}

/// To `tflite_convert`, a real value is `(stored - mean) / deviation`.
fn input_ranges(flags: &Flags, input_type: Option<&str>) -> Result<Vec<String>, String> {
    let means = flags.per_input("mean_values", ',')?;
    let deviations = flags.per_input("std_dev_values", ',')?;
    if means.len() != deviations.len() || (means.is_empty() && input_type.is_some()) {
        return Err("an integer input needs --mean_values and --std_dev_values".into());
    }
    let number = |text: &str| {
        text.parse::<f64>()
            .map_err(|_| format!("'{text}' is not a number"))
    };
    let lowest_stored = if input_type == Some("int8") {
        -128.0
    } else {
        0.0
    };

    let mut words = Vec::new();
    for ((name, mean), (_, deviation)) in means.into_iter().zip(deviations) {
        let lowest = lowest_stored - number(mean)?;
        let deviation = number(deviation)?;
        words.push(format!(
            "--input-range={name}={},{}",
            lowest / deviation,
            (lowest + 255.0) / deviation
        ));
    }
    Ok(words)
}

fn default_range(flags: &Flags) -> Result<Option<String>, String> {
    match (
        flags.get("default_ranges_min"),
        flags.get("default_ranges_max"),
    ) {
        (Some(low), Some(high)) => Ok(Some(format!("--default-range={low},{high}"))),
        (None, None) => Ok(None),
        _ => Err("--default_ranges_min and --default_ranges_max go together".into()),
    }
}

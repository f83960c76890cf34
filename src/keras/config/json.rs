//! Reads the JSON that Python writes, with the objects that Keras has put in the place of tuples, slices and arrays.

use crate::keras::arg::{Arg, FromArg};
use crate::tensor::DType;
use anyhow::Result;
use serde_json::{Map, Value as Json};

/// These matter only in training, and may name custom classes.
const TRAINING_SUFFIXES: [&str; 3] = ["_initializer", "_regularizer", "_constraint"];

pub fn parse(text: &str) -> Result<Arg> {
    convert(serde_json::from_str(&with_standard_numbers(text))?, false)
}

/// Python writes `NaN` and `Infinity` bare, which JSON does not allow.
fn with_standard_numbers(text: &str) -> String {
    let mut standard = String::with_capacity(text.len());
    let mut is_in_string = false;
    for piece in text.split_inclusive('"') {
        if is_in_string || !piece.contains(['I', 'N']) {
            standard += piece;
        } else {
            let number =
                |word| format!(r#"{{"class_name": "__float__", "config": {{"value": "{word}"}}}}"#);
            standard += &piece
                .replace("-Infinity", &number("-inf"))
                .replace("Infinity", &number("inf"))
                .replace("NaN", &number("nan"));
        }
        let backslashes = piece
            .bytes()
            .rev()
            .skip(1)
            .take_while(|&byte| byte == b'\\')
            .count();
        is_in_string ^= backslashes % 2 == 0;
    }
    standard
}

fn convert(json: Json, is_config: bool) -> Result<Arg> {
    Ok(match json {
        Json::Null => Arg::None,
        Json::Bool(flag) => Arg::Bool(flag),
        Json::Number(number) => number
            .as_i64()
            .map_or_else(|| Arg::Float(number.as_f64().unwrap_or(f64::NAN)), Arg::Int),
        Json::String(text) => Arg::Text(text),
        Json::Array(items) => Arg::List(
            items
                .into_iter()
                .map(|item| convert(item, false))
                .collect::<Result<_>>()?,
        ),
        Json::Object(entries) => object(entries, is_config)?,
    })
}

fn object(entries: Map<String, Json>, is_config: bool) -> Result<Arg> {
    let mut kept = Vec::new();
    for (key, value) in entries {
        if !is_config || !TRAINING_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)) {
            let value = convert(value, key == "config")?;
            kept.push((key, value));
        }
    }
    let dict = Arg::Dict(kept);

    let config = dict.get("config");
    Ok(match dict.get("class_name").text() {
        Some("__tuple__" | "TensorShape") if config.is_none() => dict.get("items").clone(),
        Some("__tuple__" | "__bytes__") => config.get("value").clone(),
        Some("__float__") => Arg::Float(String::from_arg(config.get("value"))?.parse()?),
        Some("__numpy__" | "__tensor__") => Arg::Array(
            config
                .get("value")
                .to_tensor(array_dtype(config.get("dtype"))?)?,
        ),
        Some("__ellipsis__") => Arg::Ellipsis,
        // With its keys in Keras 2's order, the inner dict is already a slice.
        Some("__slice__") if matches!(config, Arg::Slice(_)) => config.clone(),
        Some("__slice__") => slice(config),
        // Keras 2 gives a slice no class.
        None if matches!(&dict, Arg::Dict(entries) if entries.iter().map(|(key, _)| key).eq(["start", "stop", "step"])) => {
            slice(&dict)
        }
        _ => dict,
    })
}

fn slice(bounds: &Arg) -> Arg {
    Arg::Slice(Box::new(
        ["start", "stop", "step"].map(|key| bounds.get(key).clone()),
    ))
}

/// NumPy names its strings by their width, as in `str160`.
fn array_dtype(name: &Arg) -> Result<DType> {
    match name.text() {
        Some(name)
            if ["str", "bytes", "object"]
                .iter()
                .any(|start| name.starts_with(start)) =>
        {
            Ok(DType::String)
        }
        _ => DType::from_arg(name),
    }
}

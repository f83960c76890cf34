//! A converted model, described for people and as JSON.

use serde_json::{Value, json};
use std::{path::Path, time::Duration};
use tf2lite::{Agreement, CArray, CustomOpUse, Provider, Report, Signature, TensorInfo};

pub fn text(report: &Report, out: &Path, elapsed: Duration) -> String {
    let name = report
        .metadata
        .as_ref()
        .map(|metadata| metadata.name().unwrap_or("unnamed"));
    let metadata = name.map_or(String::new(), |name| {
        format!("  metadata: {}\n", name.escape_debug())
    });
    let milliseconds = elapsed.as_secs_f64() * 1e3;
    format!(
        "{}{metadata}wrote {}: {}, in {milliseconds:.0} ms\n",
        outline(report),
        out.display(),
        totals(report)
    )
}

pub fn c_array_text(array: &CArray) -> String {
    let CArray {
        source_path,
        header_path,
        arena_bytes,
        ..
    } = array;
    let [source, header] = [source_path, header_path].map(|path| path.display());
    format!(
        "wrote {source} and {header}: {}_data, for an arena of {arena_bytes} bytes\n",
        array.prefix()
    )
}

/// Adds the C++ files to the [`json`] of their model.
pub fn add_c_array(summary: &mut Value, array: Option<&CArray>) {
    let describe = |array: &CArray| {
        let [source, header] =
            [&array.source_path, &array.header_path].map(|path| path.to_string_lossy());
        json!({ "source": source, "header": header, "prefix": array.prefix(), "arena_bytes": array.arena_bytes })
    };
    summary["c_array"] = array.map(describe).into();
    if let Some((warnings, array)) = summary["warnings"].as_array_mut().zip(array) {
        warnings.extend(array.warnings.iter().cloned().map(Value::from));
    }
}

/// All that an app sees of a model.
pub fn interface(report: &Report) -> String {
    let Some(metadata) = &report.metadata else {
        return outline(report);
    };
    metadata
        .to_string()
        .lines()
        .fold(outline(report) + "metadata\n", |text, line| {
            text + "  " + line + "\n"
        })
}

/// A line for each input, output and custom op.
fn outline(report: &Report) -> String {
    let mut text = String::new();
    for signature in &report.signatures {
        if let Some(key) = signature
            .key
            .as_ref()
            .filter(|_| report.signatures.len() > 1)
        {
            text += &format!("signature {}\n", key.escape_debug());
        }
        for (role, tensors) in [
            ("input ", &signature.inputs),
            ("output", &signature.outputs),
        ] {
            text.extend(tensors.iter().map(|tensor| {
                format!(
                    "  {role} {}: {}\n",
                    tensor.name.escape_debug(),
                    tensor_type(tensor)
                )
            }));
        }
    }
    if let count @ 1.. = report.calibration_samples {
        text += &format!(
            "  calibrated on {count} sample{}\n",
            if count == 1 { "" } else { "s" }
        );
    }
    for output in report
        .accuracy
        .iter()
        .flat_map(|accuracy| &accuracy.outputs)
    {
        text += &format!("  against float, {}: {}\n", output.name, output.ratio());
    }
    for op in &report.custom_ops {
        text += &format!(
            "  custom op {}: {}\n",
            op.name.escape_debug(),
            provider(op.provider).1
        );
    }
    text
}

pub fn totals(report: &Report) -> String {
    let runtime = report
        .min_runtime
        .as_ref()
        .map_or(String::new(), |version| {
            format!(", for runtime {version} or later")
        });
    let ops = report.ops.values().sum::<usize>();
    format!(
        "{ops} op{}, {}{runtime}",
        if ops == 1 { "" } else { "s" },
        size(report.bytes)
    )
}

fn tensor_type(tensor: &TensorInfo) -> String {
    let size = |size: &i64| {
        if *size < 0 {
            "?".into()
        } else {
            size.to_string()
        }
    };
    let sizes = tensor.shape.as_ref().map_or("any shape".into(), |shape| {
        shape.iter().map(size).collect::<Vec<_>>().join(", ")
    });
    let grid = tensor.quantization.map_or(String::new(), |by| {
        format!(", scale {}, zero point {}", by.scale, by.zero_point)
    });
    format!(
        "{} [{sizes}]{grid}{}",
        tensor.dtype,
        tensor
            .role
            .map_or(String::new(), |role| format!(" ({role})"))
    )
}

/// The word in JSON, and the phrase for people.
fn provider(provider: Provider) -> (&'static str, &'static str) {
    match provider {
        Provider::Runtime => ("runtime", "the stock runtime has it"),
        Provider::FlexDelegate => (
            "flex_delegate",
            "the app needs the Flex delegate; the stock runtime lacks it",
        ),
        _ => (
            "app",
            "the app must register it; the stock runtime lacks it",
        ),
    }
}

pub fn size(bytes: u64) -> String {
    let unit = [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]
        .into_iter()
        .find(|(_, scale)| bytes as f64 >= *scale);
    unit.map_or(format!("{bytes} bytes"), |(name, scale)| {
        format!("{:.1} {name}", bytes as f64 / scale)
    })
}

pub fn json(report: &Report) -> Value {
    let tensor = |TensorInfo {
                      name,
                      dtype,
                      shape,
                      role,
                      quantization,
                      ..
                  }: &TensorInfo| {
        let grid = quantization.map(|by| json!({ "scale": by.scale, "zero_point": by.zero_point }));
        json!({ "name": name, "dtype": dtype.name(), "shape": shape, "role": role, "quantization": grid })
    };
    let ratio = |output: &Agreement| (output.name.clone(), output.snr_db.clamp(-999.0, 999.0));
    let custom_op =
        |op: &CustomOpUse| json!({ "name": op.name, "provider": provider(op.provider).0 });
    let tensors = |tensors: &[TensorInfo]| tensors.iter().map(tensor).collect::<Value>();
    let signature = |s: &Signature| json!({ "key": s.key, "inputs": tensors(&s.inputs), "outputs": tensors(&s.outputs) });
    json!({
        "bytes": report.bytes,
        "signatures": report.signatures.iter().map(signature).collect::<Value>(),
        "ops": report.ops,
        "custom_ops": report.custom_ops.iter().map(custom_op).collect::<Value>(),
        "min_runtime": report.min_runtime,
        "snr_db": report.accuracy.as_ref().map(|accuracy| accuracy.outputs.iter().map(ratio).collect::<Value>()),
        "calibration_samples": report.calibration_samples,
        "kept_float": report.kept_float,
        "metadata": report.metadata.as_ref().and_then(|metadata| metadata.to_json().parse::<Value>().ok()),
        "warnings": report.warnings,
    })
}

//! A converted model, described for people.

use crate::{CArray, Provider, Report, Signature, TensorInfo, Written};
use std::path::Path;
use std::time::Duration;

/// What `convert` prints at its end.
pub fn of_written(written: &Written, out: &Path, elapsed: Duration) -> String {
    let report = written.model.report();
    let mut text = String::new();
    for output in &written.verified {
        text += &format!("  verified {}: {}\n", output.name, output.summary());
    }
    text += &outline(report);
    if let Some(metadata) = &report.metadata {
        text += &format!(
            "  metadata: {}\n",
            metadata.name().unwrap_or("unnamed").escape_debug()
        );
    }
    let milliseconds = elapsed.as_secs_f64() * 1e3;
    text += &format!(
        "wrote {}: {}, in {milliseconds:.0} ms\n",
        out.display(),
        totals(report)
    );
    text.extend(written.c_array.iter().map(of_c_array));
    text
}

fn of_c_array(array: &CArray) -> String {
    let source = array.source_path.display();
    let header = array.header_path.display();
    format!(
        "wrote {source} and {header}: {}_data, for an arena of {} bytes\n",
        array.prefix(),
        array.arena_bytes
    )
}

/// All that an app sees of a model.
pub fn interface(report: &Report) -> String {
    let mut text = outline(report);
    if let Some(metadata) = &report.metadata {
        text += "metadata\n";
        text.extend(
            metadata
                .to_string()
                .lines()
                .map(|line| format!("  {line}\n")),
        );
    }
    text
}

/// A line for each input, output, measurement and custom op.
fn outline(report: &Report) -> String {
    let mut text = String::new();
    for signature in &report.signatures {
        if let Some(key) = &signature.key
            && report.signatures.len() > 1
        {
            text += &format!("signature {}\n", key.escape_debug());
        }
        text += &ports(signature);
    }
    if report.calibration_samples > 0 {
        text += &format!(
            "  calibrated on {}, and measured on {}\n",
            counted(report.calibration_samples, "sample"),
            report.measured_samples
        );
    }
    for output in report
        .accuracy
        .iter()
        .flat_map(|accuracy| &accuracy.outputs)
    {
        text += &format!("  against float, {}: {}\n", output.name, output.summary());
    }
    for op in &report.custom_ops {
        text += &format!(
            "  custom op {}: {}\n",
            op.name.escape_debug(),
            who_provides(op.provider)
        );
    }
    text
}

fn ports(signature: &Signature) -> String {
    let line = |side: &str, tensor: &TensorInfo| {
        format!(
            "  {side:6} {}: {}\n",
            tensor.name.escape_debug(),
            tensor_type(tensor)
        )
    };
    let inputs = signature.inputs.iter().map(|tensor| line("input", tensor));
    let outputs = signature
        .outputs
        .iter()
        .map(|tensor| line("output", tensor));
    inputs.chain(outputs).collect()
}

fn tensor_type(tensor: &TensorInfo) -> String {
    let size_text = |&size: &i64| {
        if size < 0 {
            "?".into()
        } else {
            size.to_string()
        }
    };
    let sizes = match &tensor.shape {
        Some(shape) => shape.iter().map(size_text).collect::<Vec<_>>().join(", "),
        None => "any shape".into(),
    };
    let mut text = format!("{} [{sizes}]", tensor.dtype);
    if let Some(quantization) = tensor.quantization {
        text += &format!(
            ", scale {}, zero point {}",
            quantization.scale, quantization.zero_point
        );
    }
    if let Some(role) = tensor.role {
        text += &format!(" ({role})");
    }
    text
}

fn who_provides(provider: Provider) -> &'static str {
    match provider {
        Provider::Runtime => "the stock runtime has it",
        Provider::FlexDelegate => "the app needs the Flex delegate; the stock runtime lacks it",
        Provider::App => "the app must register it; the stock runtime lacks it",
    }
}

/// The number of ops, the size, and the oldest runtime.
pub fn totals(report: &Report) -> String {
    let mut text = format!(
        "{}, {}",
        counted(report.ops.values().sum(), "op"),
        size(report.bytes)
    );
    if let Some(version) = &report.min_runtime {
        text += &format!(", for runtime {version} or later");
    }
    text
}

fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

pub fn size(bytes: u64) -> String {
    const UNITS: [(&str, f64); 3] = [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    match UNITS
        .iter()
        .find(|(_, unit_bytes)| bytes as f64 >= *unit_bytes)
    {
        Some((unit, unit_bytes)) => format!("{:.1} {unit}", bytes as f64 / unit_bytes),
        None => format!("{bytes} bytes"),
    }
}

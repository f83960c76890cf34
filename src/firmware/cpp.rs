//! The text of the two C++ files. The array's file includes nothing, so it compiles whatever the header is called.

use super::DETECTION;
use crate::ir::{ETHOS_U, Graph, Module, Value};
use crate::kernels::Target;
use crate::schema::Code;
use crate::tflite::Opcode;
use std::io::{self, Write};

const BANNER: &str = "// A model for TensorFlow Lite for Microcontrollers, written by tf2lite.\n";

/// Whether a file starts as tf2lite's do. Version control may have changed its line endings.
pub fn is_own_header(text: &[u8]) -> bool {
    text.starts_with(BANNER.trim_end().as_bytes())
}

/// The start of every name in the files. Each gets a suffix, so none is a keyword.
pub fn prefix(stem: &str) -> String {
    let spell = |c: char| match c {
        _ if c.is_ascii_alphanumeric() => c.to_string(),
        _ if c.is_ascii() => "_".into(),
        _ => format!("u{:x}", c as u32),
    };
    let spelled: String = stem.chars().map(spell).collect();
    // C++ reserves names with two underscores in a row, or one in front.
    let mut words: Vec<_> = spelled.split('_').filter(|word| !word.is_empty()).collect();
    if !words
        .first()
        .is_some_and(|word| word.starts_with(char::is_alphabetic))
    {
        words.insert(0, "model");
    }
    words.join("_")
}

/// Keeps only characters that mean nothing to the compiler, in a comment or out of one.
fn quoted(text: &str) -> String {
    let spell = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b" _-.:/".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(spell).collect::<String>())
}

/// The resolver's method that adds an op. A custom op has one only if its kernel comes with Micro.
pub fn method(opcode: &Opcode) -> Option<String> {
    let name = match opcode.code {
        Code::Custom => custom_method(&opcode.custom_name)?.into(),
        code => code.name().split('_').map(method_word).collect::<String>(),
    };
    Some(format!("Add{name}"))
}

fn method_word(word: &str) -> String {
    match word {
        "2D" | "LSTM" => word.into(),
        "MATMUL" => "MatMul".into(),
        "CUMSUM" => "CumSum".into(),
        "PADV2" => "PadV2".into(),
        _ => word[..1].to_string() + &word[1..].to_lowercase(),
    }
}

fn custom_method(name: &str) -> Option<&str> {
    match name {
        DETECTION => Some("DetectionPostprocess"),
        "CIRCULAR_BUFFER" => Some("CircularBuffer"),
        ETHOS_U => Some("EthosU"),
        "TFLM_DECODE" => Some("Decode"),
        _ => name
            .strip_prefix("Signal")
            .filter(|_| Target::Micro.device().custom_ops.contains(&name)),
    }
}

pub struct Header<'a> {
    pub prefix: &'a str,
    pub module: &'a Module,
    pub ops: &'a [Opcode],
    pub model_bytes: usize,
    pub arena_bytes: u64,
    pub variables: usize,
}

impl Header<'_> {
    pub fn text(&self) -> String {
        let Header {
            prefix,
            model_bytes,
            arena_bytes,
            variables,
            ..
        } = self;
        let interface = self.interface();
        let additions = self.additions();
        let capacity = self.ops.len().max(1);
        // An unused parameter would draw a warning.
        let parameter = if additions.contains("resolver.Add") {
            " resolver"
        } else {
            ""
        };
        format!(
            "{BANNER}//
{interface}
#ifndef TF2LITE_{prefix}_H
#define TF2LITE_{prefix}_H

#include <stddef.h>

#include \"tensorflow/lite/micro/micro_mutable_op_resolver.h\"

constexpr size_t {prefix}_data_size = {model_bytes};
alignas(16) extern const unsigned char {prefix}_data[{model_bytes}];

// Enough for the reference kernels. Optimized ones may need more; arena_used_bytes() gives the figure on a device.
constexpr size_t {prefix}_arena_size = {arena_bytes};
// If this is not 0, give the interpreter a tflite::MicroResourceVariables of this size.
constexpr int {prefix}_variable_count = {variables};

using {prefix}_op_resolver = tflite::MicroMutableOpResolver<{capacity}>;

inline TfLiteStatus {prefix}_add_ops({prefix}_op_resolver&{parameter}) {{
{additions}  return kTfLiteOk;
}}

#endif
"
        )
    }

    fn interface(&self) -> String {
        let entry = &self.module.entries[0];
        let graph = &self.module.graphs[0];
        port_lines(graph, "input", &entry.inputs, &graph.inputs)
            + &port_lines(graph, "output", &entry.outputs, graph.outputs())
    }

    fn additions(&self) -> String {
        let line = |opcode: &Opcode| match method(opcode) {
            Some(method) => {
                format!("  if (resolver.{method}() != kTfLiteOk) return kTfLiteError;\n")
            }
            None => format!(
                "  // There is room for the app's own AddCustom({}, ...).\n",
                quoted(opcode.name())
            ),
        };
        self.ops.iter().map(line).collect()
    }
}

fn port_lines(graph: &Graph, side: &str, names: &[String], values: &[Value]) -> String {
    let mut text = String::new();
    for (index, (name, &value)) in names.iter().zip(values).enumerate() {
        text += &format!(
            "// {side}({index}) {}: {}\n",
            quoted(name),
            tensor_type(graph, value)
        );
    }
    text
}

fn tensor_type(graph: &Graph, value: Value) -> String {
    let sizes: Vec<_> = graph
        .ty(value)
        .sizes()
        .into_iter()
        .flatten()
        .map(i64::abs)
        .collect();
    let mut text = format!("{} {sizes:?}", graph.dtype(value));
    if let Some(quantization) = graph.quantization(value) {
        let scale = quantization.scales[0];
        let zero_point = quantization.zero_points[0];
        let sign = if zero_point < 0 { '+' } else { '-' };
        text += &format!(
            ", where real = {scale} * (stored {sign} {})",
            zero_point.unsigned_abs()
        );
    }
    text
}

pub fn write_source(out: &mut impl Write, prefix: &str, model: &[u8]) -> io::Result<()> {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let array = format!("const unsigned char {prefix}_data[{}]", model.len());
    writeln!(
        out,
        "{BANNER}\nalignas(16) extern {array};\nalignas(16) {array} = {{"
    )?;
    for row in model.chunks(16) {
        out.write_all(b" ")?;
        for byte in row.iter().map(|&byte| usize::from(byte)) {
            out.write_all(&[b' ', b'0', b'x', DIGITS[byte >> 4], DIGITS[byte & 15], b','])?;
        }
        out.write_all(b"\n")?;
    }
    out.write_all(b"};\n")?;
    out.flush()
}

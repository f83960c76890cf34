//! The text of the two C++ files. The array's file includes nothing, so it compiles whatever the header is called.

use super::DETECTION;
use crate::ir::{Graph, Module, Value};
use crate::schema::Code;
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
pub fn method(code: Code, name: &str) -> Option<String> {
    let title = |word: &str| match word {
        "2D" | "LSTM" => word.into(),
        "MATMUL" => "MatMul".into(),
        "CUMSUM" => "CumSum".into(),
        "PADV2" => "PadV2".into(),
        _ => word[..1].to_string() + &word[1..].to_lowercase(),
    };
    let rest = match (code, name) {
        (Code::Custom, DETECTION) => "DetectionPostprocess".into(),
        (Code::Custom, "CIRCULAR_BUFFER") => "CircularBuffer".into(),
        (Code::Custom, "ethos-u") => "EthosU".into(),
        (Code::Custom, "TFLM_DECODE") => "Decode".into(),
        (Code::Custom, _) => name
            .strip_prefix("Signal")
            .filter(|rest| SIGNAL_OPS.split(' ').any(|op| op == *rest))?
            .into(),
        _ => name.split('_').map(title).collect::<String>(),
    };
    Some(format!("Add{rest}"))
}

const SIGNAL_OPS: &str = "Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction \
                          FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window";

pub struct Header<'a> {
    pub prefix: &'a str,
    pub module: &'a Module,
    pub ops: &'a [(Code, String)],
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
        let (interface, additions, capacity) =
            (self.interface(), self.additions(), self.ops.len().max(1));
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
        let (entry, graph) = (&self.module.entries[0], &self.module.graphs[0]);
        let sides = [
            ("input", &entry.inputs, &graph.inputs[..]),
            ("output", &entry.outputs, graph.outputs()),
        ];
        let lines = sides.into_iter().flat_map(|(side, names, values)| {
            let line = move |(index, (name, &value)): (usize, (&String, &Value))| {
                format!(
                    "// {side}({index}) {}: {}\n",
                    quoted(name),
                    tensor_type(graph, value)
                )
            };
            names.iter().zip(values).enumerate().map(line)
        });
        lines.collect()
    }

    fn additions(&self) -> String {
        let line = |(code, name): &(Code, String)| match method(*code, name) {
            Some(method) => {
                format!("  if (resolver.{method}() != kTfLiteOk) return kTfLiteError;\n")
            }
            None => format!(
                "  // There is room for the app's own AddCustom({}, ...).\n",
                quoted(name)
            ),
        };
        self.ops.iter().map(line).collect()
    }
}

fn tensor_type(graph: &Graph, value: Value) -> String {
    let sizes: Vec<_> = graph
        .ty(value)
        .sizes()
        .into_iter()
        .flatten()
        .map(i64::abs)
        .collect();
    let stored = graph.quantization(value).map(|stored| {
        let (scale, zero) = (stored.scales[0], stored.zero_points[0]);
        format!(
            ", where real = {scale} * (stored {} {})",
            if zero < 0 { '+' } else { '-' },
            zero.unsigned_abs()
        )
    });
    format!(
        "{} {sizes:?}{}",
        graph.dtype(value),
        stored.unwrap_or_default()
    )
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

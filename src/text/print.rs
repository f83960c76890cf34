//! Prints a module. Values and symbols are numbered in order of appearance, so equal graphs print alike.

use crate::ir::{Attr, Dim, Entry, Graph, Module, Op, Type, Value};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use rustc_hash::FxHashMap;

/// Larger constants are shown by a checksum.
const MOST_SHOWN_ELEMENTS: usize = 32;

pub fn print(module: &Module) -> String {
    let mut text: String = module.entries.iter().map(entry).collect();
    for graph in &module.graphs {
        let mut printer = Printer {
            graph,
            values: FxHashMap::default(),
            symbols: FxHashMap::default(),
        };
        text += &printer.graph();
    }
    text
}

fn entry(entry: &Entry) -> String {
    let names = |names: &[String]| join(names.iter().map(|name| quoted(name.as_bytes())));
    let key = match &entry.key {
        Some(key) => quoted(key.as_bytes()) + " ",
        None => String::new(),
    };
    format!(
        "entry {key}= {}({}) -> ({})\n",
        entry.graph,
        names(&entry.inputs),
        names(&entry.outputs)
    )
}

fn join(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn quoted(bytes: &[u8]) -> String {
    let escaped = |&byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:02x}"),
    };
    format!("\"{}\"", bytes.iter().map(escaped).collect::<String>())
}

struct Printer<'a> {
    graph: &'a Graph,
    values: FxHashMap<Value, usize>,
    symbols: FxHashMap<Dim, usize>,
}

impl Printer<'_> {
    fn graph(&mut self) -> String {
        let graph = self.graph;
        let mut text = format!(
            "graph {}({}) {{\n",
            quoted(graph.name.as_bytes()),
            self.definitions(&graph.inputs)
        );
        for op in graph.ops() {
            let operands = self.operands(&op.inputs);
            let results = if op.outputs.is_empty() {
                String::new()
            } else {
                self.definitions(&op.outputs) + " = "
            };
            text += &format!("  {results}{}({operands}){}\n", op.code, options(op));
        }
        text + format!("  return {}", self.operands(graph.outputs())).trim_end() + "\n}\n"
    }

    fn definitions(&mut self, values: &[Value]) -> String {
        join(values.iter().map(|&value| {
            format!(
                "{}: {}{}",
                self.operand(value),
                self.ty(self.graph.ty(value)),
                self.quantization(value)
            )
        }))
    }

    fn operands(&mut self, values: &[Value]) -> String {
        join(values.iter().map(|&value| self.operand(value)))
    }

    fn operand(&mut self, value: Value) -> String {
        if value == Value::ABSENT {
            return "none".into();
        }
        if let Some(tensor) = self.graph.as_constant(value) {
            return format!(
                "{}{{{}}}{}",
                self.ty(self.graph.ty(value)),
                elements(tensor),
                self.quantization(value)
            );
        }
        let next = self.values.len();
        format!("%{}", self.values.entry(value).or_insert(next))
    }

    fn quantization(&self, value: Value) -> String {
        self.graph
            .quantization(value)
            .map_or(String::new(), |quantization| format!(" <{quantization}>"))
    }

    fn ty(&mut self, ty: &Type) -> String {
        let Some(dims) = &ty.dims else {
            return format!("{}[*]", ty.dtype);
        };
        let dims: Vec<_> = dims.iter().map(|&dim| self.dim(dim)).collect();
        format!("{}[{}]", ty.dtype, dims.join(","))
    }

    fn dim(&mut self, dim: Dim) -> String {
        if let Some(size) = dim.value() {
            return size.to_string();
        }
        let (factor, symbol) = dim.factored();
        let next = self.symbols.len();
        let number = self.symbols.entry(symbol).or_insert(next);
        if factor == 1 {
            format!("?{number}")
        } else {
            format!("{factor}*?{number}")
        }
    }
}

/// Where all are equal, one stands for all.
fn elements(tensor: &Tensor) -> String {
    let shown = tensor.splat_element().unwrap_or_else(|| tensor.clone());
    if shown.len() > MOST_SHOWN_ELEMENTS || shown.dtype().is_complex() {
        return format!("...{:08x}", checksum(&shown));
    }
    let mut items: Vec<_> = match shown.dtype() {
        DType::String => shown
            .strings()
            .iter()
            .map(|string| quoted(string))
            .collect(),
        DType::F64 => shown
            .values::<f64>()
            .iter()
            .map(|x| format!("{x:?}"))
            .collect(),
        dtype if dtype.is_float() => shown
            .values::<f32>()
            .iter()
            .map(|x| format!("{x:?}"))
            .collect(),
        _ => shown.values::<i64>().iter().map(i64::to_string).collect(),
    };
    if items.iter().all(|item| *item == items[0]) {
        items.truncate(1);
    }
    join(items)
}

fn checksum(tensor: &Tensor) -> u32 {
    let of_numbers = crc32c::crc32c(&tensor.bytes());
    tensor
        .strings()
        .iter()
        .fold(of_numbers, |sum, string| crc32c::crc32c_append(sum, string))
}

fn options(op: &Op) -> String {
    let is_default = |name: &str, attr: &Attr| {
        op.code
            .fields()
            .iter()
            .any(|field| field.name == name && *attr == Attr::Int(field.default))
    };
    let set = op
        .attrs
        .iter()
        .filter(|(name, attr)| !is_default(name, attr));
    set.map(|(name, attr)| format!(" {name}={}", option_value(op.code, name, attr)))
        .collect()
}

pub fn option_value(code: Code, name: &str, attr: &Attr) -> String {
    let value_names = code
        .fields()
        .iter()
        .find(|field| field.name == name)
        .map_or(&[][..], |field| field.value_names);
    match attr {
        Attr::Int(value) => value_names
            .get(*value as usize)
            .map_or(value.to_string(), ToString::to_string),
        Attr::Float(value) => format!("{value:?}"),
        Attr::Ints(values) => format!("{values:?}"),
        Attr::Floats(values) => format!("{values:?}"),
        Attr::Bytes(bytes) => quoted(bytes),
    }
}

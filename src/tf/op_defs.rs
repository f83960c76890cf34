//! What TensorFlow's ops return, from `schema/tensorflow_ops.txt`, for graphs that carry no op list.

use super::proto::{ArgDef, OpDef};
use super::tensor;
use std::sync::LazyLock;

static LINES: LazyLock<Vec<&str>> = LazyLock::new(|| {
    include_str!("../../schema/tensorflow_ops.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect()
});

/// The words after the op's name.
fn entry(op: &str) -> Option<impl Iterator<Item = &'static str>> {
    let index = LINES
        .binary_search_by(|line| line.split(' ').next().unwrap_or(line).cmp(op))
        .ok()?;
    Some(LINES[index].split(' ').skip(1))
}

pub fn flex_has(op: &str) -> bool {
    entry(op).is_some_and(|mut words| words.next() == Some("flex"))
}

pub fn find(op: &str) -> Option<OpDef> {
    Some(OpDef {
        name: op.into(),
        output_arg: entry(op)?.skip(1).map(result).collect(),
        ..OpDef::default()
    })
}

/// A result reads `name:T`, `name:T*N`, `name:[T]` or `name:=int32`, where `T` and `N` are attributes.
fn result(word: &str) -> ArgDef {
    let (name, ty) = word.split_once(':').unwrap_or(("", word));
    let (ty, count) = ty.split_once('*').unwrap_or((ty, ""));
    let mut result = ArgDef {
        name: name.into(),
        number_attr: count.into(),
        ..ArgDef::default()
    };
    if let Some(dtype) = ty.strip_prefix('=') {
        result.r#type = (1..24)
            .find(|&number| tensor::dtype(number).is_ok_and(|found| found.name() == dtype))
            .unwrap_or(0);
    } else if let Some(list) = ty.strip_prefix('[') {
        result.type_list_attr = list.trim_end_matches(']').into();
    } else {
        result.type_attr = ty.into();
    }
    result
}

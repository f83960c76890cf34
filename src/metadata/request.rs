//! The user's JSON and label files, checked as far as they can be without the model.

use super::inputs::is_image;
use super::json::{Node, read_text};
use super::port::Port;
use super::{Metadata, Origin};
use crate::data::Preprocessing;
use crate::error::{error, printable};
use crate::ir::Module;
use anyhow::{Context, Result};
use serde_json::{Map, Value};
use std::path::Path;

pub const ABOUT: [&str; 5] = ["name", "description", "version", "author", "license"];
/// These may also stand at the top, for the one input or output that they can mean.
const INPUT_KEYS: [&str; 5] = ["content", "mean", "std", "sample_rate", "channels"];
const OUTPUT_KEYS: [&str; 4] = ["labels", "display_names", "score_threshold", "box_order"];
const EDGES: [&str; 4] = ["left", "top", "right", "bottom"];
const CONTENTS: [(&str, Content); 3] = [
    ("image", Content::Image),
    ("audio", Content::Audio),
    ("feature", Content::Feature),
];
const BYTE_ORDER_MARK: char = '\u{feff}';
const LINE_BREAKS: [char; 2] = ['\n', '\r'];

/// A value, and its path in the JSON, for messages.
#[derive(Clone)]
pub struct Given<T> {
    pub key: String,
    pub value: T,
}

impl<T> Given<T> {
    pub fn error(&self, problem: impl std::fmt::Display) -> anyhow::Error {
        error!(InvalidOptions, "'{}': {problem}", printable(&self.key))
    }

    pub(super) fn with<U>(&self, value: U) -> Given<U> {
        Given {
            key: self.key.clone(),
            value,
        }
    }
}

pub struct Request {
    /// The file or the flag.
    pub(super) origin: String,
    pub(super) about: Map<String, Value>,
    pub(super) any_input: Input,
    pub(super) any_output: Output,
    pub(super) inputs: Vec<Given<(String, Input)>>,
    pub(super) outputs: Vec<Given<(String, Output)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Image,
    Audio,
    Feature,
}

#[derive(Clone, Default)]
pub struct Input {
    pub description: Option<String>,
    pub content: Option<Given<Content>>,
    pub mean: Option<Given<Vec<f32>>>,
    pub std: Option<Given<Vec<f32>>>,
    pub sample_rate: Option<Given<u32>>,
    pub channels: Option<Given<u32>>,
}

/// A detector's outputs, in the order of the post-processing op's.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Boxes,
    Classes,
    Scores,
    Count,
}

impl Role {
    pub const ALL: [Role; 4] = [Role::Boxes, Role::Classes, Role::Scores, Role::Count];

    /// Its name in the JSON.
    pub fn key(self) -> &'static str {
        match self {
            Role::Boxes => "boxes",
            Role::Classes => "classes",
            Role::Scores => "scores",
            Role::Count => "count",
        }
    }
}

pub type Labels = Given<Vec<String>>;

#[derive(Clone, Default)]
pub struct Output {
    pub description: Option<String>,
    pub role: Option<Given<Role>>,
    pub labels: Option<Labels>,
    /// By locale.
    pub display_names: Option<Given<Vec<(String, Labels)>>>,
    pub score_threshold: Option<Given<f32>>,
    /// Where each of [`EDGES`] is.
    pub box_order: Option<Given<[usize; 4]>>,
}

fn takes_only_an_image(module: &Module) -> bool {
    matches!(&Port::inputs(module)[..], [only] if is_image(only))
}

impl Request {
    /// What it says of the model's one input that takes images or sound.
    pub fn preprocessing(&self) -> Preprocessing {
        let named = self.inputs.iter().map(|given| &given.value.1);
        let mut inputs = named.chain([&self.any_input]);
        let mean_and_std =
            |input: &Input| Some([input.mean.clone()?.value, input.std.clone()?.value]);
        Preprocessing {
            mean_and_std: inputs.clone().find_map(mean_and_std),
            channels: inputs
                .clone()
                .find_map(|input| Some(input.channels.as_ref()?.value)),
            sample_rate: inputs.find_map(|input| Some(input.sample_rate.as_ref()?.value)),
            ..Preprocessing::default()
        }
    }

    /// States how the pictures of the calibration were read, for a model whose only input is an image. Keys that are given come first.
    pub fn assume_normalization(&mut self, mean: &[f32], std: &[f32], module: &Module) {
        let named = self.inputs.iter().map(|given| &given.value.1);
        let is_described = |input: &Input| {
            let is_other_content = input
                .content
                .as_ref()
                .is_some_and(|given| given.value != Content::Image);
            is_other_content
                || input.mean.is_some()
                || input.std.is_some()
                || input.sample_rate.is_some()
        };
        if named.chain([&self.any_input]).any(is_described) || !takes_only_an_image(module) {
            return;
        }
        let given = |value: &[f32]| {
            Some(Given {
                key: "--normalize".into(),
                value: value.to_vec(),
            })
        };
        self.any_input.mean = given(mean);
        self.any_input.std = given(std);
    }

    pub fn read(Metadata(origin): &Metadata) -> Result<Request> {
        let working_folder = Path::new("");
        match origin {
            Origin::File(path) => {
                let origin = path.display().to_string();
                let folder = path.parent().unwrap_or(working_folder);
                Request::parse(&origin, &read_text(path)?, folder).context(origin)
            }
            Origin::Json(text) => {
                let origin = String::from("--metadata");
                let text = text.trim_start_matches(BYTE_ORDER_MARK);
                Request::parse(&origin, text, working_folder).context(origin)
            }
        }
    }

    /// Label files are looked for in `folder`.
    fn parse(origin: &str, text: &str, folder: &Path) -> Result<Request> {
        let json = parse_object(text)?;
        let top = Node {
            key: String::new(),
            value: &json,
        };
        top.allow(&[&ABOUT, &INPUT_KEYS, &OUTPUT_KEYS, &["inputs", "outputs"]])?;

        Ok(Request {
            origin: origin.into(),
            about: about(&top)?,
            any_input: input(&top, None)?,
            any_output: output(&top, None, folder)?,
            inputs: named_inputs(&top)?,
            outputs: named_outputs(&top, folder)?,
        })
    }
}

fn parse_object(text: &str) -> Result<Value> {
    const EXAMPLE: &str = r#"{"labels": "labels.txt"}"#;
    match serde_json::from_str::<Value>(text) {
        Ok(json) if json.is_object() => Ok(json),
        Ok(_) => Err(error!(
            InvalidOptions,
            "it must hold an object, such as {EXAMPLE}"
        )),
        Err(cause) => Err(error!(
            InvalidOptions,
            "it is not JSON: {cause}\nfor a file of labels, give {EXAMPLE}"
        )),
    }
}

fn about(top: &Node) -> Result<Map<String, Value>> {
    let mut about = Map::new();
    for key in ABOUT {
        if let Some(node) = top.child(key) {
            about.insert(key.into(), node.text()?.into());
        }
    }
    Ok(about)
}

fn named_inputs(top: &Node) -> Result<Vec<Given<(String, Input)>>> {
    let Some(section) = top.child("inputs") else {
        return Ok(Vec::new());
    };

    let mut inputs = Vec::new();
    for (name, node) in section.members()? {
        node.allow(&[&["description"], &INPUT_KEYS])?;
        let input = input(&node, description(&node)?)?;
        inputs.push(node.with((name, input)));
    }
    Ok(inputs)
}

fn named_outputs(top: &Node, folder: &Path) -> Result<Vec<Given<(String, Output)>>> {
    let Some(section) = top.child("outputs") else {
        return Ok(Vec::new());
    };

    let mut outputs = Vec::new();
    for (name, node) in section.members()? {
        node.allow(&[&["description", "role"], &OUTPUT_KEYS])?;
        let output = output(&node, description(&node)?, folder)?;
        outputs.push(node.with((name, output)));
    }
    Ok(outputs)
}

fn description(node: &Node) -> Result<Option<String>> {
    node.child("description")
        .map(|node| node.text())
        .transpose()
}

/// The caller reads the description, since the one at the top is the model's.
fn input(node: &Node, description: Option<String>) -> Result<Input> {
    Ok(Input {
        description,
        content: node.get("content", |node| node.choice(&CONTENTS))?,
        mean: node.get("mean", Node::numbers)?,
        std: node.get("std", deviations)?,
        sample_rate: node.get("sample_rate", Node::count)?,
        channels: node.get("channels", Node::count)?,
    })
}

fn output(node: &Node, description: Option<String>, folder: &Path) -> Result<Output> {
    let roles = Role::ALL.map(|role| (role.key(), role));
    Ok(Output {
        description,
        role: node.get("role", |node| node.choice(&roles))?,
        labels: node.get("labels", |node| labels(node, folder))?,
        display_names: node.get("display_names", |node| display_names(node, folder))?,
        score_threshold: node.get("score_threshold", Node::number)?,
        box_order: node.get("box_order", box_order)?,
    })
}

fn deviations(node: &Node) -> Result<Vec<f32>> {
    let deviations = node.numbers()?;
    if deviations.iter().any(|&deviation| deviation <= 0.0) {
        return Err(node.expected("above 0"));
    }
    Ok(deviations)
}

fn box_order(node: &Node) -> Result<[usize; 4]> {
    let wrong = || node.expected(&format!("{EDGES:?} in some order"));
    let given = node.value.as_array().ok_or_else(wrong)?;
    if given.len() != EDGES.len() {
        return Err(wrong());
    }

    let mut positions = [0; 4];
    for (position, edge) in positions.iter_mut().zip(EDGES) {
        *position = given
            .iter()
            .position(|name| name == edge)
            .ok_or_else(wrong)?;
    }
    Ok(positions)
}

fn display_names(node: &Node, folder: &Path) -> Result<Vec<(String, Labels)>> {
    let mut translations = Vec::new();
    for (locale, names) in node.members()? {
        if !is_locale(&locale) {
            return Err(names.error("the key must be a locale, such as fr or pt-BR"));
        }
        translations.push((locale, names.with(labels(&names, folder)?)));
    }
    Ok(translations)
}

fn is_locale(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    !text.is_empty() && text.chars().all(is_allowed)
}

fn labels(node: &Node, folder: &Path) -> Result<Vec<String>> {
    let labels = match node.value {
        Value::String(file) => labels_in_file(&folder.join(file))
            .with_context(|| format!("'{}'", printable(&node.key)))?,
        Value::Array(items) => labels_in_list(node, items)?,
        _ => {
            return Err(
                node.expected("a list of names, or the name of a file with one on each line")
            );
        }
    };

    if labels.is_empty() {
        return Err(node.error("it has no labels; give one for each class"));
    }
    Ok(labels)
}

fn labels_in_file(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let lines = text.trim_end().split_terminator(LINE_BREAKS);
    Ok(lines.map(|line| line.trim().into()).collect())
}

fn labels_in_list<'a>(list: &Node<'a>, items: &'a [Value]) -> Result<Vec<String>> {
    let mut labels = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let node = list.at(&index.to_string(), item);
        let label = node.text()?;
        if label.contains(LINE_BREAKS) {
            return Err(node.expected("one line"));
        }
        labels.push(label);
    }
    Ok(labels)
}

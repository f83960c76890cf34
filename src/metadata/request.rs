//! The user's JSON and label files, checked as far as they can be without the model.

use super::{Metadata, Origin};
use crate::error::{error, printable, suggestion};
use anyhow::{Context, Result};
use serde_json::{Map, Value};
use std::path::Path;

pub const ABOUT: [&str; 5] = ["name", "description", "version", "author", "license"];
/// These may also stand at the top, for the one input or output that they can mean.
const INPUT_KEYS: [&str; 5] = ["content", "mean", "std", "sample_rate", "channels"];
const OUTPUT_KEYS: [&str; 4] = ["labels", "display_names", "score_threshold", "box_order"];
const EDGES: [&str; 4] = ["left", "top", "right", "bottom"];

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

    fn with<U>(&self, value: U) -> Given<U> {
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

impl Request {
    pub fn read(Metadata(origin): &Metadata) -> Result<Request> {
        let (origin, text, folder) = match origin {
            Origin::File(path) => (path.display().to_string(), read_text(path)?, path.parent()),
            Origin::Json(text) => (
                "--metadata".into(),
                text.trim_start_matches('\u{feff}').into(),
                None,
            ),
        };
        Request::parse(origin.clone(), &text, folder.unwrap_or(Path::new(""))).context(origin)
    }

    fn parse(origin: String, text: &str, folder: &Path) -> Result<Request> {
        let json: Value = serde_json::from_str(text).map_err(|cause| {
            error!(
                InvalidOptions,
                "it is not JSON: {cause}\nfor a file of labels, give {{\"labels\": \"labels.txt\"}}"
            )
        })?;
        if !json.is_object() {
            return Err(error!(
                InvalidOptions,
                "it must hold an object, such as {{\"labels\": \"labels.txt\"}}"
            ));
        }
        let top = Node {
            key: String::new(),
            value: &json,
        };
        top.allow(&[&ABOUT, &INPUT_KEYS, &OUTPUT_KEYS, &["inputs", "outputs"]])?;
        let about = ABOUT
            .iter()
            .filter_map(|&key| Some(top.child(key)?.text().map(|text| (key.into(), text.into()))));
        let named = |key| top.child(key).map_or(Ok(Vec::new()), |node| node.members());
        let input = |(name, node): (String, Node)| {
            node.allow(&[&["description"], &INPUT_KEYS])?;
            Ok(node.with((
                name,
                Input {
                    description: node.description()?,
                    ..node.input()?
                },
            )))
        };
        let output = |(name, node): (String, Node)| {
            node.allow(&[&["description", "role"], &OUTPUT_KEYS])?;
            Ok(node.with((
                name,
                Output {
                    description: node.description()?,
                    ..node.output(folder)?
                },
            )))
        };
        Ok(Request {
            origin,
            about: about.collect::<Result<_>>()?,
            any_input: top.input()?,
            any_output: top.output(folder)?,
            inputs: named("inputs")?
                .into_iter()
                .map(input)
                .collect::<Result<_>>()?,
            outputs: named("outputs")?
                .into_iter()
                .map(output)
                .collect::<Result<_>>()?,
        })
    }
}

type Node<'a> = Given<&'a Value>;

impl<'a> Node<'a> {
    fn at(&self, key: &str, value: &'a Value) -> Node<'a> {
        Node {
            key: if self.key.is_empty() {
                key.into()
            } else {
                format!("{}.{key}", self.key)
            },
            value,
        }
    }

    fn child(&self, key: &str) -> Option<Node<'a>> {
        self.value
            .get(key)
            .filter(|value| !value.is_null())
            .map(|value| self.at(key, value))
    }

    fn get<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&Node<'a>) -> Result<T>,
    ) -> Result<Option<Given<T>>> {
        self.child(key)
            .map(|node| Ok(node.with(parse(&node)?)))
            .transpose()
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        self.error(format!("it must be {what}, not {}", self.value))
    }

    fn members(&self) -> Result<Vec<(String, Node<'a>)>> {
        let object = self
            .value
            .as_object()
            .ok_or_else(|| self.expected("an object, in braces"))?;
        Ok(object
            .iter()
            .map(|(key, value)| (key.clone(), self.at(key, value)))
            .collect())
    }

    fn allow(&self, keys: &[&[&str]]) -> Result<()> {
        let keys = keys.concat();
        let unknown = self
            .members()?
            .into_iter()
            .find(|(key, _)| !keys.contains(&key.as_str()));
        unknown.map_or(Ok(()), |(key, node)| {
            let nearest = suggestion(&key, keys.iter().copied());
            Err(node.error(format!(
                "there is no such key; the keys here are {}{nearest}",
                keys.join(", ")
            )))
        })
    }

    fn input(&self) -> Result<Input> {
        let contents = [
            ("image", Content::Image),
            ("audio", Content::Audio),
            ("feature", Content::Feature),
        ];
        let divisors = |node: &Node| {
            Some(node.numbers()?)
                .filter(|all| all.iter().all(|&std| std > 0.0))
                .ok_or_else(|| node.expected("above 0"))
        };
        Ok(Input {
            description: None,
            content: self.get("content", |node| node.choice(&contents))?,
            mean: self.get("mean", Node::numbers)?,
            std: self.get("std", divisors)?,
            sample_rate: self.get("sample_rate", Node::count)?,
            channels: self.get("channels", Node::count)?,
        })
    }

    fn output(&self, folder: &Path) -> Result<Output> {
        let translation = |(locale, node): (String, Node)| {
            if locale.is_empty()
                || !locale
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            {
                return Err(node.error("the key must be a locale, such as fr or pt-BR"));
            }
            Ok((locale, node.with(node.labels(folder)?)))
        };
        Ok(Output {
            description: None,
            role: self.get("role", |node| {
                node.choice(&Role::ALL.map(|role| (role.key(), role)))
            })?,
            labels: self.get("labels", |node| node.labels(folder))?,
            display_names: self.get("display_names", |node| {
                node.members()?.into_iter().map(translation).collect()
            })?,
            score_threshold: self.get("score_threshold", |node| {
                finite(node.value).ok_or_else(|| node.expected("a number"))
            })?,
            box_order: self.get("box_order", Node::box_order)?,
        })
    }

    fn description(&self) -> Result<Option<String>> {
        self.child("description")
            .map(|node| node.text())
            .transpose()
    }

    fn text(&self) -> Result<String> {
        self.value
            .as_str()
            .map(Into::into)
            .ok_or_else(|| self.expected("text, in quotes"))
    }

    fn count(&self) -> Result<u32> {
        let count = self
            .value
            .as_u64()
            .and_then(|count| u32::try_from(count).ok())
            .filter(|&count| count > 0);
        count.ok_or_else(|| self.expected("a whole number above 0"))
    }

    fn numbers(&self) -> Result<Vec<f32>> {
        let items = self
            .value
            .as_array()
            .map_or(std::slice::from_ref(self.value), Vec::as_slice);
        let numbers = items
            .iter()
            .map(finite)
            .collect::<Option<Vec<_>>>()
            .filter(|numbers| !numbers.is_empty());
        numbers.ok_or_else(|| self.expected("a number, or a list with one for each channel"))
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let names = || {
            choices
                .iter()
                .map(|choice| format!("\"{}\"", choice.0))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let chosen = choices.iter().find(|choice| self.value == choice.0);
        chosen
            .map(|choice| choice.1)
            .ok_or_else(|| self.expected(&format!("one of {}", names())))
    }

    fn box_order(&self) -> Result<[usize; 4]> {
        let edges = self.value.as_array().filter(|edges| edges.len() == 4);
        let positions = EDGES
            .iter()
            .map(|edge| edges?.iter().position(|given| given == edge));
        let positions = positions
            .collect::<Option<Vec<_>>>()
            .and_then(|positions| positions.try_into().ok());
        positions.ok_or_else(|| self.expected(&format!("{EDGES:?} in some order")))
    }

    fn labels(&self, folder: &Path) -> Result<Vec<String>> {
        let labels: Vec<String> = match self.value {
            Value::String(file) => {
                let text = read_text(&folder.join(file))
                    .with_context(|| format!("'{}'", printable(&self.key)))?;
                let text = text.replace("\r\n", "\n");
                text.trim_end()
                    .split_terminator(['\n', '\r'])
                    .map(|line| line.trim().into())
                    .collect()
            }
            Value::Array(items) => {
                let label = |(index, item)| {
                    let node = self.at(&format!("{index}"), item);
                    Some(node.text()?)
                        .filter(|text| !text.contains(['\n', '\r']))
                        .ok_or_else(|| node.expected("one line"))
                };
                items.iter().enumerate().map(label).collect::<Result<_>>()?
            }
            _ => {
                return Err(
                    self.expected("a list of names, or the name of a file with one on each line")
                );
            }
        };
        Some(labels)
            .filter(|labels| !labels.is_empty())
            .ok_or_else(|| self.error("it has no labels; give one for each class"))
    }
}

fn finite(value: &Value) -> Option<f32> {
    value
        .as_f64()
        .map(|number| number as f32)
        .filter(|number| number.is_finite())
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = crate::files::map(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(error!(
            InvalidOptions,
            "{} is not Unicode text; save it as UTF-8",
            path.display()
        ));
    }
    Ok(text.into_owned())
}

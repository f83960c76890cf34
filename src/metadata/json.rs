//! Typed access to the user's JSON, with errors that say where in it they are.

use super::request::Given;
use crate::error::{error, suggestion};
use anyhow::Result;
use serde_json::Value;
use std::path::Path;

pub type Node<'a> = Given<&'a Value>;

impl<'a> Node<'a> {
    /// `value`, as the member `key` of this node.
    pub(super) fn at(&self, key: &str, value: &'a Value) -> Node<'a> {
        let key = if self.key.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.key)
        };
        Node { key, value }
    }

    /// A null counts as left out.
    pub(super) fn child(&self, key: &str) -> Option<Node<'a>> {
        match self.value.get(key)? {
            Value::Null => None,
            value => Some(self.at(key, value)),
        }
    }

    /// Parses the member `key`, if there is one.
    pub(super) fn get<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&Node<'a>) -> Result<T>,
    ) -> Result<Option<Given<T>>> {
        let Some(child) = self.child(key) else {
            return Ok(None);
        };
        Ok(Some(child.with(parse(&child)?)))
    }

    pub(super) fn expected(&self, what: &str) -> anyhow::Error {
        self.error(format!("it must be {what}, not {}", self.value))
    }

    pub(super) fn members(&self) -> Result<Vec<(String, Node<'a>)>> {
        let Some(object) = self.value.as_object() else {
            return Err(self.expected("an object, in braces"));
        };
        let members = object
            .iter()
            .map(|(key, value)| (key.clone(), self.at(key, value)));
        Ok(members.collect())
    }

    /// Refuses a member whose key is in none of the lists.
    pub(super) fn allow(&self, keys: &[&[&str]]) -> Result<()> {
        let keys = keys.concat();
        for (key, node) in self.members()? {
            if !keys.contains(&key.as_str()) {
                let known = keys.join(", ");
                let nearest = suggestion(&key, keys.iter().copied());
                return Err(node.error(format!(
                    "there is no such key; the keys here are {known}{nearest}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn text(&self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            _ => Err(self.expected("text, in quotes")),
        }
    }

    pub(super) fn count(&self) -> Result<u32> {
        match self.value.as_u64().map(u32::try_from) {
            Some(Ok(count)) if count > 0 => Ok(count),
            _ => Err(self.expected("a whole number above 0")),
        }
    }

    pub(super) fn number(&self) -> Result<f32> {
        finite(self.value).ok_or_else(|| self.expected("a number"))
    }

    /// A single number counts as a list of one.
    pub(super) fn numbers(&self) -> Result<Vec<f32>> {
        let items = match self.value {
            Value::Array(items) => items.as_slice(),
            single => std::slice::from_ref(single),
        };

        let numbers: Option<Vec<f32>> = items.iter().map(finite).collect();
        match numbers {
            Some(numbers) if !numbers.is_empty() => Ok(numbers),
            _ => Err(self.expected("a number, or a list with one for each channel")),
        }
    }

    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        for &(name, choice) in choices {
            if self.value == name {
                return Ok(choice);
            }
        }

        let names: Vec<_> = choices
            .iter()
            .map(|(name, _)| format!("\"{name}\""))
            .collect();
        Err(self.expected(&format!("one of {}", names.join(", "))))
    }
}

fn finite(value: &Value) -> Option<f32> {
    let number = value.as_f64()? as f32;
    number.is_finite().then_some(number)
}

pub fn read_text(path: &Path) -> Result<String> {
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

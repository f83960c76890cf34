//! A TensorFlow node as its lowering sees it.
//!
//! It notes which attributes the lowering reads, so that one which was overlooked is an error and not a wrong result.

use super::Item;
use crate::ir::Value;
use crate::tf::proto::attr_value::Value as Attr;
use crate::tf::{self, FromAttr};
use anyhow::{Result, anyhow};
use std::cell::Cell;

/// Attributes that repeat what the operands' types and number already say.
const IMPLIED_ATTRS: [&str; 8] = [
    "N",
    "Index",
    "SrcT",
    "U",
    "dtype",
    "index_type",
    "shape_type",
    "element_dtype",
];

/// Any attribute beyond these counts as unread.
const TRACKED_ATTRS: usize = u128::BITS as usize;

pub struct Node<'a> {
    pub definition: &'a tf::Node,
    items: &'a [Item],
    values: Vec<Value>,
    /// A bit per attribute.
    read: Cell<u128>,
}

impl<'a> Node<'a> {
    pub(super) fn new(definition: &'a tf::Node, items: &'a [Item], values: Vec<Value>) -> Self {
        Node {
            definition,
            items,
            values,
            read: Cell::new(0),
        }
    }

    pub fn op(&self) -> &str {
        &self.definition.op
    }

    fn wrong_arity(&self, expected: usize) -> anyhow::Error {
        anyhow!("it needs {expected} inputs, but has {}", self.items.len())
    }

    pub fn input(&self) -> Result<Value> {
        self.inputs().map(|[input]| input)
    }

    pub fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        self.values[..].try_into().map_err(|_| self.wrong_arity(N))
    }

    pub fn all_inputs(&self) -> &[Value] {
        &self.values
    }

    /// The inputs of a structural lowering.
    pub(super) fn items<const N: usize>(&self) -> Result<&'a [Item; N]> {
        self.items.try_into().map_err(|_| self.wrong_arity(N))
    }

    /// `N` inputs from `start` on, of a node that must have `total`.
    pub(super) fn items_at<const N: usize>(
        &self,
        start: usize,
        total: usize,
    ) -> Result<&'a [Item; N]> {
        if self.items.len() != total {
            return Err(self.wrong_arity(total));
        }
        let items = self.items.get(start..).and_then(<[Item]>::first_chunk);
        items.ok_or_else(|| self.wrong_arity(total))
    }

    pub(super) fn all_items(&self) -> &'a [Item] {
        self.items
    }

    pub fn attr<T: FromAttr>(&self, name: &str) -> Result<T> {
        self.mark_read(name);
        self.definition.attr(name)
    }

    /// `default` is TensorFlow's: exporters leave out the attributes that have it.
    pub fn attr_or<T: FromAttr>(&self, name: &str, default: T) -> Result<T> {
        self.mark_read(name);
        Ok(self.definition.optional_attr(name)?.unwrap_or(default))
    }

    /// A boolean attribute whose default is false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.attr_or(name, false)
    }

    pub fn text_or(&self, name: &str, default: &str) -> Result<String> {
        self.attr_or(name, default.into())
    }

    /// For a lowering that passes the attributes on as a whole.
    pub fn all_attrs(&self) -> &[tf::proto::AttrEntry] {
        self.read.set(u128::MAX);
        &self.definition.attrs
    }

    fn mark_read(&self, name: &str) {
        let mut tracked = self.definition.attrs.iter().take(TRACKED_ATTRS);
        if let Some(position) = tracked.position(|entry| entry.key == name) {
            self.read.set(self.read.get() | (1 << position));
        }
    }

    fn was_read(&self, position: usize) -> bool {
        position < TRACKED_ATTRS && self.read.get() & (1 << position) != 0
    }

    /// An attribute that may change the node's meaning, and that the lowering neither read nor listed in `ignored`.
    ///
    /// TensorFlow gives an attribute that it adds to an op a default that keeps the old behaviour, and that default is
    /// zero, false or empty. Such values are harmless, so that a newer exporter's files still convert.
    pub(super) fn unread_attr(&self, ignored: &[&str]) -> Option<&str> {
        for (position, entry) in self.definition.attrs.iter().enumerate() {
            if self.was_read(position) || is_blank(entry) {
                continue;
            }
            let name = entry.key.as_str();
            if !is_implied(name) && !ignored.contains(&name) {
                return Some(name);
            }
        }
        None
    }
}

fn is_blank(entry: &tf::proto::AttrEntry) -> bool {
    match entry.raw() {
        None | Some(Attr::I(0) | Attr::B(false)) => true,
        Some(Attr::S(text)) => text.is_empty(),
        Some(Attr::List(list)) => *list == Default::default(),
        _ => false,
    }
}

/// TensorFlow starts its private notes with an underscore, and the names of dtypes with `T`.
fn is_implied(name: &str) -> bool {
    name.starts_with(['_', 'T']) || IMPLIED_ATTRS.contains(&name)
}

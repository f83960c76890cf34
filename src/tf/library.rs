//! A model's functions, decoded when first called, and the definitions of its ops.

use super::proto::{self, ArgDef, AttrEntry, OpDef};
use super::{Function, Node, Shape, attr, effects, op_defs, raise, tensor};
use crate::error::printable;
use crate::ir::Type;
use crate::tensor::DType;
use anyhow::{Context, Result};
use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::sync::Arc;

/// More results than any real node has.
const MAX_RESULTS: i64 = 1 << 20;

#[derive(Default)]
pub struct Library {
    encoded: FxHashMap<String, Bytes>,
    decoded: RefCell<FxHashMap<String, Arc<Function>>>,
    /// The model's own op list, then whatever else was looked up.
    op_defs: RefCell<FxHashMap<String, Option<Arc<OpDef>>>>,
}

impl Library {
    pub fn new(functions: Vec<Bytes>, op_list: Vec<OpDef>) -> Result<Library> {
        let mut library = Library::default();
        for bytes in functions {
            let head =
                proto::FunctionHead::decode(bytes.clone()).context("a function is damaged")?;
            library
                .encoded
                .insert(head.signature.unwrap_or_default().name, bytes);
        }
        for op in op_list {
            library
                .op_defs
                .get_mut()
                .insert(op.name.clone(), Some(Arc::new(op)));
        }
        Ok(library)
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.encoded.contains_key(name)
    }

    pub fn function(&self, name: &str) -> Result<Arc<Function>> {
        if let Some(function) = self.decoded.borrow().get(name) {
            return Ok(function.clone());
        }
        let bytes = self
            .encoded
            .get(name)
            .with_context(|| format!("the model has no function '{}'", printable(name)))?;
        let function = self
            .decode(bytes)
            .with_context(|| format!("function '{}'", printable(name)))?;
        Ok(self.define(function))
    }

    fn decode(&self, bytes: &Bytes) -> Result<Function> {
        let mut function = Function::from_proto(proto::Function::decode(bytes.clone())?, self)?;
        effects::add_unlisted(&mut function);
        raise::raise_function(&mut function, self)?;
        Ok(function)
    }

    /// Adds a function under a name that no other has, and returns that name.
    pub fn define_anonymous(&self, function: Function) -> String {
        let name = format!("raised function {}", self.decoded.borrow().len());
        self.define(Function {
            name: name.clone(),
            ..function
        });
        name
    }

    fn define(&self, function: Function) -> Arc<Function> {
        let function = Arc::new(function);
        self.decoded
            .borrow_mut()
            .insert(function.name.clone(), function.clone());
        function
    }

    pub(super) fn op_def(&self, op: &str) -> Option<Arc<OpDef>> {
        if let Some(known) = self.op_defs.borrow().get(op) {
            return known.clone();
        }
        let of_function = |bytes: &Bytes| proto::Function::decode(bytes.clone()).ok()?.signature;
        let found = self
            .encoded
            .get(op)
            .and_then(of_function)
            .or_else(|| op_defs::find(op))
            .map(Arc::new);
        self.op_defs.borrow_mut().insert(op.into(), found.clone());
        found
    }

    pub fn flex_has(&self, op: &str) -> bool {
        op_defs::flex_has(op)
    }

    /// The node's attributes and the defaults that were stripped from it, sorted by name.
    pub fn attrs_with_defaults(&self, node: &Node) -> Vec<AttrEntry> {
        let mut attrs = node.attrs.clone();
        for declared in self.op_def(&node.op).iter().flat_map(|op| &op.attr) {
            if declared.default_value.is_some()
                && !attrs.iter().any(|entry| entry.key == declared.name)
            {
                attrs.push(AttrEntry {
                    key: declared.name.clone(),
                    value: declared.default_value.clone(),
                });
            }
        }
        attrs.sort_by(|a, b| a.key.cmp(&b.key));
        attrs
    }

    /// The flat index at which the result called `name` starts.
    pub fn result_offset(&self, node: &Node, name: &str) -> Option<usize> {
        let Some(op) = self.op_def(&node.op).filter(|op| op.output_arg.len() > 1) else {
            return Some(0);
        };
        let position = op
            .output_arg
            .iter()
            .position(|result| result.name == name)?;
        op.output_arg[..position]
            .iter()
            .map(|result| result_len(result, &node.attrs).ok())
            .sum()
    }

    /// The types of a node's results as far as the file declares them. `None` if nothing gives their dtypes.
    pub fn declared_types(&self, node: &Node) -> Option<Vec<Type>> {
        let shapes: Vec<Shape> = node.attr("_output_shapes").unwrap_or_default();
        let shapes = shapes.into_iter().chain(std::iter::repeat(Shape(None)));
        let dtypes = self.declared_dtypes(node).ok()?;
        Some(
            dtypes
                .into_iter()
                .zip(shapes)
                .map(|(dtype, shape)| shape.with_dtype(dtype))
                .collect(),
        )
    }

    fn declared_dtypes(&self, node: &Node) -> Result<Vec<DType>> {
        let Some(op) = self.op_def(&node.op) else {
            return node.attr("_output_types");
        };
        let attrs = self.attrs_with_defaults(node);
        let mut dtypes = Vec::new();
        for result in &op.output_arg {
            dtypes.extend(result_dtypes(result, &attrs)?);
        }
        Ok(dtypes)
    }
}

/// One named result may be a list of tensors.
fn result_len(result: &ArgDef, attrs: &[AttrEntry]) -> Result<usize> {
    if !result.type_list_attr.is_empty() {
        let dtypes: Option<Vec<DType>> = attr::find(attrs, &result.type_list_attr)?;
        return Ok(dtypes.unwrap_or_default().len());
    }
    if !result.number_attr.is_empty() {
        let count: Option<i64> = attr::find(attrs, &result.number_attr)?;
        return Ok(count.unwrap_or(0).clamp(0, MAX_RESULTS) as usize);
    }
    Ok(1)
}

fn result_dtypes(result: &ArgDef, attrs: &[AttrEntry]) -> Result<Vec<DType>> {
    if !result.type_list_attr.is_empty() {
        return attr::require(attrs, &result.type_list_attr);
    }
    let dtype = if result.type_attr.is_empty() {
        tensor::dtype(result.r#type)
    } else {
        attr::require(attrs, &result.type_attr)
    };
    Ok(vec![dtype?; result_len(result, attrs)?])
}

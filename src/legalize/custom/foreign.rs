//! Writes a node that has no lowering as a Flex op or a custom op, where the options allow.

use super::{attrs_as_map, emit};
use crate::error::{listed, unsupported};
use crate::flexbuffer::Flex;
use crate::ir::{Type, Value};
use crate::legalize::{Item, Scope};
use crate::tensor::DType;
use crate::tf::{self, proto};
use anyhow::Result;
use prost::Message;

impl Scope<'_, '_> {
    /// `None` where no rule of the caller's names the node's op.
    pub(in crate::legalize) fn apply_op_rule(
        &mut self,
        node: &tf::Node,
        items: &[Item],
    ) -> Option<Result<Vec<Item>>> {
        let (rule, library) = (
            self.cx
                .settings
                .rules
                .iter()
                .find(|rule| rule.matches_op(&node.op))?,
            &self.cx.program.library,
        );
        let (attrs, declared) = (
            library.attrs_with_defaults(node),
            library.declared_types(node),
        );
        let results = self
            .plain_inputs(items)
            .and_then(|inputs| rule.apply(&mut self.b, &inputs, &attrs, declared.as_deref()));
        Some(results.map(|results| results.into_iter().map(Item::Tensor).collect()))
    }

    pub(in crate::legalize) fn allows_foreign(&self, op: &str) -> bool {
        self.cx.settings.allow_custom_ops || self.takes_flex(op)
    }

    fn takes_flex(&self, op: &str) -> bool {
        self.cx.settings.allow_flex && self.cx.program.library.flex_has(op)
    }

    pub(in crate::legalize) fn emit_foreign(
        &mut self,
        node: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let (inputs, library) = (self.plain_inputs(items)?, &self.cx.program.library);
        let Some(types) = library
            .declared_types(node)
            .or_else(|| self.assumed_types(node))
        else {
            unsupported!(
                "the model does not say what it returns\ngive the node the attributes _output_types and _output_shapes"
            );
        };
        if types.iter().any(|ty| ty.dtype == DType::Resource) {
            unsupported!("it holds state that only TensorFlow can restore");
        }
        let attrs = library.attrs_with_defaults(node);
        let (name, options) = if self.takes_flex(&node.op) {
            (format!("Flex{}", node.op), flex_options(node, attrs))
        } else {
            let (options, left_out) = attrs_as_map(&attrs);
            if !left_out.is_empty() {
                self.cx.warnings.push(format!(
                    "{}: a flexbuffer cannot hold its attributes {}",
                    self.b.origin,
                    listed(left_out)
                ));
            }
            (node.op.to_string(), options)
        };
        Ok(emit(&mut self.b, &name, &inputs, options.encode(), types)?
            .into_iter()
            .map(Item::Tensor)
            .collect())
    }

    /// By TensorFlow's convention, an op's results have the type in its attribute `T`.
    fn assumed_types(&mut self, node: &tf::Node) -> Option<Vec<Type>> {
        let (dtype, shapes): (DType, _) = (
            node.attr("T").ok()?,
            node.attr("_output_shapes").unwrap_or(vec![tf::Shape(None)]),
        );
        self.cx.warnings.push(format!(
            "{}: its results are taken to be {dtype}, since it has no _output_types",
            self.b.origin
        ));
        Some(shapes.iter().map(|shape| shape.with_dtype(dtype)).collect())
    }

    fn plain_inputs(&mut self, items: &[Item]) -> Result<Vec<Value>> {
        let plain = |item: &Item| match item {
            Item::Tensor(value) => Ok(*value),
            _ => unsupported!("a custom or Flex op cannot take a variable, a table or a list"),
        };
        items.iter().map(plain).collect()
    }
}

/// The op's name and its NodeDef, which needs an input name, though an empty one, for each operand.
fn flex_options(node: &tf::Node, mut attr: Vec<proto::AttrEntry>) -> Flex {
    attr.retain(|entry| !entry.key.starts_with('_'));
    let definition = proto::Node {
        name: String::new(),
        op: node.op.to_string(),
        input: vec![String::new(); node.inputs.len()],
        attr,
    };
    Flex::Vector(vec![
        Flex::String(node.op.as_bytes().into()),
        Flex::String(definition.encode_to_vec()),
    ])
}

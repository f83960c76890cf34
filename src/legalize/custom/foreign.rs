//! Writes a node that has no lowering as a Flex op or a custom op, where the options allow.

use super::{attrs, emit, keep_for_effect, tensor_items};
use crate::diagnostic::diagnostic;
use crate::error::{listed, unsupported};
use crate::flexbuffer::Flex;
use crate::ir::{Type, Value};
use crate::legalize::failure::WayOut;
use crate::legalize::{Item, Scope};
use crate::tensor::DType;
use crate::tf::{self, proto};
use anyhow::Result;
use prost::Message;

impl Scope<'_, '_> {
    /// Lowers `node` by the user's rule for its op. `None` where there is no such rule.
    pub(in crate::legalize) fn apply_op_rule(
        &mut self,
        node: &tf::Node,
        items: &[Item],
    ) -> Option<Result<Vec<Item>>> {
        let rules = &self.cx.settings.rules;
        let rule = rules.iter().find(|rule| rule.matches_op(&node.op))?;

        let attrs = self.cx.program.library.attrs_with_defaults(node);
        let declared = self.cx.program.declared_types(node);
        let results = plain_inputs(items)
            .and_then(|inputs| rule.apply(&mut self.b, &inputs, &attrs, declared.as_deref()));
        Some(results.map(|results| self.stand_for(node, results)))
    }

    /// The items for the `results` of a custom op that has taken the place of `node`, and so has its effect.
    pub(super) fn stand_for(&mut self, node: &tf::Node, results: Vec<Value>) -> Vec<Item> {
        if self.cx.program.library.has_effect(node) {
            keep_for_effect(&mut self.b, &results);
        }
        tensor_items(results)
    }

    /// Whether the options let a node of `op` leave as a Flex op or a custom op.
    pub(in crate::legalize) fn allows_foreign(&self, op: &str) -> bool {
        self.cx.settings.allow_custom_ops || self.takes_flex(op)
    }

    fn takes_flex(&self, op: &str) -> bool {
        let settings = self.cx.settings;
        settings.allow_flex && self.cx.program.library.flex_has(op)
            || settings.flex_ops.iter().any(|own| own == op)
    }

    /// What [`Scope::emit_foreign`] could make of the node, if the options allowed it.
    pub(in crate::legalize) fn way_out(&self, node: &tf::Node, items: &[Item]) -> WayOut {
        let takes_tensors = items
            .iter()
            .all(|item| matches!(item, Item::Tensor(_) | Item::Failed(_)));
        let gives_tensors = match self.cx.program.declared_types(node) {
            Some(types) => types.iter().all(|ty| ty.dtype != DType::Resource),
            None => node.attr::<DType>("T").is_ok(),
        };
        match takes_tensors && gives_tensors {
            false => WayOut::None,
            true if self.cx.program.library.flex_has(&node.op) => WayOut::Flex,
            true => WayOut::CustomOp,
        }
    }

    /// Emits `node` as a Flex op where that is allowed and Flex has its kernel, and else as a custom op.
    pub(in crate::legalize) fn emit_foreign(
        &mut self,
        node: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let inputs = plain_inputs(items)?;
        let types = self.foreign_types(node)?;
        let attrs = self.cx.program.library.attrs_with_defaults(node);

        let results = if self.takes_flex(&node.op) {
            let name = format!("Flex{}", node.op);
            let options = flex_options(node, attrs);
            emit(&mut self.b, &name, &inputs, options.encode(), types)?
        } else {
            let options = self.custom_options(&attrs);
            emit(&mut self.b, &node.op, &inputs, options.encode(), types)?
        };
        Ok(self.stand_for(node, results))
    }

    /// The types of the node's results.
    fn foreign_types(&mut self, node: &tf::Node) -> Result<Vec<Type>> {
        let declared = self.cx.program.declared_types(node);
        let Some(types) = declared.or_else(|| self.assumed_types(node)) else {
            unsupported!(
                "the model does not say what it returns\ngive the node the attributes _output_types and _output_shapes"
            );
        };
        if types.iter().any(|ty| ty.dtype == DType::Resource) {
            unsupported!("it holds state that only TensorFlow can restore");
        }
        Ok(types)
    }

    /// By TensorFlow's convention, an op's results have the type in its attribute `T`.
    fn assumed_types(&mut self, node: &tf::Node) -> Option<Vec<Type>> {
        let dtype: DType = node.attr("T").ok()?;
        let shapes = node.attr("_output_shapes").unwrap_or(vec![tf::Shape(None)]);
        self.cx.warnings.push(diagnostic!(
            ForeignOp,
            "{}: its results are taken to be {dtype}, since it has no _output_types",
            self.b.origin
        ));
        let trust = self.cx.program.shape_trust;
        let types = shapes.iter().map(|shape| shape.with_dtype(dtype));
        Some(types.map(|ty| trust.applied_to(ty)).collect())
    }

    fn custom_options(&mut self, entries: &[proto::AttrEntry]) -> Flex {
        let attrs::FlexAttrs { map, left_out } = attrs::to_flex(entries);
        if !left_out.is_empty() {
            self.cx.warnings.push(diagnostic!(
                ForeignOp,
                "{}: a flexbuffer cannot hold its attributes {}",
                self.b.origin,
                listed(left_out)
            ));
        }
        map
    }
}

fn plain_inputs(items: &[Item]) -> Result<Vec<Value>> {
    let mut inputs = Vec::new();
    for item in items {
        let Item::Tensor(value) = item else {
            unsupported!("a custom or Flex op cannot take a variable, a table or a list")
        };
        inputs.push(*value);
    }
    Ok(inputs)
}

/// The op's name and its NodeDef, which needs an input name, though an empty one, for each operand.
fn flex_options(node: &tf::Node, mut attr: Vec<proto::AttrEntry>) -> Flex {
    attr.retain(|entry| !attrs::is_internal(entry));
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

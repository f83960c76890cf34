//! Decides how one node is lowered: by the user's rule, by its row in the registry, or as a Flex or custom op.

use super::failure::{FailureId, Problem};
use super::node::Node;
use super::registry::{self, Lower, Lowering};
use super::{Item, Scope};
use crate::diagnostic::diagnostic;
use crate::error::{ErrorKind, kind_of, printable, unsupported};
use crate::ir::{Value, attrs};
use crate::tf;
use anyhow::{Result, anyhow, bail};

impl Scope<'_, '_> {
    /// The node's results, or the failure that stands for them.
    pub(super) fn lower_node(
        &mut self,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>, FailureId> {
        let origin = self.b.origin.clone();
        let lowering = if self.cx.program.library.has_function(&definition.op) {
            Some(registry::direct_call())
        } else {
            registry::find(&definition.op).filter(|_| !super::state::wraps_strings(definition))
        };

        let problem = match self.try_lower(lowering, definition, items) {
            Ok(results) => return Ok(results),
            Err(problem) => problem,
        };
        let causes = items.iter().filter_map(Item::failure).collect();
        let failure = self.cx.failures.add(origin, problem, causes);

        if lowering.is_none_or(Lowering::is_structural) {
            self.note_lost_effect(failure, definition, items);
        }
        Err(failure)
    }

    /// A failed node that has an effect, or may change the state among its `items`, matters even if nothing reads it.
    pub(super) fn note_lost_effect(
        &mut self,
        failure: FailureId,
        definition: &tf::Node,
        items: &[Item],
    ) {
        let has_effect = self.cx.program.library.has_effect(definition);
        if has_effect {
            self.forget_initial_values(items);
        }
        if has_effect || items.iter().any(Item::is_state) {
            self.cx.failures.mark_needed(failure);
        }
    }

    fn try_lower(
        &mut self,
        lowering: Option<&Lowering>,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>, Problem> {
        if let Some(defect) = &definition.defect {
            return Err(Problem::Error(anyhow!("{defect}")));
        }

        let op = &definition.op;
        let has_rule = self
            .cx
            .settings
            .rules
            .iter()
            .any(|rule| rule.matches_op(op));
        if lowering.is_none() && !has_rule && !self.allows_foreign(op) {
            return Err(Problem::UnknownOp {
                op: op.clone(),
                way_out: self.way_out(definition, items),
            });
        }

        let has_failed_input = items.iter().any(|item| item.failure().is_some());
        if has_failed_input && !lowering.is_some_and(|lowering| lowering.takes_failures) {
            return Err(Problem::Inherited);
        }

        let results = match self.apply_op_rule(definition, items) {
            Some(results) => results,
            None => self.apply_or_pass_on(lowering, definition, items),
        };
        results.map_err(Problem::Error)
    }

    /// Builtins are used wherever they suffice, whatever else the settings allow.
    fn apply_or_pass_on(
        &mut self,
        lowering: Option<&Lowering>,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let Some(lowering) = lowering else {
            return self.emit_foreign(definition, items);
        };
        let may_be_foreign = self.allows_foreign(&definition.op) && !lowering.is_structural();
        if may_be_foreign && self.cx.settings.foreign_nodes.contains(&self.b.origin) {
            return self.emit_foreign(definition, items);
        }

        match self.apply(lowering, definition, items) {
            Err(error) if may_be_foreign && kind_of(&error) == ErrorKind::Unsupported => {
                self.warn_of_foreign_op(&error);
                self.emit_foreign(definition, items)
            }
            results => results,
        }
    }

    fn warn_of_foreign_op(&mut self, error: &anyhow::Error) {
        let message = error.to_string();
        let reason = message.lines().next().unwrap_or("");
        let warning = diagnostic!(ForeignOp, "{} is no builtin: {reason}", self.b.origin);
        self.cx.warnings.push(warning);
    }

    fn apply(
        &mut self,
        lowering: &Lowering,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let mut values = Vec::new();
        if !lowering.is_structural() {
            if matches!(
                definition.optional_attr("T"),
                Ok(Some(crate::tensor::DType::Variant))
            ) {
                return self.apply_to_variants(definition, items);
            }
            for item in items {
                values.push(self.tensor(item)?);
            }
        }
        let node = Node::new(definition, items, values);

        let results = match lowering.lower {
            Lower::Direct(code) => {
                let result = self.b.emit(code, node.all_inputs(), attrs![])?;
                vec![Item::Tensor(result)]
            }
            Lower::One(lower) => vec![Item::Tensor(lower(&mut self.b, &node)?)],
            Lower::Several(lower) => {
                let results = lower(&mut self.b, &node)?;
                results.into_iter().map(Item::Tensor).collect()
            }
            Lower::Structural(lower) => lower(self, &node)?,
        };

        if let Some(name) = node.unread_attr(lowering.ignored_attrs) {
            unsupported!(
                "tf2lite does not implement its attribute '{}'",
                printable(name)
            );
        }
        Ok(results)
    }

    /// The item as a value of the graph. A variable stands for its content, as a TF1 reference variable does.
    pub(super) fn tensor(&mut self, item: &Item) -> Result<Value> {
        match item {
            Item::Tensor(value) => Ok(*value),
            Item::Variable(variable) => self.read_variable(*variable),
            Item::Failed(failure) => {
                self.cx.failures.mark_needed(*failure);
                bail!("an input of it could not be converted")
            }
            Item::List(_) => unsupported!("a list cannot be used as a tensor\nstack it first"),
            Item::Array { .. } | Item::Table(_) | Item::Stack(_) => {
                unsupported!("a handle cannot be used as a tensor")
            }
        }
    }

    pub(super) fn tensors<const N: usize>(&mut self, items: &[Item; N]) -> Result<[Value; N]> {
        let mut values = [Value::ABSENT; N];
        for (value, item) in values.iter_mut().zip(items) {
            *value = self.tensor(item)?;
        }
        Ok(values)
    }
}

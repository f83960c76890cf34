//! Decides what a call of an annotated function becomes: one op, or its body.

use super::contracts::{self, Call};
use crate::error::unsupported;
use crate::ir::Type;
use crate::legalize::{Item, Scope};
use crate::tf::{self, Function};
use anyhow::Result;

impl Scope<'_, '_> {
    /// Lowers `caller`'s call of `function`.
    pub(in crate::legalize) fn call(
        &mut self,
        function: &Function,
        caller: &tf::Node,
        arguments: &[Item],
    ) -> Result<Vec<Item>> {
        let Some(annotation) = function.annotation() else {
            return self.inline(function, arguments);
        };
        let rule = self
            .cx
            .settings
            .rules
            .iter()
            .find(|rule| rule.matches_composite(&annotation.name));
        let contract = contracts::find(&annotation);
        if (rule.is_none() && contract.is_none())
            || arguments.iter().any(|item| item.failure().is_some())
        {
            return self.inline(function, arguments);
        }
        let subject = format!(
            "function '{}', annotated {}",
            function.name, annotation.name
        );
        if !self.cx.settings.composites {
            return self.inline_real_body(
                function,
                arguments,
                &format!("{subject}: it is not fused because of --no-composites"),
            );
        }
        let inputs = arguments
            .iter()
            .map(|item| self.tensor(item))
            .collect::<Result<Vec<_>>>()?;
        let body_types = self
            .body_types(function, arguments)
            .or_else(|| self.cx.program.library.declared_types(caller));
        let call = Call {
            annotation: &annotation,
            inputs: &inputs,
            result_count: function.results.len(),
            body_types,
        };
        let fused = match (rule, contract) {
            (Some(rule), _) => rule.apply(
                &mut self.b,
                &inputs,
                &annotation.attr,
                call.body_types.as_deref(),
            ),
            (None, contract) => contract.expect("one of the two was found")(&mut self.b, &call),
        };
        match fused.and_then(|results| call.expect_results(results.len()).map(|()| results)) {
            Ok(results) => Ok(results.into_iter().map(Item::Tensor).collect()),
            Err(error) => {
                let problem = format!("{subject}: {error:#}");
                let results = self.inline_real_body(function, arguments, &problem)?;
                self.cx
                    .warnings
                    .push(format!("{problem}; its body is converted instead"));
                Ok(results)
            }
        }
    }

    /// Exporters often give an annotated function a body that only returns constants of the right types.
    fn inline_real_body(
        &mut self,
        function: &Function,
        arguments: &[Item],
        problem: &str,
    ) -> Result<Vec<Item>> {
        let results = self.inline(function, arguments)?;
        let is_computed = |item: &Item| !matches!(item, Item::Tensor(value) if self.b.as_constant(*value).is_some());
        let reached = function.reachable(function.results.iter().map(|port| port.node), |_| false);
        if !reached[..function.arity].contains(&true) || !results.iter().any(is_computed) {
            unsupported!(
                "{problem}\nits body is a dummy that ignores the inputs, so there is nothing to convert in its place"
            );
        }
        Ok(results)
    }

    /// What the body would return for these arguments, if it converts.
    fn body_types(&mut self, function: &Function, arguments: &[Item]) -> Option<Vec<Type>> {
        let (attempt, mark) = (self.cx.begin_attempt(), self.b.op_capacity());
        let results = self.inline(function, arguments);
        let ty = |item: &Item| {
            if let Item::Tensor(value) = item {
                Some(self.b.ty(*value).clone())
            } else {
                None
            }
        };
        let types = results
            .ok()
            .and_then(|results| results.iter().map(ty).collect());
        self.b.ops_since(mark).rev().for_each(|op| self.b.erase(op));
        self.cx.discard(attempt);
        types
    }
}

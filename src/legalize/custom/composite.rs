//! Decides what a call of an annotated function, a *composite*, becomes: one op, or its body.
//!
//! The annotation is the function's `experimental_implements`. If a rule of the user's or a contract of tf2lite's knows
//! it, the call is fused into one op. Where that fails, the body is converted instead, unless it is only a dummy.

use super::contracts::{self, Call, Contract};
use super::{CustomOpRule, tensor_items};
use crate::diagnostic::diagnostic;
use crate::error::unsupported;
use crate::ir::{Type, Value};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::tf::{self, Function, FunctionRef};
use anyhow::Result;

/// What turns a call into one op.
enum Fusion<'a> {
    Rule(&'a CustomOpRule),
    Contract(Contract),
}

impl<'a> Fusion<'a> {
    /// The user's rules come first.
    fn find(rules: &'a [CustomOpRule], annotation: &FunctionRef) -> Option<Fusion<'a>> {
        let name = &annotation.name;
        match rules.iter().find(|rule| rule.matches_composite(name)) {
            Some(rule) => Some(Fusion::Rule(rule)),
            None => contracts::find(annotation).map(Fusion::Contract),
        }
    }

    fn emit(&self, b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
        let results = match self {
            Fusion::Rule(rule) => {
                let attrs = &call.annotation.attr;
                rule.apply(b, call.inputs, attrs, call.body_types.as_deref())?
            }
            Fusion::Contract(contract) => contract(b, call)?,
        };
        call.expect_results(results.len())?;
        Ok(results)
    }
}

impl Scope<'_, '_> {
    /// Lowers `caller`'s call of `function`.
    pub(in crate::legalize) fn call(
        &mut self,
        function: &Function,
        caller: &tf::Node,
        arguments: &[Item],
    ) -> Result<Vec<Item>> {
        let settings = self.cx.settings;
        let Some(annotation) = function.annotation() else {
            return self.inline(function, arguments);
        };
        let Some(fusion) = Fusion::find(&settings.rules, &annotation) else {
            return self.inline(function, arguments);
        };
        // The body may not need the argument that failed, but one op would.
        if arguments.iter().any(|item| item.failure().is_some()) {
            return self.inline(function, arguments);
        }

        let subject = format!(
            "function '{}', annotated {}",
            function.name, annotation.name
        );
        if !settings.composites {
            let problem = format!("{subject}: it is not fused because of --no-composites");
            return self.inline_real_body(function, arguments, &problem);
        }

        let mut inputs = Vec::new();
        for argument in arguments {
            inputs.push(self.tensor(argument)?);
        }
        let body_types = self
            .body_types(function, arguments)
            .or_else(|| self.cx.program.library.declared_types(caller));
        let call = Call {
            annotation: &annotation,
            inputs: &inputs,
            result_count: function.results.len(),
            body_types,
        };

        match fusion.emit(&mut self.b, &call) {
            Ok(results) => Ok(tensor_items(results)),
            Err(error) => {
                let problem = format!("{subject}: {error:#}");
                let results = self.inline_real_body(function, arguments, &problem)?;
                self.cx.warnings.push(diagnostic!(
                    CompositeNotFused,
                    "{problem}; its body is converted instead"
                ));
                Ok(results)
            }
        }
    }

    /// Inlines a function that is not fused because of `problem`.
    ///
    /// Exporters often give an annotated function a body that only returns constants of the right types. That is refused.
    fn inline_real_body(
        &mut self,
        function: &Function,
        arguments: &[Item],
        problem: &str,
    ) -> Result<Vec<Item>> {
        let results = self.inline(function, arguments)?;
        let is_constant = |item: &Item| match item {
            Item::Tensor(value) => self.b.as_constant(*value).is_some(),
            _ => false,
        };
        if !uses_an_argument(function) || results.iter().all(is_constant) {
            unsupported!(
                "{problem}\nits body is a dummy that ignores the inputs, so there is nothing to convert in its place"
            );
        }
        Ok(results)
    }

    /// What the body would return for these arguments, if it converts. Its ops are erased again.
    fn body_types(&mut self, function: &Function, arguments: &[Item]) -> Option<Vec<Type>> {
        let attempt = self.cx.begin_attempt();
        let mark = self.b.op_capacity();

        let results = self.inline(function, arguments).ok();
        let tensor_type = |item: &Item| match item {
            Item::Tensor(value) => Some(self.b.ty(*value).clone()),
            _ => None,
        };
        let types = results.and_then(|results| results.iter().map(tensor_type).collect());

        for op in self.b.ops_since(mark).rev() {
            self.b.erase(op);
        }
        self.cx.discard(attempt);
        types
    }
}

/// Whether any result depends on any argument. The arguments are a function's first nodes.
fn uses_an_argument(function: &Function) -> bool {
    let results = function.results.iter().map(|port| port.node);
    let is_reached = function.reachable(results, |_| false);
    is_reached[..function.arity].contains(&true)
}

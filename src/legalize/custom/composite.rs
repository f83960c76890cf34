//! Decides what a call of an annotated function, a *composite*, becomes: one op, or its body.
//!
//! The annotation is the function's `experimental_implements`. If a rule of the user's or a contract of tf2lite's knows
//! it, the call is fused into one op. Where that fails, or the op would not do what the body does, the body is converted
//! instead, unless it is only a dummy.

use super::CustomOpRule;
use super::contracts::{self, Call, Contract};
use super::trial::Verdict;
use crate::diagnostic::diagnostic;
use crate::error::{error, unsupported};
use crate::ir::{Type, Value};
use crate::legalize::failure::Problem;
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tf::{self, Function, FunctionRef};
use anyhow::{Result, bail, ensure};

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
            Fusion::Contract(contract) => (contract.emit)(b, call)?,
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
            .or_else(|| self.cx.program.declared_types(caller));
        let is_fed = |&input: &Value| self.cx.nesting == 0 && comes_from_input(&self.b, input);
        let call = Call {
            annotation: &annotation,
            inputs: &inputs,
            result_count: function.results.len(),
            body_types,
            are_fed: inputs.iter().map(is_fed).collect(),
            has_effect: self.cx.program.library.has_effect(caller),
        };

        let mark = self.b.op_capacity();
        match self.fuse(function, &fusion, &call, &subject) {
            Ok(results) => Ok(self.stand_for(caller, results)),
            Err(error) => {
                self.erase_since(mark);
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

    /// Emits the op, or tells why it cannot stand for `function`. `subject` names that in warnings.
    fn fuse(
        &mut self,
        function: &Function,
        fusion: &Fusion,
        call: &Call,
        subject: &str,
    ) -> Result<Vec<Value>> {
        let results = fusion.emit(&mut self.b, call)?;
        let Fusion::Contract(contract) = fusion else {
            return Ok(results);
        };

        if uses_an_argument(function) || call.has_effect {
            self.check_against_body(function, contract, call, subject)?;
        }
        for caveat in (contract.caveats)(call) {
            let warning = diagnostic!(ForeignOp, "{subject}: {caveat}");
            self.cx.warnings.push(warning);
        }
        Ok(results)
    }

    fn check_against_body(
        &mut self,
        function: &Function,
        contract: &Contract,
        call: &Call,
        subject: &str,
    ) -> Result<()> {
        match self.try_fusion(function, contract, call) {
            Verdict::Differs(difference) => bail!("{difference}"),
            Verdict::Unknown(reason) => {
                let problem = format!("the op cannot be compared with the body, as {reason:#}");
                ensure!(
                    self.cx.settings.allow_custom_ops,
                    "{problem} (--allow-custom-ops takes the annotation's word)"
                );
                let warning = diagnostic!(ForeignOp, "{subject}: {problem}");
                self.cx.warnings.push(warning);
            }
            Verdict::Agrees | Verdict::Dummy => ensure!(
                !call.has_effect || contract.draw.is_none(),
                "its body has a side effect, which the op lacks"
            ),
        }
        Ok(())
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

        // If the body fails too, the report must also say why it was needed.
        let mut explained = Vec::new();
        for item in results {
            explained.push(match item.failure() {
                Some(failure) => {
                    let origin = self.b.origin.clone();
                    let reason = Problem::Error(error!(Unsupported, "{problem}"));
                    Item::Failed(self.cx.failures.add(origin, reason, vec![failure]))
                }
                None => item,
            });
        }
        Ok(explained)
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

        self.erase_since(mark);
        self.cx.discard(attempt);
        types
    }

    fn erase_since(&mut self, mark: usize) {
        for op in self.b.ops_since(mark).rev() {
            if !self.b.is_erased(op) {
                self.b.erase(op);
            }
        }
    }
}

/// Whether `value` is an input of the graph, perhaps in another dtype.
fn comes_from_input(b: &Builder, value: Value) -> bool {
    let source = match b.producer(value).map(|id| b.op(id)) {
        Some(op) if op.code == Code::Cast => op.inputs[0],
        _ => value,
    };
    b.inputs.contains(&source)
}

/// Whether any result depends on any argument. The arguments are a function's first nodes.
fn uses_an_argument(function: &Function) -> bool {
    let results = function.results.iter().map(|port| port.node);
    let is_reached = function.reachable(results, |_| false);
    is_reached[..function.arity].contains(&true)
}

//! The integer LSTM, with the ops that set its states.

use super::Rebuilder;
use crate::ir::{Attrs, INTERMEDIATES, Op, Type, Value};
use crate::ops::lstm;
use crate::quantize::plan::{OpPlan, Operand, Storage};
use crate::quantize::sites::StateSetter;
use crate::schema::Code;
use crate::tensor::{DType, Quantization};
use anyhow::{Context, Result};

impl Rebuilder<'_> {
    pub(super) fn lstm(&mut self, op: &Op, plan: &OpPlan) -> Result<()> {
        let mut operands = vec![Value::ABSENT; lstm::OPERANDS];
        for (position, (&input, planned)) in op.inputs.iter().zip(&plan.operands).enumerate() {
            operands[position] = if lstm::STATES.contains(&position) {
                self.state(input, planned)?
            } else {
                self.operand(input, planned)?
            };
        }

        // The kernel reads the parameters of its four gates and of its output from tensors that hold nothing.
        let output = plan.results[0]
            .as_ref()
            .context("the LSTM's result has no parameters")?;
        let gate = Storage::new(DType::I16, Quantization::per_tensor(lstm::GATE_SCALE, 0));
        let intermediates = [&gate, &gate, &gate, &gate, output];
        let empty = Type::new(DType::F32, [0usize.into()]);
        let mut types = vec![output.type_of(self.old.ty(op.output()))];
        types.extend(intermediates.map(|storage| storage.type_of(&empty)));

        let attrs = op
            .attrs
            .clone()
            .with(INTERMEDIATES, intermediates.len() as i64);
        let results = self.b.emit_declared(op.code, &operands, attrs, types)?;
        self.bind_results(op, &results, &plan.results);
        Ok(())
    }

    fn state(&mut self, old: Value, planned: &Operand) -> Result<Value> {
        let storage = planned
            .storage()
            .context("the LSTM's state has no parameters")?;
        let ty = storage.type_of(self.old.ty(old));
        let state = match StateSetter::of_state(self.old, old) {
            None => self.b.add_value(ty.into()),
            Some(setter) => {
                // FILL would do for a single number, but on microcontrollers it has no int16.
                let first_value = self.operand(setter.first_value, planned)?;
                let shape = self.b.ints(&ty.sizes().unwrap_or_default());
                self.b.emit_declared(
                    Code::BroadcastTo,
                    &[first_value, shape],
                    Attrs::default(),
                    vec![ty],
                )?[0]
            }
        };
        self.b.mark_state(state);
        Ok(state)
    }
}

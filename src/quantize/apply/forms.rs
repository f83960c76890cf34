//! The forms that one tensor of the float graph has in the new one, and the conversions between them.

use super::Rebuilder;
use crate::ir::{Attrs, Dim, Dims, Fact, Op, RESCALED, Type, Value};
use crate::ops::MAX_EXTREMUM_RANK;
use crate::quantize::plan::{Bound, Operand, Storage};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::{Context, Result};

/// The new values that stand for one old one.
#[derive(Default)]
pub struct Forms {
    plain: Option<Value>,
    /// The first is the one that its op computes, if that is an integer op.
    stored: Vec<(Storage, Value)>,
    /// For a constant: the result of the DEQUANTIZE that restores it.
    restored: Option<Value>,
}

impl Forms {
    fn first_stored(&self) -> Option<Value> {
        self.stored.first().map(|&(_, value)| value)
    }
}

impl Rebuilder<'_> {
    fn forms(&mut self, old: Value) -> &mut Forms {
        self.forms.entry(old).or_default()
    }

    pub(super) fn bind_plain(&mut self, old: Value, new: Value) {
        if let Some(name) = self.old.value_name(old) {
            self.b.set_value_name(new, name.into());
        }
        if self.old.is_state(old) {
            self.b.mark_state(new);
        }
        self.forms(old).plain = Some(new);
    }

    pub(super) fn bind_stored(&mut self, old: Value, new: Value, storage: &Storage) {
        if let Some(name) = self
            .old
            .value_name(old)
            .filter(|name| name.contains(RESCALED))
        {
            let number = self.forms(old).stored.len();
            self.b
                .set_value_name(new, format!("{name}:{number}").into());
        }
        self.forms(old).stored.push((storage.clone(), new));
    }

    pub(super) fn operand(&mut self, old: Value, planned: &Operand) -> Result<Value> {
        match planned {
            Operand::Plain => self.plain(old),
            Operand::Stored(storage) => self.stored(old, storage),
            Operand::Bounded(storage, bound) => {
                let stored = self.stored(old, storage)?;
                self.bounded(stored, storage, *bound)
            }
            Operand::Own(storage) => self.converted(old, storage),
            Operand::Restored(storage) => self.restored(old, storage),
        }
    }

    /// For SHAPE and RANK, which read no element: a form of the operand that needs no conversion. A float input of the
    /// model is none, since an integer model reads that only to quantize it.
    pub(super) fn measured_form(&self, op: &Op) -> Option<Value> {
        let (Code::Shape | Code::Rank, [old]) = (op.code, &op.inputs[..]) else {
            return None;
        };
        let forms = self.forms.get(old)?;
        let is_model_input = self.is_entry && self.old.producer(*old).is_none();
        forms
            .first_stored()
            .or(forms.plain.filter(|_| !is_model_input))
    }

    /// A constant of one op alone.
    pub(super) fn fitted(&mut self, real: &Tensor, planned: &Operand) -> Value {
        let real = Fact::from(real.clone());
        let stored = planned.storage().map(|storage| storage.fact_of(&real));
        self.b.add_value(stored.unwrap_or(real))
    }

    pub(super) fn plain(&mut self, old: Value) -> Result<Value> {
        if old == Value::ABSENT {
            return Ok(old);
        }
        if let Some(plain) = self.forms(old).plain {
            return Ok(plain);
        }
        let new = match self.forms(old).first_stored() {
            Some(stored) if self.old.as_constant(old).is_none() => self.b.dequantize(stored)?,
            // A constant, or a state that nothing sets.
            _ => self.b.add_value(self.old.fact(old).clone()),
        };
        self.bind_plain(old, new);
        Ok(new)
    }

    pub(super) fn stored(&mut self, old: Value, storage: &Storage) -> Result<Value> {
        if let Some(&(_, stored)) = self
            .forms(old)
            .stored
            .iter()
            .find(|(own, _)| own == storage)
        {
            return Ok(stored);
        }
        let new = self.converted(old, storage)?;
        self.bind_stored(old, new, storage);
        Ok(new)
    }

    /// A new stored form, from the most precise one that exists.
    fn converted(&mut self, old: Value, storage: &Storage) -> Result<Value> {
        if self.old.as_constant(old).is_some() {
            return Ok(self.b.add_value(storage.fact_of(self.old.fact(old))));
        }
        let forms = self.forms(old);
        let source = forms
            .plain
            .or(forms.first_stored())
            .context("a tensor is read that nothing computes")?;
        self.quantize(source, storage)
    }

    pub(super) fn bounded(
        &mut self,
        stored: Value,
        storage: &Storage,
        bound: Bound,
    ) -> Result<Value> {
        let (code, limit) = match bound {
            Bound::AtLeast(limit) => (Code::Maximum, limit),
            Bound::AtMost(limit) => (Code::Minimum, limit),
        };
        let limit = self
            .b
            .add_value(storage.fact_of(&Tensor::scalar(limit).into()));
        let ty = self.b.ty(stored).clone();
        if ty.rank().is_none_or(|rank| rank <= MAX_EXTREMUM_RANK) {
            return self.emit_typed(code, [stored, limit], ty);
        }

        let flat_type = Type {
            dims: Some(Dims::new(&[ty.count().map_or_else(Dim::fresh, Dim::from)])),
            ..ty.clone()
        };
        let any_length = self.b.ints(&[-1]);
        let flat = self.emit_typed(Code::Reshape, [stored, any_length], flat_type.clone())?;
        let bounded = self.emit_typed(code, [flat, limit], flat_type)?;
        let dims = self.b.dims(stored)?;
        let shape = match self.b.constant_shape(&dims) {
            Some(shape) => shape,
            None => self.b.shape(stored)?,
        };
        self.emit_typed(Code::Reshape, [bounded, shape], ty)
    }

    fn emit_typed(&mut self, code: Code, operands: [Value; 2], ty: Type) -> Result<Value> {
        Ok(self
            .b
            .emit_declared(code, &operands, Attrs::default(), vec![ty])?[0])
    }

    fn restored(&mut self, old: Value, storage: &Storage) -> Result<Value> {
        if let Some(restored) = self.forms(old).restored {
            return Ok(restored);
        }
        let stored = self.converted(old, storage)?;
        let restored = self.b.dequantize(stored)?;
        self.forms(old).restored = Some(restored);
        Ok(restored)
    }

    pub(super) fn quantize(&mut self, value: Value, storage: &Storage) -> Result<Value> {
        let quantization = storage
            .quantization
            .clone()
            .context("only a constant is stored as float16")?;
        self.b.quantize(value, storage.dtype, quantization)
    }
}

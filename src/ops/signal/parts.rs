//! Complex tensors as pairs of float tensors.

use crate::ir::Value;
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Result, bail};

impl Builder<'_> {
    /// The real and the imaginary part.
    pub fn parts(&mut self, z: Value) -> Result<[Value; 2]> {
        Ok([self.apply(Code::Real, &[z])?, self.apply(Code::Imag, &[z])?])
    }

    /// Joins parts of one shape. No kernel builds a complex number, but BITCAST reads a pair of floats as one.
    pub fn complex(&mut self, parts: [Value; 2]) -> Result<Value> {
        let dtype = match self.dtype(parts[0]) {
            DType::F32 => DType::C64,
            DType::F64 => DType::C128,
            other => bail!("a complex number cannot have parts of {other}"),
        };
        let pairs = self.pack(&parts, -1)?;
        self.bitcast(pairs, dtype)
    }

    /// A real tensor is its own conjugate.
    pub fn conjugate(&mut self, z: Value) -> Result<Value> {
        if !self.dtype(z).is_complex() {
            return Ok(z);
        }
        let [real, imaginary] = self.parts(z)?;
        let negated = self.neg(imaginary)?;
        self.complex([real, negated])
    }

    /// A complex product, given the real one.
    pub fn multiply_parts(
        &mut self,
        x: [Value; 2],
        y: [Value; 2],
        times: impl Fn(&mut Self, Value, Value) -> Result<Value>,
    ) -> Result<[Value; 2]> {
        let [a, b] = x;
        let [c, d] = y;

        // (a + bi)(c + di) = (ac - bd) + (ad + bc)i
        let ac = times(self, a, c)?;
        let bd = times(self, b, d)?;
        let ad = times(self, a, d)?;
        let bc = times(self, b, c)?;
        Ok([self.sub(ac, bd)?, self.add(ad, bc)?])
    }

    /// The parts of `exp(i angle)`.
    pub fn rotation(&mut self, angle: Value) -> Result<[Value; 2]> {
        Ok([
            self.apply(Code::Cos, &[angle])?,
            self.apply(Code::Sin, &[angle])?,
        ])
    }
}

//! Constants: `dense<[1.5, 2.0]> : tensor<2xf32>`.

use super::Parser;
use crate::error::printable;
use crate::stablehlo::attr::Attr;
use crate::stablehlo::program::Type;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};

impl<'a> Parser<'a> {
    pub(super) fn dense(&mut self) -> Result<Attr> {
        self.s.expect("<")?;
        if self.s.is_at("\"") {
            let digits = self
                .s
                .quoted()?
                .strip_prefix("0x")
                .context("a constant's string must start with 0x")?;
            let raw = hex::decode(digits).context("a constant's string is not hexadecimal")?;
            return Attr::from_raw(&self.dense_type()?, raw.into());
        }

        let mut literals = Vec::new();
        let shape = if self.s.is_at(">") {
            Vec::new()
        } else {
            self.elements(&mut literals)?
        };
        let ty = self.dense_type()?;
        Attr::dense(&ty, |dtype, count| {
            ensure!(
                shape.is_empty() || count == 0 || shape == ty.as_tensor()?.1,
                "a constant does not have the shape of its type"
            );
            let mut bytes = Vec::new();
            for literal in literals {
                let number = encode(literal, dtype)
                    .with_context(|| format!("'{}' is not a valid {dtype}", printable(literal)))?;
                bytes.extend(number);
            }
            Ok(bytes.into())
        })
    }

    fn dense_type(&mut self) -> Result<Type> {
        self.s.expect(">")?;
        self.s.expect(":")?;
        self.ty()
    }

    /// Adds the numbers to `literals`, two for a complex one, and gives the shape that their brackets have.
    fn elements(&mut self, literals: &mut Vec<&'a str>) -> Result<Vec<i64>> {
        if self.s.is_at("(") {
            literals.extend(self.list("(", ")", |p| p.s.literal())?);
            return Ok(Vec::new());
        }
        if !self.s.is_at("[") {
            literals.push(self.s.literal()?);
            return Ok(Vec::new());
        }
        let rows = self.nested(|p| p.list("[", "]", |p| p.elements(literals)))?;
        ensure!(
            rows.windows(2).all(|pair| pair[0] == pair[1]),
            "the rows of a constant differ in length"
        );
        Ok([
            &[rows.len() as i64][..],
            rows.first().map_or(&[][..], Vec::as_slice),
        ]
        .concat())
    }
}

/// The bytes of one number, or of one part of a complex number. In hexadecimal, a float is given by its bits.
fn encode(literal: &str, dtype: DType) -> Option<Vec<u8>> {
    let dtype = match dtype {
        DType::C64 => DType::F32,
        DType::C128 => DType::F64,
        other => other,
    };
    let bits = match literal {
        "true" | "false" if dtype == DType::Bool => i128::from(literal == "true"),
        _ if literal.starts_with("0x") => i128::from_str_radix(&literal[2..], 16).ok()?,
        _ if dtype == DType::F32 => literal.parse::<f32>().ok()?.to_bits().into(),
        _ if dtype.is_float() => {
            return Some(
                Tensor::scalar(literal.parse::<f64>().ok()?)
                    .cast(dtype)
                    .bytes()
                    .into(),
            );
        }
        _ => literal.parse().ok()?,
    };
    let width = if dtype == DType::Bool {
        1
    } else {
        8 * dtype.size()
    };
    let fits =
        (-1 << (width - 1)..1 << width).contains(&bits) && (dtype != DType::Bool || bits >= 0);
    fits.then(|| bits.to_le_bytes()[..dtype.size()].into())
}

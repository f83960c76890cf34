//! Types, as in `tensor<?x3xf32>`.

use super::Parser;
use crate::stablehlo::attr::{Attr, Attrs};
use crate::stablehlo::program::Type;
use crate::tensor::DType;
use anyhow::{Context, Result};

fn dtype_named(name: &str) -> Option<DType> {
    use DType::*;
    Some(match name {
        "i1" => Bool,
        "i4" | "si4" => I4,
        "i8" | "si8" => I8,
        "i16" | "si16" => I16,
        "i32" | "si32" => I32,
        "i64" | "si64" | "index" => I64,
        "ui4" => U4,
        "ui8" => U8,
        "ui16" => U16,
        "ui32" => U32,
        "ui64" => U64,
        "bf16" => BF16,
        "f16" => F16,
        "f32" => F32,
        "f64" => F64,
        _ => return None,
    })
}

impl Parser<'_> {
    pub(super) fn ty(&mut self) -> Result<Type> {
        self.nested(|p| {
            p.s.eat("!");
            Ok(match p.s.word()? {
                "tensor" => p.tensor_type()?,
                "complex" => Type::complex(
                    p.list("<", ">", Self::ty)?
                        .first()
                        .context("expected a type")?,
                ),
                "stablehlo.token" => Type::Token,
                name => {
                    if p.s.is_at("<") {
                        p.s.skip_brackets()?;
                    }
                    dtype_named(name).map_or_else(|| Type::Other(name.into()), Type::Element)
                }
            })
        })
    }

    fn tensor_type(&mut self) -> Result<Type> {
        self.s.expect("<")?;
        let mut sizes = Vec::new();
        loop {
            match self.s.take_while(|c| c.is_ascii_digit() || c == '?') {
                "" => break,
                "?" => sizes.push(-1),
                digits => sizes.push(digits.parse().context("a size is not a valid number")?),
            }
            self.s.expect("x")?;
        }
        let mut element = self.ty()?;
        if self.s.eat(",") {
            self.attr()?;
            element = Type::Other("a tensor with bounded sizes".into());
        }
        self.s.expect(">")?;
        Type::tensor(element, sizes)
    }

    /// The attributes are a dictionary, which may be empty.
    pub(super) fn type_with_attrs(&mut self) -> Result<(Type, Attr)> {
        let ty = self.ty()?;
        let attrs = if self.s.is_at("{") {
            self.dict()?
        } else {
            Attrs::default()
        };
        Ok((ty, Attr::Dict(attrs)))
    }

    /// The types after an arrow, or all if there is no arrow.
    pub(super) fn result_types(&mut self) -> Result<Vec<Type>> {
        let types = self.types()?;
        if !self.s.eat("->") {
            return Ok(types);
        }
        if self.s.is_at("(") {
            self.types()
        } else {
            Ok(vec![self.ty()?])
        }
    }

    /// With or without parentheses.
    fn types(&mut self) -> Result<Vec<Type>> {
        if self.s.is_at("(") {
            return self.list("(", ")", Self::ty);
        }
        let mut types = vec![self.ty()?];
        while self.s.eat(",") {
            types.push(self.ty()?);
        }
        Ok(types)
    }
}

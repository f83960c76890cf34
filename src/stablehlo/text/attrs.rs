//! Attributes.

use super::Parser;
use crate::error::printable;
use crate::stablehlo::attr::{Attr, Attrs};
use anyhow::{Context, Result, ensure};
use std::sync::Arc;

const ELIDED: &str = "its value is elided: the text does not hold the weights\nprint the module whole, as `lowered.as_text()` does";

impl Parser<'_> {
    pub(super) fn dict(&mut self) -> Result<Attrs> {
        self.entries("{", "}")
    }

    fn entries(&mut self, open: &str, close: &str) -> Result<Attrs> {
        let entry = |p: &mut Self| {
            Ok((
                Arc::from(p.s.name()?),
                if p.s.eat("=") { p.attr()? } else { Attr::Other },
            ))
        };
        Ok(self.list(open, close, entry)?.into_iter().collect())
    }

    /// With the type that may follow a number.
    pub(super) fn attr(&mut self) -> Result<Attr> {
        let attr = self.untyped_attr()?;
        if matches!(attr, Attr::Int(_) | Attr::Float(_)) && self.s.eat(":") {
            self.ty()?;
        }
        Ok(attr)
    }

    pub(super) fn untyped_attr(&mut self) -> Result<Attr> {
        self.nested(|p| {
            Ok(
                match p.s.upcoming().chars().next().context("it ends too early")? {
                    '"' => Attr::Text(p.s.string()?.into()),
                    '@' => p.symbol()?,
                    '[' => Attr::List(p.list("[", "]", Self::attr)?.into()),
                    '{' => Attr::Dict(p.dict()?),
                    '#' => p.dialect_attr()?,
                    '(' => p.result_types().map(|_| Attr::Other)?,
                    '!' => p.ty().map(|_| Attr::Other)?,
                    '<' => p.s.skip_brackets().map(|()| Attr::Other)?,
                    '-' | '0'..='9' => number(p.s.literal()?)?,
                    _ => p.keyword_attr()?,
                },
            )
        })
    }

    pub(super) fn symbol(&mut self) -> Result<Attr> {
        self.s.expect("@")?;
        Ok(Attr::Text(self.s.name()?.into()))
    }

    fn keyword_attr(&mut self) -> Result<Attr> {
        if self.s.is_at("loc(") {
            return self.trailing_location().map(|_| Attr::Other);
        }
        Ok(match self.s.word()? {
            "true" => Attr::Int(1),
            "false" => Attr::Int(0),
            "dense" => self.dense()?,
            "dense_resource" => {
                self.s.skip_brackets()?;
                self.s.expect(":")?;
                self.ty()?;
                Attr::Unusable(ELIDED.into())
            }
            "array" => {
                self.s.expect("<")?;
                self.s.word()?;
                self.s.eat(":");
                Attr::List(self.list("", ">", Self::untyped_attr)?.into())
            }
            _ if self.s.is_at("<") => self.s.skip_brackets().map(|()| Attr::Other)?,
            word => Attr::Text(word.into()),
        })
    }

    fn dialect_attr(&mut self) -> Result<Attr> {
        self.s.expect("#")?;
        Ok(match self.s.word()? {
            "stablehlo.gather" | "stablehlo.scatter" | "stablehlo.dot" => {
                Attr::Dict(self.entries("<", ">")?)
            }
            "stablehlo.conv" => {
                self.s.expect("<")?;
                let axes = self.convolution_axes()?;
                self.s.expect(">")?;
                axes
            }
            // An enum, as in `#stablehlo<comparison_direction GT>`.
            "stablehlo" => {
                self.s.expect("<")?;
                self.s.word()?;
                let value = self.s.word()?;
                self.s.expect(">")?;
                Attr::Text(value.into())
            }
            _ if self.s.is_at("<") => self.s.skip_brackets().map(|()| Attr::Other)?,
            _ => Attr::Other,
        })
    }

    /// `[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`
    pub(super) fn convolution_axes(&mut self) -> Result<Attr> {
        let image = [("b", "batch"), ("f", "feature")];
        let mut entries = self.axis_roles("input", image)?;
        self.s.expect("x")?;
        entries
            .extend(self.axis_roles("kernel", [("i", "input_feature"), ("o", "output_feature")])?);
        self.s.expect("->")?;
        entries.extend(self.axis_roles("output", image)?);
        Ok(Attr::Dict(entries.into_iter().collect()))
    }

    fn axis_roles(
        &mut self,
        tensor: &str,
        letters: [(&str, &str); 2],
    ) -> Result<Vec<(Arc<str>, Attr)>> {
        let roles = self.list("[", "]", |p| p.s.word())?;
        crate::tensor::check_rank(roles.len())?;
        let axis_of = |role: &str| {
            let axis = roles
                .iter()
                .position(|own| *own == role)
                .with_context(|| format!("no axis of the {tensor} is '{role}'"))?;
            Ok(Attr::Int(axis as i64))
        };
        let mut entries = Vec::new();
        for (letter, role) in letters {
            entries.push((
                format!("{tensor}_{role}_dimension").into(),
                axis_of(letter)?,
            ));
        }
        ensure!(
            roles.len() >= letters.len(),
            "the {tensor} has too few axes"
        );
        let spatial = (0..roles.len() - letters.len()).map(|number| axis_of(&number.to_string()));
        entries.push((
            format!("{tensor}_spatial_dimensions").into(),
            Attr::List(spatial.collect::<Result<_>>()?),
        ));
        Ok(entries)
    }
}

fn number(literal: &str) -> Result<Attr> {
    // Only a float that is not finite is written as its bits.
    if literal.starts_with("0x") {
        return Ok(Attr::Other);
    }
    let number = literal
        .parse()
        .map(Attr::Int)
        .or_else(|_| literal.parse().map(Attr::Float));
    number
        .ok()
        .with_context(|| format!("'{}' is not a valid number", printable(literal)))
}

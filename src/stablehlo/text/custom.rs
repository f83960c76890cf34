//! The syntax that ops have of their own.
//!
//! Most are a loose list of operands and `keyword = value` pairs, and then their types. Those with regions differ more.

use super::{Draft, Parser};
use crate::stablehlo::attr::Attr;
use crate::stablehlo::program::{Location, Op, Region, Type};
use anyhow::{Context, Result, bail, ensure};

/// The attribute that a keyword stands for.
fn attribute_name<'a>(op: &str, keyword: &'a str) -> &'a str {
    match (op, keyword) {
        ("broadcast_in_dim" | "dynamic_broadcast_in_dim", "dims") => "broadcast_dimensions",
        ("broadcast", "sizes") => "broadcast_sizes",
        ("transpose", "dims") => "permutation",
        ("iota" | "dynamic_iota", "dim") => "iota_dimension",
        ("dynamic_slice", "sizes") => "slice_sizes",
        ("pad", "low") => "edge_padding_low",
        ("pad", "high") => "edge_padding_high",
        ("pad", "interior") => "interior_padding",
        ("fft", "type") => "fft_type",
        ("fft", "length") => "fft_length",
        ("convolution", "stride") => "window_strides",
        ("convolution", "pad") => "padding",
        ("convolution", "lhs_dilate") => "lhs_dilation",
        ("convolution", "rhs_dilate") => "rhs_dilation",
        ("convolution", "reverse") => "window_reversal",
        (_, "dim") => "dimension",
        (_, "dims") => "dimensions",
        _ => keyword,
    }
}

/// The attributes that an op writes without a keyword, in order.
fn unnamed_attributes(op: &str) -> &'static [&'static str] {
    match op {
        "call" => &["callee"],
        "custom_call" => &["call_target_name"],
        "composite" => &["name"],
        "compare" => &["comparison_direction", "compare_type"],
        _ => &[],
    }
}

impl Parser<'_> {
    pub(super) fn custom(&mut self, op: &str, draft: &mut Draft) -> Result<()> {
        match op {
            "module" => self.module(draft),
            "func" => self.function(draft),
            "constant" | "chlo.constant" => self.constant(draft),
            "reduce" => self.reduce(draft),
            "while" => self.while_loop(draft),
            "return" if !self.s.is_at("%") => Ok(()),
            "sdy.mesh" => self.mesh(draft),
            _ => self.pieces(op, draft),
        }
    }

    fn pieces(&mut self, op: &str, draft: &mut Draft) -> Result<()> {
        let mut unnamed = unnamed_attributes(op).iter();
        while !self.s.eat(":") {
            let attr = match self
                .s
                .upcoming()
                .chars()
                .next()
                .context("it ends too early")?
            {
                ',' | '(' | ')' => {
                    self.s.take_while(|c| ",()".contains(c));
                    continue;
                }
                '%' => {
                    draft.operands.push(self.operand()?);
                    continue;
                }
                '{' => {
                    self.attrs_into(draft)?;
                    continue;
                }
                '[' if op == "slice" => {
                    self.slice_ranges(draft)?;
                    continue;
                }
                '@' | '"' | '<' | '[' => self.untyped_attr()?,
                _ => {
                    let word = self.s.word()?;
                    if self.s.eat("=") {
                        self.keyword_value(op, word, draft)?;
                        continue;
                    }
                    Attr::Text(word.into())
                }
            };
            draft.set(unnamed.next().unwrap_or(&""), attr);
        }
        draft.types = self.result_types()?;
        Ok(())
    }

    fn keyword_value(&mut self, op: &str, keyword: &str, draft: &mut Draft) -> Result<()> {
        match keyword {
            "dim_numbers" => draft.set("dimension_numbers", self.convolution_axes()?),
            "window" => {
                for (keyword, attr) in self.dict()?.entries() {
                    draft.set(attribute_name(op, keyword), attr.clone());
                }
            }
            "batching_dims" | "contracting_dims" => {
                let role = keyword.trim_end_matches("_dims");
                draft.set(&format!("lhs_{role}_dimensions"), self.untyped_attr()?);
                self.s.expect("x")?;
                draft.set(&format!("rhs_{role}_dimensions"), self.untyped_attr()?);
            }
            "format" => {
                let format = self
                    .s
                    .word()?
                    .strip_prefix('e')
                    .and_then(|rest| rest.split_once('m'));
                let (exponent, mantissa) = format.context("expected a format such as e8m7")?;
                draft.set("exponent_bits", Attr::Int(exponent.parse()?));
                draft.set("mantissa_bits", Attr::Int(mantissa.parse()?));
            }
            _ => draft.set(attribute_name(op, keyword), self.untyped_attr()?),
        }
        Ok(())
    }

    /// `[start:limit, start:limit:stride]`
    fn slice_ranges(&mut self, draft: &mut Draft) -> Result<()> {
        let ranges = self.list("[", "]", |p| {
            let start = p.s.number()?;
            p.s.expect(":")?;
            Ok([
                start,
                p.s.number()?,
                if p.s.eat(":") { p.s.number()? } else { 1 },
            ])
        })?;
        for (part, name) in ["start_indices", "limit_indices", "strides"]
            .into_iter()
            .enumerate()
        {
            draft.set(
                name,
                Attr::List(ranges.iter().map(|range| Attr::Int(range[part])).collect()),
            );
        }
        Ok(())
    }

    /// `{attributes} dense<...> : type`
    fn constant(&mut self, draft: &mut Draft) -> Result<()> {
        self.attrs_into(draft)?;
        let mut before = self.s.clone();
        draft.set("value", self.attr()?);

        // The attribute has used up the type, which is the op's too.
        before.word()?;
        before.skip_brackets()?;
        before.expect(":")?;
        self.s = before;
        draft.types = vec![self.ty()?];
        Ok(())
    }

    /// `@name = <axes> {attributes}`
    fn mesh(&mut self, draft: &mut Draft) -> Result<()> {
        self.symbol()?;
        self.s.expect("=")?;
        self.s.skip_brackets()?;
        self.attrs_into(draft)
    }

    fn module(&mut self, draft: &mut Draft) -> Result<()> {
        if self.s.is_at("@") {
            self.symbol()?;
        }
        self.further_attrs(draft)?;
        draft.regions.push(self.region(Vec::new())?);
        Ok(())
    }

    fn further_attrs(&mut self, draft: &mut Draft) -> Result<()> {
        if self.s.eat("attributes") {
            self.attrs_into(draft)
        } else {
            Ok(())
        }
    }

    /// `private @name(arguments) -> (results) attributes {...} {body}`
    fn function(&mut self, draft: &mut Draft) -> Result<()> {
        if !self.s.is_at("@") {
            self.s.word()?;
        }
        draft.set("sym_name", self.symbol()?);
        let (arguments, argument_attrs): (Vec<_>, Vec<_>) =
            self.list("(", ")", Self::argument)?.into_iter().unzip();
        draft.set("arg_attrs", Attr::List(argument_attrs.into()));
        if self.s.eat("->") {
            if self.s.is_at("(") {
                draft.set(
                    "res_attrs",
                    Attr::List(self.list("(", ")", |p| Ok(p.type_with_attrs()?.1))?.into()),
                );
            } else {
                self.ty()?;
            }
        }
        self.further_attrs(draft)?;
        draft.regions.push(self.region(arguments)?);
        Ok(())
    }

    /// `(%argument = %initial, ...) : types cond {...} do {...}`
    fn while_loop(&mut self, draft: &mut Draft) -> Result<()> {
        let variables = self.list("(", ")", |p| {
            p.s.expect("%")?;
            let name = p.s.word()?;
            p.s.expect("=")?;
            Ok((name, p.operand()?))
        })?;
        if self.s.eat(":") {
            draft.types = self.result_types()?;
        }
        self.further_attrs(draft)?;
        draft.operands = variables.iter().map(|&(_, initial)| initial).collect();
        for keyword in ["cond", "do"] {
            self.s.expect(keyword)?;
            let typed = variables.iter().zip(&draft.types);
            let arguments = typed
                .map(|(&(name, _), ty)| self.define_argument(name, ty.clone(), Location::default()))
                .collect();
            draft.regions.push(self.region(arguments)?);
        }
        Ok(())
    }

    /// `(%x init: %c), ... across dimensions = [...] : type`, with `applies op` before or `reducer(...) {...}` after
    fn reduce(&mut self, draft: &mut Draft) -> Result<()> {
        let mut initial_values = Vec::new();
        while self.s.eat("(") {
            draft.operands.push(self.operand()?);
            self.s.expect("init")?;
            self.s.expect(":")?;
            initial_values.push(self.operand()?);
            self.s.expect(")")?;
            self.s.eat(",");
        }
        draft.operands.extend(&initial_values);
        let applied = if self.s.eat("applies") {
            Some(self.s.word()?)
        } else {
            None
        };
        self.s.expect("across")?;
        self.pieces("reduce", draft)?;

        let body = match (applied, &initial_values[..]) {
            (Some(op), &[initial]) => self.applying(op, self.program.ty(initial).clone())?,
            (Some(_), _) => bail!("'applies' needs a single operand"),
            (None, _) => self.reducer()?,
        };
        draft.regions.push(body);
        Ok(())
    }

    fn applying(&mut self, op: &str, ty: Type) -> Result<Region> {
        let [x, y, result] = [(); 3].map(|()| self.program.new_value(ty.clone(), None));
        let mut body = Region {
            arguments: vec![x, y],
            ops: Vec::new(),
            results: vec![result],
        };
        let name = op.trim_start_matches("stablehlo.").into();
        self.program.append(
            &mut body,
            Op {
                name,
                operands: vec![x, y],
                results: vec![result],
                ..Op::default()
            },
        )?;
        Ok(body)
    }

    /// The arguments come as a pair for each operand, and the region has the first of all pairs first.
    fn reducer(&mut self) -> Result<Region> {
        self.s.expect("reducer")?;
        let mut sides = [Vec::new(), Vec::new()];
        while self.s.is_at("(") {
            let pair = self.arguments()?;
            ensure!(pair.len() == 2, "a reducer's arguments must come in pairs");
            sides
                .iter_mut()
                .zip(pair)
                .for_each(|(side, argument)| side.push(argument));
        }
        self.region(sides.concat())
    }
}

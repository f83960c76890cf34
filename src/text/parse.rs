//! Parses what [`super::print`] writes. Result types may be left out where they can be inferred, and values may have
//! any name. A constant written `{...}` gets arbitrary values that are the same every time.

use crate::ir::{
    Attr, Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, Dim, Entry, Fact, Graph, Module, OpId, Origin, Type,
    Value,
};
use crate::ops::{self, Builder, Site};
use crate::schema::{Code, Scalar};
use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustc_hash::FxHashMap;
use std::str::FromStr;

pub fn parse(text: &str) -> Result<Module> {
    let mut parser = Parser {
        rest: text,
        values: FxHashMap::default(),
        symbols: FxHashMap::default(),
        invented: 0,
    };
    parser.module().with_context(|| {
        let read = &text[..text.len() - parser.rest.len()];
        format!(
            "line {}, column {}",
            read.split('\n').count(),
            read.rsplit('\n').next().map_or(0, str::len) + 1
        )
    })
}

struct Parser<'a> {
    rest: &'a str,
    values: FxHashMap<&'a str, Value>,
    symbols: FxHashMap<&'a str, Dim>,
    invented: u64,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result<Module> {
        let mut module = Module::default();
        while !self.upcoming().is_empty() {
            if self.eat("entry") {
                module.entries.push(self.entry()?);
            } else {
                self.expect("graph")?;
                module.graphs.push(self.graph()?);
            }
        }
        let fits = |entry: &Entry| {
            module.graphs.get(entry.graph).is_some_and(|g| {
                (g.inputs.len(), g.outputs().len()) == (entry.inputs.len(), entry.outputs.len())
            })
        };
        ensure!(
            module.entries.iter().all(fits),
            "an entry does not match its graph"
        );
        Ok(module)
    }

    fn entry(&mut self) -> Result<Entry> {
        let key = self
            .upcoming()
            .starts_with('"')
            .then(|| self.text())
            .transpose()?;
        self.expect("=")?;
        let (graph, inputs) = (self.number()?, self.list("(", ")", Self::text)?);
        self.expect("->")?;
        Ok(Entry {
            key,
            graph,
            inputs,
            outputs: self.list("(", ")", Self::text)?,
        })
    }

    fn graph(&mut self) -> Result<Graph> {
        let mut graph = Graph::new(self.text()?);
        self.values.clear();
        self.symbols.clear();
        for (name, ty) in self.list("(", ")", Self::definition)? {
            self.values
                .insert(name, graph.add_input(ty.context("an input needs a type")?));
        }
        self.expect("{")?;
        while !self.eat("return") {
            self.op(&mut graph)?;
        }
        let outputs = self.list("", "}", |parser| parser.operand(&mut graph))?;
        graph.set_outputs(&outputs);
        Ok(graph)
    }

    fn op(&mut self, graph: &mut Graph) -> Result<()> {
        let results = if self.upcoming().starts_with('%') {
            self.list("", "=", Self::definition)?
        } else {
            Vec::new()
        };
        let name = self.word()?;
        let code = Code::all()
            .find(|code| code.name() == name)
            .with_context(|| format!("there is no op {name}"))?;
        let inputs = self.list("(", ")", |parser| parser.operand(graph))?;
        let attrs = self.options(code)?;
        ops::row(code)?.check_operands(&Site::new(graph, &inputs, &attrs))?;
        let inferred = Builder::new(graph, Origin::default())
            .result_facts(code, &inputs, &attrs)?
            .unwrap_or_default();
        let fact = |(index, (name, declared)): (usize, &(&str, Option<Type>))| {
            let inferred = inferred.get(index);
            let ty = declared
                .as_ref()
                .or(inferred.map(|fact| &fact.ty))
                .with_context(|| format!("%{name} needs a type"))?;
            Ok(Fact {
                partial: inferred.and_then(Fact::elements),
                ..ty.clone().into()
            })
        };
        let facts = results
            .iter()
            .enumerate()
            .map(fact)
            .collect::<Result<_>>()?;
        let origin = Origin::default().child(
            results.first().map_or(name, |result| result.0).into(),
            name.into(),
        );
        let id = graph.insert(OpId::RETURN, code, &inputs, attrs, facts, origin);
        self.values.extend(
            results
                .iter()
                .map(|result| result.0)
                .zip(graph.op(id).outputs.clone()),
        );
        Ok(())
    }

    fn options(&mut self, code: Code) -> Result<Attrs> {
        let mut attrs = Attrs::default();
        while self.upcoming().starts_with(char::is_lowercase)
            && !self.upcoming().starts_with("return")
        {
            let name = self.word()?;
            self.expect("=")?;
            if let Some(name) = [CUSTOM_CODE.name, CUSTOM_OPTIONS.name]
                .into_iter()
                .find(|known| *known == name)
            {
                attrs.insert(name, Attr::Bytes(self.string()?));
                continue;
            }
            let field = code
                .fields()
                .iter()
                .find(|field| field.name == name)
                .with_context(|| format!("{code} has no option {name}"))?;
            let attr = match (field.scalar, field.is_vector) {
                (Scalar::String, _) | (Scalar::Ubyte, true) => Attr::Bytes(self.string()?),
                (Scalar::Float, true) => Attr::Floats(self.list("[", "]", Self::number)?),
                (Scalar::Float, false) => Attr::Float(self.number()?),
                (_, true) => Attr::Ints(self.list("[", "]", Self::number)?),
                (_, false) if field.value_names.is_empty() => Attr::Int(self.number()?),
                (_, false) => {
                    let word = self.word()?;
                    Attr::Int(
                        field
                            .value_names
                            .iter()
                            .position(|known| *known == word)
                            .with_context(|| format!("{name} cannot be {word}"))?
                            as i64,
                    )
                }
            };
            attrs.insert(field.name, attr);
        }
        Ok(attrs)
    }

    fn definition(&mut self) -> Result<(&'a str, Option<Type>)> {
        self.expect("%")?;
        Ok((self.word()?, self.eat(":").then(|| self.ty()).transpose()?))
    }

    fn operand(&mut self, graph: &mut Graph) -> Result<Value> {
        if self.eat("none") {
            return Ok(Value::ABSENT);
        }
        if self.eat("%") {
            let name = self.word()?;
            return self
                .values
                .get(name)
                .copied()
                .with_context(|| format!("%{name} is not defined"));
        }
        Ok(graph.add_value(self.constant()?.into()))
    }

    fn constant(&mut self) -> Result<Tensor> {
        let ty = self.ty()?;
        let shape = ty.shape().context("a constant needs a known shape")?;
        let len = checked_len(&shape)?;
        let listed = match ty.dtype {
            DType::String => self
                .list("{", "}", Self::string)
                .map(|strings| Tensor::from_strings(&[strings.len()], strings))?,
            dtype if dtype.size() == 0 => anyhow::bail!("a {dtype} tensor cannot be a constant"),
            dtype if self.eat("{...") => {
                self.rest = self.rest.split_once('}').context("expected '}'")?.1;
                Tensor::vector((0..len).map(|_| self.invent()).collect()).cast(dtype)
            }
            dtype if dtype.is_float() => {
                Tensor::vector(self.list("{", "}", Self::number::<f64>)?).cast(dtype)
            }
            dtype => Tensor::vector(self.list("{", "}", Self::number::<i64>)?).cast(dtype),
        };
        ensure!(
            [1, len].contains(&listed.len()),
            "{ty} needs 1 or {len} values, not {}",
            listed.len()
        );
        Ok(if listed.len() == len {
            listed.reshaped(&shape)
        } else {
            listed.reshaped(&[]).broadcast(&shape)
        })
    }

    /// Multiples of 1/8 from -1 to 1, so that arithmetic on them prints exactly.
    fn invent(&mut self) -> f64 {
        self.invented += 1;
        ((self.invented.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % 17) as f64 / 8.0 - 1.0
    }

    fn ty(&mut self) -> Result<Type> {
        let name = self.word()?;
        let dtype = DType::from_name(name).with_context(|| format!("there is no dtype {name}"))?;
        Ok(if self.eat("[*]") {
            Type::unranked(dtype)
        } else {
            Type::new(dtype, self.list("[", "]", Self::dim)?)
        })
    }

    fn dim(&mut self) -> Result<Dim> {
        let has_factor = !self.upcoming().starts_with('?');
        let factor = Dim::known(if has_factor {
            self.number::<u32>()?.into()
        } else {
            1
        });
        if has_factor && !self.eat("*") {
            return Ok(factor);
        }
        self.expect("?")?;
        let name = self.word()?;
        Ok(factor.times(*self.symbols.entry(name).or_insert_with(Dim::fresh)))
    }

    fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            self.expect(if items.is_empty() { "" } else { "," })?;
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn string(&mut self) -> Result<Bytes> {
        self.expect("\"")?;
        let (content, rest) = self
            .rest
            .split_once('"')
            .context("a string is not closed")?;
        let mut parts = content.split('\\');
        let mut bytes = Vec::from(parts.next().unwrap_or(""));
        for part in parts {
            bytes.push(
                part.get(..2)
                    .and_then(|digits| u8::from_str_radix(digits, 16).ok())
                    .context("an escape needs two hex digits")?,
            );
            bytes.extend(part[2..].bytes());
        }
        self.rest = rest;
        Ok(bytes.into())
    }

    fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.string()?.into())?)
    }

    fn number<T: FromStr>(&mut self) -> Result<T> {
        let word = self.word()?;
        word.parse()
            .ok()
            .with_context(|| format!("'{word}' is not a valid number here"))
    }

    fn word(&mut self) -> Result<&'a str> {
        let text = self.upcoming();
        let (word, rest) = text.split_at(
            text.find(|c: char| !c.is_ascii_alphanumeric() && !"_.-+".contains(c))
                .unwrap_or(text.len()),
        );
        ensure!(!word.is_empty(), "expected a name or a number");
        self.rest = rest;
        Ok(word)
    }

    /// The text from the next token on.
    fn upcoming(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self
                .rest
                .split_once('\n')
                .map_or("", |(_, rest)| rest)
                .trim_start();
        }
        self.rest
    }

    fn eat(&mut self, token: &str) -> bool {
        self.upcoming()
            .strip_prefix(token)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), "expected '{token}'");
        Ok(())
    }
}

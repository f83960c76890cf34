//! Parses what [`super::print`] writes. Result types may be left out where they can be inferred, and values may have
//! any name. A constant written `{...}` gets arbitrary values that are the same every time.

use super::scanner::Scanner;
use crate::ir::{
    Attr, Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, Dim, Entry, Fact, Graph, KEPT, Module, OPAQUE, OpId,
    Origin, STATED_VERSION, Type, Value,
};
use crate::ops::{self, Builder, Site};
use crate::schema::{Code, Field, Scalar};
use crate::tensor::{DType, Quantization, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

pub fn parse(text: &str) -> Result<Module> {
    let mut scanner = Scanner::new(text);
    module(&mut scanner).with_context(|| scanner.position())
}

fn module(s: &mut Scanner) -> Result<Module> {
    let mut module = Module::default();
    let mut invented = 0;
    while !s.upcoming().is_empty() {
        if s.eat("entry") {
            module.entries.push(entry(s)?);
            continue;
        }
        s.expect("graph")?;
        let graph = Graph::new(s.text()?);
        let parser = GraphParser {
            graph,
            values: FxHashMap::default(),
            symbols: FxHashMap::default(),
            invented: &mut invented,
        };
        module.graphs.push(parser.graph(s)?);
    }
    for entry in &module.entries {
        let fits = |graph: &Graph| {
            graph.inputs.len() == entry.inputs.len() && graph.outputs().len() == entry.outputs.len()
        };
        ensure!(
            module.graphs.get(entry.graph).is_some_and(fits),
            "an entry does not match its graph"
        );
    }
    Ok(module)
}

fn entry(s: &mut Scanner) -> Result<Entry> {
    let key = if s.upcoming().starts_with('"') {
        Some(s.text()?)
    } else {
        None
    };
    s.expect("=")?;
    let graph = s.number()?;
    let inputs = s.list("(", ")", Scanner::text)?;
    s.expect("->")?;
    let outputs = s.list("(", ")", Scanner::text)?;
    Ok(Entry {
        key,
        graph,
        inputs,
        outputs,
    })
}

/// `%name`, or `%name: type`
struct Definition<'a> {
    name: &'a str,
    ty: Option<Type>,
}

struct GraphParser<'a, 'm> {
    graph: Graph,
    values: FxHashMap<&'a str, Value>,
    symbols: FxHashMap<&'a str, Dim>,
    /// How many arbitrary elements the module has so far.
    invented: &'m mut u64,
}

impl<'a> GraphParser<'a, '_> {
    fn graph(mut self, s: &mut Scanner<'a>) -> Result<Graph> {
        for input in s.list("(", ")", |s| self.definition(s))? {
            let value = self
                .graph
                .add_input(input.ty.context("an input needs a type")?);
            self.values.insert(input.name, value);
        }
        s.expect("{")?;
        while !s.eat("return") {
            self.op(s)?;
        }
        let outputs = s.list("", "}", |s| self.operand(s))?;
        self.graph.set_outputs(&outputs);
        Ok(self.graph)
    }

    fn op(&mut self, s: &mut Scanner<'a>) -> Result<()> {
        let results = if s.upcoming().starts_with('%') {
            s.list("", "=", |s| self.definition(s))?
        } else {
            Vec::new()
        };
        let name = s.word()?;
        let code = Code::all()
            .find(|code| code.name() == name)
            .with_context(|| format!("there is no op {name}"))?;
        let inputs = s.list("(", ")", |s| self.operand(s))?;
        let attrs = options(s, code)?;

        let inferred = self.inferred(code, &inputs, &attrs, &results)?;
        let facts = results
            .iter()
            .enumerate()
            .map(|(index, result)| result_fact(result, inferred.get(index)))
            .collect::<Result<_>>()?;
        let node = results.first().map_or(name, |result| result.name);
        let origin = Origin::default().child(node.into(), name.into());
        let id = self
            .graph
            .insert(OpId::RETURN, code, &inputs, attrs, facts, origin);
        for (result, &value) in results.iter().zip(&self.graph.op(id).outputs) {
            self.values.insert(result.name, value);
        }
        Ok(())
    }

    /// Nothing for an opaque or a quantized op, whose results are declared.
    fn inferred(
        &mut self,
        code: Code,
        inputs: &[Value],
        attrs: &Attrs,
        results: &[Definition],
    ) -> Result<Vec<Fact>> {
        let mut types = inputs
            .iter()
            .map(|&input| self.graph.ty(input))
            .chain(results.iter().flat_map(|result| &result.ty));
        if attrs.get(OPAQUE) || types.any(Type::is_quantized) {
            return Ok(Vec::new());
        }
        ops::row(code)?.check_operands(&Site::new(&self.graph, inputs, attrs))?;
        let facts =
            Builder::new(&mut self.graph, Origin::default()).result_facts(code, inputs, attrs)?;
        Ok(facts.unwrap_or_default())
    }

    fn definition(&mut self, s: &mut Scanner<'a>) -> Result<Definition<'a>> {
        s.expect("%")?;
        let name = s.word()?;
        if !s.eat(":") {
            return Ok(Definition { name, ty: None });
        }
        let plain = self.ty(s)?;
        Ok(Definition {
            name,
            ty: Some(Type {
                quantization: quantization(s)?.map(Into::into),
                ..plain
            }),
        })
    }

    fn operand(&mut self, s: &mut Scanner<'a>) -> Result<Value> {
        if s.eat("none") {
            return Ok(Value::ABSENT);
        }
        if s.eat("%") {
            let name = s.word()?;
            return self
                .values
                .get(name)
                .copied()
                .with_context(|| format!("%{name} is not defined"));
        }
        let tensor = self.constant(s)?;
        let value = self.graph.add_value(tensor.into());
        if let Some(quantization) = quantization(s)? {
            self.graph.set_quantization(value, quantization.into());
        }
        Ok(value)
    }

    fn constant(&mut self, s: &mut Scanner<'a>) -> Result<Tensor> {
        let ty = self.ty(s)?;
        let shape = ty.shape().context("a constant needs a known shape")?;
        let len = checked_len(&shape)?;
        let listed = self.elements(s, ty.dtype, len)?;
        if listed.len() == len {
            return Ok(listed.reshaped(&shape));
        }
        ensure!(
            listed.len() == 1,
            "{ty} needs 1 or {len} values, not {}",
            listed.len()
        );
        Ok(listed.reshaped(&[]).broadcast(&shape))
    }

    fn elements(&mut self, s: &mut Scanner, dtype: DType, len: usize) -> Result<Tensor> {
        if dtype == DType::String {
            let strings = s.list("{", "}", Scanner::string)?;
            return Ok(Tensor::from_strings(&[strings.len()], strings));
        }
        if dtype.size() == 0 {
            bail!("a {dtype} tensor cannot be a constant");
        }
        let numbers = if s.eat("{...") {
            s.until('}')?;
            Tensor::vector((0..len).map(|_| self.invent()).collect())
        } else if dtype.is_float() {
            Tensor::vector(s.list("{", "}", Scanner::number::<f64>)?)
        } else {
            Tensor::vector(s.list("{", "}", Scanner::number::<i64>)?)
        };
        Ok(numbers.cast(dtype))
    }

    /// Multiples of 1/8 from -1 to 1, so that arithmetic on them prints exactly.
    fn invent(&mut self) -> f64 {
        *self.invented += 1;
        let scrambled = self.invented.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (scrambled % 17) as f64 / 8.0 - 1.0
    }

    fn ty(&mut self, s: &mut Scanner<'a>) -> Result<Type> {
        let name = s.word()?;
        let dtype = DType::from_name(name).with_context(|| format!("there is no dtype {name}"))?;
        if s.eat("[*]") {
            return Ok(Type::unranked(dtype));
        }
        Ok(Type::new(dtype, s.list("[", "]", |s| self.dim(s))?))
    }

    /// `3`, `?name` or `3*?name`
    fn dim(&mut self, s: &mut Scanner<'a>) -> Result<Dim> {
        let mut factor = Dim::known(1);
        if !s.upcoming().starts_with('?') {
            factor = Dim::known(s.number::<u32>()?.into());
            if !s.eat("*") {
                return Ok(factor);
            }
        }
        s.expect("?")?;
        let symbol = *self.symbols.entry(s.word()?).or_insert_with(Dim::fresh);
        Ok(factor.times(symbol))
    }
}

fn result_fact(result: &Definition, inferred: Option<&Fact>) -> Result<Fact> {
    let ty = result.ty.as_ref().or(inferred.map(|fact| &fact.ty));
    let ty = ty.with_context(|| format!("%{} needs a type", result.name))?;
    Ok(Fact {
        partial: inferred.and_then(Fact::elements),
        ..ty.clone().into()
    })
}

/// `<scale 0.5, zero point 3>`, if it comes next. Several scales print only as their number, so they cannot be parsed.
fn quantization(s: &mut Scanner) -> Result<Option<Quantization>> {
    if !s.eat("<") {
        return Ok(None);
    }
    s.expect("scale")?;
    let scale = s.number()?;
    s.expect(", zero point")?;
    let zero_point = s.number()?;
    s.expect(">")?;
    Ok(Some(Quantization {
        scales: vec![scale],
        zero_points: vec![zero_point],
        axis: 0,
        block_size: None,
    }))
}

fn options(s: &mut Scanner, code: Code) -> Result<Attrs> {
    let mut attrs = Attrs::default();
    while s.upcoming().starts_with(char::is_lowercase) && !s.upcoming().starts_with("return") {
        let name = s.word()?;
        s.expect("=")?;
        let is_named = |known: &&str| *known == name;
        if let Some(name) = [CUSTOM_CODE.name, CUSTOM_OPTIONS.name]
            .into_iter()
            .find(is_named)
        {
            attrs.insert(name, Attr::Bytes(s.string()?));
        } else if let Some(name) = [OPAQUE.name, STATED_VERSION.name, KEPT.name]
            .into_iter()
            .find(is_named)
        {
            attrs.insert(name, Attr::Int(s.number()?));
        } else {
            let field = code
                .fields()
                .iter()
                .find(|field| field.name == name)
                .with_context(|| format!("{code} has no option {name}"))?;
            attrs.insert(field.name, option(s, field)?);
        }
    }
    Ok(attrs)
}

fn option(s: &mut Scanner, field: &Field) -> Result<Attr> {
    Ok(match (field.scalar, field.is_vector) {
        (Scalar::String, _) | (Scalar::Ubyte, true) => Attr::Bytes(s.string()?),
        (Scalar::Float, true) => Attr::Floats(s.list("[", "]", Scanner::number)?),
        (Scalar::Float, false) => Attr::Float(s.number()?),
        (_, true) => Attr::Ints(s.list("[", "]", Scanner::number)?),
        (_, false) if field.value_names.is_empty() => Attr::Int(s.number()?),
        (_, false) => {
            let word = s.word()?;
            let number = field.value_names.iter().position(|known| *known == word);
            Attr::Int(number.with_context(|| format!("{} cannot be {word}", field.name))? as i64)
        }
    })
}

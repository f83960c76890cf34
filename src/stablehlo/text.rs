//! Reads StableHLO as text.
//!
//! MLIR writes an op either in the generic form, with its name in quotes, or in a syntax of the op's own. `custom` reads
//! the second into what the first would have given.

mod attrs;
mod custom;
mod dense;
mod locations;
mod scanner;
mod types;

use super::attr::Attr;
use super::program::{Id, Location, Op, Program, Region, Type};
use crate::error::printable;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use scanner::Scanner;
use std::sync::Arc;

/// How much of a file is looked at to tell whether it is MLIR.
const SNIFFED_BYTES: usize = 1 << 16;

pub fn is_mlir(bytes: &[u8]) -> bool {
    let (start, ..) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(SNIFFED_BYTES)]);
    let first = Scanner::new(&start).upcoming();
    let is_alias = first.starts_with("#loc")
        && first
            .lines()
            .next()
            .is_some_and(|line| line.contains("= loc("));
    is_alias
        || ["module", "func.func", "\"builtin.module\"", "\"func.func\""]
            .iter()
            .any(|word| first.starts_with(word))
}

pub fn read(bytes: &[u8]) -> Result<Program> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut parser = Parser {
        s: Scanner::new(&text),
        program: Program::default(),
        names: FxHashMap::default(),
        aliases: locations::aliases(&text),
    };
    parser.file().with_context(|| parser.s.position())?;
    Ok(parser.program)
}

struct Parser<'a> {
    s: Scanner<'a>,
    program: Program,
    /// One name may stand for all results of an op.
    names: FxHashMap<&'a str, Vec<Id>>,
    aliases: locations::Aliases<'a>,
}

/// An op as far as it has been read.
#[derive(Default)]
struct Draft {
    operands: Vec<Id>,
    attrs: Vec<(Arc<str>, Attr)>,
    regions: Vec<Region>,
    /// The results have the last of them.
    types: Vec<Type>,
}

impl Draft {
    /// The axes and the window of an op are attributes of their own, as they are in bytecode.
    fn set(&mut self, name: &str, attr: Attr) {
        match attr {
            Attr::Dict(group) if name.ends_with("dimension_numbers") => {
                self.attrs.extend_from_slice(group.entries())
            }
            _ => self.attrs.push((name.into(), attr)),
        }
    }
}

impl<'a> Parser<'a> {
    fn file(&mut self) -> Result<()> {
        let mut top = Region::default();
        while !self.s.upcoming().is_empty() {
            if self.s.eat("#") {
                self.s.word()?;
                self.s.expect("=")?;
                self.attr()?;
            } else if self.s.eat("{-#") {
                // Resources, which `dense_resource` refers to. No exporter of StableHLO keeps weights there.
                break;
            } else {
                self.op(&mut top)?;
            }
        }
        Ok(())
    }

    fn op(&mut self, region: &mut Region) -> Result<()> {
        let line = self.s.line();
        let result_names = self.result_names()?;
        let is_generic = self.s.is_at("\"");
        let full_name = if is_generic {
            self.s.string()?
        } else {
            self.s.word()?.into()
        };
        let name = ["stablehlo.", "func.", "builtin."]
            .iter()
            .find_map(|dialect| full_name.strip_prefix(dialect))
            .unwrap_or(&full_name);

        let mut draft = Draft::default();
        if is_generic {
            self.generic(&mut draft)?
        } else {
            self.custom(name, &mut draft)?
        }
        let in_file = Location {
            line: Some(line),
            ..Location::default()
        };
        let location = self.trailing_location()?.or(in_file);
        let results = self.define_results(&result_names, &draft.types)?;
        let op = Op {
            name: name.into(),
            operands: draft.operands,
            results,
            attrs: draft.attrs.into_iter().collect(),
            regions: draft.regions,
            location,
        };
        self.program.append(region, op)
    }

    /// `%a, %b:2 =`, as each name and the number of results that it stands for.
    fn result_names(&mut self) -> Result<Vec<(&'a str, usize)>> {
        let mut names = Vec::new();
        while self.s.eat("%") {
            let name = self.s.word()?;
            names.push((
                name,
                if self.s.eat(":") {
                    self.s.number::<u32>()? as usize
                } else {
                    1
                },
            ));
            if !self.s.eat(",") {
                self.s.expect("=")?;
                break;
            }
        }
        Ok(names)
    }

    fn define_results(&mut self, names: &[(&'a str, usize)], types: &[Type]) -> Result<Vec<Id>> {
        let count: usize = names.iter().map(|(_, count)| count).sum();
        let first = types
            .len()
            .checked_sub(count)
            .context("the op has more results than types")?;
        let results: Vec<_> = types[first..]
            .iter()
            .map(|ty| self.program.new_value(ty.clone(), None))
            .collect();
        let mut rest = results.iter().copied();
        for &(name, count) in names {
            self.names.insert(name, rest.by_ref().take(count).collect());
        }
        Ok(results)
    }

    /// `(operands) <{attributes}> (regions) {attributes} : type`
    fn generic(&mut self, draft: &mut Draft) -> Result<()> {
        draft.operands = self.list("(", ")", Self::operand)?;
        if self.s.eat("<") {
            self.attrs_into(draft)?;
            self.s.expect(">")?;
        }
        if self.s.is_at("(") {
            draft.regions = self.list("(", ")", |p| p.region(Vec::new()))?;
        }
        self.attrs_into(draft)?;
        self.s.expect(":")?;
        draft.types = self.result_types()?;
        Ok(())
    }

    /// Reads a dictionary, if one comes next.
    fn attrs_into(&mut self, draft: &mut Draft) -> Result<()> {
        if self.s.is_at("{") {
            for (name, attr) in self.dict()?.entries() {
                draft.set(name, attr.clone());
            }
        }
        Ok(())
    }

    fn operand(&mut self) -> Result<Id> {
        self.s.expect("%")?;
        let name = self.s.word()?;
        let index = if self.s.eat("#") { self.s.number()? } else { 0 };
        let id = self.names.get(name).and_then(|ids| ids.get::<usize>(index));
        id.copied()
            .with_context(|| format!("%{} is not defined", printable(name)))
    }

    /// `%name: type {attributes} loc(...)`
    fn argument(&mut self) -> Result<(Id, Attr)> {
        self.s.expect("%")?;
        let name = self.s.word()?;
        self.s.expect(":")?;
        let (ty, attrs) = self.type_with_attrs()?;
        let location = self.trailing_location()?;
        Ok((self.define_argument(name, ty, location), attrs))
    }

    fn arguments(&mut self) -> Result<Vec<Id>> {
        self.list("(", ")", |p| Ok(p.argument()?.0))
    }

    fn define_argument(&mut self, name: &'a str, ty: Type, location: Location) -> Id {
        let id = self.program.new_value(ty, location.name);
        self.names.insert(name, vec![id]);
        id
    }

    /// `arguments` are those that the op's own syntax has named. Otherwise a label lists them.
    fn region(&mut self, arguments: Vec<Id>) -> Result<Region> {
        self.nested(|p| {
            let mut region = Region {
                arguments,
                ..Region::default()
            };
            p.s.expect("{")?;
            if p.s.eat("^") {
                p.s.word()?;
                if p.s.is_at("(") {
                    region.arguments = p.arguments()?;
                }
                p.s.expect(":")?;
            }
            while !p.s.eat("}") {
                p.op(&mut region)?;
            }
            Ok(region)
        })
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.s.descend()?;
        let result = read(self)?;
        self.s.ascend();
        Ok(result)
    }

    /// Items with commas between them.
    fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.s.expect(open)?;
        let mut items = Vec::new();
        while !self.s.eat(close) {
            ensure!(
                items.is_empty() || self.s.eat(","),
                "expected ',' or '{close}'"
            );
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn trailing_location(&mut self) -> Result<Location> {
        locations::optional(&mut self.s, &self.aliases)
    }
}

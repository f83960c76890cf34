//! An MLIR module, the same whether it was read from bytecode or from text.

use super::attr::{Attr, Attrs};
use crate::error::{printable, unsupported};
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Of regions, of attributes and of types.
pub const MOST_NESTING: usize = 64;

/// A value of the program. No two regions share a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(usize);

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// -1 is an open size.
    Tensor(DType, Arc<[i64]>),
    /// The element type of a tensor or of a number.
    Element(DType),
    /// It holds nothing, and only orders effects.
    Token,
    /// One of another dialect, which a value has only between two casts.
    Foreign,
    /// One that TFLite has no counterpart of, by its name.
    Other(Arc<str>),
}

impl Type {
    pub fn tensor(element: Type, sizes: Vec<i64>) -> Result<Type> {
        crate::tensor::check_rank(sizes.len())?;
        let least: Vec<_> = sizes
            .iter()
            .map(|size| size.unsigned_abs() as usize)
            .collect();
        crate::tensor::checked_len(&least)?;
        Ok(match element {
            Type::Element(dtype) => Type::Tensor(dtype, sizes.into()),
            Type::Other(name) => Type::Other(name),
            _ => Type::Other("a tensor of tensors".into()),
        })
    }

    pub fn complex(part: &Type) -> Type {
        match part {
            Type::Element(DType::F32) => Type::Element(DType::C64),
            Type::Element(DType::F64) => Type::Element(DType::C128),
            _ => Type::Other("complex".into()),
        }
    }

    pub fn as_tensor(&self) -> Result<(DType, &[i64])> {
        match self {
            Type::Tensor(dtype, sizes) => Ok((*dtype, sizes)),
            Type::Other(name) => unsupported!("TFLite has no type like {}", printable(name)),
            Type::Element(_) | Type::Token | Type::Foreign => unsupported!("it needs a tensor"),
        }
    }
}

/// Where an op or an argument comes from, as far as the file says.
#[derive(Clone, Default)]
pub struct Location {
    /// JAX gives the path of the modules around it, as in `jit(f)/Dense_0/add`.
    pub name: Option<Arc<str>>,
    /// A file and a line of the user's program.
    pub place: Option<Arc<str>>,
    /// In the module's own text.
    pub line: Option<usize>,
}

impl Location {
    pub fn at(file: &str, line: u64) -> Location {
        Location {
            place: Some(format!("{file}:{line}").into()),
            ..Location::default()
        }
    }

    /// With `other` for what it does not say.
    pub fn or(self, other: Location) -> Location {
        Location {
            name: self.name.or(other.name),
            place: self.place.or(other.place),
            line: self.line.or(other.line),
        }
    }

    /// JAX gives no place to the ops of its library's functions, but only to their calls.
    pub fn within(&self, caller: &Location) -> Location {
        Location {
            place: self.place.clone().or(caller.place.clone()),
            ..self.clone()
        }
    }
}

#[derive(Default)]
pub struct Op {
    /// Those of StableHLO and of functions have no dialect in front.
    pub name: Arc<str>,
    pub operands: Vec<Id>,
    pub results: Vec<Id>,
    pub attrs: Attrs,
    pub regions: Vec<Region>,
    pub location: Location,
}

impl Op {
    /// A custom call goes by its target.
    pub fn title(&self) -> &str {
        match self.attrs.get("call_target_name") {
            Some(Attr::Text(target)) if &*self.name == "custom_call" => target,
            _ => &self.name,
        }
    }
}

/// A single block.
#[derive(Default)]
pub struct Region {
    pub arguments: Vec<Id>,
    /// Indices into the program's ops, without the closing return.
    pub ops: Vec<usize>,
    pub results: Vec<Id>,
}

struct Definition {
    ty: Type,
    producer: Option<usize>,
    /// Of an argument.
    name: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Program {
    ops: Vec<Op>,
    values: Vec<Definition>,
    /// The op that defines each.
    functions: FxHashMap<Arc<str>, usize>,
}

impl Program {
    /// Tells the form by the content.
    pub fn read(bytes: &bytes::Bytes) -> Result<Program> {
        if bytes.starts_with(super::bytecode::MAGIC) {
            super::bytecode::read(bytes)
        } else {
            super::text::read(bytes)
        }
    }

    pub(super) fn new_value(&mut self, ty: Type, name: Option<Arc<str>>) -> Id {
        self.values.push(Definition {
            ty,
            producer: None,
            name,
        });
        Id(self.values.len() - 1)
    }

    /// Adds `op` to the end of `region`.
    pub(super) fn append(&mut self, region: &mut Region, op: Op) -> Result<()> {
        let index = self.ops.len();
        match &*op.name {
            "return" => {
                region.results = op.operands;
                return Ok(());
            }
            "func" if op.regions.len() == 1 => {
                let name = op.attrs.text("sym_name")?;
                let earlier = self.functions.insert(name.into(), index);
                ensure!(
                    earlier.is_none(),
                    "two functions are named '{}'",
                    printable(name)
                );
            }
            _ => {}
        }
        for result in &op.results {
            self.values[result.0].producer = Some(index);
        }
        region.ops.push(index);
        self.ops.push(op);
        Ok(())
    }

    pub(super) fn ty(&self, id: Id) -> &Type {
        &self.values[id.0].ty
    }

    pub(super) fn name(&self, id: Id) -> Option<&str> {
        self.values[id.0].name.as_deref()
    }

    pub(super) fn producer(&self, id: Id) -> Option<&Op> {
        Some(&self.ops[self.values[id.0].producer?])
    }

    pub(super) fn ops_in<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = &'a Op> {
        region.ops.iter().map(|&index| &self.ops[index])
    }

    /// The op whose one region is the function's body.
    pub(super) fn function(&self, name: &str) -> Result<&Op> {
        let index = self
            .functions
            .get(name)
            .with_context(|| format!("the module has no function '{}'", printable(name)))?;
        Ok(&self.ops[*index])
    }

    /// The values from outside that `regions` read.
    pub(super) fn captured(&self, regions: &[Region]) -> Vec<Id> {
        let mut captured = Vec::new();
        self.list_captured(regions, &mut FxHashSet::default(), &mut captured);
        captured
    }

    fn list_captured(&self, regions: &[Region], met: &mut FxHashSet<Id>, captured: &mut Vec<Id>) {
        for region in regions {
            met.extend(&region.arguments);
            for op in self.ops_in(region) {
                captured.extend(op.operands.iter().filter(|&&id| met.insert(id)));
                self.list_captured(&op.regions, met, captured);
                met.extend(&op.results);
            }
            captured.extend(region.results.iter().filter(|&&id| met.insert(id)));
        }
    }

    /// Of the first argument of `main`.
    pub fn first_dtype(&self) -> Option<DType> {
        let first = self.function("main").ok()?.regions[0].arguments.first()?;
        Some(self.ty(*first).as_tensor().ok()?.0)
    }

    /// How often each op is written.
    pub fn op_counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for op in self
            .ops
            .iter()
            .filter(|op| !matches!(&*op.name, "func" | "module"))
        {
            *counts.entry(op.title().into()).or_default() += 1;
        }
        counts
    }
}

//! Decodes attributes, types and locations when they are first needed. Each starts with a code that its dialect defines.

use super::cursor::Cursor;
use super::tables::{Entry, Tables};
use crate::stablehlo::attr::{Attr, Attrs};
use crate::stablehlo::program::{Location, MOST_NESTING, Type};
use crate::tensor::DType;
use anyhow::{Context, Result, bail, ensure};

const DIRECTIONS: &[&str] = &["EQ", "NE", "GE", "GT", "LE", "LT"];
const COMPARISONS: &[&str] = &["NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"];
const TRANSFORMS: &[&str] = &["FFT", "IFFT", "RFFT", "IRFFT"];
/// Of a dictionary. Every op that refers to one may copy it.
const MOST_KEYS: usize = 256;

pub struct Entries<'a> {
    tables: &'a Tables,
    attrs: Vec<Option<Attr>>,
    types: Vec<Option<Type>>,
    locations: Vec<Option<Location>>,
    depth: usize,
}

impl<'a> Entries<'a> {
    pub fn new(tables: &'a Tables) -> Entries<'a> {
        Entries {
            tables,
            attrs: vec![None; tables.attrs.len()],
            types: vec![None; tables.types.len()],
            locations: vec![None; tables.attrs.len()],
            depth: 0,
        }
    }

    /// Gives `decode` the entry's dialect, its code, and what follows that. An entry in text has the dialect "".
    fn decode<T>(
        &mut self,
        entry: Option<&Entry>,
        decode: fn(&mut Self, &str, u64, &mut Cursor) -> Result<T>,
    ) -> Result<T> {
        let entry = entry.context("an attribute or a type is missing")?;
        ensure!(
            self.depth < MOST_NESTING,
            "attributes nest past the limit of {MOST_NESTING} levels"
        );
        let mut data = entry.data.clone();
        let code = if entry.dialect.is_some() {
            data.number()?
        } else {
            0
        };
        self.depth += 1;
        let decoded = decode(
            self,
            entry.dialect.as_deref().unwrap_or(""),
            code,
            &mut data,
        );
        self.depth -= 1;
        decoded
    }

    pub fn ty(&mut self, index: usize) -> Result<Type> {
        if let Some(Some(known)) = self.types.get(index) {
            return Ok(known.clone());
        }
        let ty = self.decode(self.tables.types.get(index), Self::decode_type)?;
        Ok(self.types[index].insert(ty).clone())
    }

    pub fn attr(&mut self, index: usize) -> Result<Attr> {
        if let Some(Some(known)) = self.attrs.get(index) {
            return Ok(known.clone());
        }
        let attr = self.decode(self.tables.attrs.get(index), Self::decode_attr)?;
        Ok(self.attrs[index].insert(attr).clone())
    }

    pub fn dict(&mut self, index: usize) -> Result<Attrs> {
        match self.attr(index)? {
            Attr::Dict(entries) => Ok(entries),
            _ => bail!("an op's attributes are no dictionary"),
        }
    }

    /// One that cannot be read says nothing: a stack of calls may well be deeper than attributes can nest.
    pub fn location(&mut self, index: usize) -> Location {
        match self.locations.get_mut(index) {
            Some(Some(known)) => return known.clone(),
            Some(slot) => *slot = Some(Location::default()),
            None => return Location::default(),
        }
        let location = self
            .decode(self.tables.attrs.get(index), Self::decode_location)
            .unwrap_or_default();
        self.locations[index].insert(location).clone()
    }

    fn decode_type(&mut self, dialect: &str, code: u64, data: &mut Cursor) -> Result<Type> {
        use DType::*;
        if dialect != "vhlo" {
            return Ok(Type::Foreign);
        }
        Ok(match code {
            0 => Type::Element(Bool),
            1 => Type::complex(&self.ty(data.index()?)?),
            2..=5 => Type::Element([BF16, F16, F32, F64][code as usize - 2]),
            // An index.
            9 => Type::Element(I64),
            10..=19 => {
                Type::Element([I4, I8, I16, I32, I64, U4, U8, U16, U32, U64][code as usize - 10])
            }
            20 => {
                let sizes = data.list(|data| Ok(data.signed()?.max(-1)))?;
                Type::tensor(self.ty(data.index()?)?, sizes)?
            }
            22 => Type::Token,
            6 | 7 | 27..=29 | 35..=40 => Type::Other("floats of 8 bits or fewer".into()),
            21 => Type::Other("a tensor with bounded sizes".into()),
            23 => Type::Other("a tuple".into()),
            24 | 30 => Type::Other("StableHLO's quantized tensors".into()),
            _ => Type::Other(format!("VHLO's number {code}").into()),
        })
    }

    fn decode_attr(&mut self, dialect: &str, code: u64, data: &mut Cursor) -> Result<Attr> {
        Ok(match (dialect, code) {
            ("builtin", 1) | ("vhlo", 6) => {
                let entries =
                    data.list(|data| Ok((self.text(data)?, self.attr(data.index()?)?)))?;
                ensure!(
                    entries.len() <= MOST_KEYS,
                    "a dictionary has over {MOST_KEYS} keys"
                );
                Attr::Dict(entries.into_iter().collect())
            }
            ("builtin", 2) | ("vhlo", 14) => Attr::Text(self.tables.string(data.index()?)?),
            ("vhlo", 1) => Attr::List(data.list(|data| self.attr(data.index()?))?.into()),
            ("vhlo", 2) => Attr::Int(data.number()? as i64),
            ("vhlo", 3) => enum_value(DIRECTIONS, data)?,
            ("vhlo", 4) => enum_value(COMPARISONS, data)?,
            ("vhlo", 7) => enum_value(TRANSFORMS, data)?,
            ("vhlo", 8 | 9) => number(&self.ty(data.index()?)?, data)?,
            ("vhlo", 15) => Attr::from_raw(&self.ty(data.index()?)?, data.blob()?.rest().clone())?,
            _ => Attr::Other,
        })
    }

    fn text(&mut self, data: &mut Cursor) -> Result<std::sync::Arc<str>> {
        match self.attr(data.index()?)? {
            Attr::Text(text) => Ok(text),
            _ => bail!("a name is no string"),
        }
    }

    fn decode_location(&mut self, dialect: &str, code: u64, data: &mut Cursor) -> Result<Location> {
        Ok(match (dialect, code) {
            // A call, which has its callee first.
            ("builtin", 10) => self.location(data.index()?),
            ("builtin", 11) => Location::at(&self.text(data)?, data.number()?),
            // Several that were fused.
            ("builtin", 12 | 13) => data
                .list(|data| Ok(self.location(data.index()?)))?
                .into_iter()
                .fold(Location::default(), Location::or),
            ("builtin", 14) => Location {
                name: Some(self.text(data)?),
                ..self.location(data.index()?)
            },
            // A range, which has its first line first.
            ("builtin", 22) => Location::at(
                &self.text(data)?,
                data.list(Cursor::number)?.first().copied().unwrap_or(0),
            ),
            _ => Location::default(),
        })
    }
}

fn enum_value(names: &[&str], data: &mut Cursor) -> Result<Attr> {
    Ok(Attr::Text(
        (*names
            .get(data.index()?)
            .context("an enum has an unknown value")?)
        .into(),
    ))
}

/// The file has a number's bits, extended with zeros.
fn number(ty: &Type, data: &mut Cursor) -> Result<Attr> {
    Ok(match ty {
        Type::Element(DType::F32) => Attr::Float(f32::from_bits(data.signed()? as u32).into()),
        Type::Element(DType::F64) => Attr::Float(f64::from_bits(data.signed()? as u64)),
        Type::Element(DType::I32) => Attr::Int((data.signed()? as i32).into()),
        Type::Element(DType::I64 | DType::U32 | DType::U64) => Attr::Int(data.signed()?),
        _ => Attr::Other,
    })
}

//! A list of tensors, held as separate values while its indices are known, and as one dense tensor otherwise.

mod dense;

use crate::error::unsupported;
use crate::ir::{Dim, Graph, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};
use dense::{Dense, Layout};
use std::collections::BTreeSet;

/// A longer list is dense from the start, since each write copies the separate values.
const MOST_SEPARATE: i64 = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct List {
    /// As declared.
    element: Type,
    content: Content,
}

#[derive(Clone, Debug, PartialEq)]
enum Content {
    /// `None` is an element that was never written, and reads as zeros.
    Separate(Vec<Option<Value>>),
    Unwritten {
        len: Value,
    },
    Dense(Dense),
}

impl List {
    pub fn reserve(b: &Builder, element: Type, len: Value) -> Result<List> {
        if element.dtype == DType::Variant {
            unsupported!("a list of lists has no dense form");
        }
        let known = b.fact(len).int();
        ensure!(
            known.is_none_or(|len| len >= 0),
            "a list cannot have a negative length"
        );
        let separate = known
            .filter(|&len| len <= MOST_SEPARATE)
            .map(|len| Content::Separate(vec![None; len as usize]));
        Ok(List {
            element,
            content: separate.unwrap_or(Content::Unwritten { len }),
        })
    }

    pub fn from_tensor(b: &Builder, element: Type, buffer: Value) -> Result<List> {
        ensure!(
            b.ty(buffer).rank() != Some(0),
            "a scalar cannot be split into a list"
        );
        Ok(List {
            element,
            content: Content::Dense(Dense::even(buffer)),
        })
    }

    pub fn of_values(element: Type, values: Vec<Value>) -> List {
        List {
            element,
            content: Content::Separate(values.into_iter().map(Some).collect()),
        }
    }

    fn with(&self, content: Content) -> List {
        List {
            element: self.element.clone(),
            content,
        }
    }

    /// Adds what an op says of the elements' shape.
    pub fn declaring(&self, element: &Type) -> List {
        List {
            element: self
                .element
                .merge(element)
                .unwrap_or_else(|| self.element.clone()),
            content: self.content.clone(),
        }
    }

    pub fn dtype(&self) -> DType {
        self.element.dtype
    }

    pub fn carriers(&self) -> Vec<Value> {
        match &self.content {
            Content::Separate(_) => Vec::new(),
            Content::Unwritten { len } => vec![*len],
            Content::Dense(dense) => dense.carriers(),
        }
    }

    pub fn with_carriers(&self, carriers: &[Value]) -> List {
        self.with(match &self.content {
            Content::Dense(dense) => Content::Dense(dense.with_carriers(carriers)),
            _ => Content::Unwritten { len: carriers[0] },
        })
    }

    /// The same list with carriers.
    pub fn portable(&self, b: &mut Builder) -> Result<List> {
        let Content::Separate(values) = &self.content else {
            return Ok(self.clone());
        };
        let (len, written) = (
            self.len(b)?,
            values.iter().flatten().copied().collect::<Vec<_>>(),
        );
        let Some(&first) = written.first() else {
            return Ok(self.with(Content::Unwritten { len }));
        };
        if written.iter().all(|&value| b.ty(value) == b.ty(first)) {
            return Ok(self.with(Content::Dense(Dense::even(self.stack(b)?))));
        }
        let extents = [vec![len], b.dim_values(first)?].concat();
        let mut dense = Dense::blank(b, &extents, self.dtype(), &BTreeSet::new())?;
        for (index, value) in (0..)
            .zip(values)
            .filter_map(|(index, value)| Some((index, (*value)?)))
        {
            let index = b.int(index);
            dense = dense.set(b, index, value, &self.element)?;
        }
        Ok(self.with(Content::Dense(dense)))
    }

    /// `None` for a list that has no buffer.
    pub fn layout(&self, graph: &Graph) -> Option<Layout> {
        if let Content::Dense(dense) = &self.content {
            Some(dense.layout(graph))
        } else {
            None
        }
    }

    /// Whether the list has a place for each carrier of a list with `layout`.
    pub fn covers(&self, graph: &Graph, layout: &Layout) -> bool {
        self.layout(graph)
            .is_some_and(|own| own.uneven.is_superset(&layout.uneven))
    }

    /// This portable list in a form that [covers](Self::covers) `layout`, which may be of another graph.
    pub fn covering(&self, b: &mut Builder, layout: &Layout) -> Result<List> {
        Ok(self.with(Content::Dense(match &self.content {
            Content::Dense(dense) => dense.tracking(b, &layout.uneven)?,
            _ => self.blank(b, layout)?,
        })))
    }

    /// This list, declared to hold the elements of `other` too.
    pub fn admitting(&self, other: &List) -> Option<List> {
        Some(List {
            element: self.element.join(&other.element)?,
            content: self.content.clone(),
        })
    }

    /// A buffer for a list without content. An extent that nothing here tells is 1, and a write widens it.
    fn blank(&self, b: &mut Builder, layout: &Layout) -> Result<Dense> {
        let declared = self
            .element
            .merge(&layout.element)
            .unwrap_or_else(|| layout.element.clone());
        let (Some(stored), Some(declared)) = (
            layout.element.merge(&declared).and_then(|ty| ty.dims),
            declared.dims,
        ) else {
            unsupported!(
                "the shape of the list's elements is unknown\ngive the list an element_shape, or the inputs a shape with --shape"
            );
        };
        let mut extents = vec![self.len(b)?];
        for (stored, declared) in stored.into_iter().zip(declared) {
            extents.push(
                b.find_extent(stored)?
                    .or(b.find_extent(declared)?)
                    .unwrap_or_else(|| b.int(1)),
            );
        }
        Dense::blank(b, &extents, self.dtype(), &layout.uneven)
    }

    /// A list without content gets a buffer for elements of the type `element`.
    fn dense(&self, b: &mut Builder, element: Type) -> Result<Dense> {
        match self.portable(b)?.content {
            Content::Dense(dense) => Ok(dense),
            _ => self.blank(
                b,
                &Layout {
                    element,
                    uneven: BTreeSet::new(),
                },
            ),
        }
    }

    fn readable(&self, b: &mut Builder) -> Result<Dense> {
        self.dense(b, self.element.clone())
    }

    pub fn len(&self, b: &mut Builder) -> Result<Value> {
        match &self.content {
            Content::Separate(values) => Ok(b.int(values.len() as i64)),
            Content::Unwritten { len } => Ok(*len),
            Content::Dense(dense) => dense.len(b),
        }
    }

    /// All elements along a new first axis. TensorFlow too needs them to have one shape for this.
    pub fn stack(&self, b: &mut Builder) -> Result<Value> {
        match &self.content {
            Content::Separate(values) if let Some(&written) = values.iter().flatten().next() => {
                let zeros = b.fill_like(written, 0.0).unwrap_or(written);
                b.pack(
                    &values
                        .iter()
                        .map(|value| value.unwrap_or(zeros))
                        .collect::<Vec<_>>(),
                    0,
                )
            }
            _ => self.readable(b)?.stack(b),
        }
    }

    pub fn get(&self, b: &mut Builder, index: Value) -> Result<Value> {
        if let (Content::Separate(values), Some(index)) = (&self.content, b.fact(index).int())
            && let Some(value) = values
                .get(index as usize)
                .with_context(|| format!("the list has no element {index}"))?
        {
            return Ok(*value);
        }
        self.readable(b)?.get(b, index)
    }

    /// `grows` lets an index past the end lengthen the list.
    pub fn set(&self, b: &mut Builder, index: Value, value: Value, grows: bool) -> Result<List> {
        ensure!(
            self.element.merge(b.ty(value)).is_some(),
            "a list of {} cannot hold {}",
            self.element,
            b.ty(value)
        );
        if let (Content::Separate(values), Some(index @ 0..MOST_SEPARATE)) =
            (&self.content, b.fact(index).int())
        {
            let (mut values, index) = (values.clone(), index as usize);
            ensure!(
                grows || index < values.len(),
                "the list has no element {index}"
            );
            values.resize(values.len().max(index + 1), None);
            values[index] = Some(value);
            return Ok(self.with(Content::Separate(values)));
        }
        let mut dense = self.dense(b, b.ty(value).clone())?;
        if grows {
            let needed = b.add(index, 1.0)?;
            dense = dense.lengthen(b, needed)?;
        }
        Ok(self.with(Content::Dense(dense.set(b, index, value, &self.element)?)))
    }

    pub fn push(&self, b: &mut Builder, value: Value) -> Result<List> {
        if let Content::Separate(values) = &self.content {
            let end = b.int(values.len() as i64);
            return self.set(b, end, value, true);
        }
        Ok(
            self.with(Content::Dense(self.dense(b, b.ty(value).clone())?.push(
                b,
                value,
                &self.element,
            )?)),
        )
    }

    /// The list without its last element, and that element.
    pub fn pop(&self, b: &mut Builder) -> Result<(List, Value)> {
        let len = self.len(b)?;
        let last = b.sub(len, 1.0)?;
        let value = self.get(b, last)?;
        let rest = match &self.content {
            Content::Dense(dense) => self.with(Content::Dense(dense.truncate(b, last)?)),
            _ => self.resize(b, last)?,
        };
        Ok((rest, value))
    }

    pub fn resize(&self, b: &mut Builder, len: Value) -> Result<List> {
        if let (Content::Separate(values), Some(len @ 0..=MOST_SEPARATE)) =
            (&self.content, b.fact(len).int())
        {
            return Ok(self.with(Content::Separate(
                values
                    .iter()
                    .copied()
                    .chain(std::iter::repeat(None))
                    .take(len as usize)
                    .collect(),
            )));
        }
        Ok(self.with(match self.portable(b)?.content {
            Content::Dense(dense) => Content::Dense(dense.lengthen(b, len)?.truncate(b, len)?),
            _ => Content::Unwritten { len },
        }))
    }

    /// Writes each row of `rows` at its index, in a list of `len` elements.
    pub fn scatter(
        &self,
        b: &mut Builder,
        indices: Value,
        rows: Value,
        len: Value,
    ) -> Result<List> {
        ensure!(b.ty(rows).rank() != Some(0), "a scalar has no rows");
        let (resized, only_rows) = (self.resize(b, len)?.portable(b)?, Dense::even(rows));
        if resized.layout(b).is_none() && counts_up_to(b, indices, len) {
            return Ok(self.with(Content::Dense(only_rows)));
        }
        let dense = resized.dense(b, only_rows.layout(b).element)?;
        Ok(self.with(Content::Dense(dense.scatter(
            b,
            indices,
            rows,
            &self.element,
        )?)))
    }

    pub fn gather(&self, b: &mut Builder, indices: Value) -> Result<Value> {
        let len = self.len(b)?;
        if counts_up_to(b, indices, len) {
            self.stack(b)
        } else {
            self.readable(b)?.select(b, indices)?.stack(b)
        }
    }

    /// The elements joined along their own first axis, and the length of each as int64.
    pub fn concat(&self, b: &mut Builder) -> Result<[Value; 2]> {
        let (joined, lengths) = match &self.content {
            Content::Separate(values)
                if let Some(values @ [_, ..]) = values
                    .iter()
                    .copied()
                    .collect::<Option<Vec<_>>>()
                    .as_deref() =>
            {
                let lengths: Vec<_> = values
                    .iter()
                    .map(|&value| b.dim(value, 0))
                    .collect::<Result<_>>()?;
                (b.concat(values, 0)?, b.pack(&lengths, 0)?)
            }
            _ => self.readable(b)?.concat(b)?,
        };
        Ok([joined, b.cast(lengths, DType::I64)?])
    }

    /// As TensorFlow reports it: -1 for an unknown extent, or alone for an unknown rank.
    pub fn element_shape(&self, b: &mut Builder) -> Result<Value> {
        let sizes = self.element.sizes();
        Ok(if let Some(sizes) = sizes {
            b.ints(&sizes)
        } else {
            b.int(-1)
        })
    }
}

/// Whether `indices` is certain to be 0, 1, ... `len` - 1.
fn counts_up_to(b: &Builder, indices: Value, len: Value) -> bool {
    let extent = |value: Value| {
        b.fact(value)
            .elements()
            .and_then(|elements| elements.first().copied()?)
    };
    if let Some(values) = b.fact(indices).ints() {
        return extent(len) == Some(Dim::from(values.len()))
            && values
                .into_iter()
                .zip(0..)
                .all(|(index, place)| index == place);
    }
    let Some(range) = b
        .producer(indices)
        .map(|id| b.op(id))
        .filter(|op| op.code == Code::Range)
    else {
        return false;
    };
    let ends_at_len = range.inputs[1] == len
        || extent(len).is_some_and(|len| extent(range.inputs[1]) == Some(len));
    ends_at_len
        && b.fact(range.inputs[0]).int() == Some(0)
        && b.fact(range.inputs[2]).int() == Some(1)
}

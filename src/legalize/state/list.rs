//! A list of tensors, for which TFLite has no type.
//!
//! While its length and all indices are known at conversion, a list is held as separate values, and reading or writing
//! it emits nothing. Otherwise it is one [`Dense`] tensor with a row for each element, which is also the form in which
//! it enters a loop or a branch. A list that nothing has written is only a length, since often the first write is what
//! tells the shape of its elements.
//!
//! A loop passes a list on as plain tensors, its *carriers*: the buffer, and for each *uneven* axis, along which the elements
//! differ in size, a vector of their extents. Say that a loop appends ever longer rows to an empty list. Before the loop the
//! list has only a length; after one turn it has a buffer and one such vector. Both ends of a loop need the same carriers, so
//! the list that goes in is given the [`Layout`] of the one that comes out, with [`List::covering`].
//!
//! Lists are values, as in TensorFlow: a write returns a new list.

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
    /// The type of the elements, as declared.
    element: Type,
    content: Content,
    /// Whether TensorFlow holds it as a vector of variants, and not behind a list's handle.
    is_vector: bool,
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

/// A list's elements, joined along their own first axis.
pub struct Concatenation {
    pub joined: Value,
    /// The extent of each element along that axis.
    pub lengths: Value,
}

/// Making lists.
impl List {
    /// A list of `len` elements that are not written yet.
    pub fn reserve(b: &Builder, element: Type, len: Value) -> Result<List> {
        // What the variants hold shows at the first write.
        let element = if element.dtype == DType::Variant {
            Type::unranked(DType::Variant)
        } else {
            element
        };

        let known_len = b.fact(len).int();
        ensure!(
            known_len.is_none_or(|len| len >= 0),
            "a list cannot have a negative length"
        );

        let content = match known_len {
            Some(len @ 0..=MOST_SEPARATE) => Content::Separate(vec![None; len as usize]),
            _ => Content::Unwritten { len },
        };
        Ok(List {
            element,
            content,
            is_vector: false,
        })
    }

    /// A list of the rows of `buffer`.
    pub fn from_tensor(b: &Builder, element: Type, buffer: Value) -> Result<List> {
        ensure!(
            b.ty(buffer).rank() != Some(0),
            "a scalar cannot be split into a list"
        );
        let content = Content::Dense(Dense::even(buffer));
        Ok(List {
            element,
            content,
            is_vector: false,
        })
    }

    /// A list of the rows of a ragged tensor.
    pub fn from_splits(b: &mut Builder, values: Value, splits: Value) -> Result<List> {
        let content = Content::Dense(Dense::ragged(b, values, splits)?);
        Ok(List {
            element: Type::unranked(b.dtype(values)),
            content,
            is_vector: false,
        })
    }

    pub fn as_vector(&self, is_vector: bool) -> List {
        List {
            is_vector,
            ..self.clone()
        }
    }

    pub fn is_vector(&self) -> bool {
        self.is_vector
    }

    /// A list of variants takes the dtype of what they hold.
    fn holding(&self, dtype: DType) -> List {
        match self.dtype() {
            DType::Variant => List {
                element: Type::unranked(dtype),
                ..self.clone()
            },
            _ => self.clone(),
        }
    }

    pub fn of_values(element: Type, values: Vec<Value>) -> List {
        let content = Content::Separate(values.into_iter().map(Some).collect());
        List {
            element,
            content,
            is_vector: false,
        }
    }

    /// Adds what an op says of the elements' shape.
    pub fn declaring(&self, element: &Type) -> List {
        let merged = self.element.merge(element);
        List {
            element: merged.unwrap_or_else(|| self.element.clone()),
            ..self.clone()
        }
    }

    /// This list, declared to hold the elements of `other` too. `None` if their dtypes differ.
    pub fn join(&self, other: &List) -> Option<List> {
        Some(List {
            element: self.element.join(&other.element)?,
            ..self.clone()
        })
    }

    fn with(&self, content: Content) -> List {
        List {
            element: self.element.clone(),
            content,
            is_vector: self.is_vector,
        }
    }

    fn with_dense(&self, dense: Dense) -> List {
        self.with(Content::Dense(dense))
    }
}

/// Changing a list's form, mostly so that it can cross into another graph.
impl List {
    /// The values that carry a [portable](Self::portable) list into or out of another graph.
    pub fn carriers(&self) -> Vec<Value> {
        match &self.content {
            Content::Separate(_) => Vec::new(),
            Content::Unwritten { len } => vec![*len],
            Content::Dense(dense) => dense.carriers(),
        }
    }

    pub fn with_carriers(&self, carriers: &[Value]) -> List {
        match &self.content {
            Content::Dense(dense) => self.with_dense(dense.with_carriers(carriers)),
            _ => self.with(Content::Unwritten { len: carriers[0] }),
        }
    }

    /// The same list in a form that has carriers.
    pub fn portable(&self, b: &mut Builder) -> Result<List> {
        let Content::Separate(values) = &self.content else {
            return Ok(self.clone());
        };
        let len = self.len(b)?;
        let mut written = values.iter().flatten();
        let Some(&first) = written.next() else {
            return Ok(self.with(Content::Unwritten { len }));
        };
        if written.all(|&value| b.ty(value) == b.ty(first)) {
            return Ok(self.with_dense(Dense::even(self.stack(b)?)));
        }

        // The elements may differ in shape. Writing them one by one widens the buffer as needed.
        let mut extents = vec![len];
        extents.extend(b.dim_values(first)?);
        let mut dense = Dense::blank(b, &extents, self.dtype(), &BTreeSet::new())?;
        for (index, value) in values.iter().enumerate() {
            if let Some(value) = *value {
                let index = b.int(index as i64);
                dense = dense.set(b, index, value, &self.element)?;
            }
        }
        Ok(self.with_dense(dense))
    }

    /// `None` for a list that has no buffer.
    pub fn layout(&self, graph: &Graph) -> Option<Layout> {
        match &self.content {
            Content::Dense(dense) => Some(dense.layout(graph)),
            _ => None,
        }
    }

    /// Whether the list has a place for each carrier of a list with `layout`.
    pub fn covers(&self, graph: &Graph, layout: &Layout) -> bool {
        self.layout(graph)
            .is_some_and(|own| own.uneven.is_superset(&layout.uneven))
    }

    /// This portable list in a form that [covers](Self::covers) `layout`, which may be of another graph.
    pub fn covering(&self, b: &mut Builder, layout: &Layout) -> Result<List> {
        let list = self.holding(layout.element.dtype);
        let dense = match &list.content {
            Content::Dense(dense) => dense.tracking(b, &layout.uneven)?,
            _ => list.blank(b, layout)?,
        };
        Ok(list.with_dense(dense))
    }

    /// A buffer for a list without content. An extent that nothing here tells is 1, and a write widens it.
    fn blank(&self, b: &mut Builder, layout: &Layout) -> Result<Dense> {
        // An extent may have one symbol in the layout and another in the declaration, and this graph may know either.
        // A merge keeps the symbols of its first type, so there is one for each.
        let as_declared = self.element.merge(&layout.element);
        let as_declared = as_declared.unwrap_or_else(|| layout.element.clone());
        let as_laid_out = layout.element.merge(&as_declared).and_then(|ty| ty.dims);
        let (Some(first_choices), Some(second_choices)) = (as_laid_out, as_declared.dims) else {
            unsupported!(
                "the shape of the list's elements is unknown\ngive the list an element_shape, or the inputs a shape with --shape"
            );
        };

        let mut extents = vec![self.len(b)?];
        for (&first, &second) in first_choices.iter().zip(&second_choices) {
            let found = b.find_extent(first)?.or(b.find_extent(second)?);
            extents.push(found.unwrap_or_else(|| b.int(1)));
        }
        Dense::blank(b, &extents, self.dtype(), &layout.uneven)
    }

    /// The dense form. A list without content gets a buffer for elements of the type `element`.
    fn dense_for(&self, b: &mut Builder, element: Type) -> Result<Dense> {
        if let Content::Dense(dense) = self.portable(b)?.content {
            return Ok(dense);
        }
        let layout = Layout {
            element,
            uneven: BTreeSet::new(),
        };
        self.blank(b, &layout)
    }

    /// The dense form, for a read: only the declaration can tell the shape of elements that were never written.
    fn dense(&self, b: &mut Builder) -> Result<Dense> {
        self.dense_for(b, self.element.clone())
    }
}

/// Reading a list.
impl List {
    pub fn dtype(&self) -> DType {
        self.element.dtype
    }

    /// As TensorFlow reports it: -1 for an unknown extent, or alone for an unknown rank.
    pub fn element_shape(&self, b: &mut Builder) -> Value {
        match self.element.sizes() {
            Some(sizes) => b.ints(&sizes),
            None => b.int(-1),
        }
    }

    pub fn len(&self, b: &mut Builder) -> Result<Value> {
        match &self.content {
            Content::Separate(values) => Ok(b.int(values.len() as i64)),
            Content::Unwritten { len } => Ok(*len),
            Content::Dense(dense) => dense.len(b),
        }
    }

    pub fn get(&self, b: &mut Builder, index: Value) -> Result<Value> {
        if let Content::Separate(values) = &self.content
            && let Some(index) = b.fact(index).int()
        {
            let element = values
                .get(index as usize)
                .with_context(|| format!("the list has no element {index}"))?;
            if let Some(value) = *element {
                return Ok(value);
            }
        }
        self.dense(b)?.get(b, index)
    }

    /// All elements along a new first axis. TensorFlow too needs them to have one shape for this.
    pub fn stack(&self, b: &mut Builder) -> Result<Value> {
        if let Some(values) = self.all_separate_values() {
            return b.pack(&values, 0);
        }
        if let Content::Separate(values) = &self.content
            && let Some(&written) = values.iter().flatten().next()
        {
            let zeros = b.fill_like(written, 0.0)?;
            let rows: Vec<_> = values.iter().map(|value| value.unwrap_or(zeros)).collect();
            return b.pack(&rows, 0);
        }
        self.dense(b)?.stack(b)
    }

    pub fn gather(&self, b: &mut Builder, indices: Value) -> Result<Value> {
        let len = self.len(b)?;
        if counts_up_to(b, indices, len) {
            return self.stack(b);
        }
        self.dense(b)?.select(b, indices)?.stack(b)
    }

    pub fn concat(&self, b: &mut Builder) -> Result<Concatenation> {
        let Some(values) = self.all_separate_values() else {
            return self.dense(b)?.concat(b);
        };

        let mut lengths = Vec::new();
        for &value in &values {
            lengths.push(b.dim(value, 0)?);
        }
        let joined = b.concat(&values, 0)?;
        let lengths = b.pack(&lengths, 0)?;
        Ok(Concatenation { joined, lengths })
    }

    /// The elements, if there are any, and all are written and held separately.
    fn all_separate_values(&self) -> Option<Vec<Value>> {
        match &self.content {
            Content::Separate(values) if !values.is_empty() => values.iter().copied().collect(),
            _ => None,
        }
    }
}

/// Writing to a list.
impl List {
    /// `grows` lets an index past the end lengthen the list.
    pub fn set(&self, b: &mut Builder, index: Value, value: Value, grows: bool) -> Result<List> {
        if self.dtype() == DType::Variant && b.dtype(value) != DType::Variant {
            return self.holding(b.dtype(value)).set(b, index, value, grows);
        }
        ensure!(
            self.element.merge(b.ty(value)).is_some(),
            "a list of {} cannot hold {}",
            self.element,
            b.ty(value)
        );

        if let Content::Separate(values) = &self.content
            && let Some(index @ 0..MOST_SEPARATE) = b.fact(index).int()
        {
            let index = index as usize;
            let mut values = values.clone();
            if index >= values.len() {
                ensure!(grows, "the list has no element {index}");
                values.resize(index + 1, None);
            }
            values[index] = Some(value);
            return Ok(self.with(Content::Separate(values)));
        }

        let mut dense = self.dense_for(b, b.ty(value).clone())?;
        if grows {
            let needed = b.add(index, 1)?;
            dense = dense.lengthen(b, needed)?;
        }
        let dense = dense.set(b, index, value, &self.element)?;
        Ok(self.with_dense(dense))
    }

    pub fn push(&self, b: &mut Builder, value: Value) -> Result<List> {
        if let Content::Separate(values) = &self.content {
            let end = b.int(values.len() as i64);
            return self.set(b, end, value, true);
        }
        let dense = self.dense_for(b, b.ty(value).clone())?;
        let dense = dense.push(b, value, &self.element)?;
        Ok(self.with_dense(dense))
    }

    /// The list without its last element, and that element.
    pub fn pop(&self, b: &mut Builder) -> Result<(List, Value)> {
        let len = self.len(b)?;
        let last = b.sub(len, 1)?;
        let value = self.get(b, last)?;
        let rest = match &self.content {
            Content::Dense(dense) => self.with_dense(dense.truncate(b, last)?),
            _ => self.resize(b, last)?,
        };
        Ok((rest, value))
    }

    pub fn resize(&self, b: &mut Builder, len: Value) -> Result<List> {
        if let Content::Separate(values) = &self.content
            && let Some(len @ 0..=MOST_SEPARATE) = b.fact(len).int()
        {
            let mut values = values.clone();
            values.resize(len as usize, None);
            return Ok(self.with(Content::Separate(values)));
        }

        let Content::Dense(dense) = self.portable(b)?.content else {
            return Ok(self.with(Content::Unwritten { len }));
        };
        let dense = dense.lengthen(b, len)?.truncate(b, len)?;
        Ok(self.with_dense(dense))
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
        let resized = self.resize(b, len)?.portable(b)?;

        // Rows that fill an unwritten list in order are its buffer as they are.
        let only_rows = Dense::even(rows);
        if resized.layout(b).is_none() && counts_up_to(b, indices, len) {
            return Ok(self.with_dense(only_rows));
        }

        let dense = resized.dense_for(b, only_rows.layout(b).element)?;
        let dense = dense.scatter(b, indices, rows, &self.element)?;
        Ok(self.with_dense(dense))
    }
}

/// Whether `indices` is certain to be 0, 1, ... `len` - 1.
fn counts_up_to(b: &Builder, indices: Value, len: Value) -> bool {
    let known_len = as_extent(b, len);
    if let Some(values) = b.fact(indices).ints() {
        let count = values.len();
        return known_len == Some(Dim::from(count)) && values.into_iter().eq(0..count as i64);
    }

    let Some(producer) = b.producer(indices).map(|id| b.op(id)) else {
        return false;
    };
    let (Code::Range, &[start, limit, delta]) = (producer.code, &producer.inputs[..]) else {
        return false;
    };
    let ends_at_len = limit == len || (known_len.is_some() && as_extent(b, limit) == known_len);
    ends_at_len && b.fact(start).int() == Some(0) && b.fact(delta).int() == Some(1)
}

/// The number or the symbol that an integer scalar is known to hold.
fn as_extent(b: &Builder, scalar: Value) -> Option<Dim> {
    let elements = b.fact(scalar).elements()?;
    elements.first().copied().flatten()
}

//! A list of tensors, held as separate values while its indices are known, and as one dense tensor otherwise.

use crate::error::unsupported;
use crate::ir::{Dim, Graph, Type, Value};
use crate::legalize::lower::scatter::scatter_update;
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};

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
    /// The elements lie along the first axis. They are `uneven` if TensorFlow might hold different shapes here.
    Dense {
        buffer: Value,
        uneven: bool,
    },
}

impl List {
    pub fn reserve(b: &Builder, element: Type, len: Value) -> Result<List> {
        if element.dtype == DType::Variant {
            unsupported!("a list of lists has no dense form");
        }
        let known = b.fact(len).int();
        ensure!(known.is_none_or(|len| len >= 0), "a list cannot have a negative length");
        let separate = known.filter(|&len| len <= MOST_SEPARATE).map(|len| Content::Separate(vec![None; len as usize]));
        Ok(List { element, content: separate.unwrap_or(Content::Unwritten { len }) })
    }

    pub fn from_tensor(b: &Builder, buffer: Value) -> Result<List> {
        ensure!(b.ty(buffer).rank() != Some(0), "a scalar cannot be split into a list");
        Ok(List { element: without_first_axis(b.ty(buffer)), content: Content::Dense { buffer, uneven: false } })
    }

    pub fn of_values(element: Type, values: Vec<Value>) -> List {
        List { element, content: Content::Separate(values.into_iter().map(Some).collect()) }
    }

    fn with(&self, content: Content) -> List {
        List { element: self.element.clone(), content }
    }

    /// Adds what an op says of the elements' shape.
    pub fn declaring(&self, element: &Type) -> List {
        List {
            element: self.element.merge(element).unwrap_or_else(|| self.element.clone()),
            content: self.content.clone(),
        }
    }

    pub fn dtype(&self) -> DType {
        self.element.dtype
    }

    pub fn carrier(&self) -> Option<Value> {
        match self.content {
            Content::Separate(_) => None,
            Content::Unwritten { len: value } | Content::Dense { buffer: value, .. } => Some(value),
        }
    }

    pub fn with_carrier(&self, value: Value) -> List {
        self.with(match self.content {
            Content::Dense { uneven, .. } => Content::Dense { buffer: value, uneven },
            _ => Content::Unwritten { len: value },
        })
    }

    /// The same list with a carrier.
    pub fn portable(&self, b: &mut Builder) -> Result<List> {
        Ok(self.with(match &self.content {
            Content::Separate(values) if values.iter().all(Option::is_none) => Content::Unwritten { len: self.len(b)? },
            Content::Separate(_) => Content::Dense { buffer: self.stack(b)?, uneven: false },
            content => content.clone(),
        }))
    }

    /// The type of a dense list's elements.
    pub fn stored_element(&self, graph: &Graph) -> Option<Type> {
        if let Content::Dense { buffer, .. } = self.content { Some(without_first_axis(graph.ty(buffer))) } else { None }
    }

    /// This list in a form that can also hold `other`, which is of another graph and has elements of `stored`.
    pub fn matching(&self, b: &mut Builder, other: &List, stored: Option<Type>) -> Result<List> {
        let (Content::Dense { uneven: other_is_uneven, .. }, Some(stored)) = (&other.content, stored) else {
            return Ok(self.clone());
        };
        let (buffer, uneven) = match self.content {
            Content::Dense { buffer, uneven } => (buffer, uneven),
            _ => (self.zeros(b, &stored)?, false),
        };
        Ok(self.with(Content::Dense { buffer, uneven: uneven || *other_is_uneven }))
    }

    /// A buffer for a list without content. An extent that nothing here tells is 1, and the first write widens it.
    fn zeros(&self, b: &mut Builder, element: &Type) -> Result<Value> {
        let Some(dims) = self.element.merge(element).and_then(|own| element.merge(&own)).and_then(|ty| ty.dims) else {
            unsupported!(
                "the shape of the list's elements is unknown\ngive the list an element_shape, or the inputs a shape with --shape"
            );
        };
        let mut extents = vec![self.len(b)?];
        for dim in dims {
            extents.push(b.find_extent(dim)?.unwrap_or_else(|| b.int(1)));
        }
        fill_zeros(b, &extents, self.dtype())
    }

    pub fn len(&self, b: &mut Builder) -> Result<Value> {
        match &self.content {
            Content::Separate(values) => Ok(b.int(values.len() as i64)),
            Content::Unwritten { len } => Ok(*len),
            Content::Dense { buffer, .. } => b.dim(*buffer, 0),
        }
    }

    /// All elements along a new first axis. TensorFlow too needs them to have one shape for this.
    pub fn stack(&self, b: &mut Builder) -> Result<Value> {
        match &self.content {
            Content::Dense { buffer, .. } => Ok(*buffer),
            Content::Separate(values) if let Some(&written) = values.iter().flatten().next() => {
                let zeros = b.fill_like(written, 0.0).unwrap_or(written);
                b.pack(&values.iter().map(|value| value.unwrap_or(zeros)).collect::<Vec<_>>(), 0)
            }
            _ => self.zeros(b, &self.element),
        }
    }

    /// The buffer, for the ops that TensorFlow also runs on elements of different shapes.
    fn even_buffer(&self, b: &mut Builder) -> Result<Value> {
        if let Content::Dense { uneven: true, .. } = self.content {
            unsupported!(
                "the list's elements may differ in shape\ngive the list a full element_shape, or the inputs fixed sizes with --shape"
            );
        }
        self.stack(b)
    }

    pub fn get(&self, b: &mut Builder, index: Value) -> Result<Value> {
        if let (Content::Separate(values), Some(index)) = (&self.content, b.fact(index).int())
            && let Some(value) =
                values.get(index as usize).with_context(|| format!("the list has no element {index}"))?
        {
            return Ok(*value);
        }
        let buffer = self.even_buffer(b)?;
        b.gather(buffer, index, 0)
    }

    /// `grows` lets an index past the end lengthen the list.
    pub fn set(&self, b: &mut Builder, index: Value, value: Value, grows: bool) -> Result<List> {
        ensure!(self.element.merge(b.ty(value)).is_some(), "a list of {} cannot hold {}", self.element, b.ty(value));
        if let (Content::Separate(values), Some(index @ 0..MOST_SEPARATE)) = (&self.content, b.fact(index).int()) {
            let (mut values, index) = (values.clone(), index as usize);
            ensure!(grows || index < values.len(), "the list has no element {index}");
            values.resize(values.len().max(index + 1), None);
            values[index] = Some(value);
            return Ok(self.with(Content::Separate(values)));
        }
        let (mut buffer, uneven) = self.buffer_for(b, value)?;
        if grows {
            let needed = b.add(index, 1.0)?;
            buffer = lengthen(b, buffer, needed)?;
        }
        let corner = [vec![index], vec![b.int(0); b.rank(value)?]].concat();
        let operands = [buffer, b.expand_dims(value, 0)?, b.pack(&corner, 0)?];
        Ok(self.with(Content::Dense { buffer: b.apply(Code::DynamicUpdateSlice, &operands)?, uneven }))
    }

    pub fn push(&self, b: &mut Builder, value: Value) -> Result<List> {
        if let Content::Separate(values) = &self.content {
            let end = b.int(values.len() as i64);
            return self.set(b, end, value, true);
        }
        let (buffer, uneven) = self.buffer_for(b, value)?;
        let row = b.expand_dims(value, 0)?;
        Ok(self.with(Content::Dense { buffer: b.concat(&[buffer, row], 0)?, uneven }))
    }

    /// A buffer whose elements have the shape of `value`, and whether that took a change that may recur.
    fn buffer_for(&self, b: &mut Builder, value: Value) -> Result<(Value, bool)> {
        let (own, extents) = (self.portable(b)?, [vec![self.len(b)?], b.dim_values(value)?].concat());
        let Content::Dense { buffer, uneven } = own.content else {
            return Ok((fill_zeros(b, &extents, self.dtype())?, false));
        };
        let stored = without_first_axis(b.ty(buffer));
        if stored.same_shape(b.ty(value)) || (self.element.shape().is_some() && stored.shape() == self.element.shape())
        {
            return Ok((buffer, uneven));
        }
        // This widens extents of 1 and otherwise changes nothing. Real unevenness stops the model here.
        let shape = b.pack(&extents, 0)?;
        match b.broadcast_to(buffer, shape) {
            Ok(buffer) => Ok((buffer, true)),
            Err(_) => unsupported!("the list holds both {stored} and {}, which no dense tensor can", b.ty(value)),
        }
    }

    /// The list without its last element, and that element.
    pub fn pop(&self, b: &mut Builder) -> Result<(List, Value)> {
        let len = self.len(b)?;
        let last = b.sub(len, 1.0)?;
        let value = self.get(b, last)?;
        Ok((self.resize(b, last)?, value))
    }

    pub fn resize(&self, b: &mut Builder, len: Value) -> Result<List> {
        if let (Content::Separate(values), Some(len @ 0..=MOST_SEPARATE)) = (&self.content, b.fact(len).int()) {
            return Ok(self.with(Content::Separate(
                values.iter().copied().chain(std::iter::repeat(None)).take(len as usize).collect(),
            )));
        }
        let Content::Dense { buffer, uneven } = self.portable(b)?.content else {
            return Ok(self.with(Content::Unwritten { len }));
        };
        let (longer, rank) = (lengthen(b, buffer, len)?, b.rank(buffer)?);
        let sizes = [vec![len], vec![b.int(-1); rank - 1]].concat();
        let operands = [longer, b.ints(&vec![0; rank]), b.pack(&sizes, 0)?];
        Ok(self.with(Content::Dense { buffer: b.apply(Code::Slice, &operands)?, uneven }))
    }

    /// Writes each row of `rows` at its index, in a list of `len` elements.
    pub fn scatter(&self, b: &mut Builder, indices: Value, rows: Value, len: Value) -> Result<List> {
        let is_new = !matches!(self.portable(b)?.content, Content::Dense { .. });
        if is_new && counts_up_to(b, indices, len) {
            return Ok(self.with(Content::Dense { buffer: rows, uneven: false }));
        }
        let buffer = if is_new {
            let extents = [&[len], &b.dim_values(rows)?.get(1..).context("a scalar has no rows")?[..]].concat();
            fill_zeros(b, &extents, self.dtype())?
        } else {
            self.resize(b, len)?.even_buffer(b)?
        };
        let indices = b.expand_dims(indices, -1)?;
        Ok(self.with(Content::Dense { buffer: scatter_update(b, [buffer, indices, rows])?, uneven: false }))
    }

    pub fn gather(&self, b: &mut Builder, indices: Value) -> Result<Value> {
        let (buffer, len) = (self.stack(b)?, self.len(b)?);
        if counts_up_to(b, indices, len) { Ok(buffer) } else { b.gather(buffer, indices, 0) }
    }

    /// The elements joined along their own first axis, and the length of each as int64.
    pub fn concat(&self, b: &mut Builder) -> Result<[Value; 2]> {
        let (joined, lengths) = match &self.content {
            Content::Separate(values)
                if let Some(values @ [_, ..]) = values.iter().copied().collect::<Option<Vec<_>>>().as_deref() =>
            {
                let lengths: Vec<_> = values.iter().map(|&value| b.dim(value, 0)).collect::<Result<_>>()?;
                (b.concat(values, 0)?, b.pack(&lengths, 0)?)
            }
            _ => {
                let buffer = self.even_buffer(b)?;
                let extents = b.dim_values(buffer)?;
                ensure!(extents.len() >= 2, "scalars cannot be concatenated");
                let (total, count) = (b.mul(extents[0], extents[1])?, b.pack(&extents[..1], 0)?);
                (b.reshape_by(buffer, &[&[total], &extents[2..]].concat())?, b.apply(Code::Fill, &[count, extents[1]])?)
            }
        };
        Ok([joined, b.cast(lengths, DType::I64)?])
    }

    /// As TensorFlow reports it: -1 for an unknown extent, or alone for an unknown rank.
    pub fn element_shape(&self, b: &mut Builder) -> Result<Value> {
        let sizes = self.element.sizes();
        Ok(if let Some(sizes) = sizes { b.ints(&sizes) } else { b.int(-1) })
    }
}

fn without_first_axis(ty: &Type) -> Type {
    Type { dims: ty.dims.as_ref().map(|dims| dims.iter().skip(1).copied().collect()), ..ty.clone() }
}

fn fill_zeros(b: &mut Builder, extents: &[Value], dtype: DType) -> Result<Value> {
    let operands = [b.pack(extents, 0)?, b.constant(Tensor::zeros(dtype, &[]))];
    b.apply(Code::Fill, &operands)
}

/// Appends zero elements where the buffer has fewer than `len`.
fn lengthen(b: &mut Builder, buffer: Value, len: Value) -> Result<Value> {
    let mut extents = b.dim_values(buffer)?;
    let missing = b.sub(len, extents[0])?;
    extents[0] = b.maximum(missing, 0.0)?;
    let added = fill_zeros(b, &extents, b.dtype(buffer))?;
    b.concat(&[buffer, added], 0)
}

/// Whether `indices` is certain to be 0, 1, ... `len` - 1.
fn counts_up_to(b: &Builder, indices: Value, len: Value) -> bool {
    let extent = |value: Value| b.fact(value).elements().and_then(|elements| elements.first().copied()?);
    if let Some(values) = b.fact(indices).ints() {
        return extent(len) == Some(Dim::from(values.len()))
            && values.into_iter().zip(0..).all(|(index, place)| index == place);
    }
    let Some(range) = b.producer(indices).map(|id| b.op(id)).filter(|op| op.code == Code::Range) else { return false };
    let ends_at_len = range.inputs[1] == len || extent(len).is_some_and(|len| extent(range.inputs[1]) == Some(len));
    ends_at_len && b.fact(range.inputs[0]).int() == Some(0) && b.fact(range.inputs[2]).int() == Some(1)
}

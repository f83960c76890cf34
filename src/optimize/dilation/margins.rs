//! Subtracts crops from paddings, even where neither is known.
//!
//! Under dynamic sizes, both have the same run-time amount added, which rounds the image up to
//! whole blocks. So each element is traced back, through sums and data movement, to a constant plus
//! one element of a computed tensor. Where that element is the same for both, it cancels.

use crate::ir::{MAX_TRACKED_ELEMENTS, Op, Value};
use crate::ops::{self, Builder, Class, Site};
use crate::optimize::pattern::require;
use crate::schema::Code;
use crate::tensor::Tensor;

/// How many ops back an element is traced.
const MAX_DEPTH: usize = 12;

/// One element of a tensor, counted in row-major order.
#[derive(Clone, Copy, PartialEq)]
struct Element {
    tensor: Value,
    index: usize,
}

/// An integer as a constant plus at most one element of a computed tensor.
struct Amount {
    known: i64,
    unknown: Option<Element>,
}

/// The paddings less the crops at both ends of so many axes, if all are fixed and none is negative.
pub fn margins(
    b: &mut Builder,
    paddings: Value,
    crops: Value,
    axes: usize,
) -> Option<Vec<[i64; 2]>> {
    let mut margins = vec![[0, 0]; axes];
    for (index, margin) in margins.as_flattened_mut().iter_mut().enumerate() {
        let element_of = |tensor| Element { tensor, index };
        let padding = trace(b, element_of(paddings), MAX_DEPTH);
        let crop = trace(b, element_of(crops), MAX_DEPTH);
        require(padding.unknown == crop.unknown)?;

        *margin = padding.known.checked_sub(crop.known)?;
        require(*margin >= 0)?;
    }
    Some(margins)
}

fn trace(b: &mut Builder, element: Element, depth: usize) -> Amount {
    if let Some(known) = known_value(b, element) {
        return Amount {
            known,
            unknown: None,
        };
    }
    if depth > 0
        && let Some(amount) = trace_source(b, element, depth - 1)
    {
        return amount;
    }
    Amount {
        known: 0,
        unknown: Some(element),
    }
}

fn known_value(b: &Builder, element: Element) -> Option<i64> {
    let elements = b.fact(element.tensor).elements()?;
    elements[element.index]?.value()
}

/// Traces an element through the op that computes it.
fn trace_source(b: &mut Builder, element: Element, depth: usize) -> Option<Amount> {
    let op = b.source(element.tensor)?;
    require(op.outputs.len() == 1)?;
    if op.code != Code::Add {
        let source = moved_from(b, &op, element.index)?;
        return Some(trace(b, source, depth));
    }

    let left = trace_term(b, op.inputs[0], element, depth)?;
    let right = trace_term(b, op.inputs[1], element, depth)?;
    require(left.unknown.is_none() || right.unknown.is_none())?;
    Some(Amount {
        known: left.known.checked_add(right.known)?,
        unknown: left.unknown.or(right.unknown),
    })
}

/// Traces what `term` adds to an element of a sum, if it has one element or as many as the sum.
fn trace_term(b: &mut Builder, term: Value, sum: Element, depth: usize) -> Option<Amount> {
    let count = b.ty(term).count()?;
    require(count == 1 || count == b.ty(sum.tensor).count()?)?;

    let element = Element {
        tensor: term,
        index: sum.index % count,
    };
    Some(trace(b, element, depth))
}

/// The element that an op copies to `index`, found by numbering its operands' elements and running
/// it on the numbers.
fn moved_from(b: &mut Builder, op: &Op, index: usize) -> Option<Element> {
    let row = ops::row(op.code).ok()?;
    require(matches!(row.class, Class::View | Class::Move))?;

    let mut inputs = op.inputs.clone();
    let mut numbered = Vec::new();
    for operand in row.data_operands(&Site::of(b, op)) {
        let tensor = op.inputs[operand];
        let count = b.ty(tensor).count()?;
        require(count <= MAX_TRACKED_ELEMENTS)?;

        let first = numbered.len() as i64;
        numbered.extend((0..count).map(|index| Element { tensor, index }));
        let numbers = (first..numbered.len() as i64).collect();
        let shape = b.ty(tensor).shape()?;
        inputs[operand] = b.constant(Tensor::from_vec(&shape, numbers));
    }

    let results = b.result_facts(op.code, &inputs, &op.attrs).ok()??;
    let number = *results[0].ints()?.get(index)?;
    numbered.get(number as usize).copied()
}

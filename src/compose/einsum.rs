//! Einsum, as one matrix product between as few transposes and reshapes as its labels allow.
//!
//! First each operand is simplified on its own: axes that share a label become their diagonal, and an axis that nothing else
//! names is summed. Each label of two operands then has one of four roles. It is a *batch* label if both have it and so does
//! the output, a *depth* label if both have it and the output does not, and else a *row* label of the left operand or a
//! *column* label of the right one. Merging the axes of each role but the batch gives the operands of a BATCH_MATMUL.
//! Last, the result is put in the output's order.

mod equation;
mod term;

use crate::compose::prelude::*;
use equation::{Equation, Label};
use term::{Term, filtered};

/// With the depth, that makes the five axes that BATCH_MATMUL's kernel takes.
const MOST_ROW_AXES: usize = 4;

pub fn einsum(b: &mut Builder, equation: &str, operands: &[Value]) -> Result<Value> {
    let equation = Equation::parse(b, equation, operands)?;

    let mut terms = Vec::new();
    for (index, &value) in operands.iter().enumerate() {
        let term = Term {
            value,
            labels: equation.inputs[index].clone(),
        };
        let term = term.diagonals(b)?;
        terms.push(term.summed_to(b, &equation.labels_outside(index))?);
    }

    let output = distinct(&equation.output);
    let mut result = terms[0].clone();
    for (index, term) in terms.iter().enumerate().skip(1) {
        // A label stays for as long as the output or a later operand has it.
        let later = terms[index + 1..].iter().flat_map(|term| &term.labels);
        let needed: Vec<_> = output.iter().chain(later).copied().collect();
        let kept = filtered(&distinct(&needed), |label| {
            result.has(label) || term.has(label)
        });
        result = multiply(b, &result, term, &kept)?;
    }
    let result = result.transposed(b, &output)?;
    result.onto_diagonals(b, &equation.output)
}

fn distinct(labels: &[Label]) -> Vec<Label> {
    let mut distinct = Vec::new();
    for &label in labels {
        if !distinct.contains(&label) {
            distinct.push(label);
        }
    }
    distinct
}

fn multiply(b: &mut Builder, x: &Term, y: &Term, output: &[Label]) -> Result<Term> {
    let has_depth = x.labels.iter().any(|label| !output.contains(label));
    if !has_depth {
        return outer_product(b, x, y, output);
    }

    if goes_first(b, y, x, output) {
        contract(b, y, x, output)
    } else {
        contract(b, x, y, output)
    }
}

/// For two terms with nothing to sum over.
fn outer_product(b: &mut Builder, x: &Term, y: &Term, output: &[Label]) -> Result<Term> {
    let x = x.broadcastable(b, output)?;
    let y = y.broadcastable(b, output)?;
    Ok(Term {
        value: b.mul(x, y)?,
        labels: output.to_vec(),
    })
}

/// Whether `x` is the better left factor. Weights belong on the right, and otherwise the output's last axis does.
fn goes_first(b: &Builder, x: &Term, y: &Term, output: &[Label]) -> bool {
    !x.is_constant(b)
        && output
            .last()
            .is_some_and(|last| y.has(last) && !x.has(last))
}

/// The labels of a matrix product by role, each in the order that its axes will have.
struct Roles {
    batch: Vec<Label>,
    rows: Vec<Label>,
    depth: Vec<Label>,
    columns: Vec<Label>,
}

impl Roles {
    fn of(b: &Builder, x: &Term, y: &Term, output: &[Label]) -> Roles {
        // Rearranging a constant is free, so the other term decides the order of the shared labels.
        let leader = if x.is_constant(b) { y } else { x };
        let shared = filtered(&leader.labels, |label| x.has(label) && y.has(label));
        let batch = filtered(&shared, |label| output.contains(label));
        let depth = filtered(&leader.labels, |label| !output.contains(label));

        let rows = own_labels(b, x, y, &batch, &depth, output);
        let columns = own_labels(b, y, x, &batch, &depth, output);
        Roles {
            batch,
            rows,
            depth,
            columns,
        }
    }
}

/// The labels that `term` has and `other` lacks. They keep their order if that spares `term` a transpose at run time, and
/// take the output's otherwise.
fn own_labels(
    b: &Builder,
    term: &Term,
    other: &Term,
    batch: &[Label],
    depth: &[Label],
    output: &[Label],
) -> Vec<Label> {
    let own = filtered(&term.labels, |label| !other.has(label));
    let is_in_place = term.labels == [batch, &own, depth].concat()
        || term.labels == [batch, depth, &own].concat();
    if is_in_place && !term.is_constant(b) {
        return own;
    }
    filtered(output, |label| !other.has(label))
}

/// The matrix product of two terms.
fn contract(b: &mut Builder, x: &Term, y: &Term, output: &[Label]) -> Result<Term> {
    let Roles {
        batch,
        rows,
        depth,
        columns,
    } = Roles::of(b, x, y, output);

    // The kernel can take an operand with its last two axes swapped, which saves a transpose.
    let flips_x =
        !y.is_constant(b) && !rows.is_empty() && x.labels == [&batch[..], &depth, &rows].concat();
    let flips_y = !y.is_constant(b) && !columns.is_empty() && y.labels.last() == depth.last();
    // Against a single matrix, the rows can stay apart as batch axes.
    let keeps_rows_apart =
        batch.is_empty() && !flips_x && (1..=MOST_ROW_AXES).contains(&rows.len());

    let left = if keeps_rows_apart {
        let mut groups: Vec<_> = rows.chunks(1).collect();
        groups.push(&depth);
        x.grouped(b, &groups)?
    } else {
        as_matrices(b, x, &batch, [&rows, &depth], flips_x)?
    };
    let right = as_matrices(b, y, &batch, [&depth, &columns], flips_y)?;
    let options = attrs![ADJ_X = flips_x, ADJ_Y = flips_y];
    let mut value = b.emit(Code::BatchMatmul, &[left, right], options)?;

    let has_axis_per_label = columns.len() == 1 && (keeps_rows_apart || rows.len() == 1);
    if !has_axis_per_label {
        let mut extents = Vec::new();
        for axis in 0..batch.len() {
            extents.push(b.dim(value, axis as i64)?);
        }
        extents.extend(x.extents(b, &rows)?);
        extents.extend(y.extents(b, &columns)?);
        value = b.reshape_by(value, &extents)?;
    }
    Ok(Term {
        value,
        labels: [batch, rows, columns].concat(),
    })
}

/// The tensor with an axis for each batch label, and then one for each of the two `sides` of a matrix.
fn as_matrices(
    b: &mut Builder,
    term: &Term,
    batch: &[Label],
    mut sides: [&[Label]; 2],
    is_flipped: bool,
) -> Result<Value> {
    if is_flipped {
        sides.reverse();
    }
    let mut groups: Vec<_> = batch.chunks(1).collect();
    groups.extend(sides);
    term.grouped(b, &groups)
}

//! Products of matrices and tensors.

use super::promotion::{pair, promoted};
use crate::compose::einsum::einsum;
use crate::keras::arg::FromArg;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    let binary = |names, functions, lower: fn(&mut Builder, &Call, [Value; 2]) -> Result<Value>| {
        op(names, functions, move |b, call| {
            let operands = pair(b, call, ["x", "y"])?;
            lower(b, call, operands)
        })
        .taking("x y")
        .synonyms("x=x1 y=x2 y=b")
    };
    vec![
        binary("Matmul", "linalg.matmul", matmul).ignoring("a_is_sparse b_is_sparse grad_a grad_b"),
        binary("Tensordot", "tensordot", tensordot),
        binary("Dot", "", |b, _, [x, y]| {
            if b.rank(x)?.min(b.rank(y)?) == 0 {
                return b.mul(x, y);
            }
            let own_axis = if b.rank(y)? == 1 { -1 } else { -2 };
            contract(b, [x, y], [&[-1], &[own_axis]])
        }),
        binary("Inner", "", |b, _, operands| {
            contract(b, operands, [&[-1], &[-1]])
        }),
        binary("Outer", "", |b, _, [x, y]| {
            let flat = [b.flatten(x)?, b.flatten(y)?];
            contract(b, flat, [&[], &[]])
        }),
        op("Einsum", "", |b, call| {
            let operands = promoted(b, call.arg("operands").items())?;
            einsum(b, &call.get::<String>("subscripts")?, &operands)
        })
        .taking("*operands")
        .ignoring("optimize"),
    ]
}

fn matmul(b: &mut Builder, call: &Call, [x, y]: [Value; 2]) -> Result<Value> {
    match (b.rank(x)?, b.rank(y)?) {
        (_, 1) => return contract(b, [x, y], [&[-1], &[0]]),
        (1, _) => return contract(b, [x, y], [&[0], &[-2]]),
        _ => {}
    }
    // For real numbers the two are the same.
    let flips_x = call.flag("transpose_a")? | call.flag("adjoint_a")?;
    let flips_y = call.flag("transpose_b")? | call.flag("adjoint_b")?;
    ensure!(!b.dtype(x).is_complex(), "its operands must be real");
    b.emit(
        Code::BatchMatmul,
        &[x, y],
        attrs![ADJ_X = flips_x, ADJ_Y = flips_y],
    )
}

fn tensordot(b: &mut Builder, call: &Call, operands: [Value; 2]) -> Result<Value> {
    let numbers = |axes| {
        anyhow::Ok(
            Vec::<i32>::from_arg(axes)?
                .into_iter()
                .map(i64::from)
                .collect::<Vec<_>>(),
        )
    };
    let [first, second] = match call.arg("axes") {
        Arg::List(both) if both.len() == 2 => [numbers(&both[0])?, numbers(&both[1])?],
        _ => {
            let count = call.int_or("axes", 2)?;
            ensure!(
                (0..=b.rank(operands[0])? as i64).contains(&count),
                "it cannot sum over {count} axes"
            );
            [(-count..0).collect(), (0..count).collect()]
        }
    };
    contract(b, operands, [&first, &second])
}

/// Sums over pairs of axes. The result has the first operand's other axes, and then the second's.
fn contract(b: &mut Builder, operands: [Value; 2], axes: [&[i64]; 2]) -> Result<Value> {
    ensure!(axes[0].len() == axes[1].len(), "its axes do not pair up");
    let mut free_labels = 'a'..='z';
    let mut output = String::new();
    let mut terms = Vec::new();
    for (operand, summed) in operands.into_iter().zip(axes) {
        let rank = b.rank(operand)?;
        let summed: Vec<_> = summed
            .iter()
            .map(|&axis| axis_index(axis, rank))
            .collect::<Result<_>>()?;
        let label = |axis| match summed.iter().position(|&own| own == axis) {
            Some(pair) => ('A'..='Z').nth(pair),
            None => free_labels.next().inspect(|&label| output.push(label)),
        };
        terms.push(
            (0..rank)
                .map(label)
                .collect::<Option<String>>()
                .context("its operands have too many axes")?,
        );
    }
    einsum(b, &format!("{}->{output}", terms.join(",")), &operands)
}

//! The patch that takes the root or the logarithm of a huge number from that of a sixteenth of it.

use super::{number, producer, sole_reader};
use crate::ir::{Graph, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::f64::consts::LN_2;

/// XNNPACK's SQRT is wrong from about 8.5e37 on, and its LOG from about 2.4e38.
pub const LARGEST_SAFE_ARGUMENT: f32 = 8e37;

/// `result` is what the op's kernel gives.
pub fn rescale(b: &mut Builder, op: &Op, result: Value) -> Result<Value> {
    let x = op.inputs[0];
    let sixteenth = b.mul(x, 0.0625)?;
    let partial = b.apply(op.code, &[sixteenth])?;
    let rescaled = if op.code == Code::Sqrt {
        b.mul(partial, 4.0)?
    } else {
        b.add(partial, 4.0 * LN_2)?
    };
    let is_finite = b.less_equal(x, f64::from(f32::MAX))?;
    let of_huge = b.select(is_finite, rescaled, x)?;
    let is_huge = b.greater(x, f64::from(LARGEST_SAFE_ARGUMENT))?;
    b.select(is_huge, of_huge, result)
}

/// Whether the op has the patch already, in a file that is converted again. The patch of a NaN may come between.
pub fn is_rescaled(graph: &Graph, op: &Op) -> bool {
    let mut choices = readers_in_turn(graph, op).take(2);
    choices.any(|choice| tested_for_size(graph, choice) == Some(op.inputs[0]))
}

/// Whether the op is one of the three that compute the patch's result for a huge number.
pub fn is_step_of_patch(graph: &Graph, op: &Op) -> bool {
    let steps: Vec<_> = readers_in_turn(graph, op).take(4).collect();
    steps.windows(2).any(|pair| {
        let (of_huge, choice) = (pair[0], pair[1]);
        of_huge.code == Code::SelectV2
            && tested_for_size(graph, choice) == Some(of_huge.inputs[2])
            && choice.inputs[1] == of_huge.output()
    })
}

/// The op's only reader, then that one's, and so on.
fn readers_in_turn<'g>(graph: &'g Graph, op: &Op) -> impl Iterator<Item = &'g Op> {
    std::iter::successors(sole_reader(graph, op), |reader| sole_reader(graph, reader))
}

/// For the patch's last op: the argument that it tests.
fn tested_for_size(graph: &Graph, choice: &Op) -> Option<Value> {
    if choice.code != Code::SelectV2 {
        return None;
    }
    let test = producer(graph, choice.inputs[0]).filter(|test| test.code == Code::Greater)?;
    let bound = number(graph, test.inputs[1])?;
    (bound == f64::from(LARGEST_SAFE_ARGUMENT)).then_some(test.inputs[0])
}

//! Random programs that compute with shapes, emitted through the builder and run on plain integers.
//!
//! A program has a list of tensors of rank 3 and a list of integer scalars, and each step adds to one of them. Of a
//! tensor, the plain run has only the shape. A step that fails adds `None`, and so does every step that reads that.

mod emitted;
mod plain;

use super::{Observed, config, substitutions};
use crate::ir::{Dim, Fact, Graph, Origin};
use crate::ops::Builder;
use crate::schema::{Code, Padding};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestCaseResult;

const RANK: usize = 3;
const SIZES: &[i64] = &[0, 1, 3, 4];
/// The large ones make int32 wrap around.
const NUMBERS: &[i64] = &[-3, -1, 0, 1, 2, 2, 2, 3, 4, 4, 999_999_999, 1 << 30];
const ARITHMETIC: &[Code] = &[
    Code::Add,
    Code::Sub,
    Code::Mul,
    Code::Mul,
    Code::Div,
    Code::FloorDiv,
    Code::FloorMod,
    Code::FloorMod,
    Code::Maximum,
    Code::Less,
    Code::Equal,
];

fn input_shapes<T: Copy>([n, m, k]: [T; 3], known: fn(i64) -> T) -> [[T; RANK]; 2] {
    [[n, m, known(4)], [k, n, known(6)]]
}

#[derive(Clone, Copy, Debug)]
enum Operand {
    Number(i64),
    Scalar(Index),
    LatestScalar,
    Extent { tensor: Index, axis: usize },
}

#[derive(Clone, Copy, Debug)]
enum ScalarStep {
    Size(Index),
    /// In the dtype of the first operand. A comparison gives 0 or 1.
    Binary(Code, Operand, Operand),
    /// From int32 to int64, or back.
    Cast(Operand),
}

/// What is done to one axis of a tensor.
#[derive(Clone, Copy, Debug)]
enum Change {
    /// The axis gets the size -1, and the other two get these.
    Reshape([Operand; 2]),
    /// `x[begin:end:stride]`
    Slice {
        begin: Option<Operand>,
        end: Option<Operand>,
        stride: i64,
    },
    Pad(Operand),
    Tile(Operand),
    ConcatWithItself,
    Convolve {
        size: i64,
        stride: i64,
        padding: Padding,
    },
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Scalar(ScalarStep),
    Tensor(Index, usize, Change),
}

fn operand() -> impl Strategy<Value = Operand> {
    prop_oneof![
        select(NUMBERS).prop_map(Operand::Number),
        any::<Index>().prop_map(Operand::Scalar),
        (any::<Index>(), 0..RANK).prop_map(|(tensor, axis)| Operand::Extent { tensor, axis }),
    ]
}

fn scalar_step() -> impl Strategy<Value = ScalarStep> {
    let binary = (select(ARITHMETIC), operand(), operand());
    prop_oneof![
        1 => any::<Index>().prop_map(ScalarStep::Size),
        8 => binary.prop_map(|(code, x, y)| ScalarStep::Binary(code, x, y)),
        1 => operand().prop_map(ScalarStep::Cast),
    ]
}

fn change() -> impl Strategy<Value = Change> {
    let bound = || prop::option::of(operand());
    let slice = (bound(), bound(), select(&[1, 1, 2, 3, -1, -2][..]));
    let paddings = select(&[Padding::Same, Padding::Valid][..]);
    let window = (1..=3i64, 1..=3i64, paddings);
    prop_oneof![
        5 => [operand(), operand()].prop_map(Change::Reshape),
        2 => slice.prop_map(|(begin, end, stride)| Change::Slice { begin, end, stride }),
        1 => operand().prop_map(Change::Pad),
        1 => operand().prop_map(Change::Tile),
        1 => Just(Change::ConcatWithItself),
        2 => window.prop_map(|(size, stride, padding)| Change::Convolve { size, stride, padding }),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let on_tensor = (any::<Index>(), 0..RANK, change());
    prop_oneof![
        scalar_step().prop_map(Step::Scalar),
        on_tensor.prop_map(|(tensor, axis, change)| Step::Tensor(tensor, axis, change)),
    ]
}

/// A product and a use of it. Single steps seldom line up so.
fn use_of_product() -> impl Strategy<Value = Vec<Step>> {
    let parts = (operand(), select(NUMBERS), select(ARITHMETIC), operand());
    parts.prop_map(|(x, factor, code, y)| {
        let product = ScalarStep::Binary(Code::Mul, x, Operand::Number(factor));
        let usage = ScalarStep::Binary(code, Operand::LatestScalar, y);
        vec![Step::Scalar(product), Step::Scalar(usage)]
    })
}

fn program() -> impl Strategy<Value = Vec<Step>> {
    let part = prop_oneof![3 => step().prop_map(|step| vec![step]), 1 => use_of_product()];
    prop::collection::vec(part, 1..16).prop_map(|parts| parts.concat())
}

fn compare(graph: &Graph, emitted: &emitted::Program, run: &plain::Run) -> TestCaseResult {
    let mut observed = Observed::default();
    for (value, shape) in emitted.tensors.iter().zip(&run.shapes) {
        let Some(shape) = shape else { continue };
        prop_assert!(value.is_some(), "a tensor of {shape:?} is refused");
        let dims = graph.ty(value.unwrap()).dims.iter().flatten();
        for (&dim, &size) in dims.zip(shape) {
            observed.check(dim, size)?;
        }
    }

    for (value, scalar) in emitted.scalars.iter().zip(&run.scalars) {
        let Some(scalar) = scalar else { continue };
        prop_assert!(value.is_some(), "a scalar of {} is refused", scalar.value);
        // A symbol stands for the number before it wraps around.
        if let Some(dim) = element(graph.fact(value.unwrap()))
            && (dim.value().is_some() || !scalar.has_wrapped)
        {
            observed.check(dim, scalar.value)?;
        }
    }
    Ok(())
}

fn element(scalar: &Fact) -> Option<Dim> {
    scalar.elements()?[0]
}

proptest! {
    #![proptest_config(config(800))]

    #[test]
    fn folded_constants_and_inferred_sizes_are_right(steps in program()) {
        let mut graph = Graph::new("program");
        let emitted = emitted::Program::of(&mut Builder::new(&mut graph, Origin::default()), &steps);
        for sizes in substitutions(SIZES) {
            compare(&graph, &emitted, &plain::Run::of(sizes, &steps))?;
        }
    }
}

//! Optimizing a random graph ends, and keeps every result.

use super::random::Random;
use crate::ir::{Dim, Entry, Graph, Module, Origin, Type, Value, attrs, dims_of};
use crate::ops::{self, Builder};
use crate::schema::Code::{self, *};
use crate::schema::Padding;
use crate::tensor::{DType, Tensor};
use crate::{optimize, text};
use anyhow::Result;
use rustc_hash::FxHashMap;

const GRAPHS: u64 = 1500;
const MOST_STEPS: usize = 14;
const MOST_ELEMENTS: i64 = 400;
const TOLERANCE: f32 = 1e-4;
/// Few and exact, so that patterns match and rounding stays small.
const NUMBERS: &[f32] = &[0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 6.0, -0.25];
const SPECIALS: &[f32] = &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

#[test]
fn optimizing_keeps_results() {
    for seed in 0..GRAPHS {
        let mut random = Random::new(seed);
        let (mut module, inputs) = random_module(&mut random);
        let before = text::print(&module);
        let expected = evaluate(&module.graphs[0], &inputs).unwrap();

        optimize::Optimizer::default().optimize(&mut module);
        optimize::Optimizer::default().tidy(&mut module);
        ops::verify(&module).unwrap();

        let found = evaluate(&module.graphs[0], &inputs);
        let is_kept =
            found.is_ok_and(|found| found.iter().zip(&expected).all(|(a, b)| agree(a, b)));
        assert!(
            is_kept,
            "seed {seed}:\n{before}became\n{}",
            text::print(&module)
        );
    }
}

fn agree(found: &Tensor, expected: &Tensor) -> bool {
    found.shape() == expected.shape()
        && found
            .values()
            .iter()
            .zip(expected.values().iter())
            .all(|(&x, &y)| is_close(x, y))
}

fn is_close(found: f32, expected: f32) -> bool {
    if expected.is_nan() {
        return found.is_nan();
    }
    if expected.is_infinite() {
        return found == expected;
    }
    (found - expected).abs() <= TOLERANCE * expected.abs().max(1.0)
}

/// Emits the graph's ops again on constants, which folds them.
fn evaluate(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut scratch = Graph::new("scratch");
    let mut b = Builder::new(&mut scratch, Origin::default());
    let mut known = FxHashMap::from_iter([(Value::ABSENT, Value::ABSENT)]);
    for (&input, tensor) in graph.inputs.iter().zip(inputs) {
        known.insert(input, b.constant(tensor.clone()));
    }

    for op in graph.ops() {
        let operands = counterparts(&mut b, graph, &known, &op.inputs);
        let results = b.emit_several(op.code, &operands, op.attrs.clone())?;
        known.extend(op.outputs.iter().copied().zip(results));
    }

    let mut tensors = Vec::new();
    for result in counterparts(&mut b, graph, &known, graph.outputs()) {
        tensors.push(b.as_constant(result).expect("small tensors fold").clone());
    }
    Ok(tensors)
}

/// What stands in the builder's graph for each of `graph`'s `values`.
fn counterparts(
    b: &mut Builder,
    graph: &Graph,
    known: &FxHashMap<Value, Value>,
    values: &[Value],
) -> Vec<Value> {
    let counterpart = |value: &Value| match graph.as_constant(*value) {
        Some(tensor) => b.constant(tensor.clone()),
        None => known[value],
    };
    values.iter().map(counterpart).collect()
}

fn random_module(random: &mut Random) -> (Module, Vec<Tensor>) {
    let mut graph = Graph::new("main");
    let mut maker = Maker {
        b: Builder::new(&mut graph, Origin::default()),
        random,
        values: Vec::new(),
    };
    let shape: Vec<_> = (0..2 + maker.random.below(3))
        .map(|_| 1 + maker.random.below(3))
        .collect();
    let inputs = vec![maker.input(&shape), maker.input(&shape)];
    for _ in 0..2 + maker.random.below(MOST_STEPS) {
        // A step whose operands do not fit is left out.
        if let Ok(value) = maker.step()
            && maker.is_worth_keeping(value)
        {
            maker.values.push(value);
        }
    }

    let outputs = [maker.values[maker.values.len() - 1], maker.operand()];
    graph.set_outputs(&outputs);
    let names = || vec!["a".to_string(), "b".to_string()];
    let entries = vec![Entry {
        key: None,
        graph: 0,
        inputs: names(),
        outputs: names(),
    }];
    let module = Module {
        graphs: vec![graph],
        entries,
        ..Module::default()
    };
    // Dynamic extents can turn out not to fit.
    if evaluate(&module.graphs[0], &inputs).is_ok() {
        (module, inputs)
    } else {
        random_module(random)
    }
}

struct Maker<'a> {
    b: Builder<'a>,
    random: &'a mut Random,
    values: Vec<Value>,
}

impl Maker<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())]
    }

    fn chance(&mut self, one_in: usize) -> bool {
        self.random.below(one_in) == 0
    }

    fn is_worth_keeping(&self, value: Value) -> bool {
        let Ok(dims) = self.b.dims(value) else {
            return false;
        };
        let (known_elements, _) = Dim::product(&dims).factored();
        known_elements <= MOST_ELEMENTS && self.b.as_constant(value).is_none()
    }

    fn tensor(&mut self, shape: &[usize], has_specials: bool) -> Tensor {
        let element = |_| {
            let pool = if has_specials && self.chance(6) {
                SPECIALS
            } else {
                NUMBERS
            };
            self.pick(pool)
        };
        Tensor::from_vec(shape, (0..shape.iter().product()).map(element).collect())
    }

    /// The first extent may be dynamic, and then is sometimes one or zero when the graph runs.
    fn input(&mut self, shape: &[usize]) -> Tensor {
        let mut dims = dims_of(shape);
        let mut shape = shape.to_vec();
        if self.chance(3) {
            dims[0] = Dim::fresh();
            shape[0] = self.pick(&[shape[0], shape[0], 1, 0]);
        }

        let input = self.b.add_input(Type::new(DType::F32, dims));
        self.values.push(input);
        let has_specials = self.chance(2);
        self.tensor(&shape, has_specials)
    }

    /// Mostly the newest value, which makes chains; otherwise any, which makes branches.
    fn operand(&mut self) -> Value {
        let back = if self.chance(4) {
            self.random.below(self.values.len())
        } else {
            0
        };
        self.values[self.values.len() - 1 - back]
    }

    /// A constant that broadcasts with `x`, and may enlarge it.
    fn constant_for(&mut self, x: Value) -> Result<Value> {
        let dims = self.b.dims(x)?;
        let mut shape = Vec::new();
        for dim in &dims[self.random.below(dims.len() + 1)..] {
            let own = dim.value().unwrap_or(1) as usize;
            shape.push(if dim.is(1) && self.chance(4) {
                2
            } else {
                self.pick(&[1, own])
            });
        }
        let has_specials = self.chance(8);
        let tensor = if self.chance(3) {
            self.tensor(&[], has_specials).broadcast(&shape)
        } else {
            self.tensor(&shape, has_specials)
        };
        Ok(self.b.constant(tensor))
    }

    fn step(&mut self) -> Result<Value> {
        let x = self.operand();
        let y = self.values[self.random.below(self.values.len())];
        let rank = self.b.rank(x)?;
        let axis = self.random.below(rank.max(1)) as i64;
        match self.random.below(16) {
            0 | 1 => {
                let code = self.pick(&[Relu, Relu6, Neg, Abs, Square, Tanh]);
                self.b.apply(code, &[x])
            }
            2..=5 => {
                let code = self.pick(&[Add, Add, Sub, Mul, Mul, Maximum, Minimum]);
                let other = if self.chance(3) {
                    y
                } else {
                    self.constant_for(x)?
                };
                let operands = self.pick(&[[x, other], [other, x]]);
                self.b.apply(code, &operands)
            }
            6 | 7 => self.b.transpose(x, &self.random.shuffled(rank)),
            8 => self.reshape(x),
            9 | 10 => self.layer(x),
            11 => {
                let code = self.pick(&[Sum, Mean]);
                let keep = self.chance(2);
                self.b.reduce(code, x, &[axis], keep)
            }
            12 => {
                let other = self.pick(&[x, y]);
                self.b.concat(&[x, other], axis)
            }
            13 => {
                let amounts: Vec<_> = (0..rank)
                    .map(|_| [self.pick(&[0, 0, 1]), self.pick(&[0, 0, 1])])
                    .collect();
                self.b.pad(x, &amounts)
            }
            14 => {
                let shape = self.b.shape(x)?;
                let constant = self.constant_for(x)?;
                let source = self.pick(&[constant, y]);
                self.b.broadcast_to(source, shape)
            }
            _ => {
                let bound = self.constant_for(x)?;
                let factor = self.constant_for(x)?;
                let condition = self.b.greater(x, bound)?;
                let scaled = self.b.mul(x, factor)?;
                self.b.select(condition, x, scaled)
            }
        }
    }

    fn reshape(&mut self, x: Value) -> Result<Value> {
        let mut sizes: Vec<_> = self
            .b
            .dims(x)?
            .iter()
            .map(|dim| dim.value().unwrap_or(-1))
            .collect();
        let axis = self.random.below(sizes.len() + 1);
        if axis + 1 < sizes.len() {
            sizes[axis] = (sizes[axis] * sizes.remove(axis + 1)).max(-1);
        } else {
            sizes.insert(self.random.below(sizes.len() + 1), 1);
        }
        self.b.reshape_to(x, &sizes)
    }

    fn layer(&mut self, x: Value) -> Result<Value> {
        let dims = self.b.dims(x)?;
        let depth = dims.last().and_then(|dim| dim.value()).unwrap_or(1) as usize;
        let units = 1 + self.random.below(3);
        let side = 1 + self.random.below(2);
        let (code, shape): (Code, &[usize]) = if dims.len() == 4 && self.chance(2) {
            (Conv2d, &[units, side, side, depth])
        } else {
            (BatchMatmul, &[depth, units])
        };

        let weights = self.tensor(shape, false);
        let weights = self.b.constant(weights);
        let bias = self.tensor(&[units], false);
        let bias = self.b.constant(bias);
        if code == BatchMatmul {
            return self.b.apply(code, &[x, weights]);
        }

        let padding = self.pick(&[Padding::Same, Padding::Valid]);
        self.b.emit(
            code,
            &[x, weights, bias],
            attrs![STRIDE_H = 1, STRIDE_W = 1, PADDING = padding],
        )
    }
}

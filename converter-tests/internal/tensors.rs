//! Recipes against a plain model of the same operations.

use super::random::Random;
use crate::tensor::{DType, Span, Tensor, row_major_strides};

/// A tensor as a shape and its values, computed one element at a time.
struct Plain(Vec<usize>, Vec<f32>);

impl Plain {
    fn remap(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Plain {
        let (own, strides) = (row_major_strides(&self.0), row_major_strides(&shape));
        let value = |flat: usize| {
            let index = source(
                (0..shape.len())
                    .map(|axis| flat / strides[axis] % shape[axis])
                    .collect(),
            );
            self.1[index
                .iter()
                .zip(&own)
                .map(|(index, stride)| index * stride)
                .sum::<usize>()]
        };
        let values = (0..shape.iter().product()).map(value).collect();
        Plain(shape, values)
    }
}

fn step(random: &mut Random, tensor: &Tensor, plain: &Plain) -> (Tensor, Plain) {
    let (shape, axis) = (plain.0.clone(), random.below(plain.0.len()));
    match random.below(4) {
        0 => {
            let order = random.shuffled(shape.len());
            let undo = |index: Vec<usize>| {
                (0..order.len())
                    .map(|axis| index[order.iter().position(|&from| from == axis).unwrap()])
                    .collect()
            };
            (
                tensor.permuted(&order),
                plain.remap(order.iter().map(|&axis| shape[axis]).collect(), undo),
            )
        }
        1 => {
            let (extent, step) = (shape[axis], [1, 2, -1][random.below(3)]);
            let span = Span {
                start: if step < 0 { extent - 1 } else { extent / 8 },
                step,
                len: (extent * 7 / 8 / step.unsigned_abs()).max(1),
            };
            let source = |mut index: Vec<usize>| {
                index[axis] = span.start.wrapping_add_signed(index[axis] as isize * step);
                index
            };
            (
                tensor.narrowed(axis, span),
                plain.remap(
                    [&shape[..axis], &[span.len], &shape[axis + 1..]].concat(),
                    source,
                ),
            )
        }
        2 => {
            let (factors, run): (Vec<_>, _) = (
                (0..shape[axis])
                    .map(|_| random.below(5) as f32 - 2.0)
                    .collect(),
                row_major_strides(&shape)[axis],
            );
            let values = plain
                .1
                .iter()
                .enumerate()
                .map(|(flat, x)| x * factors[flat / run % factors.len()])
                .collect();
            (tensor.scaled(axis, factors), Plain(shape, values))
        }
        _ => {
            let reversed: Vec<_> = shape.into_iter().rev().collect();
            (
                tensor.cast(DType::F64).reshaped(&reversed).cast(DType::F32),
                Plain(reversed, plain.1.clone()),
            )
        }
    }
}

#[test]
fn any_range_of_any_chain_of_recipes_reads_the_right_elements() {
    let mut random = Random::new(1);
    for _ in 0..60 {
        let shape = vec![
            1 + random.below(4),
            20 + random.below(30),
            20 + random.below(30),
        ];
        let mut plain = Plain(
            shape.clone(),
            (0..shape.iter().product::<usize>())
                .map(|index| index as f32)
                .collect(),
        );
        // One byte in front makes the data unaligned, as it is in real files.
        let unaligned =
            bytes::Bytes::from([&[0], bytemuck::cast_slice::<_, u8>(&plain.1)].concat()).slice(1..);
        let mut tensor = Tensor::from_bytes(DType::F32, &shape, unaligned).unwrap();
        for _ in 0..4 {
            (tensor, plain) = step(&mut random, &tensor, &plain);
            assert_eq!(
                (tensor.shape(), &*tensor.values()),
                (&plain.0[..], &plain.1[..])
            );
            let start = random.below(plain.1.len());
            let mut part = vec![0f32; random.below(plain.1.len() - start + 1)];
            tensor.read(start, bytemuck::cast_slice_mut(&mut part));
            assert_eq!(part, plain.1[start..][..part.len()]);
        }
    }
}

#[test]
fn casts_wrap_integers_and_saturate_floats() {
    assert_eq!(
        *Tensor::vector(vec![300i32, -1])
            .cast(DType::U8)
            .values::<u8>(),
        [44, 255]
    );
    assert_eq!(
        *Tensor::vector(vec![300.0f32, -1.9, 1.9])
            .cast(DType::I8)
            .values::<i8>(),
        [127, -1, 1]
    );
    assert_eq!(
        *Tensor::vector(vec![0.25f32, 0.0])
            .cast(DType::Bool)
            .values::<u8>(),
        [1, 0]
    );
}

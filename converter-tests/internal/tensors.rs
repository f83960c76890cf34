//! Recipes against a plain model of the same operations.

use super::random::Random;
use crate::tensor::{DType, Span, Tensor, row_major_strides};

/// A tensor as a shape and its values, computed one element at a time.
struct Plain {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Plain {
    /// `source` maps an index of the result to the index of its element here.
    fn remap(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Plain {
        let own_strides = row_major_strides(&self.shape);
        let strides = row_major_strides(&shape);

        let mut values = Vec::new();
        for flat in 0..shape.iter().product() {
            let index = (0..shape.len()).map(|axis| flat / strides[axis] % shape[axis]);
            let own_index = source(index.collect());
            let offsets = own_index
                .iter()
                .zip(&own_strides)
                .map(|(at, stride)| at * stride);
            values.push(self.values[offsets.sum::<usize>()]);
        }
        Plain { shape, values }
    }
}

/// A recipe, and what it should give.
struct Pair {
    tensor: Tensor,
    plain: Plain,
}

impl Pair {
    fn counting(shape: Vec<usize>) -> Pair {
        let len: usize = shape.iter().product();
        let values: Vec<_> = (0..len).map(|index| index as f32).collect();

        // One byte in front makes the data unaligned, as it is in real files.
        let padded = [&[0], bytemuck::cast_slice::<_, u8>(&values)].concat();
        let unaligned = bytes::Bytes::from(padded).slice(1..);
        let tensor = Tensor::from_bytes(DType::F32, &shape, unaligned).unwrap();
        Pair {
            tensor,
            plain: Plain { shape, values },
        }
    }

    fn step(&mut self, random: &mut Random) {
        let axis = random.below(self.plain.shape.len());
        match random.below(4) {
            0 => self.permute(random),
            1 => self.narrow(axis, random),
            2 => self.scale(axis, random),
            _ => self.reshape_between_casts(),
        }
    }

    fn permute(&mut self, random: &mut Random) {
        let order = random.shuffled(self.plain.shape.len());
        self.tensor = self.tensor.permuted(&order);

        let shape = order.iter().map(|&axis| self.plain.shape[axis]).collect();
        self.plain = self.plain.remap(shape, |index| {
            let mut source = vec![0; order.len()];
            for (axis, &from) in order.iter().enumerate() {
                source[from] = index[axis];
            }
            source
        });
    }

    fn narrow(&mut self, axis: usize, random: &mut Random) {
        let extent = self.plain.shape[axis];
        let step: isize = [1, 2, -1][random.below(3)];
        let start = if step < 0 { extent - 1 } else { extent / 8 };
        let len = (extent * 7 / 8 / step.unsigned_abs()).max(1);
        self.tensor = self.tensor.narrowed(axis, Span { start, step, len });

        let mut shape = self.plain.shape.clone();
        shape[axis] = len;
        self.plain = self.plain.remap(shape, |mut index| {
            index[axis] = start.wrapping_add_signed(index[axis] as isize * step);
            index
        });
    }

    fn scale(&mut self, axis: usize, random: &mut Random) {
        let extent = self.plain.shape[axis];
        let factors: Vec<_> = (0..extent).map(|_| random.below(5) as f32 - 2.0).collect();

        let stride = row_major_strides(&self.plain.shape)[axis];
        for (flat, value) in self.plain.values.iter_mut().enumerate() {
            *value *= factors[flat / stride % extent];
        }
        self.tensor = self.tensor.scaled(axis, factors);
    }

    fn reshape_between_casts(&mut self) {
        self.plain.shape.reverse();
        let wide = self.tensor.cast(DType::F64);
        self.tensor = wide.reshaped(&self.plain.shape).cast(DType::F32);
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
        let mut pair = Pair::counting(shape);
        for _ in 0..4 {
            pair.step(&mut random);
            let Pair { tensor, plain } = &pair;
            assert_eq!(tensor.shape(), plain.shape);
            assert_eq!(*tensor.values::<f32>(), plain.values[..]);

            let start = random.below(plain.values.len());
            let mut part = vec![0f32; random.below(plain.values.len() - start + 1)];
            tensor.read(start, bytemuck::cast_slice_mut(&mut part));
            assert_eq!(part, plain.values[start..][..part.len()]);
        }
    }
}

#[test]
fn casts_wrap_integers_and_saturate_floats() {
    let wrapped = Tensor::vector(vec![300i32, -1]).cast(DType::U8);
    assert_eq!(*wrapped.values::<u8>(), [44, 255]);

    let saturated = Tensor::vector(vec![300.0f32, -1.9, 1.9]).cast(DType::I8);
    assert_eq!(*saturated.values::<i8>(), [127, -1, 1]);

    let flags = Tensor::vector(vec![0.25f32, 0.0]).cast(DType::Bool);
    assert_eq!(*flags.values::<u8>(), [1, 0]);
}

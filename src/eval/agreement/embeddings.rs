//! Compares two outputs as embeddings, which run along the last axis. Apps use only their directions.

use crate::tensor::Tensor;

/// Narrower rows are records, and tensors with more axes are images.
const LEAST_WIDTH: usize = 32;
const MOST_RANK: usize = 3;

/// The sums over all rows so far.
#[derive(Default)]
pub struct CosineSums {
    cosines: f64,
    rows: usize,
}

impl CosineSums {
    /// The tensors have one shape.
    pub fn add(&mut self, pair: [&Tensor; 2]) {
        let width = pair[0].shape().last().copied().unwrap_or(1);
        let is_one_vector = pair[0].len() == width;
        if width < LEAST_WIDTH || (pair[0].rank() > MOST_RANK && !is_one_vector) {
            return;
        }

        let [wanted, found] = pair.map(Tensor::values::<f32>);
        for (wanted, found) in wanted.chunks(width).zip(found.chunks(width)) {
            let own_square = dot(wanted, wanted);
            if own_square.is_normal() {
                let cosine = dot(wanted, found) / (own_square * dot(found, found)).sqrt();
                self.cosines += if cosine.is_nan() { 0.0 } else { cosine };
                self.rows += 1;
            }
        }
    }

    /// The mean; `None` if the output does not read as embeddings.
    pub fn cosine(&self) -> Option<f64> {
        (self.rows > 0).then(|| (self.cosines / self.rows as f64).min(1.0))
    }
}

fn dot(first: &[f32], second: &[f32]) -> f64 {
    let product = |(&own, &other): (&f32, &f32)| f64::from(own) * f64::from(other);
    first.iter().zip(second).map(product).sum()
}

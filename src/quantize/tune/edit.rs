//! The changes to a draft that move a factor or a shift from one op to another.

use crate::ir::{RESCALED, Value};
use crate::ops::Roles;
use crate::quantize::draft::Draft;
use crate::quantize::observe::Range;
use crate::quantize::sites::{Located, OpSite, Place};
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;

/// About so many weights are read at a time.
const CHUNK_ELEMENTS: usize = 64 << 10;

impl Draft {
    /// Notes the new range of a tensor that no longer holds what the source model has there, and says so in its name.
    pub(super) fn set_rescaled(&mut self, (index, value): Located, range: Range) {
        self.ranges.set((index, value), range);
        let graph = &mut self.module.graphs[index];
        if let Some(id) = graph.producer(value) {
            let node = graph.op(id).origin.short_path();
            graph.set_value_name(value, format!("{node}{RESCALED}{}", value.index()).into());
        }
    }

    /// Gives an op a new constant as the operand at `position`, and returns it.
    pub(super) fn set_constant(
        &mut self,
        (index, id): Place,
        position: usize,
        constant: Tensor,
    ) -> Value {
        let value = self.module.graphs[index].add_value(constant.into());
        self.set_operand((index, id), position, value);
        value
    }

    pub(super) fn set_operand(&mut self, (index, id): Place, position: usize, value: Value) {
        let graph = &mut self.module.graphs[index];
        let mut inputs = graph.op(id).inputs.clone();
        inputs.resize(inputs.len().max(position + 1), Value::ABSENT);
        inputs[position] = value;
        graph.set_inputs(id, &inputs);
    }

    /// Makes a layer take inputs that are divided by `factors`. Returns its new weights.
    pub(super) fn multiply_inputs(&mut self, place: Place, factors: &[f32]) -> Option<Value> {
        let site = OpSite::at(&self.module, place);
        let roles = Roles::of(site.op).as_layer()?;
        let weights = site
            .layer_weights()?
            .scaled(roles.axes.input, factors.into());
        Some(self.set_constant(place, roles.weights, weights))
    }

    /// Makes a layer give its results divided by `factors`.
    pub(super) fn divide_results(&mut self, place: Place, factors: &[f32]) {
        let site = OpSite::at(&self.module, place);
        let (Some(roles), Some(weights)) = (Roles::of(site.op).as_layer(), site.layer_weights())
        else {
            return;
        };
        let reciprocals = reciprocals(factors);
        let weights = weights.scaled(roles.axes.channel, reciprocals.clone());
        let bias = site
            .layer_bias()
            .map(|bias| bias.reshaped(&[bias.len()]).scaled(0, reciprocals));
        self.set_constant(place, roles.weights, weights);
        if let Some(bias) = bias {
            self.set_constant(place, roles.bias, bias);
        }
    }

    /// Makes a layer that pads nothing take inputs less `shifts`.
    pub(super) fn shift_inputs(&mut self, place: Place, shifts: &[f32]) {
        let site = OpSite::at(&self.module, place);
        let (Some(roles), Some(weights)) = (Roles::of(site.op).as_layer(), site.layer_weights())
        else {
            return;
        };
        let mut sums = weighted_sums(weights, shifts);
        if let Some(bias) = site.layer_bias() {
            sums.iter_mut()
                .zip(&*bias.values::<f32>())
                .for_each(|(sum, bias)| *sum += bias);
        }
        self.set_constant(place, roles.bias, Tensor::vector(sums));
    }

    /// Makes all readers of an op's result get it times `factors`, from a float op. Returns the product.
    pub(super) fn multiply_after(
        &mut self,
        (index, id): Place,
        factors: Vec<f32>,
    ) -> Result<Value> {
        let graph = &self.module.graphs[index];
        let result = graph.op(id).output();
        let range = self.ranges.with_infinities(index, graph, result);
        let origin = graph.op(id).origin.clone();
        let product = self.emit((index, graph.next(id)), None, |b| {
            b.origin = origin;
            let factors = b.constant(Tensor::vector(factors));
            b.mul(result, factors)
        })?;

        let graph = &mut self.module.graphs[index];
        graph.replace_uses(result, product);
        if let Some(multiplication) = graph.producer(product) {
            self.set_operand((index, multiplication), 0, result);
        }
        self.ranges
            .set((index, product), range.unwrap_or(Range::ALL));
        Ok(product)
    }
}

pub fn reciprocals(factors: &[f32]) -> Vec<f32> {
    factors.iter().map(|factor| factor.recip()).collect()
}

/// For each row of `weights`, whose last axis is as long as `inputs`.
fn weighted_sums(weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
    let row_len = weights.len() / weights.shape()[0];
    let chunk_len = CHUNK_ELEMENTS.next_multiple_of(row_len);
    let of_row = |row: &[f32]| {
        let products = row.iter().zip(inputs.iter().cycle());
        products
            .map(|(&weight, &input)| f64::from(weight * input))
            .sum::<f64>() as f32
    };
    let of_chunk = |&start: &usize| {
        let len = chunk_len.min(weights.len() - start);
        let chunk = weights.take(&[len], len, [start]);
        chunk
            .values::<f32>()
            .chunks(row_len)
            .map(of_row)
            .collect::<Vec<_>>()
    };
    let starts: Vec<_> = (0..weights.len()).step_by(chunk_len).collect();
    let sums: Vec<_> = starts.par_iter().map(of_chunk).collect();
    weights.release();
    sums.concat()
}

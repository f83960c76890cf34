//! XLA's general convolution.
//!
//! The operands are transposed to the usual order. A dilated input makes it a transposed convolution, if that kernel can
//! pad as much. Otherwise zeros are inserted into the input, and negative padding crops it. The result is then transposed to
//! the order asked for.

use super::{convolve, dilate, known_dim, transposed_in_any_rank};
use crate::compose::prelude::*;
use crate::compose::slicing::crop;
use crate::compose::windows::AnySliding;
use crate::schema::Padding;

/// The lists of axes are in the usual order, and the others have an entry for each spatial axis.
pub struct General {
    pub input_axes: Vec<i64>,
    pub filter_axes: Vec<i64>,
    pub output_axes: Vec<i64>,
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub input_dilations: Vec<i64>,
    pub padding: Vec<[i64; 2]>,
}

impl General {
    pub fn convolve(&self, b: &mut Builder, x: Value, filter: Value) -> Result<Value> {
        let spatial_rank = self.strides.len();
        let lens = [
            self.dilations.len(),
            self.input_dilations.len(),
            self.padding.len(),
        ];
        ensure!(
            lens == [spatial_rank; 3],
            "its window must have {spatial_rank} axes throughout"
        );
        let mut numbers = self
            .padding
            .as_flattened()
            .iter()
            .chain(&self.input_dilations);
        ensure!(
            numbers.all(|&number| i32::try_from(number).is_ok()),
            "its window does not fit 32 bits"
        );
        let rank = spatial_rank + 2;
        let x = b.transpose(x, &permutation(&self.input_axes, rank)?)?;
        let filter = b.transpose(filter, &permutation(&self.filter_axes, rank)?)?;

        let y = match self.as_transposed(b, x, filter)? {
            Some(y) => y,
            None => self.as_forward(b, x, filter)?,
        };
        b.transpose(y, &inverse(&permutation(&self.output_axes, rank)?))
    }

    fn as_forward(&self, b: &mut Builder, x: Value, filter: Value) -> Result<Value> {
        let x = dilate_and_crop(b, x, &self.input_dilations, &self.padding)?;
        let sliding = AnySliding {
            strides: self.strides.clone(),
            dilations: self.dilations.clone(),
            padding: Padding::Valid,
            margins: Some(
                self.padding
                    .iter()
                    .map(|ends| ends.map(|end| end.max(0)))
                    .collect(),
            ),
        };
        convolve(b, x, filter, &sliding)
    }

    /// That kernel multiplies no inserted zeros.
    fn as_transposed(&self, b: &mut Builder, x: Value, filter: Value) -> Result<Option<Value>> {
        let rank = self.strides.len();
        let is_plain = self
            .strides
            .iter()
            .chain(&self.dilations)
            .all(|&step| step == 1);
        let has_one_group = known_dim(b, x, rank + 1) == known_dim(b, filter, rank);
        let is_dilated = self.input_dilations.iter().any(|&step| step > 1);
        if !(is_dilated && is_plain && has_one_group && b.dtype(x).is_float()) {
            return Ok(None);
        }

        let mut extents = Vec::new();
        let mut margins = Vec::new();
        let mut is_same = true;
        for (axis, (&stride, &[before, after])) in
            self.input_dilations.iter().zip(&self.padding).enumerate()
        {
            // The forward convolution's padding is what this one's lacks of a full one.
            let Some(size) = known_dim(b, filter, axis)
                .filter(|&size| before < size && after < size + stride - 1)
            else {
                return Ok(None);
            };
            let growth = before + after + 2 - size - stride;
            let extent = b.dim(x, axis as i64 + 1)?;
            let dilated = b.mul(extent, stride)?;
            extents.push(b.add(dilated, growth)?);
            margins.push([size - 1 - before, (size - 1 - after).max(0)]);
            is_same &= growth == 0 && size - 1 - before == (size - stride).max(0) / 2;
        }

        let spatial_axes: Vec<_> = (0..rank as i64).collect();
        let spatial_axes = b.ints(&spatial_axes);
        let mirrored = b.apply(Code::ReverseV2, &[filter, spatial_axes])?;
        let filter = b.move_axis(mirrored, rank + 1, rank)?;
        let sliding = AnySliding {
            strides: self.input_dilations.clone(),
            dilations: self.dilations.clone(),
            padding: Padding::Same,
            margins: (!is_same).then_some(margins),
        };
        transposed_in_any_rank(b, x, filter, &extents, &sliding).map(Some)
    }
}

fn permutation(order: &[i64], rank: usize) -> Result<Vec<usize>> {
    let is_complete = order.len() == rank && (0..rank as i64).all(|axis| order.contains(&axis));
    ensure!(
        is_complete,
        "its dimension numbers must name every axis once"
    );
    Ok(order.iter().map(|&axis| axis as usize).collect())
}

fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<_> = (0..permutation.len()).collect();
    inverse.sort_by_key(|&place| permutation[place]);
    inverse
}

/// Applies the input's dilations, and the negative part of its padding.
fn dilate_and_crop(
    b: &mut Builder,
    mut x: Value,
    dilations: &[i64],
    padding: &[[i64; 2]],
) -> Result<Value> {
    for (spatial_axis, &dilation) in dilations.iter().enumerate() {
        ensure!(dilation > 0, "the input's dilations must be positive");
        let axis = spatial_axis + 1;
        let cropping = padding[spatial_axis].map(|end| end.min(0).saturating_neg());
        x = dilate(b, x, axis, dilation)?;
        x = crop(b, x, axis, cropping)?;
    }
    Ok(x)
}

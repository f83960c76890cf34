//! Volumes as batches of images, so that a 2-D kernel can do the work of a 3-D one.

use crate::compose::prelude::*;
use crate::compose::windows::{Sliding, pad_spatial};

/// The planes of some volumes, as a filter that slides through their depth meets them.
pub struct Planes {
    padded: Value,
    /// For each plane of the result, the first that its window covers.
    starts: Value,
    dilation: i64,
    /// The result's batch and depth.
    outer_extents: [Value; 2],
    image_extents: [Value; 4],
}

impl Planes {
    /// Only the first axis of `sliding` counts.
    pub fn new<const N: usize>(
        b: &mut Builder,
        x: Value,
        sliding: &Sliding<N>,
        filter_depth: i64,
    ) -> Result<Planes> {
        let [batch, depth, height, width, channels] = b.dim_values(x)?[..] else {
            bail!("the input must have five axes")
        };
        let geometry = sliding.geometry(b, 0, depth, filter_depth)?;
        let padded = pad_spatial(b, x, &[geometry.padding], 0.0)?;

        let steps = b.iota(geometry.window_count)?;
        let starts = b.mul(steps, sliding.strides[0])?;
        let image_count = b.mul(batch, geometry.window_count)?;
        Ok(Planes {
            padded,
            starts,
            dilation: sliding.dilations[0],
            outer_extents: [batch, geometry.window_count],
            image_extents: [image_count, height, width, channels],
        })
    }

    /// An image for each plane of the result: the one that the filter's `plane` meets there.
    pub fn met_by(&self, b: &mut Builder, plane: i64) -> Result<Value> {
        let places = b.add(self.starts, plane * self.dilation)?;
        let picked = b.gather(self.padded, places, 1)?;
        b.reshape_by(picked, &self.image_extents)
    }

    /// Puts the results for such images together again.
    pub fn as_volumes(&self, b: &mut Builder, images: Value) -> Result<Value> {
        let extents = [&self.outer_extents, &b.dim_values(images)?[1..]].concat();
        b.reshape_by(images, &extents)
    }
}

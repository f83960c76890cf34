//! The attributes that image ops share: where the channels are, and how a window is padded.

use super::prelude::*;
use crate::compose::windows::{Border, Sliding, extents_in};
use crate::error::printable;
use crate::schema::Padding;

/// A node's `data_format`, for an image with `N` spatial axes. TFLite's ops have the channels last.
#[derive(Clone, Copy)]
pub struct Layout<const N: usize> {
    channels_first: bool,
}

pub fn channels_first(n: &Node) -> Result<bool> {
    match n.text_or("data_format", "NHWC")?.as_str() {
        "NHWC" | "NDHWC" => Ok(false),
        "NCHW" | "NCDHW" => Ok(true),
        other => unsupported!("TFLite has no data format {}", printable(other)),
    }
}

impl<const N: usize> Layout<N> {
    pub fn of(n: &Node) -> Result<Self> {
        Ok(Layout {
            channels_first: channels_first(n)?,
        })
    }

    /// The node's axes in the order batch, spatial, channels.
    pub fn order(self) -> Vec<usize> {
        let mut order: Vec<_> = (0..N + 2).collect();
        if self.channels_first {
            order[1..].rotate_left(1);
        }
        order
    }

    /// Moves the channels last.
    pub fn enter(self, b: &mut Builder, x: Value) -> Result<Value> {
        b.transpose(x, &self.order())
    }

    /// Moves the channels back to where the node has them.
    pub fn leave(self, b: &mut Builder, x: Value) -> Result<Value> {
        if !self.channels_first {
            return Ok(x);
        }
        let mut order: Vec<_> = (0..N + 2).collect();
        order[1..].rotate_right(1);
        b.transpose(x, &order)
    }

    /// The spatial entries of a list with one per axis. Those of the batch and the channels must be `neutral`.
    pub fn spatial<T: Copy + PartialEq>(
        self,
        name: &str,
        values: &[T],
        neutral: T,
    ) -> Result<[T; N]> {
        ensure!(
            values.len() == N + 2,
            "'{name}' must have an entry for each of {} axes",
            N + 2
        );

        let order = self.order();
        let for_batch = values[0];
        let for_channels = values[order[N + 1]];
        if for_batch != neutral || for_channels != neutral {
            unsupported!("'{name}' acts on the batch or the channels, which TFLite cannot do");
        }
        Ok(std::array::from_fn(|axis| values[order[axis + 1]]))
    }

    /// An attribute such as `strides`, which is all ones if missing.
    pub fn steps(self, n: &Node, name: &str) -> Result<[i64; N]> {
        let per_axis = n.attr_or(name, vec![1; N + 2])?;
        let steps = self.spatial(name, &per_axis, 1)?;
        ensure!(
            steps
                .iter()
                .all(|&step| step > 0 && step <= i32::MAX.into()),
            "'{name}' must be from 1 to 2^31 - 1, not {steps:?}"
        );
        Ok(steps)
    }

    pub fn border(self, n: &Node) -> Result<Border<N>> {
        let amounts: Vec<i64> = n.attr_or("explicit_paddings", vec![])?;
        Ok(match n.attr::<String>("padding")?.as_str() {
            "SAME" => Border::Implied(Padding::Same),
            "VALID" => Border::Implied(Padding::Valid),
            "EXPLICIT" => {
                let (pairs, _) = amounts.as_chunks();
                Border::Explicit(self.spatial("explicit_paddings", pairs, [0, 0])?)
            }
            other => bail!("'{}' is not a kind of padding", printable(other)),
        })
    }
}

impl<const N: usize> Sliding<N> {
    /// Reads a node's attributes. Ops differ in the name that they give to the dilations.
    pub fn of(n: &Node, layout: Layout<N>, dilations_attr: &str) -> Result<Self> {
        Ok(Sliding {
            strides: layout.steps(n, "strides")?,
            dilations: layout.steps(n, dilations_attr)?,
            border: layout.border(n)?,
        })
    }
}

/// The entries of an image's shape operand in the node's layout, reordered to have the channels last.
pub fn image_extents_in<const N: usize>(
    b: &mut Builder,
    shape: Value,
    layout: Layout<N>,
) -> Result<Vec<Value>> {
    let extents = extents_in(b, shape, N + 2)?;
    Ok(layout.order().iter().map(|&axis| extents[axis]).collect())
}

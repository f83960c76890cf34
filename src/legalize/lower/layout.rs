//! The attributes that image ops share: where the channels are, and how a window is padded.

use super::prelude::*;
use crate::error::printable;
use crate::schema::Padding;

/// A node's `data_format`, for an image with `N` spatial axes. TFLite's ops have the channels last.
#[derive(Clone, Copy)]
pub struct Layout<const N: usize> {
    channels_first: bool,
}

#[derive(Clone, Copy)]
pub enum Border<const N: usize> {
    Implied(Padding),
    /// Before and after each spatial axis.
    Explicit([[i64; 2]; N]),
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
        if self.channels_first {
            [0].into_iter().chain(2..N + 2).chain([1]).collect()
        } else {
            (0..N + 2).collect()
        }
    }

    /// Moves the channels last.
    pub fn enter(self, b: &mut Builder, x: Value) -> Result<Value> {
        b.transpose(x, &self.order())
    }

    /// Moves the channels back to where the node has them.
    pub fn leave(self, b: &mut Builder, x: Value) -> Result<Value> {
        if self.channels_first {
            b.transpose(x, &[0, N + 1].into_iter().chain(1..=N).collect::<Vec<_>>())
        } else {
            Ok(x)
        }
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
        if values[0] != neutral || values[order[N + 1]] != neutral {
            unsupported!("'{name}' acts on the batch or the channels, which TFLite cannot do");
        }
        Ok(std::array::from_fn(|axis| values[order[axis + 1]]))
    }

    /// An attribute such as `strides`, which is all ones if missing.
    pub fn steps(self, n: &Node, name: &str) -> Result<[i64; N]> {
        let steps = self.spatial(name, &n.attr_or(name, vec![1; N + 2])?, 1)?;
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
            "EXPLICIT" => Border::Explicit(self.spatial(
                "explicit_paddings",
                amounts.as_chunks().0,
                [0, 0],
            )?),
            other => bail!("'{}' is not a kind of padding", printable(other)),
        })
    }
}

impl<const N: usize> Border<N> {
    /// Pads a channels-last image with `filler` where TFLite's window cannot, and gives the padding left to the op.
    pub fn apply(self, b: &mut Builder, x: Value, filler: f64) -> Result<(Value, Padding)> {
        match self {
            Border::Implied(padding) => Ok((x, padding)),
            Border::Explicit(amounts) => {
                let amounts = b.indices(
                    &[N + 2, 2],
                    [&[[0, 0]], &amounts[..], &[[0, 0]]].concat().as_flattened(),
                );
                let filler = b.scalar_like(x, filler);
                Ok((b.apply(Code::Padv2, &[x, amounts, filler])?, Padding::Valid))
            }
        }
    }
}

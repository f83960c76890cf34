//! The extents and the padding that follow from sliding a window along one axis.

use crate::ir::{Attrs, Dim};
use crate::schema::Padding;
use crate::schema::keys::{
    DILATION_D_FACTOR, DILATION_H_FACTOR, DILATION_W_FACTOR, PADDING, STRIDE_D, STRIDE_H, STRIDE_W,
};
use anyhow::{Result, ensure};

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: Dim,
    pub stride: i64,
    pub dilation: i64,
    pub padding: Padding,
}

impl Window {
    /// From an op's options, for a `size` of height and width, or of depth, height and width.
    pub fn per_axis(attrs: &Attrs, size: &[Dim]) -> Vec<Window> {
        let keys = [
            (STRIDE_D, DILATION_D_FACTOR),
            (STRIDE_H, DILATION_H_FACTOR),
            (STRIDE_W, DILATION_W_FACTOR),
        ];
        let unused = keys.len() - size.len();

        let mut windows = Vec::new();
        for (&size, (stride, dilation)) in size.iter().zip(keys.into_iter().skip(unused)) {
            windows.push(Window {
                size,
                stride: attrs.get(stride),
                dilation: attrs.get(dilation),
                padding: attrs.get(PADDING),
            });
        }
        windows
    }

    /// The distance from the first tap to the last, inclusive.
    pub fn reach(self) -> Option<i64> {
        let gaps = self.size.value()? - 1;
        Some(gaps.saturating_mul(self.dilation).saturating_add(1))
    }

    /// The number of positions that the window takes along `input`.
    pub fn output(self, input: Dim) -> Result<Dim> {
        let has_taps = self.size.value().is_none_or(|size| size > 0);
        ensure!(
            has_taps && self.stride > 0 && self.dilation > 0,
            "a window's size, stride and dilation must be positive, but are {:?}, {} and {}",
            self.size,
            self.stride,
            self.dilation
        );

        match self.padding {
            Padding::Same => Ok(input.ceil_div(self.stride)),
            Padding::Valid => self.unpadded_output(input),
        }
    }

    fn unpadded_output(self, input: Dim) -> Result<Dim> {
        let Some(reach) = self.reach() else {
            return Ok(Dim::fresh());
        };
        let Some(extent) = input.value() else {
            return Ok(input.plus(Dim::known(1 - reach)).ceil_div(self.stride));
        };

        let output = (extent - reach).saturating_add(self.stride) / self.stride;
        ensure!(
            output >= 0,
            "a window of {reach} does not fit into {extent}"
        );
        Ok(Dim::known(output))
    }

    /// What SAME padding adds before and after `input`, where that is known.
    pub fn same_padding(self, input: Dim) -> Option<[i64; 2]> {
        let remainder = input.floor_mod(self.stride).value()?;
        let left_for_last_window = if remainder == 0 {
            self.stride
        } else {
            remainder
        };
        let total = (self.reach()? - left_for_last_window).max(0);
        Some([total / 2, total - total / 2])
    }
}

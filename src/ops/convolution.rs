//! Convolutions and pools: ops that slide a window over an NHWC image.

use super::Site;
use super::row::{Row, version_if};
use crate::ir::{Attrs, Dim, Type};
use crate::schema::keys::*;
use crate::schema::{Activation, Code, Padding};
use crate::tensor::DType::*;
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let pool = |code| Row::new(code, 1..=1, infer_pool).fuses_activation().dtypes(&[F32]);
    vec![
        Row::new(Code::Conv2d, 3..=3, infer_conv)
            .data(0..3)
            .fuses_activation()
            .dtypes(&[F32])
            .version(|s| version_if(is_grouped(s), 6)),
        Row::new(Code::DepthwiseConv2d, 3..=3, infer_depthwise)
            .data(0..3)
            .fuses_activation()
            .dtypes(&[F32])
            .version(|s| version_if(s.attr(DILATION_H_FACTOR).max(s.attr(DILATION_W_FACTOR)) > 1, 2)),
        Row::new(Code::TransposeConv, 3..=4, infer_transpose_conv)
            .data(1..4)
            .fuses_activation()
            .int32_operands(&[0])
            .dtypes(&[F32])
            .version(|s| {
                version_if(s.attr(FUSED_ACTIVATION_FUNCTION) != Activation::None, 4).max(version_if(s.has(3), 3))
            }),
        pool(Code::AveragePool2d),
        pool(Code::MaxPool2d),
    ]
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: Dim,
    pub stride: i64,
    pub dilation: i64,
    pub padding: Padding,
}

impl Window {
    /// For height and width, from an op's options.
    pub fn pair(attrs: &Attrs, [height, width]: [Dim; 2]) -> [Window; 2] {
        let padding = attrs.get(PADDING);
        [
            Window { size: height, stride: attrs.get(STRIDE_H), dilation: attrs.get(DILATION_H_FACTOR), padding },
            Window { size: width, stride: attrs.get(STRIDE_W), dilation: attrs.get(DILATION_W_FACTOR), padding },
        ]
    }

    /// The distance from the first tap to the last, inclusive.
    pub fn reach(self) -> Option<i64> {
        Some((self.size.value()? - 1).saturating_mul(self.dilation).saturating_add(1))
    }

    pub fn output(self, input: Dim) -> Result<Dim> {
        let is_positive = self.stride > 0 && self.dilation > 0 && self.size.value().is_none_or(|size| size > 0);
        ensure!(
            is_positive,
            "a window's size, stride and dilation must be positive, but are {:?}, {} and {}",
            self.size,
            self.stride,
            self.dilation
        );
        Ok(match (self.padding, self.reach(), input.value()) {
            (Padding::Same, ..) => input.ceil_div(self.stride),
            (Padding::Valid, Some(reach), Some(extent)) => {
                let output = (extent - reach).saturating_add(self.stride) / self.stride;
                ensure!(output >= 0, "a window of {reach} does not fit into {extent}");
                Dim::known(output)
            }
            (Padding::Valid, Some(reach), None) => input.plus(Dim::known(1 - reach)).ceil_div(self.stride),
            (Padding::Valid, None, _) => Dim::fresh(),
        })
    }

    /// What SAME padding adds before and after `input`, where that is known.
    pub fn same_padding(self, input: Dim) -> Option<[i64; 2]> {
        let (factor, _) = input.factored();
        let rest = Some(factor % self.stride).filter(|&rest| rest == 0 || input.value().is_some())?;
        let total = (self.reach()? - if rest == 0 { self.stride } else { rest }).max(0);
        Some([total / 2, total - total / 2])
    }
}

fn slide(s: &Site, [batch, height, width, _]: [Dim; 4], size: [Dim; 2], channels: Dim) -> Result<Type> {
    let [down, across] = Window::pair(s.attrs, size);
    Ok(Type::new(s.dtype(0), [batch, down.output(height)?, across.output(width)?, channels]))
}

fn check_bias(s: &Site, operand: usize, channels: Dim) -> Result<()> {
    let fits = !s.has(operand) || s.dims_of_rank::<1>(operand)?[0].merge(channels).is_some();
    ensure!(fits, "the bias {} does not match {channels:?} channels", s.ty(operand));
    Ok(())
}

fn is_grouped(s: &Site) -> bool {
    let depth = |operand| s.dims(operand)?.last()?.value();
    depth(0).zip(depth(1)).is_some_and(|(input, filter)| input != filter)
}

fn infer_conv(s: &Site) -> Result<Type> {
    let (input, [outputs, height, width, depth]) = (s.dims_of_rank(0)?, s.dims_of_rank(1)?);
    if let (Some(channels), Some(depth), Some(outputs)) = (input[3].value(), depth.value(), outputs.value()) {
        let fits = depth > 0 && channels > 0 && channels % depth == 0 && outputs % (channels / depth) == 0;
        ensure!(fits, "the input {} does not match a filter from {depth} to {outputs} channels", s.ty(0));
    }
    check_bias(s, 2, outputs)?;
    slide(s, input, [height, width], outputs)
}

fn infer_depthwise(s: &Site) -> Result<Type> {
    let (input, [_, height, width, outputs]) = (s.dims_of_rank(0)?, s.dims_of_rank(1)?);
    let fits = input[3].times(Dim::known(s.attr(DEPTH_MULTIPLIER))).merge(outputs).is_some();
    ensure!(fits, "the input {} does not match a filter with {outputs:?} output channels", s.ty(0));
    check_bias(s, 2, outputs)?;
    slide(s, input, [height, width], outputs)
}

fn infer_transpose_conv(s: &Site) -> Result<Type> {
    let ([outputs, height, width, depth], input) = (s.dims_of_rank(1)?, s.dims_of_rank::<4>(2)?);
    check_bias(s, 3, outputs)?;
    let declared = Type { dtype: s.dtype(2), dims: s.extents(0)? };
    let merged = declared.merge(&Type::new(s.dtype(2), [input[0], Dim::fresh(), Dim::fresh(), outputs]));
    let misfit =
        || anyhow::anyhow!("the output {declared} does not match the input {} and the filter {}", s.ty(2), s.ty(1));
    let dims = merged.and_then(|ty| <[Dim; 4]>::try_from(ty.dims?).ok()).ok_or_else(misfit)?;
    let [down, across] = Window::pair(s.attrs, [height, width]);
    let forward = [dims[0], down.output(dims[1])?, across.output(dims[2])?, depth];
    ensure!(forward.iter().zip(input).all(|(a, b)| a.merge(b).is_some()), misfit());
    Ok(Type::new(s.dtype(2), dims))
}

fn infer_pool(s: &Site) -> Result<Type> {
    let input = s.dims_of_rank(0)?;
    slide(s, input, [s.attr(FILTER_HEIGHT), s.attr(FILTER_WIDTH)].map(Dim::known), input[3])
}

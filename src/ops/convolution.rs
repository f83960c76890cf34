//! Convolutions and pools: ops that slide a window over an image with its channels last.

mod eval;
mod grid;

use super::Site;
use super::row::{Limit, Row, version_if};
use crate::ir::{Attrs, Dim, Type};
use crate::schema::keys::*;
use crate::schema::{Activation, Code, Padding};
use crate::tensor::DType::*;
use anyhow::{Result, anyhow, ensure};

pub fn rows() -> Vec<Row> {
    let layer = |code, arity, infer| {
        Row::new(code, arity, infer)
            .fuses_activation()
            .dtypes(&[F32])
            .limit(step_limit)
    };
    vec![
        layer(Code::Conv2d, 3..=3, infer_conv)
            .data(0..3)
            .activating_eval(eval::conv_2d)
            .version(|s| version_if(is_grouped(s), 6)),
        layer(Code::DepthwiseConv2d, 3..=3, infer_depthwise)
            .data(0..3)
            .activating_eval(eval::depthwise)
            .version(|s| {
                version_if(
                    s.attr(DILATION_H_FACTOR).max(s.attr(DILATION_W_FACTOR)) > 1,
                    2,
                )
            }),
        layer(Code::Conv3d, 2..=3, infer_conv_3d)
            .data(0..3)
            .activating_eval(eval::conv_3d),
        layer(Code::TransposeConv, 3..=4, |s| {
            let [outputs, height, width, depth] = s.dims_of_rank(1)?;
            infer_transposed::<4>(s, &[height, width], depth, outputs)
        })
        .data(1..4)
        .int32_operands(&[0])
        .eval(|s| eval::transposed(s, &s.tensor(1).permuted(&[1, 2, 0, 3])))
        .version(|s| {
            version_if(s.attr(FUSED_ACTIVATION_FUNCTION) != Activation::None, 4)
                .max(version_if(s.has(3), 3))
        }),
        layer(Code::Conv3dTranspose, 3..=4, |s| {
            let [size @ .., outputs, depth] = s.dims_of_rank::<5>(1)?;
            infer_transposed::<5>(s, &size, depth, outputs)
        })
        .data(1..4)
        .int32_operands(&[0])
        .eval(|s| eval::transposed(s, s.tensor(1))),
        layer(Code::AveragePool2d, 1..=1, infer_pool)
            .activating_eval(|s| eval::pool(s, 0.0, |sum, x| sum + x, |sum, n| sum / n)),
        layer(Code::MaxPool2d, 1..=1, infer_pool)
            .activating_eval(|s| eval::pool(s, f32::MIN, f32::max, |most, _| most)),
        layer(Code::L2Pool2d, 1..=1, infer_pool).activating_eval(|s| {
            eval::pool(s, 0.0, |sum, x| sum + x * x, |sum, n| (sum / n).sqrt())
        }),
    ]
}

/// The kernels keep these in 16 bits.
fn step_limit(s: &Site) -> Option<Limit> {
    let steps = [STRIDE_H, STRIDE_W, DILATION_H_FACTOR, DILATION_W_FACTOR].map(|key| s.attr(key));
    steps
        .iter()
        .any(|&step| step > i16::MAX.into())
        .then_some(Limit::Other("takes strides and dilations up to 32767"))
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
    /// From an op's options, for a `size` of height and width, or of depth, height and width.
    pub fn per_axis(attrs: &Attrs, size: &[Dim]) -> Vec<Window> {
        let keys = [
            (STRIDE_D, DILATION_D_FACTOR),
            (STRIDE_H, DILATION_H_FACTOR),
            (STRIDE_W, DILATION_W_FACTOR),
        ];
        let window = |(&size, (stride, dilation))| Window {
            size,
            stride: attrs.get(stride),
            dilation: attrs.get(dilation),
            padding: attrs.get(PADDING),
        };
        size.iter()
            .zip(keys.into_iter().skip(3 - size.len()))
            .map(window)
            .collect()
    }

    /// The distance from the first tap to the last, inclusive.
    pub fn reach(self) -> Option<i64> {
        Some(
            (self.size.value()? - 1)
                .saturating_mul(self.dilation)
                .saturating_add(1),
        )
    }

    pub fn output(self, input: Dim) -> Result<Dim> {
        let is_positive =
            self.stride > 0 && self.dilation > 0 && self.size.value().is_none_or(|size| size > 0);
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
                ensure!(
                    output >= 0,
                    "a window of {reach} does not fit into {extent}"
                );
                Dim::known(output)
            }
            (Padding::Valid, Some(reach), None) => {
                input.plus(Dim::known(1 - reach)).ceil_div(self.stride)
            }
            (Padding::Valid, None, _) => Dim::fresh(),
        })
    }

    /// What SAME padding adds before and after `input`, where that is known.
    pub fn same_padding(self, input: Dim) -> Option<[i64; 2]> {
        let (factor, _) = input.factored();
        let rest =
            Some(factor % self.stride).filter(|&rest| rest == 0 || input.value().is_some())?;
        let total = (self.reach()? - if rest == 0 { self.stride } else { rest }).max(0);
        Some([total / 2, total - total / 2])
    }
}

/// The dims that a window of `size` makes of `image`.
fn slide(s: &Site, image: &[Dim], size: &[Dim], channels: Dim) -> Result<Vec<Dim>> {
    let spatial = Window::per_axis(s.attrs, size)
        .into_iter()
        .zip(&image[1..])
        .map(|(window, &dim)| window.output(dim));
    [Ok(image[0])]
        .into_iter()
        .chain(spatial)
        .chain([Ok(channels)])
        .collect()
}

fn check_bias(s: &Site, operand: usize, channels: Dim) -> Result<()> {
    let fits = !s.has(operand) || s.dims_of_rank::<1>(operand)?[0].merge(channels).is_some();
    ensure!(
        fits,
        "the bias {} does not match {channels:?} channels",
        s.ty(operand)
    );
    Ok(())
}

fn is_grouped(s: &Site) -> bool {
    let depth = |operand| s.dims(operand)?.last()?.value();
    depth(0)
        .zip(depth(1))
        .is_some_and(|(input, filter)| input != filter)
}

fn infer_conv(s: &Site) -> Result<Type> {
    let (input, [outputs, height, width, depth]) = (s.dims_of_rank::<4>(0)?, s.dims_of_rank(1)?);
    if let (Some(channels), Some(depth), Some(outputs)) =
        (input[3].value(), depth.value(), outputs.value())
    {
        let fits =
            depth > 0 && channels > 0 && channels % depth == 0 && outputs % (channels / depth) == 0;
        ensure!(
            fits,
            "the input {} does not match a filter from {depth} to {outputs} channels",
            s.ty(0)
        );
    }
    check_bias(s, 2, outputs)?;
    Ok(Type::new(
        s.dtype(0),
        slide(s, &input, &[height, width], outputs)?,
    ))
}

fn infer_depthwise(s: &Site) -> Result<Type> {
    let (input, [one, height, width, outputs]) = (s.dims_of_rank::<4>(0)?, s.dims_of_rank(1)?);
    let fits = input[3]
        .times(Dim::known(s.attr(DEPTH_MULTIPLIER)))
        .merge(outputs)
        .and(one.merge(Dim::ONE))
        .is_some();
    ensure!(
        fits,
        "the input {} does not match a filter with {outputs:?} output channels",
        s.ty(0)
    );
    check_bias(s, 2, outputs)?;
    Ok(Type::new(
        s.dtype(0),
        slide(s, &input, &[height, width], outputs)?,
    ))
}

fn infer_conv_3d(s: &Site) -> Result<Type> {
    let (input, [size @ .., depth, outputs]) = (s.dims_of_rank::<5>(0)?, s.dims_of_rank::<5>(1)?);
    ensure!(
        input[4].merge(depth).is_some(),
        "the input {} does not match the filter {}",
        s.ty(0),
        s.ty(1)
    );
    check_bias(s, 2, outputs)?;
    Ok(Type::new(s.dtype(0), slide(s, &input, &size, outputs)?))
}

/// The convolution that is transposed must turn the declared output into the input.
fn infer_transposed<const RANK: usize>(
    s: &Site,
    size: &[Dim],
    depth: Dim,
    outputs: Dim,
) -> Result<Type> {
    let input = s.dims_of_rank::<RANK>(2)?;
    check_bias(s, 3, outputs)?;
    let declared = Type {
        dtype: s.dtype(2),
        dims: s.extents(0)?,
    };
    let misfit = || {
        anyhow!(
            "the output {declared} does not match the input {} and the filter {}",
            s.ty(2),
            s.ty(1)
        )
    };
    let implied: Vec<_> = [input[0]]
        .into_iter()
        .chain(size.iter().map(|_| Dim::fresh()))
        .chain([outputs])
        .collect();
    let dims = declared
        .merge(&Type::new(s.dtype(2), implied))
        .and_then(|ty| ty.dims)
        .ok_or_else(misfit)?;
    ensure!(
        slide(s, &dims, size, depth)?
            .iter()
            .zip(input)
            .all(|(a, b)| a.merge(b).is_some()),
        misfit()
    );
    Ok(Type::new(s.dtype(2), dims))
}

fn infer_pool(s: &Site) -> Result<Type> {
    let (input, size) = (
        s.dims_of_rank::<4>(0)?,
        [s.attr(FILTER_HEIGHT), s.attr(FILTER_WIDTH)].map(Dim::known),
    );
    Ok(Type::new(s.dtype(0), slide(s, &input, &size, input[3])?))
}

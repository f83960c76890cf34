//! The image ops of TensorFlow Addons.

use super::Call;
use crate::ir::{Dim, Type, Value};
use crate::legalize::custom::trial::Sampler;
use crate::legalize::custom::{emit, float_dims};
use crate::ops::Builder;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail, ensure};

/// The values of `TfLitePadding` in the runtime's C interface, which are not the schema's.
const PADDING_SAME: i32 = 1;
const PADDING_VALID: i32 = 2;

/// The argument of MaxUnpooling2D that holds the indices.
const INDICES: usize = 1;

/// The pooling that MaxUnpooling2D undoes. Each pair is a height and a width.
struct Pooling {
    size: [i32; 2],
    strides: [i32; 2],
    padding: i32,
}

impl Pooling {
    fn read(call: &Call) -> Result<Pooling> {
        let size = size_pair(call, "pool_size")?;
        let strides = size_pair(call, "strides")?;
        let padding: String = call.annotation.attr("padding")?;
        let padding = match padding.to_uppercase().as_str() {
            "SAME" => PADDING_SAME,
            "VALID" => PADDING_VALID,
            other => bail!("attribute 'padding' must be SAME or VALID, not '{other}'"),
        };
        Ok(Pooling {
            size,
            strides,
            padding,
        })
    }

    /// The extent that pooling reduces to `pooled`. `axis` is 0 for the height and 1 for the width.
    fn unpooled(&self, axis: usize, pooled: Dim) -> Dim {
        let stride = self.strides[axis];
        let overhang = match self.padding {
            PADDING_SAME => 0,
            _ => self.size[axis] - stride,
        };
        pooled
            .times(Dim::known(stride.into()))
            .plus(Dim::known(overhang.into()))
    }

    /// Whether two windows can have the same maximum, so that its index is repeated.
    fn overlaps(&self) -> bool {
        (0..2).any(|axis| self.size[axis] > self.strides[axis])
    }

    /// A random place along `axis` that is under window number `window`, and under no later one.
    fn draw_place(&self, sampler: &mut Sampler, axis: usize, window: usize) -> i64 {
        let stride = self.strides[axis];
        let offset = sampler.below(self.size[axis].min(stride) as usize);
        window as i64 * i64::from(stride) + offset as i64
    }

    /// The kernel reads these bytes as its C struct.
    fn encode(&self) -> Vec<u8> {
        let [height, width] = self.size;
        let [stride_height, stride_width] = self.strides;
        let no_activation = 0;
        let computed_paddings = [0; 4];

        let mut fields = vec![self.padding, stride_width, stride_height, width, height];
        fields.push(no_activation);
        fields.extend(computed_paddings);
        fields.into_iter().flat_map(i32::to_le_bytes).collect()
    }
}

fn size_pair(call: &Call, name: &str) -> Result<[i32; 2]> {
    let values: Vec<i64> = call.annotation.attr(name)?;
    if let [height, width] = values[..]
        && let Ok(height @ 1..) = i32::try_from(height)
        && let Ok(width @ 1..) = i32::try_from(width)
    {
        return Ok([height, width]);
    }
    bail!("attribute '{name}' must be two positive integers, not {values:?}")
}

/// Puts each value back at the index that MaxPoolWithArgmax gave for it.
pub fn max_unpooling(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [values, indices] = call.arguments()?;
    let pooling = Pooling::read(call)?;
    let dims @ [batch, height, width, channels] = float_dims(b, values, "the first argument")?;
    let index_type = b.ty(indices);
    ensure!(
        index_type
            .merge(&Type::new(index_type.dtype, dims))
            .is_some(),
        "its two arguments must have one shape"
    );

    let height = pooling.unpooled(0, height);
    let width = pooling.unpooled(1, width);
    let types = vec![Type::new(DType::F32, [batch, height, width, channels])];
    let indices = b.cast(indices, DType::I32)?;
    emit(
        b,
        "MaxUnpooling2D",
        &[values, indices],
        pooling.encode(),
        types,
    )
}

pub fn unpooling_caveats(call: &Call) -> Vec<&'static str> {
    let Ok(pooling) = Pooling::read(call) else {
        return Vec::new();
    };
    let mut caveats = Vec::new();
    if pooling.overlaps() && call.are_fed[INDICES] {
        caveats.push(
            "the kernel keeps the last value at an index that the app repeats; if the body adds them, pass --no-composites",
        );
    }
    if pooling.padding == PADDING_VALID && pooling.size == pooling.strides {
        caveats.push(
            "XNNPACK takes this op for MediaPipe's and fails on it; annotate it with the padding SAME, which computes the \
             same, or run the model without XNNPACK",
        );
    }
    caveats
}

/// Indices as the annotated pooling gives them: each counts within its own image.
pub fn draw_unpooling(sampler: &mut Sampler) -> Result<Vec<Tensor>> {
    let pooling = Pooling::read(sampler.call)?;
    let shape @ [_, height, width, channels] = sampler.shape(sampler.call.inputs);
    let values = sampler.uniform(&shape, [-2.0, 2.0])?;
    let unpooled_width = pooling.unpooled(1, width.into()).value().unwrap_or(0);

    let mut indices = Vec::with_capacity(values.len());
    for at in 0..values.len() {
        let pixel = at / channels;
        let y = pooling.draw_place(sampler, 0, pixel / width % height);
        let x = pooling.draw_place(sampler, 1, pixel % width);
        let place = y.saturating_mul(unpooled_width).saturating_add(x);
        indices.push(
            place
                .saturating_mul(channels as i64)
                .saturating_add((at % channels) as i64),
        );
    }

    // A pooling in the model repeats an index sooner or later. What an app supplies gets a caveat instead.
    if pooling.overlaps()
        && !sampler.call.are_fed[INDICES]
        && height * width > 1
        && !values.is_empty()
    {
        indices.copy_within(..channels, channels);
    }
    Ok(vec![values, Tensor::from_vec(&shape, indices)])
}

/// Resamples an image, with an offset for each pixel.
pub fn dense_image_warp(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [image, flow] = call.arguments()?;
    let dims @ [batch, height, width, _] = float_dims(b, image, "the image")?;
    let flow_type = Type::new(DType::F32, [batch, height, width, Dim::known(2)]);
    ensure!(
        b.ty(flow).merge(&flow_type).is_some(),
        "the flow must be float32 with a pair for each pixel, but is {}",
        b.ty(flow)
    );

    let types = vec![Type::new(DType::F32, dims)];
    emit(b, "DenseImageWarp", &[image, flow], Vec::new(), types)
}

/// The flow is long enough to leave the image.
pub fn draw_warp(sampler: &mut Sampler) -> Result<Vec<Tensor>> {
    let [image, _] = sampler.call.arguments()?;
    let [batch, height, width] = sampler.shape(sampler.call.inputs);
    let [_, _, _, channels] = sampler.shape(&[image]);
    Ok(vec![
        sampler.uniform(&[batch, height, width, channels], [-2.0, 2.0])?,
        sampler.uniform(&[batch, height, width, 2], [-3.0, 3.0])?,
    ])
}

//! The image ops of TensorFlow Addons.

use super::Call;
use crate::ir::{Dim, Type, Value};
use crate::legalize::custom::{emit, float_dims};
use crate::ops::Builder;
use crate::tensor::DType;
use anyhow::{Result, bail, ensure};

/// The values of `TfLitePadding` in the runtime's C interface, which are not the schema's.
const PADDING_SAME: i32 = 1;
const PADDING_VALID: i32 = 2;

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

//! Layers that do nothing, or next to nothing, at inference.

use crate::keras::prelude::*;

const NOISE: &str = "Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout \
    GaussianDropout GaussianNoise ActivityRegularization Identity";
const AUGMENTATIONS: &str = "AugMix CutMix Equalization MixUp Mosaic RandAugment RandomBrightness \
    RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform RandomErasing \
    RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue RandomInvert \
    RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness \
    RandomShear RandomTranslation RandomWidth RandomZoom Solarization StochasticDepth";

pub fn rows() -> Vec<Row> {
    vec![
        layer(NOISE, unchanged).passing_mask(),
        layer(AUGMENTATIONS, augmentation),
        layer("Masking", masking),
        op("StopGradient Copy", "stop_gradient identity", |b, call| {
            call.input(b)
        }),
    ]
}

fn unchanged(b: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore_options();
    call.input(b)
}

pub fn augmentation(b: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore_options();
    call.float_input(b)
}

fn masking(b: &mut Builder, call: &Call) -> Result<Masked> {
    let x = call.input(b)?;
    let differs = b.not_equal(x, call.get_or("mask_value", 0.0)?)?;
    let mask = b.reduce(Code::ReduceAny, differs, &[-1], false)?;
    let column = b.expand_dims(mask, -1)?;
    Ok(Masked {
        value: b.select(column, x, 0.0)?,
        mask: Some(mask),
    })
}

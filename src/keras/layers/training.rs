//! Layers that do nothing, or next to nothing, at inference.

use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        layer("Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise ActivityRegularization Identity", |b, call| {
            call.ignore_options();
            call.input(b)
        }).passing_mask(),
        layer("AugMix CutMix Equalization MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter \
             RandomContrast RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight \
             RandomHue RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness \
             RandomShear RandomTranslation RandomWidth RandomZoom Solarization StochasticDepth", augmentation),
        layer("Masking", masking),
        layer("LayerScale", |b, call| {
            let x = call.float_input(b)?;
            let gamma = call.weight(b, "gamma")?;
            b.mul(x, gamma)
        }).weights(|_| vec!["gamma"]).ignoring("init_values projection_dim"),
        op("StopGradient Copy", "stop_gradient identity", |b, call| call.input(b)),
    ]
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

//! What each input holds, and how an app prepares it.

use super::description::Description;
use super::normalization::Normalization;
use super::port::{Candidates, Port};
use super::request::{Content, Input};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, printable};
use crate::tensor::DType;
use anyhow::Result;

pub const IMAGE: &str = "ImageProperties";
pub const AUDIO: &str = "AudioProperties";
pub const FEATURE: &str = "FeatureProperties";

/// Adds `settings`, and the keys from the `top` of the JSON, to the inputs' descriptions.
pub fn describe(
    descriptions: &mut [Description],
    ports: &[Port],
    mut settings: Vec<Input>,
    top: &Input,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    let images: Vec<_> = (0..ports.len())
        .filter(|&index| is_image(&ports[index]))
        .collect();
    let positions = if images.is_empty() {
        (0..ports.len()).collect()
    } else {
        images
    };
    let mut candidates = Candidates {
        settings: &mut settings,
        positions,
        section: "inputs",
    };
    candidates.inherit(&top.content, |input| &mut input.content)?;
    candidates.inherit(&top.mean, |input| &mut input.mean)?;
    candidates.inherit(&top.std, |input| &mut input.std)?;
    candidates.inherit(&top.sample_rate, |input| &mut input.sample_rate)?;
    candidates.inherit(&top.channels, |input| &mut input.channels)?;

    for ((description, port), input) in descriptions.iter_mut().zip(ports).zip(&settings) {
        describe_one(description, port, input, warnings)?;
    }
    Ok(())
}

pub(super) fn is_image(port: &Port) -> bool {
    matches!(port.sizes()[..], [_, _, _, 1 | 3 | 4])
        && matches!(
            port.dtype(),
            DType::F32 | DType::U8 | DType::I8 | DType::I16
        )
}

fn describe_one(
    description: &mut Description,
    port: &Port,
    input: &Input,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    description.fill("name", port.name);
    if let Some(text) = &input.description {
        description.set("description", text.as_str());
    }
    if let Some(normalization) = Normalization::given(port, input)? {
        normalization.state(description);
    }

    match given_content(port, input, description)? {
        Some(Content::Image) => description.set_content_kind(IMAGE),
        Some(Content::Audio) => describe_audio(description, input),
        Some(Content::Feature) => description.set_content_kind(FEATURE),
        None if description.content_kind().is_some() => {}
        None => description.set_content_kind(if is_image(port) { IMAGE } else { FEATURE }),
    }
    if description.content_kind() == Some(IMAGE) && is_image(port) {
        describe_image(description, port, warnings)?;
    }
    Ok(())
}

/// The kind of content that the request states or implies.
fn given_content(port: &Port, input: &Input, description: &Description) -> Result<Option<Content>> {
    let has_sample_rate = input.sample_rate.is_some() || description.content_kind() == Some(AUDIO);
    if let Some(channels) = input.channels.as_ref().filter(|_| !has_sample_rate) {
        return Err(channels.error("it is for audio, which needs 'sample_rate' too"));
    }
    let audio_key = input.sample_rate.as_ref().or(input.channels.as_ref());
    let Some(content) = &input.content else {
        return Ok(audio_key.map(|_| Content::Audio));
    };
    match (content.value, audio_key) {
        (Content::Audio, _) if !has_sample_rate => Err(content.error("audio needs 'sample_rate' too")),
        (Content::Image | Content::Feature, Some(key)) => Err(key.error(format!("it is for audio; remove it, or '{}'", content.key))),
        (Content::Image, None) if !is_image(port) => Err(content.error(format!(
            "input {port} is {}, and an image is [batch, height, width, 1, 3 or 4] in float32 or a quantized type",
            port.graph.ty(port.value)
        ))),
        (content, _) => Ok(Some(content)),
    }
}

fn describe_audio(description: &mut Description, input: &Input) {
    description.set_content_kind(AUDIO);
    if let Some(rate) = &input.sample_rate {
        *description.property("sample_rate") = rate.value.into();
    }
    let channels = description.property("channels");
    match &input.channels {
        Some(given) => *channels = given.value.into(),
        None if channels.is_null() => *channels = 1.into(),
        None => {}
    }
}

fn describe_image(
    description: &mut Description,
    port: &Port,
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    let sizes = port.sizes();
    let &[batch, height, width, channels] = &sizes[..] else {
        unreachable!("an image has four axes")
    };
    let fix_shape = format!(
        "pass --shape {}=1,HEIGHT,WIDTH,{channels}",
        printable(port.name)
    );
    if height == -1 || width == -1 {
        return Err(error!(
            InvalidOptions,
            "input {port} has an open size, for which MediaPipe shrinks an image to one pixel\n{fix_shape}"
        ));
    }
    let normalization = Normalization::stated(description);
    if let Some(problem) = normalization.as_ref().and_then(|own| own.conflict(port)) {
        return Err(error!(
            InvalidOptions,
            "{problem}, or give another 'mean' and 'std'"
        ));
    }

    let mut warn = |limit: &str| {
        warnings.push(diagnostic!(
            MediaPipeLimit,
            "input {port}: MediaPipe takes {limit}"
        ))
    };
    if batch > 1 {
        warn(&format!("one image at a time; {fix_shape}"));
    }
    if channels == 1 {
        warn("only colour images, and this has one channel");
    }
    if !matches!(port.dtype(), DType::F32 | DType::U8) {
        warn(&format!(
            "no {} image; pass --input-type uint8",
            port.dtype()
        ));
    }
    match normalization {
        Some(own) if !own.is_uniform() => {
            warn("only one mean and one std for all channels; normalize inside the model")
        }
        None if port.dtype() == DType::F32 => {
            warn("a float32 image only with 'mean' and 'std'; the model gets (pixel - mean) / std")
        }
        _ => {}
    }

    let color_space = description.property("color_space");
    if color_space.is_null() {
        *color_space = if channels == 1 { "GRAYSCALE" } else { "RGB" }.into();
    }
    Ok(())
}

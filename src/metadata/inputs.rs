//! What each input holds, and how an app prepares it.

use super::compose::{Port, inherit};
use super::request::{Content, Input};
use crate::error::error;
use crate::ir::Value as IrValue;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use serde_json::{Value, json};

/// The usual ranges of an image's values, the narrowest first.
const CONVENTIONS: [[f32; 2]; 3] = [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0]];
/// How many of a pixel's 255 steps a quantized input may be off by. Rounding the zero point alone takes up to one.
const PIXEL_TOLERANCE: f32 = 2.0;

pub fn describe(
    ports: &[Port],
    mut inputs: Vec<Input>,
    top: &Input,
    warnings: &mut Vec<String>,
) -> Result<Vec<Value>> {
    let images: Vec<_> = (0..ports.len())
        .filter(|&index| is_image(&ports[index]))
        .collect();
    let meant = if images.is_empty() {
        (0..ports.len()).collect()
    } else {
        images
    };
    inherit(&top.content, (&mut inputs, &meant), "inputs", |input| {
        &mut input.content
    })?;
    inherit(&top.mean, (&mut inputs, &meant), "inputs", |input| {
        &mut input.mean
    })?;
    inherit(&top.std, (&mut inputs, &meant), "inputs", |input| {
        &mut input.std
    })?;
    inherit(&top.sample_rate, (&mut inputs, &meant), "inputs", |input| {
        &mut input.sample_rate
    })?;
    inherit(&top.channels, (&mut inputs, &meant), "inputs", |input| {
        &mut input.channels
    })?;
    ports
        .iter()
        .zip(&inputs)
        .map(|(port, input)| tensor(port, input, warnings))
        .collect()
}

fn is_image(port: &Port) -> bool {
    matches!(port.sizes()[..], [_, _, _, 1 | 3 | 4])
        && matches!(
            port.dtype(),
            DType::F32 | DType::U8 | DType::I8 | DType::I16
        )
}

fn tensor(port: &Port, input: &Input, warnings: &mut Vec<String>) -> Result<Value> {
    let mut normalization = Normalization::given(port, input)?;
    let (kind, properties) = match content(port, input)? {
        Content::Image => {
            let pixels =
                normalization.get_or_insert_with(|| Normalization::assumed(port, warnings));
            ("ImageProperties", image(port, pixels, warnings)?)
        }
        Content::Audio => {
            let channels = input.channels.as_ref().map_or(1, |given| given.value);
            let rate = input.sample_rate.as_ref().map(|given| given.value);
            (
                "AudioProperties",
                json!({ "sample_rate": rate, "channels": channels }),
            )
        }
        Content::Feature => ("FeatureProperties", json!({})),
    };
    let unit = |Normalization { mean, std }| {
        [json!({ "options_type": "NormalizationOptions", "options": { "mean": mean, "std": std } })]
    };
    Ok(json!({
        "name": port.name,
        "description": input.description,
        "content": { "content_properties_type": kind, "content_properties": properties },
        "process_units": normalization.map(unit),
    }))
}

fn content(port: &Port, input: &Input) -> Result<Content> {
    match (&input.content, &input.sample_rate, &input.channels) {
        (_, None, Some(channels)) => Err(channels.error("it is for audio, which needs 'sample_rate' too")),
        (Some(content), Some(rate), _) if content.value != Content::Audio => {
            Err(rate.error(format!("it is for audio; remove it, or '{}'", content.key)))
        }
        (_, Some(_), _) => Ok(Content::Audio),
        (Some(content), ..) => match content.value {
            Content::Audio => Err(content.error("audio needs 'sample_rate' too")),
            Content::Image if !is_image(port) => Err(content.error(format!(
                "input {port} is {}, and an image is [batch, height, width, 1, 3 or 4] in float32 or a quantized type",
                port.graph.ty(port.value)
            ))),
            content => Ok(content),
        },
        (None, ..) => Ok(if is_image(port) { Content::Image } else { Content::Feature }),
    }
}

fn image(port: &Port, normalization: &Normalization, warnings: &mut Vec<String>) -> Result<Value> {
    let (sizes, name) = (port.sizes(), crate::error::printable(port.name));
    let fix = format!("pass --shape {name}=1,HEIGHT,WIDTH,{}", sizes[3]);
    if sizes[1..3].contains(&-1) {
        return Err(error!(
            InvalidOptions,
            "input {port} has an open size, for which MediaPipe shrinks an image to one pixel\n{fix}"
        ));
    }
    if let Some(problem) = normalization.conflict(port) {
        return Err(error!(
            InvalidOptions,
            "{problem}, or leave out 'mean' and 'std'"
        ));
    }
    let is_uniform = [&normalization.mean, &normalization.std]
        .iter()
        .all(|all| all.iter().all(|&one| one == all[0]));
    let limits = [
        (sizes[0] > 1, format!("one image at a time; {fix}")),
        (
            sizes[3] == 1,
            "only colour images, and this has one channel".into(),
        ),
        (
            !matches!(port.dtype(), DType::F32 | DType::U8),
            format!("no {} image; pass --input-type uint8", port.dtype()),
        ),
        (
            !is_uniform,
            "only one mean and one std for all channels; normalize inside the model".into(),
        ),
    ];
    let broken = limits.into_iter().filter(|limit| limit.0);
    warnings.extend(broken.map(|(_, limit)| format!("input {port}: MediaPipe takes {limit}")));
    Ok(json!({ "color_space": if sizes[3] == 1 { "GRAYSCALE" } else { "RGB" } }))
}

/// The model is to get the real number `(pixel - mean) / std`. The two lists are equally long.
pub struct Normalization {
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Normalization {
    pub fn from_json(options: &Value) -> Option<Normalization> {
        let [mean, std] =
            ["mean", "std"].map(|key| serde_json::from_value(options[key].clone()).ok());
        Some(Normalization {
            mean: mean?,
            std: std?,
        })
    }

    /// Maps the pixels 0 and 255 to the ends of a range.
    fn onto([low, high]: [f32; 2]) -> Normalization {
        let std = 255.0 / (high - low);
        Normalization {
            mean: vec![0.0 - low * std],
            std: vec![std],
        }
    }

    fn given(port: &Port, input: &Input) -> Result<Option<Normalization>> {
        let (mean, std) = match (&input.mean, &input.std) {
            (Some(mean), Some(std)) => (mean, std),
            (None, None) => return Ok(None),
            (Some(one), None) | (None, Some(one)) => {
                return Err(
                    one.error("give both 'mean' and 'std': the model gets (pixel - mean) / std")
                );
            }
        };
        let channels = port.depth().unwrap_or(1);
        if let Some(wrong) = [mean, std]
            .into_iter()
            .find(|given| ![1, channels].contains(&given.value.len()))
        {
            return Err(wrong.error(format!(
                "it has {} numbers, and input {port} has {channels} channel{}\ngive one number, or one for each channel",
                wrong.value.len(),
                if channels == 1 { "" } else { "s" }
            )));
        }
        let len = mean.value.len().max(std.value.len());
        let [mean, std] =
            [mean, std].map(|given| given.value.iter().copied().cycle().take(len).collect());
        Ok(Some(Normalization { mean, std }))
    }

    /// An 8-bit input takes pixels as they are. For another, the range that calibration saw is the only evidence.
    fn assumed(port: &Port, warnings: &mut Vec<String>) -> Normalization {
        if matches!(port.dtype(), DType::U8 | DType::I8) {
            let (lowest, stored) = (port.dtype().limits().0, port.graph.quantization(port.value));
            let stored = stored.filter(|stored| stored.scales[0].recip().is_finite());
            let (scale, zero) =
                stored.map_or((1.0, 0), |stored| (stored.scales[0], stored.zero_points[0]));
            return Normalization {
                mean: vec![zero.saturating_sub(lowest) as f32],
                std: vec![1.0 / scale],
            };
        }
        let quantizers = port
            .graph
            .users(port.value)
            .map(|id| port.graph.op(id))
            .filter(|op| op.code == Code::Quantize);
        let seen = quantizers
            .flat_map(|op| &op.outputs)
            .find_map(|&value| real_range(port, value));
        let holds_seen = |[low, high]: &[f32; 2]| {
            let slack = 0.02 * (high - low);
            seen.is_some_and(|[least, most]| low - slack <= least && most <= high + slack)
        };
        let range @ [low, high] = CONVENTIONS
            .into_iter()
            .find(holds_seen)
            .unwrap_or([-1.0, 1.0]);
        let assumed = Normalization::onto(range);
        warnings.push(format!(
            "the metadata assumes that input {port} takes pixels from {low} to {high}; if so, say \"mean\": {}, \"std\": {}",
            assumed.mean[0], assumed.std[0]
        ));
        assumed
    }

    /// MediaPipe does not normalize for a uint8 input, so its scale and zero point must do that.
    pub fn conflict(&self, port: &Port) -> Option<String> {
        let actual = real_range(port, port.value).unwrap_or([0.0, 255.0]);
        let wanted = self
            .mean
            .iter()
            .zip(&self.std)
            .map(|(mean, std)| [0.0, 255.0].map(|pixel| (pixel - mean) / std));
        let is_off = |wanted: &[f32; 2]| {
            (0..2).any(|end| {
                (wanted[end] - actual[end]).abs()
                    > PIXEL_TOLERANCE * (wanted[1] - wanted[0]) / 255.0
            })
        };
        let [low, high] = wanted
            .clone()
            .find(is_off)
            .filter(|_| port.dtype() == DType::U8)?;
        let fix = if port.graph.quantization(port.value).is_none()
            || wanted.clone().any(|own| own != [low, high])
        {
            "normalize inside the model".into()
        } else {
            format!(
                "quantize with --input-range {}={low},{high}",
                crate::error::printable(port.name)
            )
        };
        Some(format!(
            "MediaPipe gives the uint8 input {port} raw pixels, which it reads as {} to {}, but 'mean' and 'std' ask for \
             {low} to {high}\n{fix}",
            actual[0], actual[1]
        ))
    }
}

/// The real numbers that a quantized tensor can hold.
fn real_range(port: &Port, value: IrValue) -> Option<[f32; 2]> {
    Some(
        port.graph
            .quantization(value)?
            .bounds(port.graph.dtype(value)),
    )
}

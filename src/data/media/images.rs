//! An image is turned upright as its EXIF data says, stretched to the input's size, and given the input's channels.

use super::{Port, Preprocessing, Scaling};
use crate::error::{error, printable};
use crate::ir::Type;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use std::io::Cursor;

/// For an input whose size is open, a photo is shrunk until no side is longer than this.
const MOST_OPEN_SIDE: u32 = 1024;

pub struct ImageInput {
    layout: Layout,
    scaling: Scaling,
}

#[derive(Clone, Copy)]
struct Layout {
    /// `None` for an open size.
    height: Option<u32>,
    width: Option<u32>,
    channels: usize,
    has_batch: bool,
    order: Order,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    ChannelsLast,
    ChannelsFirst,
    /// A grey image with no axis for its channel.
    Plain,
}

pub fn suits(ty: &Type) -> bool {
    Layout::of(ty).is_some()
}

impl Layout {
    fn of(ty: &Type) -> Option<Layout> {
        let sizes = ty.sizes()?;
        let (has_batch, image) = match sizes[..] {
            [1 | -1, _, _, _] => (true, &sizes[1..]),
            [_, _, 1 | 3 | 4] => (false, &sizes[..]),
            [1 | -1, _, _] => (true, &sizes[1..]),
            _ => return None,
        };
        let (height, width, channels, order) = match *image {
            [height, width, channels @ (1 | 3 | 4)] => {
                (height, width, channels, Order::ChannelsLast)
            }
            [channels @ (1 | 3 | 4), height, width] => {
                (height, width, channels, Order::ChannelsFirst)
            }
            [height, width] => (height, width, 1, Order::Plain),
            _ => return None,
        };
        Some(Layout {
            height: height.try_into().ok(),
            width: width.try_into().ok(),
            channels: channels as usize,
            has_batch,
            order,
        })
    }
}

/// Published constants are mostly for pixels from 0 to 1. Taken for 0 to 255, they would give a model that agrees with its
/// source on the samples, and is useless on real input.
fn check_scale([means, stds]: &[Vec<f32>; 2]) -> Result<()> {
    let is_for_fractions = stds.iter().all(|&std| 0.0 < std && std < 1.0);
    let scaled = |numbers: &[f32]| {
        let texts: Vec<_> = numbers
            .iter()
            .map(|number| format!("{:.2}", 255.0 * number))
            .collect();
        texts.join(",")
    };
    ensure!(
        !is_for_fractions,
        error!(
            InvalidOptions,
            "the normalization is for pixels from 0 to 1, but pictures are read from 0 to 255\n\
             multiply its numbers by 255: --normalize {}/{}",
            scaled(means),
            scaled(stds)
        )
    );
    Ok(())
}

impl ImageInput {
    pub(super) fn new(port: Port, preprocessing: &Preprocessing) -> Result<ImageInput> {
        let layout = Layout::of(port.ty).ok_or_else(|| port.misfit("one image"))?;
        let raw_pixels = (port.ty.dtype == DType::U8).then(|| [vec![0.0], vec![1.0]]);
        let mean_and_std = raw_pixels.or(preprocessing.mean_and_std.clone()).ok_or_else(|| {
            error!(
                InvalidOptions,
                "the model does not say how pixels become input '{}'\n\
                 state it with --normalize MEAN/STD: 0/255 for 0 to 1, 127.5/127.5 for -1 to 1, or 0/1 for raw pixels",
                printable(port.name)
            )
        })?;
        check_scale(&mean_and_std)?;
        Ok(ImageInput {
            scaling: Scaling::new(mean_and_std, layout.channels, port.ty.dtype)?,
            layout,
        })
    }

    /// One sample.
    pub fn read(&self, bytes: &[u8]) -> Result<Tensor> {
        let Layout {
            channels,
            order,
            has_batch,
            ..
        } = self.layout;
        let image = self.resized(upright(bytes)?);
        let [height, width] = [image.height(), image.width()].map(|size| size as usize);
        let pixels = match channels {
            1 => image.into_luma8().into_raw(),
            3 => image.into_rgb8().into_raw(),
            _ => image.into_rgba8().into_raw(),
        };

        let values = pixels.into_iter().map(f32::from);
        let image = self.scaling.apply(&[height, width, channels], values);
        let image = match order {
            Order::ChannelsLast => image,
            Order::ChannelsFirst => image.permuted(&[2, 0, 1]),
            Order::Plain => image.reshaped(&[height, width]),
        };
        let batch = if has_batch { &[1][..] } else { &[] };
        Ok(image.reshaped(&[batch, image.shape()].concat()))
    }

    fn resized(&self, image: DynamicImage) -> DynamicImage {
        let Layout { height, width, .. } = self.layout;
        if height.or(width).is_none() && image.width().max(image.height()) > MOST_OPEN_SIDE {
            return image.resize(MOST_OPEN_SIDE, MOST_OPEN_SIDE, FilterType::Triangle);
        }
        let width = width.unwrap_or(image.width());
        let height = height.unwrap_or(image.height());
        image.resize_exact(width, height, FilterType::Triangle)
    }
}

fn upright(bytes: &[u8]) -> Result<DynamicImage> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

//! TensorFlow ops for which LiteRT has a custom kernel.

use super::{detection, emit, float_dims};
use crate::error::unsupported;
use crate::flexbuffer::Flex;
use crate::ir::{Dim, Type, Value};
use crate::legalize::lower::argmax_pool::ArgmaxPool;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, several, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::{Numbered, Padding};
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// A spectrogram's window and stride are below this, so that the length of its transform fits int32.
const WINDOW_LIMIT: i64 = 1 << 30;

/// A mel filter bank has fewer channels than this.
const FILTER_LIMIT: i64 = 1 << 20;

/// The lowerings of these ops.
pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        several(detection::NAME, |b, n| {
            detection::emit_post_process(b, n.inputs()?, n.all_attrs(), Some(false))
        }),
        several("AudioSpectrogram", spectrogram),
        several("Mfcc", mfcc),
        structural("MaxPoolWithArgmax", max_pool_with_argmax),
    ]
}

fn spectrogram(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let audio = n.input()?;
    let window: i64 = n.attr("window_size")?;
    let stride: i64 = n.attr("stride")?;
    ensure!(
        (2..WINDOW_LIMIT).contains(&window) && (1..WINDOW_LIMIT).contains(&stride),
        "a window of {window} and a stride of {stride} are invalid"
    );

    let [samples, channels] = float_dims(b, audio, "the audio")?;
    let frames = match samples.value() {
        Some(samples) => Dim::known((samples - window + stride).max(0) / stride),
        None => Dim::fresh(),
    };
    let bins = (window as usize).next_power_of_two() / 2 + 1;
    let types = vec![Type::new(DType::F32, [channels, frames, bins.into()])];

    let is_squared = n.flag("magnitude_squared")?;
    let options = Flex::map([
        ("window_size", Flex::Int(window)),
        ("stride", Flex::Int(stride)),
        ("magnitude_squared", Flex::Bool(is_squared)),
    ]);
    emit(b, n.op(), &[audio], options.encode(), types)
}

fn mfcc(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [spectrogram, rate] = n.inputs()?;
    let [channels, frames, _] = float_dims(b, spectrogram, "the spectrogram")?;
    let filters = n.attr_or("filterbank_channel_count", 40)?;
    let coefficients = n.attr_or("dct_coefficient_count", 13)?;
    ensure!(
        (1..=filters).contains(&coefficients) && filters < FILTER_LIMIT,
        "{filters} filters cannot give {coefficients} coefficients"
    );

    let lower = whole_hertz(n, "lower_frequency_limit", 20.0)?;
    let upper = whole_hertz(n, "upper_frequency_limit", 4000.0)?;
    let options = Flex::map([
        ("filterbank_channel_count", Flex::Int(filters)),
        ("dct_coefficient_count", Flex::Int(coefficients)),
        ("lower_frequency_limit", Flex::Float(lower)),
        ("upper_frequency_limit", Flex::Float(upper)),
    ]);

    let rate = b.cast(rate, DType::I32)?;
    let dims = [channels, frames, Dim::known(coefficients)];
    let types = vec![Type::new(DType::F32, dims)];
    emit(b, n.op(), &[spectrogram, rate], options.encode(), types)
}

/// A frequency limit, which the kernel reads as an integer.
fn whole_hertz(n: &Node, name: &str, default: f32) -> Result<f64> {
    let hertz = n.attr_or(name, default)?;
    if hertz.fract() != 0.0 {
        unsupported!("TFLite's kernel would cut '{name}' from {hertz} to a whole number");
    }
    Ok(hertz.into())
}

/// The custom op pairs with MaxUnpooling2D. Where that is not wanted, or the kernel falls short, builtins do the work.
fn max_pool_with_argmax(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [image] = n.items()?;
    let image = s.tensor(image)?;
    let pool = ArgmaxPool::of(n)?;
    let index_dtype = n.attr_or("Targmax", DType::I64)?;

    let wants_custom = s.cx.settings.allow_custom_ops && s.cx.settings.composites;
    let fits_kernel = !pool.counts_batch && s.b.dtype(image) == DType::F32;
    let results = if wants_custom && fits_kernel {
        custom_pool(&mut s.b, image, &pool)?
    } else {
        pool.emit(&mut s.b, image)?
    };

    let maxima = results[0];
    let indices = s.b.cast(results[1], index_dtype)?;
    Ok(vec![Item::Tensor(maxima), Item::Tensor(indices)])
}

fn custom_pool(b: &mut Builder, image: Value, pool: &ArgmaxPool) -> Result<Vec<Value>> {
    let [batch, height, width, channels] = float_dims(b, image, "the image")?;
    let [down, across] = pool.windows();
    let dims = [batch, down.output(height)?, across.output(width)?, channels];
    let types = vec![Type::new(DType::F32, dims), Type::new(DType::I32, dims)];

    let per_axis = |[height, width]: [i64; 2]| Flex::Ints(vec![1, height, width, 1]);
    let padding = match pool.padding {
        Padding::Same => "SAME",
        _ => "VALID",
    };
    let options = Flex::map([
        ("T", Flex::Int(DType::F32.number())),
        ("Targmax", Flex::Int(DType::I32.number())),
        ("include_batch_in_index", Flex::Bool(false)),
        ("ksize", per_axis(pool.size)),
        ("strides", per_axis(pool.strides)),
        ("padding", Flex::String(padding.into())),
    ]);
    emit(b, "MaxPoolWithArgmax", &[image], options.encode(), types)
}

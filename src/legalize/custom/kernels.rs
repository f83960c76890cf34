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
    let (audio, window, stride): (_, i64, i64) =
        (n.input()?, n.attr("window_size")?, n.attr("stride")?);
    ensure!(
        (2..1 << 30).contains(&window) && (1..1 << 30).contains(&stride),
        "a window of {window} and a stride of {stride} are invalid"
    );
    let [samples, channels] = float_dims(b, audio, "the audio")?;
    let frames = samples.value().map_or_else(Dim::fresh, |samples| {
        Dim::known((samples - window + stride).max(0) / stride)
    });
    let bins = (window as usize).next_power_of_two() / 2 + 1;
    let options = [
        ("window_size", Flex::Int(window)),
        ("stride", Flex::Int(stride)),
        (
            "magnitude_squared",
            Flex::Bool(n.flag("magnitude_squared")?),
        ),
    ];
    emit(
        b,
        n.op(),
        &[audio],
        Flex::map(options).encode(),
        vec![Type::new(DType::F32, [channels, frames, bins.into()])],
    )
}

fn mfcc(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [spectrogram, rate] = n.inputs()?;
    let [channels, frames, _] = float_dims(b, spectrogram, "the spectrogram")?;
    let (filters, coefficients) = (
        n.attr_or("filterbank_channel_count", 40)?,
        n.attr_or("dct_coefficient_count", 13)?,
    );
    ensure!(
        (1..=filters).contains(&coefficients) && filters < 1 << 20,
        "{filters} filters cannot give {coefficients} coefficients"
    );
    let mut options = vec![
        ("filterbank_channel_count", Flex::Int(filters)),
        ("dct_coefficient_count", Flex::Int(coefficients)),
    ];
    for (name, default) in [
        ("lower_frequency_limit", 20.0f32),
        ("upper_frequency_limit", 4000.0),
    ] {
        let hertz = n.attr_or(name, default)?;
        if hertz.fract() != 0.0 {
            unsupported!("TFLite's kernel would cut '{name}' from {hertz} to a whole number");
        }
        options.push((name, Flex::Float(hertz.into())));
    }
    let (rate, ty) = (
        b.cast(rate, DType::I32)?,
        Type::new(DType::F32, [channels, frames, Dim::known(coefficients)]),
    );
    emit(
        b,
        n.op(),
        &[spectrogram, rate],
        Flex::map(options).encode(),
        vec![ty],
    )
}

/// The custom op pairs with MaxUnpooling2D. Where that is not wanted, or the kernel falls short, builtins do the work.
fn max_pool_with_argmax(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (x, pool, index_dtype) = (
        s.tensor(&n.items::<1>()?[0])?,
        ArgmaxPool::of(n)?,
        n.attr_or("Targmax", DType::I64)?,
    );
    let (settings, b) = (s.cx.settings, &mut s.b);
    let fits_kernel = !pool.counts_batch && b.dtype(x) == DType::F32;
    let results = if settings.allow_custom_ops && settings.composites && fits_kernel {
        custom_pool(b, x, &pool)?
    } else {
        pool.emit(b, x)?
    };
    Ok(vec![
        Item::Tensor(results[0]),
        Item::Tensor(b.cast(results[1], index_dtype)?),
    ])
}

fn custom_pool(b: &mut Builder, x: Value, pool: &ArgmaxPool) -> Result<Vec<Value>> {
    let ([batch, height, width, channels], [down, across]) =
        (float_dims(b, x, "the image")?, pool.windows());
    let dims = [batch, down.output(height)?, across.output(width)?, channels];
    let per_axis = |[height, width]: [i64; 2]| Flex::Ints(vec![1, height, width, 1]);
    let options = Flex::map([
        ("T", Flex::Int(DType::F32.number())),
        ("Targmax", Flex::Int(DType::I32.number())),
        ("include_batch_in_index", Flex::Bool(false)),
        ("ksize", per_axis(pool.size)),
        ("strides", per_axis(pool.strides)),
        (
            "padding",
            Flex::String(
                if pool.padding == Padding::Same {
                    "SAME"
                } else {
                    "VALID"
                }
                .into(),
            ),
        ),
    ]);
    emit(
        b,
        "MaxPoolWithArgmax",
        &[x],
        options.encode(),
        vec![Type::new(DType::F32, dims), Type::new(DType::I32, dims)],
    )
}

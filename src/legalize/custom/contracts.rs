//! The annotations that tf2lite knows. Each entry checks a call against its kernel's contract, and emits the op.

use super::{attrs_as_map, detection, emit, float_dims};
use crate::flexbuffer::Flex;
use crate::ir::{Dim, Type, Value, attrs};
use crate::legalize::lower::detection::{ranks, with_area};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use crate::tf::FunctionRef;
use anyhow::{Context, Result, bail, ensure};
use byteorder::{LittleEndian, WriteBytesExt};

/// An error means that the annotation is malformed.
type Contract = fn(&mut Builder, &Call) -> Result<Vec<Value>>;

const CONTRACTS: &[(&[&str], Contract)] = &[
    (&["addons:MaxUnpooling2D", "MaxUnpooling2D"], max_unpooling),
    (
        &["addons:DenseImageWarp", "DenseImageWarp"],
        dense_image_warp,
    ),
    (&[detection::NAME], |b, call| {
        detection::emit_post_process(b, call.arguments()?, &call.annotation.attr, None)
    }),
    (&["non_max_suppression_padded_v2"], padded_suppression),
    (&["embedding_matmul"], embedding_lookup),
    (&["tftext:WhitespaceTokenizer"], whitespace_tokenizer),
    (&["tftext:Ngrams"], ngrams),
    (&["tftext:custom:SgnnProjection"], sgnn_projection),
];

const FUSABLE_MARK: &str = "tfl_fusable_op";

pub fn find(annotation: &FunctionRef) -> Option<Contract> {
    let named = CONTRACTS
        .iter()
        .find(|(names, _)| names.contains(&annotation.name.as_str()))
        .map(|entry| entry.1);
    named.or(annotation
        .attr(FUSABLE_MARK)
        .unwrap_or(false)
        .then_some(fusable_op))
}

pub struct Call<'a> {
    pub annotation: &'a FunctionRef,
    pub inputs: &'a [Value],
    pub result_count: usize,
    pub body_types: Option<Vec<Type>>,
}

impl Call<'_> {
    fn arguments<const N: usize>(&self) -> Result<[Value; N]> {
        self.inputs
            .try_into()
            .ok()
            .with_context(|| format!("it must take {N} arguments, not {}", self.inputs.len()))
    }

    pub fn expect_results(&self, count: usize) -> Result<()> {
        ensure!(
            self.result_count == count,
            "it must have {count} results, not {}",
            self.result_count
        );
        Ok(())
    }

    /// Height and width.
    fn size_pair(&self, name: &str) -> Result<[i32; 2]> {
        let values: Vec<i64> = self.annotation.attr(name)?;
        let sizes: Option<Vec<_>> = values
            .iter()
            .map(|&size| i32::try_from(size).ok().filter(|&size| size > 0))
            .collect();
        sizes
            .and_then(|sizes| sizes.try_into().ok())
            .with_context(|| {
                format!("attribute '{name}' must be two positive integers, not {values:?}")
            })
    }
}

fn max_unpooling(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let ([values, indices], pool, strides) = (
        call.arguments()?,
        call.size_pair("pool_size")?,
        call.size_pair("strides")?,
    );
    let is_same = match call
        .annotation
        .attr::<String>("padding")?
        .to_uppercase()
        .as_str()
    {
        "SAME" => true,
        "VALID" => false,
        other => bail!("attribute 'padding' must be SAME or VALID, not '{other}'"),
    };
    let mut dims: [Dim; 4] = float_dims(b, values, "the first argument")?;
    ensure!(
        b.ty(indices)
            .with_dtype(DType::F32)
            .merge(&Type::new(DType::F32, dims))
            .is_some(),
        "its two arguments must have one shape"
    );
    for axis in 0..2 {
        let overhang = if is_same {
            0
        } else {
            pool[axis] - strides[axis]
        };
        dims[axis + 1] = dims[axis + 1]
            .times(Dim::known(strides[axis].into()))
            .plus(Dim::known(overhang.into()));
    }
    // The kernel reads these bytes as its C struct: padding, strides, pool size, activation and four computed paddings.
    let mut options = Vec::new();
    for field in [
        if is_same { 1 } else { 2 },
        strides[1],
        strides[0],
        pool[1],
        pool[0],
        0,
        0,
        0,
        0,
        0,
    ] {
        options.write_i32::<LittleEndian>(field)?;
    }
    let indices = b.cast(indices, DType::I32)?;
    emit(
        b,
        "MaxUnpooling2D",
        &[values, indices],
        options,
        vec![Type::new(DType::F32, dims)],
    )
}

fn dense_image_warp(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [image, flow] = call.arguments()?;
    let dims @ [batch, height, width, _] = float_dims(b, image, "the image")?;
    let fits = b
        .ty(flow)
        .merge(&Type::new(
            DType::F32,
            [batch, height, width, Dim::known(2)],
        ))
        .is_some();
    ensure!(
        fits,
        "the flow must be float32 with a pair for each pixel, but is {}",
        b.ty(flow)
    );
    emit(
        b,
        "DenseImageWarp",
        &[image, flow],
        Vec::new(),
        vec![Type::new(DType::F32, dims)],
    )
}

fn padded_suppression(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [boxes, scores, most, overlap, least_score] = *call
        .inputs
        .first_chunk()
        .context("it must take at least 5 arguments")?;
    ensure!(
        b.ty(boxes).rank() == Some(2),
        "TFLite's op takes no batch of boxes"
    );
    // The function takes a box without any positive coordinate for padding, and never chooses it.
    let farthest = b.reduce(Code::ReduceMax, boxes, &[1], false)?;
    let is_real = b.greater(farthest, 0.0)?;
    let scores = b.select(is_real, scores, f64::NEG_INFINITY)?;
    let operands = [
        with_area(b, boxes, None)?,
        ranks(b, scores, least_score)?,
        most,
        b.minimum(overlap, 1.0)?,
        b.scalar(DType::F32, 0.0),
    ];
    b.emit_several(Code::NonMaxSuppressionV4, &operands, attrs![])
}

fn embedding_lookup(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [table, ids] = call.arguments()?;
    Ok(vec![b.apply(Code::EmbeddingLookup, &[ids, table])?])
}

fn ensure_strings(b: &Builder, inputs: &[Value]) -> Result<()> {
    ensure!(
        inputs
            .first()
            .is_some_and(|&text| b.dtype(text) == DType::String),
        "the first argument must hold strings"
    );
    ensure!(
        inputs[1..]
            .iter()
            .all(|&splits| b.dtype(splits).is_integer()),
        "row splits must be integers"
    );
    Ok(())
}

fn whitespace_tokenizer(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [text] = call.arguments()?;
    ensure_strings(b, &[text])?;
    let rank = b
        .ty(text)
        .rank()
        .filter(|&rank| rank <= 2)
        .context("the text must have at most two axes")?;
    let dtypes = [DType::String].into_iter().chain(vec![DType::I64; rank]);
    emit(
        b,
        &call.annotation.name,
        &[text],
        Vec::new(),
        dtypes.map(|dtype| Type::of_rank(dtype, Some(1))).collect(),
    )
}

fn ngrams(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    ensure_strings(b, call.inputs)?;
    let integer = |name| {
        call.annotation
            .attr(name)
            .map(|value| (name, Flex::Int(value)))
    };
    let text = |name| {
        call.annotation
            .attr::<String>(name)
            .map(|value| (name, Flex::String(value.into())))
    };
    let options = Flex::map([
        integer("width")?,
        text("string_separator")?,
        integer("axis")?,
        text("reduction_type")?,
    ]);
    let types = call
        .inputs
        .iter()
        .map(|&input| Type::of_rank(b.dtype(input), b.ty(input).rank()))
        .collect();
    emit(
        b,
        &call.annotation.name,
        call.inputs,
        options.encode(),
        types,
    )
}

fn sgnn_projection(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    ensure_strings(b, &call.arguments::<2>()?)?;
    let seeds: Vec<i64> = call.annotation.attr("hash_seed")?;
    let ty = Type::new(DType::F32, [Dim::fresh(), seeds.len().into()]);
    let options = Flex::map([
        ("hash_seed", Flex::Ints(seeds)),
        ("buckets", Flex::Int(call.annotation.attr("buckets")?)),
    ]);
    emit(
        b,
        &call.annotation.name,
        call.inputs,
        options.encode(),
        vec![ty],
    )
}

fn fusable_op(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let attrs: Vec<_> = call
        .annotation
        .attr
        .iter()
        .filter(|entry| entry.key != FUSABLE_MARK)
        .cloned()
        .collect();
    let (options, left_out) = attrs_as_map(&attrs);
    ensure!(
        left_out.is_empty(),
        "attribute '{}' has no form in a flexbuffer",
        left_out[0]
    );
    let types = call
        .body_types
        .clone()
        .context("the types of its results are unknown")?;
    emit(
        b,
        &call.annotation.name,
        call.inputs,
        options.encode(),
        types,
    )
}

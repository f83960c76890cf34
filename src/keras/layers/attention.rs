//! Attention.

use super::activation::masked_softmax;
use super::dense::matmul;
use super::merging::listed_inputs;
use super::quantized::{Kernel, Use};
use crate::compose::einsum::einsum;
use crate::keras::functions::shape::repeat;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    const PARAMETERS: &str = "x value key query_mask value_mask key_mask attention_mask return_attention_scores training use_causal_mask";
    // The sizes follow from the weights.
    const IMPLIED: &str = "num_heads key_dim value_dim head_dim num_query_heads num_key_value_heads use_bias use_gate output_shape \
        query_shape key_shape value_shape flash_attention softmax_robust_masking";
    vec![
        layer("MultiHeadAttention GroupedQueryAttention", multi_head)
            .taking(PARAMETERS)
            .synonyms("x=query")
            .weights(projections)
            .ignoring(IMPLIED),
        layer("Attention AdditiveAttention", single_head)
            .taking("x mask")
            .synonyms("use_causal_mask=causal")
            .weights(|layer| {
                let is_concat = layer.options.get("score_mode").text() == Some("concat");
                Layer::those_present(&[
                    ("scale", layer.flag("use_scale", false)),
                    ("concat_score_weight", is_concat),
                ])
            })
            .ignoring("use_scale dropout"),
        op("DotProductAttention", "", dot_product)
            .taking("x key value bias mask scale")
            .synonyms("x=query")
            .ignoring("flash_attention"),
    ]
}

/// A dense layer inside the layer, by the names of its kernel and its bias.
type Projection = [&'static str; 2];
const QUERY: Projection = ["query_dense/kernel", "query_dense/bias"];
const KEY: Projection = ["key_dense/kernel", "key_dense/bias"];
const GATE: Projection = ["gate_dense/kernel", "gate_dense/bias"];
const VALUE: Projection = ["value_dense/kernel", "value_dense/bias"];
const OUTPUT: Projection = ["output_dense/kernel", "output_dense/bias"];

fn projections(layer: &Layer) -> Vec<&'static str> {
    let present = [QUERY, KEY, GATE, VALUE, OUTPUT]
        .into_iter()
        .filter(|&own| own != GATE || layer.flag("use_gate", false));
    present
        .flat_map(|names| {
            names
                .into_iter()
                .take(1 + usize::from(layer.flag("use_bias", true)))
        })
        .collect()
}

/// Multiplies the last `depth` axes of `x` by the first of the kernel.
fn project(
    b: &mut Builder,
    call: &Call,
    [kernel, bias]: Projection,
    x: Value,
    depth: usize,
) -> Result<Value> {
    let kernel = Kernel::of(b, call, kernel, Use::Product { shape: None })?;
    let labels: String = ('a'..='z').take(b.rank(kernel.weights)?).collect();
    let (summed, kept) = labels
        .split_at_checked(depth)
        .context("a kernel of it has too few axes")?;
    let y = einsum(
        b,
        &format!("...{summed},{labels}->...{kept}"),
        &[x, kernel.weights],
    )?;
    let y = kernel.unscaled(b, y)?;
    call.add_weight(b, y, bias)
}

/// The equations for tensors whose last axes are the heads and their features.
struct Equations {
    scores: String,
    mixing: String,
}

impl Equations {
    /// The scores have the other axes, the heads, and then the query's and the key's `attended` axes.
    fn new(rank: usize, attended: &[i64]) -> Equations {
        let is_attended = |axis: usize| attended.contains(&(axis as i64));
        let query: String = ('a'..='z').take(rank).collect();
        let key: String = query
            .char_indices()
            .map(|(axis, label)| {
                if is_attended(axis) {
                    label.to_ascii_uppercase()
                } else {
                    label
                }
            })
            .collect();
        let labels = |wanted: bool| -> String {
            query
                .char_indices()
                .take(rank - 1)
                .filter(|&(axis, _)| is_attended(axis) == wanted)
                .map(|(_, label)| label)
                .collect()
        };
        let scores = labels(false) + &labels(true) + &labels(true).to_uppercase();
        Equations {
            scores: format!("{query},{key}->{scores}"),
            mixing: format!("{scores},{key}->{query}"),
        }
    }
}

fn multi_head(b: &mut Builder, call: &Call) -> Result<Arg> {
    let key_name = if call.arg("key").is_none() {
        "value"
    } else {
        "key"
    };
    let [x, value, key] = [
        call.float_input(b)?,
        call.tensor(b, "value")?,
        call.tensor(b, key_name)?,
    ];
    let rank = b.rank(x)?;
    ensure!((3..=12).contains(&rank), "its query cannot be {}", b.ty(x));
    let attended = if call.arg("attention_axes").is_none() {
        (1..rank as i64 - 1).collect()
    } else {
        call.axes(b, "attention_axes", x)?
    };
    let gives_scores = call.flag("return_attention_scores")?;

    let query = project(b, call, QUERY, x, 1)?;
    let head_size = b.known(b.dims(query)?[rank], "the size of a head")?;
    let query = b.mul(query, (head_size as f64).sqrt().recip())?;
    let keys = project(b, call, KEY, key, 1)?;
    let keys = repeat_heads(b, keys, query)?;
    let values = project(b, call, VALUE, value, 1)?;
    let values = repeat_heads(b, values, query)?;

    let equations = Equations::new(rank + 1, &attended);
    let scores = einsum(b, &equations.scores, &[query, keys])?;
    let score_rank = b.rank(scores)?;
    let mut mask = attention_mask(b, call, key_name, [x, value])?;
    while let Some(short) = mask
        && b.rank(short)? < score_rank
    {
        mask = Some(b.expand_dims(short, -2 * attended.len() as i64 - 1)?);
    }
    // Keras 3 has two paths, of which only the general one clears a row that is all masked.
    let has_dropout = call.get_or("dropout", 0.0)? > 0.0;
    let clears_masked =
        call.version() >= Version::Keras3 && (has_dropout || gives_scores || rank != 3);
    let key_axes: Vec<_> = (score_rank - attended.len()..score_rank)
        .map(|axis| axis as i64)
        .collect();
    let weights = masked_softmax(b, scores, &key_axes, mask, clears_masked)?;

    let mut mixed = einsum(b, &equations.mixing, &[weights, values])?;
    if call.stored_weight(GATE[0]).is_some() {
        let gate = project(b, call, GATE, x, 1)?;
        let gate = b.apply(Code::Logistic, &[gate])?;
        mixed = b.mul(mixed, gate)?;
    }
    let output = Masked {
        value: project(b, call, OUTPUT, mixed, 2)?,
        mask: call.mask_of("x"),
    };
    Ok(with_scores(output, gives_scores.then_some(weights)))
}

fn with_scores(output: Masked, scores: Option<Value>) -> Arg {
    match scores {
        Some(scores) => Arg::List(vec![output.into(), scores.into()]),
        None => output.into(),
    }
}

/// Each head of a key or a value serves a run of the query's.
fn repeat_heads(b: &mut Builder, x: Value, query: Value) -> Result<Value> {
    let own = b.dim(x, -2)?;
    let wanted = b.dim(query, -2)?;
    let own = b.known_int(own, "the number of heads")?;
    let wanted = b.known_int(wanted, "the number of heads")?;
    ensure!(
        own > 0 && wanted % own == 0,
        "{own} heads cannot serve {wanted}"
    );
    repeat(b, x, b.rank(x)? - 2, wanted / own)
}

/// By batch, query and key: all that a layer's masks and options allow.
fn attention_mask(
    b: &mut Builder,
    call: &Call,
    key_name: &str,
    [query, value]: [Value; 2],
) -> Result<Option<Value>> {
    let mut parts = Vec::from_iter(call.tensor_as(b, "attention_mask", DType::Bool)?);
    let key_mask = (key_name == "key").then(|| call.mask_of("key")).flatten();
    for (name, own, axis) in [
        ("query_mask", call.mask_of("x"), -1),
        ("value_mask", call.mask_of("value"), -2),
        ("key_mask", key_mask, -2),
    ] {
        if let Some(mask) = call.tensor_as(b, name, DType::Bool)?.or(own) {
            parts.push(b.expand_dims(mask, axis)?);
        }
    }
    let lens = [b.dim(query, 1)?, b.dim(value, 1)?];
    if call.flag("use_causal_mask")? {
        parts.push(causal_mask(b, lens)?);
    }
    if let Some(window) = call.optional::<i32>("sliding_window")? {
        let [rows, columns] = positions(b, lens)?;
        let offsets = b.sub(rows, columns)?;
        let distances = b.abs(offsets)?;
        parts.push(b.less(distances, i64::from(window))?);
    }
    all_of(b, parts)
}

fn all_of(b: &mut Builder, masks: Vec<Value>) -> Result<Option<Value>> {
    let Some((&first, rest)) = masks.split_first() else {
        return Ok(None);
    };
    rest.iter()
        .try_fold(first, |all, &mask| b.and(all, mask))
        .map(Some)
}

/// The numbers of the queries as a column, and of the keys as a row, in a batch of one.
fn positions(b: &mut Builder, [query_len, key_len]: [Value; 2]) -> Result<[Value; 2]> {
    let rows = b.iota(query_len)?;
    let columns = b.iota(key_len)?;
    Ok([
        b.reshape_to(rows, &[1, -1, 1])?,
        b.reshape_to(columns, &[1, 1, -1])?,
    ])
}

fn causal_mask(b: &mut Builder, lens: [Value; 2]) -> Result<Value> {
    let [rows, columns] = positions(b, lens)?;
    b.greater_equal(rows, columns)
}

fn single_head(b: &mut Builder, call: &Call) -> Result<Arg> {
    let (query, value, key) = match listed_inputs(b, call)?[..] {
        [query, value] => (query, value, value.value),
        [query, value, key] => (query, value, key.value),
        _ => bail!("it takes a query, a value and perhaps a key"),
    };
    let scores = single_head_scores(b, call, query.value, key)?;

    let mut parts = Vec::new();
    if let Some(mask) = value.mask {
        parts.push(b.expand_dims(mask, -2)?);
    }
    if call.flag("use_causal_mask")? {
        let lens = [b.dim(scores, -2)?, b.dim(scores, -1)?];
        parts.push(causal_mask(b, lens)?);
    }
    let mask = all_of(b, parts)?;
    let weights = masked_softmax(
        b,
        scores,
        &[-1],
        mask,
        call.version() >= Version::Keras3 && value.mask.is_some(),
    )?;

    let mut output = matmul(b, weights, value.value)?;
    if let Some(mask) = query.mask {
        let mask = b.expand_dims(mask, -1)?;
        output = b.select(mask, output, 0.0)?;
    }
    Ok(with_scores(
        Masked {
            value: output,
            ..query
        },
        call.flag("return_attention_scores")?.then_some(weights),
    ))
}

fn single_head_scores(b: &mut Builder, call: &Call, query: Value, key: Value) -> Result<Value> {
    let dtype = b.dtype(query);
    let scale = call
        .optional_weight(b, "scale", dtype)?
        .unwrap_or_else(|| b.scalar(dtype, 1.0));
    let mode = call.text_or("score_mode", "dot")?;
    let is_additive = call.layer.class == "AdditiveAttention";
    if mode == "dot" && !is_additive {
        let products = b.emit(Code::BatchMatmul, &[query, key], attrs![ADJ_Y = true])?;
        return b.mul(products, scale);
    }

    let rows = b.expand_dims(query, -2)?;
    let columns = b.expand_dims(key, -3)?;
    let sums = b.add(rows, columns)?;
    if is_additive {
        let squashed = b.apply(Code::Tanh, &[sums])?;
        let terms = b.mul(squashed, scale)?;
        return b.reduce(Code::Sum, terms, &[-1], false);
    }
    let scaled = b.mul(sums, scale)?;
    let terms = b.apply(Code::Tanh, &[scaled])?;
    let total = b.reduce(Code::Sum, terms, &[-1], false)?;
    let weight = call.weight(b, "concat_score_weight")?;
    b.mul(total, weight)
}

fn dot_product(b: &mut Builder, call: &Call) -> Result<Value> {
    let [query, key, value] = [
        call.float_input(b)?,
        call.tensor(b, "key")?,
        call.tensor(b, "value")?,
    ];
    let [_, _, _, head_size] = b.dims(query)?[..] else {
        bail!("its query must have four axes")
    };
    let scale = call.get_or(
        "scale",
        (b.known(head_size, "the size of a head")? as f64)
            .sqrt()
            .recip(),
    )?;
    let key = repeat_heads(b, key, query)?;
    let value = repeat_heads(b, value, query)?;

    let equations = Equations::new(4, &[1]);
    let query = b.mul(query, scale)?;
    let mut scores = einsum(b, &equations.scores, &[query, key])?;
    if let Some(bias) = call.tensor_as(b, "bias", b.dtype(query))? {
        scores = b.add(scores, bias)?;
    }
    let mut parts = Vec::from_iter(call.tensor_as(b, "mask", DType::Bool)?);
    if call.flag("is_causal")? {
        let lens = [b.dim(query, 1)?, b.dim(key, 1)?];
        parts.push(causal_mask(b, lens)?);
    }
    let mask = all_of(b, parts)?;
    let weights = masked_softmax(b, scores, &[3], mask, false)?;
    einsum(b, &equations.mixing, &[weights, value])
}

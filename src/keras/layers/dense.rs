//! Layers that multiply by a matrix, or look rows up in one.

use super::activation::activated;
use super::quantized::{Kernel, Use};
use crate::compose::einsum::einsum;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    // Saving merges a LoRA adapter into its kernel.
    const STORAGE: &str =
        "use_bias lora_rank lora_alpha quantization_config gptq_unpacked_column_size";
    const EMBEDDING: &str = "input_length sparse lora_rank lora_alpha quantization_config";
    vec![
        layer("Dense", dense)
            .weights(Layer::kernel_and_bias)
            .ignoring(STORAGE)
            .passing_mask(),
        layer("TernaryDense", ternary_dense)
            .weights(Layer::kernel_and_bias)
            .ignoring(STORAGE)
            .passing_mask(),
        layer("EinsumDense", einsum_dense)
            .weights(|layer| {
                Layer::those_present(&[
                    ("kernel", true),
                    ("bias", !layer.options.get("bias_axes").is_none()),
                ])
            })
            .ignoring(STORAGE),
        layer("Embedding", embedding)
            .weights(|_| vec!["embeddings"])
            .ignoring(EMBEDDING),
        layer("ReversibleEmbedding", reversible_embedding)
            .taking("x reverse")
            .weights(|_| vec!["embeddings"])
            .ignoring(EMBEDDING),
    ]
}

pub fn matmul(b: &mut Builder, x: Value, matrix: Value) -> Result<Value> {
    b.apply(Code::BatchMatmul, &[x, matrix])
}

fn dense(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.float_input(b)?;
    let depth = b.dim(x, -1)?;
    let shape = || {
        anyhow::Ok(vec![
            b.known_int(depth, "the size of its input's last axis")?,
            call.int("units")?,
        ])
    };
    let usage = Use::Product {
        shape: Kernel::is_packed(call).then(shape).transpose()?,
    };
    let kernel = Kernel::of(b, call, "kernel", usage)?;
    call.check_size(b, "units", kernel.weights, -1)?;

    let y = matmul(b, x, kernel.weights)?;
    let y = kernel.unscaled(b, y)?;
    let y = call.add_weight(b, y, "bias")?;
    activated(b, call, "activation", y)
}

/// The kernel counts as its signs, and as zero where it is small.
fn ternary_dense(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.float_input(b)?;
    let stored = call.weight(b, "kernel")?;
    call.check_size(b, "units", stored, -1)?;
    let magnitudes = b.abs(stored)?;
    let mean = b.reduce(Code::Mean, magnitudes, &[0, 1], false)?;
    let (threshold, scale) = match call.optional::<f64>("threshold")? {
        Some(threshold) => (b.scalar_like(x, threshold), b.scalar_like(x, 1.0)),
        None => (b.mul(mean, 0.5)?, mean),
    };
    let is_large = b.greater(magnitudes, threshold)?;
    let signs = b.sign(stored)?;
    let signs = b.select(is_large, signs, 0.0)?;
    let kernel = b.mul(signs, scale)?;

    let y = matmul(b, x, kernel)?;
    let y = call.add_weight(b, y, "bias")?;
    activated(b, call, "activation", y)
}

fn einsum_dense(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.float_input(b)?;
    let equation: String = call.get("equation")?;
    // The bias is stored in a shape that broadcasts.
    call.arg("bias_axes");
    let output_shape = call.arg("output_shape");

    let shape = || kernel_shape(b, x, &equation, output_shape);
    let usage = Use::Product {
        shape: Kernel::is_packed(call).then(shape).transpose()?,
    };
    let kernel = Kernel::of(b, call, "kernel", usage)?;
    let y = einsum(b, &equation, &[x, kernel.weights])?;
    let y = kernel.unscaled(b, y)?;
    let y = call.add_weight(b, y, "bias")?;
    activated(b, call, "activation", y)
}

/// Each axis of the kernel is as long as the input's or the output's of the same label.
fn kernel_shape(b: &Builder, x: Value, equation: &str, output_shape: &Arg) -> Result<Vec<i64>> {
    let [input, kernel, output] = equation
        .replace("->", ",")
        .split(',')
        .map(String::from)
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .context("its equation must have two operands")?;
    let input_sizes = b.ty(x).sizes().unwrap_or_default();
    let stated = output_shape
        .items()
        .iter()
        .map(|size| if let Arg::Int(size) = size { *size } else { -1 });
    let output_sizes: Vec<_> = std::iter::once(-1).chain(stated).collect();
    let size_in = |term: &str, sizes: &[i64], label| {
        let position = term.find(label)?;
        let axis = if term.ends_with("...") {
            position
        } else {
            (sizes.len() + position).checked_sub(term.len())?
        };
        sizes.get(axis).copied().filter(|&size| size >= 0)
    };
    let size = |label| {
        size_in(&input, &input_sizes, label).or_else(|| size_in(&output, &output_sizes, label))
    };
    kernel
        .chars()
        .map(size)
        .collect::<Option<_>>()
        .context("the shape of its kernel is unknown")
}

fn embedding(b: &mut Builder, call: &Call) -> Result<Masked> {
    let given = call.get::<Masked>("x")?.value;
    let table = Kernel::of(
        b,
        call,
        "embeddings",
        Use::Table {
            width: call.int("output_dim")?,
        },
    )?;
    call.check_size(b, "input_dim", table.weights, 0)?;
    call.check_size(b, "output_dim", table.weights, 1)?;

    let ids = if b.dtype(given) == DType::I64 {
        given
    } else {
        b.cast(given, DType::I32)?
    };
    let mask = call
        .flag("mask_zero")?
        .then(|| b.not_equal(given, 0))
        .transpose()?;
    Ok(Masked {
        value: table.rows(b, call, ids)?,
        mask,
    })
}

fn reversible_embedding(b: &mut Builder, call: &Call) -> Result<Masked> {
    let is_tied = call.get_or("tie_weights", true)?;
    let dtype = call.get_or("reverse_dtype", call.float_dtype())?;
    let cap = call.optional::<f64>("logit_soft_cap")?;
    if call.layer.quantization_mode.is_some() {
        unsupported!(
            "tf2lite does not read its quantized form\nsave the model before model.quantize, and pass --quantize"
        );
    }
    let further = call.further_weights("embeddings");
    if !call.flag("reverse")? {
        return embedding(b, call);
    }
    for option in ["input_dim", "output_dim", "mask_zero"] {
        call.arg(option);
    }

    let kernel = match (is_tied, &further[..]) {
        (true, []) => {
            let table = call.weight(b, "embeddings")?;
            b.transpose(table, &[1, 0])?
        }
        (false, &[reverse]) => b.constant(reverse.clone()),
        _ => bail!("its weights do not match 'tie_weights'"),
    };
    let x = call.float_input(b)?;
    let x = b.cast(x, dtype)?;
    let kernel = b.cast(kernel, dtype)?;
    let mut logits = matmul(b, x, kernel)?;
    if let Some(cap) = cap {
        let scaled = b.div(logits, cap)?;
        let squashed = b.apply(Code::Tanh, &[scaled])?;
        logits = b.mul(squashed, cap)?;
    }
    Ok(Masked {
        value: logits,
        mask: None,
    })
}

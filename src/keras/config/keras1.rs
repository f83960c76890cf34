//! Gives the layers of Keras 1 the names that Keras 2 has for them and for their options.

use crate::keras::arg::Arg;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

/// Each is `old=new`. A new name that several old ones share is a list of them, and an empty one drops the option.
const RENAMED_OPTIONS: &str = "bias=use_bias border_mode=padding nb_filter=filters filter_length=kernel_size \
    kernel_dim1=kernel_size kernel_dim2=kernel_size kernel_dim3=kernel_size nb_row=kernel_size nb_col=kernel_size \
    subsample=strides subsample_length=strides stride=strides pool_length=pool_size atrous_rate=dilation_rate \
    length=size inner_activation=recurrent_activation concat_axis=axis dot_axes=axes input_dtype=dtype \
    init= inner_init= forget_bias_init= dropout= dropout_W= dropout_U= p= sigma= consume_less= input_length=";

/// Returns the new class, and the new options.
pub fn upgraded(class: &str, options: &Arg) -> (String, Arg) {
    let mut class = class
        .replace("Atrous", "")
        .replace("Convolution", "Conv")
        .replace("TimeDistributedDense", "Dense");
    let mut dropped = vec![];
    if class == "Merge"
        && let Some(merger) = merging_class(options.get("mode"))
    {
        class = merger.into();
        dropped.extend([
            "mode",
            "mode_type",
            "output_shape_type",
            "output_mask_type",
            "arguments",
        ]);
        dropped.extend(
            [("Concatenate", "concat_axis"), ("Dot", "dot_axes")]
                .iter()
                .filter(|(own, _)| *own != merger)
                .map(|(_, option)| option),
        );
    }
    if class == "BatchNormalization" && *options.get("mode") == Arg::Int(0) {
        dropped.push("mode");
    }

    let mut renamed: Vec<(String, Arg)> = Vec::new();
    let mut add = |name: &str, value: &Arg| match renamed.iter_mut().find(|(own, _)| own == name) {
        Some((_, earlier)) => *earlier = Arg::List([earlier.items(), value.items()].concat()),
        None if name.is_empty() || dropped.contains(&name) => {}
        None => renamed.push((name.into(), value.clone())),
    };
    let pairs = || {
        RENAMED_OPTIONS
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='))
    };
    for (old, new) in
        pairs().filter(|(old, _)| !options.get(old).is_none() && !dropped.contains(old))
    {
        add(new, options.get(old));
    }
    let Arg::Dict(entries) = options else {
        return (class, Arg::None);
    };
    for (name, value) in entries
        .iter()
        .filter(|(name, _)| pairs().all(|(old, _)| old != name))
    {
        match (name.as_str(), value.text()) {
            ("output_dim", _) if class != "Embedding" => add("units", value),
            ("input_dim", _) if class != "Embedding" => {}
            // With `th`, the option stays and is refused: the file does not say whether the filters are mirrored.
            ("dim_ordering", Some("tf")) => {}
            _ => add(name, value),
        }
    }
    (class, Arg::Dict(renamed))
}

fn merging_class(mode: &Arg) -> Option<&'static str> {
    Some(match mode.text()? {
        "sum" => "Add",
        "mul" => "Multiply",
        "ave" => "Average",
        "max" => "Maximum",
        "concat" => "Concatenate",
        "dot" => "Dot",
        _ => return None,
    })
}

/// Rearranges one layer's weights. `wanted` is how many Keras 2 has for it.
pub fn upgraded_weights(
    class: &str,
    mut weights: Vec<Tensor>,
    wanted: usize,
) -> Result<Vec<Tensor>> {
    // Each gate has a kernel, a recurrent kernel and a bias. An LSTM's cell gate comes before its forget gate.
    let gates: &[usize] = match (class, weights.len() / wanted.max(1)) {
        ("LSTMCell", 4) => &[0, 2, 1, 3],
        ("GRUCell", 3) => &[0, 1, 2],
        _ => &[],
    };
    if !gates.is_empty() {
        let of_all_gates = |part: usize| {
            side_by_side(
                &gates
                    .iter()
                    .map(|&gate| weights[gate * wanted + part].clone())
                    .collect::<Vec<_>>(),
            )
        };
        return (0..wanted).map(of_all_gates).collect();
    }
    if class == "Conv1D"
        && let Some(kernel) = weights.first_mut()
        && let [len, 1, inputs, outputs] = *kernel.shape()
    {
        *kernel = kernel.reshaped(&[len, inputs, outputs]);
    }
    Ok(weights)
}

fn side_by_side(parts: &[Tensor]) -> Result<Tensor> {
    let first = &parts[0];
    let are_alike = parts
        .iter()
        .all(|part| part.shape() == first.shape() && part.dtype() == first.dtype());
    ensure!(
        are_alike && first.rank() > 0 && !first.is_empty(),
        "its gates differ in shape"
    );
    let mut shape = first.shape().to_vec();
    let width = shape[first.rank() - 1];
    shape[first.rank() - 1] *= parts.len();
    let runs = (0..first.len())
        .step_by(width)
        .flat_map(|start| (0..parts.len()).map(move |part| (part, start, width)));
    Ok(Tensor::join(parts, &shape, runs))
}

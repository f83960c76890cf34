//! Activations: as layers, as ops, and by name in another layer's options.

mod formulas;

pub use formulas::masked_softmax;

use crate::compose::math;
use crate::keras::arg::FromArg;
use crate::keras::config::is_own_module;
use crate::keras::network::Arguments;
use crate::keras::prelude::*;
use formulas::*;

/// In Keras 1 and 2, any other name is that of a custom function.
const OLDER_NAMES: &str = "elu exponential gelu hard_sigmoid leaky_relu linear log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign swish tanh";

pub fn rows() -> Vec<Row> {
    let as_layer = |names, lower: Activation| {
        layer(names, move |b, call| on_floats(b, call, lower)).passing_mask()
    };
    let as_op = |names, functions, lower: Activation| {
        op(names, functions, move |b, call| on_floats(b, call, lower)).synonyms("x=logits")
    };
    let named = |names, functions, name: &'static str| {
        op(names, functions, move |b, call| {
            let x = call.float_input(b)?;
            by_name(b, name, x, Version::Keras3)
        })
    };
    vec![
        layer("Activation", |b, call| {
            let x = call.input(b)?;
            activated(b, call, "activation", x)
        })
        .passing_mask(),
        as_layer("ReLU", general_relu),
        as_layer("LeakyReLU", |b, call, x| {
            leaky_relu(b, x, call.get_or("negative_slope", 0.3)?)
        })
        .synonyms("negative_slope=alpha"),
        as_layer("ELU", |b, call, x| elu(b, x, call.get_or("alpha", 1.0)?)),
        as_layer("ThresholdedReLU", |b, call, x| {
            threshold(b, x, call.get_or("theta", 1.0)?, 0.0)
        }),
        as_layer("PReLU", prelu)
            .weights(|_| vec!["alpha"])
            .ignoring("shared_axes"),
        as_layer("Softmax", softmax_layer)
            .taking("x mask")
            .ignoring("robust_masking"),
        as_op("ReLU", "keras.activations.relu", general_relu).synonyms("negative_slope=alpha"),
        as_op("LeakyRelu", "nn.leaky_relu", |b, call, x| {
            leaky_relu(b, x, call.get_or("negative_slope", 0.2)?)
        })
        .synonyms("negative_slope=alpha"),
        as_op("Elu", "nn.elu", |b, call, x| {
            elu(b, x, call.get_or("alpha", 1.0)?)
        }),
        as_op("Celu", "", |b, call, x| {
            celu(b, x, call.get_or("alpha", 1.0)?)
        }),
        as_op("Gelu", "nn.gelu", |b, call, x| {
            gelu(b, x, call.get_or("approximate", !call.is_tensorflow())?)
        }),
        as_op("Silu", "nn.silu", |b, call, x| {
            silu(b, x, call.get_or("beta", 1.0)?)
        }),
        as_op("Glu", "", |b, call, x| glu(b, x, call.int_or("axis", -1)?)),
        as_op("SoftShrink", "", |b, call, x| {
            soft_shrink(b, x, call.get_or("threshold", 0.5)?)
        }),
        as_op("HardShrink", "", |b, call, x| {
            hard_shrink(b, x, call.get_or("threshold", 0.5)?)
        }),
        as_op("Squareplus", "", |b, call, x| {
            squareplus(b, x, call.get_or("b", 4.0)?)
        }),
        as_op("Threshold", "", |b, call, x| {
            threshold(b, x, call.get("threshold")?, call.get("default_value")?)
        }),
        as_op("Softmax", "nn.softmax", |b, call, x| {
            softmax_over(b, x, &softmax_axes(b, call, x)?)
        }),
        as_op("LogSoftmax", "nn.log_softmax", |b, call, x| {
            math::softmax(b, Code::LogSoftmax, x, call.int_or("axis", -1)?)
        }),
        as_op("Sparsemax", "", |b, call, x| {
            sparsemax(b, x, call.int_or("axis", -1)?)
        }),
        op("Relu", "nn.relu", |b, call| {
            let x = call.input(b)?;
            b.apply(Code::Relu, &[x])
        }),
        named("Relu6", "nn.relu6", "relu6"),
        named("Sigmoid", "math.sigmoid", "sigmoid"),
        named("Softplus", "math.softplus", "softplus"),
        named("Softsign", "nn.softsign", "softsign"),
        named("Selu", "nn.selu", "selu"),
        named("LogSigmoid", "math.log_sigmoid", "log_sigmoid"),
        named("HardSigmoid", "", "hard_sigmoid"),
        named("HardSilu", "", "hard_silu"),
        named("HardTanh", "", "hard_tanh"),
        named("TanhShrink", "", "tanh_shrink"),
        named("SparsePlus", "", "sparse_plus"),
        named("SparseSigmoid", "", "sparse_sigmoid"),
        named("Mish", "", "mish"),
    ]
}

type Activation = fn(&mut Builder, &Call, Value) -> Result<Value>;

fn on_floats(b: &mut Builder, call: &Call, activation: Activation) -> Result<Value> {
    let x = call.float_input(b)?;
    activation(b, call, x)
}

/// Applies the activation that a layer has in `option`: a name, one of Keras's functions, or a layer.
pub fn activated(b: &mut Builder, call: &Call, option: &str, x: Value) -> Result<Value> {
    if let Some(inner) = call.layer.child(option) {
        let result = call.importer.invoke(b, inner, Arguments::of(x))?;
        return Ok(Masked::from_arg(&result)?.value);
    }
    let given = call.arg(option);
    let module = given.get("module").text();
    let Some(name) = given.text().or(given.get("config").text()) else {
        ensure!(given.is_none(), "its '{option}' is no function");
        return Ok(x);
    };

    let is_known = call.version() >= Version::Keras3
        || OLDER_NAMES
            .split(' ')
            .any(|own| own == name.trim_end_matches("_v2"));
    if !is_known || !module.is_none_or(is_own_module) {
        return custom_function(name);
    }
    // Unlike the activation, the op approximates by default.
    if name == "gelu"
        && module.is_some_and(|module| module.starts_with("keras") && module.contains(".ops"))
    {
        return gelu(b, x, true);
    }
    by_name(b, name.trim_end_matches("_v2"), x, call.version())
}

fn custom_function(name: &str) -> Result<Value> {
    unsupported!(
        "its activation '{name}' is code, which tf2lite never runs\nif you trust the file, load it in Python, export a SavedModel with model.export, and convert that"
    )
}

fn by_name(b: &mut Builder, name: &str, x: Value, version: Version) -> Result<Value> {
    match name {
        "linear" => Ok(x),
        "relu" => b.apply(Code::Relu, &[x]),
        "relu6" => b.apply(Code::Relu6, &[x]),
        "tanh" => b.apply(Code::Tanh, &[x]),
        "sigmoid" => b.apply(Code::Logistic, &[x]),
        "softplus" => b.apply(Code::Softplus, &[x]),
        "exponential" | "exp" => b.exp(x),
        "softmax" => math::softmax(b, Code::Softmax, x, -1),
        "log_softmax" => math::softmax(b, Code::LogSoftmax, x, -1),
        "softsign" => math::softsign(b, x),
        "selu" => math::selu(b, x),
        "elu" => elu(b, x, 1.0),
        "celu" => celu(b, x, 1.0),
        "gelu" => gelu(b, x, false),
        "leaky_relu" => leaky_relu(b, x, 0.2),
        "silu" | "swish" => silu(b, x, 1.0),
        "hard_sigmoid" if version >= Version::Keras3 => hard_sigmoid(b, x),
        "hard_sigmoid" => line_within_unit(b, x, 0.2),
        "sparse_sigmoid" => line_within_unit(b, x, 0.5),
        "hard_silu" | "hard_swish" => b.apply(Code::HardSwish, &[x]),
        "hard_tanh" => b.clamp(x, -1.0, 1.0),
        "hard_shrink" => hard_shrink(b, x, 0.5),
        "soft_shrink" => soft_shrink(b, x, 0.5),
        "tanh_shrink" => tanh_shrink(b, x),
        "squareplus" => squareplus(b, x, 4.0),
        "sparse_plus" => sparse_plus(b, x),
        "log_sigmoid" => log_sigmoid(b, x),
        "mish" => mish(b, x),
        "glu" => glu(b, x, -1),
        "sparsemax" => sparsemax(b, x, -1),
        _ => custom_function(name),
    }
}

fn general_relu(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let slope = call.get_or("negative_slope", 0.0)?;
    let start = call.get_or("threshold", 0.0)?;
    // Some releases of Keras 2 wrote the bound as an array.
    let bound = match call.arg("max_value").get("value") {
        Arg::None => call.optional::<f64>("max_value")?,
        inner => Some(f64::from_arg(inner)?),
    };
    if slope != 0.0 && bound.is_none() && start == 0.0 {
        return leaky_relu(b, x, slope);
    }

    let mut y = if start == 0.0 {
        b.apply(Code::Relu, &[x])?
    } else {
        threshold(b, x, start, 0.0)?
    };
    if let Some(bound) = bound {
        y = if start == 0.0 && bound == 6.0 {
            b.apply(Code::Relu6, &[x])?
        } else if start >= 0.0 {
            b.minimum(y, bound)?
        } else {
            b.clamp(y, 0.0, bound)?
        };
    }
    if slope == 0.0 {
        return Ok(y);
    }
    let shortfall = b.sub(start, x)?;
    let shortfall = b.apply(Code::Relu, &[shortfall])?;
    let leak = b.mul(shortfall, slope)?;
    b.sub(y, leak)
}

fn prelu(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let alpha = call.weight(b, "alpha")?;
    b.apply(Code::Prelu, &[x, alpha])
}

fn softmax_axes(b: &Builder, call: &Call, x: Value) -> Result<Vec<i64>> {
    // For the op of Keras, no axis means all.
    if call.arg("axis").is_none() && (call.is_tensorflow() || call.layer.compute_dtype.is_some()) {
        return Ok(vec![b.rank(x)? as i64 - 1]);
    }
    call.axes(b, "axis", x)
}

fn softmax_layer(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = softmax_axes(b, call, x)?;
    let mask = call.mask(b)?;
    masked_softmax(b, x, &axes, mask, call.version() >= Version::Keras3)
}

//! One step of a recurrent layer. A cell takes an input and a list of states, and gives its output and the next states.
//!
//! A kernel has the columns of all gates side by side.

use super::activation::activated;
use super::convolution::window_of;
use super::dense::matmul;
use crate::compose::convolution::convolve;
use crate::compose::windows::AnySliding;
use crate::keras::arg::FromArg;
use crate::keras::network::Arguments;
use crate::keras::prelude::*;
use crate::schema::Padding;

pub fn rows() -> Vec<Row> {
    let cell = |names, step: fn(&mut Builder, &Call) -> Result<Step>| {
        layer(names, step)
            .taking("x states")
            .weights(cell_weights)
            .ignoring(
                "units filters use_bias unit_forget_bias dropout recurrent_dropout \
                 implementation use_cudnn input_dim input_length",
            )
    };
    vec![
        cell("SimpleRNNCell", simple),
        cell("GRUCell", gru),
        cell("LSTMCell", lstm),
        cell("ConvLSTM1DCell ConvLSTM2DCell ConvLSTM3DCell", conv_lstm),
        layer("StackedRNNCells", stacked).taking("x states"),
    ]
}

fn cell_weights(cell: &Layer) -> Vec<&'static str> {
    let has_bias = cell.flag("use_bias", true);
    Layer::those_present(&[
        ("kernel", true),
        ("recurrent_kernel", true),
        ("bias", has_bias),
    ])
}

pub struct Step {
    pub output: Value,
    pub states: Vec<Value>,
}

impl From<Step> for Arg {
    fn from(step: Step) -> Arg {
        Arg::List(vec![step.output.into(), step.states.into()])
    }
}

impl Step {
    pub fn of(
        b: &mut Builder,
        call: &Call,
        cell: &Layer,
        x: Value,
        states: &[Value],
    ) -> Result<Step> {
        let arguments = Arguments::of(x).with("states", Some(states.to_vec()));
        let values = values_in(&call.importer.invoke(b, cell, arguments)?)?;
        ensure!(
            values.len() == states.len() + 1,
            "its cell does not give {} states",
            states.len()
        );
        Ok(Step {
            output: values[0],
            states: values[1..].to_vec(),
        })
    }
}

pub fn values_in(arg: &Arg) -> Result<Vec<Value>> {
    arg.leaves()
        .into_iter()
        .filter(|leaf| !leaf.is_none())
        .map(|leaf| Ok(Masked::from_arg(leaf)?.value))
        .collect()
}

/// The width of each of a cell's states.
pub fn state_widths(cell: &Layer) -> Result<Vec<i64>> {
    if cell.class == "StackedRNNCells" {
        return Ok(cell
            .children
            .iter()
            .map(state_widths)
            .collect::<Result<Vec<_>>>()?
            .concat());
    }
    let width = i32::from_arg(cell.options.get(if cell.class.starts_with("Conv") {
        "filters"
    } else {
        "units"
    }));
    let count = if cell.class.contains("LSTM") { 2 } else { 1 };
    Ok(vec![width.context("its cell's width")?.into(); count])
}

fn states<const N: usize>(b: &mut Builder, call: &Call) -> Result<[Value; N]> {
    let given = call.arg("states").leaves().into_iter();
    let states: Vec<_> = given
        .map(|state| state.to_value(b, call.float_dtype()))
        .collect::<Result<_>>()?;
    states
        .try_into()
        .ok()
        .with_context(|| format!("it needs {N} states"))
}

fn times_weight(b: &mut Builder, call: &Call, x: Value, name: &str) -> Result<Value> {
    let weight = call.weight(b, name)?;
    matmul(b, x, weight)
}

/// The sums for all gates.
fn both_products(b: &mut Builder, call: &Call, hidden: Value) -> Result<Value> {
    let x = call.float_input(b)?;
    let from_input = times_weight(b, call, x, "kernel")?;
    let from_input = call.add_weight(b, from_input, "bias")?;
    let from_state = times_weight(b, call, hidden, "recurrent_kernel")?;
    b.add(from_input, from_state)
}

fn split<const N: usize>(b: &mut Builder, x: Value) -> Result<[Value; N]> {
    let axis = b.int(b.rank(x)? as i64 - 1);
    let parts = b.emit_several(Code::Split, &[axis, x], attrs![NUM_SPLITS = N as i64])?;
    Ok(parts[..].try_into()?)
}

fn simple(b: &mut Builder, call: &Call) -> Result<Step> {
    let [hidden] = states(b, call)?;
    let sum = both_products(b, call, hidden)?;
    let output = activated(b, call, "activation", sum)?;
    Ok(Step {
        output,
        states: vec![output],
    })
}

fn lstm(b: &mut Builder, call: &Call) -> Result<Step> {
    let [hidden, memory] = states(b, call)?;
    let sums = both_products(b, call, hidden)?;
    let gates = split(b, sums)?;
    through_gates(b, call, gates, memory)
}

fn through_gates(
    b: &mut Builder,
    call: &Call,
    [input, forget, candidate, output]: [Value; 4],
    memory: Value,
) -> Result<Step> {
    let input_gate = activated(b, call, "recurrent_activation", input)?;
    let forget_gate = activated(b, call, "recurrent_activation", forget)?;
    let output_gate = activated(b, call, "recurrent_activation", output)?;
    let candidate = activated(b, call, "activation", candidate)?;

    let remembered = b.mul(forget_gate, memory)?;
    let learnt = b.mul(input_gate, candidate)?;
    let memory = b.add(remembered, learnt)?;
    let squashed = activated(b, call, "activation", memory)?;
    let output = b.mul(output_gate, squashed)?;
    Ok(Step {
        output,
        states: vec![output, memory],
    })
}

fn conv_lstm(b: &mut Builder, call: &Call) -> Result<Step> {
    let [hidden, memory] = states(b, call)?;
    let x = call.float_input(b)?;
    let kernel = call.weight(b, "kernel")?;
    let recurrent_kernel = call.weight(b, "recurrent_kernel")?;
    let (size, sliding) = window_of(b, call, x, kernel)?;

    // The layer has moved the channels last.
    call.has_channels_first()?;
    let from_input = convolve(b, x, kernel, &sliding)?;
    let from_input = call.add_weight(b, from_input, "bias")?;
    let from_state = convolve(
        b,
        hidden,
        recurrent_kernel,
        &AnySliding::dense(size.len(), Padding::Same),
    )?;
    let sums = b.add(from_input, from_state)?;
    let gates = split(b, sums)?;
    through_gates(b, call, gates, memory)
}

fn gru(b: &mut Builder, call: &Call) -> Result<Step> {
    let [hidden] = states(b, call)?;
    let x = call.float_input(b)?;
    let resets_after = call.flag("reset_after")?;
    let recurrent_kernel = call.weight(b, "recurrent_kernel")?;

    // With `reset_after`, the bias has a row for the input and one for the state.
    let mut from_input = times_weight(b, call, x, "kernel")?;
    let bias = call.optional_weight(b, "bias", b.dtype(x))?;
    if let Some(bias) = bias {
        let own = if resets_after {
            b.element(bias, 0)?
        } else {
            bias
        };
        from_input = b.add(from_input, own)?;
    }
    let [update, reset, candidate] = split(b, from_input)?;
    let [update_part, reset_part, candidate_part] = if resets_after {
        let mut from_state = matmul(b, hidden, recurrent_kernel)?;
        if let Some(bias) = bias {
            let own = b.element(bias, 1)?;
            from_state = b.add(from_state, own)?;
        }
        split(b, from_state)?
    } else {
        let [update, reset, candidate] = split(b, recurrent_kernel)?;
        [
            matmul(b, hidden, update)?,
            matmul(b, hidden, reset)?,
            candidate,
        ]
    };

    let update = b.add(update, update_part)?;
    let update_gate = activated(b, call, "recurrent_activation", update)?;
    let reset = b.add(reset, reset_part)?;
    let reset_gate = activated(b, call, "recurrent_activation", reset)?;
    let recalled = if resets_after {
        b.mul(reset_gate, candidate_part)?
    } else {
        let gated = b.mul(reset_gate, hidden)?;
        matmul(b, gated, candidate_part)?
    };
    let candidate = b.add(candidate, recalled)?;
    let candidate = activated(b, call, "activation", candidate)?;

    let kept = b.mul(update_gate, hidden)?;
    let share = b.sub(1.0, update_gate)?;
    let learnt = b.mul(share, candidate)?;
    let output = b.add(kept, learnt)?;
    Ok(Step {
        output,
        states: vec![output],
    })
}

fn stacked(b: &mut Builder, call: &Call) -> Result<Step> {
    let mut states = values_in(call.arg("states"))?.into_iter();
    let mut whole = Step {
        output: call.input(b)?,
        states: Vec::new(),
    };
    for cell in &call.layer.children {
        let own: Vec<_> = states.by_ref().take(state_widths(cell)?.len()).collect();
        let step = Step::of(b, call, cell, whole.output, &own)?;
        whole.output = step.output;
        whole.states.extend(step.states);
    }
    Ok(whole)
}

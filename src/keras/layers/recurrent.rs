//! Layers that run a cell over a sequence.
//!
//! The sequence is put time first, and a loop reads one row of it a step. The optimizer fuses such a loop into one op where
//! that is an LSTM. At a masked step the states stay as they are, and so does the output, unless it is to be zero.

use super::cells::{Step, state_widths, values_in};
use crate::compose::loops::{Loop, write_entry, zero_stack};
use crate::compose::state::Cell as Variable;
use crate::ir::Graph;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        layer(
            "RNN SimpleRNN GRU LSTM ConvLSTM1D ConvLSTM2D ConvLSTM3D",
            recurrent,
        )
        .taking("x initial_state mask"),
    ]
}

/// A layer's pass over one sequence.
struct Scan<'a> {
    call: &'a Call<'a>,
    cell: &'a Layer,
    /// Both have time as their first axis.
    sequence: Value,
    mask: Option<Value>,
    clears_masked: bool,
    keeps_every_step: bool,
}

fn recurrent(b: &mut Builder, call: &Call) -> Result<Arg> {
    let cell = call.layer.child("cell").context("it has no cell")?;
    let has_channels_first = cell.options.get("data_format").text() == Some("channels_first");
    let inputs = inputs_with_channels_last(b, call, has_channels_first)?;
    let (&x, given_states) = inputs.split_first().context("it has no input")?;
    ensure!(
        b.rank(x)? >= 3,
        "its input must have at least three axes, but is {}",
        b.ty(x)
    );

    // Keras clears the outputs of an unrolled layer afterwards, by a mask that it does not reverse.
    let clears_masked = call.flag("zero_output_for_mask")?;
    let clears_afterwards = ["unroll", "go_backwards", "return_sequences"]
        .iter()
        .all(|option| call.layer.flag(option, false));
    let mask = call.mask(b)?;
    let scan = Scan {
        call,
        cell,
        sequence: in_step_order(b, call, x)?,
        mask: mask.map(|mask| in_step_order(b, call, mask)).transpose()?,
        clears_masked: clears_masked && !clears_afterwards,
        keeps_every_step: call.flag("return_sequences")?,
    };
    let mut result = scan.run_from(b, given_states)?;
    if let Some(step_mask) = scan.mask.filter(|_| clears_masked && clears_afterwards) {
        let mask = reversed(b, step_mask, 0)?;
        result.output = cleared_where_masked(b, result.output, mask)?;
    }
    let result = scan.in_layout_of_input(b, result, has_channels_first)?;

    let passes_mask = scan.keeps_every_step && call.version() < Version::Keras3_16;
    let output = Arg::from(Masked {
        value: result.output,
        mask: mask.filter(|_| passes_mask),
    });
    if call.flag("return_state")? {
        return Ok(Arg::List(vec![output, result.states.into()]));
    }
    Ok(output)
}

/// The sequence, and then any initial states. Keras 2 lists them all under `x`.
fn inputs_with_channels_last(
    b: &mut Builder,
    call: &Call,
    has_channels_first: bool,
) -> Result<Vec<Value>> {
    let mut inputs = values_in(call.arg("x"))?;
    inputs.extend(values_in(call.arg("initial_state"))?);
    for (position, input) in inputs.iter_mut().enumerate() {
        *input = b.cast(*input, call.float_dtype())?;
        if has_channels_first {
            let rank = b.rank(*input)?;
            let channel_axis = axis_index(if position == 0 { 2 } else { 1 }, rank)?;
            *input = b.move_axis(*input, channel_axis, rank - 1)?;
        }
    }
    Ok(inputs)
}

/// Puts time first, and the first step to be taken at its start.
fn in_step_order(b: &mut Builder, call: &Call, mut sequence: Value) -> Result<Value> {
    ensure!(b.rank(sequence)? >= 2, "its mask must have two axes");
    if !call.flag("time_major")? {
        sequence = b.move_axis(sequence, 1, 0)?;
    }
    if call.flag("go_backwards")? {
        sequence = reversed(b, sequence, 0)?;
    }
    Ok(sequence)
}

fn cleared_where_masked(b: &mut Builder, output: Value, mut mask: Value) -> Result<Value> {
    while b.rank(mask)? < b.rank(output)? {
        mask = b.expand_dims(mask, -1)?;
    }
    b.select(mask, output, 0.0)
}

pub fn reversed(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    let axes = b.ints(&[axis]);
    b.apply(Code::ReverseV2, &[x, axes])
}

impl Scan<'_> {
    fn in_layout_of_input(
        &self,
        b: &mut Builder,
        mut result: Step,
        has_channels_first: bool,
    ) -> Result<Step> {
        if self.keeps_every_step && !self.call.flag("time_major")? {
            result.output = b.move_axis(result.output, 0, 1)?;
        }
        if has_channels_first {
            let last_axis = b.rank(result.output)? - 1;
            let channel_axis = if self.keeps_every_step { 2 } else { 1 };
            result.output = b.move_axis(result.output, last_axis, channel_axis)?;
            for state in &mut result.states {
                *state = b.move_axis(*state, b.rank(*state)? - 1, 1)?;
            }
        }
        Ok(result)
    }

    /// With no `given` states, it starts from zeros, or from where a stateful layer has stopped.
    fn run_from(&self, b: &mut Builder, given: &[Value]) -> Result<Step> {
        let zeros = self.zero_states(b)?;
        ensure!(
            given.is_empty() || given.len() == zeros.len(),
            "it needs {} initial states",
            zeros.len()
        );
        let variables = if self.call.flag("stateful")? {
            self.variables(b, &zeros)?
        } else {
            Vec::new()
        };

        let mut start = Step {
            output: zeros[zeros.len() - self.last_cell_state_count()?],
            states: zeros,
        };
        for (position, state) in start.states.iter_mut().enumerate() {
            if let Some(&given) = given.get(position) {
                let ty = b.ty(*state).clone();
                *state = b.assume_type(given, &ty)?;
            } else if let Some(variable) = variables.get(position) {
                *state = variable.read(b)?;
            }
        }
        let end = if self.call.flag("unroll")? {
            self.unrolled(b, start)?
        } else {
            self.looped(b, start)?
        };
        for (variable, &state) in variables.iter().zip(&end.states) {
            variable.write(b, state)?;
        }
        self.call.importer.states.borrow_mut().extend(variables);
        Ok(end)
    }

    /// The output has the shape of the first of them.
    fn last_cell_state_count(&self) -> Result<usize> {
        let mut cells = self
            .cell
            .children
            .iter()
            .filter(|child| child.attribute == "cells");
        Ok(state_widths(cells.next_back().unwrap_or(self.cell))?.len())
    }

    fn zero_states(&self, b: &mut Builder) -> Result<Vec<Value>> {
        let batch = b.dim(self.sequence, 1)?;
        let spatial = self.spatial_extents(b)?;
        let mut states = Vec::new();
        for width in state_widths(self.cell)? {
            let extents = [&spatial[..], &[b.int(width)]].concat();
            states.push(zero_stack(b, batch, &extents, self.call.float_dtype())?);
        }
        ensure!(!states.is_empty(), "its cell has no state");
        Ok(states)
    }

    /// Those of a convolutional cell's states.
    fn spatial_extents(&self, b: &mut Builder) -> Result<Vec<Value>> {
        let extents = b.dim_values(self.sequence)?;
        let option = |name, axis: usize| {
            match self.cell.options.get(name).items() {
                [Arg::Int(all)] => *all,
                each => each
                    .get(axis)
                    .and_then(|own| {
                        if let Arg::Int(own) = own {
                            Some(*own)
                        } else {
                            None
                        }
                    })
                    .unwrap_or(1),
            }
            .clamp(1, i32::MAX.into())
        };
        let is_padded = self.cell.options.get("padding").text() == Some("same");

        let mut spatial = Vec::new();
        for (axis, &extent) in extents[2..extents.len() - 1].iter().enumerate() {
            let stride = option("strides", axis);
            let lost = if is_padded {
                0
            } else {
                (option("kernel_size", axis) - 1) * option("dilation_rate", axis)
            };
            let room = b.add(extent, stride - 1 - lost)?;
            spatial.push(b.floor_div(room, stride)?);
        }
        Ok(spatial)
    }

    fn variables(&self, b: &Builder, zeros: &[Value]) -> Result<Vec<Variable>> {
        let mut variables = Vec::new();
        for (position, &state) in zeros.iter().enumerate() {
            for dim in b.dims(state)? {
                b.known(dim, "the batch of a stateful layer")?;
            }
            variables.push(Variable {
                name: format!("{}/state_{position}", self.call.layer.weights.path),
                ty: b.ty(state).clone(),
            });
        }
        Ok(variables)
    }

    fn step(&self, b: &mut Builder, before: &Step, x: Value, mask: Option<Value>) -> Result<Step> {
        let mut after = Step::of(b, self.call, self.cell, x, &before.states)?;
        for (new, &old) in after.states.iter_mut().zip(&before.states) {
            *new = b.cast(*new, b.dtype(old))?;
        }
        after.output = b.cast(after.output, b.dtype(before.output))?;
        let Some(mut mask) = mask else {
            return Ok(after);
        };

        while b.rank(mask)? < b.rank(after.output)? {
            mask = b.expand_dims(mask, -1)?;
        }
        let otherwise = if self.clears_masked {
            b.zero_like(after.output)
        } else {
            before.output
        };
        after.output = b.select(mask, after.output, otherwise)?;
        for (new, &old) in after.states.iter_mut().zip(&before.states) {
            *new = b.select(mask, *new, old)?;
        }
        Ok(after)
    }

    fn unrolled(&self, b: &mut Builder, mut step: Step) -> Result<Step> {
        let count = b.known(
            b.dims(self.sequence)?[0],
            "the length of a sequence that is unrolled",
        )?;
        let mut rows_of = |x| b.emit_several(Code::Unpack, &[x], attrs![NUM = count, AXIS = 0]);
        let rows = rows_of(self.sequence)?;
        let masks = self.mask.map(rows_of).transpose()?;

        let mut outputs = Vec::new();
        for (time, row) in rows.into_iter().enumerate() {
            step = self.step(b, &step, row, masks.as_ref().map(|masks| masks[time]))?;
            outputs.push(step.output);
        }
        if self.keeps_every_step {
            step.output = b.pack(&outputs, 0)?;
        }
        Ok(step)
    }

    /// The loop's variables are the time, the last output, the states, and perhaps all outputs.
    fn looped(&self, b: &mut Builder, start: Step) -> Result<Step> {
        let count = b.dim(self.sequence, 0)?;
        let fixed: Vec<_> = [count, self.sequence]
            .into_iter()
            .chain(self.mask)
            .collect();
        let mut variables = [&[b.int(0), start.output], &start.states[..]].concat();
        let states = 2..variables.len();
        if self.keeps_every_step {
            let extents = b.dim_values(start.output)?;
            variables.push(zero_stack(b, count, &extents, b.dtype(start.output))?);
        }

        let looped = Loop::new(b, &fixed, &variables);
        let cond = looped.part(b, "cond", |mut b, fixed, variables| {
            Ok(vec![b.less(variables[0], fixed[0])?])
        })?;
        let body: Graph = looped.part(b, "body", |mut b, fixed, variables| {
            let time = variables[0];
            let before = Step {
                output: variables[1],
                states: variables[states.clone()].to_vec(),
            };
            let row = b.gather(fixed[1], time, 0)?;
            let mask = fixed
                .get(2)
                .map(|&mask| b.gather(mask, time, 0))
                .transpose()?;
            let after = self.step(&mut b, &before, row, mask)?;

            let mut next = [&[b.add(time, 1)?, after.output], &after.states[..]].concat();
            if let Some(&outputs) = variables.get(states.end) {
                next.push(write_entry(&mut b, outputs, time, after.output)?);
            }
            Ok(next)
        })?;
        let end = looped.emit(b, &mut self.call.importer.module.borrow_mut(), cond, body)?;

        // Unless steps are masked, the last output is a state, and the loop need not carry it twice.
        let last_output = if self.mask.is_some() {
            end[1]
        } else {
            end[states.end - self.last_cell_state_count()?]
        };
        Ok(Step {
            output: end.get(states.end).copied().unwrap_or(last_output),
            states: end[states].to_vec(),
        })
    }
}

//! The ops with which an optimizer takes a step.
//!
//! The first operands of each are variables: the weights, and what the optimizer remembers of them. A sparse form takes the
//! same step for some rows, one after the other, since a row may be named twice.

use crate::compose::loops::{Loop, write_entry};
use crate::ir::Value;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use anyhow::{Result, bail};

/// From the variables and the other operands to the variables' new values.
type Step<const V: usize, const N: usize> =
    fn(&mut Builder, &Node, [Value; V], [Value; N]) -> Result<[Value; V]>;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let rows = [
        structural("ResourceApplyGradientDescent", |s, n| dense(s, n, descent)),
        structural("ResourceApplyMomentum", |s, n| dense(s, n, momentum)),
        structural("ResourceSparseApplyMomentum", |s, n| {
            sparse(s, n, 1, momentum)
        }),
        structural("ResourceApplyKerasMomentum", |s, n| {
            dense(s, n, keras_momentum)
        }),
        structural("ResourceSparseApplyKerasMomentum", |s, n| {
            sparse(s, n, 1, keras_momentum)
        }),
        structural("ResourceApplyAdagrad", |s, n| dense(s, n, first_adagrad)),
        structural("ResourceSparseApplyAdagrad", |s, n| {
            sparse(s, n, 1, first_adagrad)
        }),
        structural("ResourceApplyAdagradV2", |s, n| dense(s, n, adagrad)),
        structural("ResourceSparseApplyAdagradV2", |s, n| {
            sparse(s, n, 2, adagrad)
        }),
        structural("ResourceApplyAdadelta", |s, n| dense(s, n, adadelta)),
        structural("ResourceSparseApplyAdadelta", |s, n| {
            sparse(s, n, 3, adadelta)
        }),
        structural("ResourceApplyRMSProp", |s, n| dense(s, n, rms_prop)),
        structural("ResourceSparseApplyRMSProp", |s, n| {
            sparse(s, n, 4, rms_prop)
        }),
        structural("ResourceApplyCenteredRMSProp", |s, n| {
            dense(s, n, centred_rms_prop)
        }),
        structural("ResourceSparseApplyCenteredRMSProp", |s, n| {
            sparse(s, n, 4, centred_rms_prop)
        }),
        structural("ResourceApplyAdam", |s, n| dense(s, n, adam)),
        structural("ResourceApplyAdamWithAmsgrad", |s, n| dense(s, n, amsgrad)),
        structural("ResourceApplyAdaMax", |s, n| dense(s, n, ada_max)),
    ];
    rows.map(|row| row.ignoring(&["use_locking"])).into()
}

fn dense<const V: usize, const N: usize>(
    s: &mut Scope,
    n: &Node,
    step: Step<V, N>,
) -> Result<Vec<Item>> {
    let handles = n.items_at::<V>(0, V + N)?;
    let operands = s.tensors(n.items_at(V, V + N)?)?;
    let old = s.tensors(handles)?;
    let new = step(&mut s.b, n, old, operands)?;
    assign_all(s, handles, &new)
}

/// The indices follow the gradient, which is the operand `gradient` after the variables.
fn sparse<const V: usize, const N: usize>(
    s: &mut Scope,
    n: &Node,
    gradient: usize,
    step: Step<V, N>,
) -> Result<Vec<Item>> {
    let handles = n.items_at::<V>(0, V + N + 1)?;
    let mut fixed: Vec<_> = n.all_items()[V..]
        .iter()
        .map(|item| s.tensor(item))
        .collect::<Result<_>>()?;
    let indices = s.b.narrow_indices(fixed.remove(gradient + 1))?;
    fixed.extend([indices, s.b.dim(indices, 0)?]);
    let state = [&[s.b.int(0)], &s.tensors(handles)?[..]].concat();

    let looping = Loop::new(&s.b, &fixed, &state);
    let cond = looping.part(&s.b, "cond", |mut b, fixed, state| {
        Ok(vec![b.less(state[0], fixed[N + 1])?])
    })?;
    let body = looping.part(&s.b, "body", |mut b, fixed, state| {
        let [position, ref variables @ ..] = *state else {
            bail!("the loop has no counter")
        };
        let row = b.gather(fixed[N], position, 0)?;
        let mut operands: [Value; N] = fixed[..N].try_into()?;
        operands[gradient] = b.gather(operands[gradient], position, 0)?;
        let old: Vec<_> = variables
            .iter()
            .map(|&variable| b.gather(variable, row, 0))
            .collect::<Result<_>>()?;
        let new = step(&mut b, n, old[..].try_into()?, operands)?;
        let mut next = vec![b.add(position, 1)?];
        for (&variable, new) in variables.iter().zip(new) {
            next.push(write_entry(&mut b, variable, row, new)?);
        }
        Ok(next)
    })?;
    let last = looping.emit(&mut s.b, &mut s.cx.module, cond, body)?;
    assign_all(s, handles, &last[1..])
}

fn assign_all(s: &mut Scope, handles: &[Item], values: &[Value]) -> Result<Vec<Item>> {
    for (handle, &value) in handles.iter().zip(values) {
        s.write_variable(super::variables::variable_index(handle)?, value)?;
    }
    Ok(Vec::new())
}

/// `weights - rate * direction`
fn descend(b: &mut Builder, weights: Value, rate: Value, direction: Value) -> Result<Value> {
    let change = b.mul(direction, rate)?;
    b.sub(weights, change)
}

/// `decay * average + (1 - decay) * sample`
fn blend(b: &mut Builder, average: Value, sample: Value, decay: Value) -> Result<Value> {
    let weight = b.sub(1.0, decay)?;
    let gap = b.sub(sample, average)?;
    let change = b.mul(gap, weight)?;
    b.add(average, change)
}

fn blend_square(b: &mut Builder, average: Value, sample: Value, decay: Value) -> Result<Value> {
    let square = b.square(sample)?;
    blend(b, average, square, decay)
}

/// `x / (sqrt(square) + epsilon)`
fn over_root(b: &mut Builder, x: Value, square: Value, epsilon: Value) -> Result<Value> {
    let root = b.sqrt(square)?;
    let divisor = b.add(root, epsilon)?;
    b.div(x, divisor)
}

/// `sqrt(square + epsilon)`
fn padded_root(b: &mut Builder, square: Value, epsilon: Value) -> Result<Value> {
    let sum = b.add(square, epsilon)?;
    b.sqrt(sum)
}

/// `velocity * momentum + push`
fn accelerate(b: &mut Builder, velocity: Value, momentum: Value, push: Value) -> Result<Value> {
    let kept = b.mul(velocity, momentum)?;
    b.add(kept, push)
}

fn descent(
    b: &mut Builder,
    _: &Node,
    [weights]: [Value; 1],
    [rate, gradient]: [Value; 2],
) -> Result<[Value; 1]> {
    Ok([descend(b, weights, rate, gradient)?])
}

fn momentum(
    b: &mut Builder,
    n: &Node,
    [weights, velocity]: [Value; 2],
    [rate, gradient, momentum]: [Value; 3],
) -> Result<[Value; 2]> {
    let velocity = accelerate(b, velocity, momentum, gradient)?;
    let direction = if n.flag("use_nesterov")? {
        accelerate(b, velocity, momentum, gradient)?
    } else {
        velocity
    };
    Ok([descend(b, weights, rate, direction)?, velocity])
}

/// Its velocity includes the rate.
fn keras_momentum(
    b: &mut Builder,
    n: &Node,
    [weights, velocity]: [Value; 2],
    [rate, gradient, momentum]: [Value; 3],
) -> Result<[Value; 2]> {
    let downhill = b.neg(rate)?;
    let push = b.mul(gradient, downhill)?;
    let velocity = accelerate(b, velocity, momentum, push)?;
    let change = if n.flag("use_nesterov")? {
        accelerate(b, velocity, momentum, push)?
    } else {
        velocity
    };
    Ok([b.add(weights, change)?, velocity])
}

fn first_adagrad(
    b: &mut Builder,
    n: &Node,
    variables: [Value; 2],
    [rate, gradient]: [Value; 2],
) -> Result<[Value; 2]> {
    let epsilon = b.zero_like(rate);
    adagrad(b, n, variables, [rate, epsilon, gradient])
}

fn adagrad(
    b: &mut Builder,
    n: &Node,
    [weights, mut squares]: [Value; 2],
    [rate, epsilon, gradient]: [Value; 3],
) -> Result<[Value; 2]> {
    if n.attr_or("update_slots", true)? {
        let square = b.square(gradient)?;
        squares = b.add(squares, square)?;
    }
    let direction = over_root(b, gradient, squares, epsilon)?;
    Ok([descend(b, weights, rate, direction)?, squares])
}

fn adadelta(
    b: &mut Builder,
    _: &Node,
    [weights, squares, step_squares]: [Value; 3],
    [rate, decay, epsilon, gradient]: [Value; 4],
) -> Result<[Value; 3]> {
    let squares = blend_square(b, squares, gradient, decay)?;
    let usual_step = padded_root(b, step_squares, epsilon)?;
    let usual_gradient = padded_root(b, squares, epsilon)?;
    let ratio = b.div(usual_step, usual_gradient)?;
    let direction = b.mul(ratio, gradient)?;
    Ok([
        descend(b, weights, rate, direction)?,
        squares,
        blend_square(b, step_squares, direction, decay)?,
    ])
}

fn rms_prop(
    b: &mut Builder,
    _: &Node,
    [weights, squares, velocity]: [Value; 3],
    operands: [Value; 5],
) -> Result<[Value; 3]> {
    let [_, decay, .., gradient] = operands;
    let squares = blend_square(b, squares, gradient, decay)?;
    let velocity = normalized_velocity(b, velocity, squares, operands)?;
    Ok([b.sub(weights, velocity)?, squares, velocity])
}

fn centred_rms_prop(
    b: &mut Builder,
    _: &Node,
    [weights, mean, squares, velocity]: [Value; 4],
    operands: [Value; 5],
) -> Result<[Value; 4]> {
    let [_, decay, .., gradient] = operands;
    let mean = blend(b, mean, gradient, decay)?;
    let squares = blend_square(b, squares, gradient, decay)?;
    let squared_mean = b.square(mean)?;
    let variance = b.sub(squares, squared_mean)?;
    let velocity = normalized_velocity(b, velocity, variance, operands)?;
    Ok([b.sub(weights, velocity)?, mean, squares, velocity])
}

fn normalized_velocity(
    b: &mut Builder,
    velocity: Value,
    variance: Value,
    [rate, _, momentum, epsilon, gradient]: [Value; 5],
) -> Result<Value> {
    let deviation = padded_root(b, variance, epsilon)?;
    let scaled = b.mul(gradient, rate)?;
    let push = b.div(scaled, deviation)?;
    accelerate(b, velocity, momentum, push)
}

/// The operands of Adam and of AMSGrad.
struct Adam {
    /// The two decays, to the power of the step's number.
    first_power: Value,
    second_power: Value,
    rate: Value,
    first_decay: Value,
    second_decay: Value,
    epsilon: Value,
    gradient: Value,
}

impl Adam {
    fn of(operands: [Value; 7]) -> Adam {
        let [
            first_power,
            second_power,
            rate,
            first_decay,
            second_decay,
            epsilon,
            gradient,
        ] = operands;
        Adam {
            first_power,
            second_power,
            rate,
            first_decay,
            second_decay,
            epsilon,
            gradient,
        }
    }

    fn next_mean(&self, b: &mut Builder, mean: Value) -> Result<Value> {
        blend(b, mean, self.gradient, self.first_decay)
    }

    fn next_squares(&self, b: &mut Builder, squares: Value) -> Result<Value> {
        blend_square(b, squares, self.gradient, self.second_decay)
    }

    fn next_weights(
        &self,
        b: &mut Builder,
        weights: Value,
        mean: Value,
        squares: Value,
    ) -> Result<Value> {
        let direction = over_root(b, mean, squares, self.epsilon)?;
        let rate = self.unbiased_rate(b)?;
        descend(b, weights, rate, direction)
    }

    /// The rate, with the averages' bias towards their start at zero taken out.
    fn unbiased_rate(&self, b: &mut Builder) -> Result<Value> {
        let first = b.sub(1.0, self.first_power)?;
        let second = b.sub(1.0, self.second_power)?;
        let root = b.sqrt(second)?;
        let scaled = b.mul(self.rate, root)?;
        b.div(scaled, first)
    }
}

fn adam(
    b: &mut Builder,
    n: &Node,
    [weights, mean, squares]: [Value; 3],
    operands: [Value; 7],
) -> Result<[Value; 3]> {
    let adam = Adam::of(operands);
    let mean = adam.next_mean(b, mean)?;
    let squares = adam.next_squares(b, squares)?;
    let ahead = if n.flag("use_nesterov")? {
        adam.next_mean(b, mean)?
    } else {
        mean
    };
    let weights = adam.next_weights(b, weights, ahead, squares)?;
    Ok([weights, mean, squares])
}

fn amsgrad(
    b: &mut Builder,
    _: &Node,
    [weights, mean, squares, highest]: [Value; 4],
    operands: [Value; 7],
) -> Result<[Value; 4]> {
    let adam = Adam::of(operands);
    let mean = adam.next_mean(b, mean)?;
    let squares = adam.next_squares(b, squares)?;
    let highest = b.maximum(highest, squares)?;
    let weights = adam.next_weights(b, weights, mean, highest)?;
    Ok([weights, mean, squares, highest])
}

fn ada_max(
    b: &mut Builder,
    _: &Node,
    [weights, mean, bound]: [Value; 3],
    operands: [Value; 6],
) -> Result<[Value; 3]> {
    let [
        first_power,
        rate,
        first_decay,
        second_decay,
        epsilon,
        gradient,
    ] = operands;
    let mean = blend(b, mean, gradient, first_decay)?;
    let decayed = b.mul(bound, second_decay)?;
    let magnitude = b.abs(gradient)?;
    let bound = b.maximum(decayed, magnitude)?;
    let divisor = b.add(bound, epsilon)?;
    let direction = b.div(mean, divisor)?;
    let bias = b.sub(1.0, first_power)?;
    let rate = b.div(rate, bias)?;
    Ok([descend(b, weights, rate, direction)?, mean, bound])
}

//! The recurrent builtins of older models, which take one step a call: SVDF and LSTM. They run on real numbers.

use crate::error::unsupported;
use crate::ir::{Attrs, attrs};
use crate::ops::{self, activate};
use crate::schema::keys::{CELL_CLIP, FUSED_ACTIVATION_FUNCTION, PROJ_CLIP, RANK};
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Span, Tensor};
use anyhow::{Context, Result, bail, ensure};
use std::ops::Range;

/// The LSTM's operands. Each group has those of the input, forget, cell and output gate; the cell gate has no peephole.
mod lstm {
    /// The order of the gates among the weights and biases.
    pub const INPUT_GATE: usize = 0;
    pub const FORGET_GATE: usize = 1;
    pub const CELL_GATE: usize = 2;
    pub const OUTPUT_GATE: usize = 3;

    pub const INPUT_WEIGHTS: usize = 1;
    pub const RECURRENT_WEIGHTS: usize = 5;
    pub const PEEPHOLES: [Option<usize>; 4] = [Some(9), Some(10), None, Some(11)];
    pub const BIASES: usize = 12;
    pub const PROJECTION: usize = 16;
    pub const OUTPUT_STATE: usize = 18;
    pub const CELL_STATE: usize = 19;
    pub const GAINS: usize = 20;
    pub const NORMALIZATION_EPSILON: f32 = 1e-8;
}

/// The positions of the operands that the op keeps its state in.
pub fn states(code: Code) -> Range<usize> {
    if code == Code::Svdf {
        4..5
    } else {
        lstm::OUTPUT_STATE..lstm::CELL_STATE + 1
    }
}

/// The result, and then the new states.
pub fn step(code: Code, attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    if operands.len() < states(code).end {
        unsupported!("tf2lite has only the form of {code} that keeps its own state");
    }
    ensure!(
        operands
            .iter()
            .flatten()
            .all(|operand| operand.dtype() == DType::F32),
        "its operands must stand for real numbers"
    );
    if code == Code::Svdf {
        svdf(attrs, operands)
    } else {
        Lstm { attrs, operands }.step()
    }
}

fn apply(code: Code, attrs: Attrs, operands: &[&Tensor]) -> Result<Tensor> {
    let operands: Vec<_> = operands
        .iter()
        .map(|&operand| Some(operand.clone()))
        .collect();
    ops::evaluate(code, &attrs, &operands)?
        .pop()
        .context("an op gives nothing")
}

fn combine(code: Code, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    apply(code, attrs![], &[x, y])
}

fn dense(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let operands = [Some(x.clone()), Some(weights.clone()), None];
    ops::evaluate(Code::FullyConnected, &attrs![], &operands)?
        .pop()
        .context("an op gives nothing")
}

fn over_last_axis(code: Code, x: &Tensor, keep_dims: bool) -> Result<Tensor> {
    apply(
        code,
        attrs![KEEP_DIMS = keep_dims],
        &[x, &Tensor::vector(vec![-1i32])],
    )
}

fn plus_optional(x: Tensor, term: Option<&Tensor>) -> Result<Tensor> {
    term.map_or(Ok(x.clone()), |term| combine(Code::Add, &x, term))
}

/// Each filter remembers its last few features, and weighs them by their age. A unit adds up `rank` filters.
fn svdf(attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    let [
        Some(x),
        Some(feature_weights),
        Some(time_weights),
        bias,
        Some(state),
    ] = operands
    else {
        bail!("an operand is absent")
    };
    let features = dense(x, feature_weights)?;
    let (&[batch, filters], &[_, memory @ (1..)]) = (features.shape(), time_weights.shape()) else {
        bail!("its weights must be matrices")
    };
    let rank = attrs.get(RANK) as usize;
    ensure!(
        state.len() == batch * filters * memory && rank > 0 && filters.is_multiple_of(rank),
        "its state and its rank must fit its weights"
    );

    let older = state
        .reshaped(&[batch, filters, memory])
        .narrowed(2, Span::run(1, memory - 1));
    let remembered = apply(
        Code::Concatenation,
        attrs![AXIS = 2],
        &[&older, &features.reshaped(&[batch, filters, 1])],
    )?;
    let weighted = combine(Code::Mul, &remembered, time_weights)?;
    ensure!(
        weighted.len() == remembered.len(),
        "its weights differ in their number of filters"
    );
    let sums = over_last_axis(
        Code::Sum,
        &weighted.reshaped(&[batch, filters / rank, rank * memory]),
        false,
    )?;
    let result = activate(
        &plus_optional(sums, bias.as_ref())?,
        attrs.get(FUSED_ACTIVATION_FUNCTION),
    );
    Ok(vec![result, remembered.reshaped(state.shape())])
}

struct Lstm<'a> {
    attrs: &'a Attrs,
    operands: &'a [Option<Tensor>],
}

impl Lstm<'_> {
    fn optional(&self, position: usize) -> Option<&Tensor> {
        self.operands
            .get(position)?
            .as_ref()
            .filter(|operand| !operand.is_empty())
    }

    fn operand(&self, position: usize) -> Result<&Tensor> {
        self.optional(position)
            .with_context(|| format!("its operand {position} is absent"))
    }

    fn step(&self) -> Result<Vec<Tensor>> {
        let activation = self.attrs.get(FUSED_ACTIVATION_FUNCTION);
        let cell = self.operand(lstm::CELL_STATE)?;
        let sigmoid =
            |gate, cell: &Tensor| apply(Code::Logistic, attrs![], &[&self.gate(gate, cell)?]);
        let kept_share = sigmoid(lstm::FORGET_GATE, cell)?;
        let new_share = match self.optional(lstm::INPUT_WEIGHTS) {
            Some(_) => sigmoid(lstm::INPUT_GATE, cell)?,
            None => combine(Code::Sub, &Tensor::scalar(1f32), &kept_share)?,
        };
        let candidate = squash(&self.gate(lstm::CELL_GATE, cell)?, activation)?;
        let cell = combine(
            Code::Add,
            &combine(Code::Mul, &kept_share, cell)?,
            &combine(Code::Mul, &new_share, &candidate)?,
        )?;
        let cell = clipped(cell, self.attrs.get(CELL_CLIP))?;

        let mut output = combine(
            Code::Mul,
            &sigmoid(lstm::OUTPUT_GATE, &cell)?,
            &squash(&cell, activation)?,
        )?;
        if let Some(projection) = self.optional(lstm::PROJECTION) {
            let projected = plus_optional(
                dense(&output, projection)?,
                self.optional(lstm::PROJECTION + 1),
            )?;
            output = clipped(projected, self.attrs.get(PROJ_CLIP))?;
        }
        Ok(vec![output.clone(), output, cell])
    }

    /// Before its activation.
    fn gate(&self, gate: usize, cell: &Tensor) -> Result<Tensor> {
        let from_input = dense(self.operand(0)?, self.operand(lstm::INPUT_WEIGHTS + gate)?)?;
        let from_state = dense(
            self.operand(lstm::OUTPUT_STATE)?,
            self.operand(lstm::RECURRENT_WEIGHTS + gate)?,
        )?;
        let mut sum = combine(Code::Add, &from_input, &from_state)?;
        if let Some(peephole) = lstm::PEEPHOLES[gate].and_then(|position| self.optional(position)) {
            sum = combine(Code::Add, &sum, &combine(Code::Mul, cell, peephole)?)?;
        }
        if let Some(gain) = self.optional(lstm::GAINS + gate) {
            sum = combine(Code::Mul, &normalized(&sum)?, gain)?;
        }
        plus_optional(sum, self.optional(lstm::BIASES + gate))
    }
}

fn squash(x: &Tensor, activation: Activation) -> Result<Tensor> {
    if activation == Activation::Tanh {
        apply(Code::Tanh, attrs![], &[x])
    } else {
        Ok(activate(x, activation))
    }
}

fn normalized(x: &Tensor) -> Result<Tensor> {
    let centred = combine(Code::Sub, x, &over_last_axis(Code::Mean, x, true)?)?;
    let variance = over_last_axis(Code::Mean, &combine(Code::Mul, &centred, &centred)?, true)?;
    let padded = combine(
        Code::Add,
        &variance,
        &Tensor::scalar(lstm::NORMALIZATION_EPSILON),
    )?;
    combine(
        Code::Mul,
        &centred,
        &apply(Code::Rsqrt, attrs![], &[&padded])?,
    )
}

/// A bound of zero means none.
fn clipped(x: Tensor, bound: f32) -> Result<Tensor> {
    if bound <= 0.0 {
        return Ok(x);
    }
    combine(
        Code::Minimum,
        &combine(Code::Maximum, &x, &Tensor::scalar(-bound))?,
        &Tensor::scalar(bound),
    )
}

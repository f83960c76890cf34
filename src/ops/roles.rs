//! What each operand of a layer or a lookup is for.

use crate::ir::{Op, Value};
use std::ops::Range;

/// The positions of the operands of an op that has weights. A table counts as weights.
#[derive(Clone)]
pub struct Roles {
    /// The tensor that is multiplied by the weights.
    pub input: Option<usize>,
    pub weights: Range<usize>,
    /// For a layer with one tensor of weights, the meaning of its axes.
    pub axes: Option<WeightAxes>,
    pub biases: Range<usize>,
    /// What a lookup picks by.
    pub indices: Option<usize>,
    /// The tensors that a recurrent kernel updates in place.
    pub states: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct WeightAxes {
    /// The axis that runs over the input's channels.
    pub input: usize,
    /// The axis that runs over the result's channels.
    pub channel: usize,
}

/// A convolution or a dense layer: linear in its input, with channels last.
#[derive(Clone, Copy)]
pub struct LayerRoles {
    pub input: usize,
    pub weights: usize,
    pub bias: usize,
    pub axes: WeightAxes,
}

impl Roles {
    pub(super) const NONE: Roles = Roles {
        input: None,
        weights: 0..0,
        axes: None,
        biases: 0..0,
        indices: None,
        states: 0..0,
    };

    /// Input, weights, bias.
    pub(super) const fn layer(axes: WeightAxes) -> Roles {
        Roles {
            input: Some(0),
            weights: 1..2,
            axes: Some(axes),
            biases: 2..3,
            ..Roles::NONE
        }
    }

    /// The result's shape, weights, input, bias.
    pub(super) const fn transposed_layer(axes: WeightAxes) -> Roles {
        Roles {
            input: Some(2),
            biases: 3..4,
            ..Roles::layer(axes)
        }
    }

    /// Two factors, of which the second may be weights.
    pub(super) const fn product() -> Roles {
        Roles {
            input: Some(0),
            weights: 1..2,
            ..Roles::NONE
        }
    }

    pub(super) const fn lookup(table: usize, indices: usize) -> Roles {
        Roles {
            weights: table..table + 1,
            indices: Some(indices),
            ..Roles::NONE
        }
    }

    /// The roles of an op that has none, or no row, are empty.
    pub fn of(op: &Op) -> &'static Roles {
        static NONE: Roles = Roles::NONE;
        super::known_row(op.code).map_or(&NONE, |row| &row.roles)
    }

    pub fn as_layer(&self) -> Option<LayerRoles> {
        Some(LayerRoles {
            input: self.input?,
            weights: self.weights.start,
            bias: self.biases.start,
            axes: self.axes?,
        })
    }

    /// The first operand of `op` that holds weights.
    pub fn weights_of(&self, op: &Op) -> Option<Value> {
        op.inputs.get(self.weights.clone())?.first().copied()
    }
}

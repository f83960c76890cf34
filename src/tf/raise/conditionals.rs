//! Raises a TF1 conditional to an If node.
//!
//! Values enter the branches through Switches on one predicate, and each Merge takes a result from either side. A Merge
//! gives two results: that value, and the position of the input that it came from.

use super::extract::{Edge, Piece};
use super::{Raised, Raiser, Replaced, scope_of};
use crate::tf::proto::attr_value::Value;
use crate::tf::proto::{AttrEntry, DataType, Tensor};
use crate::tf::{Function, Node, Port};
use anyhow::Result;
use std::collections::BTreeSet;

// The results of a Switch.
const FALSE_SIDE: usize = 0;
const TRUE_SIDE: usize = 1;

/// A Switch passes this input on; its other one is the predicate.
const SWITCHED: usize = 0;

/// `merges` are the indices of the Merge nodes that end the conditional.
pub(super) fn raise(raiser: &Raiser, predicate: Port, merges: &[usize]) -> Result<Raised> {
    let nodes = &raiser.function.nodes;
    let classify = |port: Port| {
        if raiser.regions.is_outside(port) {
            Edge::Argument(port)
        } else if raiser.regions.opens_branch(port.node) {
            Edge::Argument(nodes[port.node].inputs[SWITCHED])
        } else {
            Edge::Inside
        }
    };
    let if_false = Branch::collect(raiser, merges, FALSE_SIDE, &classify);
    let if_true = Branch::collect(raiser, merges, TRUE_SIDE, &classify);

    let captured: BTreeSet<_> = &if_false.piece.captures | &if_true.piece.captures;
    let parameters = Vec::from_iter(captured);
    let mut controls = [
        &if_false.piece.outer_controls[..],
        &if_true.piece.outer_controls,
    ]
    .concat();
    controls.extend(merges.iter().flat_map(|&merge| &nodes[merge].controls));
    // A node inside a branch has moved into its function, where it runs before the If ends.
    controls.retain(|&node| raiser.regions.is_outside(Port::first(node)));

    let else_branch = raiser.define("else_branch", if_false.into_function(&parameters))?;
    let then_branch = raiser.define("then_branch", if_true.into_function(&parameters))?;
    let node = Node {
        name: scope_of(&nodes[merges[0]].name).into(),
        op: "If".into(),
        inputs: [vec![predicate], parameters].concat(),
        controls,
        attrs: vec![else_branch, then_branch],
        defect: None,
    };

    // The If gives every Merge's value, and then every Merge's position.
    let mut replaced = Vec::new();
    for (value, &merge) in merges.iter().enumerate() {
        let position = merges.len() + value;
        replaced.push(Replaced {
            node: merge,
            results: vec![value, position],
        });
    }
    Ok(Raised { node, replaced })
}

struct Branch<'a> {
    piece: Piece<'a>,
    /// For each Merge, which of its inputs this side gives.
    positions: Vec<usize>,
}

impl<'a> Branch<'a> {
    fn collect(
        raiser: &Raiser<'a>,
        merges: &[usize],
        side: usize,
        classify: &'a dyn Fn(Port) -> Edge,
    ) -> Self {
        let mut positions = Vec::new();
        let mut results = Vec::new();
        for &merge in merges {
            let inputs = &raiser.function.nodes[merge].inputs;
            // `regions` has taken only Merges with one input from each side.
            let position = if raiser.regions.side(inputs[1]) == side {
                1
            } else {
                0
            };
            positions.push(position);
            results.push(inputs[position]);
        }
        Branch {
            piece: Piece::collect(raiser.function, &results, classify),
            positions,
        }
    }

    /// It returns the values, then the positions.
    fn into_function(self, parameters: &[Port]) -> Function {
        let mut function = self.piece.into_function(parameters);
        for position in self.positions {
            function.results.push(Port::first(function.nodes.len()));
            function.nodes.push(integer_constant(position as i32));
        }
        function
    }
}

fn integer_constant(value: i32) -> Node {
    let tensor = Tensor {
        dtype: DataType::DtInt32.into(),
        int_val: vec![value],
        ..Tensor::default()
    };
    Node {
        name: "value_index".into(),
        op: "Const".into(),
        attrs: vec![AttrEntry::new("value", Value::Tensor(tensor.into()))],
        ..Node::default()
    }
}

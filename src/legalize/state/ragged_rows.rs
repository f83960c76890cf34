//! The rows of a ragged tensor as `tf.map_fn` passes them: each wrapped in a variant.
//!
//! A wrapped row is just the row. A vector of them is a [`List`], whose elements may differ in length.

use super::lists::{as_list, one_list};
use super::{List, one_tensor};
use crate::error::unsupported;
use crate::legalize::lower::sparse::ragged::splits_from_lengths;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::tensor::DType;
use crate::tf;
use anyhow::{Result, ensure};

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("RaggedTensorToVariant", wrap).ignoring(&["RAGGED_RANK"]),
        structural("RaggedTensorFromVariant", unwrap).ignoring(&["input_ragged_rank"]),
    ]
}

/// No list holds strings, so such a node has no lowering, whatever its inputs turn out to be.
pub fn wraps_strings(node: &tf::Node) -> bool {
    matches!(
        &*node.op,
        "RaggedTensorToVariant" | "RaggedTensorFromVariant"
    ) && node.attr("Tvalues").ok() == Some(DType::String)
}

fn wrap(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    match (n.flag("batched_input")?, n.all_items()) {
        (false, [row]) => one_tensor(s.tensor(row)?),
        (true, [splits, values]) => {
            let splits = s.tensor(splits)?;
            let values = s.tensor(values)?;
            one_list(List::from_splits(&mut s.b, values, splits)?.as_vector(true))
        }
        _ => unsupported!("only rows that are dense themselves can be mapped over"),
    }
}

fn unwrap(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let dtype: DType = n.attr("Tvalues")?;
    match (n.attr::<i64>("output_ragged_rank")?, n.all_items()) {
        (0, &[Item::Tensor(row)]) if s.b.dtype(row) == dtype => one_tensor(row),
        (1, [Item::List(rows)]) if rows.is_vector() => {
            let all = rows.concat(&mut s.b)?;
            ensure!(s.b.dtype(all.joined) == dtype, "its rows are not {dtype}");
            let splits = splits_from_lengths(&mut s.b, all.lengths)?;
            let splits = s.b.cast(splits, n.attr_or("Tsplits", DType::I64)?)?;
            Ok(vec![Item::Tensor(splits), Item::Tensor(all.joined)])
        }
        _ => unsupported!("only rows that are dense themselves can be mapped over"),
    }
}

impl Scope<'_, '_> {
    /// An ordinary op would take a wrapped row for its contents, so only the count of rows is given.
    pub(in crate::legalize) fn apply_to_variants(
        &mut self,
        node: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let rows = as_list(items.first())
            .ok()
            .filter(|rows| rows.is_vector() && &*node.op == "Shape");
        let Some(rows) = rows else {
            unsupported!("a list or a wrapped row cannot be used as a tensor\nstack it first")
        };
        let count = rows.len(&mut self.b)?;
        let shape = self.b.pack(&[count], 0)?;
        one_tensor(
            self.b
                .cast(shape, node.attr("out_type").unwrap_or(DType::I32))?,
        )
    }
}

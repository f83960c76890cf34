//! Gives inputs the shapes that the user states, and tells what then remains of the shapes that the model has recorded.

use super::names::Names;
use super::{Feed, Shape, Signature};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, suggestion};
use crate::ir::Type;
use anyhow::Result;
use std::collections::BTreeSet;

/// How much of a node's `_output_shapes` holds. They were recorded for the shapes that the model gives its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShapeTrust {
    Nothing,
    Ranks,
    Sizes,
}

impl ShapeTrust {
    /// For an input that the model declares as `old`, and that is given the sizes `new`.
    fn after_change(old: Option<&Shape>, new: &[i64]) -> ShapeTrust {
        match old {
            // An inner tensor declares no shape.
            None => ShapeTrust::Ranks,
            Some(Shape(None)) => ShapeTrust::Sizes,
            Some(Shape(Some(old))) if old.len() != new.len() => ShapeTrust::Nothing,
            Some(Shape(Some(old))) => {
                let only_fills_in = old.iter().zip(new).all(|(old, new)| *old < 0 || old == new);
                if only_fills_in {
                    ShapeTrust::Sizes
                } else {
                    ShapeTrust::Ranks
                }
            }
        }
    }

    /// What still holds of a recorded type.
    pub fn applied_to(self, recorded: Type) -> Type {
        match self {
            ShapeTrust::Nothing => Type::unranked(recorded.dtype),
            ShapeTrust::Ranks => Type::of_rank(recorded.dtype, recorded.rank()),
            ShapeTrust::Sizes => recorded,
        }
    }
}

/// `name` is an input's or its tensor's. An empty one means the only input.
pub fn override_shape(
    signatures: &mut [Signature],
    names: &Names,
    name: &str,
    sizes: &[i64],
    warnings: &mut Vec<Diagnostic>,
) -> Result<()> {
    let feeds: Vec<_> = signatures
        .iter_mut()
        .flat_map(|signature| &mut signature.inputs)
        .collect();
    let known: BTreeSet<_> = feeds.iter().map(|feed| feed.name.clone()).collect();
    let name = match known.first() {
        Some(only) if name.is_empty() && known.len() == 1 => only,
        _ => name,
    };
    let is_meant = |feed: &Feed| {
        if known.contains(name) {
            feed.name == name
        } else {
            Some(feed.port) == names.find(name)
        }
    };
    if !feeds.iter().any(|feed| is_meant(feed)) {
        return Err(no_such_input(name, &known));
    }

    for feed in feeds.into_iter().filter(|feed| is_meant(feed)) {
        warnings.extend(changed_channels(feed, sizes));
        feed.shape_trust =
            ShapeTrust::after_change(feed.shape.as_ref(), sizes).min(feed.shape_trust);
        feed.shape = Some(Shape(Some(sizes.to_vec())));
    }
    Ok(())
}

fn no_such_input(name: &str, known: &BTreeSet<String>) -> anyhow::Error {
    if name.is_empty() {
        return error!(
            InvalidOptions,
            "--shape: write NAME=SIZES to say which of {} is meant",
            listed(known)
        );
    }
    let hint = suggestion(name, known.iter().map(String::as_str));
    error!(
        InvalidOptions,
        "--shape: '{name}' is not among the inputs {}{hint}",
        listed(known)
    )
}

/// Other batches and image sizes are common. Other channels are a slip, which may pass for a grouped convolution.
fn changed_channels(feed: &Feed, sizes: &[i64]) -> Option<Diagnostic> {
    let Some(Shape(Some(declared))) = &feed.shape else {
        return None;
    };
    let (&[_, .., old], &[.., new]) = (&declared[..], sizes) else {
        return None;
    };
    if old < 0 || old == new {
        return None;
    }
    let name = &feed.name;
    Some(
        diagnostic!(
            SizesChanged,
            "--shape changes the last size of '{name}', which the model fixes at {old}"
        )
        .about(name),
    )
}

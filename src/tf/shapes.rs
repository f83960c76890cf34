//! Gives inputs the shapes that the user states.

use super::names::Names;
use super::{Feed, Shape, Signature};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, suggestion};
use anyhow::Result;
use std::collections::BTreeSet;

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

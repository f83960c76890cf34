//! Layers that move, pad, cut or repeat elements.

use crate::compose::resize;
use crate::compose::slicing::crop_axes;
use crate::keras::arg::FromArg;
use crate::keras::functions::shape::repeat;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        layer("Reshape", reshape),
        layer("Flatten", flatten),
        layer("Permute", permute),
        layer("RepeatVector", |b, call| {
            let x = call.input(b)?;
            let row = b.expand_dims(x, 1)?;
            let multiples = b.ints(&[1, call.int("n")?, 1]);
            b.apply(Code::Tile, &[row, multiples])
        }),
        layer("ZeroPadding1D ZeroPadding2D ZeroPadding3D", |b, call| {
            let x = call.input(b)?;
            b.pad(x, &margins(b, call, "padding", x)?)
        }),
        layer("Cropping1D Cropping2D Cropping3D", |b, call| {
            let x = call.input(b)?;
            crop_axes(b, x, &margins(b, call, "cropping", x)?)
        }),
        layer("UpSampling1D UpSampling3D", repeat_pixels),
        layer("UpSampling2D", enlarge),
    ]
}

fn reshape(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let sizes = call
        .ints("target_shape")?
        .context("it has no 'target_shape'")?;
    reshape_samples(b, x, sizes)
}

/// Keeps the batch. One of the sizes may be -1.
fn reshape_samples(b: &mut Builder, x: Value, mut sizes: Vec<i64>) -> Result<Value> {
    let dims = b.dims(x)?;
    ensure!(!dims.is_empty(), "its input has no batch");
    let Some(count) = crate::ir::Dim::product(&dims[1..])
        .value()
        .filter(|&count| count > 0)
    else {
        let mut extents = vec![b.dim(x, 0)?];
        extents.extend(sizes.iter().map(|&size| b.int(size)));
        return b.reshape_by(x, &extents);
    };

    // With all else known, the batch is what is left, and no op has to read it.
    let stated = sizes
        .iter()
        .filter(|&&size| size != -1)
        .fold(1, |product: i64, &size| product.saturating_mul(size));
    if let Some(open) = sizes.iter_mut().find(|size| **size == -1) {
        *open = count.checked_div(stated).unwrap_or(0);
    }
    let fits = sizes
        .iter()
        .fold(1, |product: i64, &size| product.saturating_mul(size.max(0)))
        == count;
    ensure!(fits, "{} does not fit its shape", b.ty(x));
    sizes.insert(0, -1);
    b.reshape_to(x, &sizes)
}

fn flatten(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(b)?;
    let rank = b.rank(x)?;
    if call.has_channels_first()? && rank > 2 {
        x = b.move_axis(x, 1, rank - 1)?;
    }
    reshape_samples(b, x, vec![-1])
}

fn permute(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let order = [vec![0], call.ints("dims")?.unwrap_or_default()].concat();
    let order = b.ints(&order);
    b.apply(Code::Transpose, &[x, order])
}

/// Before and after every axis of `x`. The option has a pair, or one number for both ends, for each spatial axis.
fn margins(b: &Builder, call: &Call, option: &str, x: Value) -> Result<Vec<[i64; 2]>> {
    let rank = call.spatial_rank(b, x)?;
    let given = call.arg(option);
    let is_one_pair = rank == 1 && given.leaves().len() == 2;
    let per_axis = if is_one_pair {
        std::slice::from_ref(given)
    } else {
        given.items()
    };
    ensure!(
        per_axis.len() == rank || per_axis.len() == 1,
        "its '{option}' must have {rank} entries"
    );

    let mut margins = vec![[0, 0]; rank + 2];
    let first = if call.has_channels_first()? { 2 } else { 1 };
    for (margin, ends) in margins[first..]
        .iter_mut()
        .take(rank)
        .zip(per_axis.iter().cycle())
    {
        *margin = match ends
            .leaves()
            .into_iter()
            .map(i32::from_arg)
            .collect::<Result<Vec<_>>>()?[..]
        {
            [both] => [both.into(); 2],
            [before, after] => [before.into(), after.into()],
            _ => bail!("its '{option}' must have pairs"),
        };
    }
    Ok(margins)
}

fn repeat_pixels(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(b)?;
    let factors = call
        .steps("size", call.spatial_rank(b, x)?)?
        .context("it has no 'size'")?;
    let first = if call.has_channels_first()? { 2 } else { 1 };
    for (axis, factor) in (first..).zip(factors) {
        x = repeat(b, x, axis, factor)?;
    }
    Ok(x)
}

fn enlarge(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let factors = call
        .steps("size", call.spatial_rank(b, x)?)?
        .context("it has no 'size'")?;
    let method = call.text_or("interpolation", "nearest")?;
    call.with_channels_last(b, x, |b, x| {
        let old_size = b.shape_part(x, 1, Some(3))?;
        let factors = b.ints(&factors);
        let size = b.mul(old_size, factors)?;
        resize::by_method(b, x, size, &method, false)
    })
}

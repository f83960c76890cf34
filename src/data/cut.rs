//! Decides from its shape alone how an array divides into samples for an input.

use crate::ir::{Type, dims_of};
use crate::tensor::DType;
use anyhow::{Result, bail, ensure};

/// An array is `count` samples of `shape`, one after the other. A remainder is left out.
pub struct Cut {
    pub count: usize,
    pub shape: Vec<usize>,
}

impl Cut {
    pub fn whole(shape: &[usize]) -> Cut {
        Cut {
            count: 1,
            shape: shape.into(),
        }
    }

    /// The first way to read an array of `shape` that gives samples of type `ty`.
    pub fn into_samples(shape: &[usize], ty: &Type) -> Result<Cut> {
        ensure!(!shape.contains(&0), "there are no samples");

        let mut readings = Vec::new();
        let mut with_remainder = None;
        if let [rows, row @ ..] = shape {
            let batch = batch_size(ty);
            let batches = Cut {
                count: rows / batch,
                shape: [&[batch], row].concat(),
            };
            if rows % batch == 0 {
                readings.push(batches);
            } else if *rows > batch {
                with_remainder = Some(batches);
            }
            // An extra first axis counts the samples.
            readings.push(Cut {
                count: *rows,
                shape: row.into(),
            });
        }
        readings.push(Cut::whole(shape));
        // One sample that lacks its batch axis.
        readings.push(Cut::whole(&[&[1], shape].concat()));
        readings.extend(with_remainder);

        match readings.into_iter().find(|cut| fits(&cut.shape, ty)) {
            Some(cut) => Ok(cut),
            None => bail!("the data has the shape {shape:?}, but the model takes {ty}"),
        }
    }
}

/// An open batch takes one row at a time.
fn batch_size(ty: &Type) -> usize {
    let first = ty.dims.iter().flatten().next();
    first
        .and_then(|dim| dim.value())
        .map_or(1, |size| size.max(1) as usize)
}

pub fn fits(shape: &[usize], ty: &Type) -> bool {
    ty.merge(&Type::new(ty.dtype, dims_of(shape))).is_some()
}

pub fn check_castable(dtype: DType, ty: &Type) -> Result<()> {
    let are_numbers = dtype.size() > 0 && ty.dtype.size() > 0;
    let is_castable = dtype == ty.dtype || (are_numbers && !dtype.is_complex());
    ensure!(is_castable, "the data is {dtype}, but the model takes {ty}");
    Ok(())
}

//! Ops that slice, gather or sort.

use crate::compose::indexing::{one_hot, places_along, sorting_order, take_along_axis};
use crate::compose::slicing::{MASK_BITS, strided_slice};
use crate::keras::prelude::*;
use crate::schema::Key;
use crate::schema::keys::{BEGIN_MASK, ELLIPSIS_MASK, END_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};

pub fn rows() -> Vec<Row> {
    vec![
        op("GetItem", "__operators__.getitem", get_item)
            .taking("x key")
            .synonyms("key=slice_spec"),
        op("Slice", "slice", |b, call| {
            let operands = [
                call.input(b)?,
                call.int_tensor(b, "begin")?,
                call.int_tensor(b, "size")?,
            ];
            b.apply(Code::Slice, &operands)
        })
        .taking("x begin")
        .synonyms("begin=start_indices size=shape"),
        op("Take", "", take).taking("x indices"),
        op("TakeAlongAxis", "", take_along).taking("x indices"),
        op("", "gather compat.v1.gather", gather).ignoring("validate_indices"),
        op("", "gather_nd compat.v1.gather_nd", |b, call| {
            if call.int_or("batch_dims", 0)? != 0 {
                unsupported!("tf2lite does not implement its option 'batch_dims'");
            }
            let operands = [call.input(b)?, call.tensor(b, "indices")?];
            b.apply(Code::GatherNd, &operands)
        }),
        op("OneHot", "one_hot", encode).synonyms("depth=num_classes"),
        op("TopK", "math.top_k", |b, call| {
            let operands = [call.input(b)?, call.int_tensor(b, "k")?];
            ensure!(
                call.get_or("index_type", DType::I32)? == DType::I32,
                "its indices must be int32"
            );
            b.emit_several(Code::TopkV2, &operands, attrs![])
        })
        .ignoring("sorted is_stable"),
        op("Sort", "sort", |b, call| sort(b, call, false)),
        op("Argsort", "argsort", |b, call| sort(b, call, true)).ignoring("stable"),
        op("Tril", "", |b, call| triangle(b, call, Code::LessEqual)),
        op("Triu", "", |b, call| triangle(b, call, Code::GreaterEqual)),
    ]
}

/// Python's `x[...]`.
fn get_item(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let key = call.arg("key");
    let entries = if key.is_none() {
        &[Arg::None]
    } else {
        key.items()
    };
    ensure!(
        entries.len() <= MASK_BITS,
        "it has over {MASK_BITS} indices"
    );

    let mut masks = attrs![];
    let mut bounds = [Vec::new(), Vec::new(), Vec::new()];
    for (position, entry) in entries.iter().enumerate() {
        let mut set =
            |key: Key<i64>| masks = masks.clone().with(key, masks.get(key) | 1 << position);
        let mut own = [0, 0, 1].map(|number| b.int(number));
        match entry {
            Arg::None => set(NEW_AXIS_MASK),
            Arg::Ellipsis => set(ELLIPSIS_MASK),
            Arg::Slice(parts) => {
                for (bound, part) in own
                    .iter_mut()
                    .zip(&**parts)
                    .filter(|(_, part)| !part.is_none())
                {
                    *bound = index_value(b, part)?;
                }
                for (key, _) in [BEGIN_MASK, END_MASK]
                    .into_iter()
                    .zip(&**parts)
                    .filter(|(_, part)| part.is_none())
                {
                    set(key);
                }
            }
            index => {
                own[0] = index_value(b, index)?;
                own[1] = b.add(own[0], 1)?;
                set(SHRINK_AXIS_MASK);
            }
        }
        bounds
            .iter_mut()
            .zip(own)
            .for_each(|(all, bound)| all.push(bound));
    }
    let operands = [
        x,
        b.vector(&bounds[0])?,
        b.vector(&bounds[1])?,
        b.vector(&bounds[2])?,
    ];
    strided_slice(b, &masks, operands)
}

fn index_value(b: &mut Builder, index: &Arg) -> Result<Value> {
    if let Arg::Int(number) = index {
        return Ok(b.int((*number).clamp(-i64::from(i32::MAX), i64::from(i32::MAX) - 1)));
    }
    let value = index.to_value(b, DType::I32)?;
    if b.rank(value)? > 0 || !index.dtype(b)?.is_integer() {
        unsupported!(
            "tf2lite indexes only by single integers and slices\nuse keras.ops.take or tf.gather"
        );
    }
    Ok(value)
}

/// Keras counts a negative index from the end. With no axis, it takes the flattened tensor.
fn wrapped_indices(b: &mut Builder, call: &Call) -> Result<(Value, Value, usize)> {
    let mut x = call.input(b)?;
    if call.arg("axis").is_none() {
        x = b.flatten(x)?;
    }
    let axis = axis_index(call.int_or("axis", 0)?, b.rank(x)?)?;
    let indices = call.int_tensor(b, "indices")?;
    let extent = b.dim(x, axis as i64)?;
    let is_negative = b.less(indices, 0)?;
    let from_end = b.add(indices, extent)?;
    Ok((x, b.select(is_negative, from_end, indices)?, axis))
}

fn take(b: &mut Builder, call: &Call) -> Result<Value> {
    let (x, indices, axis) = wrapped_indices(b, call)?;
    b.gather(x, indices, axis as i64)
}

/// The other axes of the two broadcast.
fn take_along(b: &mut Builder, call: &Call) -> Result<Value> {
    let (x, indices, axis) = wrapped_indices(b, call)?;
    let mut x_extents = b.dim_values(x)?;
    let mut index_extents = b.dim_values(indices)?;
    for (other, (own, of_indices)) in x_extents.iter_mut().zip(&mut index_extents).enumerate() {
        if other != axis && b.fact(*own).int() == Some(1) {
            *own = *of_indices;
        } else if other != axis {
            *of_indices = *own;
        }
    }
    let x_shape = b.vector(&x_extents)?;
    let index_shape = b.vector(&index_extents)?;
    let x = b.broadcast_to(x, x_shape)?;
    let indices = b.broadcast_to(indices, index_shape)?;
    take_along_axis(b, x, indices, axis)
}

fn gather(b: &mut Builder, call: &Call) -> Result<Value> {
    let operands = [call.input(b)?, call.tensor(b, "indices")?];
    let batch_dims = call.get_or("batch_dims", 0i32)?;
    b.emit(
        Code::Gather,
        &operands,
        attrs![
            AXIS = call.int_or("axis", batch_dims)?,
            BATCH_DIMS = batch_dims.into()
        ],
    )
}

fn encode(b: &mut Builder, call: &Call) -> Result<Value> {
    call.refuse("sparse")?;
    let given = call.input(b)?;
    let indices = if b.dtype(given) == DType::I64 {
        given
    } else {
        b.cast(given, DType::I32)?
    };
    let implied = if call.arg("on_value").is_none() {
        DType::F32
    } else {
        call.arg("on_value").dtype(b)?
    };
    let dtype = call.get_or("dtype", implied)?;
    let on = b.scalar(dtype, call.get_or("on_value", 1.0)?);
    let off = b.scalar(dtype, call.get_or("off_value", 0.0)?);
    let depth = call.int_tensor(b, "depth")?;
    one_hot(b, [indices, depth, on, off], call.int_or("axis", -1)?)
}

fn sort(b: &mut Builder, call: &Call, gives_order: bool) -> Result<Value> {
    let mut x = call.input(b)?;
    if call.arg("axis").is_none() && !call.is_tensorflow() {
        x = b.flatten(x)?;
    }
    let axis = axis_index(call.int_or("axis", -1)?, b.rank(x)?)?;
    let order = sorting_order(
        b,
        x,
        axis,
        call.text_or("direction", "ASCENDING")? == "DESCENDING",
    )?;
    if gives_order {
        Ok(order)
    } else {
        take_along_axis(b, x, order, axis)
    }
}

/// Keeps the elements whose column less their row compares so with the option `k`.
fn triangle(b: &mut Builder, call: &Call, comparison: Code) -> Result<Value> {
    let x = call.input(b)?;
    let rank = b.rank(x)?;
    ensure!(rank >= 2, "it needs a matrix");
    let rows = places_along(b, x, rank - 2)?;
    let columns = places_along(b, x, rank - 1)?;
    let diagonals = b.sub(columns, rows)?;
    let edge = b.int(call.int_or("k", 0)?);
    let is_kept = b.apply(comparison, &[diagonals, edge])?;
    b.select(is_kept, x, 0.0)
}

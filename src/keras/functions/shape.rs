//! Ops that reshape, join, split, pad or repeat.

use super::promotion::promoted;
use super::tensorflow_op;
use crate::compose::indexing::roll_axis;
use crate::keras::arg::FromArg;
use crate::keras::prelude::*;
use crate::schema::MirrorPadMode;

type Unary = fn(&mut Builder, &Call, Value) -> Result<Value>;

pub fn rows() -> Vec<Row> {
    let unary = |names, functions, lower: Unary| {
        op(names, functions, move |b, call| {
            let x = call.input(b)?;
            lower(b, call, x)
        })
    };
    vec![
        unary("Reshape", "reshape", reshape).synonyms("shape=newshape"),
        unary("Ravel", "", |b, _, x| b.flatten(x)),
        unary(
            "ExpandDims",
            "expand_dims compat.v1.expand_dims",
            expand_dims,
        ),
        unary("Squeeze", "squeeze compat.v1.squeeze", squeeze),
        unary("Transpose", "transpose compat.v1.transpose", transpose).synonyms("x=a axes=perm"),
        unary("Swapaxes", "", swap_axes),
        unary("Moveaxis", "", move_axes),
        unary("BroadcastTo", "broadcast_to", |b, call, x| {
            let shape = sizes_like(b, call, x)?;
            b.broadcast_to(x, shape)
        }),
        unary("Tile", "tile", tile).synonyms("repeats=multiples"),
        unary("Repeat", "repeat", repeat_elements),
        unary("Flip", "reverse", |b, call, x| {
            let axes = b.ints(&call.axes(b, "axis", x)?);
            b.apply(Code::ReverseV2, &[x, axes])
        }),
        unary("Roll", "roll", roll),
        unary("Pad", "pad compat.v1.pad", pad)
            .taking("x constant_values")
            .synonyms("pad_width=paddings"),
        unary(
            "ZerosLike",
            "zeros_like compat.v1.zeros_like",
            |b, call, x| filled_like(b, call, x, 0.0),
        )
        .ignoring("optimize"),
        unary("OnesLike", "ones_like compat.v1.ones_like", |b, call, x| {
            filled_like(b, call, x, 1.0)
        })
        .ignoring("optimize"),
        unary("FullLike", "", |b, call, x| {
            filled_like(b, call, x, call.get("fill_value")?)
        })
        .taking("x fill_value"),
        unary("", "shape compat.v1.shape", |b, call, x| {
            b.emit(
                Code::Shape,
                &[x],
                attrs![OUT_TYPE = call.get_or("out_type", DType::I32)?],
            )
        }),
        op("", "zeros", |b, call| filled(b, call, Some(0.0))),
        op("", "ones", |b, call| filled(b, call, Some(1.0))),
        op("", "fill", |b, call| filled(b, call, None)),
        op("", "range", range),
        op("Concatenate", "concat", |b, call| {
            let parts = promoted(b, call.arg("x").items())?;
            b.concat(&parts, call.int_or("axis", 0)?)
        }),
        op("Append", "", |b, call| {
            let parts = super::promotion::pair(b, call, ["x", "y"])?;
            b.concat(&parts, call.int("axis")?)
        })
        .taking("x y"),
        op("Stack", "stack", |b, call| {
            let parts = promoted(b, call.arg("x").items())?;
            b.pack(&parts, call.int_or("axis", 0)?)
        }),
        op("Split", "split", split)
            .synonyms("sections=indices_or_sections sections=num_or_size_splits")
            .ignoring("num"),
        op("Unstack", "unstack", unstack),
        layer("TensorFlowOpLayer", tensorflow_op::lower),
    ]
}

/// The option `shape`, in which `None` stands for the size that `x` has there.
fn sizes_like(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let Arg::List(sizes) = call.arg("shape") else {
        let shape = call.int_tensor(b, "shape")?;
        return b.flatten(shape);
    };
    let mut extents = Vec::new();
    for (axis, size) in sizes.iter().enumerate() {
        extents.push(if size.is_none() {
            b.dim(x, axis as i64 - sizes.len() as i64)?
        } else {
            size.to_value(b, DType::I32)?
        });
    }
    b.vector(&extents)
}

fn reshape(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    ensure!(
        !call.arg("shape").items().contains(&Arg::None),
        "its shape has a None, where Keras needs -1"
    );
    let shape = sizes_like(b, call, x)?;
    b.reshape(x, shape)
}

fn expand_dims(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let given = call.ints("axis")?.context("it has no 'axis'")?;
    let rank = b.rank(x)? + given.len();
    let mut axes: Vec<_> = given
        .into_iter()
        .map(|axis| axis_index(axis, rank))
        .collect::<Result<_>>()?;
    axes.sort_unstable();
    axes.into_iter()
        .try_fold(x, |x, axis| b.expand_dims(x, axis as i64))
}

fn squeeze(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = call.ints("axis")?.unwrap_or_default();
    b.emit(Code::Squeeze, &[x], attrs![SQUEEZE_DIMS = axes])
}

fn transpose(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    call.refuse("conjugate")?;
    let rank = b.rank(x)?;
    let order = call
        .ints("axes")?
        .unwrap_or_else(|| (0..rank as i64).rev().collect());
    ensure!(order.len() == rank, "it needs an order for all {rank} axes");
    b.transpose(
        x,
        &order
            .into_iter()
            .map(|axis| axis_index(axis, rank))
            .collect::<Result<Vec<_>>>()?,
    )
}

fn swap_axes(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let rank = b.rank(x)?;
    let mut order: Vec<_> = (0..rank).collect();
    order.swap(
        axis_index(call.int("axis1")?, rank)?,
        axis_index(call.int("axis2")?, rank)?,
    );
    b.transpose(x, &order)
}

fn move_axes(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let rank = b.rank(x)?;
    let axes = |name| {
        call.ints(name)?
            .unwrap_or_default()
            .into_iter()
            .map(|axis| axis_index(axis, rank))
            .collect::<Result<Vec<_>>>()
    };
    let sources = axes("source")?;
    let destinations = axes("destination")?;

    let mut others = (0..rank).filter(|axis| !sources.contains(axis));
    let source_of = |place| match destinations.iter().position(|&own| own == place) {
        Some(position) => sources.get(position).copied(),
        None => others.next(),
    };
    let order: Option<Vec<_>> = (0..rank).map(source_of).collect();
    b.transpose(
        x,
        &order.context("its sources and destinations do not pair up")?,
    )
}

/// The shorter of the shape and the repeats gets ones in front.
fn tile(b: &mut Builder, call: &Call, mut x: Value) -> Result<Value> {
    let repeats = call.int_tensor(b, "repeats")?;
    let repeats = b.flatten(repeats)?;
    let count = b.known(b.dims(repeats)?[0], "the number of its repeats")? as usize;
    while b.rank(x)? < count {
        x = b.expand_dims(x, 0)?;
    }
    let ones = b.ints(&vec![1; b.rank(x)? - count]);
    let repeats = b.concat(&[ones, repeats], 0)?;
    b.apply(Code::Tile, &[x, repeats])
}

/// Each element `count` times in a row.
pub fn repeat(b: &mut Builder, x: Value, axis: usize, count: i64) -> Result<Value> {
    if count == 1 {
        return Ok(x);
    }
    let mut extents = b.dim_values(x)?;
    let mut multiples = vec![1; extents.len() + 1];
    multiples[axis + 1] = count;
    let multiples = b.ints(&multiples);
    let column = b.expand_dims(x, axis as i64 + 1)?;
    let copies = b.apply(Code::Tile, &[column, multiples])?;
    extents[axis] = b.mul(extents[axis], count)?;
    b.reshape_by(copies, &extents)
}

fn repeat_elements(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let x = if call.arg("axis").is_none() {
        b.flatten(x)?
    } else {
        x
    };
    let axis = axis_index(call.int_or("axis", 0)?, b.rank(x)?)?;
    let counts = call.ints("repeats")?.context("it has no 'repeats'")?;
    if let [count] = counts[..] {
        return repeat(b, x, axis, count);
    }
    ensure!(
        counts.iter().all(|&count| count >= 0) && b.dims(x)?[axis].is(counts.len() as i64),
        "it needs a count for each element"
    );

    // Where each element's copies end in the result.
    let mut ends = Vec::new();
    let mut total = 0i64;
    for count in counts {
        total = total.saturating_add(count);
        ends.push(total);
    }
    let source_of = |place| ends.partition_point(|&end| end <= place) as i64;
    let places = b.listed_indices(&[total], source_of)?;
    b.gather(x, places, axis as i64)
}

fn roll(b: &mut Builder, call: &Call, given: Value) -> Result<Value> {
    let mut x = if call.arg("axis").is_none() {
        b.flatten(given)?
    } else {
        given
    };
    let axes = call.ints("axis")?.unwrap_or(vec![0]);
    let shifts = call
        .per_axis("shift", axes.len())?
        .context("it has no 'shift'")?;
    for (axis, shift) in axes.into_iter().zip(shifts) {
        let shift = b.int(shift);
        x = roll_axis(b, x, axis_index(axis, b.rank(x)?)?, shift)?;
    }
    let shape = b.shape(given)?;
    b.reshape(x, shape)
}

fn pad(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let given = call.int_tensor(b, "pad_width")?;
    let shape = b.ints(&[b.rank(x)? as i64, 2]);
    let amounts = b.broadcast_to(given, shape)?;
    let filler = call
        .tensor_as(b, "constant_values", b.dtype(x))?
        .unwrap_or_else(|| b.zero_like(x));
    let mode = match call.text_or("mode", "constant")?.to_lowercase().as_str() {
        "constant" => return b.apply(Code::Padv2, &[x, amounts, filler]),
        "reflect" => MirrorPadMode::Reflect,
        "symmetric" => MirrorPadMode::Symmetric,
        other => unsupported!("TFLite cannot pad in the mode '{other}'"),
    };
    b.emit(Code::MirrorPad, &[x, amounts], attrs![MODE = mode])
}

fn filled_like(b: &mut Builder, call: &Call, x: Value, value: f64) -> Result<Value> {
    let shape = b.shape(x)?;
    let value = b.scalar(call.get_or("dtype", b.dtype(x))?, value);
    b.apply(Code::Fill, &[shape, value])
}

/// The first argument is the shape.
fn filled(b: &mut Builder, call: &Call, value: Option<f64>) -> Result<Value> {
    let shape = call.int_tensor(b, "x")?;
    let shape = b.flatten(shape)?;
    let value = match value {
        Some(value) => b.scalar(call.get_or("dtype", DType::F32)?, value),
        None => call.tensor(b, "value")?,
    };
    b.apply(Code::Fill, &[shape, value])
}

fn range(b: &mut Builder, call: &Call) -> Result<Value> {
    let [first, limit, step] = ["x", "limit", "delta"].map(|name| call.arg(name).clone());
    let step = if step.is_none() { Arg::Int(1) } else { step };
    let mut bounds = promoted(
        b,
        &if limit.is_none() {
            [Arg::Int(0), first, step]
        } else {
            [first, limit, step]
        },
    )?;
    if let Some(dtype) = call.optional("dtype")? {
        bounds = bounds
            .into_iter()
            .map(|bound| b.cast(bound, dtype))
            .collect::<Result<_>>()?;
    }
    b.apply(Code::Range, &bounds)
}

/// A list has the pieces' sizes in TensorFlow, and the places of the cuts in Keras.
fn split(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(b)?;
    let axis = b.int(call.int_or("axis", 0)?);
    if let Ok(count) = i32::from_arg(call.arg("sections")) {
        return b.emit_several(Code::Split, &[axis, x], attrs![NUM_SPLITS = count.into()]);
    }
    let mut sizes = call.ints("sections")?.context("it has no sections")?;
    if !call.is_tensorflow() {
        let extent = b.dim(x, call.int_or("axis", 0)?)?;
        let place = |&cut: &i64| {
            if cut < 0 {
                Ok(b.known_int(extent, "the size of the axis that it splits")? + cut)
            } else {
                Ok(cut)
            }
        };
        let cuts: Vec<_> = [0].iter().chain(&sizes).map(place).collect::<Result<_>>()?;
        sizes = cuts.windows(2).map(|ends| ends[1] - ends[0]).collect();
        ensure!(
            sizes.iter().all(|&size| size >= 0),
            "its cuts must be in order"
        );
        sizes.push(-1);
    }
    let options = attrs![NUM_SPLITS = sizes.len() as i64];
    let sizes = b.ints(&sizes);
    b.emit_several(Code::SplitV, &[x, sizes, axis], options)
}

fn unstack(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(b)?;
    let axis = axis_index(call.int_or("axis", 0)?, b.rank(x)?)?;
    let count = match call.optional::<i32>("num")? {
        Some(count) => count.into(),
        None => b.known(b.dims(x)?[axis], "the size of the axis that it unstacks")?,
    };
    b.emit_several(Code::Unpack, &[x], attrs![NUM = count, AXIS = axis as i64])
}

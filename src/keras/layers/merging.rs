//! Layers that make one tensor of several.
//!
//! In Keras 2 a step of the result counts where it does in every input that has a mask. In Keras 3 it counts where it does in
//! any input, and a product or an extreme then leaves the masked inputs out.

use super::normalization::unit_length;
use crate::compose::einsum::einsum;
use crate::keras::arg::FromArg;
use crate::keras::functions::promotion::common_dtype;
use crate::keras::prelude::*;

pub fn rows() -> Vec<Row> {
    let elementwise = |names, code| layer(names, move |b, call| combine(b, call, code));
    vec![
        elementwise("Add", Code::Add),
        elementwise("Subtract", Code::Sub),
        elementwise("Multiply", Code::Mul),
        elementwise("Maximum", Code::Maximum),
        elementwise("Minimum", Code::Minimum),
        layer("Average", average),
        layer("Concatenate", concatenate),
        layer("Dot", dot),
        layer("CustomScaleLayer", scaled_residual),
    ]
}

/// In one dtype. A list of masks in the arguments comes before their own.
pub fn listed_inputs(b: &mut Builder, call: &Call) -> Result<Vec<Masked>> {
    let items = call.arg("x").items();
    ensure!(!items.is_empty(), "it has no inputs");
    let mut dtype = common_dtype(b, items)?;
    if dtype.is_float() {
        dtype = call.float_dtype();
    }
    let given_masks = call.arg("mask").items();
    let mut inputs = Vec::new();
    for (position, item) in items.iter().enumerate() {
        let own_mask = Masked::from_arg(item).ok().and_then(|tensor| tensor.mask);
        let given = given_masks
            .get(position)
            .and_then(|mask| Masked::from_arg(mask).ok());
        let mask = given
            .map(|mask| b.cast(mask.value, DType::Bool))
            .transpose()?;
        inputs.push(Masked {
            value: item.to_value(b, dtype)?,
            mask: mask.or(own_mask),
        });
    }
    Ok(inputs)
}

fn combine(b: &mut Builder, call: &Call, code: Code) -> Result<Masked> {
    let mut inputs = listed_inputs(b, call)?;
    let rank = inputs
        .iter()
        .filter_map(|input| b.ty(input.value).rank())
        .max()
        .unwrap_or(0);
    for input in &mut inputs {
        // The axes that an input lacks go after its batch.
        while (1..rank).contains(&b.rank(input.value)?) {
            input.value = b.expand_dims(input.value, 1)?;
        }
    }

    let skips_masked = call.version() >= Version::Keras3
        && matches!(code, Code::Mul | Code::Maximum | Code::Minimum);
    let mut result = inputs[0];
    for &next in &inputs[1..] {
        let value = if skips_masked {
            skipping_masked(b, code, result, next)?
        } else {
            b.apply(code, &[result.value, next.value])?
        };
        result = Masked {
            value,
            mask: joint_mask(b, call.version(), result.mask, next.mask)?,
        };
    }
    if skips_masked
        && code == Code::Mul
        && let Some(mask) = result.mask
    {
        let mask = b.expand_dims(mask, -1)?;
        result.value = b.select(mask, result.value, 0.0)?;
    }
    Ok(result)
}

fn skipping_masked(b: &mut Builder, code: Code, first: Masked, second: Masked) -> Result<Value> {
    let one = b.scalar_like(first.value, 1.0);
    let mut or_else = |own: Masked, other: Value| {
        let Some(mask) = own.mask else {
            return Ok(own.value);
        };
        let mask = b.expand_dims(mask, -1)?;
        b.select(mask, own.value, if code == Code::Mul { one } else { other })
    };
    let y = or_else(second, first.value)?;
    let x = or_else(first, y)?;
    b.apply(code, &[x, y])
}

fn joint_mask(
    b: &mut Builder,
    version: Version,
    first: Option<Value>,
    second: Option<Value>,
) -> Result<Option<Value>> {
    Ok(match (version, first, second) {
        (Version::Keras3 | Version::Keras3_16, Some(first), Some(second)) => {
            Some(b.or(first, second)?)
        }
        (Version::Keras3 | Version::Keras3_16, ..) => None,
        (_, Some(first), Some(second)) => Some(b.and(first, second)?),
        _ => first.or(second),
    })
}

fn average(b: &mut Builder, call: &Call) -> Result<Masked> {
    let sum = combine(b, call, Code::Add)?;
    let total = b.cast(sum.value, call.float_dtype())?;
    Ok(Masked {
        value: b.div(total, call.arg("x").items().len() as f64)?,
        ..sum
    })
}

fn concatenate(b: &mut Builder, call: &Call) -> Result<Masked> {
    let inputs = listed_inputs(b, call)?;
    let values: Vec<_> = inputs.iter().map(|input| input.value).collect();
    let rank = b.rank(values[0])?;
    let axis = axis_index(call.int_or("axis", -1)?, rank)?;
    let value = b.concat(&values, axis as i64)?;
    if inputs.iter().all(|input| input.mask.is_none()) {
        return Ok(Masked { value, mask: None });
    }

    let reduction = if call.version() >= Version::Keras3 {
        Code::ReduceAny
    } else {
        Code::ReduceAll
    };
    let mut masks = Vec::new();
    for input in inputs {
        masks.push(match input.mask {
            Some(mask) if b.rank(mask)? < rank => mask,
            Some(mask) => b.reduce(reduction, mask, &[-1], false)?,
            None => {
                let shape = b.shape_part(input.value, 0, Some(-1))?;
                let yes = b.scalar(DType::Bool, 1.0);
                b.apply(Code::Fill, &[shape, yes])?
            }
        });
    }
    if axis < rank - 1 {
        return Ok(Masked {
            value,
            mask: Some(b.concat(&masks, axis as i64)?),
        });
    }
    let mut mask = Some(masks[0]);
    for &next in &masks[1..] {
        mask = joint_mask(b, call.version(), mask, Some(next))?;
    }
    Ok(Masked { value, mask })
}

/// Sums over one axis of each input, for each item of the batch.
fn dot(b: &mut Builder, call: &Call) -> Result<Value> {
    let inputs = listed_inputs(b, call)?;
    ensure!(inputs.len() == 2, "it takes two inputs");
    let axes = call.per_axis("axes", 2)?.context("it has no 'axes'")?;

    let mut letters = 'c'..='z';
    let mut operands = Vec::new();
    let mut terms = Vec::new();
    for (input, axis) in inputs.iter().zip(axes) {
        let rank = b.rank(input.value)?;
        let axis = axis_index(axis, rank)?;
        ensure!(axis > 0, "it cannot sum over the batch");
        let label = |own| match own {
            0 => Some('a'),
            _ if own == axis => Some('b'),
            _ => letters.next(),
        };
        terms.push(
            (0..rank)
                .map(label)
                .collect::<Option<String>>()
                .context("its inputs have too many axes")?,
        );

        let least_square = if call.version() >= Version::Keras3 {
            1e-14
        } else {
            1e-12
        };
        operands.push(if call.flag("normalize")? {
            unit_length(b, input.value, &[axis as i64], least_square)?
        } else {
            input.value
        });
    }
    let kept = terms.concat().replace(['a', 'b'], "");
    let y = einsum(b, &format!("{}->a{kept}", terms.join(",")), &operands)?;
    if kept.is_empty() {
        b.expand_dims(y, 1)
    } else {
        Ok(y)
    }
}

/// The residual sum of Inception-ResNet.
fn scaled_residual(b: &mut Builder, call: &Call) -> Result<Value> {
    let [shortcut, branch] = listed_inputs(b, call)?[..] else {
        bail!("it takes two inputs")
    };
    let scaled = b.mul(branch.value, call.get::<f64>("scale")?)?;
    b.add(shortcut.value, scaled)
}

//! Works out at conversion time whatever can be known of an op's results.

use super::row::{Class, Elements, Purity, Row};
use super::{Site, Work, elementwise};
use crate::budget;
use crate::error::{ErrorKind, kind_of};
use crate::ir::{Attrs, Fact, MAX_TRACKED_ELEMENTS, Type};
use crate::schema::Code;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::{Tensor, checked_len};
use anyhow::Result;

/// Results up to this size always fold. Larger ones must not be much larger than what they are made from.
const FREE_BYTES: usize = 64 << 10;
const MAX_GROWTH: usize = 2;

/// What is known of each result, or `None` for an op whose types are declared.
pub fn inferred_facts(row: &Row, site: &Site) -> Result<Option<Vec<Fact>>> {
    let Some(types) = row.infer(site)? else {
        return Ok(None);
    };
    check_lengths(&types)?;
    result_facts(row, site, &types).map(Some)
}

/// Refuses a type with too many elements even where its open sizes are 1.
pub fn check_lengths(types: &[Type]) -> Result<()> {
    for dims in types.iter().flat_map(|ty| &ty.dims) {
        let least_shape: Vec<_> = dims
            .iter()
            .map(|dim| dim.value().unwrap_or(1) as usize)
            .collect();
        checked_len(&least_shape)?;
    }
    Ok(())
}

/// A fact per result. The op need not run if all of them are constant.
fn result_facts(row: &Row, site: &Site, types: &[Type]) -> Result<Vec<Fact>> {
    // The integers of a quantized tensor are not its values.
    if site.types().any(Type::is_quantized) {
        return Ok(types.iter().cloned().map(Fact::from).collect());
    }
    let site = Site {
        attrs: site.attrs,
        inputs: site.inputs.clone(),
        outputs: types.iter().collect(),
    };
    if row.purity == Purity::Pure
        && let Some(tensors) = constant_results(row, &site)?
    {
        return Ok(tensors.into_iter().map(Fact::from).collect());
    }

    let mut partials = partial_results(row, &site).into_iter().flatten();
    Ok(types
        .iter()
        .map(|ty| fact_from(ty, partials.next()))
        .collect())
}

/// What is known of each element of small integer results.
fn partial_results(row: &Row, site: &Site) -> Option<Vec<Elements>> {
    let is_tracked = |ty: &&Type| {
        ty.dtype.is_integer()
            && ty
                .count()
                .is_some_and(|count| count <= MAX_TRACKED_ELEMENTS)
    };
    if !site.outputs.iter().all(is_tracked) {
        return None;
    }
    match row.partial {
        Some(partial) => Some(vec![partial(site)?]),
        None => moved_elements(row, site),
    }
}

pub(super) fn fact_from(ty: &Type, partial: Option<Elements>) -> Fact {
    let known: Option<Vec<i64>> = partial
        .as_ref()
        .and_then(|elements| elements.iter().map(|e| (*e)?.value()).collect());
    match (known, ty.shape()) {
        (Some(values), Some(shape)) => Tensor::from_vec(&shape, values).cast(ty.dtype).into(),
        _ => Fact {
            partial,
            ..ty.clone().into()
        },
    }
}

/// A tensor without elements is known, whatever computes it.
fn empty_tensor(ty: &Type) -> Option<Tensor> {
    if ty.count() != Some(0) || ty.dtype.size() == 0 {
        return None;
    }
    Some(Tensor::zeros(ty.dtype, &ty.shape()?))
}

fn constant_results(row: &Row, site: &Site) -> Result<Option<Vec<Tensor>>> {
    if let Some(empty) = site.outputs.iter().map(|ty| empty_tensor(ty)).collect() {
        return Ok(Some(empty));
    }
    let is_known = |fact: &Fact| fact.constant.is_some() || empty_tensor(&fact.ty).is_some();
    if !site.inputs.iter().flatten().all(|fact| is_known(fact)) {
        return Ok(None);
    }
    let known = |fact: &Fact| empty_tensor(&fact.ty).map_or_else(|| fact.clone(), Fact::from);
    let facts: Vec<_> = site.inputs.iter().map(|fact| fact.map(known)).collect();
    let site = Site {
        inputs: facts.iter().map(Option::as_ref).collect(),
        outputs: site.outputs.clone(),
        ..*site
    };
    if !is_affordable(row, &site) {
        return Ok(None);
    }
    let cost = Cost::of(row, &site);
    budget::admit_constants(cost.bytes, cost.steps)?;
    budget::admit_scratch(cost.scratch_bytes)?;
    match compute(row, &site) {
        Err(error) if kind_of(&error) == ErrorKind::Unsupported => Ok(None),
        results => results.map(Some),
    }
}

/// Runs one op. `None` is an absent operand.
pub fn evaluate(code: Code, attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    with_site(code, attrs, operands, |row, site| {
        let cost = Cost::of(row, site);
        budget::admit_run_steps(cost.steps)?;
        budget::admit_run_bytes(0, cost.bytes)?;
        budget::admit_scratch(cost.scratch_bytes)?;

        let empty: Option<Vec<_>> = site.outputs.iter().map(|ty| empty_tensor(ty)).collect();
        match empty {
            Some(empty) if !empty.is_empty() => Ok(empty),
            _ => compute(row, site),
        }
    })
}

/// The shape that [`evaluate`] would give the first result. It fails on the same invalid operands, and takes nothing of the
/// budget.
pub fn result_shape(code: Code, attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<Vec<usize>> {
    with_site(code, attrs, operands, |_, site| site.output_shape())
}

/// Calls `f` with the op's row and a site whose result types are inferred.
fn with_site<T>(
    code: Code,
    attrs: &Attrs,
    operands: &[Option<Tensor>],
    f: impl FnOnce(&Row, &Site) -> Result<T>,
) -> Result<T> {
    let row = super::row(code)?;
    let facts: Vec<_> = operands
        .iter()
        .map(|operand| operand.clone().map(Fact::from))
        .collect();
    let mut site = Site {
        attrs,
        inputs: facts.iter().map(Option::as_ref).collect(),
        outputs: Vec::new(),
    };
    let types = row.infer(&site)?.unwrap_or_default();
    for shape in types.iter().filter_map(Type::shape) {
        checked_len(&shape)?;
    }

    site.outputs = types.iter().collect();
    f(row, &site)
}

fn compute(row: &Row, site: &Site) -> Result<Vec<Tensor>> {
    let Some(eval) = &row.eval else {
        crate::error::unsupported!("tf2lite cannot evaluate {}", row.code)
    };
    let mut results = eval.compute(site)?;
    if row.fuses_activation && !row.eval_activates {
        results[0] = elementwise::activate(&results[0], site.attr(FUSED_ACTIVATION_FUNCTION));
    }
    Ok(results)
}

/// What evaluating one op takes.
#[derive(Default)]
struct Cost {
    /// Of its results, and of the operands that it has to compute first.
    bytes: u64,
    scratch_bytes: u64,
    steps: u64,
}

impl Cost {
    fn of(row: &Row, site: &Site) -> Cost {
        let is_view = row.class == Class::View && site.dtype(row.data.start).size() > 0;
        if is_view || stays_splat(row, site) {
            return Cost::default();
        }
        let operands = site.inputs.iter().map(|fact| (*fact)?.constant.as_ref());
        let written: usize = site.outputs.iter().filter_map(|ty| ty.count()).sum();
        let work = Work::of(row.code, site.attrs, operands.clone());
        let scratch = |ty: &&Type| work.scratch(written as u64, ty.dtype);

        let recipes = operands
            .flatten()
            .filter(|tensor| tensor.stored().is_none());
        let operand_bytes: usize = recipes.map(Tensor::byte_len).sum();
        let result_bytes: usize = site.outputs.iter().map(|ty| expanded_bytes(ty)).sum();
        Cost {
            bytes: (operand_bytes + result_bytes) as u64,
            scratch_bytes: site.outputs.iter().map(scratch).max().unwrap_or(0),
            steps: work.steps(written as u64),
        }
    }
}

fn is_splat(site: &Site, operand: usize) -> bool {
    site.tensor(operand).splat_element().is_some()
}

/// Whether one element says all about the result.
fn stays_splat(row: &Row, site: &Site) -> bool {
    match row.class {
        Class::Elementwise => {
            (0..site.arity()).all(|index| !site.has(index) || is_splat(site, index))
        }
        Class::View => {
            let data = row.data_operands(site);
            data.iter().all(|&index| is_splat(site, index)) && site.dtype(row.data.start).size() > 0
        }
        _ => false,
    }
}

/// Whether folding would leave the file about as small as it is.
fn is_affordable(row: &Row, site: &Site) -> bool {
    if stays_splat(row, site) {
        return true;
    }
    let operands = (0..site.arity()).filter(|&index| site.has(index));
    let (splats, stored): (Vec<_>, Vec<_>) = operands.partition(|&index| is_splat(site, index));

    let stored_bytes: usize = stored
        .iter()
        .map(|&index| expanded_bytes(site.ty(index)))
        .sum();
    let most_bytes = FREE_BYTES.max(MAX_GROWTH * stored_bytes);
    let mut expanded = site
        .outputs
        .iter()
        .copied()
        .chain(splats.iter().map(|&index| site.ty(index)));
    expanded.all(|ty| expanded_bytes(ty) <= most_bytes)
}

fn expanded_bytes(ty: &Type) -> usize {
    /// A string takes room too, although its dtype has no size.
    const STRING_BYTES: usize = 16;
    let element_bytes = if ty.dtype.size() == 0 {
        STRING_BYTES
    } else {
        ty.dtype.size()
    };
    ty.count().unwrap_or(0).saturating_mul(element_bytes)
}

/// Runs an op that only moves elements on their numbers, to see where each one lands.
fn moved_elements(row: &Row, site: &Site) -> Option<Vec<Elements>> {
    let eval = row
        .eval
        .as_ref()
        .filter(|_| matches!(row.class, Class::View | Class::Move))?;
    let mut pool = Elements::new();
    let mut facts = Vec::new();
    for (index, fact) in site.inputs.iter().enumerate() {
        let fact = (*fact)?;
        facts.push(if row.data.contains(&index) {
            let first = pool.len() as i64;
            pool.extend(fact.elements()?);
            Fact::from(Tensor::from_vec(
                &fact.ty.shape()?,
                (first..pool.len() as i64).collect(),
            ))
        } else {
            Fact::from(fact.constant.clone()?)
        });
    }
    let numbered = eval.compute(&Site {
        inputs: facts.iter().map(Some).collect(),
        outputs: site.outputs.clone(),
        ..*site
    });
    let look_up = |numbers: &Tensor| {
        numbers
            .values::<i64>()
            .iter()
            .map(|&number| pool[number as usize])
            .collect()
    };
    Some(numbered.ok()?.iter().map(look_up).collect())
}

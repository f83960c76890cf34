//! Sorting.
//!
//! TOPK_V2 sorts by one key, and keeps equal ones in order. So the comparator is taken apart into keys: a value that it
//! computes alike from either side, and then compares. Several keys are sorted by in turn, from the least significant.

use super::body::formula;
use super::math::{is_total_order, total_order_key};
use crate::compose::indexing::{sorting_order, take_along_axis};
use crate::stablehlo::prelude::*;
use crate::stablehlo::program::{Id, Op, Program, Region};

pub fn rows() -> Vec<Row> {
    vec![
        structural("sort", sort),
        structural("chlo.top_k", |_, b, call| {
            top_k(b, call, call.attrs.int("k")?)
        }),
        structural("mhlo.topk", |_, b, call| {
            top_k(b, call, call.attrs.dict("mhlo.attributes").int("k")?)
        }),
        structural("stablehlo.dynamic_top_k", |_, b, call| {
            let [x, k] = call.inputs(b)?;
            let k = b.narrow_indices(k)?;
            b.emit_several(Code::TopkV2, &[x, k], attrs![])
                .map(Array::all)
        }),
    ]
}

fn top_k(b: &mut Builder, call: &Call, k: i64) -> Result<Vec<Array>> {
    let operands = [call.input(b)?, b.int(k)];
    b.emit_several(Code::TopkV2, &operands, attrs![])
        .map(Array::all)
}

fn sort<'p>(
    importer: &mut Importer<'p, '_>,
    b: &mut Builder,
    call: &Call<'p>,
) -> Result<Vec<Array>> {
    let [comparator] = call.regions()?;
    let mut tensors = call.all_inputs(b)?;
    let axis = axis_index(call.attrs.int_or("dimension", -1)?, call.sizes()?.len())?;
    let Some(keys) = (Comparator {
        program: call.program,
        region: comparator,
    })
    .keys() else {
        unsupported!("tf2lite sorts only by keys that are compared with < or >");
    };
    for key in keys.into_iter().rev() {
        let both_sides: Vec<_> = tensors.iter().flat_map(|&x| [x, x]).collect();
        let mut values = importer.run_on_elements(b, comparator, &both_sides, &[key.id])?[0];
        if key.is_total {
            values = total_order_key(b, values)?;
        }
        let order = sorting_order(b, values, axis, key.is_descending)?;
        for x in &mut tensors {
            *x = take_along_axis(b, *x, order, axis)?;
        }
    }
    Ok(Array::all(tensors))
}

struct Key {
    /// As the comparator computes it from its left side.
    id: Id,
    is_descending: bool,
    is_total: bool,
}

/// Its arguments are the left and the right element of each operand in turn.
struct Comparator<'p> {
    program: &'p Program,
    region: &'p Region,
}

impl Comparator<'_> {
    /// Matches `k(l) < k(r)`, and `k(l) < k(r) or (k(l) == k(r) and ...)`.
    fn keys(&self) -> Option<Vec<Key>> {
        let mut keys = Vec::new();
        let mut rest = *self.region.results.first()?;
        loop {
            let Some([decides, tie]) = self.operands_of(rest, "or") else {
                keys.push(self.key(rest)?.0);
                return Some(keys);
            };
            let (key, compared) = self.key(decides)?;
            let [is_equal, next] = self.operands_of(tie, "and")?;
            let (equality, same) = self.comparison(is_equal)?;
            (same == compared && equality.attrs.text("comparison_direction").ok()? == "EQ")
                .then_some(())?;
            keys.push(key);
            rest = next;
        }
    }

    fn operands_of(&self, id: Id, name: &str) -> Option<[Id; 2]> {
        self.program
            .producer(id)
            .filter(|op| &*op.name == name)?
            .operands[..]
            .try_into()
            .ok()
    }

    /// The op, and the formula that both of its sides have.
    fn comparison(&self, id: Id) -> Option<(&Op, String)> {
        let [left, right] = self.operands_of(id, "compare")?;
        let of_side = |id, side| {
            formula(self.program, self.region, id, &|position| {
                (position % 2 == side).then(|| format!("a{}", position / 2))
            })
        };
        let compared = of_side(left, 0)?;
        (of_side(right, 1)? == compared).then_some((self.program.producer(id)?, compared))
    }

    fn key(&self, id: Id) -> Option<(Key, String)> {
        let (op, compared) = self.comparison(id)?;
        let is_descending = match op.attrs.text("comparison_direction").ok()? {
            "LT" => false,
            "GT" => true,
            _ => return None,
        };
        Some((
            Key {
                id: op.operands[0],
                is_descending,
                is_total: is_total_order(&op.attrs),
            },
            compared,
        ))
    }
}

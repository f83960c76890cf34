//! Greedy decoding for connectionist temporal classification (CTC).
//!
//! The path is the likeliest class of each time step. Its labels are what stays once the blanks and,
//! on request, the repeats are dropped. Their number differs within a batch, so they are returned as
//! a sparse tensor of shape `[batch, most labels]`.

use super::coordinate;
use crate::legalize::lower::prelude::*;

// The axes of the logits, once the batch is first.
const BATCH: i64 = 0;
const TIME: i64 = 1;
const CLASSES: i64 = 2;

/// Gives the indices, values and shape of the labels, and then the cost of each path.
pub fn decode_greedily(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [logits, lengths] = n.inputs()?;
    let blank_index: i64 = n.attr_or("blank_index", -1)?;
    let logits = b.transpose(logits, &[1, 0, 2])?;
    let lengths = b.expand_dims(lengths, TIME)?;
    let [batch_size, step_count, class_count] = b.dim_values(logits)?[..] else {
        bail!("the logits need three axes");
    };

    let times = b.iota(step_count)?;
    let class_axis = b.int(CLASSES);
    let path = b.emit(
        Code::ArgMax,
        &[logits, class_axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;
    let blank = if blank_index < 0 {
        b.add(class_count, blank_index)?
    } else {
        b.int(blank_index)
    };

    let is_in_sequence = b.less(times, lengths)?;
    let is_not_blank = b.not_equal(path, blank)?;
    let mut is_label = b.and(is_in_sequence, is_not_blank)?;
    if n.flag("merge_repeated")? {
        let is_new = differs_from_previous(b, path, blank)?;
        is_label = b.and(is_label, is_new)?;
    }

    let labels = Labels::pick(b, path, is_label, batch_size)?;
    let score = path_score(b, logits, is_in_sequence)?;
    Ok(vec![
        b.pack(&[labels.rows, labels.columns], 1)?,
        b.cast(labels.values, DType::I64)?,
        b.cast(labels.shape, DType::I64)?,
        b.neg(score)?,
    ])
}

/// A blank is taken to come before the first step.
fn differs_from_previous(b: &mut Builder, path: Value, blank: Value) -> Result<Value> {
    let one_step_before = b.indices(&[2, 2], &[0, 0, 1, 0]);
    let delayed = b.apply(Code::Padv2, &[path, one_step_before, blank])?;
    let begin = b.ints(&[0, 0]);
    let size = b.shape(path)?;
    let previous = b.apply(Code::Slice, &[delayed, begin, size])?;
    b.not_equal(path, previous)
}

/// The entries of a sparse matrix.
struct Labels {
    rows: Value,
    columns: Value,
    values: Value,
    shape: Value,
}

impl Labels {
    /// A label's column is the number of labels before it in its row.
    fn pick(b: &mut Builder, path: Value, is_label: Value, batch_size: Value) -> Result<Labels> {
        let found = b.apply(Code::Where, &[is_label])?;
        let ones = b.cast(is_label, DType::I32)?;
        let time_axis = b.int(TIME);
        let labels_before = b.emit(Code::Cumsum, &[ones, time_axis], attrs![EXCLUSIVE = true])?;

        let columns = b.apply(Code::GatherNd, &[labels_before, found])?;
        let values = b.apply(Code::GatherNd, &[path, found])?;
        let rows = coordinate(b, found, BATCH as usize)?;
        let columns = b.cast(columns, DType::I64)?;

        let label_counts = b.reduce(Code::Sum, ones, &[TIME], false)?;
        let most_labels = b.reduce(Code::ReduceMax, label_counts, &[BATCH], false)?;
        let shape = b.vector(&[batch_size, most_labels])?;
        Ok(Labels {
            rows,
            columns,
            values,
            shape,
        })
    }
}

/// The sum of the highest logits of each sequence, as a column.
fn path_score(b: &mut Builder, logits: Value, is_in_sequence: Value) -> Result<Value> {
    let highest = b.reduce(Code::ReduceMax, logits, &[CLASSES], false)?;
    let counted = b.select(is_in_sequence, highest, 0)?;
    b.reduce(Code::Sum, counted, &[TIME], true)
}

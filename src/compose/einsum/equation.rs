//! The equation of an Einsum, as a label per axis.

use crate::compose::prelude::*;

const ELLIPSIS: &str = "...";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Label {
    Named(char),
    /// An axis under the ellipsis, counted from its end. Only these broadcast.
    Unnamed(usize),
}

pub struct Equation {
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    pub fn parse(b: &Builder, text: &str, operands: &[Value]) -> Result<Equation> {
        let compact: String = text.split_whitespace().collect();
        let implied = implied_output(&compact);
        let (input_terms, output_term) = compact.split_once("->").unwrap_or((&compact, &implied));
        let input_terms: Vec<_> = input_terms.split(',').collect();
        ensure!(
            input_terms.len() == operands.len(),
            "'{text}' does not have {} operands",
            operands.len()
        );

        let mut inputs = Vec::new();
        for (term, &operand) in input_terms.into_iter().zip(operands) {
            inputs.push(operand_labels(b, term, operand)?);
        }

        let ellipsis_ranks = inputs.iter().map(|labels| count_unnamed(labels));
        let ellipsis_rank = ellipsis_ranks.max().unwrap_or(0);
        ensure!(
            ellipsis_rank == 0 || output_term.contains(ELLIPSIS),
            "the output of '{text}' needs an ellipsis"
        );

        let output = labels_of(output_term, ellipsis_rank);
        let is_defined = |label| inputs.iter().any(|input| input.contains(label));
        ensure!(
            output.iter().all(is_defined),
            "the output of '{text}' has a label that no operand has"
        );
        Ok(Equation { inputs, output })
    }

    /// The labels of the output and of every operand but one.
    pub fn labels_outside(&self, operand: usize) -> Vec<Label> {
        let mut labels = self.output.clone();
        for (index, input) in self.inputs.iter().enumerate() {
            if index != operand {
                labels.extend(input);
            }
        }
        labels
    }
}

fn count_unnamed(labels: &[Label]) -> usize {
    labels
        .iter()
        .filter(|label| matches!(label, Label::Unnamed(_)))
        .count()
}

fn operand_labels(b: &Builder, term: &str, x: Value) -> Result<Vec<Label>> {
    let ellipsis_rank = if term.contains(ELLIPSIS) {
        let letters = term.chars().count() - ELLIPSIS.len();
        b.rank(x)?.saturating_sub(letters)
    } else {
        0
    };
    let labels = labels_of(term, ellipsis_rank);

    let matches_rank = b.ty(x).rank().is_none_or(|rank| rank == labels.len());
    let has_stray_dot = labels.contains(&Label::Named('.'));
    ensure!(
        matches_rank && !has_stray_dot,
        "'{term}' does not describe {}",
        b.ty(x)
    );
    Ok(labels)
}

/// The labels of a term whose ellipsis stands for this many axes.
fn labels_of(term: &str, ellipsis_rank: usize) -> Vec<Label> {
    let (before, after) = term.split_once(ELLIPSIS).unwrap_or((term, ""));
    let mut labels: Vec<_> = before.chars().map(Label::Named).collect();
    labels.extend((0..ellipsis_rank).rev().map(Label::Unnamed));
    labels.extend(after.chars().map(Label::Named));
    labels
}

/// Without an arrow, the output has the ellipsis and then, in alphabetical order, the labels that occur once.
fn implied_output(inputs: &str) -> String {
    let is_single =
        |&label: &char| label.is_alphabetic() && inputs.find(label) == inputs.rfind(label);
    let mut labels: Vec<_> = inputs.chars().filter(is_single).collect();
    labels.sort_unstable();
    ELLIPSIS.chars().chain(labels).collect()
}

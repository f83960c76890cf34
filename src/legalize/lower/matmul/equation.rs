//! The equation of an Einsum, as a label per axis.

use crate::legalize::lower::prelude::*;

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
        let (inputs, output) = compact
            .split_once("->")
            .with_context(|| format!("the equation '{text}' has no '->'"))?;
        ensure!(
            inputs.split(',').count() == operands.len(),
            "'{text}' does not have {} operands",
            operands.len()
        );
        let inputs: Vec<_> = inputs
            .split(',')
            .zip(operands)
            .map(|(term, &x)| operand_labels(b, term, x))
            .collect::<Result<_>>()?;
        let unnamed = |labels: &Vec<Label>| {
            labels
                .iter()
                .filter(|label| matches!(label, Label::Unnamed(_)))
                .count()
        };
        let hidden = inputs.iter().map(unnamed).max().unwrap_or(0);
        ensure!(
            hidden == 0 || output.contains("..."),
            "the output of '{text}' needs an ellipsis"
        );
        let output = labels(output, hidden);
        let is_defined = |label| inputs.iter().any(|input| input.contains(label));
        ensure!(
            output.iter().all(is_defined),
            "the output of '{text}' has a label that no operand has"
        );
        Ok(Equation { inputs, output })
    }
}

fn operand_labels(b: &Builder, term: &str, x: Value) -> Result<Vec<Label>> {
    let hidden = if term.contains("...") {
        b.rank(x)?.saturating_sub(labels(term, 0).len())
    } else {
        0
    };
    let labels = labels(term, hidden);
    let fits = b.ty(x).rank().is_none_or(|rank| rank == labels.len())
        && !labels.contains(&Label::Named('.'));
    ensure!(fits, "'{term}' does not describe {}", b.ty(x));
    Ok(labels)
}

fn labels(term: &str, hidden: usize) -> Vec<Label> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let unnamed = (0..hidden).rev().map(Label::Unnamed);
    before
        .chars()
        .map(Label::Named)
        .chain(unnamed)
        .chain(after.chars().map(Label::Named))
        .collect()
}

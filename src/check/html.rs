//! A comparison as one page that needs nothing else: no script, and no other file.

use super::{Agreement, Change, Comparison, plot};
use crate::error::Error;
use crate::eval::ratio_text;
use crate::files;
use std::path::Path;

/// Longer tables are cut, so that the page stays usable for any model.
const MOST_ROWS: usize = 2000;

const STYLE: &str = "\
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884 }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
th { overflow-wrap: normal } td:first-child { min-width: 9rem }
.verdict { font-weight: bold; padding: .5rem .8rem; border-left: .4rem solid #2f9e44; background: #8882 }
.verdict.failed { border-color: #d9480f }
svg { width: 100% } svg text { fill: currentColor; font-size: 12px } svg line { stroke: #8884 }
polyline { fill: none; stroke: #3b7dd8 } circle, rect { fill: #3b7dd8 } circle.low, rect.peak { fill: #d9480f }
svg line.low { stroke: #d9480f; stroke-dasharray: 4 }";

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

impl Comparison {
    /// Writes [`to_html`](Self::to_html) to a file, which appears only when complete.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let mut delivery = files::Delivery::default();
        delivery.add_text(path.as_ref(), &self.to_html())?;
        delivery.commit()
    }

    /// A self-contained page with the verdict, the outputs, the layers and the changes.
    pub fn to_html(&self) -> String {
        let title = format!("Comparing {} with {}", self.models[1], self.models[0]);
        let mut body = verdict(self) + &summary(self);
        body += &table(
            "Outputs",
            ["Output", "Agreement", "Largest error"],
            self.outputs.iter().map(agreement_row),
        );
        body += &ranking(self);
        body += &plot::by_layer(&self.layers, self.expected_snr_db);
        body += &table(
            "Changes",
            ["Kind", "Where", "What"],
            self.summed_changes().iter().map(change_row),
        );
        page(&title, &body)
    }
}

pub fn page(title: &str, body: &str) -> String {
    let title = escape(title);
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title>\n<style>\n{STYLE}\n</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

fn verdict(comparison: &Comparison) -> String {
    let (class, text) = if comparison.passed() {
        ("passed", "Passed.".into())
    } else {
        (
            "failed",
            format!("Failed: {}.", comparison.failures.join("; ")),
        )
    };
    format!("<p class=\"verdict {class}\">{}</p>\n", escape(&text))
}

/// By their effect on the outputs where that is known, and else by their own error.
fn ranking(comparison: &Comparison) -> String {
    let by_effect = comparison.layers_by_effect();
    if !by_effect.is_empty() {
        let row = |layer: &Agreement| {
            let effect = layer.effect_db.map(ratio_text).unwrap_or_default();
            [layer.name.clone(), effect, layer.ratio()]
        };
        let headings = ["Layer", "Outputs with its error alone", "Its result"];
        return table(
            "Layers, worst first",
            headings,
            by_effect.into_iter().map(row),
        );
    }
    let mut ranked: Vec<_> = comparison.layers.iter().collect();
    ranked.sort_by(|a, b| a.snr_db.total_cmp(&b.snr_db));
    let headings = ["Layer", "Signal to noise", "Largest error"];
    table(
        "Layers, worst first",
        headings,
        ranked.into_iter().map(agreement_row),
    )
}

fn summary(comparison: &Comparison) -> String {
    let mut facts = Vec::new();
    if let Some([before, after]) = comparison.bytes
        && let Some(growth) = comparison.growth()
    {
        facts.push(format!("Changes: {}.", comparison.changes.len()));
        facts.push(format!("Size: {before} to {after} bytes ({growth:+.1}%)."));
    }
    if let Some(worst) = comparison
        .outputs
        .iter()
        .min_by(|a, b| a.snr_db.total_cmp(&b.snr_db))
    {
        facts.push(format!(
            "The worst output is {}: {}.",
            worst.name,
            worst.summary()
        ));
    }
    if let Some(layer) = &comparison.first_divergence {
        facts.push(format!("The models part at {layer}."));
    }
    facts.extend(comparison.warnings.iter().map(ToString::to_string));

    let items: String = facts
        .iter()
        .map(|fact| format!("<li>{}</li>\n", escape(fact)))
        .collect();
    format!("<ul>\n{items}</ul>\n")
}

/// Nothing for no rows.
pub fn table(
    title: &str,
    headings: [&str; 3],
    rows: impl ExactSizeIterator<Item = [String; 3]>,
) -> String {
    let count = rows.len();
    if count == 0 {
        return String::new();
    }
    let mut text = format!("<h2>{title}</h2>\n<table>\n{}", table_row("th", headings));
    text.extend(rows.take(MOST_ROWS).map(|cells| table_row("td", cells)));
    text += "</table>\n";
    if count > MOST_ROWS {
        text += &format!("<p>and {} more</p>\n", count - MOST_ROWS);
    }
    text
}

fn table_row(tag: &str, cells: [impl AsRef<str>; 3]) -> String {
    let cells = cells.map(|cell| format!("<{tag}>{}</{tag}>", escape(cell.as_ref())));
    format!("<tr>{}</tr>\n", cells.concat())
}

fn agreement_row(agreement: &Agreement) -> [String; 3] {
    [
        agreement.name.clone(),
        agreement.summary(),
        format!("{:.3e}", agreement.max_error),
    ]
}

fn change_row(change: &Change) -> [String; 3] {
    [
        change.kind.name().into(),
        change.subject.clone(),
        change.detail.clone(),
    ]
}

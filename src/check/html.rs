//! A comparison as one page that needs nothing else: no script, and no other file.

use super::{Agreement, Change, Comparison, plot};
use crate::error::Error;
use crate::files;
use std::io::Write;
use std::path::Path;

/// Longer tables are cut, so that the page stays usable for any model.
const MOST_ROWS: usize = 2000;

const STYLE: &str = "\
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884 }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
th { white-space: nowrap } td:first-child { min-width: 6rem }
svg { width: 100% } svg text { fill: currentColor; font-size: 12px } svg line { stroke: #8884 }
polyline { fill: none; stroke: #3b7dd8 } circle { fill: #3b7dd8 } circle.low { fill: #d9480f }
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
        let page = self.to_html();
        files::save(
            path.as_ref(),
            |mut file| file.write_all(page.as_bytes()),
            |pipe| pipe.write_all(page.as_bytes()),
        )
    }

    /// A self-contained page with the summary, the changes and a plot of the error by layer.
    pub fn to_html(&self) -> String {
        let title = escape(&format!(
            "Comparing {} with {}",
            self.models[1], self.models[0]
        ));
        let mut ranked: Vec<_> = self.layers.iter().collect();
        ranked.sort_by(|a, b| a.snr_db.total_cmp(&b.snr_db));

        let mut body = summary(self);
        body += &table(
            "Outputs",
            ["Output", "Signal to noise", "Largest error"],
            self.outputs.iter().map(agreement_row),
        );
        body += &plot::by_layer(&self.layers, self.expected_snr_db);
        body += &table(
            "Changes",
            ["Kind", "Where", "What"],
            self.changes.iter().map(change_row),
        );
        body += &table(
            "Layers, worst first",
            ["Layer", "Signal to noise", "Largest error"],
            ranked.into_iter().map(agreement_row),
        );
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
             <title>{title}</title>\n<style>\n{STYLE}\n</style>\n<h1>{title}</h1>\n{body}</html>\n"
        )
    }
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
            worst.ratio()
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
fn table(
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
        agreement.ratio(),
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

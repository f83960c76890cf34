//! A comparison as one page that needs nothing else: no script, and no other file.

use super::{Agreement, Comparison};
use crate::{error::Error, files};
use std::{io::Write, path::Path};

/// Longer tables are cut, so that the page stays usable for any model.
const MOST_ROWS: usize = 2000;
/// The plot's axis spans the ratios that occur, within these limits. Equal tensors are drawn at its top.
const PLOT_DB: (f64, f64) = (-20.0, 160.0);
const GRID_DB: f64 = 20.0;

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

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

/// Nothing for no rows.
fn table(title: &str, headings: [&str; 3], rows: Vec<[String; 3]>) -> String {
    let line = |tag: &str, cells: [&str; 3]| {
        format!(
            "<tr>{}</tr>\n",
            cells
                .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)))
                .concat()
        )
    };
    let body: String = rows
        .iter()
        .take(MOST_ROWS)
        .map(|row| line("td", row.each_ref().map(String::as_str)))
        .collect();
    let rest = if rows.len() > MOST_ROWS {
        format!("<p>and {} more</p>\n", rows.len() - MOST_ROWS)
    } else {
        String::new()
    };
    if rows.is_empty() {
        String::new()
    } else {
        format!(
            "<h2>{title}</h2>\n<table>\n{}{body}</table>\n{rest}",
            line("th", headings)
        )
    }
}

impl Agreement {
    /// The ratio for people to read, such as `41.2 dB` or `equal`.
    pub fn ratio(&self) -> String {
        match self.snr_db {
            f64::INFINITY => "equal".into(),
            f64::NEG_INFINITY => "unrelated".into(),
            ratio => format!("{ratio:.1} dB"),
        }
    }

    fn row(&self) -> [String; 3] {
        [
            self.name.clone(),
            self.ratio(),
            format!("{:.3e}", self.max_error),
        ]
    }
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
        let changes = self
            .changes
            .iter()
            .map(|change| {
                [
                    change.kind.name().into(),
                    change.subject.clone(),
                    change.detail.clone(),
                ]
            })
            .collect();
        let mut ranked: Vec<_> = self.layers.iter().collect();
        ranked.sort_by(|a, b| a.snr_db.total_cmp(&b.snr_db));
        let sections = [
            self.summary(),
            table(
                "Outputs",
                ["Output", "Signal to noise", "Largest error"],
                self.outputs.iter().map(Agreement::row).collect(),
            ),
            self.plot(),
            table("Changes", ["Kind", "Where", "What"], changes),
            table(
                "Layers, worst first",
                ["Layer", "Signal to noise", "Largest error"],
                ranked.into_iter().map(Agreement::row).collect(),
            ),
        ];
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
             <title>{title}</title>\n<style>\n{STYLE}\n</style>\n<h1>{title}</h1>\n{}</html>\n",
            sections.concat()
        )
    }

    fn summary(&self) -> String {
        let worst = self
            .outputs
            .iter()
            .min_by(|a, b| a.snr_db.total_cmp(&b.snr_db));
        let facts = [
            self.bytes
                .map(|_| format!("Changes: {}.", self.changes.len())),
            self.bytes
                .zip(self.growth())
                .map(|([before, after], growth)| {
                    format!("Size: {before} to {after} bytes ({growth:+.1}%).")
                }),
            worst.map(|output| format!("The worst output is {}: {}.", output.name, output.ratio())),
            self.first_divergence
                .as_ref()
                .map(|layer| format!("The models part at {layer}.")),
        ];
        let items = facts
            .iter()
            .flatten()
            .chain(&self.warnings)
            .map(|fact| format!("<li>{}</li>\n", escape(fact)));
        format!("<ul>\n{}</ul>\n", items.collect::<String>())
    }

    fn plot(&self) -> String {
        if self.layers.is_empty() {
            return String::new();
        }
        let ratios = self
            .layers
            .iter()
            .map(|layer| layer.snr_db.clamp(PLOT_DB.0, PLOT_DB.1));
        let [lowest, highest] = ratios.fold([0.0, self.expected_snr_db], |[low, high], ratio| {
            [ratio.min(low), ratio.max(high)]
        });
        let steps = (lowest / GRID_DB).floor() as i32..=(highest / GRID_DB).ceil().max(1.0) as i32;
        let [bottom, top] = [steps.start(), steps.end()].map(|&step| f64::from(step) * GRID_DB);
        let y = |ratio: f64| 250.0 - 240.0 * (ratio.clamp(bottom, top) - bottom) / (top - bottom);
        let gridline = |ratio: f64| {
            format!(
                "<line x1=\"56\" x2=\"900\" y1=\"{0}\" y2=\"{0}\"/><text x=\"0\" y=\"{0}\" dy=\"4\">{ratio} dB</text>\n",
                y(ratio)
            )
        };
        let groups = self.layers.chunks(self.layers.len().div_ceil(MOST_ROWS));
        let shown: Vec<_> = groups
            .filter_map(|group| group.iter().min_by(|a, b| a.snr_db.total_cmp(&b.snr_db)))
            .collect();
        let (mut points, mut dots) = (String::new(), String::new());
        for (index, layer) in shown.iter().enumerate() {
            let (x, y) = (
                60.0 + 836.0 * (index as f64 + 0.5) / shown.len() as f64,
                y(layer.snr_db),
            );
            let class = if layer.snr_db < self.expected_snr_db {
                "low"
            } else {
                ""
            };
            points += &format!("{x:.1},{y:.1} ");
            dots += &format!(
                "<circle class=\"{class}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\"><title>{}: {}</title></circle>\n",
                escape(&layer.name),
                layer.ratio()
            );
        }
        format!(
            "<h2>Error by layer</h2>\n<p>Signal to noise in the order of execution. Higher is closer; orange is below {} dB.</p>\n\
             <svg viewBox=\"0 0 900 260\" role=\"img\" aria-label=\"Signal to noise by layer\">\n{}\
             <line class=\"low\" x1=\"56\" x2=\"900\" y1=\"{limit}\" y2=\"{limit}\"/><polyline points=\"{points}\"/>\n{dots}</svg>\n",
            self.expected_snr_db,
            steps
                .map(|step| gridline(f64::from(step) * GRID_DB))
                .collect::<String>(),
            limit = y(self.expected_snr_db)
        )
    }
}

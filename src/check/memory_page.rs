//! A model's memory on TFLite Micro, as one page.

use super::html::{escape, page, table};
use crate::memory::{ArenaStep, ArenaTensor, Memory};

/// With more ops than this, a bar stands for the highest of several.
const MOST_BARS: usize = 400;
// Where the bars go, in a picture of 900 by 260.
const LEFT: f64 = 70.0;
const WIDTH: f64 = 826.0;
const BOTTOM: f64 = 250.0;
const HEIGHT: f64 = 240.0;
const GRIDLINES: u64 = 4;

impl Memory {
    /// A self-contained page with the flash, the arena over time, and what makes its peak.
    pub fn to_html(&self, model: &str) -> String {
        let facts = self
            .summary()
            .lines()
            .map(|line| format!("<li>{}</li>\n", escape(line)))
            .collect::<String>();
        let tensor_row = |tensor: &ArenaTensor| {
            [
                tensor.name.clone(),
                tensor.bytes.to_string(),
                self.share_of_arena(tensor.bytes),
            ]
        };
        let step_row =
            |step: &ArenaStep| [step.name.clone(), step.op.clone(), step.bytes.to_string()];
        let body = [
            format!("<ul>\n{facts}</ul>\n"),
            self.chart(),
            table(
                "Alive at the peak",
                ["Tensor", "Bytes", "Of the arena"],
                self.peak.iter().map(tensor_row),
            ),
            table(
                "Each op",
                ["Layer", "Op", "Bytes in use"],
                self.steps.iter().map(step_row),
            ),
        ];
        page(&format!("{model} on TFLite Micro"), &body.concat())
    }

    /// A few lines for people.
    pub fn summary(&self) -> String {
        let mut text = String::new();
        if self.needs_converting {
            text += "after `tf2lite convert --target micro`, which also gives an open batch the size 1:\n";
        }
        let planned = if self.is_planned {
            ", by the file's own plan"
        } else {
            ""
        };
        text += &format!("flash: {} bytes\n", self.flash_bytes);
        text += &format!(
            "arena: {} bytes{planned}, of which {} hold Micro's records and the model's state\n",
            self.arena_bytes, self.lasting_bytes
        );
        text.extend(self.peak_step().map(|step| {
            let name = match step.name.as_str() {
                "" => String::new(),
                name => format!(" '{}'", name.escape_debug()),
            };
            format!(
                "peak: {} bytes of tensors, at {}{name}\n",
                step.bytes,
                step.op.escape_debug()
            )
        }));
        text
    }

    fn share_of_arena(&self, bytes: u64) -> String {
        format!("{:.0}%", 100.0 * bytes as f64 / self.arena_bytes as f64)
    }

    fn chart(&self) -> String {
        let Some(top) = self.peak_step().map(|step| step.bytes.max(1)) else {
            return String::new();
        };
        let y = |bytes: u64| BOTTOM - HEIGHT * bytes as f64 / top as f64;
        let mut shapes = String::new();
        for bytes in (0..=GRIDLINES).map(|line| top * line / GRIDLINES) {
            let y = y(bytes);
            let kilobytes = bytes as f64 / 1e3;
            shapes += &format!(
                "<line x1=\"{LEFT}\" x2=\"900\" y1=\"{y:.1}\" y2=\"{y:.1}\"/><text x=\"0\" y=\"{y:.1}\" dy=\"4\">{kilobytes:.1} kB</text>\n"
            );
        }
        let bars = self.highest_steps(MOST_BARS);
        let width = WIDTH / bars.len() as f64;
        for (index, step) in bars.into_iter().enumerate() {
            let class = if step.bytes == top { "peak" } else { "" };
            let x = LEFT + width * index as f64;
            let y = y(step.bytes);
            let title = escape(&format!(
                "{} '{}': {} bytes",
                step.op, step.name, step.bytes
            ));
            shapes += &format!(
                "<rect class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\" width=\"{:.1}\" height=\"{:.1}\"><title>{title}</title></rect>\n",
                width * 0.85,
                BOTTOM - y
            );
        }
        format!(
            "<h2>The arena over time</h2>\n<p>The bytes of tensors in use at each op, in the order of execution. Orange is the peak.</p>\n\
             <svg viewBox=\"0 0 900 260\" role=\"img\" aria-label=\"Bytes in use by op\">\n{shapes}</svg>\n"
        )
    }
}

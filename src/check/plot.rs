//! Draws each layer's signal-to-noise ratio, as SVG.

use super::Agreement;
use super::html::escape;
use std::ops::RangeInclusive;

/// With more layers than this, a dot stands for the worst of several.
const MOST_DOTS: usize = 2000;
// The axis spans the ratios that occur, within these limits. Equal tensors are drawn at its top.
const LOWEST_DB: f64 = -20.0;
const HIGHEST_DB: f64 = 160.0;
const GRID_DB: f64 = 20.0;

// Where the dots go, in a picture of 900 by 260.
const LEFT: f64 = 60.0;
const WIDTH: f64 = 836.0;
const BOTTOM: f64 = 250.0;
const HEIGHT: f64 = 240.0;

/// A section of the page; nothing for no layers. Layers below `expected_db` stand out.
pub fn by_layer(layers: &[Agreement], expected_db: f64) -> String {
    if layers.is_empty() {
        return String::new();
    }
    let axis = Axis::spanning(layers, expected_db);
    let groups = layers.chunks(layers.len().div_ceil(MOST_DOTS));
    let shown: Vec<_> = groups
        .filter_map(|group| group.iter().min_by(|a, b| a.snr_db.total_cmp(&b.snr_db)))
        .collect();

    let mut points = String::new();
    let mut dots = String::new();
    for (index, layer) in shown.iter().enumerate() {
        let x = LEFT + WIDTH * (index as f64 + 0.5) / shown.len() as f64;
        let y = axis.y(layer.snr_db);
        let class = if layer.snr_db < expected_db {
            "low"
        } else {
            ""
        };
        let title = format!("{}: {}", escape(&layer.name), layer.ratio());
        points += &format!("{x:.1},{y:.1} ");
        dots += &format!(
            "<circle class=\"{class}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\"><title>{title}</title></circle>\n"
        );
    }

    let grid = axis.grid();
    let limit = axis.y(expected_db);
    format!(
        "<h2>Error by layer</h2>\n<p>Signal to noise in the order of execution. Higher is closer; orange is below {expected_db} dB.</p>\n\
         <svg viewBox=\"0 0 900 260\" role=\"img\" aria-label=\"Signal to noise by layer\">\n{grid}\
         <line class=\"low\" x1=\"56\" x2=\"900\" y1=\"{limit}\" y2=\"{limit}\"/><polyline points=\"{points}\"/>\n{dots}</svg>\n"
    )
}

struct Axis {
    /// In multiples of [`GRID_DB`].
    gridlines: RangeInclusive<i32>,
}

impl Axis {
    fn spanning(layers: &[Agreement], expected_db: f64) -> Axis {
        let ratios = layers
            .iter()
            .map(|layer| layer.snr_db.clamp(LOWEST_DB, HIGHEST_DB));
        let lowest = ratios.clone().fold(0.0, f64::min);
        let highest = ratios.fold(expected_db, f64::max);
        let first = (lowest / GRID_DB).floor() as i32;
        let last = (highest / GRID_DB).ceil().max(1.0) as i32;
        Axis {
            gridlines: first..=last,
        }
    }

    fn y(&self, ratio_db: f64) -> f64 {
        let lowest = f64::from(*self.gridlines.start()) * GRID_DB;
        let highest = f64::from(*self.gridlines.end()) * GRID_DB;
        BOTTOM - HEIGHT * (ratio_db.clamp(lowest, highest) - lowest) / (highest - lowest)
    }

    fn grid(&self) -> String {
        let line = |step: i32| {
            let ratio_db = f64::from(step) * GRID_DB;
            let y = self.y(ratio_db);
            format!(
                "<line x1=\"56\" x2=\"900\" y1=\"{y}\" y2=\"{y}\"/><text x=\"0\" y=\"{y}\" dy=\"4\">{ratio_db} dB</text>\n"
            )
        };
        self.gridlines.clone().map(line).collect()
    }
}

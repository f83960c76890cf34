//! Evaluates the special functions that libm lacks.

use std::f64::consts::PI;

pub fn digamma(x: f64) -> f64 {
    const SHIFT: u8 = 30;
    if x <= 0.0 {
        let fraction = x - x.round();
        return if fraction == 0.0 { f64::NAN } else { digamma(1.0 - x) - PI / libm::tan(PI * fraction) };
    }
    let shifted = x + f64::from(SHIFT);
    let t = 1.0 / (shifted * shifted);
    let series = t * (1.0 / 12.0 - t * (1.0 / 120.0 - t * (1.0 / 252.0 - t / 240.0)));
    libm::log(shifted) - 0.5 / shifted - series - (0..SHIFT).map(|step| 1.0 / (x + f64::from(step))).sum::<f64>()
}

//! The tables that kernels fill as they are prepared, and then look their results up in.
//!
//! An 8-bit kernel has an entry for each operand. An int16 one has entries at evenly spaced *knots*, and draws a straight
//! line between the two around each operand. Where the function is steep, that errs far more than rounding does.

use super::format::{Output, Stored};
use crate::tensor::{DType, Tensor};

/// An int16 table has one knot more than this.
const SEGMENTS: usize = 512;
/// The low bits of an operand, which tell its place within a segment.
const PLACE_BITS: i32 = 7;

pub fn look_up(input: &Stored, output: Output, function: impl Fn(f32) -> f32) -> Tensor {
    if input.format.dtype == DType::I16 {
        let operand = Axis {
            scale: input.format.scale.into(),
            zero_point: input.format.zero_point,
        };
        let table = Int16Table::new(
            Precision::Single,
            operand,
            output.format.scale.into(),
            |x| function(x as f32).into(),
        );
        return output.map(input, |steps| table.at(steps));
    }

    let steps_per_unit = output.format.scale.recip();
    output.map(input, |steps| {
        let real = function(input.format.scale * steps as f32);
        truncated((real * steps_per_unit).round())
    })
}

/// A float as an int32, as x86-64 converts it: what does not fit becomes the lowest.
pub fn truncated(real: f32) -> i32 {
    if real < i32::MAX as f32 {
        real as i32
    } else {
        i32::MIN
    }
}

/// The floats that a table is worked out in.
#[derive(Clone, Copy)]
pub enum Precision {
    Single,
    Double,
}

impl Precision {
    pub fn round(self, x: f64) -> f64 {
        match self {
            Precision::Single => (x as f32).into(),
            Precision::Double => x,
        }
    }
}

/// The real numbers that a table's operands stand for.
pub struct Axis {
    pub scale: f64,
    pub zero_point: i32,
}

pub struct Int16Table(Vec<i16>);

impl Int16Table {
    pub fn new(
        precision: Precision,
        operand: Axis,
        result_scale: f64,
        function: impl Fn(f64) -> f64,
    ) -> Int16Table {
        let float = |x: f64| precision.round(x);
        let ends = |scale: f64, zero_point: i32| {
            [i16::MIN, i16::MAX]
                .map(|end| float(float(scale) * f64::from(i32::from(end) - zero_point)))
        };
        let [first, last] = ends(operand.scale, operand.zero_point);
        let spacing = float(last - first) / SEGMENTS as f64;
        let knot = |index: usize| float(first + float(index as f64 * spacing));

        let [lowest, highest] = ends(result_scale, 0);
        let steps_per_unit = float(65536.0 / float(highest - lowest));
        let steps_at = |x: f64| float(float(function(x)) * steps_per_unit);

        let mut entries = Vec::new();
        for index in 0..SEGMENTS {
            let entry = steps_at(knot(index)).round();
            // Each entry takes on half of the error in the middle of the segment that it starts.
            let middle = float(knot(index) + spacing / 2.0);
            let on_line = (float(steps_at(knot(index + 1)) + entry) / 2.0).round();
            let error = float(on_line - steps_at(middle).round());
            entries.push(float(entry - (error / 2.0).round()) as i16);
        }
        entries.push(steps_at(last).round() as i16);
        Int16Table(entries)
    }

    /// An operand beyond int16 saturates.
    pub fn at(&self, stored: i32) -> i32 {
        let from_lowest = stored.clamp(i16::MIN.into(), i16::MAX.into()) - i32::from(i16::MIN);
        let segment = (from_lowest >> PLACE_BITS) as usize;
        let place = from_lowest % (1 << PLACE_BITS);

        let start = self.0[segment];
        let rise = self.0[segment + 1].wrapping_sub(start);
        let climbed = (i32::from(rise) * place + (1 << (PLACE_BITS - 1))) >> PLACE_BITS;
        start.wrapping_add(climbed as i16).into()
    }
}

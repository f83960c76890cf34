//! Which ops can run on integers. Past the limits here, some kernels are far off, some fail at run time and some abort.

use super::parameters::Parameters;
use super::{Chooser, resizing};
use crate::ir::{Graph, Op, Value};
use crate::kernels::{IntegerRule, has_integer_kernel};
use crate::ops::{self, Class, Roles, Site};
use crate::quantize::observe::Range;
use crate::quantize::sites::OpSite;
use crate::quantize::{scales, sums};
use crate::schema::Code;
use crate::tensor::DType;

/// Past this, the int16 kernels that look their results up overflow as they scale their operand.
const MOST_TABLE_MAGNITUDE: f32 = 80_000.0;
/// Below this, the table's own error is as large as the result.
const LEAST_TANH_MAGNITUDE: f32 = 1e-3;
/// REDUCE_PROD rounds after each multiplication. Over more factors than this, only similar ones keep their precision.
const MOST_UNLIKE_FACTORS: i64 = 32;
/// The integer kernels broadcast over no more axes.
const MOST_BROADCAST_RANK: usize = 6;
/// The kernels compare in 256ths, and their multiplier must be below one.
const COMPARED_SCALES: std::ops::Range<f32> = 1.0 / 256.0..1.0;
/// A divisor must stay this many steps clear of zero.
const DIVISOR_CLEARANCE: f32 = 2.0;

impl Chooser<'_> {
    pub(super) fn can_run_on_integers(&self, site: OpSite) -> bool {
        let Some(rule) = site
            .rule()
            .filter(|_| has_integer_kernel(site.op.code, self.dtype_of(site)))
        else {
            return false;
        };
        let passes_usual_dtype = self.dtype_of(site) == self.dtype;
        match rule {
            IntegerRule::Variable | IntegerRule::Call | IntegerRule::Recurrent
                if !passes_usual_dtype =>
            {
                false
            }
            IntegerRule::Variable => self.variable_parameters(site).is_some(),
            IntegerRule::Call => self.call_ports(site).is_some(),
            _ if self.must_stay_exact(site) => false,
            IntegerRule::Recurrent => self.state_parameters(site).is_some(),
            _ if self.feeds_float_divisor(site) => false,
            IntegerRule::Comparison => self.can_compare(site),
            IntegerRule::Layer => self.can_run_layer(site),
            _ => {
                !site.float_operands().is_empty()
                    && self.have_ranges(site, site.op.tensors())
                    && self.is_within_domain(site)
                    && sums::sums_fit(site.graph, site.op, self.dtype_of(site))
            }
        }
    }

    fn must_stay_exact(&self, site: OpSite) -> bool {
        self.steers_a_loop(site)
            || site
                .op
                .outputs
                .iter()
                .any(|&output| self.exact.contains(&(site.index, output)))
    }

    fn have_ranges(&self, site: OpSite, values: impl IntoIterator<Item = Value>) -> bool {
        let mut floats = values.into_iter().filter(|&value| site.is_float(value));
        floats.all(|value| !site.graph.is_state(value) && self.range(site.index, value).is_some())
    }

    fn can_compare(&self, site: OpSite) -> bool {
        site.op.inputs.iter().all(|&input| site.is_float(input))
            && self.have_ranges(site, site.op.inputs.iter().copied())
            && self
                .compared_parameters(site)
                .is_some_and(|shared| COMPARED_SCALES.contains(&shared.scale))
            && self.is_within_domain(site)
    }

    /// The parameters that both operands of a comparison get.
    pub(super) fn compared_parameters(&self, site: OpSite) -> Option<Parameters> {
        let ranges = site
            .op
            .inputs
            .iter()
            .filter_map(|&input| self.range(site.index, input));
        Some(Parameters::covering(
            ranges.reduce(Range::union)?,
            self.dtype_of(site),
        ))
    }

    fn can_run_layer(&self, site: OpSite) -> bool {
        let Some(roles) = Roles::of(site.op).as_layer() else {
            return false;
        };
        let is_finite_constant = |value: Value| {
            let constant = site.graph.as_constant(value);
            constant.is_some_and(|tensor| {
                !tensor.is_empty() && scales::magnitudes(tensor, None).is_some()
            })
        };
        let weights = site.op.inputs[roles.weights];
        let bias = site
            .op
            .inputs
            .get(roles.bias)
            .copied()
            .filter(|&bias| bias != Value::ABSENT);
        site.is_float(weights)
            && is_finite_constant(weights)
            && bias.is_none_or(is_finite_constant)
            && (self.dtype_of(site) == DType::I16 || sums::layer_sums_fit(site.graph, site.op))
            && self.have_ranges(site, [site.op.inputs[roles.input], site.op.output()])
    }

    /// The limits of single kernels.
    fn is_within_domain(&self, site: OpSite) -> bool {
        let OpSite {
            index, graph, op, ..
        } = site;
        let operand_range = || self.range(index, op.inputs[0]);
        match op.code {
            Code::Sqrt | Code::Rsqrt | Code::Log => {
                operand_range().is_some_and(|range| range.low >= 0.0)
            }
            Code::Div => self.is_safe_divisor(site, op.inputs[1]),
            Code::Tanh | Code::Logistic if self.dtype_of(site) == DType::I16 => {
                operand_range().is_some_and(|range| fits_table(op.code, range))
            }
            Code::ReduceProd => {
                operand_range().is_some_and(|range| product_keeps_precision(graph, op, range))
            }
            Code::ResizeBilinear => resizing::keeps_its_place(graph, op),
            Code::Prelu => graph.as_constant(op.inputs[1]).is_some(),
            _ => !broadcasts_too_many_axes(graph, op),
        }
    }

    /// One that the model guards with an epsilon is expected to get near zero, whatever the samples show.
    fn is_safe_divisor(&self, site: OpSite, divisor: Value) -> bool {
        let Some(range) = self.range(site.index, divisor) else {
            return false;
        };
        let clearance = DIVISOR_CLEARANCE * Parameters::covering(range, self.dtype_of(site)).scale;
        let distance_from_zero = range.low.max(-range.high);
        distance_from_zero > clearance && !has_epsilon(site.graph, divisor, clearance)
    }

    /// Rounding such a divisor, or its square, could make it zero.
    fn feeds_float_divisor(&self, site: OpSite) -> bool {
        let readers = |value: Value| site.graph.users(value).map(|id| site.graph.op(id));
        let is_unsafe_divisor = |value: Value| {
            let divides = |code| matches!(code, Code::Div | Code::FloorDiv | Code::FloorMod);
            readers(value).any(|reader| divides(reader.code) && reader.inputs[1] == value)
                && !self.is_safe_divisor(site, value)
        };
        let is_square_of_one = |value: Value| {
            readers(value)
                .any(|reader| reader.code == Code::Sqrt && is_unsafe_divisor(reader.output()))
        };
        site.op
            .outputs
            .iter()
            .any(|&output| is_unsafe_divisor(output) || is_square_of_one(output))
    }
}

fn fits_table(code: Code, range: Range) -> bool {
    let magnitude = range.magnitude();
    magnitude < MOST_TABLE_MAGNITUDE && (code == Code::Logistic || magnitude > LEAST_TANH_MAGNITUDE)
}

/// A lone factor is never rescaled.
fn product_keeps_precision(graph: &Graph, op: &Op, range: Range) -> bool {
    let are_alike = range.high <= 2.0 * range.low;
    sums::terms(graph, op)
        .is_some_and(|count| count > 1 && (count <= MOST_UNLIKE_FACTORS || are_alike))
}

fn broadcasts_too_many_axes(graph: &Graph, op: &Op) -> bool {
    let is_elementwise = ops::known_row(op.code).is_some_and(|row| row.class == Class::Elementwise);
    is_elementwise
        && Site::of(graph, op).broadcasts()
        && graph
            .ty(op.output())
            .rank()
            .is_some_and(|rank| rank > MOST_BROADCAST_RANK)
}

/// Whether a divisor, or what it is the root of, is a sum with or a maximum of a constant below `most`.
fn has_epsilon(graph: &Graph, divisor: Value, most: f32) -> bool {
    let source = |value: Value| graph.producer(value).map(|id| graph.op(id));
    let guarded = match source(divisor) {
        Some(root) if root.code == Code::Sqrt => root.inputs[0],
        _ => divisor,
    };
    let is_epsilon = |&operand: &Value| {
        graph
            .as_constant(operand)
            .and_then(Range::of)
            .is_some_and(|range| range.high.abs() < most)
    };
    source(guarded).is_some_and(|op| {
        matches!(op.code, Code::Add | Code::Maximum) && op.inputs.iter().any(is_epsilon)
    })
}

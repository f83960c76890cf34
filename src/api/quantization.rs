//! Hands the options to the quantizer.

use super::Options;
use crate::ir::Module;
use crate::quantize;
use anyhow::Result;

pub fn quantize(
    module: &mut Module,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Option<quantize::Measurement>> {
    let progress = |done, total| {
        options
            .progress
            .iter()
            .for_each(|progress| progress.0(done, total))
    };
    let settings = quantize::Settings {
        mode: options.quantize,
        per_tensor: options.per_tensor,
        per_tensor_dense: options.per_tensor_dense,
        block_size: options.block_size,
        input_ranges: &options.input_ranges,
        default_range: options.default_range,
        input_type: options.input_type,
        output_type: options.output_type,
        min_snr_db: options.min_snr_db,
        keep_float: &options.keep_float,
        integer_only: options.integer_only,
        calibration: options
            .calibration
            .as_ref()
            .map(|calibration| calibration.open()),
        progress: &progress,
    };
    quantize::quantize(module, settings, warnings)
}

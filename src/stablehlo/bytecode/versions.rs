//! VHLO's ops. Each is one of StableHLO's, with a version at the end of its name.

use anyhow::{Result, ensure};
use std::sync::Arc;

const MOST_NAME_BYTES: usize = 256;

const CONVOLUTION: &str = "batch_group_count feature_group_count input_batch_dimension input_feature_dimension \
    input_spatial_dimensions kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions \
    lhs_dilation output_batch_dimension output_feature_dimension output_spatial_dimensions precision_config rhs_dilation \
    window_reversal window_strides";
const CUSTOM_CALL: &str = "api_version backend_config call_target_name called_computations has_side_effect \
    operand_layouts output_operand_aliases result_layouts";
const DOT: &str = "lhs_batching_dimensions lhs_contracting_dimensions precision_config rhs_batching_dimensions \
    rhs_contracting_dimensions";
const DOT_ALGORITHM: &str = "accumulation_type allow_imprecise_accumulation lhs_component_count lhs_precision_type \
    num_primitive_operations rhs_component_count rhs_precision_type";
const GATHER: &str =
    "collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims start_index_map";
const GATHER_BATCHING: &str = "operand_batching_dims start_indices_batching_dims";
const SCATTER: &str = "index_vector_dim indices_are_sorted inserted_window_dims scatter_dims_to_operand_dims \
    unique_indices update_window_dims";

/// Ops, and the names of their attributes. Any other op is known only in its first version, and has none that matter.
const ATTRIBUTES: &[(&str, &[&str])] = &[
    ("batch_norm_inference_v1", &["epsilon feature_index"]),
    ("broadcast_in_dim_v1", &["broadcast_dimensions"]),
    ("broadcast_v1", &["broadcast_sizes"]),
    ("call_v1", &["callee"]),
    (
        "cbrt_v2 cosine_v2 exponential_v2 exponential_minus_one_v2 log_v2 log_plus_one_v2",
        &["result_accuracy"],
    ),
    (
        "logistic_v2 rsqrt_v2 sine_v2 sqrt_v2 tan_v2 tanh_v2",
        &["result_accuracy"],
    ),
    ("compare_v1", &["compare_type comparison_direction"]),
    (
        "composite_v1 composite_v2",
        &["composite_attributes decomposition name version"],
    ),
    ("concatenate_v1 get_dimension_size_v1", &["dimension"]),
    ("constant_v1", &["value"]),
    ("convolution_v1 dynamic_conv_v1", &[CONVOLUTION, "padding"]),
    ("dynamic_conv_v2", &[CONVOLUTION]),
    ("custom_call_v1", &[CUSTOM_CALL]),
    ("custom_call_v2", &[CUSTOM_CALL, "result_tilings"]),
    ("dot_general_v1", &[DOT]),
    ("dot_general_v2", &[DOT, DOT_ALGORITHM]),
    (
        "dynamic_broadcast_in_dim_v1",
        &["broadcast_dimensions known_expanding_dimensions known_nonexpanding_dimensions"],
    ),
    ("dynamic_gather_v1", &[GATHER]),
    ("dynamic_gather_v2", &[GATHER, GATHER_BATCHING]),
    ("dynamic_iota_v1 iota_v1", &["iota_dimension"]),
    ("dynamic_slice_v1", &["slice_sizes"]),
    ("fft_v1", &["fft_length fft_type"]),
    (
        "func_v1",
        &["arg_attrs function_type res_attrs sym_name sym_visibility"],
    ),
    ("gather_v1", &[GATHER, "slice_sizes"]),
    ("gather_v2", &[GATHER, GATHER_BATCHING, "slice_sizes"]),
    (
        "pad_v1",
        &["edge_padding_high edge_padding_low interior_padding"],
    ),
    ("reduce_v1 reverse_v1", &["dimensions"]),
    ("reduce_precision_v1", &["exponent_bits mantissa_bits"]),
    (
        "reduce_window_v1",
        &["base_dilations padding window_dilations window_dimensions window_strides"],
    ),
    ("scatter_v1", &[SCATTER]),
    (
        "scatter_v2",
        &[SCATTER, "input_batching_dims scatter_indices_batching_dims"],
    ),
    ("slice_v1", &["limit_indices start_indices strides"]),
    ("sort_v1", &["dimension is_stable"]),
    ("transpose_v1", &["permutation"]),
];

pub struct OpKind {
    /// An op of an unknown version keeps its whole name, and so has no lowering.
    pub name: Arc<str>,
    /// An op's properties are these attributes, without their names.
    pub properties: Vec<Arc<str>>,
}

impl OpKind {
    pub fn new(dialect: &str, name: &str) -> Result<OpKind> {
        ensure!(
            dialect.len() + name.len() <= MOST_NAME_BYTES,
            "an op's name is too long"
        );
        let listed = ATTRIBUTES
            .iter()
            .find(|(ops, _)| dialect == "vhlo" && ops.split(' ').any(|op| op == name));
        let groups = listed.map_or(&[][..], |(_, groups)| groups);
        let mut properties: Vec<Arc<str>> = groups
            .iter()
            .flat_map(|group| group.split(' '))
            .map(Arc::from)
            .collect();
        properties.sort();
        let name = match (dialect, name.rsplit_once("_v")) {
            ("vhlo", Some((plain, version))) if version == "1" || listed.is_some() => plain.into(),
            ("builtin", _) => name.into(),
            _ => format!("{dialect}.{name}").into(),
        };
        Ok(OpKind { name, properties })
    }
}

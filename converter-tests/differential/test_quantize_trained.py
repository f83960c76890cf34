"""Models that were trained for quantization."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, convert, freeze, normal
from quantizing import (
    fixed,
    image,
    worst_snr,
)
from tflite_files import operand_types


def fake(x, low, high, **options):
    return tf.quantization.fake_quant_with_min_max_args(x, low, high, **options)


def trained_per_tensor(x):
    weights = fake(fixed(3, 3, 4, 32), -2.5, 2.5, narrow_range=True)
    return fake(tf.nn.relu(tf.nn.conv2d(fake(x, -3, 3.5), weights, 1, "SAME") + fixed(32)), 0, 16)


def trained_per_channel(x):
    most = np.abs(fixed(3, 3, 4, 32)).max((0, 1, 2))
    weights = tf.quantization.fake_quant_with_min_max_vars_per_channel(fixed(3, 3, 4, 32), -most, most, 8, True)
    return fake(tf.nn.conv2d(fake(x, -3, 3.5), weights, 1, "SAME"), -16, 16)


def trained_by_round_trips(x):
    def trip(x, most):
        return tf.quantization.quantize_and_dequantize_v2(x, -most, most, range_given=True, narrow_range=True)

    return trip(tf.nn.conv2d(trip(x, 3.0), trip(fixed(3, 3, 4, 32), 2.5), 1, "SAME"), 16.0)


@pytest.mark.parametrize("flags", [[], ["--quantize", "int8", "--integer-only"], ["--quantize", "dynamic"]], ids=str)
@pytest.mark.parametrize("model", [trained_per_tensor, trained_per_channel, trained_by_round_trips])
def test_trained_ranges_need_no_calibration(model, flags):
    x = 2 * image()
    converted = convert(*freeze(model, x), *flags)
    assert worst_snr(converted.path, model, [[x]]) > (38 if "dynamic" in flags else 50)
    assert converted.report["bytes"] < 4 * fixed(3, 3, 4, 32).size
    assert operand_types(converted.path, "CONV_2D")[0][0] == ("int8" if "int8" in flags else "float32")


@pytest.mark.parametrize("bits", [4, 8, 12])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("bounds", [(-0.1, 1.0), (0.5, 2.0), (-3.0, -1.0)])
def test_a_trained_grid_is_exact(bits, narrow, bounds):
    check(lambda x: fake(x, *bounds, num_bits=bits, narrow_range=narrow), 2 * normal(50))
